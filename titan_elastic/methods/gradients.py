"""Computes the token-weighted mean of the members' gradients."""

import contextlib
from collections.abc import Iterator, Sequence

import torch

from titan_elastic.runtime.devices import SideStream, host_buffer
from titan_elastic.runtime.peers import DEADLINE_BYTES, Peers, Work
from titan_elastic.runtime.state import local_part

BUCKET_ELEMENTS = DEADLINE_BYTES // 4
_LEAST_BUCKET_ELEMENTS = 1 << 18
_FEWEST_BUCKETS, _MOST_BUCKETS = 8, 60


def bucket_elements(total: int) -> int:
    """Gives the size of a bucket: 64 MiB, less where too few would overlap the passes, and more where too many.

    It does not depend on the device, since all members must cut their gradients alike.
    """
    usual = min(-(-total // _FEWEST_BUCKETS), BUCKET_ELEMENTS)
    return max(usual, -(-total // _MOST_BUCKETS), _LEAST_BUCKET_ELEMENTS)


class GradientMean:
    """Reduces a float32 copy, in buckets, so that after a failure the gradients are there to be reduced again.

    A bucket is sent as soon as the backward pass has finished with it, before the guards have spoken. If a member's
    gradients change after that, it says so in its note, and all send theirs again.

    On a GPU the copies and the collectives run on a stream of their own. Under gloo the copy is in pinned memory.
    """

    def __init__(self, peers: Peers, parameters: Sequence[torch.Tensor]) -> None:
        self._peers = peers
        self._parameters = list(reversed(parameters))  # As the backward pass reaches them.
        self._sizes = [local_part(parameter).numel() for parameter in self._parameters]
        self._bucket = bucket_elements(sum(self._sizes))
        self._device = local_part(self._parameters[0]).device
        self._stream = SideStream(self._device if peers.device.type == "cpu" else peers.device)
        self._buffer: torch.Tensor | None = None
        self._parts: list[torch.Tensor] = []
        self._weight = 1.0
        self._copied = self._filled = self._sent = 0
        self._works: list[Work] = []
        self._calls: list[int] = []
        self._usual: dict[int, list[int]] = {}
        """How often each gradient was added to, by the number of passes. After that often, it is final."""
        self._due: list[int] | None = None
        self._passes = 0
        self.stale = False
        for number, parameter in enumerate(self._parameters):
            parameter.register_post_accumulate_grad_hook(lambda _, number=number: self._added_to(number))

    @contextlib.contextmanager
    def rehearsal(self, passes: int) -> Iterator[None]:
        """Learns from the block's passes when each gradient is final, and sends nothing.

        A copy in host memory is made now, since pinning it is slow. One on a GPU would take room that a heal can use.
        """
        self._calls = [0] * len(self._parameters)
        yield
        self._usual[passes], self._calls = self._calls, []
        if self._buffer is None and self._peers.device.type == "cpu":
            self._allocate().zero_()

    def begin(self, weight: float, passes: int, *, overlap: bool = True) -> None:
        """Prepares for a step's passes. What has been sent of earlier passes cannot be taken back."""
        self.stale = bool(self._copied)
        self._weight = self._weight if self.stale else weight
        self._calls, self._passes = [0] * len(self._parameters), passes
        offloaded = self._device != self._stream.device  # Each copy to the GPU would hold the backward pass up.
        early = overlap and self._peers.connected and not offloaded and not self.stale
        self._due = self._usual.get(passes) if early else None

    def changed(self) -> None:
        """Notes that something other than the passes is about to change the gradients."""
        self._stream.join()
        self.stale |= bool(self._copied)

    def send(self, weight: float) -> None:
        """Starts reducing the buckets that the backward pass has not sent yet.

        Every member does so in each attempt, whatever it has to offer. Raises PeerFailure.

        The next collective queues behind the buckets, so only as many stay under way as its deadline can cover.
        """
        if self._calls:
            self._usual[self._passes] = self._calls
        self._calls, self._due = [], None
        self._weight = self._weight if self._copied else weight
        self.stale |= self._weight != weight
        self._stream.follow()
        self._send_up_to(len(self._parameters))
        first = len(self._works)
        while first and sum(work.nbytes for work in self._works[first - 1 :]) <= DEADLINE_BYTES:
            first -= 1
        self._peers.finish(*self._works[:first])
        del self._works[:first]

    def finish(self) -> None:
        """Waits until every bucket is reduced. Raises PeerFailure."""
        self._peers.finish(*self._works)
        self._restart()

    def abandon(self) -> None:
        """Gives the reduction up.

        Under gloo its buffer goes too, since an operation that failed may yet write to it. NCCL's have ended by the
        time of the next connection, so the GPU never holds two.
        """
        if self._copied and self._peers.device.type == "cpu":
            self._buffer, self._parts = None, []
        self._calls = []
        self._stream.join()  # The gradients may change next, and a copy of them may not have run yet.
        self._restart()

    @torch.no_grad()
    def hand_back(self, factor: float, *, in_place: bool = False) -> None:
        """Makes the mean the parameters' gradients. With `in_place`, these keep their memory."""
        self._stream.join()
        self._hand_back(self._parts, factor, in_place=in_place)

    def _hand_back(self, parts: Sequence[torch.Tensor], factor: float, *, in_place: bool) -> None:
        for parameter, part in zip(self._parameters, parts, strict=True):
            if parameter.grad is None:
                continue
            gradient = local_part(parameter.grad)
            mean = part.to(gradient.device, non_blocking=gradient.device.type != "cpu")
            if factor != 1:
                mean.mul_(factor)
            if mean is part and mean.dtype == gradient.dtype and not in_place:
                gradient.set_(mean)  # type: ignore[call-overload]
            else:
                gradient.copy_(mean)

    def _allocate(self) -> torch.Tensor:
        self._buffer = _new_buffer(sum(self._sizes), self._peers, self._device)
        self._parts = self._parts_of(self._buffer)
        return self._buffer

    def _parts_of(self, flat: torch.Tensor) -> list[torch.Tensor]:
        return _shaped(flat, [local_part(parameter) for parameter in self._parameters])

    def _restart(self) -> None:
        self._copied = self._filled = self._sent = 0
        self._works, self._due, self.stale = [], None, False

    def _added_to(self, number: int) -> None:
        if not self._calls:
            return
        self._calls[number] += 1
        self.stale |= number < self._copied
        if not self._due:
            return
        self._stream.follow()  # FSDP calls this on the stream that wrote the gradient.
        ready = self._copied
        while ready < len(self._due) and self._calls[ready] >= self._due[ready]:
            ready += 1
        if ready > self._copied:
            self._send_up_to(ready)

    @torch.no_grad()
    def _send_up_to(self, end: int) -> None:
        with self._stream.current():
            buffer = self._allocate() if self._buffer is None else self._buffer
            for number in range(self._copied, end):
                self._fill(number)
                self._filled += self._sizes[number]
                last = number == len(self._parts) - 1
                while self._sent < self._filled and (self._sent + self._bucket <= self._filled or last):
                    self._begin_bucket(buffer, slice(self._sent, self._sent + self._bucket))
                    self._sent += self._bucket
        self._copied = end

    def _fill(self, number: int) -> None:
        copy_weighed(self._parameters[number], self._weight, self._parts[number])

    def _begin_bucket(self, buffer: torch.Tensor, bucket: slice) -> None:
        self._works.append(self._peers.begin_adding(buffer[bucket]))


@torch.no_grad()
def reduce_in_place(peers: Peers, gradients: Sequence[torch.Tensor], weight: float) -> None:
    """Reduces the gradients where they lie, with memory for one bucket only. A failure spoils the gradients."""
    least = max(bucket_elements(sum(gradient.numel() for gradient in gradients)), BUCKET_ELEMENTS)
    for bucket in _buckets(gradients, least):
        buffer = _new_buffer(sum(gradient.numel() for gradient in bucket), peers, bucket[0].device)
        parts = _shaped(buffer, bucket)
        for gradient, part in zip(bucket, parts, strict=True):
            _weigh(gradient, weight, part)
        for piece in buffer.tensor_split(max(len(buffer) // least, 1)):
            peers.add_up(piece)
        for gradient, part in zip(bucket, parts, strict=True):
            gradient.copy_(part, non_blocking=gradient.device.type != "cpu")


def _new_buffer(elements: int, peers: Peers, gradients_on: torch.device) -> torch.Tensor:
    if peers.device.type == "cpu":
        return host_buffer(elements, torch.float32, gradients_on)
    return torch.empty(elements, dtype=torch.float32, device=peers.device)


def _shaped(buffer: torch.Tensor, like: Sequence[torch.Tensor]) -> list[torch.Tensor]:
    parts = buffer.split([tensor.numel() for tensor in like])
    return [part.view(tensor.shape) for part, tensor in zip(parts, like, strict=True)]


def copy_weighed(parameter: torch.Tensor, weight: float, out: torch.Tensor) -> None:
    """Writes a parameter's gradient times the weight, or zeros if it has none."""
    out.zero_() if parameter.grad is None else _weigh(local_part(parameter.grad), weight, out)


def _weigh(gradient: torch.Tensor, weight: float, out: torch.Tensor) -> None:
    """Multiplies in float32, and never on the host where one of the two is on a GPU."""
    if (gradient.dtype, gradient.device) == (out.dtype, out.device):
        torch.mul(gradient, weight, out=out)
    elif gradient.device.type != "cpu" and out.device.type == "cpu":
        out.copy_(gradient.float() * weight, non_blocking=True)
    else:
        out.copy_(gradient).mul_(weight)


def _buckets(gradients: Sequence[torch.Tensor], least: int) -> Iterator[Sequence[torch.Tensor]]:
    start = size = 0
    for end, gradient in enumerate(gradients, 1):
        size += gradient.numel()
        if size >= least or end == len(gradients):
            yield gradients[start:end]
            start, size = end, 0
