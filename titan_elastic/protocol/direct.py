"""Direct rounds: a view's leader gathers the member states, and announces them to all who came.

A replica that does not come is asked what it is doing, so nobody waits for one that is dead or has gone elsewhere.
"""

from collections.abc import Callable, Sequence

from titan_elastic.protocol.effects import Announce, Procedure, Withdraw
from titan_elastic.protocol.ledger import Ledger
from titan_elastic.protocol.members import MemberState
from titan_elastic.protocol.progress import fingerprint
from titan_elastic.protocol.requests import Attend, Failure, Gather, Peer, Presence, Probe, Quorum
from titan_elastic.protocol.views import View
from titan_elastic.protocol.waiting import ask, sleep, wait

JOIN_TIMEOUT_SECONDS = 60.0
"""How long a round waits for a replica that answers and does not come. The lighthouse waits as long."""
_GLANCE_SECONDS = 1.0
"""The least time that a peer gets to answer, however long it has been waited for already."""
_LAST_CALL_SECONDS = 3.0
_SPARE_SECONDS, _LONGEST_SPARE_SECONDS = 2.0, 30.0
"""How long a round waits for a spare that it needs, beyond a step's time, and at most."""
_SHORTEST_TICK_SECONDS, _USUAL_TICK_SECONDS, _LONGEST_TICK_SECONDS = 0.005, 0.2, 1.0


