"""What the user knows of a job, and what its steps, heals and saves would cost at another replica size."""

from typing import NamedTuple

from titan_elastic.config.errors import BadInput
from titan_elastic.planning.model import Costs

_GRADIENTS = 1 / 3
"""Of the state's bytes, as with AdamW in float32."""
_BACKWARD = 2 / 3
"""The part of the passes behind which the gradients travel."""
_BLOCKED_IF_ASYNC = 0.2
"""The part of an async save that holds training up, as docs/performance.md has it."""


class Workload(NamedTuple):
    """The times are those of the job as it is, with no spare."""

    replicas: int
    nodes_per_replica: int
    step_seconds: float
    state_bytes: float
    link: float
    """Bytes a second, of each node."""
    restart_seconds: float
    stall_seconds: float
    save_seconds: float | None
    """Unknown, a save goes at the speed of the link."""
    blocked_share: float
    knows_link: bool = True
    """Otherwise `link` is only the least that it can do, and says nothing of a step with more to send."""

    def costs(self, nodes_per_replica: int, spares: int) -> Costs:
        """Keeps the nodes that train, and each one's tokens. More nodes in a replica then each send less.

        Raises BadInput if the link could not have carried the gradients in the step.
        """
        now = self._sending(self.replicas, self.nodes_per_replica, 0)
        if now >= self.step_seconds:
            raise BadInput(
                f"The link needs {now:.3g} s for a step's gradients, and a whole step takes {self.step_seconds:.3g} s. "
                "Check --step-seconds, --state-gb and --link-gbits"
            )
        passes = min(self.step_seconds, (self.step_seconds - now) / (1 - _BACKWARD))
        replicas = self.replicas * self.nodes_per_replica // nodes_per_replica
        step = passes + max(self._sending(replicas, nodes_per_replica, spares) - _BACKWARD * passes, 0)
        step = step if self.knows_link else self.step_seconds
        copy = self.state_bytes / (nodes_per_replica * self.link)
        save = copy if self.save_seconds is None else self.save_seconds * self.nodes_per_replica / nodes_per_replica
        return Costs(step, self.restart_seconds, copy, save, self.blocked_share * save, self.stall_seconds)

    def _sending(self, replicas: int, nodes_per_replica: int, spares: int) -> float:
        return _sent_in_a_step(self.state_bytes, replicas, spares) / (nodes_per_replica * self.link)


def blocked_share(async_mode: str) -> float:
    return 1.0 if async_mode == "disabled" else _BLOCKED_IF_ASYNC


def speed_that_hides(state_bytes: float, replicas: int, spares: int, step_seconds: float) -> float:
    """Gives the bytes a second at which a replica's gradients travel within its backward pass."""
    return _sent_in_a_step(state_bytes, replicas, spares) / (_BACKWARD * step_seconds)


def _sent_in_a_step(state_bytes: float, replicas: int, spares: int) -> float:
    """Gives the bytes of the busiest member: those of a ring, and of the spares, which two members serve."""
    return _GRADIENTS * state_bytes * (2 * (replicas - 1) / replicas + spares / min(replicas, 2))
