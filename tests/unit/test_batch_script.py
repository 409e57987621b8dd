"""The decisions of `titan-elastic slurm`. Shell scripts stand in for Slurm's commands and for the tasks."""

import itertools
import os
import signal
import subprocess
import threading
from types import SimpleNamespace

import pytest

from tests.harness import DEMO, PATIENCE, flags
from tests.launching import BIN
from titan_elastic import spool
from titan_elastic.config import environment
from titan_elastic.config.errors import BadInput
from titan_elastic.job.folder import RunFolder
from titan_elastic.launch import early_checks, host, slurm, slurm_job, slurm_steps
from titan_elastic.launch.host import Shape
from titan_elastic.launch.slurm import BatchJob
from titan_elastic.launch.task_results import Result
from titan_elastic.protocol import requeues
from titan_elastic.protocol.exits import DRAINED, FINISHED, Exit, Objection, host_fault, refusal

ERROR = Exit(outcome="failed", reason="error")
EVICTED = Exit(outcome="failed", reason="evicted", message="It erred")
MORE_RANKS = Exit(outcome="failed", reason="refused", refused_for="more_ranks")
COMMANDS = {
    "srun": """
        for word; do case $word in --job-name=deputy) exit;; --nodelist=*) nodes=${word#*=};; esac; done
        echo "$@" >> "$HOME/steps"
        . "$HOME/on-$nodes"
    """,
    "squeue": 'case "$*" in *%T*) echo RUNNING;; esac',
    "sinfo": "printf '%s idle\\n' a b c d e",
    "scontrol": 'if [ "$1" = show ]; then echo "$3" | tr , " "; else echo "$@" >> "$HOME/requests"; fi',
}


def tell(why, node, counted=None):
    line = Result(why=why, replica=0, hostname=node, node=node, counted=counted).model_dump_json()
    return f"echo \"0: $_TITAN_ELASTIC_RESULTS\"'{line}'\n"


class Cluster:
    def __init__(self, folder):
        self.folder = folder
        for name, text in COMMANDS.items():
            self.command(name, text)

    def command(self, name, text):
        (self.folder / name).write_text(f"#!/bin/sh\n{text}\n")
        (self.folder / name).chmod(0o755)

    def run(self, steps, hosts_per_replica=1, settings=None):
        """`steps` has the script of the step on each list of nodes. It gives the exit code."""
        for nodes, text in steps.items():
            (self.folder / f"on-{nodes}").write_text(text)
        nodes = ",".join(steps)
        os.environ.update(SLURM_JOB_NODELIST=nodes, SLURM_TASKS_PER_NODE=f"1(x{nodes.count(',') + 1})")
        arguments = flags({"job.config_file": DEMO, "job.dump_folder": self.folder / "run"} | (settings or {}))
        return BatchJob(arguments, Shape(hosts_per_replica, 1, 29400), 100).run(0)

    def keep_updates(self):
        """Has squeue show the comment and the excluded nodes that scontrol was last given."""
        keep = '[ "$1" != update ] || echo "${3#*=}" > "$HOME/${3%%=*}"'
        self.command("scontrol", f"{keep}\n{COMMANDS['scontrol']}")
        show = 'case "$*" in *%k) cat "$HOME/Comment";; *%x) cat "$HOME/ExcNodeList";; esac'
        self.command("squeue", f"{show}\n{COMMANDS['squeue']}")
        (self.folder / "Comment").write_text("mine")
        (self.folder / "ExcNodeList").write_text("z")

    def attempt(self, number, node, script, settings=None):
        os.environ.update(SLURM_RESTART_COUNT=str(number), SLURMD_NODENAME=node)
        return self.run({node: script}, settings=settings)

    def lines(self, name):
        return (self.folder / name).read_text().splitlines() if (self.folder / name).exists() else []


