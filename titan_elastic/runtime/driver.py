"""Drives the protocol's node on rank 0, and carries out its effects on every rank.

Rank 0 sends each effect to its siblings and gathers their reports, so the ranks cannot disagree on what comes next.
"""

import contextlib
import hmac
import time
from collections.abc import Collection
from typing import Any

import torch

from titan_elastic.config import environment
from titan_elastic.config.live import LIVE_KEYS
from titan_elastic.config.resolve import continues, differences, liveness_timeout
from titan_elastic.history import events
from titan_elastic.job import known_peers, stored_commands
from titan_elastic.job.background import then
from titan_elastic.job.process import Process
from titan_elastic.protocol import effects
from titan_elastic.protocol.deadlines import SectionName
from titan_elastic.protocol.effects import Apply, Await, Compute, CutShort, Effect, End, InnerStep, Notice, Report, Skip
from titan_elastic.protocol.exits import Objection, Stop, refusal
from titan_elastic.protocol.guards import Origin
from titan_elastic.protocol.ledger import Setup
from titan_elastic.protocol.node import Node
from titan_elastic.protocol.pins import Pins
from titan_elastic.protocol.progress import Progress, fingerprint
from titan_elastic.protocol.requests import Failure
from titan_elastic.runtime.donor import Donor
from titan_elastic.runtime.examining import Examiner
from titan_elastic.runtime.healing import Healer
from titan_elastic.runtime.identity import Identity
from titan_elastic.runtime.inbox import Inbox
from titan_elastic.runtime.peers import PeerFailure, Peers
from titan_elastic.runtime.presence import LinkChecker, PresenceServer
from titan_elastic.runtime.quorum import QuorumClient
from titan_elastic.runtime.ranks import Ranks
from titan_elastic.runtime.reduction import Reduction
from titan_elastic.runtime.requests import Requests
from titan_elastic.runtime.rounds import Rounds
from titan_elastic.runtime.state import Checkpointer, Replayer, State

Order = Compute | InnerStep | CutShort | Apply | Skip
"""The effects that only the trainer can carry out."""
_WRITES = Apply | effects.Load | effects.StartAfresh | effects.FetchPieces | effects.Replay | effects.Unstash
_WRITES |= effects.FetchRecord | effects.FetchOwn | effects.Install | effects.RestoreOwn
"""The effects that change the state's tensors."""
_ENDS_A_FETCH = _WRITES | Order | effects.FetchCommit
_NOT_FINITE = "non-finite"
_TICK_SECONDS = 0.2
"""The longest that rank 0 waits before its siblings and the monitor hear from it."""


def _settings_hash(process: Process, but_for: Collection[str] = ()) -> str:
    return fingerprint(sorted(item for item in process.shared_settings.items() if item[0] not in but_for))


def _require_same_settings(process: Process, ranks: Ranks, host: str) -> None:
    """Raises Stop on every rank if one's shared settings are not rank 0's. A collective of all ranks.

    Each host reads its own config, and only rank 0's is compared with the job's.
    """
    hashes = ranks.gather(_settings_hash(process))
    if (odd := next((rank for rank, each in enumerate(hashes) if each != hashes[0]), None)) is None:
        return
    found = ranks.gather((host, process.shared_settings))
    (first_host, first), (odd_host, other) = found[0], found[odd]
    if process.roster:
        process.roster.withdraw()
    message = (
        f"the settings of its rank 0, on {first_host}, differ from those of its rank {odd}, on {odd_host}: "
        f"{differences(first, other)}"
    )
    raise Stop(refusal(process.replica, Objection("settings", message)))


