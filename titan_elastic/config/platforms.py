"""The platforms for which the pinned torch and torchft have wheels.

`make setup` and the build run this file before anything is installed, with whatever Python the user has. So it imports
only the standard library, and its syntax is that of Python 3.6.
"""

import os
import platform
import sys
import sysconfig

OLDEST_PYTHON, NEWEST_PYTHON = (3, 11), (3, 13)
OLDEST_GLIBC = (2, 28)
OVERRIDE = "TITAN_ELASTIC_ANY_PLATFORM"
"""A variable for those who build torch or torchft themselves."""


def problem() -> str:
    """Says why the packages cannot be installed with this Python on this machine. Empty if they can."""
    if os.environ.get(OVERRIDE):
        return ""
    if platform.system() != "Linux" or platform.machine() != "x86_64":
        found, advice = f"{platform.system()} on {platform.machine()}", "Use such a machine, or a container on one"
    elif not _python_fits():
        kind = "free-threaded " * bool(sysconfig.get_config_var("Py_GIL_DISABLED")) + platform.python_implementation()
        found = f"{kind} {platform.python_version()}"
        advice = f"Use another, as in `make setup PYTHON=python{_dotted(NEWEST_PYTHON)}`"
    elif not _glibc_fits():  # After the Python, since an old one reports a wrong glibc.
        found, advice = " ".join(platform.libc_ver()).strip() or "a Linux with no glibc", "Use a container"
    else:
        return ""
    return (
        f"titan-elastic needs x86-64 Linux with glibc {_dotted(OLDEST_GLIBC)} or later, and CPython "
        f"{_dotted(OLDEST_PYTHON)} to {_dotted(NEWEST_PYTHON)}, since its torch and torchft have no other wheels in "
        f"common. This is {found}. {advice}."
    )


def _glibc_fits() -> bool:
    name, version = platform.libc_ver()
    return name == "glibc" and tuple(int(part) for part in version.split(".")[:2]) >= OLDEST_GLIBC


def _python_fits() -> bool:
    usual = platform.python_implementation() == "CPython" and not sysconfig.get_config_var("Py_GIL_DISABLED")
    return usual and OLDEST_PYTHON <= sys.version_info[:2] <= NEWEST_PYTHON


def _dotted(version: "tuple[int, int]") -> str:
    return f"{version[0]}.{version[1]}"


if __name__ == "__main__":
    sys.exit(problem() or 0)
