"""What `status`, the metrics, the report and the launcher make of a history: its figures, commands and refusals."""

import html
import io
import json
import re
import shutil
import time

import pytest
from rich.console import Console

from tests.harness import ROOT
from tests.histories import read_history, write_history
from tests.unit.test_report import HOSTILE, figures
from titan_elastic.cli import main
from titan_elastic.config.schema import Settings
from titan_elastic.history.verify import examine
from titan_elastic.observe.metrics import Metrics
from titan_elastic.observe.narration import narrate
from titan_elastic.observe.progress import Progress
from titan_elastic.observe.status import Status
from titan_elastic.observe.summary import summarize
from titan_elastic.observe.telemetry import Telemetry

BEGAN = 1.7e9


class Run:
    """A made-up history of two replicas, with a step a second, that a test changes."""

    def __init__(self, folder, capsys, steps=300, until=None, **options):
        """The lines after the moment `until` are left out, so that the job is still running."""
        write_history(folder, steps, **options)
        self.folder, self._capsys = folder, capsys
        self.files = {p: list(map(json.loads, p.read_text().splitlines())) for p in sorted(folder.glob("history/*"))}
        for lines in self.files.values() if until else ():
            lines[:] = [line for line in lines if line["time"] <= BEGAN + until]

    def lines(self):
        return [line for lines in self.files.values() for line in lines]

    def add(self, moment, event, step, replicas=(0, 1), life=0, **fields):
        for replica in replicas:
            path = self.folder / "history" / f"replica-{replica}-rank-0-{life}.0000.jsonl"
            common = {"time": BEGAN + moment, "event": event, "pid": 1 + life, "replica": replica, "rank": 0}
            self.files.setdefault(path, []).append(common | {"step": step} | fields)

    def command(self, moment, step, text, key, value, **more):
        self.add(moment, "command.agreed", step, id=f"{text}@{step}", command=text, key=key, value=value, **more)

    def start(self, moment, replica, life, steps=300):
        fields = {"format": 1, "incarnation": f"{replica}-{life}", "lineage": f"{0:016x}", "host": "host-new"}
        self.add(moment, "replica.started", 0, [replica], life, steps=steps, rank_interval=1, **fields)

    def exit(self, moment, step, outcome, reason, replicas=(0, 1), **more):
        fields = {"message": "", "job_over": len(replicas) == 2, "lineage": f"{step:016x}"} | more
        self.add(moment, "run.exited", step, replicas, outcome=outcome, reason=reason, **fields)

    def pause(self, step, seconds):
        for line in self.lines():
            line["time"] += seconds * (line["time"] > BEGAN + step)
        self.command(step + 0.05, step, "pause", "run", "pause")
        self.command(step + 0.05 + seconds, step, "resume", "run", "resume")

    def write(self):
        for path, lines in self.files.items():
            path.write_text("".join(json.dumps(line) + "\n" for line in sorted(lines, key=lambda line: line["time"])))

    def report(self):
        self.write()
        return figures(self.folder, self._capsys)

    def table(self, name):
        """The rows of a table of the last report's page."""
        page = (self.folder / "report.html").read_text()
        return re.search(f'<table id="{name}"(.*?)</table>', page, re.DOTALL)[1].split("<tr")[2:]

    def screen(self):
        self.write()
        assert main(["status", str(self.folder)]) == 0
        return " ".join(self._capsys.readouterr().out.split())

    def metrics(self, replica=0, since=0):
        self.write()
        settings, status = Settings().replace("training", steps=300), Status()
        settings = settings.replace("fault_tolerance", replica_id=replica)
        telemetry = Telemetry(settings, {})
        metrics = Metrics(settings.replace("checkpoint", enable=True), telemetry.meter, status)
        for event in read_history(self.folder):
            if event["replica"] == replica and event["time"] >= BEGAN + since:
                status.observe(event)
                metrics.observe(event)
        found = re.findall(r"^titan_elastic_(\w+)\S* (\S+)$", telemetry.scrape().decode(), re.MULTILINE)
        return {name: float(value) for name, value in found}


@pytest.fixture
def new_run(tmp_path, capsys):
    return lambda **options: Run(tmp_path, capsys, **options)


