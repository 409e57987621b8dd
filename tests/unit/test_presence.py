"""What a probe finds out about a peer, over real connections."""

import contextlib
import socket
import threading
import time

import msgspec
import pytest

from tests.harness import PATIENCE, free_port, wait_until
from titan_elastic.job.background import in_background
from titan_elastic.job.peer_server import PeerServer, hang_up, send_json
from titan_elastic.protocol.requests import Failure, Peer, Presence, Probe, Stage
from titan_elastic.runtime import presence as presence_module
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


class Far:
    """A peer that lists the connections on which it was asked, and that can stop answering."""

    def __init__(self, server):
        self.server, self.presence, self.connections = server, PresenceServer(server, at(1)), []
        self.awake = threading.Event()
        self.awake.set()
        serve, answer = server.handlers["presence"], self.presence._answer
        server.handlers["presence"] = lambda link, request: (self.connections.append(link), serve(link, request))
        self.presence._answer = lambda request: (answer(request), self.awake.wait(PATIENCE))[0]

    def ask(self, near, until=(0, Stage.ASKING), hold=0.01, **more):
        request = Probe([Peer("far", self.server.address, until)], **{"timeout": PATIENCE, "hold": hold} | more)
        return probe(near, request)[0]


@pytest.fixture
def asked_once(new_server):
    """A server, and a peer on a fixed port to which it keeps a connection."""
    near, far = new_server(), Far(new_server(free_port()))
    assert far.ask(near, reach=5).round == 1
    yield near, far
    far.awake.set()


def kept_by(server):
    return [channel.connection for channel in presence_module._KEPT[server]._idle]


def test_waits_share_one_connection_which_is_silent_between_them(asked_once):
    near, far = asked_once
    waiting = in_background(lambda: far.ask(near, (2, Stage.DONE), PATIENCE, caller="near"), "wait")
    far.presence.publish(at(2))
    wait_until(lambda: far.presence.callers == {"near"}, "the question")
    far.presence.publish(at(2, Stage.DONE))
    assert waiting.result(PATIENCE).stage == Stage.DONE and len(far.connections) == 1
    assert [each.getsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE) for each in kept_by(near)] == [0]


def test_a_probe_with_no_hold_always_dials(asked_once):
    near, far = asked_once
    assert far.ask(near, hold=0).round == 1 and len(far.connections) == 2 and len(kept_by(near)) == 1


def test_a_broken_connection_is_no_verdict(asked_once):
    near, far = asked_once
    hang_up(far.connections[0])
    assert far.ask(near).round == 1 and len(far.connections) == 2


def test_a_connection_that_loses_everything_is_no_verdict(asked_once, monkeypatch):
    near, far = asked_once
    monkeypatch.setattr(presence_module, "_LATE_SECONDS", 0.05)
    monkeypatch.setattr(next(iter(presence_module._KEPT[near]._idle)), "send", lambda message: None)
    assert far.ask(near).round == 1 and len(far.connections) == 2


@pytest.mark.parametrize("succeeded", [False, True])
def test_a_peer_that_is_gone_is_dead_whether_or_not_another_has_its_port(asked_once, new_server, succeeded):
    near, far = asked_once
    far.server.close()
    if succeeded:
        Far(new_server(int(far.server.address.partition("/")[0].rpartition(":")[2])))
    assert far.ask(near).kind == "dead" and not kept_by(near)


def test_a_silent_host_is_unreachable_within_the_reach_of_the_whole_probe(asked_once, monkeypatch):
    near, far = asked_once
    allowed = []

    def time_out(address, seconds, source):
        allowed.append(seconds)
        raise TimeoutError("timed out")

    far.awake.clear()
    monkeypatch.setattr(socket, "create_connection", time_out)
    assert far.ask(near, reach=0.2).kind == "unreachable" and allowed == [pytest.approx(0.1, abs=0.01)]


def test_a_frozen_peer_gets_the_whole_timeout_and_its_late_answers_are_never_read(asked_once):
    near, far = asked_once
    far.awake.clear()
    began, seen = time.monotonic(), far.ask(near, timeout=0.3)
    assert isinstance(seen, Failure) and seen.kind == "peer" and time.monotonic() > began + 0.3
    far.presence.publish(at(2))
    far.awake.set()
    assert far.ask(near).round == 2


def test_both_ends_close_a_connection_that_stays_idle(new_server, monkeypatch):
    monkeypatch.setattr(presence_module, "_KEPT_SECONDS", 0.02)
    near, far, other = new_server(), Far(new_server()), Far(new_server())
    far.ask(near)
    (kept,) = kept_by(near)
    wait_until(lambda: far.connections[0].fileno() < 0, "the end of the server's thread")
    wait_until(lambda: other.ask(near) and kept.fileno() < 0, "a later probe to close it")


def test_a_release_that_takes_one_question_a_connection_can_ask_and_be_asked(asked_once):
    near, far = asked_once
    assert near.ask(far.server.address, {"op": "presence", "until": [0, 0], "hold": 0}, PATIENCE)["round"] == 1
    far.server.handlers["presence"] = lambda connection, _: send_json(connection, msgspec.to_builtins(at(7)))
    hang_up(far.connections[0])
    assert [far.ask(near).round for _ in range(2)] == [7, 7]
