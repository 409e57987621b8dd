"""Each takes one fix out of the protocol, to show that the random search would have found its bug."""

import math

from msgspec.structs import replace

from tests.simulation import rounds, trainer
from tests.simulation.healer import Healer
from tests.simulation.process import Process
from tests.simulation.storage import MemoryStore
from titan_elastic.history import check_checkpoints
from titan_elastic.protocol import (
    admissions,
    audit,
    checking,
    copies,
    crosschecks,
    healing,
    inventory,
    members,
    methods,
    node,
    outside,
    pacing,
    pieces,
    plans,
    quorum,
    restoring,
    saving,
    serving,
    steering,
    views,
    voting,
    waiting,
)
from titan_elastic.protocol import ledger as ledger_module
from titan_elastic.protocol.cutoff import Cutoff
from titan_elastic.protocol.direct import DirectRound
from titan_elastic.protocol.effects import Forward, NoteCommands, NoteIdle, StopServing
from titan_elastic.protocol.evidence import Checks
from titan_elastic.protocol.exact import Exact
from titan_elastic.protocol.intervals import next_interval
from titan_elastic.protocol.ledger import Ledger
from titan_elastic.protocol.pins import in_force
from titan_elastic.protocol.requests import Failure
from titan_elastic.protocol.views import View
from titan_elastic.storage.directory import CheckpointDirectory


def _nothing(*_, **__):
    yield from ()


def nan_weights_begin_an_era(patch):
    original = restoring.go_back
    patch(restoring, "go_back", lambda *given, new_era, keep_data: original(*given, new_era=True, keep_data=keep_data))


def only_who_notes_a_rollback_records_it(patch):
    patch(audit, "_finished_a_rollback", lambda *_: False)


def a_late_replica_asks_twice_whether_the_run_ended(patch):
    patch(saving, "is_already_finished", lambda _: False)


def the_highest_id_sits_out_one_step(patch):
    patch(healing, "check_links", _nothing)
    patch(healing, "note_place", lambda *_: None)
    patch(
        plans,
        "without_suspects",
        lambda them, least: them[: max(len(them) - (max(s.rejections for s in them) >= 3), least)],
    )


def always_the_same_donor(patch):
    original = plans.pair_with_donors
    patch(plans, "pair_with_donors", lambda healers, of: original([replace(h, failed_donors=()) for h in healers], of))


def no_generations(patch):
    patch(audit, "next_generation", lambda *_: "")
    patch(CheckpointDirectory, "claim", lambda *_: None)


def no_fence_for_a_late_waker(patch):
    patch(voting, "find_problem", lambda _, answers: next((a.message for a in answers if isinstance(a, Failure)), None))


def the_barrier_waits_for_one_that_missed_the_quorum(patch):
    patch(waiting, "_LOST_REPLY_SECONDS", math.inf)


def seniority_counts_rounds(patch):
    patch(members, "_seniority", lambda state: (-state.round, state.replica, state.incarnation))


def no_time_for_a_member_with_more_shares(patch):
    patch(methods.Synchronous, "meet", _nothing)


def nan_weights_are_blamed_on_the_batch(patch):
    def offer_anyway(_, offer):
        yield from ()
        return offer

    patch(methods.Method, "unless_unsound", offer_anyway)


def the_audit_waits_for_nobody(patch):
    patch(outside, "_is_worth_a_wait", lambda *_: False)


def an_unreadable_roster_shows_nobody(patch):
    patch(outside, "_has_missed_nothing", lambda *_: True)


def every_audit_needs_the_roster(patch):
    patch(outside, "_has_missed_nothing", lambda *_: False)


def the_lowest_id_founds(patch):
    patch(copies, "founder_among", lambda states: states[0])
    patch(copies, "best_elsewhere", lambda _, __, rewind: (0, rewind))
    patch(copies, "ahead_on_disk", lambda *_: None)


def a_link_is_taken_for_a_folder(patch):
    patch(MemoryStore, "irregular", lambda *_: set())


def a_holder_does_not_look_into_the_bucket(patch):
    patch(outside, "_shares_checkpoints_with_one_outside", lambda *_: False)


def every_exit_save_is_hurried(patch):
    patch(saving, "retry_timeout", lambda *_, **__: 60.0)


def no_peers_are_noted(patch):
    patch(inventory, "remember", lambda *_: None)


def a_minority_goes_on(patch):
    patch(views, "_is_majority", lambda some, voters: not voters.isdisjoint(some))


def the_dead_count_as_voters(patch):
    original = View.is_majority
    patch(View, "is_majority", lambda view, some, dead: original(view, some, ()))


