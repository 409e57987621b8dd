"""Gives TorchTitan's validator its batches from another thread, and gives up on all ranks together."""

from collections.abc import Iterator
from concurrent.futures import Future
from typing import Any

from titan_elastic.config.errors import BadInput
from titan_elastic.job.background import brief
from titan_elastic.job.data_waits import Patience, ReaderThread, Wait
from titan_elastic.job.process import Process
from titan_elastic.protocol.exits import Stop
from titan_elastic.runtime.ranks import Ranks


class NoValidation(Exception):
    """Some rank has no held-out batch. Every rank raises this at the same batch, so none is left in a collective."""


class HeldOut:
    """Stands in for the config of the validator's loader."""

    def __init__(self, loader: Any, seconds: float, process: Process, ranks: Ranks) -> None:
        """`seconds` is the longest wait for one batch."""
        self.max_num_documents = loader.max_num_documents
        self._config, self._process, self._ranks = loader, process, ranks
        self._patience = Patience(seconds, reason_to_stop=lambda: process.stops.requested, tick=process.monitor.tick)
        self._thread = ReaderThread("held-out")
        self._loader: Any = None
        self._batches: Iterator[Any] | None = None
        self._abandoned: Future[Any] | None = None

    def build(self, **arguments: Any) -> Iterator[Any]:
        """Yields the batches. Getting each is a collective of all ranks. Raises NoValidation."""
        while True:
            batch, problem = self._fetch(arguments)
            if problem := self._ranks.first(problem, self._patience.seconds):
                raise NoValidation(problem)
            if batch is None:
                return
            yield batch

    def rewind(self) -> None:
        """Has the loader closed, so that the next batch is the first again. It does not wait for that."""
        self._thread.submit(self._close)

    def _fetch(self, arguments: dict[str, Any]) -> tuple[Any, str | None]:
        if self._abandoned and not self._abandoned.done():
            return None, "an earlier read of the held-out data has still not returned"
        future = self._thread.submit(lambda: self._read(arguments))
        try:
            with self._process.monitor.waiting(self._patience.seconds):
                return Wait(self._patience).result(future), None
        except Stop:
            self._abandoned = future
            return None, "a read of the held-out data did not return in time"
        except Exception as error:
            return None, str(error) if isinstance(error, BadInput) else brief(error)

    def _read(self, arguments: dict[str, Any]) -> Any:
        if self._batches is None:
            self._loader = self._config.build(**arguments)
            self._batches = iter(self._loader)
        return next(self._batches, None)

    def _close(self) -> None:
        loader, self._loader, self._batches = self._loader, None, None
        if loader is not None:
            loader.close()
