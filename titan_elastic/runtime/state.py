"""What the runtime needs to know of training."""

import functools
import math
from collections.abc import Iterable, Iterator
from concurrent.futures import Future
from typing import Any, Protocol

import torch
import xxhash
from torch.distributed.tensor import DTensor

from titan_elastic.job.process import Process
from titan_elastic.protocol.effects import Load, Loaded, Save, SaveOutcome, SaveOwn, StartAfresh
from titan_elastic.protocol.progress import Progress
from titan_elastic.runtime.checksums import checksum_on_device, checksum_on_host, make_keys
from titan_elastic.runtime.staging import PinnedBuffers, byte_pieces
from titan_elastic.storage.directory import CheckpointDirectory

DIGEST_VERSION = 2
"""Of `digest_of`. Version 1 is `xxh3_of`. Raise the protocol's version with it, so that unlike digests never meet."""
_SMALLEST_STAGED_BYTES = 1 << 16
"""The host is done with a smaller tensor before it could have launched the copy and the kernels."""


class State(Protocol):
    """The one list of what training depends on. Heals, checkpoints and digests all read it."""

    progress: Progress

    def tensors(self) -> dict[str, torch.Tensor]:
        """Gives this rank's shards, not copied."""

    def tensors_to_overwrite(self) -> dict[str, torch.Tensor]:
        """Gives `tensors`, which from then on hold whatever a heal writes to them. `load` completes that."""

    def own_tensors(self) -> dict[str, torch.Tensor]:
        """Gives those of `tensors` that digests leave out."""

    def record(self) -> dict[str, Any]:
        """Gives all the state that is not tensors, `progress` included, as JSON."""

    def load(self, tensors: dict[str, torch.Tensor], record: dict[str, Any]) -> None: ...

    def advance_data(self, extras: list[Any]) -> None:
        """Moves the data past a step that others took, given each member's `extra`. A collective of all ranks."""

    def steady_tensors(self) -> dict[str, torch.Tensor]:
        """Gives `tensors`, with copies of those that passes write to."""

    def digest(self, tensors: dict[str, torch.Tensor]) -> str:
        """Gives a hash of those of the state's tensors that all members hold alike. Any thread may call it."""

    def parameters(self) -> list[torch.Tensor]:
        """Gives the parameters that are trained."""

    def restart_metrics(self) -> None:
        """Leaves the time so far out of the throughput that is logged next."""

    def retune(self, process: Process) -> None:
        """Takes the next steps with the process's settings, which have changed. A collective of all ranks."""


class Replayer(Protocol):
    """Hands a member's updates out, and applies them on a follower. `after` is the step before an update."""

    def pieces(self) -> dict[str, list[str]]:
        """Sorts the state's tensors into pieces whose updates depend on no other piece, and gives their names.

        The pieces' own names are the same on every rank. It leaves out the tensors that `replay` does not keep current.
        """

    def update(self, after: int, *, alone: bool) -> tuple[dict[str, torch.Tensor], Any]:
        """Gives the tensors of the update that is about to be applied, and all else that it depends on, as JSON.

        A collective of all ranks.
        """

    def room_for(self, after: int, held: frozenset[str]) -> dict[str, torch.Tensor]:
        """Gives the tensors into which to fetch that update of those pieces."""

    def fits(self, after: int, note: Any) -> bool:
        """Says whether the update that came with that note is the one that it made room for."""

    def board(self, after: int) -> None:
        """Makes ready to join the update's reduction, with nothing to add."""

    def replay(self, after: int, note: Any) -> None:
        """Applies the update that was fetched, or with no note the one just reduced. A collective of all ranks."""

    def reset(self) -> None:
        """Ends a heal, or begins one. It undoes what `replay` has done beside the state's tensors, and frees memory."""


class Checkpointer(Protocol):
    """Carries out the effects on checkpoints. Every rank of a replica makes each call, so each is a collective."""

    directory: CheckpointDirectory

    def status(self) -> tuple[bool, tuple[SaveOutcome, ...]]:
        """Says whether a save is in flight, and how those ended that have not been reported yet.

        It is no collective.
        """

    def save(self, order: Save) -> None:
        """Saves a checkpoint, or begins to. It never raises because the storage failed."""

    def prepare(self, digest: Future[str | None]) -> None: ...

    def finish_copying(self) -> None:
        """Waits until no save reads the state itself, and lets go of any copy that no save has taken. No collective."""

    def drain(self) -> None: ...

    def save_own(self, order: SaveOwn) -> None: ...

    def restore_own(self) -> None: ...

    def load(self, order: Load | StartAfresh) -> Loaded: ...


