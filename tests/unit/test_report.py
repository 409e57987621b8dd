import json
import os
import re
import shutil
import subprocess

import pytest

from tests.harness import ROOT
from tests.histories import write_history
from tests.programs import need
from titan_elastic.cli import main

HOSTILE = '<script>document.title="owned"</script><img src=x onerror="document.title=1">\x1b[2J\ud800 é'


def figures(folder, capsys):
    assert main(["report", str(folder), "--json"]) == 0
    found = json.loads(capsys.readouterr().out)
    assert sum(found["seconds"].values()) == pytest.approx(found["wall_seconds"], abs=1e-3)
    assert min(found["seconds"].values()) >= 0
    return found


@pytest.mark.parametrize("skew", [0, 3600, -3600])
def test_the_time_is_split_by_cause_whatever_the_clocks_say(tmp_path, capsys, skew):
    write_history(tmp_path, 100, skew=skew, absent=range(41, 61))
    found = figures(tmp_path, capsys)
    assert (found["wall_seconds"], found["verdict"], found["state"]) == (pytest.approx(100), "valid", "finished")
    spent = {"training": 72, "down": 10, "healing": 0.05, "faults": 0.1, "starting": 0.25, "waiting": 17.6}
    assert {cause: s for cause, s in found["seconds"].items() if s > 1e-3} == pytest.approx(spent, abs=1e-3)
    (incident,) = found["incidents"]
    expected = {"replica": 1, "step": 41, "kind": "dropped", "cause": "it died", "missed_steps": 20}
    assert expected.items() <= incident.items()
    assert (incident["stall_seconds"], incident["away_seconds"]) == pytest.approx((1, 21))


def test_a_released_history_with_a_kill_and_a_relaunch_is_reported(tmp_path, capsys):
    shutil.copytree(ROOT / "tests/fixtures/format-1/history", tmp_path / "history")
    found = figures(tmp_path, capsys)
    assert found["verdict"] == "valid" and found["seconds"]["stopped"] > 0 < found["goodput"]
    assert [(each["replica"], each["kind"], each["injected"]) for each in found["incidents"][:1]] == [
        (1, "dropped", "kill")
    ]
    assert main(["status", str(tmp_path)]) == 0
    assert "Last checkpoint: step" in capsys.readouterr().out


def test_a_history_that_is_cut_off_anywhere_is_reported(tmp_path, capsys):
    shutil.copytree(ROOT / "tests/fixtures/format-1/history", tmp_path / "history")
    for path in sorted(tmp_path.glob("history/*"), reverse=True):
        for size in [*range(path.stat().st_size - 1, 0, -700), 0]:
            os.truncate(path, size)
            found = figures(tmp_path, capsys)
            assert main(["status", str(tmp_path)]) == 0
            capsys.readouterr()
    assert (found["steps"], found["verdict"]) == (0, "cannot tell")


def test_a_folder_with_no_history_is_bad_input(tmp_path, capsys):
    assert [main([command, str(tmp_path)]) for command in ("report", "status")] == [2, 2]
    assert "has no history" in capsys.readouterr().err


def test_the_page_does_not_grow_with_the_run(tmp_path):
    for steps in (2000, 20000):
        write_history(tmp_path / str(steps), steps, absent=range(41, 61))
        main(["report", str(tmp_path / str(steps))])
    assert (tmp_path / "20000/report.html").stat().st_size < 1.2 * (tmp_path / "2000/report.html").stat().st_size


def test_text_from_errors_cannot_drive_the_terminal(tmp_path, capsys):
    write_history(tmp_path, 10, absent=range(4, 6), cause=HOSTILE + "[red]x[/red]")
    main(["status", str(tmp_path)])
    screen = capsys.readouterr().out
    assert "\x1b" not in screen and "[red]x[/red]" in screen


@pytest.mark.system
def test_in_a_browser_the_page_is_whole_and_text_stays_text(tmp_path):
    folder = tmp_path / "<b>run"
    write_history(folder, 100, absent=range(41, 61), cause=HOSTILE)
    main(["report", str(folder)])
    quiet = "headless disable-gpu disable-quic no-first-run disable-background-networking disable-component-update"
    options = [f"--{name}" for name in f"{quiet} disable-sync dump-dom".split()] + ["--no-sandbox"] * (not os.geteuid())
    options += [f"--user-data-dir={tmp_path / 'profile'}", "--host-resolver-rules=MAP * ~NOTFOUND"]
    command = [need("chromium"), *options, (folder / "report.html").as_uri()]
    page = subprocess.run(command, capture_output=True, text=True, check=True, timeout=120).stdout
    tags = set(re.findall(r"<(\w+)", re.sub(r'="[^"]*"', "", page)))
    assert "polyline" in tags and not tags & {"script", "img", "link", "iframe"}
    assert "<h1>&lt;b&gt;run</h1>" in page and '&lt;script&gt;document.title="owned"' in page
    assert page.count('class="lane"') == 2 and '<b id="goodput">72.0%</b>' in page
