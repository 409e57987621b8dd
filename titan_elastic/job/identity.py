"""The files that tell one job, or one folder, from another, and the secret that lets a peer in."""

import os
import secrets
import time
import uuid
from collections.abc import Callable
from pathlib import Path

from titan_elastic.config import environment
from titan_elastic.config.errors import BadInput
from titan_elastic.job.folder import write_whole

RESTORE_SECONDS = 2.0
"""How often a running replica looks whether one of these files has gone."""
_SHORTEST_SECRET = 16
_WRITER_SECONDS = 10.0


def secret_from_environment() -> bytes | None:
    secret = os.environb.get(environment.SECRET.encode())
    if secret and len(secret) < _SHORTEST_SECRET:
        raise BadInput(f"{environment.SECRET} must have at least {_SHORTEST_SECRET} characters")
    return secret or None


def job_secret(run_dir: Path) -> bytes:
    """Gives the secret from the environment, or else from the run folder. Raises OSError."""
    if secret := secret_from_environment():
        return secret
    path = run_dir / "job" / "secret"
    if (run_dir / "job" / "roster").exists():  # Then it was lost, and a replica that runs will put it back.
        deadline = time.monotonic() + 2.5 * RESTORE_SECONDS
        while not path.exists() and time.monotonic() < deadline:
            time.sleep(0.1)
    secret = first_written(path, lambda: secrets.token_hex(32), 0o600).encode()
    if path.stat().st_mode & 0o007 or len(secret) < _SHORTEST_SECRET:
        raise BadInput(
            f"{path} is too short, or open to every user. Delete it while no replica runs, or set {environment.SECRET}"
        )
    return secret


def read_job(run_dir: Path) -> str:
    """Gives the id of the folder's job, or "" if it has none yet. Raises OSError."""
    try:
        return (run_dir / "job" / "id").read_text().strip()
    except FileNotFoundError:
        return ""


def folder_id(run_dir: Path, if_none: str) -> str:
    """Gives the name by which replicas tell whether they share this run folder. Raises OSError."""
    return first_written(run_dir / "job" / "folder-id", lambda: if_none or new_id())


def new_id() -> str:
    return uuid.uuid4().hex[:16]


def first_written(path: Path, make: Callable[[], str], mode: int = 0o644) -> str:
    """Gives the value in a file. Of several processes that find none, one writes it, and all read it.

    Some file systems have no hard links, so the file is empty for a moment. One that stays so has lost its writer.
    """
    deadline = time.monotonic() + _WRITER_SECONDS
    while True:
        try:
            if value := path.read_text().strip():
                return value
        except FileNotFoundError:
            _create(path, make(), mode)
            continue
        if time.monotonic() > deadline:
            write_whole(path, make(), mode)
        time.sleep(0.05 if time.monotonic() < deadline else 1.0)  # Of two that take over, the later wins.


def _create(path: Path, text: str, mode: int) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    try:
        descriptor = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, mode)
    except FileExistsError:
        time.sleep(0.05)  # NFS may go on saying for a while that there is no such file.
        return
    with open(descriptor, "w") as file:
        file.write(text)
        file.flush()
        os.fsync(descriptor)