def test_status_the_metrics_and_the_report_give_the_same_figures(new_run):
    run = new_run(until=250)
    for line in run.lines():
        line["time"] -= 9 * max(100 - line["step"], 0)  # The first steps were slow, and are no guide.
        line |= {"grad_norm": 1.5, "mfu": 0.42} if line["event"] == "step.committed" else {}
    run.add(100.1, "validation.finished", 100, loss=3.25, lineage=f"{100:016x}")
    assert (
        "Tokens a second: 512, time to the end: 50 s, learning rate: 4e-06, gradient norm: 1.5, MFU: 42.0%, "
        "validation loss at step 100: 3.2500"
    ) in run.screen()
    expected = [512, 50, 50, 4e-6, 1.5, 0.42, 3.25]
    report, metrics = run.report(), run.metrics()
    keys = "tokens_per_second steps_remaining seconds_remaining lr grad_norm mfu validation_loss"
    assert [report[key] for key in keys.split()] == pytest.approx(expected)
    names = "token_rate steps_remaining time_remaining_seconds learning_rate gradient_norm mfu_ratio validation_loss"
    assert [metrics[name] for name in names.split()] == pytest.approx(expected)
    assert "<b>42.0%</b><small>MFU</small>" in (run.folder / "report.html").read_text()


def test_a_validation_of_a_step_that_was_given_up_is_not_shown(new_run):
    run = new_run(until=50)
    run.add(50.1, "validation.finished", 60, loss=3.25, lineage="of another branch")
    run.add(50.2, "run.rolled_back", 50, [0], from_step=60, steps=10, cause="guard")
    assert "validation" not in run.screen() and run.report()["validation_loss"] is None


@pytest.mark.parametrize("history", sorted((ROOT / "tests/fixtures").rglob("history")), ids=lambda path: path.parts[-3])
def test_a_released_history_gives_the_figures_that_it_has(history, tmp_path, capsys):
    shutil.copytree(history, tmp_path / "history")
    found = figures(tmp_path, capsys)
    assert found["tokens_per_second"] > 0 and found["hosts"] and found["checkpoints"]
    assert (found["grad_norm"], found["mfu"], found["commands"]) == (None, None, [])
    assert main(["status", str(tmp_path)]) == 0
    screen = capsys.readouterr().out
    assert "Tokens a second" in screen and "gradient norm" not in screen


def test_a_pause_is_a_cause_of_its_own_and_slows_no_figure(new_run):
    run = new_run(until=250)
    before = run.report()["seconds"]
    run.pause(240, 1000)
    report, metrics = run.report(), run.metrics()
    assert report["seconds"] == pytest.approx(before | {"paused": 1000}, abs=1e-3)
    assert (report["paused"], report["incidents"], report["seconds_remaining"]) == (False, [], pytest.approx(50))
    assert "time to the end: 50 s" in run.screen() and "Paused" not in run.screen()
    assert (metrics["paused"], metrics["step_duration_seconds_sum"]) == (0, pytest.approx(248))


def test_a_paused_job_shows_as_paused_also_after_a_relaunch(new_run):
    run = new_run(until=100)
    run.command(100.5, 100, "pause", "run", "pause")
    run.add(101, "quorum.waiting", 100, reason="for a command")
    assert "Paused after step 100" in run.screen() and re.search("0 paused 100 .* 1 paused 100", run.screen())
    assert run.report()["state"] == "paused" and (run.metrics()["paused"], run.metrics()["token_rate"]) == (1, 0)

    run.exit(200, 100, "interrupted", "signal")
    assert (run.report()["state"], run.report()["paused"]) == ("interrupted", True)
    for replica in (0, 1):
        run.start(300, replica, life=1)
    run.command(310, 100, "pause", "run", "pause", life=1, earlier=True)
    assert re.search("Members: 0, 1 .* 0 paused 100 .* 1 paused 100", run.screen())
    report, metrics = run.report(), run.metrics(since=300)
    assert (report["state"], report["seconds"]["paused"]) == ("paused", pytest.approx(209.5))
    assert [(each["command"], each["step"]) for each in report["commands"]] == [("pause", 100)]
    assert (metrics["paused"], metrics["steps_remaining"]) == (1, 200)


def test_a_late_record_of_a_pause_does_not_undo_the_resume(new_run):
    run = new_run(until=100)
    run.pause(50, 10)
    run.command(70, 50, "pause", "run", "pause", replicas=[1])
    assert "Paused" not in run.screen() and not run.report()["paused"]


