"""Serves the protocol's requests on rank 0, each in a thread of its own, so that none can hold up the replica."""

import weakref
from concurrent.futures import Future, wait
from typing import Any

from titan_elastic.config.errors import BadInput
from titan_elastic.job import known_peers, stored_commands
from titan_elastic.job.background import brief, in_kept_thread
from titan_elastic.job.process import Process
from titan_elastic.protocol import requests
from titan_elastic.protocol.effects import Reply
from titan_elastic.protocol.requests import Failure, Request
from titan_elastic.runtime.identity import Identity
from titan_elastic.runtime.presence import probe, say_farewell
from titan_elastic.runtime.quorum import QuorumClient
from titan_elastic.runtime.rounds import Rounds
from titan_elastic.storage.directory import CheckpointDirectory


class Requests:
    def __init__(
        self,
        process: Process,
        rounds: Rounds,
        client: QuorumClient | None,
        directory: CheckpointDirectory | None,
        identity: Identity | None,
    ) -> None:
        self._process = process
        self._rounds = rounds
        self._client = client
        self._directory = directory
        self._identity = identity
        self._running: weakref.WeakKeyDictionary[Request, Future[Any]] = weakref.WeakKeyDictionary()

    def wait_for(self, request: Request, seconds: float) -> Reply | None:
        if request not in self._running:
            if isinstance(request, requests.Attend):
                self._rounds.begin(request)
            self._running[request] = in_kept_thread(lambda: self._serve(request), type(request).__name__)
        return Reply(self._running.pop(request).result()) if wait([self._running[request]], seconds).done else None

    def _serve(self, request: Request) -> Any:
        match request:
            case requests.AskLighthouse():
                assert self._client
                return self._client.ask(request)
            case requests.Attend():
                return self._rounds.attend(request)
            case requests.Gather():
                return self._rounds.gather(request)
            case requests.Probe():
                return probe(self._process.server, request)
            case requests.SayFarewell():
                return say_farewell(self._process.server, self._process.incarnation, request)
        try:
            return self._serve_from_storage(request)
        except BadInput as error:
            return Failure("bad_input", str(error))
        except Exception as error:  # Object stores' libraries have errors of their own.
            return Failure("storage", brief(error))

    def _serve_from_storage(self, request: Request) -> Any:
        match request:
            case requests.ReadRoster():
                assert self._process.roster
                return self._process.roster.read()
            case requests.ReadFinished():
                return self._process.folder.finished_at()
            case requests.ReadCommands():
                return stored_commands.read(self._process.folder.path)
            case requests.ReadPeers():
                return known_peers.read(self._process.folder.path, but_of=self._process.incarnation)
            case requests.SurveyCheckpoints() if self._identity and not self._process.location.directory:
                self._identity.name_directory()
        assert self._directory
        return self._directory.serve(request)
