from titan_elastic.config.schema import Settings
from titan_elastic.job.folder import RunFolder
from titan_elastic.launch import roaming
from titan_elastic.policy.exits import FINISHED, Exit
from titan_elastic.policy.requeues import Record, gravest

CRASH, NO_QUORUM = Exit(outcome="failed", reason="crashed"), Exit(outcome="failed", reason="no_quorum")
SIGNAL, GUARD = Exit(outcome="interrupted", reason="signal"), Exit(outcome="fatal", reason="guard")


def test_the_gravest_ending_decides_and_a_finished_run_beats_all():
    assert [gravest(exits) for exits in ([SIGNAL, CRASH], [CRASH, GUARD], [GUARD, FINISHED])] == [
        CRASH,
        GUARD,
        FINISHED,
    ]


def test_a_host_is_excluded_for_its_own_failures_with_no_good_run_between():
    record = Record()
    for why in (CRASH, SIGNAL, CRASH, NO_QUORUM):
        record.note(why, progressed=True, hosts=["a", "b"], blamed="a")
    assert record.bad_hosts == []
    record.note(CRASH, progressed=True, hosts=["a", "b"], blamed="a")
    record.note(Exit(outcome="failed", reason="evicted"), progressed=True, hosts=["c", "b"], blamed="b")
    assert record.bad_hosts == ["a", "b"]


def test_requeues_end_at_the_limit_or_after_five_failures_with_no_step():
    record = Record()
    assert record.objection(2, 3) is None and "--max-requeues" in record.objection(3, 3)
    for progressed in [False] * 4 + [True] + [False] * 5:
        assert record.objection(0, 100) is None
        record.note(CRASH, progressed=progressed, hosts=[], blamed=None)
    assert "5 times in a row" in record.objection(0, 100)


def test_a_silent_host_loses_the_lighthouse_to_one_other_and_steps_down_when_it_wakes(tmp_path, monkeypatch):
    monkeypatch.setattr(roaming, "_SILENT_SECONDS", 0)
    folder = RunFolder(Settings().replace("job", dump_folder=str(tmp_path)))
    scripts = first, second, third = [roaming.RoamingLighthouse(folder, "127.0.0.1", 0, 1000) for _ in range(3)]
    try:
        for script in (first, second, third, second, third, first):
            script.tend()
        assert [script._own is not None for script in scripts] == [False, True, False]
        assert first.path.read_text().split()[:2] == [f"http://{second._own.address}", "2"]
    finally:
        for script in scripts:
            script.close()
