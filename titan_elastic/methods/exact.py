"""Reduces the gradients of an exact step, to bits that do not depend on who computed which share.

A ring's order of additions depends on its members. Here each member owns a slice of every bucket instead. It gets that
slice of all the members' sums, adds them in the order of `tree`, and sends the result to all. With one share a member,
that moves as many bytes as a ring does.
"""

import functools
from collections.abc import Collection, Sequence
from typing import NamedTuple

import torch

from titan_elastic.config.resolve import share_tokens
from titan_elastic.methods.gradients import GradientMean, copy_weighed
from titan_elastic.methods.synchronous import SynchronousReduction
from titan_elastic.methods.tree import TreeSum, branches_of
from titan_elastic.runtime.devices import host_buffer
from titan_elastic.runtime.peers import Peers


@functools.lru_cache(maxsize=1)
def _branches_of_each(shares: tuple[range, ...]) -> list[list[range]]:
    total = sum(map(len, shares))
    return [branches_of(each, total) for each in shares]


class _Slices(NamedTuple):
    """This member's slice of one bucket, from everyone who has something to add."""

    rows: torch.Tensor
    """One for each of `branches`, and at least one for each member."""
    branches: list[range]
    sizes: list[int]
    """Of each member's slice."""
    bucket: torch.Tensor
    """Where the result goes."""