@pytest.fixture
def cluster(tmp_path, monkeypatch):
    before, handlers = dict(os.environ), {n: signal.getsignal(n) for n in (signal.SIGTERM, signal.SIGUSR1)}
    os.environ.update(PATH=f"{tmp_path}:{os.environ['PATH']}", HOME=str(tmp_path), TORCHFT_LIGHTHOUSE="file://unused")
    os.environ.update(SLURM_JOB_ID="1", SLURM_JOB_PARTITION="all", SLURMD_NODENAME="a")
    monkeypatch.setattr(spool, "route_output", lambda: None)
    monkeypatch.setattr(requeues, "backoff", lambda *_, **__: 0)
    monkeypatch.setattr(slurm_job, "_ASK_AGAIN_SECONDS", 0)
    monkeypatch.setattr(slurm_steps, "_POLL_SECONDS", 0.01)
    monkeypatch.setattr(slurm_steps, "_PUT_OFF_SECONDS", 0)
    monkeypatch.setattr(slurm_steps, "_LAST_LINES_SECONDS", PATIENCE)
    yield Cluster(tmp_path)
    os.environ.clear()
    os.environ.update(before)
    for number, handler in handlers.items():
        signal.signal(number, handler)


def until(condition):
    return f"until {condition} || ! kill -0 $PPID; do sleep 0.01; done\n"


def starts(count):
    """Gives the condition that the step on node b has started that often."""
    return f'[ "$(grep -c nodelist=b "$HOME/steps")" = {count} ]'


def test_with_gpus_for_the_whole_job_all_replicas_share_a_step_that_outlives_a_node(cluster):
    os.environ["SLURM_GPUS"] = "4"
    assert cluster.run({"a,b": tell(FINISHED, "a")}) == 0
    (step,) = cluster.lines("steps")
    assert {"--nodelist=a,b", "--ntasks=2", "--no-kill"} <= set(step.split())


def test_a_step_that_ignores_its_stop_is_killed(cluster, monkeypatch):
    monkeypatch.setattr(slurm_steps, "_SIGNAL_AGAIN_SECONDS", 0.05)
    monkeypatch.setattr(slurm_steps, "_EXIT_SECONDS", -0.8)
    traps = "trap 'echo USR1 >> \"$HOME/signals\"' USR1; trap 'echo TERM >> \"$HOME/signals\"; exit 137' TERM\n"
    step = traps + tell(ERROR, "a") + until("false")
    assert cluster.run({"a,b": step}, 2, {"resilience.shutdown_timeout_seconds": 1}) == 1
    assert (cluster.lines("signals")[0], cluster.lines("signals")[-1]) == ("USR1", "TERM")


@pytest.mark.parametrize(
    "why", [Exit(outcome="fatal", reason="bad_input"), refusal(1, Objection("settings", ""))], ids=lambda w: w.reason
)
@pytest.mark.parametrize("restart", [False, True], ids=["at the first start", "at a restart"])
def test_refused_input_ends_the_job_only_at_a_first_start(cluster, why, restart):
    healthy = "trap 'exit 75' USR1\n" + until(starts(4)) + tell(FINISHED, "a")
    failing = f"if {starts(1)}; then {tell(ERROR, 'b')} exit 1; fi\n" * restart + tell(why, "b") + "exit 78"
    assert cluster.run({"a": healthy, "b": failing}) == (0 if restart else 78)
    assert not cluster.lines("requests")


def test_a_step_that_starts_again_is_no_launch_and_so_ends_no_drain(cluster):
    note = f'echo "${{{environment.RESTARTS}:-0}}" >> "$HOME/restarts"\n'
    failing = f"{note}if {starts(1)}; then {tell(ERROR, 'b')} exit 1; fi\n{tell(FINISHED, 'b')}"
    assert cluster.run({"a": until(starts(2)) + tell(FINISHED, "a"), "b": failing}) == 0
    assert cluster.lines("restarts") == ["0", "1"]


def test_a_drained_replica_that_outlives_the_others_does_not_finish_the_job(cluster, monkeypatch):
    monkeypatch.setattr(requeues, "backoff", lambda *_, **__: PATIENCE)
    monkeypatch.setattr(slurm_steps, "say", lambda _: (cluster.folder / "said").touch())
    drained = until('[ -e "$HOME/said" ]') + tell(DRAINED, "a")
    assert cluster.run({"a": drained, "b": tell(ERROR, "b") + "exit 1"}) == 1
    assert "requeue 1" in cluster.lines("requests")


