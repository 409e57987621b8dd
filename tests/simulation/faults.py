"""The faults of "What may fail" in docs/architecture.md, and when each strikes."""

import itertools
import math

from tests.simulation.process import Process
from tests.simulation.storage import Crash, Link, Storage
from titan_elastic.storage.manifest import NAME

WEIGHTS = {}
"""By kind, how often the random search draws it."""
_KINDS = {}
_LONGEST = 150.0
_BACK_SECONDS = 15.0
_STEPS_TO_WAIT_FOR_A_PHASE = 4
_AFTER_A_WRONG_RESULT = ("mismatch", "ruling")
"""These phases may be a whole turn of checks away, so a fault waits for them to the end."""


def _kind(weight):
    def register(function):
        WEIGHTS[function.__name__], _KINDS[function.__name__] = weight, function
        return function

    return register


class Faults:
    """Each kind is a generator that yields for as long as its fault lasts."""

    def __init__(self, world, faults):
        self._world = world
        self._waiting = sorted(faults, key=lambda fault: -fault.step)
        self._armed = []
        self.struck = []
        self.active = 0
        self.calm_since = 0.0
        self.holds_the_job = 0
        """The faults that will start replicas again."""
        self.lasting_cuts = []
        self.resizing = False
        for fault in faults:
            if fault.kind not in _KINDS:
                raise ValueError(f"There is no fault {fault.kind!r}. The kinds are {', '.join(_KINDS)}")

    def reached(self, step):
        while self._waiting and self._waiting[-1].step <= step:
            fault = self._waiting.pop()
            self._armed.append(fault) if fault.during else self._begin(fault, fault.delay)
        late = (fault for fault in self._armed if step >= fault.step + _STEPS_TO_WAIT_FOR_A_PHASE)
        for fault in [fault for fault in late if fault.during not in _AFTER_A_WRONG_RESULT]:
            self._armed.remove(fault)
            self._begin(fault, 0.0)

    def enter(self, process, phase):
        for fault in [f for f in self._armed if f.during == phase and f.replica in (-1, process.replica)]:
            self._armed.remove(fault)
            self._begin(fault, fault.delay % 1.0)

    def has(self, *kinds):
        return any(fault.kind in kinds for fault in self.struck)

    def bring_back(self, process, why):
        """Does what the operator does a while after a drain or a stop, or after a check that named two hosts."""
        world = self._world

        def later():
            yield _BACK_SECONDS
            if why.reason == "drain":
                world.start(process.launch, process.replica, 0.0, new_allocation=True, anew=True)
            elif process.launch is world.launch:
                while any(other.holds_state for other in world.of(-1)) and world.scheduler.now < patience:
                    yield 1.0
                if process.launch is world.launch:
                    world.cancel()
                    for host, machine in world.machines.items():
                        if machine.error and why.reason == "corrupt":
                            world.replace_machine(host)
                    world.launch = world.new_launch()

        patience = world.scheduler.now + 2 * _LONGEST
        self._hold_the_job(later())

    def after_eviction(self, process):
        """Starts the replica on its corrupt machine again, or on another, or never if the job can do without it."""
        world, machine, host = self._world, process.machine, process.replica

        def later():
            yield 2.0 if machine.returns else min(machine.seconds_to_replace, _LONGEST)
            if machine.returns:
                machine.returns -= 1
            elif world.machines[host] is machine:
                world.replace_machine(host)
            world.start(process.launch, host, 0.0, new_allocation=True)

        is_dispensable = world.wanted > world.job.min_members and not (
            self.lasting_cuts or self.resizing or world.retired
        )
        if machine.seconds_to_replace == math.inf and is_dispensable and not machine.returns:
            world.retired.add(host)
        else:
            self._hold_the_job(later())

    def _hold_the_job(self, work):
        def held():
            yield from work
            self.holds_the_job, self.active = self.holds_the_job - 1, self.active - 1
            self.calm_since = self._world.scheduler.now

        self.holds_the_job, self.active = self.holds_the_job + 1, self.active + 1
        self._world.scheduler.spawn(held())

    def _begin(self, fault, delay):
        self._world.scheduler.spawn(self._strike(fault, delay))

    def _strike(self, fault, delay):
        world = self._world
        yield delay
        self.struck.append(fault)
        self.active += 1
        world.reached[f"fault {fault.kind}"] += 1
        world.say(None, f"{fault.kind} begins: replica {fault.replica}, other {fault.other}, rank {fault.rank}")
        for seconds in _KINDS[fault.kind](world, fault):
            world.changed()
            yield min(seconds, _LONGEST) if type(seconds) is not tuple else seconds
        world.changed()
        world.say(None, f"{fault.kind} ends")
        self.active -= 1
        self.calm_since = world.scheduler.now


