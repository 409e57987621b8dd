"""A read-only HTTP server on one replica: probes, metrics, status and stacks."""

import contextlib
import functools
import hmac
import ipaddress
import json
import os
import socket
import socketserver
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future, wait
from http.server import BaseHTTPRequestHandler
from typing import Any, NamedTuple

import psutil

from titan_elastic.config.environment import join_address
from titan_elastic.config.errors import BadInput
from titan_elastic.config.schema import Settings
from titan_elastic.history.events import Event
from titan_elastic.job import stacks
from titan_elastic.job.background import in_background
from titan_elastic.job.folder import RunFolder
from titan_elastic.job.identity import job_secret
from titan_elastic.job.peer_server import dial, hang_up, receive_json
from titan_elastic.job.watchdog_state import WatchdogState
from titan_elastic.observe.processes import is_running
from titan_elastic.observe.status import Status
from titan_elastic.protocol.deadlines import Stall

_OPEN_TO_ALL = ("/healthz", "/readyz", "/trainz", "/metrics")
_MOST_CLIENTS = 64
_ANSWER_SECONDS = 2.0
_STACKS_SECONDS = 4 * _ANSWER_SECONDS


class Answer(NamedTuple):
    code: int
    body: str | bytes
    kind: str = "text/plain; charset=utf-8"


class _Server(socketserver.ThreadingTCPServer):
    allow_reuse_address = daemon_threads = True
    block_on_close = False
    request_queue_size = 128

    def __init__(self, host: str, port: int, answer: Callable[[str, str], Answer]) -> None:
        self.address_family = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0][0]
        self.answer = answer
        self._clients: list[socket.socket] = []
        super().__init__((host, port), _Handler)

    def verify_request(self, request: Any, client_address: Any) -> bool:
        """Admits a client, and hangs up on the oldest if there are too many.

        So idle clients can neither use up threads nor fail a probe.
        """
        self._clients = [client for client in self._clients if client.fileno() >= 0] + [request]
        if len(self._clients) > _MOST_CLIENTS:
            hang_up(self._clients.pop(0))
        return True

    def handle_error(self, request: Any, client_address: Any) -> None:
        """Ignores the error: a client that hangs up is no news."""


class _Handler(BaseHTTPRequestHandler):
    server: _Server
    timeout = 10

    def do_GET(self) -> None:
        answer = self.server.answer(self.path.partition("?")[0], self.headers.get("Authorization", ""))
        body = answer.body.encode(errors="replace") if isinstance(answer.body, str) else answer.body
        self.send_response(answer.code)
        self.send_header("Content-Type", answer.kind)
        self.send_header("Content-Length", str(len(body)))
        self.send_header("X-Content-Type-Options", "nosniff")
        if answer.code == 401:
            self.send_header("WWW-Authenticate", "Bearer")
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    do_HEAD = do_GET

    def log_message(self, format: str, *args: Any) -> None:
        """Logs nothing, since a request line could hold the secret."""


