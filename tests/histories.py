"""Reads a run's whole history, and writes one of any length without training."""

import itertools
import json

from titan_elastic.history.reader import read_process, segments_of_all, unreadable


def read_history(*run_dirs):
    """Gives every event of a run, sorted by time."""
    processes, errors = segments_of_all(run_dirs)
    events = [event for files in processes.values() for event in read_process(files)]
    events += itertools.starmap(unreadable, errors.items())
    return sorted(events, key=lambda event: event["time"])


def write_history(folder, steps, replicas=2, skew=0.0, absent=range(0), cause="it died"):
    """A step takes a second, of which 0.8 is work. The last replica misses the steps in `absent`; its clock is off."""
    (folder / "history").mkdir(parents=True)
    last = replicas - 1
    for replica in range(replicas):
        spans = (
            [range(1, absent.start), range(absent.stop, steps + 1)]
            if replica == last and absent
            else [range(1, steps + 1)]
        )
        for run, span in enumerate(spans):
            with (folder / "history" / f"replica-{replica}-rank-0-{run}.0000.jsonl").open("w") as file:
                for moment, event, step, fields in _events(replica, replicas, run, span, absent, cause, steps):
                    common = {"time": 1.7e9 + moment + skew * (replica == last), "event": event, "pid": 1}
                    line = common | {"replica": replica, "rank": 0, "step": step} | fields
                    file.write(json.dumps(line, separators=(",", ":")) + "\n")


def _events(replica, replicas, run, span, absent, cause, steps):
    last = replicas - 1
    started = {"format": 1, "incarnation": f"{replica}-{run}", "lineage": f"{0:016x}", "host": f"host-{replica}"}
    yield span.start - 1, "replica.started", 0, started | {"group_size": replicas, "steps": steps, "rank_interval": 1}
    if run:
        healed = {"donor": 0, "bytes": 1, "seconds": 0.1, "lineage": f"{span.start - 1:016x}"}
        yield span.start - 0.85, "replica.healed", span.start - 1, healed
    for step in span:
        if absent and step == absent.start:
            drop = {"subject": last, "subject_incarnation": f"{last}-0", "reason": cause}
            yield step - 0.9, "replica.dropped", step - 1, drop
        members = list(range(replicas - (step in absent)))
        missed = len(range(absent.start, min(step + 1, absent.stop)))
        index = step - 1 - missed * (replica == last)
        document = 2 * replica * steps + index
        yield (
            step,
            "step.committed",
            step,
            {
                "members": members,
                "loss": 2 + 6 / step**0.3,
                "tokens": 256 * len(members),
                "total_tokens": 256 * (replicas * step - missed),
                "lineage": f"{step:016x}",
                "parent": f"{step - 1:016x}",
                "seconds": 0.8,
                "phases": {"wait": 0.2, "compute": 0.6, "reduce": 0.1, "apply": 0.1},
                "lr": 0.001 / step,
                "schedule": step,
                "batch_size": 2 * len(members),
                "microbatches": len(members),
                "batches": [f"{(index * replicas + replica) * 0x9E3779B97F4A7C15 % 2**64:016x}"],
                "reads": [[replica, index, 0, replica]],
                "spans": [[0, 0, document, 9 * (index > 0), document + 1, 9, index > 0]],
                "deal": {"streams": replicas, "readers": replicas, "order": 0, "restarts": 0},
            }
            | ({"digest": "alike"} if step % 100 == 0 else {}),
        )
    if span.stop > steps:
        exited = {
            "outcome": "finished",
            "reason": "finished",
            "message": "",
            "job_over": True,
            "lineage": f"{steps:016x}",
        }
        yield steps, "run.exited", steps, exited
