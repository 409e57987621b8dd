"""Each method's `Replayer`: what a member forwards of a step, and how a replica that follows takes that step."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import Any

import torch

from titan_elastic.job.process import Process
from titan_elastic.methods.committed import CommittedState
from titan_elastic.methods.flat import Flat
from titan_elastic.methods.outer import Mean
from titan_elastic.methods.packed import PackedMean
from titan_elastic.methods.semisync import OuterReduction
from titan_elastic.protocol.intervals import Interval, next_interval
from titan_elastic.runtime.reduction import Reduction
from titan_elastic.runtime.state import local_part

Tensors = dict[str, torch.Tensor]
Pieces = dict[str, list[str]]
_PACKED = "packed gradients"


class GradientReplayer(ABC):
    """Forwards the clipped gradients of synchronous training. A follower fetches them into its parameters' own."""

    def __init__(self, parameters: Mapping[str, torch.Tensor], pieces: Pieces, reduction: Reduction) -> None:
        """`parameters` are those that are trained, by the names of their pieces."""
        self._parameters = parameters
        self._pieces = pieces
        self._reduction = reduction
        self._used: list[str] = []
        """The parameters that had a gradient in the last forwarded step."""

    def pieces(self) -> Pieces:
        return self._pieces

    def update(self, after: int, *, alone: bool) -> tuple[Tensors, Any]:
        self._reduction.accept(alone=alone)
        self.clip_ahead()
        gradients = {name: local_part(each.grad) for name, each in self._parameters.items() if each.grad is not None}
        return gradients, {"used": list(gradients), "step": self.note(alone=alone)}

    def room_for(self, after: int, held: frozenset[str]) -> Tensors:
        for parameter in self._parameters.values():
            parameter.grad = torch.zeros_like(parameter) if parameter.grad is None else parameter.grad
        return {name: local_part(each.grad) for name, each in self._parameters.items() if name in held}  # type: ignore[arg-type]

    def fits(self, after: int, note: Any) -> bool:
        return True

    def board(self, after: int) -> None:  # noqa: B027
        """Does nothing: the last forwarded gradients are there, and the reduction gives them no weight."""

    def replay(self, after: int, note: Any) -> None:
        self._used = self._used if note is None else note["used"]
        for name in self._parameters.keys() - self._used:
            self._parameters[name].grad = None
        if note is None:
            self._reduction.accept(alone=False)
            self.clip()
        self.step(after + 1, self.note(alone=False) if note is None else note["step"])

    @abstractmethod
    def step(self, step: int, note: Any) -> None:
        """Runs the optimizer on the parameters' gradients, which are clipped."""

    def note(self, *, alone: bool) -> Any:
        """Gives what the step that has just been judged depends on beside its gradients, as JSON."""
        return None

    def clip(self) -> None:  # noqa: B027
        pass

    def clip_ahead(self) -> None:  # noqa: B027
        """Clips the gradients of a member, whose own optimizer step must then not do so again."""

    def reset(self) -> None:  # noqa: B027
        pass


class OuterReplayer:
    """Forwards the sum of the outer gradients of DiLoCo and LocalSGD, or all of them where they are packed.

    No replay keeps the inner optimizer's state current. A follower keeps what it got with each weight.
    """

    def __init__(self, committed: CommittedState, pieces: Pieces, reduction: OuterReduction, process: Process) -> None:
        self._committed = committed
        self._pieces = pieces
        self._reduction = reduction
        self._process = process
        self._fetched: Flat | torch.Tensor | None = None
        self._boarded: tuple[int, Interval] | None = None

    def pieces(self) -> Pieces:
        return self._pieces

    def update(self, after: int, *, alone: bool) -> tuple[Tensors, Any]:
        self._reduction.accept(alone=alone)
        mean, note = self._reduction.mean, {"interval": self._interval(after)}
        if isinstance(mean, PackedMean):
            return {_PACKED: mean.rows}, note | {"weights": mean.weights}
        return _on_the_wire(mean.total.parts(self._sizes(after))), note | {"weight": mean.weight}

    def room_for(self, after: int, held: frozenset[str]) -> Tensors:
        names = {name for piece in held for name in self._pieces.get(piece, ())}
        self._fetched = None  # Its memory serves again.
        if (interval := self._interval(after)).packed:  # The transfer makes room for as many members as the step had.
            self._fetched = torch.empty(0, *self._committed.packed_shape(interval), dtype=torch.uint8, device="cpu")
            return {_PACKED: self._fetched}
        self._fetched = Flat(sum(self._sizes(after).values()), self._committed.device).zero_()
        parts = self._fetched.parts(self._sizes(after))
        return _on_the_wire({(name, start): part for (name, start), part in parts.items() if name in names})

    def fits(self, after: int, note: Any) -> bool:
        """A change of `training.steps` may have made the interval the run's last, or the last an ordinary one."""
        return Interval(*note["interval"]) == self._interval(after)

    def board(self, after: int) -> None:
        self._fetched, interval = None, self._interval(after)
        if self._boarded != (after, interval):
            self._reduction.send(self._committed.empty_gradient(interval), overlap=False)
        self._boarded = after, interval

    def replay(self, after: int, note: Any) -> None:
        if note is None:
            self._boarded = None
            self._reduction.accept(alone=False)
            mean = self._reduction.take_mean()
        elif isinstance(self._fetched, Flat):
            mean = Mean(self._fetched, note["weight"])
        else:
            assert self._fetched is not None
            mean = PackedMean(self._fetched, note["weights"])
        self._fetched = None
        self._committed.follow(self._interval(after), mean)

    def reset(self) -> None:
        self._fetched = self._boarded = None
        self._reduction.forget()

    def _sizes(self, after: int) -> dict[str, int]:
        return self._committed.sizes(self._interval(after))

    def _interval(self, after: int) -> Interval:
        return next_interval(after, self._process.settings)


def _on_the_wire(parts: Mapping[tuple[str, int], torch.Tensor]) -> Tensors:
    """Gives the parts of an outer gradient under the names by which a follower asks for them."""
    return {f"{name} {start}": part for (name, start), part in parts.items()}
