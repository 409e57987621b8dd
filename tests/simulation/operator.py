"""A model of `titan-elastic ctl`, and what its answers promise."""

from tests.simulation.oracle import Violation
from titan_elastic.config.live import SIZE
from titan_elastic.protocol.commands import RUN, latest_on, parse

_WAIT_SECONDS = 400.0
_MOST_RECEIVERS = 3
_HIDE_THE_FOLDER = ("folder_error", "folder_full", "folder_hang", "slow_storage")
_LEAVE_OLD_PROCESSES = ("freeze", "freeze_and_replace", "freeze_and_relaunch")


class Operator:
    def __init__(self, world):
        self._world = world
        self._sent = 0
        self._answers = {}
        self._answered_before_a_launch = set()
        self._open = []
        self._holding = {}
        """By key, the last command that was done, unless a later one may have been."""
        self.done = []
        self.steps = {world.job.steps}
        """Every value that `training.steps` may have had."""
        self.sizes = {world.job.size + world.job.later * world.job.follows}
        """And every size."""

    def send(self, *words, first=0):
        """Gives the answer, or None. It is a fault's generator, and `first` the replica that it goes to first."""
        world, self._sent = self._world, self._sent + 1
        command = parse(words)._replace(id=f"{self._sent:04}")
        deadline, receivers = world.scheduler.now + _WAIT_SECONDS, []
        if command.key == "training.steps":
            self.steps.add(command.value)
        if command.key == SIZE:
            self.sizes.add(command.value)
        self._holding.pop(command.key, None)
        self._open.append(command.key)
        while command.id not in self._answers and world.scheduler.now < deadline and world.of(-1):
            receivers = [process for process in receivers if process.alive]
            able = [p for p in world.living if p.storage is world.storage and p.node and not p.frozen]
            able = [p for p in able if p not in receivers and p.node.commands() is not None]
            if able and len(receivers) < _MOST_RECEIVERS:
                process = min(able, key=lambda p: (p.replica != first or bool(receivers), -p.trainer.progress.step))
                version = command.version or latest_on(process.node.commands(), command.key).version + 1
                process.proposals += (command := command._replace(version=version),)
                receivers.append(process)
            yield 0.5
        for process in receivers:
            process.proposals = tuple(each for each in process.proposals if each.id != command.id)
        self._open.remove(command.key)
        answer = self._answers.get(command.id)
        world.say(None, f"ctl {command.text}: {answer}")
        world.reached[f"ctl {words[0]} {'unanswered' if not answer else 'refused' if answer.refusal else 'done'}"] += 1
        if answer and not answer.refusal:
            self.done.append(command._replace(step=answer.step))
            is_lifted = command.value == "stop" and command.id in self._answered_before_a_launch
            if command.key not in self._open and not is_lifted:
                self._holding[command.key] = self.done[-1]
        return answer

    def answered(self, process, answer):
        if any(each.id == answer.id for each in process.proposals):
            process.proposals = tuple(each for each in process.proposals if each.id != answer.id)
            self._answers.setdefault(answer.id, answer)

    def launches_again(self):
        self._answered_before_a_launch = set(self._answers)
        if RUN in self._holding and self._holding[RUN].value == "stop":
            del self._holding[RUN]
        if self._world.edited:
            self._holding.pop("optimizer.lr", None)

    def committing(self, process, order):
        """Holds that no step is taken against a command that was done, by a replica that could know of it."""
        world = self._world
        if world.job.storage != "shared" or world.faults.has(*_HIDE_THE_FOLDER, *_LEAVE_OLD_PROCESSES):
            return
        for key, command in self._holding.items():
            if command.value == "stop" and world.faults.has("resize", "join"):
                continue  # A replica that is started after a stop is a launch.
            if key == RUN and command.value != "resume" and order.progress.step > command.step + process.stride:
                raise Violation("command", f"{process.name} commits step {order.progress.step} after `{command.text}`")
            members = len(order.fields["members"])
            if key == SIZE and members > command.value:
                raise Violation("command", f"{process.name} commits with {members} members after `{command.text}`")
            factor = members / world.job.size if world.job.scales_rate else 1
            if key == "optimizer.lr" and process.settings.optimizer.lr != command.value * factor:
                raise Violation(
                    "command", f"{process.name} commits step {order.progress.step} without `{command.text}`"
                )
