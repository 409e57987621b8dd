from hypothesis import given
from hypothesis import strategies as st
from msgspec.structs import replace

from titan_elastic.protocol.exits import FINISHED, Exit
from titan_elastic.protocol.members import UNSOUND, VERSION, MemberState, admit, decode, encode
from titan_elastic.protocol.plans import Rules, plan_round
from titan_elastic.protocol.saves import Saved
from titan_elastic.protocol.shares import Size
from titan_elastic.protocol.stored import Inventory, Location

RULES = Rules(size=Size(3, 3), min_members=1, interval=10)
SIGNAL = Exit(outcome="interrupted", reason="signal")


def state(replica, step=5, **fields):
    defaults = {"incarnation": f"i{replica}", "lineage": f"at-{step}", "has_state": True, "audited": "q", "digest": "d"}
    return MemberState(replica=replica, step=step, **defaults | fields)


def blank(replica, **fields):
    return state(replica, 0, has_state=False, audited=None, **fields)


def plan(*states, rules=RULES):
    return plan_round(states, "q", rules)


def ids(states):
    return [state.replica for state in states]


def test_the_start_waits_for_the_group_until_one_loses_patience():
    assert plan(blank(0), blank(2)).action == "wait"
    assert plan(blank(0), blank(2, impatient=True)).action == "audit"
    assert ids(plan(blank(0), blank(1), blank(2)).busy) == [0]


def test_a_new_quorum_is_audited_before_it_trains():
    assert plan(state(0, audited="older"), state(1, audited="older")).action == "audit"
    assert plan(state(0, audited="older"), state(1)).action == "train"


def test_those_behind_heal_each_from_a_donor_of_its_own():
    healing = plan(blank(0), state(1), blank(2))
    assert (healing.action, ids(healing.busy), healing.donors["i0"].replica) == ("heal", [0], 1)


def test_one_that_failed_to_heal_lets_the_others_train():
    assert ids(plan(state(0), blank(1, heal_backoff=True)).holders) == [0]
    assert plan(state(0), blank(1, heal_backoff=True)).action == "train"


def test_at_one_step_the_history_that_saw_more_tokens_wins():
    healing = plan(state(0, lineage="a", tokens=10), state(1, lineage="b", tokens=11))
    assert (healing.action, ids(healing.busy)) == ("heal", [0])


def test_a_rewound_state_beats_a_longer_one_from_before():
    assert ids(plan(state(0, 50), state(1, 5, era=1)).busy) == [0]


def test_a_minority_with_another_digest_heals():
    assert ids(plan(state(0, digest="bad"), state(1, digest="good"), state(2, digest="good")).busy) == [0]


def test_a_save_stays_due_until_one_is_whole_and_goes_to_the_replica_that_failed_least():
    assert plan(state(0, 9), state(1, 9)).action == "train"
    assert ids(plan(state(0, 13, save_failures=1), state(1, 13)).busy) == [1]
    assert plan(state(0, 13), state(1, 13, saved=Saved(step=10))).action == "train"
    assert plan(state(0, 13, saving=True), state(1, 13)).action == "train"
    assert plan(state(0, 13, save_backoff=True), state(1, 13)).action == "train"


def test_a_leaver_goes_at_once_unless_it_is_the_last_or_is_saving():
    departure = plan(state(0, replica_exit=SIGNAL), state(1))
    assert (departure.action, ids(departure.holders), ids(departure.leavers)) == ("train", [1], [0])
    assert not plan(state(0, replica_exit=SIGNAL, saving=True), state(1)).leavers
    assert plan(state(0, replica_exit=SIGNAL), blank(1)).action == "save"
    assert plan(state(0, replica_exit=SIGNAL, saved=Saved(step=5))).cause == "all_left"