def the_lighthouse_makes_a_minority_right(patch):
    def never(*_):
        yield from ()
        return outside._Absent()

    patch(outside, "_watch_the_absent", never)


def a_newer_generation_follows_the_fenced(patch):
    patch(plans, "_is_awaited_by_the_audit", lambda *_: False)


def a_ruling_waits_for_no_quorum(patch):
    patch(quorum, "_patience_at_the_end", lambda ledger: ledger.peer_timeout + ledger.heartbeat_timeout)


def a_ruling_ends_as_no_quorum(patch):
    def unchanged(_, why):
        return why
        yield

    patch(checking, "exit_at_the_deadline", unchanged)


def a_view_that_is_given_up_is_forgotten(patch):
    patch(Ledger, "give_up_view", lambda ledger: setattr(ledger, "view", None))


def a_guest_forgets_its_hosts(patch):
    patch(views.View, "along_with", lambda view, _: view)


def the_roster_is_read_only_before_the_probes(patch):
    def unchanged(_, entries):
        yield from ()
        return entries

    patch(outside, "_as_they_were_left", unchanged)


def who_got_ahead_during_the_probes_counts_as_lost(patch):
    patch(outside, "_overtaken_by", lambda *_: None)


def an_old_launch_leaves_no_trace(patch):
    patch(outside, "_has_been_counted", lambda *_: True)


def a_silent_majority_is_not_fenced(patch):
    def watch(*given, original=outside._watch_the_absent):
        return (yield from original(*given))._replace(may_wake=False)

    patch(outside, "_watch_the_absent", watch)


def every_round_is_the_lighthouses(patch):
    patch(node, "view_after", lambda *_: None)


def a_view_heeds_no_rival(patch):
    patch(admissions, "_has_a_better_rival", lambda *_: False)


def every_heal_pauses(patch):
    patch(plans, "_can_follow", lambda *_: False)


def a_heal_keeps_no_stash(patch):
    patch(pieces, "abandon", _nothing)


def a_follower_trusts_its_copy(patch):
    def agree(ledger, plan, *more, original=voting.exchange, **named):
        agreed = yield from original(ledger, plan, *more, **named)
        if ledger.me in plan.passengers and isinstance(agreed, voting.Agreed):
            return agreed._replace(digest=(yield from pieces.own_digest()))
        return agreed

    patch(voting, "exchange", agree)


def donors_never_linger(patch):
    patch(serving, "linger", _nothing)


def no_round_at_the_barrier(patch):
    original = plans._with_followers
    patch(plans, "_with_followers", lambda *given: replace(original(*given), boarding=False))


def every_digest_blocks(patch):
    patch(Ledger, "may_examine_beside", False)


def the_exchange_compares_no_digests(patch):
    patch(plans.Plan, "examines", property(lambda plan: bool(plan.writers or plan.passengers or plan.boarding)))


def a_follower_never_fetches_ahead(patch):
    patch(Healer, "fetch_ahead", _nothing)


def a_new_view_counts_at_once(patch):
    patch(View, "replacing", lambda view, *_: view)


def a_silent_guest_counts(patch):
    patch(rounds, "GUEST_SILENCE_SECONDS", math.inf)


def a_passenger_has_a_vote_at_once(patch):
    original = Ledger.member_state
    patch(Ledger, "member_state", lambda ledger: replace(original(ledger), on_trial=False))


def commands_are_not_stored(patch):
    patch(steering, "NoteCommands", lambda _: NoteCommands(()))


def an_audit_reads_no_commands(patch):
    patch(steering, "read_stored", _nothing)


def a_follower_replays_with_the_newest_settings(patch):
    original = Ledger.tune
    patch(Ledger, "tune", lambda ledger, _, members=0: original(ledger, ledger.commands, members))


def a_paused_roster_stands_still(patch):
    patch(steering, "NoteIdle", lambda _: NoteIdle(0))


def a_restart_ends_a_stop(patch):
    original = Ledger.__init__
    patch(Ledger, "__init__", lambda ledger, setup, now: original(ledger, setup._replace(restarted=False), now))


def a_spare_knows_only_the_leader(patch):
    patch(DirectRound, "_may_succeed_the_leader", lambda *_: False)


def no_round_waits_for_a_spare(patch):
    patch(DirectRound, "_call_the_spares", _nothing)


def kept_steps_outlive_a_rollback(patch):
    patch(ledger_module, "StopForwarding", StopServing)


def a_spare_compares_no_digest(patch):
    patch(serving, "Forward", lambda progress, alone, _: Forward(progress, alone))


def finished_intervals_are_dealt_anew(patch):
    original = Ledger.member_state
    patch(Ledger, "member_state", lambda ledger: replace(original(ledger), assignment=None))