class Driver:
    """The trainer calls `order`, does what that says, and calls `answer` or `commit`. All else happens in `order`."""

    def __init__(
        self,
        process: Process,
        state: State,
        checkpointer: Checkpointer | None,
        ranks: Ranks,
        peers: Peers,
        reduction: Reduction,
        origin: Origin,
        replayer: Replayer | None = None,
        *,
        room_for_shares: int = 0,
        same_passes: bool = False,
        pins: Pins | None = None,
    ) -> None:
        """`Setup` explains the last three arguments."""
        _require_same_settings(process, ranks, origin.host)
        self._process = process
        self._state = state
        self._checkpointer = checkpointer
        self._ranks = ranks
        self._peers = peers
        self._reduction = reduction
        self._can_follow = replayer is not None
        self._donor = Donor(process, state, peers, replayer)
        self._healer = Healer(process, state, peers, replayer)
        self._links = LinkChecker(process.server, peers)
        talks = ranks.leads and process.settings.fault_tolerance.enable
        self._client = QuorumClient(process, peers.computes_on) if talks else None
        directory = checkpointer.directory if checkpointer else None
        self._identity = Identity(process, directory if talks else None) if ranks.leads else None
        self._rounds = Rounds(process.server, peers.connect_timeout, liveness_timeout(process.settings.fault_tolerance))
        self._requests = Requests(process, self._rounds, self._client, directory, self._identity)
        self.incarnation, self.follows = peers.incarnation, ranks.broadcast(process.folder.last_member())
        origins = ranks.gather(origin)
        of_trainer = {"room_for_shares": room_for_shares, "same_passes": same_passes, "pins": pins}
        self._node = Node(self._setup(origins, **of_trainer), time.monotonic()) if ranks.leads else None
        self._presence = PresenceServer(process.server, self._node.presence()) if self._node else None
        self._inbox = Inbox(process.server, self._node.commands) if self._node else None
        self._examiner = Examiner(state, peers.computes_on)
        self._generation = ""
        self._order: Order | None = None
        self._ordered_at = 0.0
        self._answer: Any = None

    def order(self) -> Order:
        """Gives the trainer's next task, and the same until it is answered. A collective of all ranks. Raises Stop."""
        patience = 0.0
        while self._order is None:
            effect = self._next_effect(patience)
            if isinstance(effect, End):
                raise Stop(effect.why, job_over=effect.job_over)
            if isinstance(effect, _WRITES):
                self._wait_for_readers()
            if isinstance(effect, _ENDS_A_FETCH):
                self._healer.stop_fetching()
            if isinstance(effect, Order):
                self._order, self._ordered_at = effect, time.monotonic()
            else:
                section, patience = self._limits(effect)
                with self._process.monitor.section(section) if section else contextlib.nullcontext():
                    self._answer = self._carry_out(effect)
        return self._order

    def answer(self, answer: object) -> None:
        self._order, self._answer = None, answer

    def commit(self, **fields: Any) -> None:
        """Answers an `Apply`, after the optimizer has run. `fields` go into the commit's event."""
        order, process, before = self._order, self._process, self._state.progress.step
        assert isinstance(order, Apply)
        self._adopt(order.progress)
        digest, late = None, None
        if order.digest == "now":
            fields["digest"] = (digest := self._digest()) or _NOT_FINITE
        elif order.digest:
            late = then(self._examiner.begin(), lambda found: {"digest": found or _NOT_FINITE})
        if self._ranks.leads or order.recorded_by_all:
            applying = time.monotonic() - self._ordered_at
            phases = {name: round(spent, 4) for name, spent in (order.fields["phases"] | {"apply": applying}).items()}
            timing = {"seconds": round(order.fields["seconds"] + applying, 4), "phases": phases}
            process.history.emit(events.STEP_COMMITTED, late, **order.fields | timing, **fields)
        self._donor.committed(order.fields["parent"])
        process.monitor.committed(order.progress.step)
        process.stops.after_step(before, order.progress.step)
        self.answer(digest)

    def close(self) -> None:
        if self._client:
            self._client.close()

    def _setup(self, origins: list[Origin], **of_trainer: Any) -> Setup:
        process, client = self._process, self._client
        assert process.roster
        return Setup(
            settings=process.settings,
            incarnation=self.incarnation,
            follows=self.follows,
            job=process.job,
            secret=hmac.digest(process.server.secret, b"card", "sha256").hex()[:8],
            shared_settings=_settings_hash(process, but_for=process.shared_names(LIVE_KEYS)),
            address=process.server.address,
            store=client.store if client else "",
            lighthouse=process.roster.lighthouse,
            ranks=origins,
            progress=self._state.progress,
            continues=continues(process.settings),
            allocation_age=time.time() - process.stops.started,
            can_follow=self._can_follow,
            captures=self._reduction.captured,
            commands=process.commands,
            restarted=environment.is_restart(),
            **of_trainer,
        )

    def _next_effect(self, patience: float) -> Effect:
        """Reports to the node, and carries out the notices that come with its next effect."""
        reports = self._ranks.gather(self._report(), patience)
        if not self._node:
            nothing: tuple[list[Notice], Effect] = ([], Effect())
            notices, effect = self._ranks.broadcast(nothing)
            for notice in notices:
                self._heed(notice)
            return effect
        assert self._presence
        notices, effect = self._node.handle(reports, time.monotonic())
        if self._ranks.size > 1:
            theirs = Await(None, 0.0) if isinstance(effect, Await) else effect
            self._ranks.broadcast(([notice for notice in notices if notice.for_all_ranks], theirs))
        for notice in notices:
            self._heed(notice)
        self._presence.publish(self._node.presence())
        return effect

    def _report(self) -> Report:
        saving, outcomes = self._checkpointer.status() if self._checkpointer else (False, ())
        return Report(
            self._answer,
            self._process.stops.requested or (self._client.refusal if self._client else None),
            self._peers.intact,
            self._peers.liveness.take_deaths(),
            self._links.reached,
            saving,
            outcomes,
            self._presence.take_farewells() if self._presence else (),
            self._client.trouble if self._client else "",
            self._process.location,
            self._donor.requests,
            self._donor.sending,
            self._inbox.proposals if self._inbox else (),
            self._presence.callers if self._presence else frozenset(),
        )

    def _limits(self, effect: Effect) -> tuple[SectionName | None, float]:
        """Gives the monitor's section for an effect, and how much longer than its siblings a rank may take for it."""
        settings, peers = self._process.settings, self._peers
        match effect:
            case Await() | effects.CheckLinks():
                return "other", 0.0
            case effects.Connect() | effects.Exchange() | effects.Reduce():
                return None, (len(peers.members) + 2) * peers.connect_timeout + 3 * peers.timeout + peers.patience
            case effects.HealEffect():
                return "heal", settings.fault_tolerance.heal_timeout_seconds + 2 * peers.timeout
        return "checkpoint", settings.checkpoint.timeout_seconds

    def _carry_out(self, effect: Effect) -> Any:
        match effect:
            case Await(request, seconds):
                seconds = min(max(seconds, 0.0), _TICK_SECONDS)
                self._rounds.remind()
                return self._requests.wait_for(request, seconds) if request else time.sleep(seconds)
            case effects.Connect() | effects.Exchange() | effects.Reduce():
                return self._reduce(effect)
            case effects.Digest():
                return self._digest()
            case effects.Examine():
                self._examiner.begin()
                return None
            case effects.CheckLinks(peers, timeout):
                return self._links.check(peers, timeout)
            case effects.Serve():
                return self._donor.serve()
            case effects.Forward(alone=alone):
                return self._donor.forward(effect, [each.extra for each in self._reduction.contributions(alone=alone)])
            case effects.Stash():
                return self._healer.stash()
            case effects.Unstash():
                return self._healer.unstash()
            case effects.FetchPieces():
                return self._healer.fetch_pieces(effect)
            case effects.FetchUpdate():
                return self._healer.fetch_update(effect)
            case effects.FetchCommit():
                return self._healer.fetch_commit(effect)
            case effects.FetchOwn():
                return self._healer.fetch_own(effect)
            case effects.FetchAhead(update):
                return self._healer.fetch_ahead(update)
            case effects.Replay():
                return self._healer.replay(effect)
            case effects.Board(after):
                return self._healer.board(after)
            case effects.FetchRecord():
                return self._healer.fetch_record(effect)
            case effects.Install():
                return self._healer.install()
        assert self._checkpointer
        match effect:
            case effects.Load() | effects.StartAfresh():
                return self._checkpointer.load(effect)
            case effects.Save():
                return self._checkpointer.save(effect)
            case effects.PrepareSave():
                return self._checkpointer.prepare(self._examiner.begin())
            case effects.Drain():
                return self._checkpointer.drain()
            case effects.SaveOwn():
                return self._checkpointer.save_own(effect)
            case effects.RestoreOwn():
                return self._checkpointer.restore_own()
        raise NotImplementedError(effect)

    def _heed(self, notice: Notice) -> None:
        process = self._process
        match notice:
            case effects.Record(event, fields, rank) if rank in (None, self._ranks.rank):
                process.history.emit(event, **fields)
            case effects.Adopt(progress, generation):
                self._generation, process.stops.signals.holds_state = generation, True
                self._adopt(progress)
                if self._identity:
                    self._identity.generation = generation
            case effects.JoinGroup(group, members, patience, shares):
                self._peers.expect(group, members, patience)
                self._reduction.expect(shares)
                if self._identity:
                    self._identity.members = members
            case effects.LeaveGroup():
                self._reduction.settle()
                self._peers.give_up()
            case effects.WatchLinks(peers):
                self._links.watch(peers)
            case effects.StopServing():
                self._donor.stop_serving()
            case effects.StopForwarding():
                self._donor.stop_forwarding()
            case effects.Announce(quorum):
                self._rounds.announce(quorum)
            case effects.Withdraw():
                self._rounds.withdraw()
            case effects.LeaveLighthouse():
                self.close()
            case effects.Strike(entry) if process.roster:
                process.roster.strike(entry) if entry else process.roster.withdraw()
                known_peers.remove(process.folder.path, entry.incarnation if entry else self.incarnation)
            case effects.NoteMember():
                process.folder.note_member(self.incarnation)
            case effects.NoteJob(job) if self._identity:
                self._identity.join(job)
            case effects.RestoreSecret() if self._identity:
                self._identity.insist_on_secret()
            case effects.NotePeers(peers):
                known_peers.write(process.folder.path, self.incarnation, peers)
            case effects.Retune(values):
                process.retune(values)
                self._state.retune(process)
                self._reduction.retune(process.settings)
            case effects.UseThreads(count):
                torch.set_num_threads(count)
            case effects.Answer() if self._inbox:
                self._inbox.answer(notice)
            case effects.NoteCommands(commands):
                stored_commands.write(process.folder.path, process.replica, commands)
            case effects.NoteIdle(number):
                self._state.restart_metrics()
                if process.roster:
                    process.roster.record_idle_round(number)
            case effects.MarkFinished(step):
                process.folder.unmark_finished() if step is None else process.folder.mark_finished(step)

    def _adopt(self, progress: Progress) -> None:
        self._state.progress = progress
        if self._process.roster:
            self._process.roster.record(progress.era, progress.step, self._generation)
        self._process.history.common["step"] = progress.step

    def _reduce(
        self, effect: effects.Connect | effects.Exchange | effects.Reduce
    ) -> effects.Exchanged | Failure | None:
        try:
            if isinstance(effect, effects.Connect):
                self._peers.connect()
                return None
            if isinstance(effect, effects.Reduce):
                self._reduction.reduce()
                self._peers.confirm()
                return None
            exchanged = self._reduction.exchange(effect)
            self._peers.confirm()
        except PeerFailure as failure:
            self._peers.give_up()  # At once, so that the members stop waiting.
            return Failure("peer", str(failure))
        return exchanged if self._ranks.leads else exchanged._replace(offers=[])

    def _wait_for_readers(self) -> None:
        """Waits for the threads that read the state, which is about to change."""
        with self._process.monitor.section("checkpoint"):
            self._examiner.forget()
            if self._checkpointer:
                self._checkpointer.finish_copying()

    def _digest(self) -> str | None:
        with self._process.monitor.section("checkpoint"):
            return self._examiner.finish()
