"""Runs DCP on a `Store`.

Every private name of torch's that checkpoints use is here, under tests/contract/test_dcp.py.
"""

import contextlib
import io
import pickle
import posixpath
import warnings
from collections.abc import Collection, Iterable, Iterator
from dataclasses import replace
from typing import Any, NamedTuple

import numpy
import torch
import torch.distributed.checkpoint as dcp
import xxhash
from torch.distributed.checkpoint.api import CheckpointException
from torch.distributed.tensor import DTensor

from titan_elastic.job.background import brief
from titan_elastic.runtime.host_memory import copy_and_wait, host_tensors
from titan_elastic.runtime.ranks import Ranks
from titan_elastic.runtime.staging import device_of
from titan_elastic.storage.manifest import Part
from titan_elastic.storage.step_folder import DCP_METADATA
from titan_elastic.storage.store import Store
from titan_elastic.storage.transfer import Span


class _Measuring(io.RawIOBase):
    def __init__(self, stream: Any) -> None:
        self._stream = stream
        self._hasher = xxhash.xxh3_128()
        self._size = 0
        self.error: Exception | None = None
        self.digests: dict[int, str] = {}
        """Of the file up to each offset that was asked for. DCP asks at the end of each tensor."""

    def writable(self) -> bool:
        return True

    def write(self, data: Any) -> int:
        self._hasher.update(data)
        self._size += (size := memoryview(data).nbytes)
        try:
            self._stream.write(data)
        except Exception as error:
            self.error = self.error or error
            raise
        return size

    def tell(self) -> int:
        self.digests[self._size] = self._hasher.hexdigest()
        return self._size

    def part(self) -> Part:
        return Part(size=self._size, xxh3=self._hasher.hexdigest())


class _Files:
    """The file system that DCP writes to. It takes each file's checksum on the way, and holds `.metadata` back."""

    def __init__(self, store: Store, folder: str) -> None:
        self.parts: dict[str, Part] = {}
        self.digests: dict[str, dict[int, str]] = {}
        self.metadata = b""
        self._store = store
        self._folder = folder

    @contextlib.contextmanager
    def create_stream(self, path: Any, mode: str) -> Iterator[Any]:
        name = posixpath.basename(str(path))
        target = posixpath.join(self._folder, name)
        if name.startswith(DCP_METADATA):
            yield (memory := io.BytesIO())
            self.metadata = memory.getvalue()
            self.parts[DCP_METADATA] = Part.of(self.metadata)
        else:
            with self._store.create(target) as stream:
                measuring = _Measuring(stream)
                try:
                    yield measuring
                except RuntimeError as error:
                    raise measuring.error or error from None  # torch.save hides a full disk behind an assertion.
            self.parts[name], self.digests[name] = measuring.part(), measuring.digests

    def concat_path(self, path: Any, suffix: str) -> str:
        return suffix

    def init_path(self, path: Any) -> Any:
        return path

    def exists(self, path: Any) -> bool:
        return False

    def mkdir(self, path: Any) -> None:
        """Does nothing: the checkpoint directory has made the folder."""

    def rename(self, path: Any, new_path: Any) -> None:
        """Does nothing: DCP renames only `.metadata`, and the checkpoint directory writes that."""


class _Writer(dcp.FileSystemWriter):
    def __init__(self, files: Any, prefix: str, weights: Collection[str]) -> None:
        super().__init__(".", sync_files=False, per_thread_copy_ahead=0)
        self.fs = files
        self._own_files = files
        self._prefix = prefix
        self._weights = weights

    def write_data(self, plan: Any, planner: Any) -> Any:
        """Writes the weights first, and notes the checksum of the file up to their end."""
        items = sorted(plan.items, key=lambda item: item.index.fqn not in self._weights)
        done = super().write_data(replace(plan, items=items), planner)
        if places := [result.storage_data for result in done.value() if result.index.fqn in self._weights]:
            name, end = places[-1].relative_path, places[-1].offset + places[-1].length
            self._own_files.parts[name].weights = Part(size=end, xxh3=self._own_files.digests[name][end])
        return done

    def prepare_global_plan(self, plans: list[Any]) -> list[Any]:
        return [
            replace(plan, storage_data=replace(plan.storage_data, prefix=self._prefix + plan.storage_data.prefix))
            for plan in super().prepare_global_plan(plans)
        ]


@contextlib.contextmanager
def _plain_errors() -> Iterator[None]:
    """Turns DCP's error into an OSError. DCP's own is no Exception, and its text is a traceback for each rank."""
    try:
        yield
    except CheckpointException as error:
        rank, (cause, _) = min(error.failures.items())
        raise OSError(f"rank {rank}: {brief(cause)}") from cause


