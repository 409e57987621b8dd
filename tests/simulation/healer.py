"""A model of both sides of a heal. Each piece of a rank's state has the number that the rank's weights had."""

import math
from types import SimpleNamespace
from typing import NamedTuple

from msgspec.structs import replace

from tests.simulation.oracle import Violation
from tests.simulation.trainer import State, advanced, update_of, updated
from titan_elastic.protocol.effects import Commit, Pieces
from titan_elastic.protocol.progress import Progress
from titan_elastic.protocol.requests import Failure
from titan_elastic.protocol.serving import KEPT_UPDATES

PIECES = ("a", "b", "c", "d")
_NO_PATIENCE = SimpleNamespace(patience=0.0)


class Offer(NamedTuple):
    progress: Progress
    state: State


class Healer:
    def __init__(self, world, process):
        self._world = world
        self._process = process
        self._trainer = process.trainer
        self._ranks = range(world.job.ranks)
        self.on_offer = None
        self.withdrawals = self.requests = 0
        self.offered_step = -1
        self._sends = {}
        """By kind and step, until when it is being sent."""
        self._awaited = []
        """The lineages after which receivers wait for an update."""
        self.forwarded_step = -1
        self.updates = {}
        """By the lineage that each follows, the progress after it and its gradient."""
        self._commits = {}
        """By the same, the `Commit`, whether it has been made, and the state that it leads to, less the weights."""
        self._pieces = {}
        """By piece and rank, the weights, and whether a flipped bit has come into them."""
        self._has_stash = False
        self._update = self._record = self._ahead = None
        self._is_commit = False
        """The update and the record came together."""

    def sending(self):
        now, awaited = self._world.scheduler.now, (self.updates.get(lineage) for lineage in self._awaited)
        steps = [step for (_, step), until in self._sends.items() if now < until] if self._sends else []
        return min(steps + [found[0].step for found in awaited if found], default=None)

    def serve(self, _):
        trainer = self._trainer
        trainer.require_own_tensors()
        if self._process.node.plan.action == "heal":
            self._world.oracle.serving(self._process)
        self.on_offer, self.offered_step = Offer(trainer.progress, trainer.state), trainer.progress.step
        self._world.network.changed.fire()
        self._world.faults.enter(self._process, "serve")
        yield 0.001

    def forward(self, order):
        if not order.alone:
            self._world.oracle.deciding(self._process, order.progress)
        contributions, parent = self._trainer.contributions(alone=order.alone), self._trainer.progress.lineage
        self._world.bits.deciding(self._process, order.progress, contributions)
        update = order.progress, update_of(contributions)
        if not self.on_offer or self.on_offer.state[1:3] != self._trainer.state[1:3]:
            raise Violation("offer", f"{self._process.name} forwards a step, and has not offered the state before it")
        self._commits = {lineage: self._commits[lineage] for lineage in self.updates}
        self._commits[parent] = [
            Commit(order.progress, order.digest),
            False,
            advanced(self._trainer.state, contributions),
        ]
        self.updates = dict([*self.updates.items(), (parent, update)][-KEPT_UPDATES:])
        self.forwarded_step = order.progress.step
        self._world.network.changed.fire()
        self._world.faults.enter(self._process, "serve")
        yield 0.001

    def committed(self, parent):
        if parent in self.updates:
            self._commits[parent][1] = True

    def board(self, _):
        self._trainer.overlapped = False
        yield 0.001

    def stop_serving(self):
        self.on_offer, self.withdrawals = None, self.withdrawals + 1
        self._sends = {what: until for what, until in list(self._sends.items())[-2:] if what[0] == "update"}
        self._world.network.changed.fire()

    def stash(self, _):
        self._trainer.require_own_tensors()
        self._has_stash = True
        yield 0.05

    def unstash(self, _):
        if not self._has_stash:
            raise Violation("overwritten", f"{self._process.name} has no stash")
        self._has_stash = self._trainer.overwritten = False
        self._trainer.forget_digest()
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
            donor,
            order,
            lambda: theirs.on_offer and theirs.on_offer.progress.lineage == order.lineage,
            lambda: theirs.offered_step > order.step,
        )
        withdrawals, offer = theirs.withdrawals, theirs.on_offer
        if not ranks or not offer or offer.progress.lineage != order.lineage:
            return
        for piece in pieces:
            for rank in ranks:
                self._pieces.pop((piece, rank), None)
            done_at = world.scheduler.now + self._seconds(donor, ("state", order.step), 1 / len(PIECES))
            while world.scheduler.now < done_at and theirs.withdrawals == withdrawals:
                yield done_at - world.scheduler.now, world.network.changed
            ranks = [rank for rank in ranks if world.network.dial(self._process, donor, rank) == "answered"]
            if theirs.withdrawals != withdrawals or world.bad_donors[donor.replica] > 0:
                ranks = [rank for rank in ranks if rank and world.random() < 0.5 and theirs.withdrawals != withdrawals]
                pieces.clear()
            for rank in ranks:
                self._pieces[piece, rank] = offer.state.weights[rank], offer.state.flipped
                got[rank].add(piece)

    def fetch_ahead(self, order):
        update = replace(order.update, donors=order.update.donors[:1])
        self._ahead = update, self._world.scheduler.spawn(self._fetch_update(update), self._process)
        yield 0.0

    def fetch_update(self, order):
        self._world.faults.enter(self._process, "heal")
        (begun, task), self._ahead, self._is_commit = self._ahead or (None, None), None, False
        if begun and (begun.lineage, begun.held) == (order.lineage, order.held):
            has_begun = order.lineage in self._world.processes[begun.donors[0].incarnation].healer.updates
            while has_begun and not task.done:
                yield math.inf, task
            if task.done and all(isinstance(answer, Progress) for answer in task.result[0]):
                answers, self._update = task.result
                return answers
        answers, self._update = yield from self._fetch_update(order)
        return answers

    def _fetch_update(self, order):
        world, answers, update = self._world, {}, None
        for state in order.donors:
            donor = world.processes[state.incarnation]
            theirs = donor.healer
            theirs._awaited.append(order.lineage)
            try:
                ranks = yield from self._wait_for(
                    donor,
                    order,
                    lambda t=theirs: order.lineage in t.updates,
                    lambda t=theirs: t.updates and t.forwarded_step > order.step + 1,
                )
            finally:
                theirs._awaited.remove(order.lineage)
            if ranks and (found := theirs.updates.get(order.lineage)):
                yield self._seconds(donor, ("update", found[0].step), len(order.held) / len(PIECES) / 3)
                if order.lineage in theirs.updates and donor.alive and world.bad_donors[donor.replica] <= 0:
                    answers |= dict.fromkeys(ranks, found[0])
                    update = found[1], order.held
            elif ranks and max(theirs.forwarded_step, state.step) <= order.step:
                answers = dict.fromkeys(ranks) | answers
            if len(answers) == len(self._ranks):
                break
        return [answers.get(rank, Failure("peer", "no donor has the next step")) for rank in self._ranks], update

    def fetch_commit(self, order):
        world = self._world
        world.faults.enter(self._process, "heal")
        for state in order.donors:
            donor = world.processes[state.incarnation]
            theirs = donor.healer
            ranks = yield from self._wait_for(donor, _NO_PATIENCE, lambda: True, lambda: True)
            if len(ranks) < len(self._ranks):
                continue
            if order.lineage in theirs.updates and (found := theirs._commits[order.lineage])[1]:
                progress, update = theirs.updates[order.lineage]
                yield self._seconds(donor, ("update", progress.step), 1 / 3)
                if order.lineage in theirs.updates and donor.alive and world.bad_donors[donor.replica] <= 0:
                    self._update, self._record, self._is_commit = (update, PIECES), Offer(progress, found[2]), True
                    return found[0]
            elif state.step <= order.step:
                return None
        return Failure("peer", "no donor has the next commit")

    def fetch_own(self, order):
        """The model has no inner optimizer, so this only takes its time, or until the donor moves on."""
        world, donor = self._world, self._world.processes[order.donor.incarnation]
        if (yield from self._wait_for(donor, _NO_PATIENCE, lambda: True, lambda: True)):
            withdrawals = donor.healer.withdrawals
            done_at = world.scheduler.now + self._seconds(donor, ("state", order.step), 2 / 3)
            while world.scheduler.now < done_at and donor.alive and donor.healer.withdrawals == withdrawals:
                yield done_at - world.scheduler.now, world.network.changed

    def _take_own_pieces(self):
        """A spare's pieces are its own state."""
        if not (trainer := self._trainer).overwritten:
            weights, flipped = trainer.state.weights, trainer.state.flipped
            self._pieces = {(piece, rank): (weights[rank], flipped) for piece in PIECES for rank in self._ranks}

    def replay(self, order):
        self._trainer.forget_digest()
        self._take_own_pieces()
        self._trainer.overwritten = True
        update, held = (update_of(self._trainer.contributions()), PIECES) if order.reduced else self._update
        self._pieces = {
            (piece, rank): (updated([weights], update if piece in held else 0, self._process.settings)[0], flipped)
            for (piece, rank), (weights, flipped) in self._pieces.items()
        }
        if (order.reduced or self._is_commit) and self._process.replica in self._world.bad_replays:
            self._world.bad_replays.remove(self._process.replica)
            self._world.oracle.spoiled()
            self._pieces = {key: (each and each ^ 1, True) for key, (each, _) in self._pieces.items()}
        yield 0.005

    def fetch_record(self, order):
        donor = self._world.processes[order.donor.incarnation]

        def is_offered():
            offer = donor.healer.on_offer
            return offer and offer.progress.lineage + offer.progress.detour == order.state

        self._trainer.forget_digest()
        ranks = yield from self._wait_for(donor, order, is_offered, lambda: donor.healer.offered_step > order.step)
        if len(ranks) < len(self._ranks) or not is_offered():
            return Failure("peer", "the donor does not offer that state")
        self._record, self._is_commit = donor.healer.on_offer, False
        return self._record.progress

    def install(self, _):
        ledger, theirs = self._process.node._ledger, self._record.state
        yield 0.005 if ledger.is_spare else 0.05
        self._take_own_pieces()
        state = theirs._replace(weights=self.weights(), flipped=any(flipped for _, flipped in self._pieces.values()))
        is_spoiled = state.flipped or theirs.flipped or None in theirs.weights
        if self._is_commit:
            self._world.oracle.took_commit(self._process, self._record.progress, state)
        elif state.weights != theirs.weights and not (
            is_spoiled and (self._process.node.plan.passengers or ledger.is_spare)
        ):
            raise Violation("one model", f"{self._process.name} installs weights that are not its donor's")
        self._has_stash = False
        self._trainer.replace(self._record.progress, state, is_examined=not ledger.is_spare)
        return self._trainer.progress

    def _wait_for(self, donor, order, is_there, is_past):
        """Gives the ranks that reach the donor, once that has what is asked for, is past it, or has had its time."""
        world, process, theirs = self._world, self._process, donor.healer
        reach = world.liveness_timeout
        calls = [process.dial(donor.incarnation, rank, world.job.timeout, reach) for rank in self._ranks]
        ranks = [rank for rank, answer in enumerate((yield from process.side_by_side(calls))) if answer == "answered"]
        theirs.requests += 0 in ranks
        deadline = world.scheduler.now + order.patience
        while ranks and donor.alive and not is_there() and world.scheduler.now < deadline and not process.stop:
            if is_past():
                break
            yield deadline - world.scheduler.now, world.network.changed, process.poked
        return ranks if donor.alive else []

    def _seconds(self, donor, what, share):
        """Gives the time that a transfer takes, for which the donor then counts as sending."""
        world = self._world
        seconds = share * (
            world.job.heal_seconds * (0.5 + world.random() / 2) + 5 * world.network.delay(self._process, donor)
        )
        donor.healer._sends[what] = world.scheduler.now + seconds
        return seconds
