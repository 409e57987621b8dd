"""The interface that the reader of every format has."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from pathlib import Path
from typing import IO

from titan_elastic.corpus.cache import Entry
from titan_elastic.corpus.values import Row


class Reader(ABC):
    """Reads one field of one file, or whole rows if `field` is None. The values are not checked yet."""

    needs_table = False
    """Whether `len` and indexing work only after `use_table`."""

    def __init__(self, path: Path, field: str | None) -> None:
        self.path, self.field = path, field

    def chosen_field(self) -> str | None:
        """Gives the field that this file should be read with."""
        return self.field

    def rows(self) -> Iterator[Row]:
        """Gives every document, front to back. This needs no table."""
        return (self[index] for index in range(len(self)))

    def write_table(self, out: IO[bytes]) -> None:
        """Reads the whole file, and writes its block table."""
        raise NotImplementedError

    def use_table(self, table: Entry) -> None:
        raise NotImplementedError

    @abstractmethod
    def __len__(self) -> int: ...

    @abstractmethod
    def __getitem__(self, index: int) -> Row: ...
