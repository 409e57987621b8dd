"""Reads what one step's folder holds, and tells the files that this run wrote from all others.

A writer's name ends in a mark of its job, and begins the names of its files. The few files with fixed names belong to
the writer that the manifest names, or that lists them as its export. This run never makes a link.
"""

import contextlib
import json
import re
from collections.abc import Callable
from typing import Literal, NamedTuple

import xxhash

from titan_elastic.storage import manifest as manifests
from titan_elastic.storage.manifest import Manifest
from titan_elastic.storage.store import Store, without_draft_suffix

DCP_METADATA = ".metadata"
MARKER = ".writing-"
ASIDE = ".aside-"
EXPORT_LIST = ".export.json"
_OF_A_WRITER = re.compile(r"\.writing-(.+)|(.*?)(?:(?:__\d+_\d+)?\.distcp|\.assets\.zip|\.export\.json)")
Condition = Literal["whole", "leftover", "damaged", "absent"]
"""`absent`: the folder holds only other things, such as a user's notes or data that is set aside."""


def writer_name(unique: str, job: str) -> str:
    return f"{unique}-{job_mark(job)}" if job else unique


def job_mark(job: str) -> str:
    return xxhash.xxh32_hexdigest(job.encode())


def mark_in(writer: str) -> str:
    """Gives the mark of a writer's job. Earlier releases made none."""
    return match[1] if (match := re.search(r"-([0-9a-f]{8})$", writer)) else ""


def writer_of(name: str) -> str | None:
    """Gives the writer that a file is named after. That of plain TorchTitan's data is the empty string."""
    return (match[1] or match[2]) if (match := _OF_A_WRITER.fullmatch(name)) else None


class StepFolder(NamedTuple):
    names: list[str]
    condition: Condition
    manifest: Manifest | None
    """If it can be read, whatever the condition."""
    problem: str
    foreign: bool
    """The folder is a link, or holds another's checkpoint. Nothing in it may be changed."""
    own: set[str]
    """The files that this run wrote, less those that are set aside."""
    exported: set[str]
    """The files of this run's exports, which a later export may replace."""


def read_folder(store: Store, folder: str, step: int, owns: Callable[[str], bool]) -> StepFolder:
    """`owns` says whether a writer is of this run."""
    names, irregular = store.list(folder), store.irregular(folder)
    manifest, problem = _read_manifest(store, folder)
    aside = {name.removeprefix(ASIDE) for name in names if name.startswith(ASIDE)}
    writers = {name: writer for name in names if (writer := writer_of(name)) is not None}
    ours = {name for name, writer in writers.items() if writer and owns(writer)} - irregular
    own = {name for name in ours if writers[name] not in aside}
    index = {manifests.NAME, DCP_METADATA} & set(names)
    lists = {name: _read_list(store, f"{folder}/{name}") for name in ours if name.endswith(EXPORT_LIST)}
    listed = {file for name in own & lists.keys() for file in lists[name]}
    condition: Condition
    if manifest:
        foreign = not owns(manifest.writer) or manifest.step != step or bool(irregular & {"", *index, *manifest.files})
        listed |= set() if manifest.writer in aside else set(manifest.files)
        if MARKER + manifest.writer in names or manifest.writer in aside:
            condition = "leftover"
        else:
            problem = _shortfall(manifest, step, names)
            condition = "damaged" if problem else "whole"
    else:
        foreign = bool(irregular & {"", *index} or writers.keys() - ours or (index and not ours))
        if "" in irregular and not names:
            condition, problem = "damaged", "it is no folder, or a link to nothing"
        elif not names or any(name.startswith(MARKER) for name in names):
            condition = "leftover"
        elif index or any(name.endswith(".distcp") for name in own):
            condition = "damaged"
        else:
            condition = "leftover" if own else "absent"
    if foreign:
        return StepFolder(
            names, "absent" if condition == "leftover" else condition, manifest, problem, True, set(), set()
        )

    def present(files: set[str]) -> set[str]:
        return {name for name in names if without_draft_suffix(name) in files} - irregular

    exported = present(listed.union(*lists.values())) - writers.keys() - index
    return StepFolder(names, condition, manifest, problem, False, own | index | present(listed), exported)


def _read_manifest(store: Store, folder: str) -> tuple[Manifest | None, str]:
    try:
        return Manifest.decode(store.read(f"{folder}/{manifests.NAME}"), store.url(folder)), ""
    except (FileNotFoundError, NotADirectoryError):
        hint = "for a checkpoint of plain TorchTitan, use checkpoint.initial_load_path"
        return None, f"it has no {manifests.NAME} ({hint})"
    except ValueError as error:
        return None, f"{manifests.NAME} is damaged: {str(error).splitlines()[0]}"


def _read_list(store: Store, name: str) -> list[str]:
    with contextlib.suppress(FileNotFoundError, ValueError):  # Its writer died before it wrote any of the files.
        return list(json.loads(store.read(name)))
    return []


def _shortfall(manifest: Manifest, step: int, names: list[str]) -> str:
    if manifest.step != step:
        return f"its manifest is that of step {manifest.step}"
    return next((f"{name} is missing" for name in sorted(set(manifest.files) - set(names))), "")