def _hosts(world, fault):
    return range(world.job.replicas) if fault.replica < 0 else [fault.replica]


def _keep_down(world, fault):
    for host in _hosts(world, fault):
        world.down_until[host] = max(world.down_until[host], world.scheduler.now + min(fault.seconds, _LONGEST))


def _for_a_while(fault, counter, keys, amount=1):
    for key in keys:
        counter[key] += amount
    yield fault.seconds
    for key in keys:
        counter[key] -= amount
        if counter[key] < 1e-9:
            del counter[key]


def _one(world, fault):
    return world.of(max(fault.replica, 0))


# Processes


@_kind(10)
def kill(world, fault):
    """The trainer dies. For `seconds` it cannot start again: its supervisor died too, or its host lacks a mount."""
    _keep_down(world, fault)
    for process in world.of(fault.replica):
        world.kill(process)
    yield fault.seconds


@_kind(3)
def power_loss(world, fault):
    """The host goes, and closes no connection."""
    _keep_down(world, fault)
    for process in (victims := world.of(fault.replica)):
        world.kill(process, silently=True)
    yield fault.seconds
    for process in victims:
        process.powered_off = False


@_kind(2)
def replace_host(world, fault):
    """A spot machine goes with its run folder and its checkpoints, and an empty one takes its place."""
    host = max(fault.replica, 0)
    if world.job.storage in ("bucket", "disks"):
        for process in [process for process in world.living if process.storage is world.storage]:
            if process.replica == host:
                world.kill(process)
        world.storage.replace_host(host)
        world.replace_machine(host)
        world.down_until[host] = max(world.down_until[host], world.scheduler.now + min(fault.seconds, _LONGEST))
        yield fault.seconds


@_kind(3)
def hang(world, fault):
    """The training thread is stuck, and heartbeats go on until the monitor kills the process."""
    for process in (victims := world.of(fault.replica)):
        process.main.stuck = True
    yield fault.seconds
    for process in victims:
        world.kill(process)


@_kind(7)
def freeze(world, fault):
    victims = [process for process in world.of(fault.replica) if not process.frozen]
    for process in victims:
        process.frozen = True
    yield fault.seconds
    for process in victims:
        world.oracle.woke_at[process] = world.scheduler.now
        world.scheduler.thaw(process)


@_kind(2)
def freeze_and_replace(world, fault):
    """The scheduler takes a frozen replica for dead and starts another, and then the first wakes."""
    for process in _one(world, fault):
        world.start(process.launch, process.replica, 1.0, beside_the_living=True)
    yield from freeze(world, fault)


@_kind(3)
def freeze_and_relaunch(world, fault):
    """The whole launch freezes with its lighthouse, the job is launched again, and then the old launch wakes."""
    old = world.launch
    victims = [owner for owner in (*world.of(-1), old.lighthouse) if not owner.frozen]
    for owner in victims:
        owner.frozen = True
    old.restarts, world.launch = False, world.new_launch()
    yield fault.seconds + 5
    for owner in victims:
        world.oracle.woke_at[owner] = world.scheduler.now
        world.scheduler.thaw(owner)


@_kind(3)
def kill_lighthouse(world, fault):
    lighthouse = world.launch.lighthouse
    if lighthouse.up:
        lighthouse.die()
        yield fault.seconds
        lighthouse.up = True


@_kind(1)
def freeze_lighthouse(world, fault):
    lighthouse = world.launch.lighthouse
    if not lighthouse.frozen:
        lighthouse.frozen = True
        yield fault.seconds
        world.scheduler.thaw(lighthouse)


