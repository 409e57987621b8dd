"""Checks guarantee 3: where state came from, and what became of the branches that were given up."""

import bisect
import itertools

from titan_elastic.history import events
from titan_elastic.history.commits import Commit, Moment, Tree
from titan_elastic.history.folders import known_part
from titan_elastic.history.verdict import Verdict


def origins(tree: Tree) -> dict[str, int]:
    """Gives the step of each lineage that a run may begin with: fresh weights, or what its initial load gave."""
    steps = {event["lineage"]: 0 for event in tree.named(events.REPLICA_STARTED)}
    return steps | {e["lineage"]: e["step"] for e in tree.named(events.CHECKPOINT_LOADED) if e.get("initial")}


def check_progress(tree: Tree, surviving: list[Commit], verdict: Verdict) -> None:
    loads, heals = tree.named(events.CHECKPOINT_LOADED), tree.named(events.REPLICA_HEALED)
    steps = origins(tree)
    for event in [*heals, *loads, *tree.named(events.SPARE_PROMOTED)]:
        if commit := tree.commits.get(event["lineage"]):
            steps[commit.lineage] = commit.step
        what = f"replica {event.get('replica')} took step {event['step']} by {event['event']}"
        if event["lineage"] not in steps:
            verdict.doubted(3, f"{what}, and the history has no commit of that state")
        elif steps[event["lineage"]] != event["step"]:
            verdict.violated(3, f"{what}, with the state of step {steps[event['lineage']]}")
    for commit in tree.commits.values():
        if commit.parent not in tree.commits and commit.parent not in steps:
            verdict.doubted(3, f"step {commit.step} builds on a state that is not in the history")

    rollbacks = tree.moments(events.RUN_ROLLED_BACK)
    healed_to = {str(event.get("replaced")): event["step"] for event in heals}
    for tip in tree.tips:
        commits = list(itertools.takewhile(lambda commit: not commit.survives, tree.ancestry(tip)))
        # A step that no rank 0 recorded was cut short by a kill, and the job never knew of it.
        commits = commits if tip.writers else commits[1:]
        # One step is an orphan: a replica committed it, the others rejected it, and that replica died.
        if len(commits) > 1:
            branch = _Branch(tree, surviving, commits[::-1], healed_to)
            (branch.judge_by_folder if tree.has_several_folders else branch.judge)(rollbacks, verdict)
    verdict.evidence[3] = f"{sum(e.get('rank') == 0 for e in heals)} heals, {len(rollbacks)} rollbacks"
    if tree.unrecorded:
        count = sum(commit.steps for commits in tree.unrecorded for commit in commits)
        ranges = ", ".join(f"{each[0].step - each[0].steps + 1} to {each[-1].step}" for each in tree.unrecorded[:5])
        verdict.evidence[3] += f", {count} steps lost that the folders of those who went on did not show: {ranges}"


