"""The operator's commands that hold. Each replica keeps what it knows of them in a file of the run folder."""

import contextlib
import os
from pathlib import Path

import msgspec

from titan_elastic import spool
from titan_elastic.job.folder import damaged
from titan_elastic.protocol.commands import Commands, merged


def write(run_dir: Path, replica: int, commands: Commands) -> None:
    spool.replace(_folder(run_dir) / f"replica-{replica}", msgspec.json.encode(commands))


def read(run_dir: Path) -> Commands:
    """Raises OSError where some may be missing."""
    paths, found = [], []
    with contextlib.suppress(FileNotFoundError):
        paths = [_folder(run_dir) / name for name in os.listdir(_folder(run_dir)) if name.startswith("replica-")]
    for path in paths:
        try:
            found.append(msgspec.json.decode(path.read_bytes(), type=Commands))
        except FileNotFoundError:
            continue
        except msgspec.DecodeError:
            raise damaged(path) from None
    return merged(found)


def _folder(run_dir: Path) -> Path:
    return run_dir / "job" / "commands"