@pytest.mark.parametrize("late", [False, True], ids=["before the end", "after the end"])
def test_a_job_that_finishes_without_its_evicted_replica_exits_0_and_names_it(cluster, monkeypatch, capfd, late):
    def end(steps, step, end=slurm_steps.Steps._end):
        (cluster.folder / "ended").touch()
        return end(steps, step)

    monkeypatch.setattr(slurm_steps.Steps, "_end", end)
    second = until('[ -e "$HOME/ended" ]')
    steps = {"a": second * (not late) + tell(FINISHED, "a"), "b": second * late + tell(EVICTED, "b") + "exit 1"}
    assert cluster.run(steps) == 0
    assert len(cluster.lines("steps")) == 2 and not cluster.lines("requests")
    assert "ended without replica 0, which was evicted: It erred" in capfd.readouterr().out


@pytest.mark.parametrize("folder_is_away", [False, True])
def test_an_eviction_that_leaves_too_few_requeues_the_job_without_that_node(cluster, monkeypatch, folder_is_away):
    def away(*_):
        raise OSError("It is away")

    if folder_is_away:
        monkeypatch.setattr(slurm, "attempt", away)
    healthy = "trap 'exit 75' USR1; touch \"$HOME/ready\"\n" + until("false")
    evicted = until('[ -e "$HOME/ready" ]') + tell(EVICTED, "b") + "exit 1"
    assert cluster.run({"a": healthy, "b": evicted}, settings={"fault_tolerance.min_replica_size": 2}) == 1
    assert cluster.lines("requests")[-2:] == ["requeue 1", "update JobId=1 ExcNodeList=b"]


@pytest.mark.parametrize(("finished", "code"), [(True, 0), (False, 1)])
def test_an_evicted_task_exits_0_only_if_the_run_has_finished(cluster, monkeypatch, capfd, finished, code):
    def run(settings, *_):
        if finished:
            RunFolder(settings).mark_finished(settings.training.steps)
            assert spool.flush(PATIENCE)
        return EVICTED

    monkeypatch.setattr(host, "_run", run)
    monkeypatch.setattr(host, "check_host", lambda *_: None)
    monkeypatch.setattr(host, "write_termination", lambda _: None)
    monkeypatch.setattr(host, "_STOP_SIGNALS", ())
    del os.environ["TORCHFT_LIGHTHOUSE"]
    arguments = flags({"job.config_file": DEMO, "job.dump_folder": cluster.folder / "run"})
    assert host.run_host(arguments, Shape(1, 1, 29400), None) == code
    assert ("finished without replica 0, which was evicted: It erred" in capfd.readouterr().out) == finished


def test_the_faulty_hosts_of_a_replica_are_excluded_and_not_the_one_that_ends_first(cluster):
    step = tell(ERROR, "a") + tell(host_fault("no GPU"), "b") + tell(host_fault("no mount"), "c")
    assert cluster.run({"a,b,c": f"trap '' USR1\n{step}"}, 3) == 1
    assert cluster.lines("requests") == ["requeue 1", "update JobId=1 ExcNodeList=b,c"]


@pytest.mark.parametrize(("state", "requests"), [("RUNNING", ["requeue 1"]), ("CANCELLED", [])])
def test_a_requeue_waits_for_a_controller_that_is_away_or_busy(cluster, state, requests):
    fails_twice = 'echo >> "$0.calls"; [ "$(wc -l < "$0.calls")" -gt 2 ] || exit 1\n'
    cluster.command("squeue", f"{fails_twice}echo {state}")
    cluster.command("scontrol", f'[ "$1" != requeue ] || {{ {fails_twice} }}\n{COMMANDS["scontrol"]}')
    assert cluster.run({"a": "exit 75"}) == 75
    assert cluster.lines("requests") == requests


