"""A replica's rounds: it shows its card, gets the plan, and does its part, until the plan is to train."""

import hmac
import math
import time

from titan_elastic.config.resolve import group_size
from titan_elastic.job.process import Process, refusal
from titan_elastic.policy.cards import Card, Saved, admit, fingerprint
from titan_elastic.policy.exits import FINISHED, Exit, Stop, save_failed
from titan_elastic.policy.rounds import Plan, Rules, plan_round
from titan_elastic.replication.audit import audit
from titan_elastic.replication.healing import Healer
from titan_elastic.replication.meeting import Meeting, NoQuorum
from titan_elastic.replication.membership import Membership
from titan_elastic.replication.peers import Peers
from titan_elastic.replication.ranks import Ranks
from titan_elastic.replication.state import Keeper, State
from titan_elastic.replication.transport import StreamTransport


class Attendance:
    def __init__(self, process: Process, state: State, keeper: Keeper | None, ranks: Ranks, peers: Peers) -> None:
        settings = self._settings = process.settings
        self._process = process
        self._state = state
        self._keeper = keeper
        self._ranks = ranks
        self._peers = peers
        transport = StreamTransport(process.door, peers.timeout, lambda: bool(process.stops.signals.received))
        self._healer = Healer(process, state, ranks, peers, transport)
        self._meeting = Meeting(process, ranks, peers, transport)
        self.membership = Membership(process.history) if ranks.leads else None
        self._rules = Rules(
            group_size=group_size(settings),
            min_members=settings.fault_tolerance.min_replica_size if settings.fault_tolerance.enable else 1,
            interval=settings.checkpoint.interval if keeper else None,
            save_last=not settings.resilience.disable_last_saving,
        )
        self.me = ranks.broadcast(
            Card(
                replica=process.replica,
                incarnation=process.incarnation,
                job=process.job,
                secret=hmac.digest(process.door.secret, b"card", "sha256").hex()[:8],
                settings=fingerprint(sorted(process.shared_settings.items())),
                door=process.door.address,
                store=self._meeting.store,
                times_saves=settings.resilience.exit_duration_in_mins is not None,
            )
        )
        self.digest: str | None = None
        """Of the whole replica, if its last commit was a digest step."""
        self.healed = False
        self._settled = False
        self._audited: str | None = None
        self._seniority = 0
        self._objected = False
        self._arrived: float | None = None

    def next_step(self) -> Plan:
        """Returns a plan in which this replica trains. Raises Stop."""
        self._meeting.made_progress()
        try:
            while not (plan := self._round()):
                pass
        except NoQuorum as error:
            self._stop_alone(error.why)
            raise Stop(error.why) from None
        return plan

    def close(self) -> None:
        self._meeting.close()

    def _round(self) -> Plan | None:
        meeting, peers = self._meeting, self._peers
        meeting.compare_reasons_to_leave()
        quorum, cards = meeting.swap(self._card(), self._state.progress)
        self._healer.withdraw()
        me = self.me = next(card for card in cards if card.incarnation == self.me.incarnation)
        present, objections = admit(cards)
        if not self._admitted(objections.get(me.incarnation)):
            return None
        plan = plan_round(present, quorum, self._rules)
        meeting.note_plan(plan, someone_goes=bool(plan.leavers or objections))
        self._learn(plan, quorum)
        if self.membership:
            self.membership.observe(me, present, plan)
        if plan.exit:
            if plan.exit.outcome == "finished" and self._ranks.leads:
                self._process.folder.mark_finished(plan.holders[0].step)
            raise Stop(plan.exit, job_over=True)
        if me in plan.leavers and me.leaving:
            raise Stop(me.leaving, job_over=plan.job_over)
        if plan.action == "train" and me in plan.holders:
            peers.expect(plan.group, plan.holders)
            return plan
        try:
            self._play_part(plan, quorum, present)
        finally:
            meeting.done_with(me.round)
        return None

    def _play_part(self, plan: Plan, quorum: str, present: list[Card]) -> None:
        me, meeting = self.me, self._meeting
        if plan.action == "wait":
            meeting.pause(plan.reason, has_deadline=not plan.starting)
            return
        if plan.action == "audit" and me in plan.busy:
            self._audit(quorum, present)
            return
        if plan.action == "save" and me in plan.busy:
            assert self._keeper
            self._keeper.drain() if plan.drain_only else self._keeper.save(final=plan.final)
        elif me in plan.donors.values():
            self._healer.offer()
        elif me in plan.busy and self._healer.heal(plan.donors[me.incarnation]):
            self.healed, self.digest = True, None
            self._learn_of(plan.saved, replace=True)
            self._settle()
        meeting.done_with(me.round)
        heals = plan.action == "heal"
        timeout = (
            self._settings.fault_tolerance.heal_timeout_seconds if heals else self._settings.checkpoint.timeout_seconds
        )
        if others := [card for card in plan.busy if card != me]:
            meeting.wait_for(others, timeout, interruptible=heals)
        meeting.made_progress()

    def _audit(self, quorum: str, present: list[Card]) -> None:
        before = self._state.progress
        reason = audit(self._process, self._state, self._keeper, self._ranks, present, settled=self._settled)
        if reason:
            self._meeting.pause(reason)
            return
        if self._state.progress != before:
            self.digest = None
            self._meeting.made_progress()
        self._audited = quorum
        self._settle()

    def _admitted(self, objection: str | None) -> bool:
        """It takes two rounds to be refused: a card in one round may be the last word of a process that has died."""
        if objection and self._objected:
            if self._process.roster and not self._settled:
                self._process.roster.withdraw()
            raise refusal(self.me.replica, objection)
        self._objected = objection is not None
        self._seniority += not self._objected
        return not self._objected

    def _learn(self, plan: Plan, quorum: str) -> None:
        if not plan.starting:
            self._arrived = -math.inf  # The wait for the whole group happens once.
        if plan.audited:
            self._audited = quorum
        if self.me in plan.holders:
            if not self._settled:
                self._settle()
            self._learn_of(plan.saved)

    def _learn_of(self, saved: Saved, *, replace: bool = False) -> None:
        if self._keeper:
            self._keeper.learn_of(saved, replace=replace)
            self._process.stops.save_seconds = max(self._process.stops.save_seconds, saved.seconds)

    def _settle(self) -> None:
        self._settled = self._process.stops.signals.holds_state = True
        self._process.history.common["step"] = self._state.progress.step
        if self._process.roster:
            self._process.roster.record(self._state.progress.era, self._state.progress.step)

    def _stop_alone(self, why: Exit) -> None:
        """With no quorum to name a writer, each replica saves for itself."""
        self._meeting.close()
        keeper, step = self._keeper, self._state.progress.step
        if not self._settled or self._ranks.decide(self._process.folder.finished_at) is not None:
            return
        if keeper and (why != FINISHED or self._rules.save_last):
            keeper.drain()
            while self._ranks.broadcast(keeper.saved.step < step and not keeper.hopeless):
                keeper.save(final=True, alone=True)
            if self._ranks.broadcast(keeper.saved.step < step):
                raise Stop(save_failed(step))
        if why.outcome == "finished" and self._ranks.leads:
            self._process.folder.mark_finished(step)

    def _card(self) -> Card:
        progress, keeper, now = self._state.progress, self._keeper, time.monotonic()
        self._arrived = self._arrived or now
        finished = self._settled and progress.step >= self._settings.training.steps
        facts = {
            "round": self.me.round + 1,
            "seniority": self._seniority,
            **progress.model_dump(include={"era", "step", "lineage", "tokens"}),
            "digest": self.digest,
            "settled": self._settled,
            "healed": self.healed,
            "impatient": now >= self._arrived + self._settings.fault_tolerance.start_timeout_seconds,
            "audited": self._audited,
            "group": self._peers.group,
            "resting": self._healer.resting,
            "coasting": self._meeting.coasting,
            "leaving": self._meeting.leaving,
            "ending": FINISHED if finished else self._process.stops.ending,
        }
        if keeper:
            facts |= {
                "saving": keeper.saving,  # Read before `saved`: a save may end in between.
                "saved": keeper.saved,
                "save_failures": keeper.failures,
                "save_resting": keeper.resting,
                "save_hopeless": keeper.hopeless,
            }
        return self.me.model_copy(update=facts)
