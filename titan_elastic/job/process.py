"""One rank's place in the job: its ids, its peer server, its history."""

import os
import time
import uuid
from collections.abc import Callable, Iterable
from typing import Any

from titan_elastic.config import environment
from titan_elastic.config.live import MIX, Value, with_values
from titan_elastic.config.resolve import layout, shared_settings
from titan_elastic.config.schema import Settings
from titan_elastic.history.writer import HistoryWriter
from titan_elastic.job import stacks, stored_commands
from titan_elastic.job.folder import RunFolder
from titan_elastic.job.identity import folder_id, job_secret, read_job
from titan_elastic.job.injector import Injector
from titan_elastic.job.monitor import Monitor
from titan_elastic.job.network import advertised_host
from titan_elastic.job.peer_server import PeerServer, send_json
from titan_elastic.job.pretrained import keep_assets, shared_shape
from titan_elastic.job.roster import Entry, Roster
from titan_elastic.job.stops import Stops
from titan_elastic.protocol.commands import values_of
from titan_elastic.protocol.exits import Stop, refusal
from titan_elastic.protocol.members import VERSION
from titan_elastic.protocol.progress import fingerprint
from titan_elastic.protocol.stored import Location

DATA_WEIGHTS = "the data's weights"


class Process:
    def __init__(
        self, settings: Settings, history: HistoryWriter, stops: Stops, monitor: Monitor, shared: dict[str, Any]
    ) -> None:
        """`shared` is what the replicas must agree on, beyond their settings."""
        ft = settings.fault_tolerance
        self.settings = self._as_configured = settings
        self.history = history
        self.stops = stops
        self.monitor = monitor
        self.replica = ft.replica_id
        self.rank = int(os.environ["RANK"])
        self.incarnation = uuid.uuid4().hex[:12]
        self.lighthouse = environment.lighthouse_address() if ft.enable else None
        self.folder = RunFolder(settings)
        self.job = read_job(self.folder.path)
        """As it was at the start."""
        self.location = Location(folder_id(self.folder.path, self.job))
        self.injector = Injector(settings, history)
        self.shared_settings = shared_settings(settings) | shared_shape(settings) | shared
        self.shared_settings["the version of titan-elastic's protocol"] = VERSION
        local_rank, local_ranks = int(os.environ["LOCAL_RANK"]), int(os.environ.get("LOCAL_WORLD_SIZE", 1))
        with monitor.waiting(ft.quorum_timeout_seconds):
            host = advertised_host(ft, self.lighthouse, local_rank, local_ranks)
        secret = job_secret(self.folder.path)
        self.server = PeerServer(host, secret, ft.port and ft.port + 1 + local_rank)
        self.server.handlers["stacks"] = lambda connection, _: send_json(connection, stacks.of_this_process())
        if settings.resilience.run_workload_inspector_server:
            stacks.dump_on_signal(stacks.dump_file(self.folder.path, self.replica, self.rank))
        self.commands = stored_commands.read(self.folder.path) if self.rank == 0 else ()
        """As they were at the start."""
        self.roster = self._enter() if self.rank == 0 else None
        if self.rank == 0:
            keep_assets(settings)

    def retune(self, values: dict[str, Value]) -> None:
        self.settings = with_values(self._as_configured, values)

    def shared_names(self, keys: Iterable[str]) -> set[str]:
        """Gives the names that these settings have in `shared_settings`."""
        return {DATA_WEIGHTS if key == MIX and self.settings.training.dataset_mix else key for key in keys}

    def layout(self, digest_version: int) -> str:
        """Hashes what a digest depends on beside the state. Only digests with the same layout can be compared."""
        return fingerprint(*layout(self.settings), *([digest_version] if digest_version > 1 else []))

    def _enter(self) -> Roster:
        me = Entry(
            replica=self.replica,
            incarnation=self.incarnation,
            door=self.server.address,
            lighthouse=self.lighthouse or self.server.address,
            started=time.time(),
            settings=self.shared_settings,
        )
        roster = Roster(self.folder.path, me, self.server)
        if objection := roster.objection(set_live=self.shared_names(values_of(self.commands))):
            roster.withdraw()
            raise Stop(refusal(self.replica, objection))
        self.injector.at("start", lambda: max((entry.step for entry in roster.others()), default=0))
        return roster


Enter = Callable[[dict[str, Any], str], Process]
"""Joins the job, given what the replicas must agree on beyond their settings, and a hash of the data found."""
