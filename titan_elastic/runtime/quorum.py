"""Rank 0's client of the lighthouse, which asks for quorums."""

import socket
import time
from concurrent.futures import Future, wait
from datetime import timedelta

import torch
import torch.distributed as dist

from titan_elastic.config.environment import FILE, join_address, locate, split_address
from titan_elastic.config.resolve import connect_timeout, heartbeat_timeout
from titan_elastic.config.schema import Settings
from titan_elastic.job.background import brief, in_kept_thread
from titan_elastic.job.peer_server import listen
from titan_elastic.job.process import Process
from titan_elastic.protocol import members
from titan_elastic.protocol.exits import Exit
from titan_elastic.protocol.progress import fingerprint
from titan_elastic.protocol.requests import AskLighthouse, Quorum
from titan_elastic.runtime.lighthouse import Lighthouse
from titan_elastic.runtime.lighthouse_check import too_old
from titan_elastic.runtime.upstream import StateManager

_RETRY_SECONDS = 0.05
_MOVE_SECONDS = 0.25
_CHECK_SECONDS = 3.0


def heartbeat_interval(settings: Settings) -> float:
    """Gives the seconds between two heartbeats, of which the lighthouse's timeout has room for at least ten.

    They are rarer under DiLoCo and LocalSGD, whose links are slow. That needs the timeout to be given: a lighthouse
    may have a shorter one than torchft's default.
    """
    ft, is_given = settings.fault_tolerance, "fault_tolerance.heartbeat_timeout_ms" in settings.sources.given
    longest = 0.5 if ft.semi_sync_method and is_given else 0.1
    return min(heartbeat_timeout(ft) / 10, longest)


class QuorumClient:
    def __init__(self, process: Process, device: torch.device) -> None:
        self._settings = settings = process.settings.fault_tolerance
        self._device = device
        self._manager: StateManager | None = None
        self._address = self._moved_to = ""
        self._closed = self._had_quorum = False
        self._located: Future[str] | None = None
        self.heartbeat_timeout = heartbeat_timeout(settings)
        self._heartbeat_interval = heartbeat_interval(process.settings)
        self.trouble = ""
        """Why the last attempt to reach the lighthouse failed."""
        self.refusal: Exit | None = None
        """Why the replica has to stop, if its first quorum showed a lighthouse that is too old."""
        self._embedded = None if process.lighthouse else Lighthouse("127.0.0.1:0", int(self.heartbeat_timeout * 1000))
        self.lighthouse = self._embedded.address if self._embedded else process.lighthouse or ""
        listener = listen(process.server.host, settings.port)
        self._store_address = (process.server.host, int(listener.getsockname()[1]))
        self.store = join_address(*self._store_address)
        self._store = dist.TCPStore(
            *self._store_address,
            is_master=True,
            wait_for_workers=False,
            timeout=timedelta(milliseconds=settings.process_group_timeout_ms),
            master_listen_fd=listener.detach(),
        )

    def ask(self, request: AskLighthouse) -> Quorum:
        """Gives the next quorum. It tries until it succeeds or is closed: the caller holds the deadline.

        There is one request in flight, however long it takes. The lighthouse would count a request that timed out
        as present, and the others would then wait for a replica that never heard of the quorum.

        A lighthouse that is too old, and takes a good one's place, counts as an outage: the replica may hold steps
        that are not saved, and the operator can still mend it.
        """
        while not self._closed:
            try:
                manager = self._manager or self._connect()
                manager.load_state_dict({"step": request.state.step, "batches_committed": request.batches_committed})
                quorum_id, texts = self._ask(manager, members.encode(request.state))
            except (OSError, RuntimeError) as error:
                self.trouble = brief(error)
                time.sleep(_RETRY_SECONDS)
                continue
            if not any(texts):  # Even this replica's own state is missing.
                if not self._had_quorum:
                    message = f"Replica {self._settings.replica_id} cannot join: {too_old(self._address)}"
                    self.refusal = Exit(outcome="fatal", reason="bad_input", message=message)
                self.trouble = too_old(self._address)
                time.sleep(_RETRY_SECONDS)
                continue
            self._had_quorum, self.trouble, states = True, "", members.decode(texts)
            # The ids start again at 1 when the lighthouse does.
            return Quorum(fingerprint(quorum_id, [state.incarnation for state in states]), states, quorum_id)
        raise InterruptedError("closed")

    def close(self) -> None:
        if self._closed:
            return
        self._closed = True
        if self._manager:
            self._manager.shutdown(wait=False)
        if self._embedded:
            self._embedded.close()

    def _ask(self, manager: StateManager, state: str) -> tuple[int, list[str]]:
        """Asks for a quorum through one Manager.

        A Manager knows one lighthouse. If that has moved, the request is left behind, and the Manager replaced.
        """
        answer = in_kept_thread(lambda: manager.swap(state), "quorum")
        check_at = time.monotonic() + _CHECK_SECONDS
        if self._located and self._located.done():  # It is from an earlier request.
            self._located = None
        while not wait([answer], _MOVE_SECONDS).done and not self._closed:
            if time.monotonic() >= check_at:  # The Manager tries again by itself, and says nothing of that.
                self.trouble, check_at = self._why_unreachable(), time.monotonic() + _CHECK_SECONDS
            if not self.lighthouse.startswith(FILE):
                continue
            # The file is in the run folder, which may hang. So a thread reads it, and only one at a time.
            located = self._located = self._located or in_kept_thread(lambda: locate(self.lighthouse), "locate")
            if located.done():
                self._located = None
                if not located.exception() and (address := located.result()) != self._address:
                    self._manager, self._moved_to = None, address
                    manager.shutdown(wait=False)
                    raise RuntimeError(f"it has moved to {address}")
        return answer.result(0)

    def _why_unreachable(self) -> str:
        try:
            socket.create_connection(split_address(self._address), _CHECK_SECONDS).close()
        except OSError as error:
            return brief(error)
        return ""

    def _connect(self) -> StateManager:
        """Makes the Manager.

        That is done as late as can be: from its first heartbeat on, the lighthouse waits for this replica.
        """
        settings = self._settings
        timeout = connect_timeout(settings)
        self._address, self._moved_to, self._located = self._moved_to or locate(self.lighthouse), "", None
        socket.create_connection(split_address(self._address), timeout).close()  # torchft's own retries are slow.
        self._manager = StateManager(
            replica=settings.replica_id,
            lighthouse=self._address,
            store=self._store_address,
            timeout=timeout,
            quorum_timeout=settings.quorum_timeout_seconds + 10,
            heartbeat_interval=self._heartbeat_interval,
            device=self._device,
        )
        if self._closed:  # Its heartbeats would hold up admissions until the process ends.
            self._manager.shutdown(wait=False)
            raise InterruptedError("closed")
        return self._manager
