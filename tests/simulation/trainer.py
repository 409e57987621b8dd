"""A model of a replica's trainer. Each rank's weights are one number: a hash of all the updates that they have had."""

import math
from typing import NamedTuple

from tests.simulation.bits import gradient
from tests.simulation.intervals import Work
from tests.simulation.oracle import Violation
from titan_elastic.history import events
from titan_elastic.history.events import CommitLine, DealFields
from titan_elastic.protocol.effects import Computed, Exchanged, Loaded, Offer, Stepped
from titan_elastic.protocol.exits import Exit
from titan_elastic.protocol.guards import Measure, Trip
from titan_elastic.protocol.intervals import next_interval
from titan_elastic.protocol.progress import Progress
from titan_elastic.protocol.requests import Failure
from titan_elastic.protocol.shares import Portion

FIRST = Progress(lineage="first")
VALIDATION_INTERVAL, VALIDATION_WAIT_SECONDS = 10, 10.0
_TOKENS = 256
_NO_DATA = Exit(outcome="finished", reason="data_exhausted", message="The data has ended")
_DATA_AWAY = Exit(outcome="failed", reason="data_unavailable", message="The data stayed out of reach")


class State(NamedTuple):
    weights: tuple
    """By rank; None where they are not finite."""
    cursors: tuple
    """By share of the data, the next batch."""
    first: int = 0
    end: float = math.inf
    """The number of the first batch of the present deal, and that at which each share's data ends."""
    flipped: bool = False
    """A bit has flipped in it, or in a state that it came from. The protocol cannot see this field."""


class Contribution(NamedTuple):
    offer: Offer
    basis: State
    reads: list
    """The share and the index of each batch."""
    cursors: dict
    portion: Portion
    process: object = None
    gradients: tuple = ()
    """Where the job needs the same bits: of each share of an exact batch, or else one."""
    error: str = ""
    """The kind of fault that has made them wrong: `lasting`, or `once`."""
    is_kept: bool = True
    slowdown: float = 1.0
    work: Work | None = None
    """Of a sync interval."""


def dealt(state, shares):
    """Gives the state with a new deal, whose batches have numbers that no earlier one had."""
    if len(state.cursors) == shares:
        return state
    first, unread = max(state.cursors), sum(state.end - cursor for cursor in state.cursors)
    return state._replace(cursors=(first,) * shares, first=first, end=first + unread / shares)


def advanced(state, contributions):
    for each in contributions:
        before = enumerate((state := dealt(state, each.portion.dealt)).cursors)
        state = state._replace(cursors=tuple(max(index, each.cursors.get(share, 0)) for share, index in before))
    return state


def update_of(contributions):
    """Gives the reduced gradient, or None if that is not finite."""
    finite = all(each.offer.measure.finite for each in contributions)
    parts = (part for each in contributions for part in each.gradients or [_gradient_of(each)])
    return hash(tuple(parts)) if finite else None


def _gradient_of(contribution):
    return contribution.basis.weights, contribution.offer.weight, *contribution.reads


def updated(weights, update, settings):
    """Under DiLoCo the rate is in the outer gradient already."""
    rate = 0 if settings.fault_tolerance.semi_sync_method else (settings.optimizer.lr, settings.training.steps)
    return tuple(None if old is None or update is None else hash((old, update, rate)) for old in weights)


