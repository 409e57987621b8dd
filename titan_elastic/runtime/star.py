"""Sums of small tensors, by way of the first member.

A ring passes a message along each of its links for each member, so its messages grow with the square of the members.
Here each member sends one and gets one.
"""

import itertools
from collections.abc import Callable
from datetime import timedelta
from typing import Any

import torch


class Star:
    def __init__(self, group: Any, position: int, size: int) -> None:
        self._group = group
        self._position = position
        self._size = size
        self._tags = itertools.count()

    def add_up(self, tensor: torch.Tensor, timeout: timedelta) -> Callable[[], object]:
        """Starts a sum in place, and gives the call that ends it. All members must make those calls in one order."""
        group, tag, others = self._group, next(self._tags) % 2**30, range(1, self._size)
        if self._position:
            works = [group.send([tensor], 0, tag), group.recv([tensor], 0, tag)]
            return lambda: [work.wait(timeout) for work in works]
        rows = tensor.new_empty(self._size, *tensor.shape)
        arriving = [group.recv([rows[member]], member, tag) for member in others]

        def answer() -> None:
            rows[0] = tensor
            for work in arriving:
                work.wait(timeout)
            torch.sum(rows, 0, out=tensor)
            for work in [group.send([tensor], member, tag) for member in others]:
                work.wait(timeout)

        return answer