@_kind(2)
def rival_job(world, fault):
    """Another job, of one replica, is pointed at the same lighthouse."""
    launch = world.new_launch(Storage("rival"), world.launch.lighthouse, replicas=1)
    yield fault.seconds + 5
    launch.restarts = False
    for process in world.of(-1, launch):
        world.kill(process)


# Links


@_kind(6)
def cut(world, fault):
    """Nothing passes between two hosts on one rank. With `seconds=inf` that is for good, if the job can do without."""
    one = max(fault.replica, 0)
    links = [(one, fault.other, fault.rank), (fault.other, one, fault.rank)] if one != fault.other else []
    if (
        fault.seconds == math.inf
        and min(world.job.size, world.wanted) > max(world.job.min_members, 2)
        and not (world.faults.lasting_cuts or world.retired)
    ):
        world.network.severed.update(links)
        world.faults.lasting_cuts.append(fault)
    else:
        yield from _for_a_while(fault, world.network.severed, links)


@_kind(2)
def isolate(world, fault):
    """A host reaches the lighthouse and the storage, and none of its peers."""
    others, ranks = range(world.job.replicas), range(world.job.ranks)
    pairs = {pair for host in _hosts(world, fault) for other in others for pair in ((host, other), (other, host))}
    links = [(*pair, rank) for pair in sorted(pairs) for rank in ranks if pair[0] != pair[1]]
    yield from _for_a_while(fault, world.network.severed, links)


@_kind(4)
def partition(world, fault):
    """The hosts up to `replica` are cut from the rest. They lose the lighthouse if `other` is odd, else the rest do."""
    hosts, ranks = range(world.job.replicas), range(world.job.ranks)
    one, rest = hosts[: max(fault.replica, 0) + 1], hosts[max(fault.replica, 0) + 1 :]
    links = [(*pair, rank) for a in one for b in rest for pair in ((a, b), (b, a)) for rank in ranks]
    lighthouse = _for_a_while(fault, world.network.off_lighthouse, one if fault.other % 2 else rest)
    next(lighthouse)
    yield from _for_a_while(fault, world.network.severed, links)
    next(lighthouse, None)


@_kind(3)
def firewall(world, fault):
    """One host cannot dial another. The other way works, and so do connections that stand."""
    one = max(fault.replica, 0)
    yield from _for_a_while(fault, world.network.firewalled, [(one, fault.other)] * (one != fault.other))


@_kind(3)
def bad_reductions(world, fault):
    """Every collective with this host times out, though it can be dialled."""
    yield from _for_a_while(fault, world.network.bad_reductions, [max(fault.replica, 0)])


@_kind(3)
def cut_lighthouse(world, fault):
    yield from _for_a_while(fault, world.network.off_lighthouse, _hosts(world, fault))


@_kind(2)
def slow_link(world, fault):
    yield from _for_a_while(fault, world.network.slow, _hosts(world, fault), world.job.timeout * 1.2 * world.random())


@_kind(4)
def lose_quorum_reply(world, fault):
    """The other replicas learn the states of a round, and this one asks again."""
    for process in _one(world, fault):
        process.loses_quorum = True
    yield 0.0


@_kind(4)
def lose_reduction(world, fault):
    """One rank misses the result of a reduction, which the other members have."""
    for process in world.of(fault.replica):
        process.trainer.loses_result = fault.rank
    yield 0.0


@_kind(3)
def bad_donor(world, fault):
    """Every transfer of state from this host breaks off, though it can be dialled."""
    yield from _for_a_while(fault, world.bad_donors, [max(fault.replica, 0)])


# Storage


def _outage(outages, trouble, fault):
    yield from _for_a_while(fault, outages.counts, [(trouble, fault.replica)])


@_kind(2)
def folder_error(world, fault):
    yield from _outage(world.storage.outages, "error", fault)


@_kind(2)
def folder_hang(world, fault):
    yield from _outage(world.storage.outages, "hang", fault)