def test_the_end_follows_a_live_number_of_steps_until_that_is_taken_back(new_run):
    run = new_run(until=100)
    run.command(50.1, 50, "set training.steps 110", "training.steps", 110)
    run.command(60.1, 60, "save", "save", None)
    run.command(70.1, 70, "drain 2", "drain 2", True)
    screen = run.screen()
    assert "Step 100 of 110" in screen and "time to the end: 10 s" in screen
    assert re.findall(r"Changed live: (.*?, after step \d+)", screen) == ["training.steps = 110, after step 50"]
    assert run.report()["steps_remaining"] == run.metrics()["steps_remaining"] == 10
    run.command(80.1, 80, "unset training.steps", "training.steps", None)
    assert "Step 100 of 300" in run.screen() and "Changed live" not in run.screen()
    assert run.report()["steps_remaining"] == run.metrics()["steps_remaining"] == 200


def test_the_launcher_tells_of_a_command_once_and_follows_the_steps(new_run):
    run = new_run(until=100)
    run.command(50.1, 50, "set training.steps 100", "training.steps", 100)
    run.command(60.1, 50, "set training.steps 100", "training.steps", 100, earlier=True)
    progress = Progress(Console(file=(shown := io.StringIO())), 300)
    for event in sorted(run.lines(), key=lambda event: event["time"]):
        progress.show(event)
    assert re.findall(".*  (.*training.steps.*)", shown.getvalue()) == ["Command after step 50: set training.steps 100"]
    assert "step 100/100" in shown.getvalue()
    assert narrate(run.lines()[-1]) == ("Still in force: set training.steps 100", False)


def test_a_drained_replica_and_a_stopped_job_are_no_failure(new_run):
    run = new_run(steps=100, until=80, absent=range(41, 101))
    for lines in run.files.values():
        lines[:] = [line for line in lines if line["event"] != "replica.dropped"]
    run.add(40.05, "replica.left", 40, [0], subject=1, subject_incarnation="1-0", reason="drain")
    run.exit(40.1, 40, "stopped", "drain", [1])
    run.command(80, 80, "stop", "run", "stop", replicas=[0])
    run.exit(80, 80, "stopped", "stop", [0])
    report = run.report()
    assert (report["state"], report["incidents"], report["seconds"]["down"]) == ("stopped", [], 0)
    assert report["seconds"]["drained"] == pytest.approx(39.9 / 2)
    assert [host["failures"] for host in report["hosts"]] == [0, 0]
    assert re.search("0 stopped 80 .* 1 stopped 40 .* No incidents", run.screen()) and run.metrics()["stopping"] == 1


def test_an_outcome_file_that_says_stopped_needs_its_line(new_run):
    run = new_run(until=100)
    (run.folder / "outcome").mkdir()
    (run.folder / "outcome/replica-0").write_text("stopped\nstop\n\n")
    assert run.report()["verdict"] == "cannot tell"
    run.exit(100.1, 100, "stopped", "stop")
    assert run.report()["verdict"] == "valid"


def test_a_process_that_is_turned_away_shows_as_refused_and_hides_no_member(new_run):
    run = new_run(until=100)
    run.add(0.1, "inspector.started", 0, [1], url="http://member")
    run.command(100.1, 100, "pause", "run", "pause")
    for replica in (1, 5):
        run.add(109, "inspector.started", 0, [replica], life=8, url="http://intruder")
        run.start(110, replica, life=9, steps=7)
        run.add(111, "quorum.waiting", 0, [replica], life=9, reason="for a quorum")
        run.add(112, "replica.refused", 0, [replica], life=9, subject=replica, reason="It is turned away")
    run.add(113, "replica.refused", 0, [6], life=9, subject=6, reason="It never started")
    screen = run.screen()
    assert "Step 100 of 300" in screen and "Members: 0, 1 " in screen and " down " not in screen
    assert re.search(r"1 paused 100 .* ago 1 host-1 http://member 5 refused .* 6 refused .* It never started", screen)
    assert run.metrics(1)["replica_start_time_seconds"] == BEGAN
    assert [host["host"] for host in run.report()["hosts"]] == ["host-0", "host-1"]
    assert run.report()["steps_remaining"] == 200


