import subprocess
import sys
from pathlib import Path

from tests.harness import ROOT
from tests.settings_page import PAGE, render


def test_imports_point_down():
    done = subprocess.run([Path(sys.executable).with_name("lint-imports")], cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout


def test_the_settings_page_is_current():
    assert PAGE.read_text() == render(), "run `python -m tests.settings_page`"


def test_every_event_is_documented():
    from titan_elastic.history import events

    page = (ROOT / "docs" / "history.md").read_text()
    names = [value for name, value in vars(events).items() if name.isupper() and isinstance(value, str)]
    assert [name for name in names if f"`{name}`" not in page] == []


def test_the_pins_are_exact_hold_no_urls_and_agree():
    lock = (ROOT / "requirements.lock").read_text().splitlines()
    assert all("==" in line and "/" not in line for line in lock)
    assert {line for line in (ROOT / "requirements-torchft.txt").read_text().splitlines() if line[0] != "#"} <= set(
        lock
    )
