"""Holds a data set on Hugging Face's Hub to one commit. A stream's position means other rows in any other.

A *pin* is the text `REVISION@COMMIT`: what the user named, and the commit that this was when the run first asked. It is
the digest of the data set's `File` in the job's positions, so it travels with heals and checkpoints. The run folder
keeps the commit too, so that replicas which have no positions yet begin with the same one.
"""

import contextlib
import logging
import os
import re
import shutil
import uuid
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any
from urllib.parse import quote

import datasets
from huggingface_hub import HfApi
from huggingface_hub.errors import HfHubHTTPError, HFValidationError, RevisionNotFoundError
from torchtitan.components.data.sources import HuggingFaceRandomAccessSource, HuggingFaceStreamingSource

from titan_elastic.config.errors import BadInput
from titan_elastic.config.locations import is_hub_name
from titan_elastic.job.folder import RunFolder, damaged, write_whole
from titan_elastic.titan.data.config_trees import nodes_of, with_nodes

logger = logging.getLogger(__name__)

_COMMIT = re.compile(r"[0-9a-f]{40}")
_ANSWER_SECONDS = 30
_REFUSALS = (400, 401, 403, 404)


@dataclass(frozen=True)
class HubData:
    """A data set on the Hub, as the settings or a recipe name it."""

    name: str
    revision: str | None
    folder: RunFolder = field(compare=False)
    source: Any = field(compare=False, repr=False)
    """TorchTitan's config for reading it."""

    def pin(self, stored: str = "") -> str:
        """Gives the job's `stored` pin, unless there is none, or the user has named another revision since."""
        if stored and self.revision in (None, stored.rpartition("@")[0]):
            return stored
        return f"{self.revision or 'main'}@{commit}" if (commit := self.commit()) else ""

    def commit(self) -> str:
        """Gives the run folder's commit for this revision, and asks the Hub only if there is none. Raises BadInput.

        Offline it asks the cache, and gives "" if that does not say which commit it holds.
        """
        if self.revision and _COMMIT.fullmatch(self.revision):
            return self.revision
        kept = self.folder.path / "job" / "hub-data" / self.name / quote(self.revision or "main", safe="")
        if commit := _read(kept):
            return commit
        found = self._look_in_cache() if datasets.config.HF_HUB_OFFLINE else self._ask()
        if found:
            _keep(kept, found)
        return _read(kept) or found

    def _look_in_cache(self) -> str:
        try:
            commit = _cached_version(self.source, self.source.build())
        except ValueError as error:  # The cache has other subsets or splits.
            raise BadInput(f"Hugging Face is set to offline, and its cache cannot give {self.name}: {error}") from None
        if not _COMMIT.fullmatch(commit):
            logger.warning(f"{self.name} is not pinned: Hugging Face is set to offline, and its cache names no commit")
            return ""
        logger.warning(
            f"Hugging Face is set to offline, so {self.name} is pinned to the cache's commit {commit}, "
            f"which may not be where {self.revision or 'main'} is on the Hub"
        )
        return commit

    def _ask(self) -> str:
        api = HfApi(endpoint=datasets.config.HF_ENDPOINT, token=self.source.load_dataset_kwargs.get("token"))
        try:
            return str(api.dataset_info(self.name, revision=self.revision, timeout=_ANSWER_SECONDS, expand=["sha"]).sha)
        except RevisionNotFoundError:
            raise BadInput(
                f"The data set {self.name}@{self.revision or 'main'} is not on Hugging Face: {self.name} has no "
                f"revision {self.revision or 'main'!r}. If a run began on it, end training.dataset in @COMMIT, or copy "
                "job/hub-data/ from the run's first folder into this one. The commit is noted there"
            ) from None
        except (HfHubHTTPError, HFValidationError) as error:
            if isinstance(error, HfHubHTTPError) and error.response.status_code not in _REFUSALS:
                raise
            raise BadInput(
                f"The data set {self.name}{f'@{self.revision}' if self.revision else ''} is no folder, and not on "
                "Hugging Face. A gated or private one needs `hf auth login`"
            ) from None


@dataclass(frozen=True)
class _AtItsCommit:
    """A source that reads no other commit than its own. Without the Hub, `datasets` takes any that it has cached."""

    source: Any

    def build(self) -> Any:
        built, name, commit = self.source.build(), self.source.path, self.source.revision
        if (cached := _cached_version(self.source, built)) in ("", commit):
            return built
        if _COMMIT.fullmatch(cached):
            raise ConnectionError(
                f"The run reads {name}@{commit}, but the Hub is offline or out of reach, and the cache gives {cached}"
            )
        logger.warning(f"{name} is read from a cache that names no commit, and so may not be the run's {commit}")
        return built


def _cached_version(source: Any, built: Any) -> str:
    """Names the folder in the cache of `datasets` that a built source reads, if any. Its name is the commit."""
    if isinstance(built._dataset, datasets.IterableDataset):
        files = getattr(built._dataset._ex_iterable, "kwargs", {}).get("files", ())
    elif source.load_dataset_kwargs.get("keep_in_memory"):  # It has forgotten its files.
        on_disk = replace(source, load_dataset_kwargs=source.load_dataset_kwargs | {"keep_in_memory": False})
        return _cached_version(on_disk, on_disk.build())
    else:
        files = [file["filename"] for file in built._dataset.cache_files]
    first = str(files[0]) if isinstance(files, list) and files else ""
    return Path(first).parent.name if first.endswith(".arrow") and "://" not in first else ""


def hub_data(source: Any, folder: RunFolder) -> HubData | None:
    """Gives the data set that a source's config reads from the Hub. A folder of that name comes first."""
    if _is_on_hub(source):
        return HubData(source.path, source.revision, folder, source)
    return None


def commit_of(pin: str) -> str:
    return pin.rpartition("@")[2]


def at_commits(pipeline: Any, commit_for: Callable[[Any], str | None]) -> Any:
    """Gives a copy of a pipeline, in which each source on the Hub reads the commit that `commit_for` gives it."""
    commits = ((source, commit_for(source)) for source in filter(_is_on_hub, nodes_of(pipeline)))
    pinned = {id(source): _AtItsCommit(replace(source, revision=commit)) for source, commit in commits if commit}
    return with_nodes(pipeline, pinned)


def at_folders_commits(pipeline: Any, folder: RunFolder) -> Any:
    """Pins a pipeline that has no positions, or whose data is told by its content, to the run folder's commits."""
    return at_commits(pipeline, lambda source: HubData(source.path, source.revision, folder, source).commit())


def reads_the_hub(pipeline: Any) -> bool:
    return any(map(_is_on_hub, nodes_of(pipeline)))


def _is_on_hub(node: Any) -> bool:
    is_source = type(node) in (HuggingFaceStreamingSource.Config, HuggingFaceRandomAccessSource.Config)
    return is_source and is_hub_name(node.path) and not os.path.isdir(node.path)


def _read(kept: Path) -> str | None:
    try:
        commit = (kept / "commit").read_text(errors="replace").strip()
    except (FileNotFoundError, NotADirectoryError):
        return None
    if not _COMMIT.fullmatch(commit):
        raise damaged(kept / "commit")
    return commit


def _keep(kept: Path, commit: str) -> None:
    """Of several processes, the first wins: a folder cannot be renamed over one that holds a file."""
    draft = kept.with_name(f".{uuid.uuid4().hex}")
    with contextlib.suppress(OSError):  # Another was first, or the disk is full: the positions still hold the pin.
        write_whole(draft / "commit", commit, durable=True)
        draft.rename(kept)
    shutil.rmtree(draft, ignore_errors=True)
