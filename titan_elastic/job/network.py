"""Finds which of this host's addresses its peers can reach. The hostname is no guide: it often resolves to loopback."""

import contextlib
import ipaddress
import re
import socket
import time
from pathlib import Path

import psutil

from titan_elastic.config import environment
from titan_elastic.config.errors import BadInput
from titan_elastic.config.schema import FaultTolerance
from titan_elastic.protocol.exits import Exit, Stop


def advertised_host(settings: FaultTolerance, lighthouse: str | None, local_rank: int = 0, local_ranks: int = 1) -> str:
    """Gives the address at which peers reach one of this host's ranks. Raises BadInput and Stop."""
    if settings.advertise_address:
        return settings.advertise_address
    if settings.advertise_interface:
        found = _addresses_of(settings.advertise_interface)
        # Neighbouring ranks share an interface, as neighbouring GPUs share a PCIe switch.
        return found[local_rank * len(found) // max(local_ranks, local_rank + 1, len(found))]
    if lighthouse is None:
        return "127.0.0.1"
    deadline = time.monotonic() + settings.quorum_timeout_seconds
    while True:
        try:
            return address_towards(environment.split_address(environment.locate(lighthouse))[0])
        except OSError as error:
            if time.monotonic() > deadline:
                message = f"No route to the lighthouse at {lighthouse} within fault_tolerance.quorum_timeout_seconds"
                raise Stop(Exit(outcome="failed", reason="no_quorum", message=f"{message}: {error}")) from None
            time.sleep(0.5)


def address_towards(host: str) -> str:
    """Gives this host's address on the route to `host`.

    Raises OSError. It is loopback only where `host` is `localhost` or a loopback address. This host's own name stands
    for a network.
    """
    routes = socket.getaddrinfo(host, 1, type=socket.SOCK_DGRAM)
    family, _, _, _, target = min(routes, key=lambda route: route[0] != socket.AF_INET)
    with socket.socket(family, socket.SOCK_DGRAM) as probe:
        probe.connect(target)  # Sends nothing.
        own = str(probe.getsockname()[0])
    if ipaddress.ip_address(own).is_loopback and host not in ("localhost", target[0]):
        return outward_address() or own
    return own


def outward_address() -> str | None:
    """Gives the address of the interface with the default route, or else the first address that is not loopback."""
    defaults = []
    with contextlib.suppress(OSError):
        rows = [line.split() for line in Path("/proc/net/route").read_text().splitlines()]
        defaults = [row[0] for row in rows if row[1] == "00000000"]
    addresses = _addresses()
    found = (address for name in [*defaults, *addresses] for address in addresses.get(name, ()))
    return next((address for address in found if not ipaddress.ip_address(address).is_loopback), None)


def interface_with(address: str) -> str | None:
    loopback = ipaddress.ip_address(address).is_loopback
    return next((name for name, own in _addresses().items() if ("127.0.0.1" if loopback else address) in own), None)


def _addresses_of(names: str) -> list[str]:
    """Gives an address for each interface in a list. A name that no interface has stands for all that begin so."""
    usable = {name: own[0] for name, own in _addresses().items() if own}
    existing, found = psutil.net_if_stats(), []
    for name in map(str.strip, names.split(",")):
        matches = [each for each in usable if each == name or (name and name not in existing and each.startswith(name))]
        if not matches:
            raise BadInput(
                f"fault_tolerance.advertise_interface = {names!r}: no interface with the name or the prefix {name!r} "
                f"is up and has an address. There are {', '.join(usable)}"
            )
        found += [usable[each] for each in sorted(matches, key=_by_number)]
    return found


def _by_number(name: str) -> str:
    """Sorts ib2 before ib10."""
    return re.sub(r"\d+", lambda digits: digits[0].zfill(15), name)


def _addresses() -> dict[str, list[str]]:
    """Gives the addresses of each interface that is up, IPv4 first, and none that is link-local."""
    states = psutil.net_if_stats()
    return {
        name: [
            entry.address
            for family in (socket.AF_INET, socket.AF_INET6)
            for entry in entries
            if entry.family == family and "%" not in entry.address
        ]
        for name, entries in psutil.net_if_addrs().items()
        if name in states and states[name].isup
    }