@pytest.mark.parametrize("manifest_has_time", [True, False])
def test_a_checkpoint_is_as_old_as_its_save_and_not_as_its_load(new_run, manifest_has_time):
    run, now = new_run(until=100), time.time() - BEGAN
    where = {"path": "checkpoint/step-100", "lineage": f"{100:016x}", "seconds": 0.1}
    if not manifest_has_time:
        run.add(now - 7200, "checkpoint.saved", 100, [0], **where)
    for replica in (0, 1):
        run.start(now - 2, replica, life=1)
    saved_at = BEGAN + now - 7200 if manifest_has_time else None
    run.add(now - 1, "checkpoint.loaded", 100, [0], life=1, saved_at=saved_at, **where)
    assert "Last checkpoint: step 100, 2 h ago" in run.screen()
    assert "checkpoint_age_seconds" not in run.metrics(1, since=now - 3)
    if manifest_has_time:
        assert run.metrics(since=now - 3)["checkpoint_age_seconds"] == pytest.approx(7200, abs=60)


@pytest.mark.parametrize("overtaken", [True, False])
def test_a_save_that_a_peer_made_first_is_no_failure(new_run, overtaken):
    run = new_run(until=100)
    run.add(50.1, "checkpoint.failed", 50, [0], path="step-50", reason="File exists", overtaken=overtaken)
    failures = int(not overtaken)
    assert run.screen().count("Could not save") == len(run.report()["incidents"]) == failures
    assert run.metrics()["checkpoint_failures_total"] == failures


def test_the_report_lists_hosts_checkpoints_rejected_steps_and_commands_as_text(new_run):
    run = new_run(steps=100, absent=range(41, 61))
    run.add(40.05, "rank.failed", 41, [1], life=7, rank=3, host=HOSTILE, device="cpu", reason=HOSTILE)
    run.add(40.08, "step.rejected", 41, [0], reason=HOSTILE, parent=f"{40:016x}", total_tokens=512 * 40)
    run.exit(50, 0, "failed", "host_fault", [1], life=8, host="unfit", message="No GPU")
    run.add(70.1, "replica.slow", 70, [0], subject=0, ratio=3, host="host-0", device="cpu")
    run.command(80.1, 80, HOSTILE, "job.description", HOSTILE)
    for step in range(1, 61):
        saved = {"path": f"{HOSTILE}-{step}", "lineage": f"{step:016x}", "bytes": 5000, "seconds": 0.1}
        run.add(step + 0.01, "checkpoint.saved", step, [0], **saved)
    run.add(60.02, "checkpoint.deleted", 59, [0], path=f"{HOSTILE}-59", reason="checkpoint.keep_latest_k")
    report = run.report()
    assert [(each["host"], each["failures"], each["failed_checks"], each["warnings"]) for each in report["hosts"]] == [
        (HOSTILE, 1, 0, 0),
        ("unfit", 0, 1, 0),
        ("host-0", 0, 0, 1),
        ("host-1", 0, 0, 0),
    ]
    assert [(each["step"], each["state"]) for each in report["checkpoints"][-2:]] == [(59, "deleted"), (60, "kept")]
    assert [(each["step"], each["replica"]) for each in report["rejected_steps"]] == [(41, 0)]
    for name, count in {"hosts": 4, "checkpoints": 50, "rejected": 1, "commands": 1}.items():
        rows = run.table(name)
        assert len(rows) == count and "<script>" in html.unescape(rows[0]) and "<script>" not in rows[0]
    assert "\x1b" not in run.screen()


def test_a_save_counts_once_in_a_hundred_steps_also_just_after_it(new_run):
    run = new_run(until=253)
    for line in run.lines():
        line["time"] += 100 * (line["step"] > 250)
    run.add(350, "checkpoint.saved", 250, path="step-250", lineage=f"{250:016x}", seconds=100)
    assert run.report()["tokens_per_second"] == run.metrics()["token_rate"] == pytest.approx(256)
    assert "Tokens a second: 260," in run.screen()  # It skips most lines, and so measures from step 150.


def test_a_replica_that_has_logged_nothing_since_its_return_hides_no_figure(new_run):
    run = new_run(until=62.5, absent=range(41, 61), skew=0.01)
    for line in run.lines():
        line |= {"grad_norm": 1.5, "mfu": 0.42} if line["event"] == "step.committed" and not line["replica"] else {}
    assert "gradient norm: 1.5, MFU: 42.0%" in run.screen() and run.report()["grad_norm"] == 1.5


def test_after_a_rollback_the_validation_before_it_is_shown(new_run):
    run = new_run(until=50)
    run.add(20.1, "validation.finished", 20, loss=4.5, lineage=f"{20:016x}")
    run.add(49.1, "validation.finished", 60, loss=3.25, lineage="of another branch")
    run.add(49.2, "run.rolled_back", 49, [0], from_step=60, steps=11, cause="guard")
    assert "validation loss at step 20: 4.5" in run.screen() and run.report()["validation_step"] == 20
    assert run.metrics(0)["validation_loss"] == run.metrics(1)["validation_loss"] == 4.5


