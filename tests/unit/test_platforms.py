import platform
import subprocess
import sys
import sysconfig

import pytest
import tomli

from tests.harness import ROOT
from tests.programs import need
from titan_elastic.config import platforms


@pytest.mark.parametrize(
    ("module", "name", "value", "words"),
    [
        (platform, "machine", lambda: "aarch64", "This is Linux on aarch64."),
        (platform, "system", lambda: "Darwin", "This is Darwin on x86_64."),
        (platform, "libc_ver", lambda: ("glibc", "2.17"), "This is glibc 2.17."),
        (platform, "libc_ver", lambda: ("", ""), "This is a Linux with no glibc."),
        (platform, "python_implementation", lambda: "PyPy", "This is PyPy"),
        (sysconfig, "get_config_var", lambda _: 1, "This is free-threaded CPython"),
        (sys, "version_info", (3, 10, 12), "make setup PYTHON=python3.13"),
        (sys, "version_info", (3, 14, 0), "make setup PYTHON=python3.13"),
    ],
)
def test_a_platform_with_no_wheels_is_refused_unless_the_user_builds_them(monkeypatch, module, name, value, words):
    assert platforms.problem() == ""
    with monkeypatch.context() as patch:
        patch.setattr(module, name, value)
        refusal = platforms.problem()
        patch.setenv(platforms.OVERRIDE, "1")
        overridden = platforms.problem()
    assert "needs x86-64 Linux" in refusal and words in refusal and overridden == ""


def test_the_declared_pythons_are_the_checked_ones():
    (_, oldest), (_, newest) = platforms.OLDEST_PYTHON, platforms.NEWEST_PYTHON
    declared = tomli.loads((ROOT / "pyproject.toml").read_text())["project"]["requires-python"]
    assert declared == f">=3.{oldest},<3.{newest + 1}"


def test_make_setup_refuses_another_machine_before_it_installs_anything(tmp_path):
    for name in ("titan_elastic", "pyproject.toml", "requirements.lock", "Makefile"):
        (tmp_path / name).symlink_to(ROOT / name)
    command = [need("setarch"), "i686", need("make"), "-C", tmp_path, "setup", f"PYTHON={sys.executable}"]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode and "This is Linux on i686." in done.stderr
    assert not (tmp_path / ".uv").exists() and not (tmp_path / ".venv").exists()
