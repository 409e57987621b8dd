"""One rank's place in the job: its ids, its door, its history."""

import os
import socket
import time
import uuid

from titan_elastic.config import environment
from titan_elastic.config.errors import BadInput
from titan_elastic.config.resolve import shared_settings
from titan_elastic.config.schema import Settings
from titan_elastic.history.writer import HistoryWriter
from titan_elastic.job import stacks
from titan_elastic.job.door import Door, send_json
from titan_elastic.job.folder import RunFolder
from titan_elastic.job.injector import Injector
from titan_elastic.job.monitor import Monitor
from titan_elastic.job.roster import Entry, Roster
from titan_elastic.job.stops import Stops
from titan_elastic.policy.cards import fingerprint
from titan_elastic.policy.exits import Exit, Stop


def refusal(replica: int, reason: str) -> Stop:
    return Stop(Exit(outcome="fatal", reason="refused", message=f"Replica {replica} is turned away: {reason}"))


def route_to(lighthouse: str | None, timeout: float) -> str:
    """This host's address on the way to the lighthouse. Peers can reach that, whatever the hostname resolves to."""
    if lighthouse is None:
        return "127.0.0.1"
    deadline = time.monotonic() + timeout
    while True:
        try:
            routes = socket.getaddrinfo(*environment.split_address(lighthouse), type=socket.SOCK_DGRAM)
            family, _, _, _, target = min(routes, key=lambda route: route[0] != socket.AF_INET)
            with socket.socket(family, socket.SOCK_DGRAM) as probe:
                probe.connect(target)  # Sends nothing.
                return str(probe.getsockname()[0])
        except OSError as error:
            if time.monotonic() > deadline:
                message = (
                    f"No route to the lighthouse at {lighthouse} within fault_tolerance.quorum_timeout_seconds: {error}"
                )
                raise Stop(Exit(outcome="failed", reason="no_quorum", message=message)) from None
            time.sleep(0.5)


class Process:
    def __init__(self, settings: Settings, history: HistoryWriter, stops: Stops, monitor: Monitor, data: str) -> None:
        """`data` identifies the data set, whose path may differ from host to host."""
        ft = settings.fault_tolerance
        self.settings = settings
        self.history = history
        self.stops = stops
        self.monitor = monitor
        self.replica = ft.replica_id
        self.rank = int(os.environ["RANK"])
        self.incarnation = uuid.uuid4().hex[:12]
        self.lighthouse = environment.lighthouse_address() if ft.enable else None
        self.folder = RunFolder(settings)
        self.job = self.folder.job_id()
        self.injector = Injector(self.replica, history)
        self.shared_settings = shared_settings(settings) | {"the data": data}
        method = [ft.semi_sync_method] if ft.semi_sync_method else []
        self.layout = fingerprint(settings.parallelism.to_dict(), settings.ema.decays, settings.training.dtype, *method)
        """Digests of the same state are equal only under the same layout."""
        with monitor.waiting(ft.quorum_timeout_seconds):
            host = ft.advertise_address or route_to(self.lighthouse, ft.quorum_timeout_seconds)
        secret = self.folder.secret()
        try:
            self.door = Door(host, secret)
        except OSError as error:
            raise BadInput(f"Cannot listen on {host} ({error}). Check fault_tolerance.advertise_address") from None
        self.door.handlers["stacks"] = lambda connection, _: send_json(connection, stacks.of_this_process())
        if settings.resilience.run_workload_inspector_server:
            stacks.dump_on_signal(stacks.dump_file(self.folder.path, self.replica, self.rank))
        self.roster = self._enter() if self.rank == 0 else None

    def _enter(self) -> Roster:
        me = Entry(
            replica=self.replica,
            incarnation=self.incarnation,
            door=self.door.address,
            started=time.time(),
            settings=self.shared_settings,
        )
        roster = Roster(self.folder.path, me, self.door)
        if reason := roster.objection():
            roster.withdraw()
            raise refusal(self.replica, reason)
        return roster
