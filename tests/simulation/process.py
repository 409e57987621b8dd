"""A model of one incarnation of a replica. It does for the node what `runtime/` does."""

import math

from msgspec.structs import replace

from tests.simulation.checkpoints import Checkpointer
from tests.simulation.healer import Healer
from tests.simulation.network import LATENCY, Connection, Group
from tests.simulation.rounds import Rounds
from tests.simulation.scheduler import Owner, Signal
from tests.simulation.storage import SLOW_SECONDS, Spool
from tests.simulation.trainer import FIRST, Trainer
from titan_elastic.config.live import with_values
from titan_elastic.config.resolve import first_shares, stride
from titan_elastic.history import events
from titan_elastic.job.identity import RESTORE_SECONDS
from titan_elastic.protocol import effects, requests
from titan_elastic.protocol.commands import merged
from titan_elastic.protocol.effects import Await, End, Reply, Report
from titan_elastic.protocol.exits import Objection, already_finished, refusal
from titan_elastic.protocol.guards import Origin
from titan_elastic.protocol.ledger import Setup
from titan_elastic.protocol.node import Node
from titan_elastic.protocol.pins import Pins
from titan_elastic.protocol.requests import Failure, Quorum
from titan_elastic.protocol.stored import Location, RosterEntry

_FOLDER_ERROR = Failure("storage", "Input/output error")
_NOBODY = frozenset()


class _Asked(Signal):
    """A request that the lighthouse holds."""

    __slots__ = ("process", "quorum", "state")

    def answer(self, quorum_id, states):
        self.quorum = Quorum(f"{quorum_id} {' '.join(state.incarnation for state in states)}", states, quorum_id)
        self.fire()