def test_the_end_waits_for_the_last_save():
    assert plan(state(0, job_exit=FINISHED)).final
    assert plan(state(0, job_exit=FINISHED, saved=Saved(step=5))).exit == FINISHED
    assert plan(state(0, job_exit=FINISHED), rules=replace(RULES, save_last=False)).exit == FINISHED
    assert plan(state(0, job_exit=FINISHED, save_hopeless=True)).exit.reason == "save_failed"


def test_a_failing_last_save_is_given_up_early_only_if_every_holder_has_to_stop():
    overdue = state(0, job_exit=FINISHED, replica_exit=SIGNAL, hurried=True, save_overdue=True)
    assert plan(overdue).exit.reason == "save_failed"
    assert plan(overdue, state(1, job_exit=FINISHED)).action == "save"
    assert plan(replace(overdue, hurried=False)).action == "save"


def at_site(replica, **inventory):
    return blank(
        replica, impatient=True, location=Location(f"f{replica}", f"d{replica}"), inventory=Inventory(**inventory)
    )


def test_one_whole_copy_ends_the_retries_of_another_early():
    failing = state(0, job_exit=FINISHED, save_overdue=True, location=Location("f0", "d0"))
    other = state(1, job_exit=FINISHED, location=Location("f1", "d1"))
    assert ids(plan(failing, other).busy) == [0, 1]
    assert plan(failing, replace(other, saved=Saved(step=5))).exit == FINISHED


def test_a_founding_waits_for_unread_storage_during_its_retries_and_for_good_if_it_would_start_from_nothing():
    empty, stocked = at_site(0), at_site(0, has_checkpoints=True, checkpoints=((0, 8),))
    assert plan(stocked, at_site(1, unreadable=True, retrying=True)).cause == "unread"
    assert plan(stocked, at_site(1, unreadable=True, may_hold=40)).action == "audit"
    assert plan(empty, at_site(1, unreadable=True, may_hold=40)).cause == "unread"
    assert plan(empty, at_site(1, unreadable=True)).action == "audit"


def test_a_replica_whose_directory_is_bad_input_founds_the_job_if_it_may_hold_the_best_checkpoint():
    stocked = at_site(0, has_checkpoints=True, checkpoints=((0, 8),))
    founders = [ids(plan(stocked, at_site(1, has_checkpoints=True, may_hold=step)).busy) for step in (40, 5)]
    assert founders == [[1], [0]]


def test_a_newcomer_whose_unread_checkpoints_may_be_ahead_stands_by():
    def takes_part(step, **inventory):
        newcomer = at_site(1, unreadable=True, **inventory)
        return newcomer in plan(state(0, step, location=Location("f0", "d0")), newcomer).busy

    assert not takes_part(5, may_hold=40, retrying=True) and not takes_part(0, may_hold=40)
    assert takes_part(5, may_hold=40) and takes_part(5, may_hold=5, retrying=True)


def test_only_a_checkpoint_of_this_job_moves_it_forward():
    def newcomer(job):
        return blank(1, location=Location("other", "other"), inventory=Inventory(job=job, checkpoints=((0, 400),)))

    holder = state(0, job="ours", location=Location("here", "here"))
    assert [plan(holder, newcomer(job)).action for job in ("ours", "theirs", "")] == ["audit", "heal", "heal"]


def test_only_a_finished_run_makes_the_last_save_and_it_exports_even_a_step_that_is_saved():
    no_data = Exit(outcome="finished", reason="data_exhausted")
    assert [plan(state(0, job_exit=why)).last for why in (FINISHED, no_data, SIGNAL)] == [True, True, False]
    exporter = state(0, job_exit=no_data, exports=True, saved=Saved(step=5, seconds=9))
    assert plan(exporter).last and plan(exporter).action == "save"
    assert plan(exporter, state(1, saved=Saved(step=5, last=True))).exit == no_data
    assert plan(state(0, job_exit=SIGNAL, exports=True, saved=Saved(step=5))).exit == SIGNAL
    assert (
        plan(state(0, job_exit=no_data, exports=True, saved=Saved(step=5), save_hopeless=True)).exit.outcome == "failed"
    )