def the_absent_keep_their_data(patch):
    original = ledger_module.size_of
    patch(ledger_module, "size_of", lambda *arguments: original(*arguments)._replace(absence_steps=10**9))


def an_audit_forgets_former_views(patch):
    patch(View, "could_go_on_without", lambda view, some, dead: view.is_majority(view.voters.difference(some), dead))


def a_lone_edit_is_kept(patch):
    patch(Ledger, "unconfirmed_edits", ())


def a_skip_passes_over_a_members_every_share(patch):
    def judge(method, before, offers, original=Exact.judge):
        verdict = original(method, before, offers)
        owners = [offer.measure.replica for offer in offers for _ in offer.shares]
        return verdict._replace(shares=frozenset(n for n, owner in enumerate(owners) if owner in verdict.culprits))

    patch(Exact, "judge", judge)


def every_launch_has_its_own_pins(patch):
    patch(ledger_module, "in_force", lambda _, own: own)


def pins_are_not_kept_before_the_first_step(patch):
    def member_state(ledger, original=Ledger.member_state):
        return replace(original(ledger), pins=in_force(ledger.progress.pins, ledger.setup.pins))

    patch(Ledger, "member_state", member_state)
    patch(Ledger, "pin", lambda ledger, pins: setattr(ledger, "pins", pins))


def shares_are_dealt_evenly(patch):
    original = pacing.counts
    patch(pacing, "counts", lambda total, paces, held: original(total, (0.0,) * len(paces), held))


def any_hardware_fits(patch):
    original = members._misfit
    patch(members, "_misfit", lambda state, senior: original(replace(state, pins=None), senior))


def retention_knows_of_no_marks(patch):
    original = CheckpointDirectory.prune
    patch(CheckpointDirectory, "prune", lambda *given, back_to: original(*given))


def a_ruling_goes_back_to_the_newest_checkpoint(patch):
    def without(*given, original=Checks.without):
        checks = original(*given)
        return checks.model_copy(update={"back_to": checks.back_to and 10**9})

    patch(Checks, "without", without)


def _owes_only_if(patch, condition):
    def owing(ledger, original=Ledger._checking):
        return (own := original(ledger)) and own._replace(is_owed=own.is_owed and condition(ledger))

    patch(Ledger, "_checking", owing)


def nobody_owes_a_check(patch):
    _owes_only_if(patch, lambda _: False)


def one_with_a_mark_owes_no_check(patch):
    _owes_only_if(patch, lambda it: not it.progress.checks.marks or it.progress.step + 1 == it.settings.training.steps)


def no_spare_checks(patch):
    patch(crosschecks, "_spares", lambda _: ())


def a_checker_shows_any_result(patch):
    def unless_for_a_check(method, offer, original=methods.Method.unless_unsound):
        return offer if offer.digest else (yield from original(method, offer))

    patch(methods.Method, "unless_unsound", unless_for_a_check)


def one_directory_is_tried(patch):
    original = plans._loaders_among
    patch(plans, "_loaders_among", lambda holders: () if plans._failed_rollback(holders) else original(holders))


def an_outage_ends_those_with_a_ruling(patch):
    original = audit._has_something_to_lose
    patch(audit, "_has_something_to_lose", lambda ledger: original(ledger) and not ledger.progress.wants_rollback)


def a_failed_loader_keeps_its_exit(patch):
    patch(audit, "forget_failed_rollback", lambda _: None)


def verify_knows_of_no_ruling(patch):
    patch(check_checkpoints._Checkpoints, "_is_condemned", lambda *_: False)


def an_eviction_puts_heals_off(patch):
    original = plans._heal_or_train
    patch(plans, "_heal_or_train", lambda base, behind, rules: original(base, () if base.leavers else behind, rules))


def two_that_differ_wait_for_nobody(patch):
    patch(crosschecks, "with_wait_for_a_third", lambda plan, *_: plan)


def an_exit_forgets_a_mismatch(patch):
    patch(crosschecks, "_with_ruling_first", lambda plan, _: plan)


def checked_work_is_done_again(patch):
    patch(methods.Synchronous, "_awaits_check", property(lambda _: False, lambda *_: None))


def a_leaver_notes_no_rollback(patch):
    patch(checking, "note_rollback", _nothing)


def a_command_voids_a_check(patch):
    patch(steering, "_has_work_to_commit", lambda state: state.ready)


def a_rewind_clears_no_marks(patch):
    patch(Checks, "cleared_to", lambda checks, _: checks)


def calls_are_ignored(patch):
    original = Cutoff.note
    patch(Cutoff, "note", lambda cutoff, now, steps, _: original(cutoff, now, steps, ()))