class _Branch:
    """Commits that did not survive, from the fork to the tip."""

    def __init__(self, tree: Tree, surviving: list[Commit], commits: list[Commit], healed_to: dict[str, int]) -> None:
        """`healed_to` gives, by lineage, the step that a holder of that state took in its place."""
        self._tree = tree
        self._surviving = surviving
        self._commits = commits
        self._heals = healed_to
        self._healed_to = healed_to.get(commits[-1].lineage)
        self._tip = tip = commits[-1]
        self._fork = commits[0].step - commits[0].steps
        self._fenced = tip.generation < surviving[-1].generation
        first, last = (bisect.bisect_left(surviving, s, key=lambda c: c.step) for s in (self._fork + 1, tip.step))
        self._rivals = surviving[first:last]
        """The surviving commits after the fork, of steps before the tip's."""

    def judge(self, rollbacks: list[Moment], verdict: Verdict) -> None:
        if any(map(self._is_reported_by, rollbacks)):
            return
        steps = f"steps {self._commits[0].step} to {self._tip.step}"
        if self._went_back():
            verdict.lacks_a_line(3, f"{steps} were lost, and no run.rolled_back says so")
        elif not self._fenced and self._healed_to is None and self._is_older_than_a_rival():
            # Replicas that were apart have left no order but that of their clocks, which proves nothing.
            verdict.doubted(3, f"{steps} were lost with no run.rolled_back, and by the clocks they were ahead")

    def judge_by_folder(self, rollbacks: list[Moment], verdict: Verdict) -> None:
        """Judges the part of the branch that the job knew of, and notes the rest in the tree as lost."""
        tree, tip = self._tree, self._tip
        # A holder that heals is in the quorum, so the job knows of all that it gives up.
        met = self._healed_back() and not self._fenced
        known = self._commits if met else known_part(tree, self._commits, self._rivals)
        if len(known) > 1:
            _Branch(tree, self._surviving, known, self._heals).judge(rollbacks, verdict)
        # Where the job was founded again in a generation that is no higher, only the clocks show that it went back.
        if not (self._went_back() or (not self._refounded() and self._is_older_than_a_rival())):
            return
        counted = [
            range(each.event["step"] + 1, each.event["from_step"] + 1)
            for each in rollbacks
            if (each.event["step"] <= self._fork or each.event["from_step"] == tip.step) and not self._precedes(each)
        ]
        noted = {commit.lineage for commits in tree.unrecorded for commit in commits}
        rest = (commit for commit in self._commits[len(known) * (len(known) > 1) :] if commit.lineage not in noted)
        if unrecorded := [commit for commit in rest if not any(commit.step in steps for steps in counted)]:
            tree.unrecorded.append(unrecorded)

    def _precedes(self, rollback: Moment) -> bool:
        """Says whether a rollback came before the branch, by its lineage or else by the clocks."""
        return self._tree.leads_to(rollback.next_commit, self._tip) or rollback.event["time"] < self._commits[0].time

    def _refounded(self) -> Commit | None:
        return next((commit for commit in self._rivals if commit.generation > self._tip.generation), None)

    def _healed_back(self) -> bool:
        return self._healed_to is not None and self._healed_to < self._tip.step - self._tip.steps

    def _went_back(self) -> bool:
        if refounded := self._refounded():
            return not self._woke_after(refounded)
        return self._healed_back() or any(map(self._was_committed_after_the_tip, self._rivals))

    def _is_older_than_a_rival(self) -> bool:
        return any(commit.time > self._tip.time for commit in self._rivals)

    def _is_reported_by(self, rollback: Moment) -> bool:
        step, from_step = rollback.event["step"], rollback.event["from_step"]
        if step >= self._tip.step or self._tree.leads_to(rollback.next_commit, self._tip):
            return False
        if rollback.next_commit and rollback.next_commit.generation < self._tip.generation:
            return False  # The rollback came before the branch.
        if self._fenced or self._healed_to is not None:  # It may have gone on since the rollback.
            return bool(from_step > self._fork or step == self._fork)
        return bool(from_step >= self._tip.step)

    def _was_committed_after_the_tip(self, rival: Commit) -> bool:
        """Says whether one replica committed both, and nothing shows that the rival came first."""
        tree, tip = self._tree, self._tip
        if not rival.writers & tip.writers or rival.generation < tip.generation:
            return False
        holders, others = (
            {log: at for log in tree.leaders.values() for at, each in enumerate(log.commits) if each is commit}
            for commit in (tip, rival)
        )
        return not any(
            others.get(log, at) < at or not others.keys().isdisjoint(tree.predecessors(log))
            for log, at in holders.items()
        )

    def _woke_after(self, refounded: Commit) -> bool:
        """Says whether the branch had nothing to lose when the job was founded again, and went on from a freeze.

        Only clocks show that, so a holder must also have lived to heal or to exit.
        """
        tree, tip = self._tree, self._tip
        exits = (each for each in tree.moments(events.RUN_EXITED, events.REPLICA_REFUSED) if each.last_commit is tip)
        loads = (
            event["time"] for event in tree.named(events.CHECKPOINT_LOADED) if event["lineage"] == refounded.parent
        )
        founded = max((time for time in loads if time <= refounded.time), default=refounded.time)
        lived = self._healed_to is not None or next(exits, None) is not None
        return lived and all(commit.time > founded for commit in self._commits if commit.step >= refounded.step)
