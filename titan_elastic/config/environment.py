"""What torchrun, the launcher and the user's shell tell a process."""

import os
from collections.abc import Mapping
from urllib.parse import urlsplit

from titan_elastic.config.errors import BadInput

LIGHTHOUSE = "TORCHFT_LIGHTHOUSE"
FILE = "file://"
"""The prefix of a lighthouse address that names a file. The file's first word is the real address."""
SECRET = "TITAN_ELASTIC_SECRET"
START_TIME = "TITAN_ELASTIC_START_TIME"
REPLICA_ID = "TITAN_ELASTIC_REPLICA_ID"
GROUP_SIZE = "TITAN_ELASTIC_GROUP_SIZE"
# From the launcher to its workers. Not for users.
RESTARTS = "_TITAN_ELASTIC_RESTARTS"
RESULTS = "_TITAN_ELASTIC_RESULTS"
FAULTS = "_TITAN_ELASTIC_FAULTS"
LAUNCH_FOLDER = "_TITAN_ELASTIC_LAUNCH_FOLDER"
STANDING = "_TITAN_ELASTIC_STANDING"
# From a supervisor to its trainer.
COLD = "_TITAN_ELASTIC_COLD"
BEGAN = "_TITAN_ELASTIC_BEGAN"


def number(name: str, environ: Mapping[str, str] = os.environ) -> float | None:
    if not environ.get(name):
        return None
    try:
        return float(environ[name])
    except ValueError:
        raise BadInput(f"The environment variable {name} is {environ[name]!r}, and should be a number") from None


def is_restart() -> bool:
    """Says whether this process replaces one that failed inside the same allocation."""
    return bool(number(RESTARTS) or number("TORCHELASTIC_RESTART_COUNT"))


def starts_cold() -> bool:
    """Says whether this trainer is to do without a warm-up, because one before it may have failed in that."""
    return bool(os.environ.get(COLD))


def split_address(address: str) -> tuple[str, int]:
    """Gives the host and port of `HOST:PORT` or `http://HOST:PORT`. Raises ValueError."""
    parts = urlsplit(address if "://" in address else f"http://{address}")
    if parts.scheme != "http" or not parts.hostname or parts.port is None:
        raise ValueError(f"{address!r} is not HOST:PORT")
    return parts.hostname, parts.port


def join_address(host: str, port: int) -> str:
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


def lighthouse_address() -> str | None:
    if not (address := os.environ.get(LIGHTHOUSE, "").strip()):
        return None
    if address.startswith(FILE):
        return address
    try:
        return join_address(*split_address(address))
    except ValueError:
        raise BadInput(f"{LIGHTHOUSE} is {address!r}, and should look like http://HOST:29510") from None


def locate(lighthouse: str) -> str:
    """Gives the lighthouse's present address, from the file if `lighthouse` names one. Raises OSError."""
    if not lighthouse.startswith(FILE):
        return lighthouse
    try:
        with open(lighthouse.removeprefix(FILE)) as file:
            return join_address(*split_address(file.read(1000).split()[0]))
    except (ValueError, IndexError):
        raise OSError(f"{lighthouse} holds no address") from None
