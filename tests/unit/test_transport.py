import contextlib
import os
import socket
import stat
from datetime import timedelta

import pytest
import torch

from titan_elastic.config.environment import split_address
from titan_elastic.config.errors import BadInput
from titan_elastic.job.identity import job_secret
from titan_elastic.job.peer_server import PeerServer, dial, receive, receive_json
from titan_elastic.runtime.transport import StreamTransport

SECRET = b"the secret of this job"
LONG = timedelta(seconds=60)


@pytest.fixture
def transport():
    servers = []

    def make(secret=SECRET, stall_timeout=30):
        servers.append(PeerServer("127.0.0.1", secret))
        return StreamTransport(servers[-1], stall_timeout)

    yield make
    for server in servers:
        server.close()


def test_nested_state_of_any_type_and_shape_arrives_bit_for_bit(transport):
    tensors = [torch.randn(3, 5).T, torch.randn(7).bfloat16(), torch.tensor(4), torch.empty(0, 2), torch.randn(1 << 19)]
    donor = transport()
    donor.send_checkpoint([1], 9, {"a": {"tensors": tensors}, "b": [1, None, "x"]}, LONG)
    got = transport().recv_checkpoint(0, donor.metadata(), 9, LONG)
    assert got["b"] == [1, None, "x"]
    assert all(a.dtype == b.dtype and torch.equal(a, b) for a, b in zip(got["a"]["tensors"], tensors, strict=True))


def test_another_step_or_a_withdrawn_offer_is_refused(transport):
    donor = transport(stall_timeout=0.1)
    donor.send_checkpoint([1], 9, {}, LONG)
    with pytest.raises(ConnectionError, match="does not offer step 8"):
        transport().recv_checkpoint(0, donor.metadata(), 8, LONG)
    donor.disallow_checkpoint()
    with pytest.raises(ConnectionError, match="does not offer step 9"):
        transport().recv_checkpoint(0, donor.metadata(), 9, LONG)


def test_a_transfer_is_cut_when_the_donor_moves_on(transport):
    donor = transport()
    donor.send_checkpoint([1], 9, {"t": torch.zeros(1 << 24)}, LONG)
    with dial(donor.metadata(), SECRET, {"op": "state", "step": 9}, 30) as connection:
        receive_json(connection)
        donor.disallow_checkpoint()
        with pytest.raises(ConnectionError):
            receive(connection, 4 << 24)


def test_nothing_is_served_without_the_secret_and_strangers_keep_no_peer_out(transport):
    donor = transport()
    donor.send_checkpoint([1], 9, {"t": torch.ones(3)}, LONG)
    with pytest.raises(ConnectionError):
        transport(secret=b"the secret of another").recv_checkpoint(0, donor.metadata(), 9, LONG)
    with contextlib.ExitStack() as stack:
        strangers = [stack.enter_context(socket.create_connection(split_address(donor.metadata()))) for _ in range(300)]
        for stranger, junk in zip(strangers[-2:], (b"GET / HTTP/1.1\r\nHost: x\r\n\r\n", b"\xff" * 20), strict=True):
            receive(stranger, 16)
            stranger.sendall(junk)
            with pytest.raises(ConnectionError):
                receive(stranger, 1)
        assert transport().recv_checkpoint(0, donor.metadata(), 9, LONG)["t"].tolist() == [1, 1, 1]


def test_the_secret_comes_from_the_environment_or_else_from_a_private_file(tmp_path, monkeypatch):
    assert job_secret(tmp_path) == job_secret(tmp_path)
    assert stat.S_IMODE(os.stat(tmp_path / "job" / "secret").st_mode) == 0o600
    os.chmod(tmp_path / "job" / "secret", 0o644)
    with pytest.raises(BadInput, match="open to every user"):
        job_secret(tmp_path)
    monkeypatch.setenv("TITAN_ELASTIC_SECRET", SECRET.decode())
    assert job_secret(tmp_path) == SECRET
