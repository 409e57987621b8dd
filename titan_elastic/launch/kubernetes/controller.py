"""Acts on a StatefulSet of replicas as `protocol.pods` decides. All its state is in the API server."""

import contextlib
import sys
import time
from collections.abc import Iterator, Sequence
from urllib.parse import urlencode

from titan_elastic.launch.kubernetes import objects
from titan_elastic.launch.kubernetes.api import Api, Object
from titan_elastic.protocol.exits import Exit
from titan_elastic.protocol.pods import (
    Pod,
    bad_nodes,
    end_of_run,
    evictions,
    moves_in_a_row,
    nodes_to_avoid,
    size_to_shrink_to,
    why_abandon,
    why_cut_short,
    why_replace,
)

_POLL_SECONDS = 2.0
_SHORT_GRACE_SECONDS = 2


@contextlib.contextmanager
def _tried_again_later() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        print(f"warning: {error}", file=sys.stderr, flush=True)


class Controller:
    def __init__(self, api: Api, name: str) -> None:
        self._api, self._path = api, f"statefulsets/{name}"

    def run(self) -> None:
        while True:
            with _tried_again_later():
                self._reconcile(time.time())
            time.sleep(_POLL_SECONDS)

    def _reconcile(self, now: float) -> None:
        workload = self._api.call("GET", self._path)
        found = self._pods_of(workload)
        pods = [objects.read_pod(each) for each in found]
        # These go first, since the reason for it goes with the pod that is abandoned.
        for pod, each in zip(pods, found, strict=True):
            if why := why_cut_short(pod, pods):
                self._delete(workload, each, why, gracePeriodSeconds=_SHORT_GRACE_SECONDS)
        for pod, each in zip(pods, found, strict=True):
            # With no grace left, only a finalizer keeps it, and deleting it again would change nothing.
            if (why := why_abandon(pod, now)) and each["metadata"].get("deletionGracePeriodSeconds"):
                self._delete(workload, each, why, gracePeriodSeconds=0)
        if not workload["spec"]["replicas"]:
            return
        notes = workload["metadata"].get("annotations", {})
        moves = int(notes.get(objects.MOVES, 0))
        if objects.OUTCOME in notes:  # It was started again.
            self._patch(workload, dict.fromkeys([objects.OUTCOME, objects.MESSAGE, objects.MOVES, objects.EVICTED]), {})
        elif ending := end_of_run(pods, now, moves, workload["spec"]["replicas"]):
            self._end(workload, ending, pods)
        elif (size := size_to_shrink_to(pods)) and self._shrink(workload, size):
            return
        else:
            avoided = objects.read_avoided(workload["spec"]["template"])
            # Until Kubernetes has seen the newest template, it could put a pod back on the node that it has to leave.
            if workload["status"].get("observedGeneration") == workload["metadata"]["generation"]:
                for pod, each in zip(pods, found, strict=True):
                    if why := why_replace(pod, pods, avoided):
                        self._delete(workload, each, why)
            self._avoid(workload, avoided, moves, pods, now)

    def _pods_of(self, workload: Object) -> list[Object]:
        labels = ",".join(
            f"{key}={value}" for key, value in workload["spec"]["selector"].get("matchLabels", {}).items()
        )
        return [
            pod
            for pod in self._api.call("GET", f"pods?{urlencode({'labelSelector': labels})}")["items"]
            if any(owner["uid"] == workload["metadata"]["uid"] for owner in pod["metadata"].get("ownerReferences", ()))
        ]

    def _end(self, workload: Object, why: Exit, pods: Sequence[Pod]) -> None:
        # The next start may use every node, since the config may have been to blame.
        spec = {"replicas": 0, "template": objects.patch_to_avoid(workload["spec"]["template"], {}) or {}}
        evicted = evictions(objects.read_evictions(workload), pods)
        notes = {objects.OUTCOME: why.outcome, objects.MESSAGE: why.message or None}
        self._patch(workload, notes | {objects.EVICTED: "\n".join(evicted) or None}, spec)
        message = f"The run's outcome is {why.outcome}, so its pods are removed. {why.message}".strip()
        message += "".join(f"\nEarlier, {each}" for each in evicted)
        self._tell(workload, "RunEnded", message, "Normal" if why.is_orderly else "Warning")

    def _shrink(self, workload: Object, size: int) -> bool:
        """Removes the pods that a job of that size has no use for. Says whether there were any."""
        if (count := objects.pods_at_size(workload["spec"]["template"], size)) >= workload["spec"]["replicas"]:
            return False
        self._patch(workload, {}, {"replicas": count})
        self._tell(workload, "Resized", f"Scaled to {count} pods, after `ctl resize {size}`", "Normal")
        return True

    def _avoid(self, workload: Object, avoided: dict[str, float], moves: int, pods: Sequence[Pod], now: float) -> None:
        wanted = nodes_to_avoid(avoided, pods, now)
        new = {node: why for node, why in bad_nodes(pods).items() if wanted[node] != avoided.get(node)}
        count = moves_in_a_row(moves, len(new), pods)
        patch = objects.patch_to_avoid(workload["spec"]["template"], wanted)
        if patch or count != moves:
            evicted = evictions(objects.read_evictions(workload), pods)
            notes = {objects.MOVES: str(count) if count else None, objects.EVICTED: "\n".join(evicted) or None}
            self._patch(workload, notes, {"template": patch or {}})
        for node, why in new.items():
            message = f"No new pod goes to {node} until {objects.timestamp(wanted[node])}. {why}"
            self._tell(workload, "NodeAvoided", message, "Warning")

    def _patch(self, workload: Object, annotations: Object, spec: Object) -> None:
        """Changes the StatefulSet, unless somebody else has since it was read. Raises OSError."""
        metadata = {"resourceVersion": workload["metadata"]["resourceVersion"], "annotations": annotations}
        self._api.call("PATCH", self._path, {"metadata": metadata, "spec": spec})

    def _delete(self, workload: Object, pod: Object, why: str, **options: int) -> None:
        name, uid = pod["metadata"]["name"], pod["metadata"]["uid"]  # Its successor has the same name.
        with _tried_again_later():
            self._api.call("DELETE", f"pods/{name}", {"preconditions": {"uid": uid}, **options})
            self._tell(workload, "PodDeleted", f"Deleted {name}: {why}", "Normal")

    def _tell(self, workload: Object, reason: str, message: str, kind: str) -> None:
        """Logs the message, and adds it to the events that `kubectl describe` shows."""
        now = objects.timestamp(time.time())
        print(now, message, flush=True)
        about = {key: workload["metadata"][key] for key in ("name", "namespace", "uid")}
        event = {
            "metadata": {"generateName": f"{about['name']}-"},
            "involvedObject": {"apiVersion": "apps/v1", "kind": "StatefulSet", **about},
            "source": {"component": "titan-elastic"},
            "firstTimestamp": now,
            "lastTimestamp": now,
        }
        with _tried_again_later():
            self._api.call("POST", "events", event | {"reason": reason, "message": message, "type": kind})
