"""The addresses of the replicas with other run folders, which a process leaves beside its entry in the roster."""

import contextlib
import os
from pathlib import Path

import msgspec

from titan_elastic import spool
from titan_elastic.protocol.stored import RosterEntry


def write(run_dir: Path, incarnation: str, peers: list[RosterEntry]) -> None:
    spool.replace(_folder(run_dir) / incarnation, msgspec.json.encode(peers))


def remove(run_dir: Path, incarnation: str) -> None:
    spool.remove(_folder(run_dir) / incarnation)


def read(run_dir: Path, but_of: str) -> list[RosterEntry]:
    """Gives the peers that the folder's other processes knew. Raises OSError."""
    names, peers = [], []
    with contextlib.suppress(FileNotFoundError):
        names = [name for name in os.listdir(_folder(run_dir)) if name.isalnum() and name != but_of]
    for name in sorted(names):
        # A power loss may have emptied the file. Those peers then have to find this replica.
        with contextlib.suppress(FileNotFoundError, msgspec.DecodeError):
            peers += msgspec.json.decode((_folder(run_dir) / name).read_bytes(), type=list[RosterEntry])
    return list(dict.fromkeys(peers))


def _folder(run_dir: Path) -> Path:
    return run_dir / "job" / "peers"
