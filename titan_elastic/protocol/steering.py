"""Has the members agree on an operator's commands.

It takes two rounds. In the first, a replica shows a *proposal*, and all accept it or all refuse it. The second shows
that every holder has it. Only then is it recorded and answered, and only then does anything else happen.
"""

from collections.abc import Sequence

from titan_elastic.config.live import LIVE_KEYS, MIX, SIZE, Value, weights_in
from titan_elastic.history import events
from titan_elastic.protocol import resizing
from titan_elastic.protocol.commands import RUN, SAVE, Command, Commands, drain_key, latest_on, merged, of_settings
from titan_elastic.protocol.effects import Answer, NoteCommands, NoteIdle, Procedure
from titan_elastic.protocol.ledger import Ledger
from titan_elastic.protocol.members import MemberState
from titan_elastic.protocol.outside import ROSTER_SECONDS
from titan_elastic.protocol.plans import Plan, Rules
from titan_elastic.protocol.requests import Failure, ReadCommands
from titan_elastic.protocol.waiting import ask, sleep

_IDLE_SECONDS, _NOTE_IDLE_SECONDS = 0.2, 1.0


def take_in(ledger: Ledger, present: Sequence[MemberState]) -> None:
    """Takes the commands that anyone in a round knows of. The plan then rests on the same rules everywhere."""
    if any(state.has_state for state in present):
        known = merged(state.commands if state.has_state else _without_edits(state.commands) for state in present)
    else:
        known = merged(tuple(each for each in s.commands if _holds_at_a_founding(each, s, present)) for s in present)
        known = merged([known, _changed_by_a_launch(known, present)])
    if not ledger.steering.heard and not (ledger.setup.restarted or ledger.setup.job):
        ledger.steering.before_its_launch |= {command.id for command in known}  # Its run folder is new.
    ledger.steering.heard = True
    ledger.obey(known)


def decide(ledger: Ledger, present: Sequence[MemberState], plan: Plan) -> Plan:
    """Gives the plan, or one that does nothing but ask for another round, if the holders' commands have changed."""
    known = ledger.commands
    if not (known or any(state.proposals for state in present)):
        return _another_round(plan) if resizing.send_outsiders_away(ledger, present, plan) else plan
    holders = [state for state in plan.holders or present if state.has_state]
    if any(state.commands != known for state in holders):
        # One that only an outsider knew of takes effect now, and not when that accepted it.
        theirs = {command.id for state in holders for command in state.commands}
        step = max(state.step for state in holders)
        ledger.obey(tuple(each if each.id in theirs else each._replace(step=step) for each in known))
        return _another_round(plan)
    is_busy = plan.action == "judge" or (plan.action == "train" and any(map(_has_work_to_commit, plan.busy)))
    if plan.audited and not is_busy:
        _judge_proposals(ledger, present, plan)
    if resizing.send_outsiders_away(ledger, present, plan) or ledger.commands != known:
        return _another_round(plan)
    _confirm(ledger, has_holders=bool(holders))
    if plan.audited and ledger.me in holders and ledger.progress.live_settings != of_settings(known):
        ledger.adopt()  # So that checkpoints and followers get them.
    return plan


def read_stored(ledger: Ledger) -> Procedure[bool]:
    """Takes the commands that others have left in the run folder. Says whether any was new."""
    before, stored = ledger.commands, (yield from ask(ledger, ReadCommands(), ROSTER_SECONDS))
    if not isinstance(stored, Failure):
        stored = ledger.steering.read = _without_edits(stored) if ledger.has_state else stored
        ids, step = {command.id for command in before}, ledger.progress.step
        ledger.obey(merged([before, tuple(c._replace(step=max(c.step, step)) for c in stored if c.id not in ids)]))
    return ledger.commands != before


def stay_paused(ledger: Ledger) -> Procedure[None]:
    """Passes the time until the next round. The roster shows a sign of life, so that no minority takes the job over."""
    if ledger.now >= ledger.steering.noted_idle_at + _NOTE_IDLE_SECONDS:
        ledger.steering.noted_idle_at = ledger.now
        ledger.notices.append(NoteIdle(ledger.round))
    yield from sleep(ledger, _IDLE_SECONDS)


def _has_work_to_commit(state: MemberState) -> bool:
    """A command would void it: a finished sync interval, or a step that waits for its cross-check."""
    return state.ready or bool(state.checking and state.checking.rounds and not state.rejections)


def _without_edits(commands: Commands) -> Commands:
    """An edit counts only if the job is founded with it. A replica that starts cut off takes itself for a launch."""
    return tuple(command for command in commands if not command.is_an_edit)


def _holds_at_a_founding(command: Command, state: MemberState, present: Sequence[MemberState]) -> bool:
    """Drops an edit that a replica found in a round of its own, once it meets one whose file says otherwise."""
    if not command.is_an_edit or command.id not in state.unconfirmed:
        return True
    return all(each.in_file[LIVE_KEYS.index(command.key)] == command.value for each in present)


