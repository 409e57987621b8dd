"""The small messages between members, over real connections."""

import contextlib
import json
import random
import socket
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.harness import PATIENCE
from titan_elastic.job.background import in_background
from titan_elastic.job.peer_server import PeerServer
from titan_elastic.runtime.channel import Channel
from titan_elastic.runtime.mesh import MeshServer


@pytest.fixture
def members():
    """Makes so many members, and gives the call by which one of them joins a group."""
    with contextlib.ExitStack() as stack:

        def make(size):
            servers = [stack.enter_context(contextlib.closing(PeerServer("127.0.0.1", b"secret"))) for _ in range(size)]
            meshes, addresses = [MeshServer(each, PATIENCE) for each in servers], [each.address for each in servers]
            return lambda n, group="a": stack.enter_context(contextlib.closing(meshes[n].join(group, n, addresses)))

        yield make


@pytest.mark.parametrize("size", [1, 2, 3, 5])
def test_all_members_get_all_messages_in_their_order_whatever_the_lengths(members, size):
    join, data = members(size), [random.Random(n).randbytes(n * 1000) for n in range(size)]

    def member(n):
        mesh = join(n)
        return [(json.loads(b"[%b]" % mesh.swap(b"%d" % (n * step))), mesh.gather(data[n])) for step in range(3)]

    with ThreadPoolExecutor(size) as pool:
        found = list(pool.map(member, reversed(range(size))))
    assert found == [[([n * step for n in range(size)], data) for step in range(3)]] * size


def test_two_members_can_send_more_than_their_sockets_hold(members):
    join, data = members(2), [bytes([n]) * (1 << 24) for n in range(2)]
    with ThreadPoolExecutor(2) as pool:
        assert all(found == data for found in pool.map(lambda n: join(n).gather(data[n]), range(2)))


@pytest.mark.parametrize("closed", [0, 1], ids=["its own end", "the other end"])
def test_closing_ends_a_wait_and_nothing_of_that_group_reaches_the_next(members, closed):
    join = members(2)
    meshes = [join(0), join(1)]
    connected = in_background(lambda: meshes[1].swap(b"1"), "member")
    assert meshes[0].swap(b"0") == connected.result(PATIENCE)
    waiting = in_background(lambda: meshes[0].swap(b"stale"), "member")
    meshes[closed].close()
    assert isinstance(waiting.exception(PATIENCE), OSError)
    early = in_background(lambda mesh=join(1, "b"): mesh.swap(b"3"), "member")  # noqa: B008
    assert join(0, "b").swap(b"2") == early.result(PATIENCE) == b"2,3"


def test_closing_ends_the_wait_for_a_member_that_never_dials(members):
    mesh = members(2)(0)
    waiting = in_background(lambda: mesh.gather(b""), "member")
    mesh.close()
    assert isinstance(waiting.exception(PATIENCE), ConnectionError)


def test_a_channel_sends_only_the_changes_and_notices_a_message_that_was_not_sent():
    text = random.Random(0).randbytes(500).hex().encode()
    near, far = map(Channel, socket.socketpair())
    with contextlib.closing(near), contextlib.closing(far):
        near.send(text + b"1")
        near.connection.sendall(packed := near.pack(b"2" + text))
        assert [far.receive(), far.receive()] == [text + b"1", b"2" + text] and len(packed) < 40
        near.pack(text + b"3")
        near.send(text + b"4")
        with pytest.raises(ConnectionError):
            far.receive()