def write(
    tensors: dict[str, Any], store: Store, folder: str, prefix: str, ranks: Ranks, weights: Collection[str] = ()
) -> tuple[dict[str, Part], bytes]:
    """Gives the files that this rank wrote, and on rank 0 the content of `.metadata`, for the caller to write."""
    files = _Files(store, folder)
    store.allow_files_of(sum(_shard(tensor).nbytes for tensor in tensors.values()))
    writer = _Writer(files, prefix, weights)
    with _plain_errors():
        dcp.save(tensors, storage_writer=writer, process_group=ranks.group, no_dist=ranks.size == 1)
    return files.parts, files.metadata


class Piece(NamedTuple):
    """A box of values within one stored tensor, and where that tensor lies."""

    file: str
    span: Span
    offsets: tuple[int, ...]
    lengths: tuple[int, ...]

    def cut_from(self, stored: torch.Tensor) -> torch.Tensor:
        values = stored[tuple(slice(at, at + length) for at, length in zip(self.offsets, self.lengths, strict=True))]
        if values.shape != self.lengths:
            raise ValueError(f"a stored tensor has the shape {tuple(stored.shape)}")
        return values


class _Joined(io.RawIOBase):
    """Reads several buffers as one file. To join them first would take several times as long as the rest of a load."""

    def __init__(self, parts: Iterable[bytes | memoryview]) -> None:
        self._parts = [memoryview(part) for part in parts]
        self._position = 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        self._position = max(offset + (0, self._position, sum(map(len, self._parts)))[whence], 0)
        return self._position

    def readinto(self, buffer: Any) -> int:
        target, filled = memoryview(buffer), 0
        for view in self.views(self._position, len(target)):
            target[filled : filled + len(view)] = view
            filled += len(view)
        self._position += filled
        return filled

    def views(self, start: int, length: int) -> Iterator[memoryview]:
        for part in self._parts:
            if view := part[start : start + length]:
                yield view
            start, length = max(start - len(part), 0), length - len(view)


def decode(parts: Iterable[bytes | memoryview]) -> torch.Tensor:
    """Gives the stored tensor whose bytes these are."""
    stored: torch.Tensor = torch.load(_Joined(parts), map_location="cpu", weights_only=True)  # type: ignore[arg-type]
    return stored


def raw_values(parts: Iterable[bytes | memoryview], like: torch.Tensor) -> list[memoryview] | None:
    """Finds a stored tensor's values among its bytes, with no copy. None unless they lie exactly as `like`'s do."""
    if type(like) is not torch.Tensor or not like.is_contiguous():
        return None
    stored = torch.load(joined := _Joined(parts), map_location="meta", weights_only=True)  # type: ignore[arg-type]
    if (stored.shape, stored.dtype, stored.storage_offset(), stored.is_contiguous()) != (
        like.shape,
        like.dtype,
        0,
        True,
    ):
        return None
    views = list(joined.views(stored.untyped_storage()._checkpoint_offset, like.nbytes))
    return views if sum(map(len, views)) == like.nbytes else None


def fill(target: torch.Tensor, values: torch.Tensor | list[memoryview]) -> None:
    """Copies a tensor, or what `raw_values` gave, into `target`."""
    if isinstance(values, torch.Tensor):
        target.copy_(values)
        return
    for view, place in zip(values, target.view(-1).view(torch.uint8).split(list(map(len, values))), strict=True):
        if place.is_cpu:  # torch's own copy would leave its threads spinning on the cores that the download needs.
            place.numpy()[:] = numpy.frombuffer(view, numpy.uint8)
        else:
            with warnings.catch_warnings(action="ignore"):  # Of a buffer that is not writable.
                place.copy_(torch.frombuffer(view, dtype=torch.uint8))


class Index:
    """DCP's `.metadata`: the tensors of a checkpoint, and where their shards lie."""

    def __init__(self, data: bytes) -> None:
        self._metadata = pickle.loads(data)
        self._entries = {
            name: entry
            for name, entry in self._metadata.state_dict_metadata.items()
            if isinstance(entry, dcp.TensorStorageMetadata)
        }
        self.shapes = {name: tuple(entry.size) for name, entry in self._entries.items()}

    def dtype(self, name: str) -> torch.dtype:
        return self._entries[name].properties.dtype

    def plan(self, tensors: dict[str, torch.Tensor]) -> list[tuple[Piece, torch.Tensor]]:
        """Gives the pieces that this rank needs for its shards of the tensors, each with the view that it fills."""
        planner = dcp.DefaultLoadPlanner(flatten_state_dict=False)
        planner.set_up_planner(dict(tensors), self._metadata, True)
        plan = []
        for item in planner.create_local_plan().items:
            place = self._metadata.storage_data[item.storage_index]
            span = place.offset, place.offset + place.length
            piece = Piece(place.relative_path, span, tuple(item.storage_offsets), tuple(item.lengths))
            plan.append((piece, planner.resolve_tensor(item).detach()))
        return plan