class DirectRound:
    """One attempt at a round. `meanwhile` runs now and then during its waits, and may end it with an exception."""

    def __init__(self, ledger: Ledger, state: MemberState, meanwhile: Callable[[], Procedure[None]]) -> None:
        assert ledger.view
        self._ledger = ledger
        self._view = ledger.view
        self._state = state
        self._meanwhile = meanwhile
        self._began = ledger.now
        self._suspects = ledger.waits.failed_wait_began is not None or bool(ledger.died_in_group)
        self._heard_at = dict.fromkeys(self._view.incarnations, ledger.waits.failed_wait_began or ledger.now)
        ledger.waits.failed_wait_began = None
        self._probe: Probe | None = None
        self._probed_at = ledger.now
        self._dead: set[str] = set()
        self._needs_audit = self._has_called_spares = False
        self._first_seen_in: dict[str, int] = {}
        """By incarnation, the round that a successor of the leader was in, when this spare first asked it."""
        self.absent = ledger.waits.absent = {}
        # After a first attempt has failed, each is short, so that the replicas' attempts soon begin from one leader.
        self._patience = 2 * ledger.liveness_timeout if ledger.waits.asks_lighthouse else JOIN_TIMEOUT_SECONDS

    def hold(self) -> Procedure[Quorum | None]:
        """Gives None if no leader is left that has a majority."""
        try:
            for candidate in self._view.states:
                if candidate.incarnation == self._state.incarnation:
                    return (yield from self._lead())
                found = yield from self._attend(candidate)
                if found or not (self._ledger.is_in_view or self._state.trails):
                    return found
            return None
        finally:
            self._ledger.waits.absent = {}

    def _attend(self, leader: MemberState) -> Procedure[Quorum | None]:
        ledger, request = self._ledger, Attend(Peer(leader.incarnation, leader.address), self._state)
        while leader.incarnation not in self.absent:
            reply = yield from wait(ledger, request, self._tick())
            if reply and isinstance(found := reply.result, Quorum):
                return found
            yield from self._look_for([leader])
            if reply and leader.incarnation not in self.absent:
                request = Attend(request.leader, self._state)
                yield from sleep(ledger, self._tick())
        ledger.notices.append(Withdraw())
        return None

    def _lead(self) -> Procedure[Quorum | None]:
        ledger, me = self._ledger, self._state
        missing = [state for state in self._view.states if state.incarnation != me.incarnation]
        while True:
            awaited = [state.incarnation for state in missing if state.incarnation not in self.absent]
            came = [me, *(yield from ask(ledger, Gather(awaited, self._tick())))]
            here = {state.incarnation for state in came}
            missing = [state for state in self._view.states if state.incarnation not in here]
            if pending := [state for state in missing if state.incarnation not in self.absent]:
                yield from self._look_for(pending)
            elif not ((yield from self._call_the_followers(came)) or (yield from self._call_the_spares(came))):
                break
        if not (self._view.is_majority(here, self._dead) and (yield from self._rule_out_former_views(here))):
            if self._view.is_majority(self.absent, self._dead):
                ledger.audited = None  # They may have gone on without it.
            return None
        found = Quorum(self._name_quorum(came, is_whole=not (missing or self._needs_audit)), came)
        ledger.notices.append(Announce(found))
        return found

    def _name_quorum(self, came: Sequence[MemberState], *, is_whole: bool) -> str:
        """Keeps the name unless a member is missing or a guest is new. A new name calls for an audit.

        A guest is not new for having missed another's arrival. Two that came in turns would cause audits for ever.
        """
        ledger, me = self._ledger, self._state
        known = ledger.led_quorums if ledger.led_quorums[-1:] == (me.quorum,) else (me.quorum,)
        if is_whole and all(state.quorum in known for state in came):
            return me.quorum
        ledger.led_quorums = (*(known if is_whole else ()), fingerprint(me.incarnation, me.round))
        return ledger.led_quorums[-1]

    def _rule_out_former_views(self, here: set[str]) -> Procedure[bool]:
        """Says whether too few still hold a former view to go on by it. Those who are absent are asked."""
        ledger, view = self._ledger, self._view
        if not (doubted := view.in_doubt(here, self._dead)):
            return True
        left = {state.incarnation: state.address for state in ledger.hearsay.met.values()}
        peers = [Peer(name, left[name]) for name in sorted(doubted) if name in left and name not in view.incarnations]
        if not peers:
            return False
        heard, refused = set(here), set()
        for (name, *_), seen in zip(peers, (yield from ask(ledger, Probe(peers, _GLANCE_SECONDS))), strict=True):
            if not isinstance(seen, Failure):
                if name not in seen.view and here.intersection(seen.view):  # Else it may follow those who went on.
                    heard.add(name)
            elif seen.kind == "dead":
                self._note_death(name)
                refused.add(name)
        if not (doubted := view.in_doubt(heard, self._dead)):
            return True
        # Half of a view, all dead by now, can have trained only by the lighthouse's word. An audit finds that out.
        ledger.audited, self._needs_audit = None, True
        return doubted <= refused and not view.was_majority(doubted, self._dead)

    def _call_the_followers(self, came: Sequence[MemberState]) -> Procedure[bool]:
        """Waits once for the followers, if the job ends. They would take their donors for dead, and found it again."""
        ledger = self._ledger
        if not (ledger.serving.expected and any(state.job_exit for state in came)):
            return False
        followers, ledger.serving.expected = list(ledger.serving.expected.values()), {}
        seconds = min(_LAST_CALL_SECONDS + ledger.usual_step_seconds, 0.8 * ledger.peer_timeout)
        yield from ask(ledger, Gather(followers, 0.0 if any(state.hurried for state in came) else seconds))
        return True

    def _call_the_spares(self, came: Sequence[MemberState]) -> Procedure[bool]:
        """Waits once for spares that are taking the last commit, if the next step lacks a member, or has a check."""
        ledger, known = self._ledger, self._ledger.serving.spares
        if self._has_called_spares or not known or any(state.ready or state.job_exit for state in came):
            return False
        here = {state.incarnation for state in came}
        able = sum(s.has_state and (s.in_view or s.incarnation in known) and not s.is_leaving for s in came)
        awaited = [Peer(name, seen.state.address) for name, seen in known.items() if name not in here]
        leaving = [state for state in came if state.is_leaving and state.in_view]
        # Those that leave go first if anyone stays, and the next round waits.
        room = ledger.rules.size.room_beside(able)
        if not room and (own := self._state.checking):
            lacks_a_checker = (own.is_due or own.is_owed) and len(awaited) == len(known)
            room = len(awaited) if own.rounds else int(lacks_a_checker)
        if not (awaited and room) or (leaving and able):
            return False
        self._has_called_spares, probe = True, Probe(awaited, _GLANCE_SECONDS)
        seconds = _SPARE_SECONDS + (0 if any(state.hurried for state in leaving) else ledger.usual_step_seconds)
        began, names, arrived = ledger.now, {peer.incarnation for peer in awaited}, set[str]()
        while len(arrived) < min(room, len(names)) and ledger.now < began + min(seconds, _LONGEST_SPARE_SECONDS):
            tick = min(_SHORTEST_TICK_SECONDS + (ledger.now - began) / 4, _USUAL_TICK_SECONDS)
            gathered = yield from ask(ledger, Gather(sorted(names), tick))
            arrived = names.intersection(state.incarnation for state in gathered)
            if reply := (yield from wait(ledger, probe, 0.0)):
                found = zip(probe.peers, reply.result, strict=True)
                names -= {peer.incarnation for peer, seen in found if isinstance(seen, Failure)} - arrived
                probe = Probe(awaited, _GLANCE_SECONDS)
        if len(arrived) < room:
            ledger.serving.spares = {name: seen for name, seen in known.items() if name in here | arrived}
        return True

    def _tick(self) -> float:
        """Gives the time until the next look at the absent, which is short while that may soon show a death."""
        first = _SHORTEST_TICK_SECONDS if self._suspects or self._probe else _USUAL_TICK_SECONDS
        since = self._probed_at if self._probe else self._began
        return min(first + (self._ledger.now - since) / 4, _LONGEST_TICK_SECONDS)

    def _look_for(self, states: Sequence[MemberState]) -> Procedure[None]:
        """Probes those that have not come, with hardly a wait for the answers, and notes who never will."""
        ledger, names = self._ledger, {state.incarnation for state in states}
        yield from self._meanwhile()
        if not (self._probe and names.intersection(peer.incarnation for peer in self._probe.peers)):
            self._probed_at = ledger.now
            silence = ledger.now - max(self._heard_at[name] for name in names)
            self._probe = Probe(
                [Peer(state.incarnation, state.address) for state in states],
                timeout=max(ledger.peer_timeout - silence, _GLANCE_SECONDS),
                reach=max(ledger.liveness_timeout - silence, _GLANCE_SECONDS),
            )
        if not (reply := (yield from wait(ledger, self._probe, _SHORTEST_TICK_SECONDS))):
            return
        peers, self._probe = self._probe.peers, None
        for (name, *_), seen in zip(peers, reply.result, strict=True):
            judge = self._judge_failure if isinstance(seen, Failure) else self._judge_presence
            if name in names and (reason := judge(name, seen)):
                self.absent[name] = reason

    def _judge_failure(self, name: str, failure: Failure) -> str | None:
        ledger = self._ledger
        if failure.kind != "dead":
            if ledger.now < self._heard_at[name] + ledger.liveness_timeout:
                return None
            if failure.kind == "unreachable":  # If it comes to the lighthouse, the link is to blame.
                ledger.links.found_cut(self._view.states, {name: failure.message}, ledger.now)
            return failure.message
        self._note_death(name)
        return "it died"

    def _note_death(self, name: str) -> None:
        ledger = self._ledger
        # One that had the time to give this replica up may have trained on before it died. That is no proof.
        if name in ledger.died_in_group or ledger.now < self._view.formed_at + ledger.liveness_timeout:
            ledger.died_in_group.add(name)
            self._dead.add(name)

    def _judge_presence(self, name: str, seen: Presence) -> str | None:
        ledger, me = self._ledger, self._state.incarnation
        self._heard_at[name] = ledger.now
        if seen.asks_lighthouse and not ledger.waits.asks_lighthouse:
            return "it has turned to the lighthouse"
        if me in seen.passed_over:
            return "it cannot reach this replica"
        if me in seen.view and ledger.is_in_view:
            late = ledger.now > self._began + self._patience
            return "it answers, and does not come to the round" if late else None
        if self._may_succeed_the_leader(name, seen):
            return None
        if seen.view[:1] != (name,) or not self._would_follow(name):
            return "it has gone on with others"
        if ledger.is_in_view:
            leader = next(state for state in self._view.states if state.incarnation == name)
            ledger.view, ledger.audited = View((leader,), frozenset(seen.view), ledger.now), None
        return None

    def _may_succeed_the_leader(self, name: str, seen: Presence) -> bool:
        """Whether a spare should wait at a member that has yet to find out that those before it are gone."""
        if self._ledger.is_in_view or not self._state.trails:
            return False
        is_next = next((each for each in seen.view if each not in self.absent), None) == name
        return is_next and seen.round <= self._first_seen_in.setdefault(name, seen.round) + 1

    def _would_follow(self, name: str) -> bool:
        """Whether that replica comes before this one in the order of leaders, so that this one may be its guest."""
        order = (*self._view.incarnations, self._state.incarnation)
        return order.index(name) < order.index(self._state.incarnation)
