"""A model of both sides of a heal. Each piece of a rank's state has the number that the rank's weights had."""

from typing import NamedTuple

from tests.simulation.oracle import Violation
from tests.simulation.trainer import State, updated
from titan_elastic.protocol.effects import Pieces
from titan_elastic.protocol.progress import Progress
from titan_elastic.protocol.requests import Failure
from titan_elastic.protocol.serving import KEPT_UPDATES

PIECES = ("a", "b", "c", "d")


class Offer(NamedTuple):
    progress: Progress
    state: State
    digest: str | None


class Healer:
    def __init__(self, world, process):
        self._world = world
        self._process = process
        self._trainer = process.trainer
        self._ranks = range(world.job.ranks)
        self.on_offer = None
        self.withdrawals = self.requests = 0
        self.offered_step = -1
        self.sends_until = 0.0
        self.updates = {}
        """By the lineage that each follows, the progress after it and its gradient."""
        self._pieces = {}
        """By piece and rank, the weights, and whether a flipped bit has come into them."""
        self._has_stash = False
        self._update = self._record = None

    def serve(self, order):
        trainer = self._trainer
        trainer.require_own_tensors()
        if order.digest:
            self._world.oracle.serving(self._process)
        self.on_offer, self.offered_step = Offer(trainer.progress, trainer.state, order.digest), trainer.progress.step
        if order.parent is not None:
            kept = [*self.updates.items(), (order.parent, (trainer.progress, trainer.last_update))]
            self.updates = dict(kept[-KEPT_UPDATES:])
        self._world.network.changed.fire()
        self._world.faults.enter(self._process, "serve")
        yield 0.001

    def stop_serving(self):
        self.on_offer, self.withdrawals, self.sends_until = None, self.withdrawals + 1, 0.0
        self._world.network.changed.fire()

    def stash(self, _):
        self._trainer.require_own_tensors()
        self._has_stash = True
        yield 0.05

    def unstash(self, _):
        if not self._has_stash:
            raise Violation("overwritten", f"{self._process.name} has no stash")
        self._has_stash = self._trainer.overwritten = False
        yield 0.05

    def weights(self):
        """Gives each rank's, which are no replica's unless all its pieces are of one state."""
        found = ({self._pieces.get((piece, rank), (piece,))[0] for piece in PIECES} for rank in self._ranks)
        return tuple(None if None in each else each.pop() if len(each) == 1 else -1 for each in found)

    def fetch_pieces(self, order):
        world, process = self._world, self._process
        world.faults.enter(process, "heal")
        world.oracle.overwriting(process, has_stash=self._has_stash)
        self._trainer.overwrite()
        donors = [world.processes[state.incarnation] for state in order.donors]
        if process.node.plan.action == "heal" and process.node.plan.role_of(process.node._ledger.me) == "catch_up":
            world.oracle.fetching(process, donors[0])
        wanted, got = [piece for piece in PIECES if piece not in order.held], [set() for _ in self._ranks]
        shares = [(donor, wanted[place :: len(donors)]) for place, donor in enumerate(donors)]
        yield from process.side_by_side([self._fetch_from(*share, order, got) for share in shares])
        return [Pieces(frozenset(each), frozenset(wanted) - each, len(each), "the transfer broke off") for each in got]

    def _fetch_from(self, donor, pieces, order, got):
        world, theirs = self._world, donor.healer
        ranks = yield from self._wait_for(
            donor, order, lambda: theirs.on_offer and theirs.on_offer.progress.lineage == order.lineage, order.step
        )
        withdrawals, offer = theirs.withdrawals, theirs.on_offer
        if not ranks or not offer or offer.progress.lineage != order.lineage:
            return
        for piece in pieces:
            for rank in ranks:
                self._pieces.pop((piece, rank), None)
            done_at = world.scheduler.now + self._seconds(donor, 1 / len(PIECES))
            while world.scheduler.now < done_at and theirs.withdrawals == withdrawals:
                yield done_at - world.scheduler.now, world.network.changed
            ranks = [rank for rank in ranks if world.network.dial(self._process, donor, rank) == "answered"]
            if theirs.withdrawals != withdrawals or world.bad_donors[donor.replica] > 0:
                ranks = [rank for rank in ranks if rank and world.random() < 0.5 and theirs.withdrawals != withdrawals]
                pieces.clear()
            for rank in ranks:
                self._pieces[piece, rank] = offer.state.weights[rank], offer.state.flipped
                got[rank].add(piece)

    def fetch_update(self, order):
        world, answers = self._world, {}
        assert not self._process.settings.fault_tolerance.semi_sync_method
        self._world.faults.enter(self._process, "heal")
        for state in order.donors:
            donor = world.processes[state.incarnation]
            theirs = donor.healer
            ranks = yield from self._wait_for(donor, order, lambda t=theirs: order.lineage in t.updates, order.step + 1)
            if ranks and (found := theirs.updates.get(order.lineage)):
                yield self._seconds(donor, len(order.held) / len(PIECES) / 3)
                if order.lineage in theirs.updates and donor.alive and world.bad_donors[donor.replica] <= 0:
                    answers |= dict.fromkeys(ranks, found[0])
                    self._update = found[1], order.held
            elif ranks and max(theirs.offered_step, state.step) <= order.step:
                answers = dict.fromkeys(ranks) | answers
            if len(answers) == len(self._ranks):
                break
        return [answers.get(rank, Failure("peer", "no donor has the next step")) for rank in self._ranks]

    def replay(self, order):
        update, held = (self._trainer.reduced_update(), PIECES) if order.reduced else self._update
        self._pieces = {
            (piece, rank): (updated([weights], update if piece in held else 0)[0], flipped)
            for (piece, rank), (weights, flipped) in self._pieces.items()
        }
        yield 0.005

    def fetch_record(self, order):
        digests = []
        for state in reversed(order.donors):
            donor = self._world.processes[state.incarnation]

            def is_offered(theirs=donor.healer):
                offer = theirs.on_offer
                return offer and offer.digest and offer.progress.lineage + offer.progress.detour == order.state

            ranks = yield from self._wait_for(donor, order, is_offered, order.step)
            if len(ranks) < len(self._ranks) or not is_offered():
                return [Failure("peer", "the donor does not offer that state")] * len(self._ranks)
            self._record = donor.healer.on_offer
            digests.append(self._record.digest)
        return [digests] * len(self._ranks)

    def install(self, _):
        yield 0.05
        state = State(self.weights(), self._record.state.cursors, any(flipped for _, flipped in self._pieces.values()))
        if state.weights != self._record.state.weights:
            raise Violation("one model", f"{self._process.name} installs weights that are not its donor's")
        self._has_stash = False
        self._trainer.replace(self._record.progress, state)
        return self._trainer.progress

    def _wait_for(self, donor, order, is_there, step):
        """Gives the ranks that reach the donor, once that has what is asked for, is past it, or has had its time."""
        world, process, theirs = self._world, self._process, donor.healer
        reach = world.liveness_timeout
        calls = [process.dial(donor.incarnation, rank, world.job.timeout, reach) for rank in self._ranks]
        ranks = [rank for rank, answer in enumerate((yield from process.side_by_side(calls))) if answer == "answered"]
        theirs.requests += 0 in ranks
        deadline = world.scheduler.now + order.patience
        while ranks and donor.alive and not is_there() and world.scheduler.now < deadline and not process.stop:
            if theirs.offered_step > step:
                break
            yield deadline - world.scheduler.now, world.network.changed, process.poked
        return ranks if donor.alive else []

    def _seconds(self, donor, share):
        """Gives the time that a transfer takes, for which the donor then counts as sending."""
        world = self._world
        seconds = share * (
            world.job.heal_seconds * (0.5 + world.random() / 2) + 5 * world.network.delay(self._process, donor)
        )
        donor.healer.sends_until = world.scheduler.now + seconds
        return seconds