def shapes(store: Store, folder: str) -> dict[str, tuple[int, ...]]:
    return Index(store.read(posixpath.join(folder, DCP_METADATA))).shapes


class Stored:
    """Reads whole tensors from a checkpoint of any layout, unchecked, in a process that belongs to no group."""

    def __init__(self, store: Store, folder: str) -> None:
        self._store, self._folder = store, folder
        self._index = index = Index(store.read(posixpath.join(folder, DCP_METADATA)))
        self.outline = {
            name: torch.empty(shape, dtype=index.dtype(name), device="meta") for name, shape in index.shapes.items()
        }

    def read(self, names: Iterable[str]) -> dict[str, torch.Tensor]:
        tensors = {name: torch.empty_like(self.outline[name], device="cpu") for name in names}
        for piece, target in self._index.plan(tensors):
            parts = self._store.fetch(posixpath.join(self._folder, piece.file), [piece.span])
            target.copy_(piece.cut_from(decode(part.result() for _, part in parts)))
        return tensors


def read_with(reader: Any, like: dict[str, torch.Tensor]) -> dict[str, torch.Tensor]:
    """Reads this rank's shards of such tensors into new host memory. It is no collective."""
    shards = {name: torch.zeros(_shard(tensor).shape, dtype=tensor.dtype) for name, tensor in like.items()}
    with _plain_errors():
        dcp.load({name: sharded_like(shards[name], like[name]) for name in like}, storage_reader=reader, no_dist=True)
    return shards


def _shard(tensor: torch.Tensor) -> torch.Tensor:
    return tensor._local_tensor if isinstance(tensor, DTensor) else tensor


def sharded_like(shard: torch.Tensor, like: torch.Tensor) -> torch.Tensor:
    """Gives `shard`, not copied, as this rank's part of a whole that is sharded as `like` is."""
    if not isinstance(like, DTensor):
        return shard
    spec, meta = like._spec, like._spec.tensor_meta
    if meta and meta.dtype != shard.dtype:
        spec = replace(spec, tensor_meta=meta._replace(dtype=shard.dtype))
    return DTensor(shard, spec, requires_grad=False)


def with_own_storages(tensors: dict[str, torch.Tensor]) -> dict[str, torch.Tensor]:
    """Gives each view of host memory a storage of just its bytes, with no copy.

    DCP would clone a view, and hold every clone until the file is written.
    """

    def apart(view: torch.Tensor) -> torch.Tensor:
        if not (view.is_cpu and view.is_contiguous() and 0 < view.nbytes < view.untyped_storage().nbytes()):
            return view
        start = int(view.storage_offset()) * view.itemsize
        storage = view.untyped_storage()[start : start + view.nbytes]
        return torch.empty(0, dtype=view.dtype, device="cpu").set_(storage, 0, view.shape, view.stride())

    return {name: sharded_like(apart(_shard(tensor)), tensor) for name, tensor in tensors.items()}


class Stage:
    """A copy of the state in host memory, whose buffers serve every save."""

    def __init__(self, *, pinned: bool) -> None:
        self._pinned = pinned
        self._copies: dict[str, torch.Tensor] = {}

    def allocate(self, tensors: dict[str, torch.Tensor]) -> None:
        """Makes the buffers that `copy` lacks. Pinning memory may wait for the whole device."""
        shards = {name: _shard(tensor) for name, tensor in tensors.items()}
        new = {name: (shard.shape, shard.dtype) for name, shard in shards.items() if name not in self._copies}
        self._copies |= host_tensors(new, device_of(shards.values()) if self._pinned else torch.device("cpu"))

    def copy(self, tensors: dict[str, torch.Tensor]) -> dict[str, torch.Tensor]:
        self.allocate(tensors)
        shards = {name: _shard(tensor) for name, tensor in tensors.items()}
        copy_and_wait([(self._copies[name], shard) for name, shard in shards.items()], device_of(shards.values()))
        copies = {name: sharded_like(self._copies[name], tensor) for name, tensor in tensors.items()}
        return with_own_storages(copies) if self._pinned else copies
