"""What checkpoints need of a replica, for a process that is none."""

from types import SimpleNamespace

from titan_elastic.titan.checkpoints.waiting import StorageWait

ALONE = SimpleNamespace(
    group=None, size=1, rank=0, leads=True, gather=lambda value: [value], broadcast=lambda value: value
)


def storage_wait(timeout=600, stopping=False):
    process = SimpleNamespace(
        settings=SimpleNamespace(checkpoint=SimpleNamespace(timeout_seconds=timeout)),
        stops=SimpleNamespace(reason_to_stop_waiting=lambda: stopping),
        monitor=SimpleNamespace(tick=lambda: None),
    )
    return StorageWait(process, ALONE)