@_kind(1)
def folder_full(world, fault):
    """The run folder can be read and not written, so the roster falls behind."""
    yield from _outage(world.storage.outages, "full", fault)


@_kind(1)
def lose_roster_entry(world, fault):
    """The process enters itself again with its next commit."""
    for process in world.of(fault.replica):
        if process.folder.roster.pop(process.incarnation, None):
            process.folder.lost_entries.add(process.incarnation)
    yield 0.0


@_kind(1)
def purge_identity(world, fault):
    """The run folder loses `job/id` and `job/secret`."""
    for host in _hosts(world, fault):
        folder = world.storage.folder_of[host]
        folder.job, folder.secret = "", None
    yield 0.0


@_kind(2)
def checkpoint_error(world, fault):
    yield from _outage(world.storage.checkpoint_outages, "error", fault)


@_kind(1)
def checkpoint_hang(world, fault):
    yield from _outage(world.storage.checkpoint_outages, "hang", fault)


@_kind(1)
def slow_storage(world, fault):
    """The roster and the list of checkpoints take longer to read than an audit allows at first."""
    outages = world.storage.outages if fault.other % 2 else world.storage.checkpoint_outages
    yield from _outage(outages, "slow", fault)


@_kind(1)
def disk_full(world, fault):
    """Reads work and writes fail, as on a file system that has turned read-only."""
    yield from _outage(world.storage.checkpoint_outages, "full", fault)


@_kind(1)
def short_reads(world, fault):
    yield from _outage(world.storage.checkpoint_outages, "short", fault)


@_kind(2)
def lose_file(world, fault):
    """The newest checkpoint loses a file."""
    disk = world.storage.disk_of[max(fault.replica, 0)]
    if folder := _newest_checkpoint(disk):
        files = disk.folders[folder]
        lost = NAME if fault.other % 2 else next((name for name in files if name.endswith(".distcp")), NAME)
        del files[lost]
        disk.foreign.get(folder, {}).pop(lost, None)
    yield 0.0


@_kind(2)
def foreign_files(world, fault):
    """A user moves the newest checkpoint elsewhere and links it back, or puts notes into it."""
    disk = world.storage.disk_of[max(fault.replica, 0)]
    if (folder := _newest_checkpoint(disk)) and folder not in disk.foreign:
        if fault.other % 2 and not any(process.checkpointer.is_writing for process in world.living):
            disk.folders[folder], disk.foreign[folder] = Link(disk.folders[folder]), dict(disk.folders[folder])
        else:
            disk.foreign[folder] = {"notes.txt": b"A user's"}
            disk.folders[folder] |= disk.foreign[folder]
    yield 0.0


def _newest_checkpoint(disk):
    names = [name for name, files in disk.folders.items() if NAME in files and name.startswith("step-")]
    return max(names, key=lambda name: float(name.removeprefix("step-")), default=None)


def _break_store(world, fault, error):
    for process in world.of(fault.replica):
        process.checkpointer.store.breaks_in = int(8 * world.random()), error
    yield 0.0


@_kind(2)
def lose_store_reply(world, fault):
    """One of the next changes to the checkpoints takes effect, and is reported as an error."""
    yield from _break_store(world, fault, TimeoutError("The store's reply was lost"))


@_kind(2)
def kill_in_store(world, fault):
    """The process dies just after one of its next changes to the checkpoints."""
    yield from _break_store(world, fault, Crash())


@_kind(2)
def data_error(world, fault):
    """The data gives errors, hangs or is cut short. A replica does not start meanwhile."""
    yield from _outage(world.data_outages, "away", fault)


@_kind(1)
def held_out_away(world, fault):
    yield from _outage(world.held_out_outages, "away", fault)


# Hosts


@_kind(2)
def wrong_clock(world, fault):
    world.skews[max(fault.replica, 0)] += min(fault.seconds, _LONGEST) * (1 if fault.other % 2 else -1)
    yield 0.0


@_kind(5)
def nan_weights(world, fault):
    for process in world.of(fault.replica):
        process.trainer.after_optimizer.append(lambda trainer=process.trainer: trainer.spoil(fault.rank))
    yield 0.0