def test_a_requeued_job_goes_on_from_its_checkpoints_whatever_the_settings_say(cluster):
    (saved := cluster.folder / "run" / "checkpoint" / "step-3").mkdir(parents=True)
    (saved / ".metadata").touch()
    settings = {"fault_tolerance.enable": False, "resilience.auto_continue_train": False}
    with pytest.raises(BadInput, match="auto_continue_train"):
        cluster.run({"a": tell(FINISHED, "a")}, settings=settings)
    os.environ["SLURM_RESTART_COUNT"] = "1"
    assert cluster.run({"a": tell(FINISHED, "a")}, settings=settings) == 0


def test_a_stop_that_also_kills_the_sites_hook_is_no_fault_of_the_host(tmp_path):
    settings = {"job.dump_folder": tmp_path, "resilience.health_check_command": "sh -c 'kill $PPID $$'"}
    command = [BIN / "titan-elastic", "replica", f"--job.config_file={DEMO}", *flags(settings)]
    done = subprocess.run(command, capture_output=True, text=True, timeout=PATIENCE)
    assert done.returncode == 75, done.stderr


def test_a_restart_waits_for_a_controller_that_is_away(cluster):
    cluster.command("squeue", 'echo >> "$0.calls"; [ "$(wc -l < "$0.calls")" -gt 5 ] && touch "$HOME/back"')
    failing = f"if {starts(1)}; then {tell(ERROR, 'b')} exit 1; fi\n"
    failing += f'touch "$HOME/again"; [ -e "$HOME/back" ] || exit 1\n{tell(FINISHED, "b")}'
    assert cluster.run({"a": until('[ -e "$HOME/again" ]') + tell(FINISHED, "a"), "b": failing}) == 0
    assert cluster.lines("squeue.calls")[5:] and len(cluster.lines("steps")) == 3


def test_the_users_defaults_for_squeue_are_dropped_and_an_empty_answer_is_not_waited_out(cluster, monkeypatch):
    monkeypatch.setattr(slurm_job, "_CONTROLLER_SECONDS", 1)
    os.environ.update(SQUEUE_PARTITION="other", SINFO_PARTITION="other")
    cluster.command("squeue", 'case "$*" in *%T*) echo "asked$SQUEUE_PARTITION$SINFO_PARTITION" >> "$0.calls";; esac')
    assert cluster.run({"a": "exit 75"}) == 75
    assert (cluster.lines("squeue.calls"), cluster.lines("requests")) == (["asked"], ["requeue 1"])


@pytest.mark.parametrize(
    ("others", "reserved", "excluded"),
    [
        ("'c idle~' 'd mixed'", None, ["a,b"]),
        ("'c idle' 'd drained' 'e down' 'f idle*' 'g reserved'", None, ["a"]),
        ("'c reserved' 'd idle'", "a,b,c", ["a"]),
        ("'c idle' 'd idle'", "a,b", []),
    ],
)
def test_as_many_faulty_nodes_are_excluded_as_usable_ones_can_replace(cluster, others, reserved, excluded):
    cluster.command("sinfo", f"printf '%s\\n' 'a allocated' 'b completing' {others}")
    if reserved:
        os.environ["SLURM_JOB_RESERVATION"] = "ours"
        shown = f'[ "$2" != reservation ] || exec echo "ReservationName=ours\n   Nodes={reserved} NodeCnt=3"'
        cluster.command("scontrol", f"{shown}\n{COMMANDS['scontrol']}")
    step = tell(host_fault("no GPU"), "a") + tell(host_fault("no GPU"), "b")
    assert cluster.run({"a,b": f"trap '' USR1\n{step}"}, 2) == 1
    assert cluster.lines("requests") == ["requeue 1", *(f"update JobId=1 ExcNodeList={nodes}" for nodes in excluded)]


