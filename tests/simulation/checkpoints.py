"""A model of a replica's checkpointer, over the real checkpoint directory."""

import contextlib
import math

from tests.simulation.storage import SLOW_SECONDS, Crash, MemoryStore
from titan_elastic.history import events
from titan_elastic.protocol.effects import Loaded, SaveOutcome
from titan_elastic.protocol.progress import generation_number
from titan_elastic.protocol.requests import Failure, SurveyCheckpoints
from titan_elastic.protocol.saves import Saved
from titan_elastic.storage.directory import CheckpointDirectory, Fenced, damage
from titan_elastic.storage.manifest import Manifest, Part
from titan_elastic.storage.step_folder import writer_name

SAVE_SECONDS, STAGE_SECONDS = 1.5, 0.5


class Checkpointer:
    def __init__(self, world, process):
        self._world = world
        self._process = process
        self._outages = process.storage.checkpoint_outages
        self.store = MemoryStore(process.disk.folders, self._outages, process.replica)
        self.directory = CheckpointDirectory(self.store)
        self._task = None
        self._saves = 0
        self._deadline, self._abandoned = math.inf, False
        self.outcomes = []

    @property
    def saving(self):
        if self.is_writing and not self._abandoned and self._world.scheduler.now >= self._deadline:
            self._abandoned = True
            self._fail("it outlasted checkpoint.timeout_seconds")
        return self.is_writing and not self._abandoned

    @property
    def is_writing(self):
        return self._task is not None and not self._task.done

    def name_directory(self):
        """The id can be read unless the storage gives errors, and written unless it is full too."""
        process = self._process
        if not any(self._outages.has(trouble, process.replica) for trouble in ("error", "hang")):
            process.disk.named |= not self._outages.has("full", process.replica)
            if process.disk.named:
                process.location = process.location._replace(directory=process.disk.name)

    def _fail(self, reason):
        progress = self._process.trainer.progress
        self.outcomes.append(SaveOutcome(progress.era))
        self._emit(events.CHECKPOINT_FAILED, progress.step, reason=reason)

    def _emit(self, event, step, rank=0, **fields):
        where = {"path": self.directory.url(step), "directory": self._process.location.directory}
        self._process.emit(event, rank, step=step, **where, **fields)

    def serve(self, request):
        is_slow = type(request) is SurveyCheckpoints and self._outages.has("slow", self._process.replica)
        yield from self._reach(SLOW_SECONDS if is_slow else 0.01)
        self.name_directory()
        try:
            with self._world.oracle.watching_checkpoints(self._process):
                return self.directory.serve(request)
        except OSError as error:
            return Failure("storage", str(error))
        except Crash:
            self._world.kill(self._process)

    def prepare(self, _):
        self._process.trainer.require_own_tensors()
        yield 0.001

    def drain(self, _=None):
        while self.saving:
            yield self._deadline - self._world.scheduler.now, self._task

    def save(self, order):
        yield STAGE_SECONDS * (order.background and not order.staged and self._process.stride == 1)
        yield from self.drain()
        if self.is_writing:
            self._fail("an earlier save is still stuck in the storage")
            return
        trainer = self._process.trainer
        self._deadline, self._abandoned = self._world.scheduler.now + self._world.job.save_timeout, False
        self._task = self._world.scheduler.spawn(self._save(order, trainer.progress, trainer.state), self._process)
        if not order.background:
            yield from self.drain()

    def load(self, order):
        process = self._process
        self._world.faults.enter(process, "load")
        try:
            yield from self._reach(0.1)
            self.directory.steps()
            found, folder = self.directory.inspect(order.step), self.directory.folder(order.step)
            if not (manifest := found.manifest):
                return Loaded(None, failure=Failure("damaged", found.problem or "it has gone"))
            ((name, part),) = manifest.files.items()
            if problem := damage(self.store, f"{folder}/{name}", part):
                return Loaded(None, failure=Failure("damaged", problem))
        except OSError as error:
            return Loaded(None, failure=Failure("storage", str(error)))
        yield from self._reach(SAVE_SECONDS * self._world.random())
        try:
            progress, state = self._world.stored[self.store.read(f"{folder}/{name}")]
        except (OSError, KeyError) as error:
            process.trainer.spoil(0)
            return Loaded(None, failure=Failure("storage", repr(error)), spoiled=True)
        self._world.oracle.resuming(process, order.step)
        progress = progress.resumed(order.era)
        if order.keep_data:
            state = process.trainer.state._replace(weights=state.weights, flipped=state.flipped)
        process.trainer.replace(progress, state)
        self._emit(events.CHECKPOINT_LOADED, order.step, None, **_marks(progress, state))
        return Loaded(progress, process.wall_time)

    def _reach(self, seconds):
        """Takes that long, and as long as the storage hangs."""
        yield seconds
        while self._outages.has("hang", self._process.replica):
            yield math.inf, self._world.network.changed

    def _save(self, order, progress, state):
        world, process, directory, began = self._world, self._process, self.directory, self._world.scheduler.now
        self._saves += 1
        writer, step = writer_name(f"{process.incarnation}.{self._saves}", order.job), progress.step
        manifest = Manifest(
            writer=writer, era=progress.era, step=step, lineage=progress.lineage, milestone=order.milestone, ranks=1
        )
        data, name = f"the state that {writer} wrote".encode(), f"{writer}.distcp"
        world.stored[data] = progress, state
        world.faults.enter(process, "save")
        world.oracle.saving(process)

        def emit(event, step=step, **fields):
            self._emit(event, step, **fields)

        def tell(moved, target, reason):
            emit(events.CHECKPOINT_SET_ASIDE, moved, to=target, reason=reason)

        try:
            yield from self._reach(0.01)
            with world.oracle.watching_checkpoints(process):
                theirs = directory.open_save(manifest, order, tell)
            if theirs:
                self.outcomes.append(SaveOutcome(progress.era, Saved(step, time=process.wall_time, last=order.last)))
                return
            yield from self._reach(SAVE_SECONDS * world.random())
            self.store.write(f"{directory.folder(step)}/{name}", data)
            manifest.files = {name: Part.of(data)}
            yield from self._reach(0.01)
            if self._abandoned:
                raise TimeoutError
            directory.publish(manifest, b"")
        except (OSError, Fenced) as error:
            with contextlib.suppress(OSError, Crash):
                directory.discard(step, writer)
            if self._abandoned:
                return
            self.outcomes.append(SaveOutcome(progress.era, fenced_by=error.args[0] if type(error) is Fenced else ""))
            emit(events.CHECKPOINT_FAILED, reason=str(error))
            return
        except Crash:
            world.kill(process)
            return
        world.oracle.published(process, progress, state)
        world.bits.published(process, progress)
        emit(events.CHECKPOINT_SAVED, generation=generation_number(order.generation), **_marks(progress, state))
        saved = Saved(step, world.scheduler.now - began, 0, process.wall_time, order.last)
        self.outcomes.append(SaveOutcome(progress.era, saved))
        yield from self._reach(0.01)
        try:
            with contextlib.suppress(OSError, Fenced), world.oracle.watching_checkpoints(process):
                for old, reason in directory.prune(
                    step, process.settings.checkpoint.keep_latest_k, back_to=order.keeps
                ):
                    emit(events.CHECKPOINT_DELETED, old, reason=reason)
        except Crash:
            world.kill(process)


def _marks(progress, state):
    return {"lineage": progress.lineage, "digest": str(state.weights), "layout": "one"}
