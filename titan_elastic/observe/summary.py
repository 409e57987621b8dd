"""The last lines of a launch: what failed, what it cost, and the verdict."""

from titan_elastic.history import events
from titan_elastic.history.commits import Tree
from titan_elastic.history.incidents import Incident, find_incidents
from titan_elastic.history.standby import find_standbys
from titan_elastic.history.verdict import Verdict
from titan_elastic.observe import tables
from titan_elastic.observe.narration import describe_data
from titan_elastic.observe.unsaved import find_unsaved
from titan_elastic.protocol.faults import OF_STORAGE

_MOST_INCIDENTS = 10
_MOST_SIZES = 6


def summarize(tree: Tree, verdict: Verdict, since: float) -> list[str]:
    run = tree.surviving()
    recent = [commit for commit in run if commit.time >= since]
    lines = []
    if recent:
        first, last = recent[0], recent[-1]
        steps = f"steps {first.step - first.steps + 1} to {last.step}"
        lines.append(f"Trained:  {steps}; the loss went from {first.loss:.3f} to {last.loss:.3f}")
        digests = (last.digests or {}).values()
        if digests and all(len(d) == len(last.members) > 1 and len(set(d.values())) == 1 for d in digests):
            lines.append(f"State:    bit-identical in replicas {', '.join(map(str, last.members))} at step {last.step}")
        lines += _describe_group(tree, since)
    incidents = [i for i in find_incidents(tree) if i.time >= since and (i.injected or i.kind == "dropped")]
    for incident in incidents[:_MOST_INCIDENTS]:
        lines += _describe(incident)
    if len(incidents) > _MOST_INCIDENTS:
        lines.append(f"          and {len(incidents) - _MOST_INCIDENTS} more incidents")
    if recent or any(commit.time >= since for commit in tree.commits.values()):
        lost = sum(event["steps"] for event in tree.named(events.RUN_ROLLED_BACK) if event["time"] >= since)
        if (unsaved := find_unsaved(tree, verdict)) and unsaved.lost:
            lines.append(f"Lost:     {lost + unsaved.steps} committed steps ({unsaved})")
        else:
            lines.append(f"Lost:     {lost} committed steps")
        if read := tree.named(events.DATA_READ):
            lines.append(f"Data:     {describe_data(read[-1])}")
    findings = [finding for found in (verdict.violations or verdict.doubts).values() for finding in found]
    return [*lines, f"Verify:   {verdict.word}{f' ({findings[0]})' if findings else ''}"]


def _describe_group(tree: Tree, since: float) -> list[str]:
    """Gives a line on the sizes, if they changed, and one on the spares, if there were any."""
    lines, sizes = [], tables.sizes(tree)
    if changes := [f"{each['size']} from step {each['step']}" for each in sizes[1:] if each["time"] >= since]:
        shown = changes[-_MOST_SIZES:]
        lines.append(f"Size:     {sizes[-len(shown) - 1]['size']}, then {', '.join(shown)}")
    if standbys := [each for each in find_standbys(tree) if each.start >= since]:
        spares = sorted({each.replica for each in standbys})
        short = [each.short_steps for each in standbys if each.short_steps is not None]
        who = f"replica{'s' * (len(spares) > 1)} {', '.join(map(str, spares))}"
        cost = f"{len(short)} takeover{'s' * (len(short) > 1)}, {sum(short)} short steps" if short else "no takeover"
        lines.append(f"Spares:   {who} stood by; {cost}")
    return lines


def _describe(incident: Incident) -> list[str]:
    victim = incident.replica
    who = "the lighthouse" if victim is None else f"replica {victim}"
    if incident.injected in OF_STORAGE and incident.kind == "fault":
        who = f"the storage of {'every replica' if victim is None else who}"
    what = f"{incident.injected or ('evicted' if incident.evicted else 'dropped')} in step {incident.step}"
    if incident.stall_seconds is None:
        return [f"Failed:   {who}, {what}; no step followed"]
    cost = f"the next step committed {incident.stall_seconds:.2f} s later"
    if incident.away_seconds is not None and incident.successor != victim:
        how = "the job shrank" if incident.successor is None else f"replica {incident.successor} took over"
        cost += f"; {how} after {incident.away_seconds:.1f} s and {incident.missed_steps} short steps"
    elif incident.away_seconds is not None:
        cost += (
            f"; replica {victim} missed {incident.missed_steps} steps and was back after {incident.away_seconds:.1f} s"
        )
    elif incident.kind in ("dropped", "left"):
        cost += f"; replica {victim} did not come back"
    return [f"Failed:   {who}, {what}", f"Cost:     {cost}"]