class Inspector:
    def __init__(
        self,
        settings: Settings,
        port: int,
        status: Status,
        watchdog_state: WatchdogState,
        scrape: Callable[[], bytes | None],
    ) -> None:
        """`scrape` gives the metrics, or None while they are not known."""
        self._scrape = scrape
        self._status, self._watchdog_state = status, watchdog_state
        self._folder, self._replica = RunFolder(settings), settings.fault_tolerance.replica_id
        self._secret = in_background(self._read_secret, "secret")
        self._asked: dict[int, Future[str]] = {}
        self._stall, self._silent = Stall(time.monotonic()), 0.0
        self._dumping = threading.Lock()
        self._routes: dict[str, Callable[[], Answer]] = {
            "/healthz": self._health,
            "/readyz": self._readiness,
            "/trainz": self._training,
            "/metrics": self._metrics,
            "/status": self._describe,
            "/stacks": self._stacks,
        }
        self._server = _Server(settings.inspector.host, port, self._answer)
        host, port = self._server.socket.getsockname()[:2]
        self.port: int = port
        self._loopback = ipaddress.ip_address(host).is_loopback
        self.url = (
            f"http://{join_address(socket.gethostname() if ipaddress.ip_address(host).is_unspecified else host, port)}"
        )
        in_background(self._server.serve_forever, "inspector")

    def sample_activity(self) -> None:
        self._silent = self._stall.seconds(self._watchdog_state.signs_of_life, time.monotonic())

    def close(self) -> None:
        """Closes the port at once, since the replica's successor may want it."""
        hang_up(self._server.socket)
        self._server.socket.close()

    def _read_secret(self) -> bytes:
        while True:
            with contextlib.suppress(OSError, BadInput):
                return job_secret(self._folder.path)
            time.sleep(0.5)

    def _answer(self, path: str, authorization: str) -> Answer:
        if path not in self._routes:
            return Answer(404, f"The pages are {', '.join(self._routes)}\n")
        if path not in _OPEN_TO_ALL and not self._loopback:
            if not wait([self._secret], _ANSWER_SECONDS).done:
                return Answer(503, "The job's secret cannot be read from the run folder\n")
            if not hmac.compare_digest(authorization.removeprefix("Bearer ").encode("latin-1"), self._secret.result()):
                return Answer(401, "This needs the job's secret, as `Authorization: Bearer SECRET`\n")
        return self._routes[path]()

    def _metrics(self) -> Answer:
        if (text := self._scrape()) is None:
            return Answer(503, "The history has not been read yet\n")
        return Answer(200, text, "text/plain; version=0.0.4; charset=utf-8")

    def _health(self) -> Answer:
        """Answers the health probe. Waiting for others is healthy: a restart would not help."""
        activity = self._watchdog_state.read()
        if activity.limit and self._silent > activity.limit:
            return Answer(
                503, f"no progress in section {activity.section} for {self._silent:.0f} s ({activity.setting})\n"
            )
        return Answer(200, "ok\n")

    def _readiness(self) -> Answer:
        state = replica.state if (replica := self._status.replicas.get(self._replica)) else "starting"
        is_member = state in ("training", "paused", "standby") or self._is_ahead_of_history()
        return self._health() if is_member else Answer(503, f"{state}\n")

    def _training(self) -> Answer:
        """Answers as `_readiness` does, but only once this process has trained. One that joins may fail every step."""
        answer, trained = self._readiness(), self._replica in self._status.trained or self._is_ahead_of_history()
        return answer if trained or answer.code != 200 else Answer(503, "no step yet\n")

    def _is_ahead_of_history(self) -> bool:
        """Says whether the trainer has committed steps that the history does not show yet."""
        replica = self._status.replicas.get(self._replica)
        return self._watchdog_state.read().committed > (replica.step if replica else 0)

    def _describe(self) -> Answer:
        activity, snapshot = self._watchdog_state.read(), self._status.snapshot()
        if self._is_ahead_of_history() and (own := snapshot["replicas"].get(self._replica)):
            own.update(state="training", step=activity.committed, detail="")
        trainer = {"section": activity.section, "step": activity.step, "silent_seconds": round(self._silent, 1)}
        status = {"replica": self._replica, "healthy": self._health().code == 200, "trainer": trainer}
        return Answer(200, json.dumps(status | snapshot, indent=2), "application/json")

    def _stacks(self) -> Answer:
        ranks, parts = [event for _, event in sorted(self._status.started.items())], []
        with self._dumping:
            for event in ranks:
                if (asked := self._asked.get(event["rank"])) is None or asked.done():
                    self._asked[event["rank"]] = in_background(functools.partial(self._stacks_of, event), "stacks")
            done = wait(self._asked.values(), _STACKS_SECONDS).done
            for event in ranks:
                asked = self._asked[event["rank"]]
                text = asked.result() if asked in done else "It does not answer, and neither does the run folder."
                parts.append(f"== Rank {event['rank']}, pid {event['pid']} on {event['host']}\n{text}\n")
        return Answer(200, "".join(parts)) if parts else Answer(503, "The history shows no trainer yet\n")

    def _stacks_of(self, started: Event) -> str:
        try:
            secret = self._secret.result(_ANSWER_SECONDS)
            with dial(started["door"], secret, {"op": "stacks"}, _ANSWER_SECONDS) as connection:
                return str(receive_json(connection))
        except OSError as error:
            problem = f"It does not answer ({error})."
        with contextlib.suppress(OSError, psutil.Error):
            if is_running(started) and psutil.Process(started["pid"]).status() == psutil.STATUS_STOPPED:
                return "It is stopped by a signal."
            if is_running(started):
                path = stacks.dump_file(self._folder.path, self._replica, started["rank"])
                os.truncate(path, 0)
                os.kill(started["pid"], stacks.DUMP)
                deadline, text = time.monotonic() + _ANSWER_SECONDS, ""
                while time.monotonic() < deadline and (not text or text != path.read_text(errors="replace")):
                    text = path.read_text(errors="replace")
                    time.sleep(0.1)
                return text or problem
        return problem
