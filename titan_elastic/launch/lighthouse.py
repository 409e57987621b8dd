"""`titan-elastic lighthouse`, and the launcher's handle on one."""

import os
import signal
import sys
import time
from pathlib import Path

from titan_elastic.config import environment
from titan_elastic.config.errors import BadInput
from titan_elastic.config.versions import problem_with
from titan_elastic.job.peer_server import reserve_port
from titan_elastic.launch.child import Child
from titan_elastic.runtime.lighthouse import Lighthouse


def serve(bind: str, heartbeat_timeout_ms: int) -> None:
    try:
        bind = environment.join_address(*environment.split_address(bind))
    except ValueError:
        raise BadInput(f"--bind is {bind!r}, and should be HOST:PORT, such as 0.0.0.0:29510") from None
    os.environ.setdefault("RUST_LOG", "warn")
    if problem := problem_with("torchft-nightly"):
        raise BadInput(problem)
    stop = {signal.SIGTERM, signal.SIGINT}
    signal.pthread_sigmask(signal.SIG_BLOCK, stop)  # Before the server's threads, which inherit it.
    try:
        lighthouse = Lighthouse(bind, heartbeat_timeout_ms)
    except RuntimeError as error:
        raise BadInput(f"The lighthouse cannot listen on {bind}: {error}") from None
    print(f"{environment.LIGHTHOUSE}=http://{lighthouse.address}", flush=True)
    signal.sigwait(stop)
    lighthouse.close()


class LocalLighthouse:
    """A lighthouse in a child process, at one address however often it is started."""

    def __init__(self, heartbeat_timeout_ms: int, log: Path, host: str = "127.0.0.1", port: int = 0) -> None:
        try:
            self._reservation = reserve_port(host, port)
        except OSError as error:
            raise BadInput(f"The lighthouse cannot listen on {environment.join_address(host, port)}: {error}") from None
        self.address = environment.join_address(*self._reservation.getsockname()[:2])
        self._command = [sys.executable, "-m", "titan_elastic.cli", "lighthouse", "--bind", self.address]
        self._command += ["--heartbeat-timeout-ms", str(heartbeat_timeout_ms)]
        self._log = log
        self._not_before = time.monotonic() + 1
        self._child = Child(self._command, dict(os.environ), log)

    def revive(self) -> bool:
        """Starts the lighthouse again if it has died, at most once a second."""
        if self._child.code is None or time.monotonic() < self._not_before:
            return False
        self._not_before = time.monotonic() + 1
        try:
            self._child = Child(self._command, dict(os.environ), self._log)
        except OSError:  # Python itself may be on the storage that is away.
            return False
        return True

    def kill(self, stay_down: float = 0.0) -> None:
        self._not_before = time.monotonic() + stay_down
        self._child.kill()

    def close(self) -> None:
        self.kill()
        self._reservation.close()