def local_part(tensor: torch.Tensor) -> torch.Tensor:
    """Gives this rank's shard: the tensor that a DTensor holds, and not a view of it."""
    with torch.no_grad():
        return tensor.to_local() if isinstance(tensor, DTensor) else tensor


def gradients_of(parameters: Iterable[torch.Tensor]) -> list[torch.Tensor]:
    return [local_part(parameter.grad) for parameter in parameters if parameter.grad is not None]


def as_bytes(tensor: torch.Tensor) -> memoryview:
    """Gives the tensor's own memory, where that is contiguous and on the host; else a copy."""
    # A view of one element may have any stride, and only a stride of 1 can be seen as bytes.
    return tensor.detach().cpu().contiguous().as_strided((tensor.numel(),), (1,)).view(torch.uint8).numpy().data


def all_finite(tensors: Iterable[torch.Tensor], *, device: torch.device | None = None) -> bool:
    """Says whether the tensors hold no infinity and no NaN. It waits for the device once.

    Large tensors in host memory are staged through `device`, if that is given and is not the CPU.
    """
    places, largest, on_host = _Places(device), [], []
    for tensor in (tensor.detach() for tensor in tensors if tensor.is_floating_point()):
        if places.is_for_device(tensor):
            parts = (piece.view(tensor.dtype) for piece in places.pieces(tensor)) if tensor.is_cpu else [tensor]
            largest += [torch.linalg.vector_norm(part, math.inf) for part in parts]
        elif tensor.numel():
            on_host.append(tensor)
    # On the host a sum is the cheapest test. It may also overflow, which only the exact test tells apart.
    finite = all(math.isfinite(tensor.sum()) or tensor.isfinite().all() for tensor in on_host)
    return (not largest or bool(torch.stack(largest).isfinite().all())) and finite


def digest_of(tensors: Iterable[tuple[str, torch.Tensor]], *, device: torch.device | None = None) -> str:
    """Hashes the names and the bytes of tensors, to the same value wherever each lies.

    It works on the thread's current stream, waits for that once, and copies 8 bytes a tensor to the host. Large tensors
    in host memory are staged through `device`, if that is given and is not the CPU.
    """
    named, places, keys = dict(tensors), _Places(device), functools.cache(make_keys)
    pending = {
        name: checksum_on_device(places.pieces(tensor), keys(places.device_for(tensor)))
        for name, tensor in named.items()
        if places.is_for_device(tensor)
    }
    sums = {name: checksum_on_host(as_bytes(t)) for name, t in named.items() if name not in pending and t.numel()}
    if pending:
        sums |= zip(pending, torch.cat(list(pending.values())).tolist(), strict=True)
    entries = [(name, named[name].nbytes, sums.get(name)) for name in sorted(named)]
    return xxhash.xxh3_64_hexdigest(repr(entries).encode())


def xxh3_of(tensors: Iterable[tuple[str, torch.Tensor]], *scalars: object) -> str:
    """Hashes tensors on the host: batches, and the state where it is compared with a digest of version 1."""
    hasher = xxhash.xxh3_64(repr(scalars).encode())
    for name, tensor in sorted(tensors, key=lambda item: item[0]):
        hasher.update(name.encode())
        hasher.update(as_bytes(tensor))
    return hasher.hexdigest()


class _Places:
    """Decides whether a tensor is examined on a device or on the host, and takes it there."""

    def __init__(self, device: torch.device | None) -> None:
        self._device = device or torch.device("cpu")
        self._stages = self._device.type != "cpu"
        self._buffers = PinnedBuffers(self._device)

    def is_for_device(self, tensor: torch.Tensor) -> bool:
        return self._stages and tensor.nbytes >= _SMALLEST_STAGED_BYTES if tensor.is_cpu else tensor.numel() > 0

    def device_for(self, tensor: torch.Tensor) -> torch.device:
        return self._device if tensor.is_cpu else tensor.device

    def pieces(self, tensor: torch.Tensor) -> Iterator[torch.Tensor]:
        """Gives the tensor's bytes on the device, a piece at a time."""
        for piece in byte_pieces(tensor):
            if tensor.is_cpu:
                staged = torch.empty(len(piece), dtype=torch.uint8, device=self._device)
                self._buffers.upload(piece, staged)
                yield staged
            else:
                yield piece
