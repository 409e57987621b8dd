"""The last lines of a launch: what failed, what it cost, and the verdict."""

from titan_elastic.history import events
from titan_elastic.history.commits import Commit, Tree
from titan_elastic.history.events import Event
from titan_elastic.history.verdict import Verdict
from titan_elastic.observe.narration import describe_streams

_MOST_INCIDENTS = 10


def summarize(tree: Tree, verdict: Verdict, since: float) -> list[str]:
    run = tree.surviving()
    recent = [commit for commit in run if commit.time >= since]
    lines = []
    if recent:
        first, last = recent[0], recent[-1]
        lines.append(
            f"Trained:  steps {first.step} to {last.step}; the loss went from {first.loss:.3f} to {last.loss:.3f}"
        )
        digests = (last.digests or {}).values()
        if digests and all(len(d) == len(last.members) > 1 and len(set(d.values())) == 1 for d in digests):
            lines.append(f"State:    bit-identical in replicas {', '.join(map(str, last.members))} at step {last.step}")
    incidents = _incidents(tree, since)
    for event in incidents[:_MOST_INCIDENTS]:
        lines += _describe(event, recent)
    if len(incidents) > _MOST_INCIDENTS:
        lines.append(f"          and {len(incidents) - _MOST_INCIDENTS} more incidents")
    if recent:
        lost = sum(event["steps"] for event in tree.named(events.RUN_ROLLED_BACK) if event["time"] >= since)
        lines.append(f"Lost:     {lost} committed steps")
        if read := tree.named(events.DATA_READ):
            lines.append(f"Data:     {describe_streams(read[-1]['streams'])}")
    findings = [finding for found in (verdict.violations or verdict.doubts).values() for finding in found]
    return [*lines, f"Verify:   {verdict.word}{f' ({findings[0]})' if findings else ''}"]


def _incidents(tree: Tree, since: float) -> list[Event]:
    """The faults that were injected, and the drops that none of them explains."""
    faults = [event for event in tree.named(events.FAULT_INJECTED) if event["time"] >= since]
    drops = {e["subject_incarnation"]: e for e in tree.named(events.REPLICA_DROPPED) if e["time"] >= since}.values()
    explained = {(fault.get("replica"), fault["step"] + offset) for fault in faults for offset in (-1, 0)}
    return sorted([*faults, *(e for e in drops if (e["subject"], e["step"]) not in explained)], key=lambda e: e["time"])


def _describe(event: Event, run: list[Commit]) -> list[str]:
    victim = event.get("subject", event.get("replica"))
    who = "the lighthouse" if victim is None else f"replica {victim}"
    what = f"{event['kind']} in step {event['step']}" if "kind" in event else f"dropped after step {event['step']}"
    later = [commit for commit in run if commit.time > event["time"]]
    if not later:
        return [f"Failed:   {who}, {what}; no step followed"]
    cost = f"the next step committed {later[0].time - event['time']:.2f} s later"
    away = next((index for index, commit in enumerate(later[:3]) if victim not in commit.members), None)
    if away is not None and victim is not None:
        back = next((commit for commit in later[away:] if victim in commit.members), None)
        if back:
            missed, seconds = back.step - later[away].step, back.time - event["time"]
            cost += f"; replica {victim} missed {missed} steps and was back after {seconds:.1f} s"
        else:
            cost += f"; replica {victim} did not come back"
    return [f"Failed:   {who}, {what}", f"Cost:     {cost}"]
