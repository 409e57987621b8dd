"""Reads a checkpoint's tensors, and checks them, in one pass over its files.

One rank reads each file, from front to back, and sends its siblings the pieces that are theirs. So no byte is fetched
twice, whatever the layout was at the save.
"""

import contextlib
import math
import posixpath
from collections import Counter, defaultdict, deque
from collections.abc import Iterator, Mapping, Sequence

import torch
import torch.distributed as dist
import xxhash

from titan_elastic.job.background import brief, in_background
from titan_elastic.runtime.ranks import SiblingLost
from titan_elastic.storage.manifest import Manifest, Part
from titan_elastic.storage.step_folder import DCP_METADATA
from titan_elastic.storage.store import Store
from titan_elastic.storage.transfer import Span
from titan_elastic.titan.checkpoints import dcp
from titan_elastic.titan.checkpoints.dcp import Piece
from titan_elastic.titan.checkpoints.waiting import Damage, Missing, StorageWait, Work

_MOST_UNSENT_BYTES = 64 << 20
_LEAST_RAW_BYTES = 1 << 20
"""A smaller tensor is copied out of the fetched parts, which it would otherwise keep in memory."""
Claim = tuple[int, int, Piece]
"""The rank that needs a piece, and the piece's number there."""


class Reader:
    """Reads one checkpoint, once. Every rank makes each call. One with no manifest has no checksums."""

    def __init__(self, waits: StorageWait, store: Store, folder: str, manifest: Manifest | None) -> None:
        self.overwriting = False
        """Whether some tensors may have been changed."""
        self._waits, self._ranks = waits, waits.ranks
        self._store, self._folder = store, folder
        self._parts = manifest.files if manifest else {}
        self._targets: list[tuple[Piece, torch.Tensor]] = []
        self._staged: dict[int, torch.Tensor | list[memoryview]] | None = None
        self._unsent: list[tuple[int, int, torch.Tensor]] = []

    def read_index(self, store: Store | None = None) -> dcp.Index:
        """`store` is the folder that has the index, if that is not with the data."""

        def read() -> bytes:
            with _present(DCP_METADATA):
                data = store.read(DCP_METADATA) if store else self._store.read(self._path(DCP_METADATA))
            if self._parts.get(DCP_METADATA) not in (None, Part.of(data)):
                raise Damage(f"{DCP_METADATA} was altered")
            return data

        data = self._waits.on_leader(read)
        try:
            return dcp.Index(data)
        except Exception as error:
            if self._parts:
                raise
            raise Damage(f"{DCP_METADATA} cannot be read: {brief(error)}") from None

    @torch.no_grad()
    def read(self, index: dcp.Index, tensors: dict[str, torch.Tensor], *, staged: bool) -> None:
        """Loads the tensors in place.

        With `staged`, this rank's part waits in host memory until all of it is found sound.
        """
        self._targets, self._staged = index.plan(tensors), {} if staged else None
        self.overwriting = not staged
        self._waits.run(self._read_files(self._share_out()), self._send)
        self.overwriting = True
        while self._staged:
            number, values = self._staged.popitem()
            dcp.fill(self._targets[number][1], values)

    def _share_out(self) -> dict[str, list[Claim]]:
        """Gives the files that this rank reads, with what each rank needs of them."""
        rank, needed = self._ranks.rank, Counter[str]()
        for piece, target in self._targets:
            needed[piece.file] += target.nbytes
        readers = _choose_readers(self._ranks.gather(needed))
        claims = [(rank, number, piece) for number, (piece, _) in enumerate(self._targets)]
        asked = self._ranks.gather([claim for claim in claims if readers[claim[2].file] != rank])
        files = defaultdict(list)
        for claim in [*claims, *(claim for of_rank in asked for claim in of_rank)]:
            if readers[claim[2].file] == rank:
                files[claim[2].file].append(claim)
        return files

    def _read_files(self, files: dict[str, list[Claim]]) -> Work[None]:
        for name in sorted(files):
            by_span = defaultdict(list)
            for claim in files[name]:
                by_span[claim[2].span].append(claim)
            with _present(name):
                yield from self._read_file(name, dict(sorted(by_span.items())))

    def _read_file(self, name: str, claims: dict[Span, list[Claim]]) -> Work[None]:
        expected, end = self._parts.get(name), max(claims)[1]
        yield (asked := in_background(lambda: self._store.size(self._path(name)), "load"))
        if (size := asked.result()) < end or (expected and size != expected.size):
            raise Damage(f"{name} has {size} bytes, not {expected.size if expected else f'{end} or more'}")
        if expected and expected.weights and end <= expected.weights.size:
            expected = expected.weights
        hasher, unreadable = xxhash.xxh3_128(), None
        ahead, held = deque(claims), list[memoryview]()
        for start, part in self._store.fetch(self._path(name), [(0, expected.size)] if expected else _joined(claims)):
            yield part
            hasher.update(data := memoryview(part.result()))
            while ahead and ahead[0][0] < start + len(data):
                held.append(data[max(ahead[0][0] - start, 0) : ahead[0][1] - start])
                if ahead[0][1] > start + len(data):
                    break
                try:
                    self._hand_out(held, claims[ahead[0]])
                except Exception as error:  # Only the checksum can tell damage from a lack of memory.
                    unreadable = unreadable or brief(error)
                ahead.popleft()
                held.clear()
                if sum(values.nbytes for *_, values in self._unsent) >= _MOST_UNSENT_BYTES:
                    yield None
        if expected and hasher.hexdigest() != expected.xxh3:
            raise Damage(f"{name} was altered")
        if unreadable:
            raise (OSError if expected else Damage)(f"{name} cannot be read: {unreadable}")

    def _hand_out(self, parts: list[memoryview], claims: list[Claim]) -> None:
        """Gives each rank its piece of one stored tensor. With an unchanged layout, that takes a single copy."""
        if len(claims) == 1 and claims[0][0] == self._ranks.rank:
            target = self._targets[number := claims[0][1]][1]
            if target.nbytes >= _LEAST_RAW_BYTES and (raw := dcp.raw_values(parts, target)):
                self._take(number, raw)
                return
        stored = dcp.decode(parts)
        for rank, number, piece in claims:
            values = piece.cut_from(stored)
            if rank == self._ranks.rank:
                self._take(number, values)
            else:
                self._unsent.append((rank, number, values))

    def _take(self, number: int, values: torch.Tensor | list[memoryview]) -> None:
        if self._staged is None:
            dcp.fill(self._targets[number][1], values)
        elif isinstance(values, list) or values.nbytes == values.untyped_storage().nbytes():
            self._staged[number] = values
        else:  # A view would keep all of the stored tensor alive.
            self._staged[number] = values.clone()

    def _send(self) -> None:
        """Swaps with the siblings what was read for them in this round."""
        ranks, unsent, self._unsent = self._ranks, sorted(self._unsent, key=lambda each: each[0]), []
        announced = ranks.gather([(rank, number, values.dtype) for rank, number, values in unsent])
        if not any(announced):
            return
        due = [[(number, dtype) for rank, number, dtype in each if rank == ranks.rank] for each in announced]
        sizes = [[math.prod(self._targets[n][0].lengths) * dtype.itemsize for n, dtype in each] for each in due]
        sent_sizes = [0] * ranks.size
        for rank, _, values in unsent:
            sent_sizes[rank] += values.nbytes
        flat = [values.contiguous().view(-1).view(torch.uint8) for *_, values in unsent if values.numel()]
        sent = torch.cat([torch.empty(0, dtype=torch.uint8), *flat])
        received = torch.empty(sum(map(sum, sizes)), dtype=torch.uint8)
        try:
            dist.all_to_all_single(received, sent, list(map(sum, sizes)), sent_sizes, group=ranks.group)
        except RuntimeError as error:
            raise SiblingLost(f"Another rank of this replica died during a load: {brief(error)}") from None
        pieces = received.split([size for each in sizes for size in each]) if any(sizes) else ()
        for (number, dtype), data in zip((entry for each in due for entry in each), pieces, strict=True):
            if data.numel():  # The copy aligns it for its dtype.
                self._take(number, data.clone().view(dtype).view(self._targets[number][0].lengths))

    def _path(self, name: str) -> str:
        return posixpath.join(self._folder, name)


def _choose_readers(needs: Sequence[Mapping[str, int]]) -> dict[str, int]:
    """Gives each file to the rank that needs most of it, and of those to the one with the fewest files so far."""
    candidates = defaultdict(list)
    for rank, need in enumerate(needs):
        for name, size in need.items():
            candidates[name].append((size, rank))
    readers, files = {}, Counter[int]()
    for name in sorted(candidates):
        _, readers[name] = max(candidates[name], key=lambda each: (each[0], -files[each[1]]))
        files[readers[name]] += 1
    return readers


def _joined(spans: Mapping[Span, object]) -> list[Span]:
    joined: list[Span] = []
    for start, end in spans:
        joined.append((joined.pop()[0] if joined and joined[-1][1] == start else start, end))
    return joined


@contextlib.contextmanager
def _present(name: str) -> Iterator[None]:
    try:
        yield
    except (FileNotFoundError, NotADirectoryError):
        raise Missing(f"{name} is missing") from None
