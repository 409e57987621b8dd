"""Programs that some tests need. CI installs them all; elsewhere a test skips, and names what is missing."""

import contextlib
import os
import shutil
import subprocess
import urllib.error
import urllib.request

import pytest

from tests.harness import ROOT

_OPENER = urllib.request.build_opener(urllib.request.ProxyHandler({}))


def need(name, root=False):
    path = shutil.which(name, path=os.pathsep.join([str(ROOT / ".tools" / "bin"), os.environ["PATH"], "/usr/sbin"]))
    if missing := f"{name} is not installed" if not path else "it needs root" if root and os.geteuid() else None:
        (pytest.fail if os.environ.get("CI") else pytest.skip)(missing)
    return path


@contextlib.contextmanager
def running(command, log, **options):
    with open(log, "a") as output:
        process = subprocess.Popen([str(word) for word in command], stdout=output, stderr=output, **options)
    try:
        yield process
    finally:
        process.kill()
        process.wait()


def get(url, headers=None, method="GET"):
    """The status and the text. Status 0 where nothing answers."""
    try:
        with _OPENER.open(urllib.request.Request(url, headers=headers or {}, method=method), timeout=20) as response:
            return response.status, response.read().decode()
    except urllib.error.HTTPError as error:
        return error.code, error.read().decode()
    except OSError as error:
        return 0, str(error)
