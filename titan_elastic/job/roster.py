"""Who is, or last was, in the job, and how far each got. It outlives the processes, which a quorum does not.

Each replica's rank 0 keeps one file in `RUN_DIR/job/roster/`. Its first line has a fixed width, and is overwritten in
place after every commit. The spool does the writing, so an entry may lag behind its process.
"""

import contextlib
import json
import math
import os
import threading
import time
from collections.abc import Collection
from pathlib import Path
from typing import Any

from pydantic import BaseModel

from titan_elastic import spool
from titan_elastic.config.resolve import differ_by_ranks_alone, differences
from titan_elastic.job.folder import OWN_WRITE_SECONDS, damaged
from titan_elastic.job.peer_server import PeerServer, send_json
from titan_elastic.protocol.exits import Objection
from titan_elastic.protocol.requests import RosterEntry

_MOST_ASKED = 2
_PING_SECONDS = 2.0
_DYING_SECONDS = 2.0
_ENTER_SECONDS = 1.0
_CHECK_SECONDS = 2.0
_DEGREES = (
    "data_parallel_replicate",
    "data_parallel_shard",
    "tensor_parallel",
    "pipeline_parallel",
    "context_parallel",
)


class Entry(BaseModel):
    replica: int
    incarnation: str
    door: str
    """The address of its peer server."""
    lighthouse: str = ""
    generation: str = ""
    started: float
    settings: dict[str, Any]
    era: int = 0
    step: int = 0
    idle_round: int = 0