@pytest.mark.parametrize("source", ["checkpoint.loaded", "replica.healed"])
def test_the_metrics_of_a_relaunched_replica_have_its_step_before_its_first_commit(new_run, source):
    run = new_run(until=100)
    run.start(200, 0, life=1)
    run.add(201, source, 100, [0], life=1, path="step-100", lineage=f"{100:016x}", seconds=0.1, bytes=1)
    metrics = run.metrics(since=200)
    assert (metrics["step_number"], metrics["steps_remaining"]) == (100, 200)


def test_only_a_wait_for_the_lighthouse_is_an_incident_of_the_lighthouse(new_run):
    run = new_run(until=100)
    run.add(101, "quorum.waiting", 100, reason="1 of the 2 members are here (the last step also had 1)")
    assert "No incidents" in run.screen()
    run.add(102, "quorum.waiting", 100, reason="waiting for a quorum from the lighthouse at a:1 (Connection refused)")
    assert [each["kind"] for each in run.report()["incidents"]] == ["lighthouse"]


def test_a_clean_relaunch_is_no_incident_and_its_resume_is_no_operators(new_run):
    run = new_run(until=100)
    run.command(100.1, 100, "stop", "run", "stop")
    run.exit(101, 100, "stopped", "stop")
    for replica in (0, 1):
        run.start(200, replica, life=1)
    run.add(201, "command.agreed", 100, life=1, id="stop@100+1", command="resume", key="run", value="resume")
    assert narrate(run.lines()[-1]).text == "Command after step 100: resume (by a launch)"
    run.add(202, "replica.joined", 100, life=1, subject=1, subject_incarnation="1-1", reason="healed")
    assert "No incidents" in run.screen()
    assert [each["by_launch"] for each in run.report()["commands"]] == [False, True]
    assert ["by a launch" in row for row in run.table("commands")] == [False, True]

    run.add(210, "replica.dropped", 100, [0], life=1, subject=1, subject_incarnation="1-1", reason="it died")
    run.add(220, "replica.joined", 100, [0], life=1, subject=1, subject_incarnation="1-2", reason="healed")
    assert run.screen().count("Replica 1 joined") == 1


def test_a_slow_replica_counts_against_each_of_its_hosts(new_run):
    run = new_run(until=100)
    run.add(70.1, "replica.slow", 70, [0], subject=0, ratio=3, host="host-0, host-9", device="cpu")
    assert {each["host"]: each["warnings"] for each in run.report()["hosts"]} == {"host-0": 1, "host-1": 0, "host-9": 1}


def test_a_damaged_checkpoint_still_shows_as_that_once_it_is_set_aside(new_run):
    run = new_run(until=100)
    run.add(50.1, "checkpoint.saved", 50, [0], path="step-50", lineage=f"{50:016x}", seconds=0.1)
    run.add(60.1, "checkpoint.damaged", 50, [0], path="step-50", reason="a file is short")
    run.add(60.2, "checkpoint.set_aside", 50, [0], path="step-50", to="set-aside/step-50", reason="a file is short")
    assert [each["state"] for each in run.report()["checkpoints"]] == ["damaged"]


def test_the_summary_of_a_diloco_run_begins_with_its_first_inner_step():
    tree, verdict = examine(ROOT / "tests/fixtures/release-1/diloco/run")
    assert tree.surviving()[0].step > 1 and summarize(tree, verdict, 0)[0].startswith("Trained:  steps 1 to ")


@pytest.mark.parametrize(("loss", "shown"), [(7.99807071685791, "7.9981"), ("nan", "nan")])
def test_a_validation_loss_is_told_in_four_decimals(loss, shown):
    line = narrate({"event": "validation.finished", "step": 20, "loss": loss})
    assert line.text == f"Validation loss at step 20: {shown}"


def test_the_pace_after_a_drop_counts_the_work_that_was_done_before_the_rejection(new_run):
    run = new_run(until=41, absent=range(41, 61))
    next(line for line in run.lines() if line["step"] == 41)["seconds"] = 0.01
    assert "Tokens a second: 320," in run.screen()
    assert [run.report()["tokens_per_second"], run.metrics()["token_rate"]] == pytest.approx([320, 320])