@pytest.mark.parametrize(("steady_seconds", "excluded"), [(0, []), (3600, ["update JobId=1 ExcNodeList=b"])])
@pytest.mark.parametrize("between", ["a restart", "a requeue"])
def test_two_failures_exclude_a_node_with_no_long_run_between(cluster, monkeypatch, between, steady_seconds, excluded):
    monkeypatch.setattr(requeues, "_STEADY_SECONDS", steady_seconds)
    failing = tell(ERROR, "b") + "exit 1"
    if between == "a restart":
        stopped = f"trap 'exit 75' USR1\nif {starts(3)}; then kill -USR1 $PPID; {until('false')} fi\n"
        cluster.run({"a": "trap 'exit 75' USR1\n" + until("false"), "b": stopped + failing})
    else:
        cluster.run({"b": failing})
        cluster.run({"b": failing})
    assert [line for line in cluster.lines("requests") if line != "requeue 1"] == excluded


def test_at_the_time_limit_the_job_is_requeued_before_its_steps_have_ended(cluster):
    cluster.command("squeue", 'case "$*" in *%T*) echo COMPLETING TimeLimit;; *%r) echo TimeLimit;; esac')
    step = "trap '' USR1; kill -TERM $PPID\n" + until('[ -e "$HOME/requests" ]') + tell(host_fault("no GPU"), "a")
    assert cluster.run({"a": step}, settings={"resilience.shutdown_timeout_seconds": 5}) == 1
    assert cluster.lines("requests") == ["requeue 1", "update JobId=1 ExcNodeList=a"]


@pytest.mark.parametrize(
    ("stuck", "ended_by", "code"),
    [("read_settings", "a signal", 75), ("preflight", "a signal", 75), ("preflight", "the deadline", 1)],
)
def test_a_script_that_storage_holds_at_its_start_is_requeued(cluster, monkeypatch, stuck, ended_by, code):
    def hang(_):
        if ended_by == "a signal":
            os.kill(os.getpid(), signal.SIGUSR1)
        hangs.set()
        mended.wait(PATIENCE)

    hangs, mended = threading.Event(), threading.Event()
    monkeypatch.setattr(early_checks, stuck, hang)
    monkeypatch.setattr(early_checks, "any_wait", lambda _: "/mnt/saves" if hangs.is_set() else None)
    monkeypatch.setattr(early_checks, "time", SimpleNamespace(monotonic=itertools.count(step=400).__next__))
    try:
        assert cluster.run({"a": ""}) == code
    finally:
        mended.set()
    assert cluster.lines("requests")[-1] == "requeue 1" and not cluster.lines("steps")


def test_attempts_that_started_nothing_leave_the_guard_against_another_runs_checkpoints_on(cluster):
    cluster.keep_updates()
    (saved := cluster.folder / "run" / "checkpoint" / "step-3").mkdir(parents=True)
    (saved / ".metadata").touch()
    settings = {"fault_tolerance.enable": False, "resilience.auto_continue_train": False}
    for number, node in enumerate("ab"):
        assert cluster.attempt(number, node, "", settings | {"job.config_file": cluster.folder / "absent.toml"}) == 1
    with pytest.raises(BadInput, match="auto_continue_train"):
        cluster.attempt(2, "c", tell(FINISHED, "c"), settings)


def test_nodes_that_lacked_the_config_file_before_the_first_start_are_let_back_and_later_ones_are_not(cluster):
    cluster.keep_updates()
    absent = {"job.config_file": cluster.folder / "absent.toml"}
    assert [cluster.attempt(number, node, "", absent) for number, node in enumerate("ab")] == [1, 1]
    assert cluster.lines("ExcNodeList") == ["a,b,z"]
    assert cluster.attempt(2, "c", "exit 75") == 75
    assert cluster.lines("ExcNodeList") == ["z"]
    assert cluster.lines("Comment") == ["mine [titan-elastic: attempts 0 to 1 failed]"]
    assert [cluster.attempt(3, "a", "", absent), cluster.attempt(4, "c", "exit 75")] == [1, 75]
    assert cluster.lines("ExcNodeList") == ["a,z"]


def repeated(step, node):
    return tell(Exit(outcome="fatal", reason="repeated_failure", failed_step=step), node) + "exit 78"