class Roster:
    def __init__(self, run_dir: Path, me: Entry, server: PeerServer) -> None:
        self._folder = _folder_in(run_dir)
        self._me = me
        self._server = server
        server.handlers["ping"] = lambda connection, _: send_json(connection, me.incarnation)
        self._lock = threading.Lock()
        self._text = ""
        """What this process's file should hold; empty once it has withdrawn."""
        self._struck: dict[Path, tuple[int, int]] = {}
        """The era and step of each entry whose removal may still wait in the spool."""
        self.record(0, 0)
        spool.flush(_ENTER_SECONDS)  # Of two that enter at once, one should see the other.
        threading.Thread(target=self._keep_entry, name="roster", daemon=True).start()

    @property
    def lighthouse(self) -> str:
        return self._me.lighthouse

    def record(self, era: int, step: int, generation: str = "") -> None:
        self._me.era, self._me.step, self._me.generation = era, step, generation
        with self._lock:
            self._text = f"{era:10} {step:20}\n{self._me.model_dump_json(exclude={'era', 'step'})}"
            spool.update(self._path(self._me), self._text)

    def record_idle_round(self, number: int) -> None:
        self._me.idle_round = number
        self.record(self._me.era, self._me.step, self._me.generation)

    def read(self) -> list[RosterEntry]:
        """Gives the other processes' entries. Raises OSError where some may be missing."""
        return [
            RosterEntry(
                each.replica,
                each.incarnation,
                each.door,
                each.lighthouse,
                each.era,
                each.step,
                each.generation,
                each.idle_round,
            )
            for each in self._read(strict=True)
        ]

    def others(self) -> list[Entry]:
        """Gives the other processes' entries, or none where the roster cannot be read. Nothing may rest on that."""
        with contextlib.suppress(OSError):
            return self._read(strict=False)
        return []

    def has(self, replica: int, incarnation: str) -> bool:
        """Says whether a process has an entry. Raises OSError."""
        return (self._folder / f"replica-{replica}-{incarnation}").exists()

    def is_live(self, entry: Entry) -> bool:
        try:
            return bool(self._server.ask(entry.door, {"op": "ping"}, _PING_SECONDS) == entry.incarnation)
        except (OSError, ValueError):
            return False

    def strike(self, entry: Entry | RosterEntry) -> None:
        """Removes an entry. A process that was only frozen enters itself again once it wakes."""
        self._struck[self._path(entry)] = entry.era, entry.step
        spool.remove(self._path(entry))

    def withdraw(self) -> None:
        with self._lock:
            self._text = ""
            spool.remove(self._path(self._me))

    def objection(self, set_live: Collection[str] = ()) -> Objection | None:
        """Says why this process may not join. Raises OSError where the roster cannot be read.

        Found here, it costs the job nothing; the quorum would find it too. The keys that were `set_live` may differ.
        """
        me = self._me
        for entry in self._seniors():
            entry.settings |= {key: me.settings[key] for key in set_live if key in me.settings}
            if entry.replica == me.replica:
                if self._stays_live(entry):
                    message = f"another live process, at {entry.door}, has the same fault_tolerance.replica_id"
                    return Objection("duplicate", message)
            elif entry.settings != me.settings and self._stays_live(entry):
                different = differences(me.settings, entry.settings)
                message = f"its settings differ from those of replica {entry.replica}: {different}"
                if differ_by_ranks_alone(me.settings, entry.settings):
                    return Objection("settings_or_ranks", message, _ranks_of(entry))
                return Objection("settings", message)
        return None

    def ask_a_senior(self, request: dict[str, Any]) -> Any:
        """Gives the answer of a live replica that was here first, the furthest one if it can. None if there is none.

        Raises OSError where the roster cannot be read.
        """
        peers = [entry for entry in self._seniors() if entry.replica != self._me.replica]
        for entry in sorted(peers, key=lambda entry: -entry.step)[:_MOST_ASKED]:
            with contextlib.suppress(OSError, ValueError):
                return self._server.ask(entry.door, request, _PING_SECONDS)
        return None

    def _read(self, *, strict: bool) -> list[Entry]:
        """Reads the others' entries. A damaged one raises OSError if `strict`, and else is left out."""
        struck = dict(self._struck)
        if struck and spool.flush(OWN_WRITE_SECONDS):
            for path in struck:
                self._struck.pop(path, None)
            struck = {}
        entries, paths = [], []
        with contextlib.suppress(FileNotFoundError):
            paths = [self._folder / name for name in os.listdir(self._folder) if name.startswith("replica-")]
        for path in sorted(set(paths) - {self._path(self._me)}):
            with contextlib.suppress(FileNotFoundError):
                if (entry := _parse(path)) is None:
                    if strict:
                        raise damaged(path)
                elif struck.get(path) != (entry.era, entry.step):
                    entries.append(entry)
        return entries

    def _keep_entry(self) -> None:
        """Writes this process's entry again if it was deleted or damaged, however long the next commit takes.

        It must be missing twice running: a rollback strikes the entries of those that are about to heal.
        """
        path, misses = self._path(self._me), 0
        while not self._server.is_closed:
            time.sleep(_CHECK_SECONDS)
            try:
                misses = 0 if _parse(path) else misses + 1
            except OSError as error:
                misses += isinstance(error, FileNotFoundError)
            with self._lock:
                if misses > 1 and self._text:
                    spool.update(path, self._text)

    def _seniors(self) -> list[Entry]:
        me = (self._me.started, self._me.incarnation)
        return [entry for entry in self._read(strict=False) if entry.step or (entry.started, entry.incarnation) < me]

    def _stays_live(self, entry: Entry) -> bool:
        """Says whether a process keeps answering. A replica's rank 0 can outlast its crashed sibling by a moment."""
        deadline = time.monotonic() + _DYING_SECONDS
        while self.is_live(entry):
            if time.monotonic() > deadline:
                return True
            time.sleep(0.1)
        return False

    def _path(self, entry: Entry | RosterEntry) -> Path:
        return self._folder / f"replica-{entry.replica}-{entry.incarnation}"


def readable_entries(run_dir: Path) -> list[Entry]:
    """Gives the entries to a process that has none of its own, less those that are damaged. Raises OSError."""
    entries = []
    for path in _folder_in(run_dir).glob("replica-*"):
        with contextlib.suppress(FileNotFoundError):
            entries += [entry] if (entry := _parse(path)) else []
    return entries


def _ranks_of(entry: Entry) -> int:
    return math.prod(int(entry.settings.get(f"parallelism.{name}_degree", 1)) for name in _DEGREES)


def _folder_in(run_dir: Path) -> Path:
    return run_dir / "job" / "roster"


def _parse(path: Path) -> Entry | None:
    """Gives a file's entry, or None if it is damaged. Raises OSError."""
    with contextlib.suppress(ValueError, TypeError):
        first_line, rest = path.read_text().split("\n", 1)
        era, step = first_line.split()
        return Entry(**json.loads(rest), era=int(era), step=int(step))
    return None
