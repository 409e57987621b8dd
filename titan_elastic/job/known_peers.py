"""The addresses of the replicas with other run folders, which a replica leaves for its next incarnation."""

from pathlib import Path

import msgspec

from titan_elastic import spool
from titan_elastic.protocol.stored import RosterEntry


def write(run_dir: Path, replica: int, peers: list[RosterEntry]) -> None:
    spool.replace(_path(run_dir, replica), msgspec.json.encode(peers).decode())


def read(run_dir: Path, replica: int) -> list[RosterEntry]:
    """Raises OSError. A file that a power loss has emptied is like none: the peers then have to find this replica."""
    try:
        return msgspec.json.decode(_path(run_dir, replica).read_bytes(), type=list[RosterEntry])
    except (FileNotFoundError, msgspec.DecodeError):
        return []


def _path(run_dir: Path, replica: int) -> Path:
    return run_dir / "job" / "peers" / f"replica-{replica}"