class Process(Owner):
    def __init__(self, world, launch, replica, number, *, restarted):
        super().__init__()
        self._world = world
        self._scheduler = world.scheduler
        self.launch, self.storage, self.replica, self.number = launch, launch.storage, replica, number
        self.folder, self.disk = self.storage.folder_of[replica], self.storage.disk_of[replica]
        self.location = Location(self.folder.name)
        self.spool = Spool(world, self.storage.outages, replica)
        self.job = self.secret = ""
        self.struck = set()
        self.incarnation = f"{int(world.random() * 16**3):03x}{number}"
        self.name = f"{replica}:{self.incarnation}"
        self.settings = launch.settings_of(replica)
        self.stride = stride(self.settings)
        self.restarted = restarted
        self.proposals = ()
        self._idle_round = 0
        self.machine = world.machines[replica]
        self.hardware, self.threads = self.machine.kind, self.machine.threads
        self.shares = ()
        """Those of each member, as its group was last told."""
        self.origins = [Origin(rank, self.machine.host, "cpu", []) for rank in range(world.job.ranks)]
        self.trainer = Trainer(world, self)
        self.healer = Healer(world, self)
        self.checkpointer = Checkpointer(world, self)
        self.rounds = Rounds(world, self)
        self._died = frozenset()
        self.node = None
        self.connection = None
        self.powered_off = self.holds_state = self.loses_quorum = False
        self.died_at = math.inf
        self.stop, self.stopped_rank, self.signalled_at = None, 0, math.inf
        self.poked = Signal(world.scheduler)
        self.spoke = Signal(world.scheduler)
        """Fires when its presence may have changed."""
        self.farewells = []
        self.calls = set()
        """Each caller for a sync, with the round that it asked about."""
        self.generation = ""
        self._on_lighthouse = self._left_lighthouse = False
        self._trouble = ""
        self._clock = 1000 * world.random()
        self._step = 0
        self._lineage = None
        self._logs = [[] for _ in self.origins]
        self._running = {}
        self._watched = []
        self.main = world.scheduler.spawn(self._live(), self)

    @property
    def beats(self):
        return self._on_lighthouse and self.alive and not self.frozen

    @property
    def wall_time(self):
        return self._scheduler.now + self._world.skews[self.replica]

    def emit(self, event, rank=0, /, **fields):
        line = {"event": event, "time": self.wall_time, "replica": self.replica, "step": self._step} | fields
        self._world.note(self, line)
        if event in events.TAKE_STATE:
            self._lineage = line["lineage"]
        for each in range(len(self._logs)) if rank is None else [rank]:
            self.write(each, line | {"rank": each})

    def write(self, rank, line):
        self.spool.submit(self._logs[rank].append, line)

    def adopt(self, progress):
        self.trainer.progress, self._step, self._lineage = progress, progress.step, progress.lineage
        self._update_roster()

    def _update_roster(self):
        name, lighthouse, progress = self.incarnation, self.launch.lighthouse.address, self.trainer.progress
        place = progress.era, progress.step, self.generation, self._idle_round
        entry = RosterEntry(self.replica, name, name, lighthouse, *place)
        self.folder.lost_entries.add(name)
        self.spool.submit(self._enter_in_roster, entry)

    def _enter_in_roster(self, entry):
        self.folder.lost_entries.discard(self.incarnation)
        self.folder.roster[self.incarnation] = entry

    def keep_identity(self):
        """Does what `runtime.identity` does every few seconds."""
        if self.node and not self.frozen and not self.spool.is_stuck:
            self.folder.job, self.folder.secret = self.folder.job or self.job, self.folder.secret or self.secret
        if self.node and not self.frozen and self._world.job.interval:
            self.checkpointer.name_directory()

    def leave_group(self):
        if self.connection:
            self._died = self.connection.died()
            self.connection.give_up()
        self.connection = None

    def _live(self):
        why, job_over = yield from self._enter()
        if not why:
            why, job_over = yield from self._drive()
        if why.reason == "refused":
            self.emit(events.REPLICA_REFUSED, subject=self.replica, reason=why.message)
        elif self.node:
            fields = {"outcome": why.outcome, "reason": why.reason, "message": why.message}
            self.emit(events.RUN_EXITED, None, **fields, job_over=job_over, lineage=self._lineage)
        self._world.exited(self, why)

    def _enter(self):
        """Does what a worker does before its trainer is built. Gives an exit if it does not get in."""
        world, folder = self._world, self.folder
        yield 0.5 + world.random()
        if folder.secret is None and folder.roster:
            yield 2.5 * RESTORE_SECONDS
        while self.spool.is_stuck or (world.data_outages.counts and self.trainer.lacks_data):
            yield math.inf, world.network.changed
        from_environment = self.storage.layout != "shared" and self.storage.name
        self.job, self.secret = folder.job, from_environment or folder.secret or f"made by {self.incarnation}"
        if not (folder.secret or from_environment):
            world.oracle.made_a_secret(self)
        folder.secret = self.secret
        if folder.finished_at is not None:
            return already_finished(folder.finished_at), True
        for entry in list(folder.roster.values()):
            if entry.replica == self.replica and (yield from self.dial(entry.incarnation, 0, 2.0)) == "answered":
                message = "another live process has the same fault_tolerance.replica_id"
                return refusal(self.replica, Objection("duplicate", message)), False
        # One that expects a heal has not initialised its weights.
        blank = self.settings.fault_tolerance.min_replica_size < len(world.hosts_in_use) and any(
            entry.step for entry in folder.roster.values()
        )
        first = FIRST.replace(lineage=f"blank {self.incarnation}") if blank else FIRST
        commands = merged(folder.commands.values())
        self.adopt(first)
        yield 0.5 * world.random()
        self.storage.logs += self._logs
        follows = folder.last_members.get(self.replica, "")
        self.emit(
            events.REPLICA_STARTED,
            None,
            format=events.FORMAT_VERSION,
            incarnation=self.incarnation,
            follows=follows,
            folder=folder.name,
            lineage=first.lineage,
            ranks=world.job.ranks,
            group_size=self.settings.fault_tolerance.group_size,
            max_replica_size=self.settings.fault_tolerance.max_replica_size,
            stride=stride(self.settings),
            rank_interval=1,
        )
        setup = Setup(
            self.settings,
            self.incarnation,
            follows,
            job=self.job,
            secret=self.secret,
            shared_settings="",
            address=self.incarnation,
            store="",
            lighthouse=self.launch.lighthouse.address,
            ranks=self.origins,
            progress=first,
            continues=True,
            allocation_age=self._scheduler.now - self.launch.allocated_at[self.replica],
            can_follow=True,
            captures=world.job.captures,
            commands=commands,
            restarted=self.restarted,
            pins=self._own_pins(),
        )
        self.node = Node(setup, self._scheduler.now + self._clock)
        self._world.scheduler.later(RESTORE_SECONDS, lambda: self.alive and self.keep_identity())
        return None, False

    def _own_pins(self):
        """With no `debug.seed`, each process draws its own."""
        job = self._world.job
        shares = first_shares(self.settings) if job.method == "exact" else 0
        return Pins(shares, self.threads, self.number, self.hardware) if job.needs_same_bits else None

    def _drive(self):
        trainer, checkpointer, world, node = self.trainer, self.checkpointer, self._world, self.node
        carry_out = {
            effects.Compute: trainer.compute,
            effects.InnerStep: trainer.inner_step,
            effects.CutShort: trainer.cut_short,
            effects.Exchange: trainer.exchange,
            effects.Reduce: trainer.reduce,
            effects.Apply: trainer.apply,
            effects.Skip: trainer.skip,
            effects.Digest: trainer.digest,
            effects.Connect: trainer.connect,
            effects.Serve: self.healer.serve,
            effects.Forward: self.healer.forward,
            effects.Board: self.healer.board,
            effects.Examine: trainer.examine,
            effects.Stash: self.healer.stash,
            effects.Unstash: self.healer.unstash,
            effects.FetchPieces: self.healer.fetch_pieces,
            effects.FetchUpdate: self.healer.fetch_update,
            effects.FetchCommit: self.healer.fetch_commit,
            effects.FetchOwn: self.healer.fetch_own,
            effects.FetchAhead: self.healer.fetch_ahead,
            effects.Replay: self.healer.replay,
            effects.FetchRecord: self.healer.fetch_record,
            effects.Install: self.healer.install,
            effects.StartAfresh: trainer.start_afresh,
            effects.Load: checkpointer.load,
            effects.Save: checkpointer.save,
            effects.PrepareSave: checkpointer.prepare,
            effects.Drain: checkpointer.drain,
            effects.SaveOwn: self._take_a_moment,
            effects.RestoreOwn: self._take_a_moment,
            effects.CheckLinks: self._check_links,
            Await: self._await,
        }
        answer, plan = None, None
        while True:
            notices, effect = node.handle(self._reports(answer), self._scheduler.now + self._clock)
            if node.plan is not plan:
                plan = node.plan
                world.planned(self, plan)
            for notice in notices:
                self._heed(notice)
            if self.spoke.waiting:
                self.spoke.fire()
            if type(effect) is End:
                return effect.why, effect.job_over
            answer = yield from carry_out[type(effect)](effect)

    def _reports(self, answer):
        """A list holds each rank's own answer. Anything else is the answer of all."""
        connection, checkpointer = self.connection, self.checkpointer
        outcomes, farewells = tuple(checkpointer.outcomes), tuple(self.farewells)
        checkpointer.outcomes.clear()
        self.farewells.clear()
        intact = connection is not None and connection.connected
        linked = [intact and not connection.sees_a_loss(rank) for rank in range(len(self.origins))]
        died, self._died = connection.died() if intact and not all(linked) else self._died, _NOBODY
        return [
            Report(
                answer[rank] if type(answer) is list else answer,
                self.stop if rank == self.stopped_rank else None,
                linked[rank],
                died,
                self._reached(rank) if self._watched else _NOBODY,
                checkpointer.saving,
                outcomes,
                farewells,
                self._trouble,
                self.location,
                self.healer.requests,
                self.healer.sending(),
                self.proposals,
                self._callers() if self.calls and not rank else _NOBODY,
            )
            for rank in range(len(self.origins))
        ]

    def _callers(self):
        present = self.node.presence().round
        self.calls = {call for call in self.calls if call[0] >= present}
        return frozenset(caller for number, caller in self.calls if number == present)

    def _reached(self, rank):
        dial, processes = self._world.network.dial, self._world.processes
        return frozenset(name for name in self._watched if dial(self, processes[name], rank) == "answered")

    def _heed(self, notice):
        folder, submit = self.folder, self.spool.submit
        match notice:
            case effects.Adopt(progress, generation):
                self._world.oracle.adopting(self)
                self.generation, self.holds_state = generation, True
                self.adopt(progress)
            case effects.JoinGroup(name, members, patience, shares):
                groups = self._world.groups
                if name not in groups:
                    groups[name] = Group(self._scheduler, [self._world.processes[m.incarnation] for m in members])
                if not self.connection or self.connection.group is not groups[name]:
                    self.leave_group()
                    self.connection = Connection(self._world, self, groups[name])
                self.connection.patience, self.shares = patience, shares
            case effects.Record(event, fields, rank):
                self.emit(event, rank, **fields)
            case effects.LeaveGroup():
                self.leave_group()
            case effects.WatchLinks(peers):
                self._watched = [peer.incarnation for peer in peers]
            case effects.StopServing():
                self.healer.stop_serving()
            case effects.StopForwarding():
                self.healer.updates = {}
            case effects.Announce(quorum):
                self.rounds.announce(quorum)
            case effects.Withdraw():
                self.rounds.withdraw()
            case effects.LeaveLighthouse():
                self._on_lighthouse, self._left_lighthouse = False, True
                self.launch.lighthouse.hear(self)
            case effects.Strike(entry):
                self.struck.add(entry)
                submit(folder.roster.pop, (entry or self).incarnation, None)
                submit(folder.peers.pop, (entry or self).incarnation, None)
            case effects.NoteMember():
                submit(folder.last_members.__setitem__, self.replica, self.incarnation)
            case effects.NotePeers(peers):
                submit(folder.peers.__setitem__, self.incarnation, peers)
            case effects.Retune(values):
                self.settings = with_values(self.launch.settings_of(self.replica), values)
            case effects.UseThreads(count):
                self.threads = count
            case effects.Answer():
                self._world.operator.answered(self, notice)
            case effects.NoteCommands(commands):
                submit(folder.commands.__setitem__, self.replica, commands)
            case effects.NoteIdle(number):
                self._idle_round = number
                self._update_roster()
            case effects.MarkFinished(step):
                submit(setattr, folder, "finished_at", step)
            case effects.NoteJob(job):
                self.job = job
                self.keep_identity()
            case effects.RestoreSecret() if not self.spool.is_stuck:
                folder.secret = self.secret

    def _take_a_moment(self, _):
        yield 0.05

    def _await(self, effect):
        request = effect.request
        self.rounds.remind()
        if request is None:
            yield effect.seconds, self.poked
            return None
        if not (task := self._running.get(request)):
            task = self._running[request] = self._scheduler.spawn(self._serve(request), self)
        if not task.done:
            yield effect.seconds, task, self.poked
        return Reply(self._running.pop(request).result) if task.done else None

    def _serve(self, request):
        match request:
            case requests.AskLighthouse():
                return self._ask_lighthouse(request.state)
            case requests.Attend():
                return self.rounds.attend(request)
            case requests.Gather():
                return self.rounds.gather(request)
            case requests.Probe():
                if request.caller:
                    self.trainer.call()
                return self.side_by_side([self._probe(peer, request) for peer in request.peers])
            case requests.SayFarewell():
                return self._say_farewell(request)
            case requests.ReadRoster() | requests.ReadFinished() | requests.ReadPeers() | requests.ReadCommands():
                return self._read_folder(request)
        return self.checkpointer.serve(request)

    def _ask_lighthouse(self, state):
        world, lighthouse = self._world, self.launch.lighthouse
        while not self._left_lighthouse:
            while not (lighthouse.up and world.network.reaches_lighthouse(self)):
                self._trouble = "" if lighthouse.up else "Connection refused"
                yield math.inf, world.network.changed
                yield 0.05 * world.random()
            if self._left_lighthouse:
                break
            asked = _Asked(self._scheduler)
            asked.state, asked.quorum = state, None
            lighthouse.ask(self, asked)
            if not self._on_lighthouse:
                self._on_lighthouse = True
                lighthouse.hear(self)
            if not state.in_background:
                world.faults.enter(self, "quorum")
            while not asked.quorum and lighthouse.holds(self, asked):
                yield math.inf, asked, world.network.changed
            if asked.quorum and self.loses_quorum and not state.in_background:
                self.loses_quorum = False
                yield 0.05
            elif asked.quorum:
                while not world.network.reaches_lighthouse(self):
                    yield math.inf, world.network.changed
                self._trouble = ""
                return asked.quorum
        yield math.inf

    def side_by_side(self, calls):
        if len(calls) == 1:
            return [(yield from calls[0])]
        tasks = [self._scheduler.spawn(call, self) for call in calls]
        for task in tasks:
            while not task.done:
                yield math.inf, task
        return [task.result for task in tasks]

    def dial(self, incarnation, rank, timeout, reach=math.inf):
        network, peer, began = self._world.network, self._world.processes[incarnation], self._scheduler.now
        while (answer := network.dial(self, peer, rank)) == "silent":
            deadline = began + (timeout if network.reaches_host(self, peer, rank) else min(timeout, reach))
            if self._scheduler.now >= deadline:
                break
            yield deadline - self._scheduler.now, network.changed
        delay = network.delay(self, peer)
        yield min(delay, timeout)
        return "silent" if delay > timeout else answer

    def _probe(self, target, request):
        scheduler, peer = self._scheduler, self._world.processes[target.incarnation]
        held_until, deadline = scheduler.now + request.hold, scheduler.now + request.hold + request.timeout
        name = target.incarnation
        while (answer := (yield from self.dial(name, 0, deadline - scheduler.now, request.reach))) == "answered":
            if not peer.node:
                return Failure("peer", "it is starting")
            if request.caller:
                peer.calls.add((target.until[0], request.caller))
            presence = peer.node.presence()
            if (presence.round, presence.stage) >= target.until or scheduler.now >= held_until:
                return replace(presence, now=scheduler.now + peer._clock)
            yield held_until - scheduler.now, peer.spoke, self._world.network.changed
        reached = self._world.network.reaches_host(self, peer)
        return Failure("dead" if answer == "refused" else "peer" if reached else "unreachable", answer)

    def _say_farewell(self, request):
        answers = yield from self.side_by_side([self.dial(peer.incarnation, 0, 1.0) for peer in request.peers])
        for peer, answer in zip(request.peers, answers, strict=True):
            if answer == "answered":
                self._world.processes[peer.incarnation].farewells.append((self.incarnation, request.reason))

    def _check_links(self, order):
        links = [(peer.incarnation, rank) for rank in range(len(self.origins)) for peer in order.peers]
        answers = (yield from self.side_by_side([self.dial(*link, order.timeout) for link in links])) if links else []
        problems = [{} for _ in self.origins]
        for (incarnation, rank), answer in zip(links, answers, strict=True):
            if answer != "answered":
                problems[rank][incarnation] = answer
        return problems

    def _read_folder(self, request):
        if type(request) is requests.ReadRoster and self.node.plan:
            self._world.faults.enter(self, "audit")
        slow_seconds = SLOW_SECONDS if type(request) is requests.ReadRoster else SLOW_SECONDS / 20  # Of one file.
        yield slow_seconds if self.storage.outages.has("slow", self.replica) else LATENCY
        yield from self._reach_folder()
        if self.storage.outages.has("error", self.replica):
            return _FOLDER_ERROR
        if type(request) is requests.ReadFinished:
            return self.folder.finished_at
        if type(request) is requests.ReadCommands:
            return merged(self.folder.commands.values())
        if type(request) is requests.ReadPeers:
            noted = (peers for name, peers in sorted(self.folder.peers.items()) if name != self.incarnation)
            return list(dict.fromkeys(peer for peers in noted for peer in peers))
        roster = sorted(self.folder.roster.items())
        return [entry for name, entry in roster if name != self.incarnation and entry not in self.struck]

    def _reach_folder(self):
        while self.storage.outages.has("hang", self.replica):
            yield math.inf, self._world.network.changed
