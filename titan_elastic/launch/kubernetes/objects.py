"""Reads facts from Kubernetes objects, and words the changes to a StatefulSet."""

import json
import re
from collections.abc import Mapping
from datetime import UTC, datetime

from titan_elastic.launch.kubernetes.api import Object
from titan_elastic.launch.kubernetes.termination import read_termination
from titan_elastic.protocol.exits import size_in
from titan_elastic.protocol.pods import Ending, Pod

OUTCOME, MESSAGE = "titan-elastic/outcome", "titan-elastic/message"
MOVES = "titan-elastic/moves-in-a-row"
EVICTED = "titan-elastic/evicted"
"""A line for each pod whose replica was evicted."""
_AVOIDED = "titan-elastic/avoided-nodes"
"""On the pod template, and so on each pod made from it: JSON that says until when each node is avoided."""
_CONTAINER = "trainer"
_REQUIRED = "requiredDuringSchedulingIgnoredDuringExecution"


def _seconds(timestamp: str | None) -> float | None:
    return datetime.fromisoformat(timestamp).timestamp() if timestamp else None


def timestamp(seconds: float) -> str:
    return datetime.fromtimestamp(seconds, UTC).strftime("%Y-%m-%dT%H:%M:%SZ")


def read_pod(pod: Object) -> Pod:
    metadata, status = pod["metadata"], pod["status"]
    conditions = {each["type"]: each for each in status.get("conditions", ())}
    ready, disruption = conditions.get("Ready", {}), conditions.get("DisruptionTarget", {})
    by_taint = (disruption.get("status"), disruption.get("reason")) == ("True", "DeletionByTaintManager")
    # The node controller changes only Ready. A kubelet changes both, unless a readiness gate holds the pod back.
    silent = ready.get("status") == "False" and conditions.get("ContainersReady", {}).get("status") == "True"
    # Until its kubelet reports, a pod has no Ready condition, and it may have waited for hours to get its node.
    changed = (ready or conditions.get("PodScheduled", {})).get("lastTransitionTime") or metadata["creationTimestamp"]
    container: Object = next((each for each in status.get("containerStatuses", ()) if each["name"] == _CONTAINER), {})
    state = container.get("state", {})
    last = state.get("terminated") or container.get("lastState", {}).get("terminated")
    return Pod(
        name=metadata["name"],
        replica=int(metadata["name"].rpartition("-")[2]) // _pods_per_replica(pod),
        node=pod["spec"].get("nodeName"),
        ready=ready.get("status") == "True",
        ready_changed=_seconds(changed) or 0.0,
        silent=silent and ready.get("reason") != "ReadinessGatesNotReady",
        running_since=_seconds(state.get("running", {}).get("startedAt")),
        backing_off=state.get("waiting", {}).get("reason") == "CrashLoopBackOff",
        restarts=container.get("restartCount", 0),
        ending=_ending(last) if last else None,
        avoids=frozenset(read_avoided(pod)),
        evicted=_seconds(disruption.get("lastTransitionTime")) if by_taint else None,
        deadline=_seconds(metadata.get("deletionTimestamp")),
    )


def pods_at_size(template: Object, size: int) -> int:
    """Gives the number of pods that a job of that size has, with its spares."""
    return (size + _flag(template, "--spares", 0)) * _pods_per_replica(template)


def _pods_per_replica(pod: Object) -> int:
    return _flag(pod, "--hosts-per-replica", 1) or 1


def _flag(pod: Object, name: str, default: int) -> int:
    container: Object = next((each for each in pod["spec"].get("containers", ()) if each["name"] == _CONTAINER), {})
    line = " ".join([*container.get("command", ()), *container.get("args", ())])
    return int([default, *re.findall(rf"{name}[= ](\d+)", line)][-1])


def _ending(terminated: Object) -> Ending:
    text = terminated.get("message", "")
    reason, message = read_termination(text) or (terminated.get("reason", "unknown"), " ".join(text.split()))
    ended = _seconds(terminated.get("finishedAt")) or 0.0
    started = _seconds(terminated.get("startedAt")) or ended  # One that could not be started has the year 1970.
    code, size = terminated["exitCode"], size_in(message) if reason == "drain" else None
    return Ending(code=code, reason=reason, message=message, started=started, ended=ended, resized_to=size)


def read_evictions(workload: Object) -> list[str]:
    return str(workload["metadata"].get("annotations", {}).get(EVICTED, "")).splitlines()


def read_avoided(template: Object) -> dict[str, float]:
    """Gives the nodes that a pod or a pod template avoids, each with the time at which that ends."""
    written = json.loads(template["metadata"].get("annotations", {}).get(_AVOIDED, "{}"))
    return {node: _seconds(until) or 0.0 for node, until in written.items()}


def patch_to_avoid(template: Object, nodes: Mapping[str, float]) -> Object | None:
    """Gives the merge patch that makes a pod template avoid these nodes, and no longer those that it did.

    The user's own node affinity stays. Gives None if there is nothing to change.
    """

    def rule(node: str) -> Object:
        return {"key": "metadata.name", "operator": "NotIn", "values": [node]}

    before = read_avoided(template)
    ours = [rule(node) for node in {*before, *nodes}]
    old = template["spec"].get("affinity", {}).get("nodeAffinity", {}).get(_REQUIRED, {}).get("nodeSelectorTerms", [])
    new = []
    for term in old or [{}]:  # A node need match only one term, so each gets the rules.
        fields = [each for each in term.get("matchFields", ()) if each not in ours] + [*map(rule, sorted(nodes))]
        if kept := {key: value for key, value in (term | {"matchFields": fields}).items() if value}:
            new.append(kept)
    if before == nodes and (new == old or not nodes):
        return None
    written = json.dumps({node: timestamp(until) for node, until in nodes.items()}) if nodes else None
    affinity = {"nodeAffinity": {_REQUIRED: {"nodeSelectorTerms": new} if new else None}}
    return {"metadata": {"annotations": {_AVOIDED: written}}, "spec": {"affinity": affinity}}
