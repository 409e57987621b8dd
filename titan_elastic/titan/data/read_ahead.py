"""Reads a rank's microbatches in a thread of its own, a step ahead. The training thread only waits for them."""

import contextlib
import functools
from collections.abc import Callable, Collection
from concurrent.futures import Future

from titan_elastic.job.data_waits import ReaderThread, Wait
from titan_elastic.protocol.positions import Order, Place
from titan_elastic.titan.data.outages import sorting_errors
from titan_elastic.titan.data.readers import LoaderReader, Microbatch, PackingReader, Pipelines
from titan_elastic.titan.data.sources import Corpus

Ready = dict[tuple[int, int], Microbatch]
"""Microbatches by their reader, and by how many that had read before."""


class ReadAhead:
    """Owns the readers of one set of positions. Only its thread touches them, to open, read or close them.

    A read takes a place and gives a new one, and moves nothing. So one that comes back late, or never, does no harm.
    """

    def __init__(self, pipelines: Pipelines, order: Order, corpus: Corpus) -> None:
        self._pipelines, self._order, self._corpus = pipelines, order, corpus
        self._thread = ReaderThread("read-ahead")
        self._readers: dict[int, PackingReader | LoaderReader] = {}
        self._ahead: Future[Ready] | None = None

    def begin(self, places: dict[int, Place], count: int) -> None:
        """Starts on the next `count` microbatches of those readers, and closes the other readers."""
        self._ahead = self._thread.submit(functools.partial(self._read_ahead, places, count))

    def collect(self, wait: Wait) -> Ready:
        """Gives what `begin` has read. Raises Stop."""
        ahead, self._ahead = self._ahead, None
        return wait.result(ahead) if ahead else {}

    def read(self, reader: int, place: Place, wait: Wait, *, ever_read: bool) -> Microbatch:
        """Gives the microbatch at a place, and waits out an outage. Raises NoBatch and Stop."""
        attempt: Callable[[], Microbatch | str] = sorting_errors(
            functools.partial(self._read, reader, place), self._corpus, ever_read=ever_read
        )
        while isinstance(found := wait.result(self._thread.submit(attempt)), str):
            wait.after_failure(found)
        return found

    def close(self) -> None:
        """Returns at once. The readers are closed when the thread gets to it."""
        self._thread.submit(functools.partial(self._keep_only, ()))
        self._thread.close()

    def _read(self, reader: int, place: Place) -> Microbatch:
        if reader not in self._readers:
            kind = PackingReader if self._pipelines.positions.packs else LoaderReader
            self._readers[reader] = kind(self._pipelines, self._order, reader)
        return self._readers[reader].read(place)

    def _read_ahead(self, places: dict[int, Place], count: int) -> Ready:
        ready = {}
        with contextlib.suppress(Exception):  # Whatever goes wrong is met again, and dealt with, when the batch is due.
            self._keep_only(places)
            for reader, place in places.items():
                for batches in range(place.batches, place.batches + count):
                    ready[reader, batches] = self._read(reader, place)
                    place = ready[reader, batches].after
        return ready

    def _keep_only(self, readers: Collection[int]) -> None:
        for reader in self._readers.keys() - set(readers):
            self._readers.pop(reader).close()
