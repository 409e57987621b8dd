"""A lighthouse that one of several batch scripts hosts, and that another takes over when that one goes.

The host writes its address, its generation and a rising count to a file, which the replicas follow. The count also
stops when the run folder does, so a lighthouse is only replaced if it does not answer either.
"""

import contextlib
import time
from concurrent.futures import Future, wait
from pathlib import Path

from titan_elastic.job.background import in_background
from titan_elastic.job.folder import RunFolder, write_whole
from titan_elastic.job.network import outward_address
from titan_elastic.launch.lighthouse import LocalLighthouse
from titan_elastic.launch.lighthouse_status import answers

_BEAT_SECONDS = 1.0
_SILENT_SECONDS = 10.0
_ANSWER_SECONDS = 3.0
_RELEASE_SECONDS = 5.0
_RELEASED = "released"


class LighthouseFailover:
    def __init__(self, folder: RunFolder, host: str | None, port: int, heartbeat_timeout_ms: int) -> None:
        self.path: Path = folder.path / "job" / "lighthouse"
        self._options = (
            heartbeat_timeout_ms,
            folder.path / "logs" / "lighthouse.log",
            host or outward_address() or "127.0.0.1",
            port,
        )
        self._own: LocalLighthouse | None = None
        self._generation = self._beats = 0
        self._seen: list[str] | None = None
        self._since = time.monotonic()
        self._last_address = ""
        self._turn: Future[bool] | None = None

    def tend(self) -> None:
        """Starts, revives or ends this script's lighthouse. A thread does all that touches the run folder.

        Raises BadInput if it cannot listen on this host.
        """
        if self._turn and self._turn.done():
            turn, self._turn = self._turn, None
            with contextlib.suppress(OSError):  # An error tells nothing, so nothing changes.
                self._host(turn.result())
        if self._own:
            self._own.revive()
        self._turn = self._turn or in_background(self._should_host, "lighthouse-failover")

    def close(self) -> None:
        if self._own:
            self._own.close()
            wait([in_background(self._release, "lighthouse-failover")], _RELEASE_SECONDS)

    def _host(self, should: bool) -> None:
        if should and not self._own:
            self._own = LocalLighthouse(*self._options)
        elif self._own and not should:
            self._own.close()
            self._own = None

    def _should_host(self) -> bool:
        words = self._read()
        now, announced = time.monotonic(), int(words[1]) if words else 0
        if self._own:
            # Two have the same generation if the claims were purged.
            if words and (announced, words[0]) > (self._generation, f"http://{self._own.address}"):
                return False
            if not self._beats or now > self._since + _BEAT_SECONDS:
                self._beats, self._since = self._beats + 1, now
                self._announce(str(self._beats))
            return True
        if words != self._seen:
            self._seen, self._since = words, now
            if words:
                self._generation, self._last_address = announced, "" if words[2] == _RELEASED else words[0]
            return (not words or words[2] == _RELEASED) and self._take_over()
        if now > self._since + _SILENT_SECONDS:
            self._since = now
            return self._take_over()
        return False

    def _take_over(self) -> bool:
        """Claims the next generation, unless the lighthouse answers. Says whether the claim won.

        If the winner dies before it announces itself, the next attempt is for the generation after that.
        """
        if answers(self._last_address, _ANSWER_SECONDS):
            return False
        claim = self.path.with_name("claims") / f"lighthouse-{self._generation + 1}"
        claim.parent.mkdir(parents=True, exist_ok=True)
        try:
            claim.touch(exist_ok=False)
        except FileExistsError:
            self._generation += 1
            self._since = time.monotonic()  # The claim may have taken long, and its winner needs time.
            return False
        self._generation, self._beats = self._generation + 1, 0
        return self._read() == self._seen  # Or the host has come back meanwhile.

    def _release(self) -> None:
        wait([self._turn] if self._turn else [])
        if int((self._read() or ["", "0"])[1]) <= self._generation:
            self._announce(_RELEASED)

    def _announce(self, beat: str) -> None:
        assert self._own
        write_whole(self.path, f"http://{self._own.address} {self._generation} {beat}\n")

    def _read(self) -> list[str]:
        """Gives the file's three words, or none if there is no such file. Raises OSError."""
        with contextlib.suppress(FileNotFoundError, ValueError):
            if len(words := self.path.read_text().split()) == 3 and words[1].isdecimal():
                return words
        return []