def _changed_by_a_launch(known: Commands, present: Sequence[MemberState]) -> Commands:
    """Ends a stop, and lets a value that was edited in the config file since beat the one that was set live."""
    changes, run = [], latest_on(known, RUN)
    older = {name for state in present for name in state.launched_after}
    if run.value == "stop" and run.id in older:
        changes.append(run.followed_by("resume", run.step))
    for command in of_settings(known):
        in_files = {state.in_file[LIVE_KEYS.index(command.key)] for state in present}
        if command.id in older and len(in_files) == 1 and (value := in_files.pop()) != command.instead_of:
            changes.append(command.followed_by(value, command.step)._replace(instead_of=value))
    return tuple(changes)


def _another_round(plan: Plan) -> Plan:
    return Plan(
        "command",
        holders=plan.holders,
        followers=plan.followers,
        spares=plan.spares,
        surplus=plan.surplus,
        saved=plan.saved,
        audited=plan.audited,
    )


def _judge_proposals(ledger: Ledger, present: Sequence[MemberState], plan: Plan) -> None:
    """Accepts one command at most, so that the next is judged by the states that follow from it."""
    step = plan.holders[0].step
    for state in present:
        drain = latest_on(ledger.commands, drain_key(state.replica))
        if drain.value and drain.id in state.launched_after:
            ledger.obey(merged([ledger.commands, (drain.followed_by(None, step),)]))
            return
    proposals = {proposal.id: (proposal, state) for state in present for proposal in state.proposals}
    for _, (proposal, receiver) in sorted(proposals.items()):
        if (before := latest_on(ledger.commands, proposal.key)).id == proposal.id:
            continue
        # The files may differ once a value was set live, so the one that the job was launched with counts.
        in_file = receiver.in_file[LIVE_KEYS.index(proposal.key)] if proposal.key in LIVE_KEYS else None
        in_file = before.instead_of if before.id else in_file
        reason = _reason_to_refuse(proposal, before, plan, ledger.rules)
        if proposal.key == SIZE:
            reason = reason or resizing.reason_to_refuse(ledger, int(proposal.value or 0), plan)
        elif proposal.drained is not None:
            reason = reason or resizing.reason_not_to_drain(ledger.rules, proposal.drained, present, plan)
        if resizing.awaits_a_spare(reason, present, plan):
            continue
        if reason := reason or (_misfit_of_weights(proposal.value, plan) if proposal.key == MIX else ""):
            ledger.notices.append(Answer(proposal.id, step, reason))
        elif not any(state.saving and _waits_for_save(proposal, state) for state in plan.holders):
            ledger.obey(merged([ledger.commands, (proposal._replace(step=step, instead_of=in_file),)]))
            return


def _waits_for_save(proposal: Command, writer: MemberState) -> bool:
    """A smaller size may send the writer away, or make it a spare."""
    return proposal.key == SAVE or (proposal.key == SIZE and writer.replica >= int(proposal.value or 0))


def _reason_to_refuse(proposal: Command, before: Command, plan: Plan, rules: Rules) -> str:
    step = plan.holders[0].step
    if before.version >= proposal.version:
        return f"`{before.text}` was given at the same time, and is what holds"
    if plan.final or any(state.job_exit for state in plan.holders):
        return f"the job is ending, at step {step}"
    if rules.interval is None and (proposal.key in (SAVE, "checkpoint.interval") or proposal.value == "stop"):
        return "it needs checkpoints, and checkpoint.enable is false"
    if proposal.key == SAVE and not step:
        return "the job has yet to take a step"
    if proposal.key == "training.steps" and int(proposal.value or 0) <= step:
        return f"the job is at step {step} already. To end it here, use `stop`"
    return ""


def _misfit_of_weights(value: Value | None, plan: Plan) -> str:
    weights = weights_in(value or "")
    for in_file in (weights_in(state.in_file[LIVE_KEYS.index(MIX)]) for state in plan.holders):
        if len(in_file) != len(weights):
            return f"{MIX} has {len(in_file)} sources"
        if any(weight and not configured for weight, configured in zip(weights, in_file, strict=True)):
            return "a source whose weight is 0 in the config file can only join at a launch"
    return ""


def _confirm(ledger: Ledger, *, has_holders: bool) -> None:
    """Stores, records and answers the commands that every holder has."""
    steering, known = ledger.steering, ledger.commands
    if steering.confirmed != known and (has_holders or not ledger.unconfirmed_edits):
        ledger.notices.append(NoteCommands(known))
        told = {command.id for command in steering.confirmed}
        for command in sorted(known, key=lambda command: (command.step, command.id)):
            if command.id not in told:
                _record(ledger, command)
        steering.confirmed = known
    for proposal in steering.proposals if has_holders else ():
        if (command := latest_on(known, proposal.key)).id == proposal.id:
            ledger.notices.append(Answer(command.id, command.step))


def _record(ledger: Ledger, command: Command) -> None:
    earlier = any(command.id == each.id for each in ledger.setup.commands)
    value = None if command.value == command.instead_of else command.value
    if not earlier or (command.key != SAVE and value not in (None, "resume")):
        fields = {"id": command.id, "step": command.step, "command": command.text, "key": command.key, "value": value}
        fields |= {"size": ledger.rules.size.most} if command.key == SIZE else {}
        ledger.record(events.COMMAND_AGREED, 0, **fields | ({"earlier": True} if earlier else {}))
