"""Shows streamed files to Hugging Face `datasets` through a file system that never passes a short file for the whole.

Left alone, `datasets` takes the end of a file that is being copied for the end of its rows, and goes on with the next.
"""

import glob
import itertools
import os
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import fsspec
from datasets import DownloadConfig
from datasets.utils.file_utils import xopen

from titan_elastic.corpus.files import Unreadable, stamp_of
from titan_elastic.corpus.pinned import PinnedFile
from titan_elastic.corpus.streaming import is_small
from titan_elastic.titan.data.identities import without_credentials

_PROTOCOL = "titan-elastic-pinned"
_numbers = itertools.count()


class PinnedUrl:
    """A remote file, which has to keep the size that it had when this process first opened it."""

    def __init__(self, url: str, options: Mapping[str, Any]) -> None:
        self.path, self.size = without_credentials(url), 0
        self._url = url
        self._access = DownloadConfig(token=options.get("token"), storage_options=options.get("storage_options") or {})

    def open(self) -> Any:
        file = xopen(self._url, "rb", download_config=self._access)
        size = getattr(file, "size", None)
        if isinstance(size, int) and size != (self.size or size):
            file.close()
            raise Unreadable(f"The data file {self.path} has {size} bytes, and had {self.size}")
        self.size = size if isinstance(size, int) else self.size
        return file


Pinned = PinnedFile | PinnedUrl
_files: dict[str, Pinned] = {}
_names: dict[Pinned, str] = {}


def pin(locations: Sequence[str], options: Mapping[str, Any]) -> list[Pinned | str]:
    """Pins the files that `identities.resolve` gave. One that is reached through an archive is left as it is."""
    paths = [_local_path(location) for location in locations]
    whole = is_small([path for path in paths if path])
    return [
        PinnedFile(path, stamp_of(path), whole=whole) if path else each if "::" in each else PinnedUrl(each, options)
        for each, path in zip(locations, paths, strict=True)
    ]


def _local_path(location: str) -> Path | None:
    if location.startswith("file://") and "::" not in location:
        return Path(location.removeprefix("file://"))
    return next(map(Path, glob.glob(location)), None) if "://" not in location else None


def url_of(file: Pinned | str) -> str:
    """Gives the name under which `datasets` finds a file, in this process."""
    if isinstance(file, str):
        return file
    if file not in _names:
        # The endings tell `datasets` the compression. Any other character might be taken for a glob's or a URL's.
        _names[file] = f"{next(_numbers)}-" + re.sub(r"[^A-Za-z0-9.]", "-", os.path.basename(file.path))
        _files[_names[file]] = file
    return f"{_PROTOCOL}://{_names[file]}"


class _PinnedFileSystem(fsspec.AbstractFileSystem):
    protocol = _PROTOCOL

    def info(self, path: str, **_: Any) -> dict[str, Any]:
        name = self._strip_protocol(path)
        return {"name": name, "type": "file", "size": self._file(name).size}

    def _open(self, path: str, mode: str = "rb", **_: Any) -> Any:
        return self._file(self._strip_protocol(path)).open()

    def _file(self, name: str) -> Pinned:
        if (file := _files.get(name)) is None:
            raise FileNotFoundError(name)
        return file


fsspec.register_implementation(_PROTOCOL, _PinnedFileSystem)
