"""Decides what a StatefulSet of replicas needs that Kubernetes will not do by itself.

Kubernetes replaces a deleted pod at once, and restarts a container in place whatever its exit code. It never ends the
run, never moves a pod off a bad node, and waits for ever for a dead node to confirm that a pod is gone.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from titan_elastic.protocol.exits import FINISHED, STOPPED, Exit
from titan_elastic.protocol.requeues import Code

AVOID_SECONDS = 600.0
"""How long a bad node gets no pod. It ends, so that a fault of all nodes does not shut the job out for good."""
_SECONDS_TO_CONFIRM = 15.0
"""How long a live kubelet may take, after a grace period, to kill a pod and free its GPUs."""
_EVICTIONS_TO_KEEP = 20
_RESTARTS_TO_MOVE = 2
_RESTARTS_TO_GIVE_UP = 5
_SECONDS_TO_GIVE_UP = 1800.0
_MOVES_A_POD_TO_GIVE_UP = 3
_SECONDS_TO_NOTICE = 15.0
"""How long after an exit a container counts as down. After a long attempt, it is restarted between two looks."""


@dataclass(frozen=True, kw_only=True)
class Ending:
    """How a pod's container last exited."""

    code: int
    reason: str
    message: str = ""
    started: float
    ended: float
    resized_to: int | None = None
    """The job's size, if a `ctl resize` sent the replica away."""


@dataclass(frozen=True, kw_only=True)
class Pod:
    name: str
    replica: int = 0
    node: str | None
    ready: bool
    """Whether its replica trains."""
    ready_changed: float
    silent: bool = False
    """Whether it is unready because its node is, although its kubelet last called it ready."""
    running_since: float | None = None
    backing_off: bool = False
    """Whether the kubelet is holding back its container's restart."""
    restarts: int = 0
    ending: Ending | None = None
    avoids: frozenset[str] = frozenset()
    """The nodes that were avoided when it was made."""
    evicted: float | None = None
    """When a taint of its node evicted it."""
    deadline: float | None = None
    """When its grace period ends, if it is being deleted."""


def end_of_run(pods: Sequence[Pod], now: float, moves: int = 0, wanted: int = 0) -> Exit | None:
    """Says why all pods should go, if they should.

    `moves` is what `moves_in_a_row` last gave, and `wanted` is the number of pods that the StatefulSet asks for.
    """
    # Between a pod's removal and its successor's creation, nothing shows that it trained.
    one_is_missing = len(pods) < wanted
    most_moves = _MOVES_A_POD_TO_GIVE_UP * max(len(pods), 2)
    everyone, pods = pods, [pod for pod in pods if pod.deadline is None]
    endings = [(pod, pod.ending) for pod in pods if pod.ending and not _has_recovered(pod)]
    if finished := {pod.name: ending for pod, ending in endings if _ends_the_run(ending)}:
        first = min(finished.values(), key=lambda ending: ending.ended)
        # One that has been running since before then may be writing the last checkpoint.
        if any(pod.name not in finished and (pod.running_since or first.ended) < first.ended for pod in pods):
            return None
        return STOPPED if first.reason == "stop" else FINISHED
    for pod, ending in endings:
        others_may_train = one_is_missing or any(
            _may_train(other, ending.started) for other in everyone if other.name != pod.name
        )
        if ending.code == Code.FATAL and not (_may_be_the_odd_one(pod, ending) and others_may_train):
            return Exit(outcome="fatal", reason="unknown", message=_describe(pod, ending))
    # A path with a typo looks like a missing mount, on every node that an autoscaler cares to add.
    if moves >= most_moves and not any(pod.ready for pod in everyone) and (bad := bad_nodes(pods)):
        message = f"Hosts failed {moves} times with no replica training. {next(iter(bad.values()))}"
        return Exit(outcome="failed", reason="host_fault", message=message)
    # While a pod has no node, the others may only be waiting for it.
    idle = all(pod.node and not pod.ready and now - pod.ready_changed >= _SECONDS_TO_GIVE_UP for pod in everyone)
    if idle and not one_is_missing:
        for pod, ending in endings:
            # The count covers the pod's whole life, so it alone does not show that the pod fails now.
            if pod.restarts >= _RESTARTS_TO_GIVE_UP and _fails_now(pod, ending, now):
                message = f"No replica has trained for {_SECONDS_TO_GIVE_UP / 60:g} minutes. {_describe(pod, ending)}"
                return Exit(outcome="failed", reason="restart_limit", message=message)
    return None


def size_to_shrink_to(pods: Sequence[Pod]) -> int | None:
    """Gives the job's size, if a resize has just sent a pod away. Its container would be started again for ever."""
    endings = [pod.ending for pod in pods if pod.ending and _is_sent_away(pod)]
    return max(endings, key=lambda ending: ending.ended).resized_to if endings else None


def bad_nodes(pods: Sequence[Pod]) -> dict[str, str]:
    """Gives the nodes that pods should leave, each with the reason."""
    return {pod.node: why for pod in pods if pod.node and (why := _blame(pod, pods))}


def evictions(before: Sequence[str], pods: Sequence[Pod]) -> list[str]:
    """Adds the replicas' evictions that the pods show to those seen `before`. A pod's status goes with the pod."""
    shown = [_describe(pod, pod.ending) for pod in pods if pod.ending and pod.ending.reason == "evicted"]
    return [*before, *(each for each in shown if each not in before)][-_EVICTIONS_TO_KEEP:]