def test_a_milestone_is_due_whatever_the_interval_and_stays_due():
    rules = replace(RULES, milestone_interval=4)
    assert [plan(state(0, step), rules=rules).action for step in (3, 4, 5)] == ["train", "save", "save"]
    assert plan(state(0, 7, saved=Saved(step=5)), rules=rules).action == "train"


def test_a_connection_is_kept_only_while_all_the_same_members_hold_it():
    group = plan(state(0), state(1)).group
    assert plan(state(0, group=group, round=9), state(1, group=group, round=9)).group == group
    assert plan(state(0, group=group, round=9), state(1, round=9)).group != group
    assert plan(state(0, group=group), state(2, group=group)).group != group


def test_a_newcomer_never_displaces_the_job():
    ours = state(1, job="ours", seniority=3)
    admitted, objections = admit([state(0, 99, job="theirs"), ours, state(2, 99, job="theirs")])
    assert admitted == [ours] and set(objections) == {"i0", "i2"}


def test_a_replica_of_release_1_is_refused_with_the_versions_and_another_program_is_ignored():
    ours = state(0, protocol=VERSION, seniority=5)
    released = '{"replica": 1, "incarnation": "old", "resting": false, "leaving": {"outcome": "odd"}}'
    admitted, objections = admit(decode([encode(ours), released, "", "http://host/checkpoint/"]))
    assert admitted == [ours] and list(objections) == ["old"]
    assert f"version 1 of the protocol, and the running job version {VERSION}" in objections["old"].message


def test_weights_that_are_not_finite_never_beat_sound_ones():
    healing = plan(state(0, 9, digest=UNSOUND), state(1, 8))
    assert (healing.action, ids(healing.busy)) == ("heal", [0])


def test_of_two_with_one_id_the_one_with_the_newer_state_stays():
    stale, fresh = state(0, 5, incarnation="stale", seniority=99), state(0, 9, incarnation="fresh", seniority=1)
    assert admit([stale, fresh])[0] == [fresh]


any_state = st.fixed_dictionaries(
    {
        "step": st.integers(0, 2),
        "lineage": st.sampled_from("ab"),
        "has_state": st.booleans(),
        "heal_backoff": st.booleans(),
        "saving": st.booleans(),
        "replica_exit": st.sampled_from([None, SIGNAL]),
        "audited": st.sampled_from([None, "q"]),
    }
)


@given(st.lists(any_state, min_size=1, max_size=5), st.integers(1, 3))
def test_only_enough_holders_of_the_one_newest_state_ever_train(fields, least):
    states = [state(n, **(f if f["has_state"] else f | {"step": 0, "saving": False})) for n, f in enumerate(fields)]
    made = plan_round(states, "q", replace(RULES, min_members=least))
    assert not set(ids(made.leavers)) & set(ids(made.busy))
    if made.action == "train":
        assert len(made.busy) >= least and set(made.busy) <= set(made.holders)
        assert len({(c.step, c.lineage) for c in made.holders}) == 1
        assert made.holders[0].step == max(c.step for c in states)
    assert all(donor.step == max(c.step for c in states) for donor in made.donors.values())


def test_state_is_examined_before_it_is_saved_or_served():
    assert plan(state(0, 10, digest=None), state(1, 10)).action == "digest"
    assert plan(state(0, digest=None), blank(1)).action == "digest"


def test_a_rollback_waits_for_a_save_in_flight_on_any_replica():
    for first, second in [({"wants_rollback": True},) * 2, ({"digest": "a"}, {"digest": "b"})]:
        assert plan(state(0, **first), state(1, **second)).action == "rollback"
        draining = plan(state(0, **first), state(1, **second, saving=True))
        assert (draining.action, ids(draining.busy)) == ("drain", [1])
