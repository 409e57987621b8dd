"""Which address each rank of a host advertises."""

import socket
from types import SimpleNamespace

import psutil
import pytest

from titan_elastic.config.errors import BadInput
from titan_elastic.config.schema import FaultTolerance
from titan_elastic.job.network import advertised_host

ADDRESSES = {"ib10": "10.0.10.1", "ib2": "10.0.2.1", "ib1": "10.0.1.1", "ib3": None, "ib4": "10.0.4.1"}
ADDRESSES |= {"eth1": "10.1.1.1", "eth10": "10.1.10.1"}
DOWN = ("ib4", "eth1")


@pytest.fixture(autouse=True)
def interfaces(monkeypatch):
    entries = {
        name: [SimpleNamespace(family=socket.AF_INET, address=address)] if address else []
        for name, address in ADDRESSES.items()
    }
    monkeypatch.setattr(psutil, "net_if_addrs", lambda: entries)
    monkeypatch.setattr(psutil, "net_if_stats", lambda: {n: SimpleNamespace(isup=n not in DOWN) for n in ADDRESSES})


@pytest.mark.parametrize(
    ("value", "expected"),
    [
        ("ib1", "ib1 ib1 ib1"),
        ("ib2, ib1", "ib2 ib2 ib1 ib1"),
        ("ib1,ib2,ib2,ib1", "ib1 ib2 ib2 ib1"),
        ("ib", "ib1 ib2 ib10"),
        ("ib", "ib1 ib2"),
        ("ib", "ib1 ib1 ib1 ib2 ib2 ib2 ib10 ib10"),
        ("eth,ib", "eth10 ib1 ib2 ib10"),
    ],
)
def test_interfaces_are_dealt_out_by_local_rank(value, expected):
    names, settings = expected.split(), FaultTolerance(advertise_interface=value)
    found = [advertised_host(settings, None, rank, len(names)) for rank in range(len(names))]
    assert found == [ADDRESSES[name] for name in names]


@pytest.mark.parametrize(("value", "wrong"), [("eth1", "eth1"), ("ib1,ib3", "ib3"), ("ib1,", ""), ("^ib1", r"\^ib1")])
def test_a_name_that_gives_no_address_is_refused_and_is_not_taken_for_a_prefix(value, wrong):
    with pytest.raises(BadInput, match=f"prefix '{wrong}' is up and has an address. There are ib10, ib2, ib1, eth10"):
        advertised_host(FaultTolerance(advertise_interface=value), None)