def test_a_repeated_failure_is_tried_on_another_node_and_is_fatal_if_it_gets_no_further_there(cluster):
    cluster.keep_updates()
    attempts = [("a", 11), ("b", 500), ("c", 500)]
    codes = [cluster.attempt(number, node, repeated(step, node)) for number, (node, step) in enumerate(attempts)]
    assert codes == [1, 1, 78]
    assert cluster.lines("requests").count("requeue 1") == 2 and cluster.lines("ExcNodeList") == ["a,b,z"]


def test_a_repeated_failure_is_fatal_where_nothing_could_tell_that_it_came_back(cluster):
    cluster.command("scontrol", f'[ "$1" != update ] || exit 1\n{COMMANDS["scontrol"]}')
    assert cluster.run({"a": repeated(11, "a")}) == 78 and not cluster.lines("requests")


def test_a_failure_that_repeats_at_one_step_on_two_nodes_is_the_jobs_own(cluster):
    second = "trap '' USR1\n" + 'touch "$HOME/ready"\n' + repeated(11, "b")
    first = "trap '' USR1\n" + until('[ -e "$HOME/ready" ]') + repeated(11, "a")
    assert cluster.run({"a": first, "b": second}) == 78 and not cluster.lines("requests")


def test_a_repeated_failure_does_not_hide_a_guards_abort(cluster):
    later = "trap 'stop=1' USR1; touch \"$HOME/ready\"\n" + until('[ "$stop" ]')
    later += tell(Exit(outcome="fatal", reason="guard"), "b")
    assert cluster.run({"a": until('[ -e "$HOME/ready" ]') + repeated(11, "a"), "b": later}) == 78


def test_a_node_with_fewer_gpus_that_keeps_half_of_the_job_out_is_excluded(cluster):
    ready = '[ -e "$HOME/ready" ]'
    short = "trap 'stop=1' USR1; touch \"$HOME/ready\"\n" + until('[ "$stop" ]')
    short += tell(Exit(outcome="interrupted", reason="signal"), "a", 7)
    refused = {node: until(ready) + tell(MORE_RANKS, node, 8) + "exit 1" for node in "bc"}
    assert cluster.run({"a": short} | refused) == 1
    assert cluster.lines("requests") == ["requeue 1", "update JobId=1 ExcNodeList=a"]


@pytest.mark.parametrize(
    ("training", "usable", "field"),
    [("ac", "abcd", "none"), ("a", "ab", "none"), ("a", "abc", "%x"), ("a", "abc", "%n")],
    ids=["one of three", "no spare node", "the spare is excluded", "a nodelist"],
)
def test_a_refusal_by_a_replica_with_fewer_gpus_uses_up_no_restart_and_no_requeue(cluster, training, usable, field):
    cluster.command("squeue", f'case "$*" in *{field}) echo c;; esac\n{COMMANDS["squeue"]}')
    cluster.command("sinfo", "\n".join(f"echo {node} idle" for node in usable))
    others = {node: until(starts(6)) + tell(FINISHED, node) for node in training}
    refused = f"if {starts(6)}; then {tell(FINISHED, 'b')} exit; fi\n{tell(MORE_RANKS, 'b', 8)} exit 1"
    assert cluster.run(others | {"b": refused}) == 0


def test_a_replicas_second_host_that_is_short_of_a_gpu_is_excluded_though_only_the_first_was_refused(cluster):
    refused = Exit(outcome="failed", reason="refused", refused_for="settings_or_ranks", peer_ranks=16)
    script = "trap '' USR1\n" + tell(refused, "a", 16) + tell(Exit(outcome="failed", reason="killed"), "b", 14)
    assert cluster.run({"a,b": script + "exit 1"}, hosts_per_replica=2) == 1
    assert cluster.lines("requests") == ["requeue 1", "update JobId=1 ExcNodeList=b"]


def test_an_arrays_task_that_a_replica_with_fewer_gpus_refuses_is_requeued_more_than_five_times(cluster):
    assert [cluster.attempt(number, "a", tell(MORE_RANKS, "a", 8) + "exit 1") for number in range(6)] == [1] * 6
    assert cluster.lines("requests") == ["requeue 1"] * 6