class OrderedMean(GradientMean):
    """A member with one share sends its gradient during the backward pass. One with several sends their sums after."""

    def __init__(self, peers: Peers, parameters: Sequence[torch.Tensor]) -> None:
        super().__init__(peers, parameters)
        self.shares: tuple[range, ...] = ()
        """Of each replica in the group."""
        self._tree = TreeSum(0, torch.Tensor.add_)
        self._used: set[int] = set()
        self._slices: list[_Slices] = []
        self._rows: dict[int, torch.Tensor] = {}
        """Under gloo, by the start of the bucket, memory that serves in each step."""

    @property
    def unused(self) -> tuple[int, ...]:
        """Gives the numbers of the parameters to which none of this member's shares gave a gradient."""
        with_none = (number for number, parameter in enumerate(self._parameters) if parameter.grad is None)
        return tuple(number for number in with_none if number not in self._used)

    def forget(self, total: int) -> None:
        """Lets go of the sums, before the passes of a step that has `total` shares."""
        self._tree, self._used = TreeSum(total, torch.Tensor.add_), set()

    @torch.no_grad()
    def keep(self, share: int, weight: float) -> None:
        """Adds the parameters' gradients, which are those of that share, to the sums."""
        flat = torch.empty(sum(self._sizes), dtype=torch.float32, device=self._device)
        for parameter, part in zip(self._parameters, self._parts_of(flat), strict=True):
            copy_weighed(parameter, weight, part)
        self._used.update(number for number, parameter in enumerate(self._parameters) if parameter.grad is not None)
        self._tree.append(range(share, share + 1), flat)

    def finish(self) -> None:
        self._peers.finish(*self._works)
        self._works = []
        for each in self._slices:
            self._add_and_spread(each)
        super().finish()

    def abandon(self) -> None:
        self._rows = {}  # An operation that failed may yet write to them.
        super().abandon()

    @torch.no_grad()
    def hand_over(self, weight: float, factor: float, unused: Collection[int], *, alone: bool, in_place: bool) -> None:
        """Makes the mean the parameters' gradients. `weight` is that of a step's only share, if it has only one."""
        self._stream.join()
        if alone and not self._tree.branches:
            self.keep(0, weight)
        for number, parameter in enumerate(self._parameters):
            if number in unused:
                parameter.grad = None
            elif parameter.grad is None:
                parameter.grad = torch.zeros_like(parameter)
        parts = self._parts_of(*self._tree.branches.values()) if alone else self._parts
        # A GPU may add up the clipping norm in an order that follows the gradients' alignment. Those that come from
        # the host stay where they are, and so must a lone member's.
        self._hand_back(parts, factor, in_place=in_place or self._device.type != self._peers.device.type)
        self.forget(0)

    def _restart(self) -> None:
        super()._restart()
        self._slices = []

    def _fill(self, number: int) -> None:
        if len(self.shares[self._peers.position]) == 1:
            super()._fill(number)

    def _begin_bucket(self, buffer: torch.Tensor, bucket: slice) -> None:
        peers, branches, own = self._peers, _branches_of_each(self.shares), self._peers.position
        if [len(each) for each in self.shares] == [1, 1]:  # Two numbers have the same sum in either order.
            return super()._begin_bucket(buffer, bucket)
        result, members = buffer[bucket], len(branches)
        sizes = [len(result) // members + (place < len(result) % members) for place in range(members)]
        rows, order = self._rows_for(bucket.start, max(sum(map(len, branches)), members), sizes[own]), list[range]()
        for turn in range(max(map(len, branches))):
            sends = [turn < len(each) for each in branches]
            # A member that had no batch has no sums. It sends what there is, and the step is not taken.
            sent = (
                self._on_the_wire(self._tree.branches.get(branches[own][turn], buffer)[bucket]) if sends[own] else None
            )
            into = rows[len(order) : len(order) + sum(sends)].flatten()
            to_each, from_each = [size * sends[own] for size in sizes], [sizes[own] * each for each in sends]
            self._works.append(peers.begin_dealing(result[:0] if sent is None else sent, to_each, into, from_each))
            order += [each[turn] for each in branches if turn < len(each)]
        slices = _Slices(rows, order, sizes, result)
        # NCCL's work is in the stream's order. Gloo's has to be waited for, which must not hold the passes up.
        return self._slices.append(slices) if peers.device.type == "cpu" else self._add_and_spread(slices)

    def _add_and_spread(self, slices: _Slices) -> None:
        rows, members = slices.rows, len(slices.sizes)
        tree = TreeSum(sum(map(len, slices.branches)), torch.Tensor.add_)
        for branch, row in sorted(zip(slices.branches, rows, strict=False), key=lambda each: each[0].start):
            tree.append(branch, row)
        rows[1:members] = rows[0]  # The first share is in the first row, and so is the sum.
        to_each = [rows.shape[1]] * members
        self._works.append(self._peers.begin_dealing(rows[:members].flatten(), to_each, slices.bucket, slices.sizes))

    def _rows_for(self, start: int, count: int, size: int) -> torch.Tensor:
        if (rows := self._rows.get(start)) is None or rows.shape != (count, size):
            rows = torch.empty(count, size, dtype=torch.float32, device=self._peers.device)
        if rows.is_cpu:
            self._rows[start] = rows
        return rows

    def _on_the_wire(self, values: torch.Tensor) -> torch.Tensor:
        if values.is_cpu or self._peers.device.type != "cpu":
            return values.to(self._peers.device)
        return host_buffer(len(values), values.dtype, values.device).copy_(values, non_blocking=True)


class ExactReduction(SynchronousReduction):
    _mean: OrderedMean

    def expect(self, shares: tuple[range, ...]) -> None:
        self._mean.shares, self._accepted = shares, False

    def before_shares(self, count: int) -> None:
        """Prepares for this member's shares. The reduction can begin during the passes only if all have one."""
        self._mean.forget(self._total_shares)
        self.overlap &= count == 1

    def keep(self, share: int, tokens: int) -> None:
        """Keeps the gradients of one of several shares."""
        self._mean.keep(share, tokens / self._count_usual_tokens())

    @property
    def unused(self) -> tuple[int, ...]:
        return self._mean.unused

    def accept(self, *, alone: bool) -> None:
        if self._accepted:
            return
        self._accepted, contributions, usual = True, self.contributions(alone=alone), self._count_usual_tokens()
        tokens = max(sum(each.offer.tokens for each in contributions), 1)
        unused = set(contributions[0].unused).intersection(*(each.unused for each in contributions))
        self._mean.hand_over(tokens / usual, usual / tokens, unused, alone=alone, in_place=self.captured)

    @property
    def _total_shares(self) -> int:
        return sum(map(len, self._mean.shares))

    def _new_mean(self) -> OrderedMean:
        return OrderedMean(self._peers, self._state.parameters())

    def _count_usual_tokens(self) -> int:
        return share_tokens(self._settings) * self._total_shares