class Trainer:
    def __init__(self, world, process):
        self._world = world
        self._process = process
        self._ranks = ranks = world.job.ranks
        self.progress = FIRST
        self.state = State(tuple(range(ranks)), (0,) * world.job.first_shares, end=world.job.batches or math.inf)
        self.overwritten = False
        """A heal has written to the tensors, so `state` says only what they were."""
        self._examined = None
        """The digests that are being taken beside the passes, and when they are done."""
        self._own = None
        self._swapped = []
        self._reduced = False
        self._work = None
        self.overlapped = False
        self.after_optimizer = []
        """Faults that wait for the next step."""
        self.bad_first_try = None
        self.blows_up = False
        self.loses_result = None

    @property
    def lacks_data(self):
        """The loader makes the same wait of an error, a hang and a short read."""
        return self._world.data_outages.has("away", self._process.replica)

    def replace(self, progress, state, *, is_examined=True):
        self._world.oracle.replacing(self._process, progress, state, is_examined=is_examined)
        self.progress, self.state, self.overwritten, self._examined = progress, state, False, None

    def spoil(self, rank):
        self._change_weights(rank, lambda _: None)

    def flip_bit(self, rank):
        self._change_weights(rank, lambda weights: weights and weights ^ (1 << self._process.number % 60))
        self.state = self.state._replace(flipped=True)

    def _change_weights(self, rank, change):
        self._world.oracle.spoiled()
        weights = self.state.weights
        self.state = self.state._replace(weights=(*weights[:rank], change(weights[rank]), *weights[rank + 1 :]))

    def overwrite(self):
        self.overwritten, self._own, self._examined = True, None, None

    def forget_digest(self):
        self._examined = None

    def require_own_tensors(self):
        if self.overwritten:
            raise Violation("overwritten", f"{self._process.name} uses tensors that a heal has written to")

    def start_afresh(self, order):
        self.require_own_tensors()
        self.progress = self.progress.replace(era=order.era)
        yield 0.01
        return Loaded(self.progress)

    def examine(self, _=None):
        self._examined = self._examined or (self._digests(), self._world.scheduler.now + self._world.job.digest_seconds)
        yield 0.0

    def digest(self, _=None):
        if not self._examined:
            yield self._world.job.digest_seconds
            return self._digests()
        (digests, done_at), self._examined = self._examined, None
        yield max(done_at - self._world.scheduler.now, 0.0)
        return digests

    def _digests(self):
        of_ranks = self._process.healer.weights() if self.overwritten else self.state.weights
        return [None if weights is None else str(weights) for weights in of_ranks]

    def compute(self, order):
        state = dealt(self.state, order.portion.dealt)
        reads = [(share, state.cursors[share]) for share in order.portion.shares]
        if why := (yield from self._take(reads, state.end, order.seconds_left)):
            return why
        job, slowdown = self._world.job, self._process.machine.slowdown
        passes = math.ceil(job.first_shares / job.size) if job.method == "exact" else 1 + job.later
        seconds = self._pass_seconds() * order.portion.passes / passes
        self._world.read_up_to = max(self._world.read_up_to, *(index for _, index in reads))
        if order.check:
            self._world.faults.enter(self._process, "check")
        yield seconds * len(reads)
        if slowdown > 1:  # Its machine may have been well again for minutes.
            self._world.oracle.disturbed()
        offer = self._offer(self._is_finite(reads), len(reads), seconds)
        self._own = Contribution(offer, self.state, reads, {share: index + 1 for share, index in reads}, order.portion)
        if job.needs_same_bits:
            self._own = self._with_bits(self._own._replace(slowdown=slowdown), order)
        return Computed(self._own.offer, self._transient())

    def _with_bits(self, own, order):
        process, offer, weights = self._process, own.offer, self.state.weights
        machine, is_exact = process.machine, self._world.job.method == "exact"
        parts = [[read] for read in own.reads] if is_exact else [own.reads]
        gradients = [gradient(weights, part, order.seed, process.threads) + machine.error for part in parts]
        error = "lasting" if machine.error else ""
        if machine.errs_once == "work" or (machine.errs_once and order.check):
            gradients[0] += int(2**40 * self._world.random())
            error, machine.errs_once = error or "once", ""
        if is_exact:
            offer = offer._replace(shares=tuple(self._offer(self._is_finite(part), 1, 0.0).measure for part in parts))
        if order.check:  # A wrong factor changes no NaN.
            is_finite = self._is_finite(parts[0])
            offer = offer._replace(digest=str(gradients[0]) if is_finite else "nan")
            self._world.bits.computed(process, is_wrong=self.state.flipped or (is_finite and bool(error)))
        is_kept = order.check != "other"
        return own._replace(offer=offer, process=process, gradients=tuple(gradients), error=error, is_kept=is_kept)

    def inner_step(self, order):
        world, (share,), state = self._world, order.portion.shares, dealt(self.state, order.portion.dealt)
        if order.first:
            interval = next_interval(self.progress.step, self._process.settings)
            length = interval.last - self.progress.step
            self._work = Work(interval, length, world.scheduler.now, state.cursors[share], order.portion)
        work = self._work
        read, work.last_step_began = (share, work.next_batch), world.scheduler.now
        if why := (yield from self._take([read], state.end, order.seconds_left)):
            return why
        work.slowdowns.add(self._process.machine.slowdown)
        seconds = self._pass_seconds()
        yield seconds
        work.next_batch, work.step_seconds, work.ended = work.next_batch + 1, seconds, world.scheduler.now
        world.intervals.computed(read)
        trip, spoiled, self.blows_up = None, self.blows_up or None in self.state.weights, False
        if self._is_finite([read]) and not spoiled:
            work.reads.append(read)
        else:
            self._record_skip([read])
            if not spoiled and world.job.nan_action == "rollback":
                trip = Trip("nan", self._process.replica, self._process.origins[0], "loss", math.nan, None, "rollback")
        step = self.progress.step + len(work.reads)
        if step >= work.interval.sends_after or trip or spoiled:
            self._send(work, order)
        if not (work.is_whole or trip or spoiled):
            return Stepped(step, seconds, work.sent_after is not None, self._transient())
        return Computed(self._end_interval(work, finite=not spoiled, trip=trip), self._transient())

    def cut_short(self, order):
        work = self._work
        self._world.intervals.cutting(self._process, work, order)
        self._send(work, order)
        yield 0.001
        if order.ends:
            return Computed(self._end_interval(work, finite=None not in self.state.weights))
        return Stepped(self.progress.step + len(work.reads), 0.0, True)

    def call(self):
        self._world.intervals.calling(self._process, self._own)

    def _send(self, work, order):
        """Takes the outer gradient, unless that has been taken."""
        if work.sent_after is None:
            work.sent_after = len(work.reads)
            work.overlaps = order.overlap and work.interval.sends_after < work.interval.last

    def _end_interval(self, work, *, finite, trip=None):
        """Gives the offer. Its seconds are those of a whole interval, so that a straggler is still named."""
        weight = 1.0 if self._world.job.waits_for_slowest else max(work.sent_after, 1) / self._process.stride
        offer = self._offer(finite, len(work.reads), work.step_seconds * work.length)._replace(trip=trip, weight=weight)
        offer = offer._replace(measure=offer.measure._replace(is_typical=work.is_whole or not finite))
        cursors, self.overlapped = {work.portion.shares[0]: work.next_batch}, work.overlaps
        self._own = Contribution(offer, self.state, work.reads, cursors, work.portion, work=work)
        return offer

    def _take(self, reads, end, seconds_left):
        self.require_own_tensors()
        world, process = self._world, self._process
        deadline = world.scheduler.now + min(process.settings.dataloader.retry_timeout_seconds, seconds_left)
        while self.lacks_data:
            if world.scheduler.now >= deadline or process.stop:
                return process.stop or _DATA_AWAY
            yield deadline - world.scheduler.now, world.network.changed, process.poked
        return _NO_DATA if any(index + 1 > end for _, index in reads) else None

    def _pass_seconds(self):
        return self._world.job.step_seconds * self._process.machine.slowdown * (0.98 + 0.02 * self._world.random())

    def _is_finite(self, reads):
        return None not in self.state.weights and self._world.bad_batches.isdisjoint(reads)

    def _transient(self):
        origin, self.bad_first_try = self.bad_first_try, None
        return origin

    def _offer(self, finite, batches, seconds):
        origin, loss = self._process.origins[0], 3.0 if finite else math.nan
        shares = 1 if self._process.settings.fault_tolerance.semi_sync_method else batches
        return Offer(_TOKENS * batches, Measure(self._process.replica, loss, loss, origin, origin, shares), seconds)

    def exchange(self, order):
        process = self._process
        self._world.faults.enter(process, "exchange")
        if self._world.job.reduce_seconds:
            yield self._world.job.reduce_seconds
        notes = yield from self._collective("exchange", (order.state, None if order.abstain else self._own))
        if isinstance(notes, Failure):
            return [notes] * self._ranks
        self._swapped = [contribution for _, contribution in notes if contribution]
        semi_sync = process.settings.fault_tolerance.semi_sync_method
        self._reduced = self.overlapped if semi_sync else self._world.job.keep_gradients
        self.overlapped = False
        answer = Exchanged([(state, each and each.offer) for state, each in notes], self._reduced)
        return (yield from self._unless_lost([answer] * self._ranks, now=self._reduced))

    def connect(self, _):
        failure = yield from self._process.connection.connect()
        if failure:
            self._process.leave_group()
        return [failure] * self._ranks

    def contributions(self, *, alone=False):
        if not (alone or self._reduced):
            raise Violation("one model", f"{self._process.name} replays gradients that were not reduced")
        return [self._own] if alone else self._swapped

    def reduce(self, _):
        result = yield from self._collective("reduce", None)
        self._reduced = not isinstance(result, Failure)
        return (yield from self._unless_lost([None if self._reduced else result] * self._ranks, now=True))

    def _collective(self, kind, note):
        result = yield from self._process.connection.swap(kind, note)
        if isinstance(result, Failure):
            self._process.leave_group()
        return result

    def _unless_lost(self, answers, *, now):
        """One rank may miss a result that all the other members have."""
        if now and self.loses_result is not None:
            answers[self.loses_result], self.loses_result = Failure("peer", "the result was lost"), None
            self._world.oracle.disturbed()
            self._reduced = False
            yield 0.1
        return answers

    def apply(self, order):
        process, before, fields = self._process, self.progress.step, order.fields
        alone = order.alone
        if process.healer.on_offer:
            raise Violation("offer", f"{process.name} changes tensors that are on offer")
        contributions = [self._own] if alone else self._swapped
        self._world.oracle.applying(process, order, contributions, reduced=alone or self._reduced)
        self._world.bits.deciding(process, order.progress, contributions)
        self._world.intervals.applying(process, order.progress, contributions)
        yield 0.005
        weights, self._examined = updated(self.state.weights, update_of(contributions), process.settings), None
        self.state = advanced(self.state, contributions)._replace(weights=weights)
        while self.after_optimizer:
            self.after_optimizer.pop()()
        process.adopt(order.progress)
        digests = self._digests() if order.digest else [None] * self._ranks
        readers = len(self.state.cursors) * self._ranks
        microbatches = self._ranks * sum(len(each.reads) for each in contributions)
        for rank, digest in enumerate(digests):
            reads, step = self._reads(self._own.reads, rank), order.progress.step
            line = CommitLine(
                events.STEP_COMMITTED,
                process.wall_time,
                process.replica,
                rank,
                step,
                fields["lineage"],
                fields["parent"],
                fields["members"],
                fields["loss"],
                fields["tokens"],
                fields["total_tokens"],
                lr=process.settings.optimizer.lr,
                schedule=step,
                microbatches=microbatches,
                deal=DealFields(readers, readers, 0, 0, self.state.first),
                reads=reads,
                batches=[f"{stream}-{index}" for stream, index, *_ in reads],
                steps=step - before,
                digest=(digest or "non-finite") if order.digest else None,
                generation=fields["generation"],
            )
            process.write(rank, line)
        process.healer.committed(fields["parent"])
        self._world.committed(process, order)
        if order.digest:
            digests = yield from self.digest() if order.digest == "now" else self.examine()
        if self._world.job.validates and before // VALIDATION_INTERVAL < step // VALIDATION_INTERVAL:
            yield from self._validate()
        return digests

    def _validate(self):
        """Waits a while for held-out data that is away, and then skips the validation."""
        world, deadline = self._world, self._world.scheduler.now + VALIDATION_WAIT_SECONDS
        while world.held_out_outages.has("away", self._process.replica) and world.scheduler.now < deadline:
            yield deadline - world.scheduler.now, world.network.changed

    def skip(self, order):
        contributions = [self._own] if order.alone else self._swapped
        verdict = order.verdict
        if self._world.job.method == "exact":
            shares = [(each, share, index) for each in contributions for share, index in each.reads]
            shares = [each._replace(reads=[(share, at)], cursors={share: at + 1}) for each, share, at in shares]
            culprits = [shares[number] for number in sorted(verdict.shares)]
        else:
            culprits = [each for each in contributions if each.offer.measure.replica in verdict.culprits]
        culprits = culprits if verdict.action != "abort" else []
        self.state = advanced(self.state, culprits)
        for each in culprits:
            self._record_skip(each.reads)
        yield 0.001

    def _reads(self, reads, rank):
        return [(share * self._ranks + rank, index, 0, share * self._ranks + rank) for share, index in reads]

    def _record_skip(self, reads):
        for rank in range(self._ranks):
            self._process.emit(
                events.DATA_SKIPPED, rank, deal={"restarts": 0, "order": 0}, reads=self._reads(reads, rank)
            )