def a_call_outlasts_its_round(patch):
    patch(Process, "_callers", lambda process: frozenset(caller for _, caller in process.calls))


def a_cut_member_calls(patch):
    patch(methods.SemiSynchronous, "_may_call", lambda _, offer, is_cut_short: offer.measure.finite)


def a_member_that_blew_up_calls(patch):
    patch(methods.SemiSynchronous, "_may_call", lambda _, offer, is_cut_short: not is_cut_short)


def a_slow_member_waits_for_the_call(patch):
    patch(methods, "Cutoff", lambda me, them, *rest: Cutoff(me, [_with_no_pace(each, me) for each in them], *rest))


def _with_no_pace(state, me):
    return state if state == me else replace(state, share_seconds=0.0)


def one_ready_member_is_enough(patch):
    patch(methods, "Cutoff", lambda me, them, _, began: Cutoff(me, them, 1, began))


def a_slow_member_sends_at_its_end(patch):
    original = methods.SemiSynchronous._cut_short

    def only_to_end(*given, overlap):
        order = original(*given, overlap=overlap)
        return order if order and order.ends else None

    patch(methods.SemiSynchronous, "_cut_short", only_to_end)


def no_sync_waits_for_the_slowest(patch):
    original = Ledger.__init__

    def with_no_waiting(ledger, *given):
        original(ledger, *given)
        ledger.ft = ledger.ft.model_copy(update={"wait_for_slowest": False})

    patch(Ledger, "__init__", with_no_waiting)


def a_sparse_run_ends_as_it_went(patch):
    def with_no_closing(step, settings):
        interval = next_interval(step, settings.replace("fault_tolerance", sync_density=1.0))
        ft = settings.fault_tolerance
        return interval._replace(packed=ft.sync_density < 1 and not interval.last % ft.sync_steps)

    patch(methods, "next_interval", with_no_closing)
    patch(trainer, "next_interval", with_no_closing)


def a_guest_that_missed_an_arrival_is_new(patch):
    original = DirectRound._name_quorum

    def with_no_memory(attempt, *given, **named):
        attempt._ledger.led_quorums = ()
        return original(attempt, *given, **named)

    patch(DirectRound, "_name_quorum", with_no_memory)


def the_absent_get_no_goodbye(patch):
    patch(voting, "leave_the_absent", lambda *_: None)


MUTANTS = {name: value for name, value in list(vars().items()) if getattr(value, "__module__", "") == __name__}
del MUTANTS["_nothing"], MUTANTS["_owes_only_if"], MUTANTS["_with_no_pace"]
NOT_SEARCHED = {
    "the_barrier_waits_for_one_that_missed_the_quorum",
    "the_dead_count_as_voters",
    "every_heal_pauses",
    "donors_never_linger",
    "no_round_at_the_barrier",
    "every_digest_blocks",
    "a_silent_guest_counts",
    "a_passenger_has_a_vote_at_once",
    "a_follower_never_fetches_ahead",
    "a_follower_replays_with_the_newest_settings",
    "a_spare_knows_only_the_leader",
    "no_round_waits_for_a_spare",
    "a_spare_compares_no_digest",
    "finished_intervals_are_dealt_anew",
    "a_lone_edit_is_kept",
    "one_with_a_mark_owes_no_check",
    "an_exit_forgets_a_mismatch",
    "two_that_differ_wait_for_nobody",
    "an_eviction_puts_heals_off",
    "an_outage_ends_those_with_a_ruling",
    "a_rewind_clears_no_marks",
    "a_failed_loader_keeps_its_exit",
    "a_leaver_notes_no_rollback",
    "one_directory_is_tried",
    "verify_knows_of_no_ruling",
    "checked_work_is_done_again",
    "a_command_voids_a_check",
    "a_slow_member_sends_at_its_end",
    "the_absent_get_no_goodbye",
    "a_guest_that_missed_an_arrival_is_new",
    "a_view_that_is_given_up_is_forgotten",
    "a_guest_forgets_its_hosts",
    "a_ruling_waits_for_no_quorum",
    "a_ruling_ends_as_no_quorum",
    "a_newer_generation_follows_the_fenced",
    "a_silent_majority_is_not_fenced",
    "an_old_launch_leaves_no_trace",
    "a_late_replica_asks_twice_whether_the_run_ended",
    "only_who_notes_a_rollback_records_it",
    "the_roster_is_read_only_before_the_probes",
    "who_got_ahead_during_the_probes_counts_as_lost",
}
"""These cost only time or a short batch, or need faults that the search seldom or never draws. Scenarios hold them."""
