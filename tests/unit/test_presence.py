"""What a probe finds out about a peer, over real connections."""

import contextlib

import pytest

from tests.harness import PATIENCE
from titan_elastic.job.peer_server import PeerServer
from titan_elastic.protocol.requests import Peer, Presence, Probe, Stage
from titan_elastic.runtime.presence import PresenceServer, probe


def at(round, stage=Stage.WORKING, incarnation="far"):
    return Presence(incarnation, round, stage, True, 0, 0, "", True, None)


@pytest.fixture
def new_server():
    with contextlib.ExitStack() as stack:
        yield lambda port=0: stack.enter_context(contextlib.closing(PeerServer("127.0.0.1", b"secret", port)))


def test_a_call_for_the_sync_counts_only_in_the_round_that_it_is_for(new_server):
    near, far = new_server(), new_server()
    presence = PresenceServer(far, at(3))
    for caller, round in (("late", 2), ("now", 3), ("", 3), ("early", 4)):
        probe(near, Probe([Peer("far", far.address, (round, Stage.DONE))], PATIENCE, caller=caller))
    assert presence.callers == {"now"}
    presence.publish(at(4))
    assert presence.callers == {"early"}
    presence.publish(at(5))
    assert not presence.callers
