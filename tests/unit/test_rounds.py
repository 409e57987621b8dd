"""How member states reach a leader, over real connections."""

import contextlib

from tests.harness import PATIENCE, wait_until
from titan_elastic.job.background import in_background
from titan_elastic.job.peer_server import PeerServer
from titan_elastic.protocol.members import MemberState
from titan_elastic.protocol.requests import Attend, Gather, Peer, Quorum
from titan_elastic.runtime import rounds


def test_a_guest_counts_only_while_it_reminds_the_leader_and_a_member_always(monkeypatch):
    monkeypatch.setattr(rounds, "GUEST_SILENCE_SECONDS", 0.3)
    with contextlib.closing(PeerServer("127.0.0.1", b"secret")) as server:
        guest, member, leader = (rounds.Rounds(server, PATIENCE, 5) for _ in range(3))  # The last one answers.
        answers = []
        for own, name in ((guest, "guest"), (member, "member")):
            state = MemberState(replica=0, incarnation=name, in_view=own is member)
            own.begin(request := Attend(Peer("leader", server.address), state))
            answers.append(in_background(lambda own=own, request=request: own.attend(request), name))

        def gathered():
            return {state.incarnation for state in leader.gather(Gather([], 0.0))}

        assert len(leader.gather(Gather(["guest", "member"], PATIENCE))) == 2
        wait_until(lambda: gathered() == {"member"}, "the guest's silence")
        wait_until(lambda: guest.remind() or gathered() == {"guest", "member"}, "its reminder")
        leader.announce(quorum := Quorum("name", []))
        assert [answer.result(PATIENCE) for answer in answers] == [quorum] * 2
        assert not gathered()
        guest.withdraw()
        member.withdraw()
