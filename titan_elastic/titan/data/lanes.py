"""Reads one stream through TorchTitan's own loader."""

from dataclasses import dataclass, replace
from typing import Any

from titan_elastic.protocol.dealing import Cursor
from titan_elastic.titan import upstream


@dataclass(frozen=True)
class _OneStream:
    """Restricts a dataset to one stream.

    The loader refuses finite data when it knows of other ranks, so only its dataset is told.
    """

    dataset: Any
    stream: int
    streams: int

    def build(self, *, context: Any, dataset_iteration_policy: Any) -> Any:
        policy = replace(dataset_iteration_policy, dp_rank=self.stream, dp_world_size=self.streams)
        return self.dataset.build(context=context, dataset_iteration_policy=policy)


class Lane:
    def __init__(self, loader: Any, arguments: dict[str, Any], stream: int, streams: int, samples: int | None) -> None:
        self._config = replace(loader, dataset=_OneStream(loader.dataset, stream, streams))
        self._arguments = arguments
        self._samples = samples and samples // streams + (stream < samples % streams)
        self._loader: Any = None
        self._at = 0

    def read(self, cursor: Cursor, index: int) -> tuple[Any, Cursor] | None:
        """Gives batch `index`, which is at or after `cursor`, and the cursor behind it.

        At the end of the data it gives None.
        """
        if not self._config.repeat and cursor.epochs > 1:
            return None
        try:
            if self._loader is None or self._at != cursor.at:
                self._open(cursor)
            while self._at <= index:
                batch = next(iter(self._loader))
                self._at += 1
        except BaseException as error:
            self.close()
            if isinstance(error, StopIteration):
                return None
            raise
        position = upstream.loader_position(self._loader)
        return batch, self.cursor(self._at, position, position)

    def cursor(self, at: int, state: Any, position: Any) -> Cursor:
        """Gives a cursor in this stream, with the epochs that lie before an iterator's `position`."""
        return Cursor(at=at, state=state, epochs=round(upstream.epochs_behind(position, self._samples), 6))

    def close(self) -> None:
        loader, self._loader = self._loader, None
        if loader is not None:
            loader.close()

    def _open(self, cursor: Cursor) -> None:
        self.close()
        self._loader = self._config.build(dp_world_size=1, dp_rank=0, **self._arguments)
        if cursor.state is not None:
            upstream.seek_loader(self._loader, cursor.state)
        self._at = cursor.at
