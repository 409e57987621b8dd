import json

from titan_elastic.config.schema import Monitor, Settings
from titan_elastic.job import monitor
from titan_elastic.job.watchdog_state import WatchdogState
from titan_elastic.protocol.deadlines import Deadlines, Stall, StorageStall
from titan_elastic.protocol.restarts import Restarts
from titan_elastic.protocol.stragglers import Pace

SETTINGS = Monitor(min_timeout_seconds=3)


def after(step_times, earlier=None, learn=True):
    deadlines = Deadlines(SETTINGS, learn=learn, earlier=earlier or {})
    for seconds in step_times:
        deadlines.observe("step", seconds)
        deadlines.observe("checkpoint", seconds)
        deadlines.count_step()
    return deadlines


def test_a_deadline_is_learned_only_after_enough_steps_and_only_if_asked():
    assert after([2] * 15).of("step") == (180, "monitor.step_timeout_seconds")
    assert after([2] * 15 + [4]).of("step") == (20, "resilience.calc_ft_timeouts")
    assert after([2] * 16, learn=False).of("step").seconds == 180


def test_a_learned_deadline_has_a_floor_a_ceiling_and_grows_with_the_work():
    assert after([0.01] * 16).of("step").seconds == 3
    assert after([100] * 16).of("step").seconds == 180
    assert after([2] * 16).of("step", passes=3).seconds == 30


def test_saves_are_not_learned():
    assert after([2] * 16).of("checkpoint").seconds == SETTINGS.checkpoint_timeout_seconds


def test_an_earlier_launch_counts_at_once_and_fades():
    assert after([], {"step": 6}).of("step").seconds == 30
    assert after([2] * 16, {"step": 6}).of("step").seconds == 20
    assert after([8], {"step": 6}).of("step").seconds == 40


def test_silence_is_timed_from_the_last_sign_and_a_paused_machine_adds_little():
    stall = Stall(now=0)
    assert [stall.seconds("a", now) for now in (0.5, 1, 1.5)] == [0, 0.5, 1]
    assert stall.seconds("a", 3600) == 2
    assert stall.seconds("b", 3600.5) == 0


def test_only_one_long_wait_for_storage_counts_and_not_a_loop_of_short_ones():
    storage = StorageStall(now=0)
    for tick in range(20):
        storage.observe(1, "/polled" if tick % 2 else None, tick / 2)
    assert storage.total == 0
    for tick in range(20, 27):
        storage.observe(1, "/stuck", tick / 2)
    assert storage.seconds == storage.total == 3
    storage.observe(1, None, 13.5)
    assert (storage.seconds, storage.total) == (0, 3)
    storage.observe(2, None, 14)
    assert storage.total == 0


def test_timeouts_of_format_1_are_read_for_the_same_model_only_and_damage_is_ignored(tmp_path, monkeypatch):
    monkeypatch.setattr("gc.callbacks", [])
    settings = Settings().replace("resilience", calc_ft_timeouts=True)

    def limit(text, settings=settings):
        (tmp_path / "job" / "timeouts").mkdir(parents=True, exist_ok=True)
        (tmp_path / "job" / "timeouts" / "replica-0.json").write_text(text)
        watcher = monitor.Monitor(settings, tmp_path, 1, watchdog_state := WatchdogState())
        watcher.committed(1)
        with watcher.section("step"):
            return watchdog_state.read().limit

    kept = json.dumps({"format": 1, "key": "llama3/debugmodel/bfloat16/8x1x2048/1x1x1", "longest": {"step": 20.0}})
    assert limit(kept) == 100
    assert limit(kept, settings.replace("training", seq_len=4096)) == limit(kept[:-5]) == limit("[]") == 180


def test_a_validation_counts_as_setup_until_one_has_run_to_its_end(tmp_path, monkeypatch):
    monkeypatch.setattr("gc.callbacks", [])
    watcher = monitor.Monitor(Settings(), tmp_path, 0, watchdog_state := WatchdogState())
    watcher.committed(1)
    sections = []
    for skipped in (True, False, False):
        with watcher.section("validation"):
            sections.append(watchdog_state.read().section)
        if not skipped:
            watcher.validated()
    assert sections == ["setup", "setup", "validation"]


def test_only_a_persistent_straggler_is_named_and_only_once():
    pace = Pace(steps=10, threshold=2)
    assert not any(pace.observe(own, [1.0, 1.1, 50.0]) for own in [9, 1] * 20)
    assert [ratio for _ in range(30) if (ratio := pace.observe(3.0, [1.0]))] == [3.0]


def test_only_the_same_failure_in_a_row_repeats_itself():
    restarts, seen = Restarts(limit=9, identical_limit=3), []
    for failure in ("a", "a", "b", "b", None, None, None, "b", "b", "b"):
        restarts.after_failure(0, failure)
        seen.append(restarts.repeats_itself)
    assert seen == [False] * 9 + [True]
