"""The commands of docs/tutorial.md, taken from the page. Its `make setup` is a dry run."""

import os
import re
import subprocess
import sys

import pytest

from tests.harness import ROOT
from tests.launching import Run

pytestmark = pytest.mark.soak
PAGE = (ROOT / "docs" / "tutorial.md").read_text()


def test_the_tutorial_does_what_it_says(tmp_path):
    for name in ("Makefile", "pyproject.toml", "requirements.lock", "configs", "docs"):
        (tmp_path / name).symlink_to(ROOT / name)
    (tmp_path / ".venv").symlink_to(sys.prefix)
    script = "\n".join(re.findall(r"(?s)```sh\n(.*?)```", PAGE))
    environ = os.environ | {"MAKEFLAGS": "n"}  # A real `make setup` would install over the tests' own environment.
    done = subprocess.run(
        ["bash", "-ec", script], cwd=tmp_path, env=environ, capture_output=True, text=True, timeout=1500
    )
    print(done.stdout)
    assert done.returncode == 0, done.stderr[-5000:]
    (summary,) = re.findall(r"(?s)```\n(Trained:.*?)```", PAGE)
    for line in summary.splitlines():
        assert re.search(re.sub(r"\d+(\\\.\d+)?", r"[\\d.]+", re.escape(line)), done.stdout), line
    assert "Lost:     0 committed steps" in done.stdout and "replicas 0, 1 at step 16" in done.stdout
    run = Run(tmp_path / "outputs" / "finetune")
    assert run.events("replica.healed", replica=1)[-1]["step"] >= 3
    assert all(event["initial"] for event in run.events("checkpoint.loaded"))
    assert "kill" in (run.folder / "report.html").read_text()
    assert re.search(r"(?m)^A replica is \w", done.stdout)