def nodes_to_avoid(avoided: Mapping[str, float], pods: Sequence[Pod], now: float) -> dict[str, float]:
    """Gives the nodes that new pods must avoid, each with the time at which that ends."""
    still = {node: until for node, until in avoided.items() if until > now}
    return dict.fromkeys(bad_nodes(pods), now + AVOID_SECONDS) | still


def moves_in_a_row(before: int, newly_avoided: int, pods: Sequence[Pod]) -> int:
    """Counts the times that a node was avoided since a replica last trained."""
    return 0 if any(pod.ready for pod in pods) else before + newly_avoided


def why_replace(pod: Pod, pods: Sequence[Pod], avoided: Mapping[str, float]) -> str | None:
    """Says why the pod should be deleted in order, so that the StatefulSet makes another."""
    if pod.deadline is not None:
        return None
    if pod.node is None:
        return "a node that it avoids may be used again" if pod.avoids - avoided.keys() else None
    if _is_sent_away(pod):  # Its status would go on telling of that size, after the job has grown again.
        return "a resize sent it away"
    if pod.node in avoided and (why := _blame(pod, pods)):
        return why
    if pod.backing_off and pod.ending and pod.ending.code not in (Code.FINISHED, Code.FATAL) and _trained(pod):
        return "it trained until it exited, so it need not wait out the kubelet's back-off"
    return None


def why_abandon(pod: Pod, now: float) -> str | None:
    """Says why a pod that is being deleted should be removed without its kubelet's word.

    If it lives on behind a cut, the job turns its successor away until it has ended.
    """
    if pod.deadline is None:
        return None
    if _died_with_its_node(pod):
        return f"its node {pod.node} does not answer"
    return "its grace period is over" if now > pod.deadline + _SECONDS_TO_CONFIRM else None


def why_cut_short(pod: Pod, pods: Sequence[Pod]) -> str | None:
    """Says why the pod should be deleted with no time to save.

    A dead node closes no connection, so the rest of a replica would wait for it for minutes, and can save nothing.
    """
    if pod.deadline is not None or pod.silent or pod.running_since is None:
        return None
    for other in pods:
        if other.replica == pod.replica and _died_with_its_node(other) and pod.running_since < other.ready_changed:
            return f"{other.name}, of the same replica, was lost with its node"
    return None


def _ends_the_run(ending: Ending) -> bool:
    return ending.code == Code.FINISHED and ending.reason != "drain"


def _is_sent_away(pod: Pod) -> bool:
    return pod.deadline is None and not _has_recovered(pod) and bool(pod.ending and pod.ending.resized_to)


def _died_with_its_node(pod: Pod) -> bool:
    # A dead node's pods fall silent first, and are evicted later. Any other may be saving, even if it was unready.
    return pod.evicted is not None and pod.silent and pod.ready_changed <= pod.evicted


def _has_recovered(pod: Pod) -> bool:
    """Says whether a container has trained in the pod since its last exit, which stays in the status for good."""
    return pod.ready or (pod.running_since is not None and pod.running_since < pod.ready_changed)


def _trained(pod: Pod) -> bool:
    """Says whether the pod has been ready since the start of the container that last exited."""
    return pod.ready or bool(pod.ending and pod.ending.started < pod.ready_changed)


def _fails_now(pod: Pod, ending: Ending, now: float) -> bool:
    """Says whether the pod is down after a failure of its own. A wait in vain for a quorum is none."""
    down = pod.running_since is None or now - ending.ended <= _SECONDS_TO_NOTICE
    return down and ending.ended > pod.ready_changed and ending.reason != "no_quorum"


def _may_be_the_odd_one(pod: Pod, ending: Ending) -> bool:
    """Says whether a fatal exit may be this pod's alone, as when it was made after a changed config was applied."""
    return ending.reason == "refused" or (ending.reason == "bad_input" and not _trained(pod))


def _may_train(pod: Pod, since: float) -> bool:
    """Says whether the pod trains, may have trained since then, or has started and met nothing fatal."""
    if pod.ready or pod.ready_changed > since:
        return True
    if pod.ending:
        return pod.ending.code != Code.FATAL or _has_recovered(pod)
    return pod.running_since is not None


def _blame(pod: Pod, pods: Sequence[Pod]) -> str | None:
    """Says what speaks against the pod's node."""
    if pod.deadline is not None or _has_recovered(pod) or not (ending := pod.ending):
        return None
    if ending.reason in ("host_fault", "evicted", "drain") and not ending.resized_to:
        return _describe(pod, ending)
    if any(other.replica == pod.replica and other.running_since is None and not other.ending for other in pods):
        return None  # It waited in vain for a pod of its replica that has not started.
    failing = ending.code not in (Code.FINISHED, Code.RESUME, Code.FATAL) and ending.reason != "refused"
    stuck = pod.restarts >= _RESTARTS_TO_MOVE and pod.running_since is None and not _trained(pod)
    # Where another trained throughout the failed attempt, neither the config nor a shared outage is to blame.
    if failing and stuck and any(other.ready and other.ready_changed < ending.started for other in pods):
        return f"It keeps failing while others train. {_describe(pod, ending)}"
    return None


def _describe(pod: Pod, ending: Ending) -> str:
    told = f"{pod.name} on {pod.node} exited with {ending.code} ({ending.reason})"
    return f"{told}: {ending.message}" if ending.message else told