@_kind(3)
def flip_bit(world, fault):
    """A weight is wrong, and finite."""
    for process in _one(world, fault):
        process.trainer.after_optimizer.append(lambda trainer=process.trainer: trainer.flip_bit(fault.rank))
    yield 0.0


@_kind(0.5)
def bad_replay(world, fault):
    """A bit flips in the next step that the replica takes as a passenger."""
    world.bad_replays.add(fault.replica % world.job.replicas)
    yield 0.0


@_kind(1)
def nan_once(world, fault):
    """A result is not finite at the first try only."""
    for process in world.of(fault.replica):
        process.trainer.bad_first_try = process.origins[fault.rank]
    yield 0.0


@_kind(3)
def bad_batch(world, fault):
    """A batch gives NaN, whoever computes it."""
    for process in _one(world, fault):
        share = process.replica % len(cursors := process.trainer.state.cursors)
        if world.job.needs_same_bits:  # One that nobody has read, or it would not be bad for all.
            world.bad_batches.add(((share + fault.other) % len(cursors), world.read_up_to + 1))
        else:
            world.bad_batches.add((share, cursors[share] + 1))
    yield 0.0


@_kind(0)
def blow_up(world, fault):
    """The next inner step leaves a working copy that is not finite. The state of the last sync stays sound."""
    for process in world.of(fault.replica):
        process.trainer.blows_up = True
    yield 0.0


# Machines. The search draws these for the jobs that need the same bits, and `slow` where no sync waits for the slowest.


@_kind(0)
def corrupt(world, fault):
    """Every gradient of the machine is wrong from now on, and finite.

    After an eviction its replica comes back on it `other // 2` times, and then after `seconds` on another.
    """
    machine = world.machines[fault.replica]
    machine.error, machine.returns, machine.seconds_to_replace = (
        len(world.faults.struck),
        fault.other // 2,
        fault.seconds,
    )
    yield 0.0


@_kind(0)
def miscalculate(world, fault):
    """One result is wrong: the next for a check, or with `other=3` the next of any kind."""
    world.machines[fault.replica].errs_once = "work" if fault.other == 3 else "check"
    yield 0.0


@_kind(0)
def slow(world, fault):
    """The machine takes four times as long to compute."""
    machine = world.machines[fault.replica]
    machine.slowdown = 4.0
    yield fault.seconds
    machine.slowdown = 1.0


@_kind(0)
def other_hardware(world, fault):
    """The replica dies, and for `seconds` it is started on another kind of device."""
    machine = world.machines[fault.replica]
    machine.kind = "gpu"
    for process in world.of(fault.replica):
        world.kill(process)
    yield fault.seconds
    machine.kind = "cpu"
    for process in [process for process in world.living if process.machine is machine and process.hardware == "gpu"]:
        world.kill(process)


@_kind(0)
def relaunch(world, fault):
    """The operator kills an exact job, and launches it with a `group_size` that takes in the hosts up to `replica`."""
    job, faults, size = world.job, world.faults, min(fault.replica + 1, world.first_spare)
    is_resized = job.later or job.follows or faults.has("resize") or faults.lasting_cuts or world.retired
    if job.method != "exact" or is_resized or size < job.min_members or world.storage.finished_at is not None:
        return
    if not job.shares and size > world.wanted:  # A job that it founded anew would have fewer shares than that.
        return
    world.cancel()
    world.settings, world.wanted = world.settings.replace("fault_tolerance", group_size=size), size
    world.launch = world.new_launch()
    yield 0.0


# The scheduler


@_kind(6)
def signal(world, fault):
    """One rank gets SIGTERM. With `replica=-1` it is a preemption."""
    _keep_down(world, fault)
    for process in world.of(fault.replica):
        world.signal(process, fault.rank)
    yield fault.seconds


@_kind(2)
def signal_then_kill(world, fault):
    """The signal comes twice, and the grace period ends after `seconds`."""
    for pause in (0.1, fault.seconds % 30 if fault.seconds < math.inf else 30.0):
        for process in (victims := world.of(fault.replica)):
            world.signal(process, fault.rank)
        yield pause
    for process in victims:
        world.kill(process)


