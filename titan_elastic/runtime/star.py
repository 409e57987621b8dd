"""Collectives on small tensors, by way of the first member.

A ring passes a message along each of its links for each member, so its messages grow with the square of the members.
Here each member sends one and gets one.
"""

import itertools
from collections.abc import Callable, Sequence
from datetime import timedelta
from typing import Any

import torch


class Star:
    """Each method starts a collective, and gives the call that ends it. All must make those calls in one order."""

    def __init__(self, group: Any, position: int, size: int) -> None:
        self._group = group
        self._position = position
        self._size = size
        self._tags = itertools.count()

    def add_up(self, tensor: torch.Tensor, timeout: timedelta) -> Callable[[], object]:
        return self._through_the_first(tensor, tensor, lambda rows: torch.sum(rows, 0, out=tensor), timeout)

    def gather(self, tensors: Sequence[torch.Tensor], own: torch.Tensor, timeout: timedelta) -> Callable[[], object]:
        result = own.new_empty(self._size, *own.shape)
        end = self._through_the_first(own, result, result.copy_, timeout)
        return lambda: (end(), torch._foreach_copy_(list(tensors), result.unbind()))

    def _through_the_first(
        self, own: torch.Tensor, result: torch.Tensor, combine: Callable[[torch.Tensor], object], timeout: timedelta
    ) -> Callable[[], object]:
        group, tag, others = self._group, next(self._tags) % 2**30, range(1, self._size)
        if self._position:
            works = [group.send([own], 0, tag), group.recv([result], 0, tag)]
            return lambda: [work.wait(timeout) for work in works]
        rows = own.new_empty(self._size, *own.shape)
        arriving = [group.recv([rows[member]], member, tag) for member in others]

        def answer() -> None:
            rows[0] = own
            for work in arriving:
                work.wait(timeout)
            combine(rows)
            for work in [group.send([result], member, tag) for member in others]:
                work.wait(timeout)

        return answer
