"""Holds a data set on Hugging Face's Hub to one commit. A stream's position means other rows in any other.

A *pin* is the text `REVISION@COMMIT`: what the user named, and the commit that this was when the run first asked. It is
the digest of the data set's `File` in the job's positions, so it travels with heals and checkpoints. The run folder
keeps the commit too, so that replicas which have no positions yet begin with the same one.
"""

import contextlib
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
from huggingface_hub.errors import HfHubHTTPError, HFValidationError
from torchtitan.components.data.sources import HuggingFaceRandomAccessSource, HuggingFaceStreamingSource

from titan_elastic.config.errors import BadInput
from titan_elastic.config.locations import is_hub_name
from titan_elastic.job.folder import RunFolder, damaged, write_whole
from titan_elastic.titan.data.config_trees import nodes_of, with_nodes

_COMMIT = re.compile(r"[0-9a-f]{40}")
_ANSWER_SECONDS = 30
_REFUSALS = (400, 401, 403, 404)


@dataclass(frozen=True)
class HubData:
    """A data set on the Hub, as the settings or a recipe name it."""

    name: str
    revision: str | None
    folder: RunFolder = field(compare=False)
    token: str | bool | None = field(compare=False, repr=False)

    def pin(self, stored: str = "") -> str:
        """Gives the job's `stored` pin, unless there is none, or the user has named another revision since."""
        if stored and self.revision in (None, stored.rpartition("@")[0]):
            return stored
        return f"{self.revision or 'main'}@{self.commit()}"

    def commit(self) -> str:
        """Gives the run folder's commit for this revision, and asks the Hub only if there is none. Raises BadInput."""
        if self.revision and _COMMIT.fullmatch(self.revision):
            return self.revision
        kept = self.folder.path / "job" / "hub-data" / self.name / quote(self.revision or "main", safe="")
        if commit := _read(kept):
            return commit
        _keep(kept, commit := self._ask())
        return _read(kept) or commit

    def _ask(self) -> str:
        api = HfApi(endpoint=datasets.config.HF_ENDPOINT, token=self.token)
        try:
            return str(api.dataset_info(self.name, revision=self.revision, timeout=_ANSWER_SECONDS, expand=["sha"]).sha)
        except (HfHubHTTPError, HFValidationError) as error:
            if isinstance(error, HfHubHTTPError) and error.response.status_code not in _REFUSALS:
                raise
            raise BadInput(
                f"The data set {self.name}{f'@{self.revision}' if self.revision else ''} is no folder, and not on "
                "Hugging Face. A gated or private one needs `hf auth login`"
            ) from None


def hub_data(source: Any, folder: RunFolder) -> HubData | None:
    """Gives the data set that a source's config reads from the Hub. A folder of that name comes first."""
    if _is_on_hub(source):
        return HubData(source.path, source.revision, folder, source.load_dataset_kwargs.get("token"))
    return None


def commit_of(pin: str) -> str:
    return pin.rpartition("@")[2]


def at_commits(pipeline: Any, commit_for: Callable[[Any], str | None]) -> Any:
    """Gives a copy of a pipeline, in which each source on the Hub reads the commit that `commit_for` gives it."""
    commits = ((source, commit_for(source)) for source in filter(_is_on_hub, nodes_of(pipeline)))
    return with_nodes(pipeline, {id(source): replace(source, revision=commit) for source, commit in commits if commit})


def at_folders_commits(pipeline: Any, folder: RunFolder) -> Any:
    """Pins a pipeline that has no positions, or whose data is told by its content, to the run folder's commits."""

    def commit_for(source: Any) -> str | None:
        data = hub_data(source, folder)
        assert data
        try:
            return data.commit()
        except Exception:
            if type(source) is HuggingFaceStreamingSource.Config:
                raise
            return None  # `datasets` may have all of it in its cache, and otherwise says what is wrong.

    return at_commits(pipeline, commit_for)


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