@_kind(1)
def rewind(world, fault):
    """The operator kills the job, and launches it again with `checkpoint.load_step` at the oldest checkpoint."""
    steps = world.oracle.whole_checkpoints()
    if (
        not steps
        or world.faults.has("lose_file", "short_reads", "replace_host")
        or world.storage.finished_at is not None
    ):
        return
    world.cancel()
    world.launch = world.new_launch(load_step=min(steps))
    yield 0.0


# The operator. `other` picks the replica that a command goes to first.


@_kind(3)
def pause(world, fault):
    """After `seconds` the operator resumes the job, and insists on it."""
    yield from world.operator.send("pause", first=fault.other)
    yield fault.seconds
    yield from _resume(world, fault)
    # Frozen replicas that wake may take the job back from a replacement, and never hear of its commands.
    # And an old launch may answer in place of the new one.
    is_replaced = world.faults.has("freeze_and_replace") and any(process.frozen for process in world.living)
    if is_replaced or world.faults.has("freeze_and_relaunch"):
        while any(process.frozen for process in world.living):
            yield 5.0
        yield 30.0
        yield from _resume(world, fault)
    if len({process.launch for process in world.living}) > 1:
        while len({process.launch for process in world.living}) > 1:
            yield 5.0
        yield from _resume(world, fault)


def _resume(world, fault):
    """Tries from one host after another. With own folders, a replica outside the quorum may not know of the pause."""
    for tries in itertools.count():
        first = (fault.other + tries) % world.job.replicas if tries else fault.other
        if (answer := (yield from world.operator.send("resume", first=first))) and "same time" not in answer.refusal:
            return
        yield 5.0


@_kind(3)
def set_rate(world, fault):
    yield from world.operator.send("set", "optimizer.lr", f"{world.random():.3f}", first=fault.other)


@_kind(1)
def set_steps(world, fault):
    """It lengthens the run by five steps if `rank` is even, and else shortens it."""
    steps = world.job.steps + (-5 if fault.rank % 2 else 5)
    yield from world.operator.send("set", "training.steps", str(steps), first=fault.other)


@_kind(1)
def save(world, fault):
    yield from world.operator.send("save", first=fault.other)


@_kind(2)
def drain(world, fault):
    yield from world.operator.send("drain", str(max(fault.replica, 0)), first=fault.other)


def start_outsider(world, fault):
    """Someone starts a replica for which the job has no room."""
    world.living.append(process := Process(world, world.launch, fault.replica, len(world.processes), restarted=False))
    world.processes[process.incarnation] = process
    yield 0.0


@_kind(3)
def resize(world, fault):
    """The job gets the hosts up to `replica`, or all. The operator insists on it, and starts those that are new."""
    size = world.first_spare if fault.replica < 0 else min(fault.replica + 1, world.first_spare)
    if size < world.job.min_members + len(world.faults.lasting_cuts) * 2 + len(world.retired) or world.faults.resizing:
        return
    world.faults.resizing = True
    while not (answer := (yield from world.operator.send("resize", str(size), first=fault.other))):
        yield 5.0
    world.faults.resizing = False
    if not answer.refusal:
        _use_hosts(world, size)


def join(world, fault):
    """The hosts that come later start their replicas, with no command."""
    if world.job.follows and not world.faults.has("resize"):
        _use_hosts(world, world.first_spare)
    yield 0.0


def _use_hosts(world, size):
    before, world.wanted = world.wanted, size
    for host in range(before, size):
        world.start(world.launch, host, world.random(), new_allocation=True, anew=True)


@_kind(2)
def stop(world, fault):
    yield from world.operator.send("stop", first=fault.other)


def edit_rate(world, fault):
    """The operator changes the rate in a replica's config file, which only a process that starts later reads."""
    for replica in _hosts(world, fault):
        world.edited.add(replica)
        world.launch.edit_rate(replica)
    yield 0.0


_KINDS["start_outsider"] = start_outsider  # For scenarios only.
_KINDS["join"] = join  # The search adds it to a job that follows.
_KINDS["edit_rate"] = edit_rate  # For scenarios only: unless the rate was set live first, the replica is turned away.
