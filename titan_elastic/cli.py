"""The `titan-elastic` command: parses its arguments, and runs the subcommand."""

import argparse
import contextlib
import json
import sys
from collections.abc import Callable, Sequence
from pathlib import Path

from titan_elastic.config.errors import BadInput
from titan_elastic.config.resolve import STOCK_HEARTBEAT_TIMEOUT_MS, resolve
from titan_elastic.launch.settings import ARGUMENTS, read_settings
from titan_elastic.launch.trace_flags import add_trace_flags, node_count, number
from titan_elastic.protocol.commands import USAGE
from titan_elastic.protocol.faults import KINDS

_CANNOT_TELL = 3


def _at_least(least: int) -> Callable[[str], int]:
    def whole_number(text: str) -> int:
        if not text.isdecimal() or int(text) < least:
            raise argparse.ArgumentTypeError(f"should be a whole number, at least {least}")
        return int(text)

    return whole_number


def _add_plan_flags(plan: argparse.ArgumentParser) -> None:
    plan.add_argument("--replicas", type=_at_least(1), metavar="N", help="(fault_tolerance.group_size)")
    plan.add_argument("--spares", type=_at_least(0), default=0, metavar="K", help="(0)")
    plan.add_argument("--min-nodes-per-replica", type=node_count, metavar="K", help="that hold the model (as now)")
    plan.add_argument("--json", action="store_true", help="print its figures")
    add_trace_flags(plan, default_speed="1")
    rate = plan.add_argument_group("or a failure rate")
    rate.add_argument("--mtbf-hours", type=number(1e-3), metavar="H", help="the mean time between one node's faults")
    rate.add_argument("--repair-hours", type=number(0), metavar="H", help="until that node is back or replaced (0)")
    job = plan.add_argument_group("the job")
    job.add_argument(
        "--history", type=Path, nargs="+", default=[], metavar="RUN_DIR", help="a run that shows what is not given"
    )
    job.add_argument("--step-seconds", type=number(1e-3), metavar="S", help="of the whole group")
    job.add_argument("--state-gb", type=number(1e-6), metavar="GB", help="weights and optimizer state, as a checkpoint")
    job.add_argument("--link-gbits", type=number(1e-6), metavar="GBIT", help="a second, of each node, between replicas")
    job.add_argument("--restart-seconds", type=number(0), metavar="S", help="a cold start, to the end of its warm-up")
    job.add_argument(
        "--stall-seconds", type=number(0), metavar="S", help="until a death is noticed (as of a silent host)"
    )
    job.add_argument("--save-seconds", type=number(0), metavar="S", help="to write a checkpoint (at the link's speed)")


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="titan-elastic", description="Elastic, fault-tolerant TorchTitan training.")
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")

    def command(name: str, summary: str, settings: bool = False) -> argparse.ArgumentParser:
        epilog = f"Settings: {ARGUMENTS}" if settings else None
        return commands.add_parser(name, help=summary, description=summary, epilog=epilog, allow_abbrev=False)

    command("demo", "a short run with a kill and a rejoin, in outputs/demo")
    launch = command("launch", "run a lighthouse and several replicas on this machine", settings=True)
    launch.add_argument("--replicas", type=_at_least(1), required=True, metavar="N")
    launch.add_argument("--spares", type=_at_least(0), default=0, metavar="K", help="more replicas, that stand by (0)")
    launch.add_argument("--nproc-per-replica", type=_at_least(1), default=1, metavar="M", help="ranks in each (1)")
    launch.add_argument(
        "--fault",
        action="append",
        default=[],
        metavar="KIND:REPLICA@STEP[+MOMENT]",
        help=f"{', '.join(KINDS)}; or lighthouse@STEP, stall@STEP, ioerror@STEP",
    )
    launch.add_argument(
        "--max-restarts", type=_at_least(0), default=5, metavar="N", help="of a replica that makes no progress (5)"
    )
    launch.add_argument(
        "--chaos", type=_at_least(0), metavar="SEED", help="fire random faults of every kind but corrupt"
    )
    launch.add_argument("--chaos-every", type=_at_least(1), default=10, metavar="STEPS", help="on average (10)")
    add_trace_flags(launch, default_speed="for a median of 30 s between faults")
    _add_plan_flags(
        command("plan", "predict goodput; recommend a replica size, spares and a checkpoint interval", True)
    )
    lighthouse = command("lighthouse", "run the coordinator for replicas that you start yourself")
    lighthouse.add_argument(
        "--bind",
        default="127.0.0.1:29510",
        metavar="HOST:PORT",
        help="127.0.0.1:29510; for several hosts, 0.0.0.0:29510",
    )
    lighthouse.add_argument(
        "--heartbeat-timeout-ms",
        type=_at_least(100),
        default=STOCK_HEARTBEAT_TIMEOUT_MS,
        metavar="MS",
        help="a replica that is silent for this long is dropped (5000)",
    )
    replica = command("replica", "run this host's part of a replica, with exit codes for a scheduler", settings=True)
    replica.add_argument(
        "--hosts", metavar="NAMES", help="the host of each index: a,b,c or a pattern such as pod-{}.svc (Kubeflow's)"
    )
    slurm = command("slurm", "be a Slurm batch script: run the replicas, and requeue the job", settings=True)
    slurm.add_argument("--max-requeues", type=_at_least(0), default=100, metavar="N", help="(100)")
    slurm.add_argument("--lighthouse-port", type=_at_least(0), default=0, metavar="PORT", help="(any)")
    slurm.add_argument(
        "--first-replica", type=_at_least(0), metavar="ID", help="to add replicas to a running job: the first one's id"
    )
    for scheduled in (replica, slurm):
        scheduled.add_argument(
            "--spares", type=_at_least(0), default=0, metavar="K", help="how many of the job's replicas stand by (0)"
        )
        scheduled.add_argument("--hosts-per-replica", type=_at_least(1), default=1, metavar="K", help="(1)")
        scheduled.add_argument("--nproc-per-host", type=_at_least(1), metavar="M", help="(one for each GPU)")
        scheduled.add_argument(
            "--master-port", type=_at_least(1), default=29400, metavar="PORT", help="torchrun's, plus the id (29400)"
        )
    command("config", "check the settings, and print them as JSON", settings=True)
    doctor = command("doctor", "check the versions, the devices, the lighthouse and the folders", settings=True)
    doctor.add_argument("--train", action="store_true", help="also train, through a kill, a heal, a save and a resume")
    doctor.add_argument("--replicas", type=_at_least(1), metavar="N", help="with --train (2, where they fit)")
    doctor.add_argument("--nproc-per-replica", type=_at_least(1), metavar="M", help="with --train (all the GPUs)")
    verify = command("verify", "check a run's history against the guarantees: exit 0 valid, 1 invalid, 3 cannot tell")
    verify.add_argument(
        "--against",
        type=Path,
        nargs="+",
        action="extend",
        default=[],
        metavar="OTHER_DIR",
        help="also compare it with the run in these folders, step by step: exit 1 if they part",
    )
    status = command("status", "who is in, at which step, the last checkpoint, and recent incidents")
    status.add_argument("--watch", action="store_true", help="keep it up to date, until Ctrl-C")
    report = command("report", "write report.html in the first RUN_DIR: lanes, loss, incidents, goodput, the verdict")
    report.add_argument("--json", action="store_true", help="print its figures")
    ctl = command("ctl", "steer a running job: exit 0 done, 1 not done, 3 cannot tell")
    ctl.add_argument("run_dir", type=Path, metavar="RUN_DIR")
    ctl.add_argument("words", nargs="+", metavar="COMMAND", help=USAGE)
    ctl.add_argument("--wait", type=_at_least(1), default=900, metavar="SECONDS", help="for the members to agree (900)")
    export = command("export", "write a checkpoint's model and tokenizer in Hugging Face's format")
    export.epilog = f"Only for a checkpoint that does not describe its model, add the run's settings: {ARGUMENTS}"
    export.add_argument("--step", type=_at_least(0), metavar="N", help="(the newest)")
    for reader in (verify, status, report):
        reader.add_argument(
            "run_dirs", type=Path, nargs="+", metavar="RUN_DIR", help="several, where the replicas share no folder"
        )
    export.add_argument("run_dir", type=Path, metavar="RUN_DIR")
    export.add_argument("out_dir", metavar="OUT_DIR", help="a new or an empty folder")
    return parser


def _run(options: argparse.Namespace, settings: list[str]) -> int:
    # Each command imports only what it needs, so that a mistake in the input is answered at once.
    if options.command == "demo":
        from titan_elastic.launch.demo import run_demo

        return run_demo()
    if options.command == "launch":
        from titan_elastic.launch.job import Chaos, plan_job
        from titan_elastic.launch.replay import plan_replay

        replay = plan_replay(options)
        chaos = None if options.chaos is None else Chaos(options.chaos, options.chaos_every)
        ranks, restarts = options.nproc_per_replica, options.max_restarts
        job = plan_job(settings, options.replicas, ranks, options.fault, restarts, chaos, options.spares)
        from titan_elastic.launch.launcher import Launcher

        return Launcher(job, replay).run()
    if options.command == "plan":
        from titan_elastic.launch.plan import run_plan

        _refuse_different_jobs(options.history)
        return run_plan(options, settings)
    if options.command == "lighthouse":
        from titan_elastic.launch.lighthouse import serve

        serve(options.bind, options.heartbeat_timeout_ms)
        return 0
    if options.command in ("replica", "slurm"):
        from titan_elastic.launch.host import Shape, run_host
        from titan_elastic.launch.slurm import BatchJob

        shape = Shape(options.hosts_per_replica, options.nproc_per_host, options.master_port, options.spares)
        if options.command == "replica":
            return run_host(settings, shape, options.hosts)
        return BatchJob(settings, shape, options.max_requeues, options.first_replica).run(options.lighthouse_port)
    if options.command == "doctor" and options.train:
        from titan_elastic.launch.rehearsal import rehearse

        return rehearse(settings, options.replicas, options.nproc_per_replica)
    if options.command == "doctor":
        if options.replicas or options.nproc_per_replica:
            raise BadInput("--replicas and --nproc-per-replica need --train")
        from titan_elastic.launch.doctor import examine_setup

        return examine_setup(settings)
    if options.command == "config":
        resolved = resolve(read_settings(settings), None, lambda text: print(f"warning: {text}", file=sys.stderr))
        print(json.dumps(resolved.as_written(), indent=2, default=str))
        return 0
    run_dirs = [options.run_dir] if "run_dir" in options else options.run_dirs
    for run_dir in [*run_dirs, *getattr(options, "against", [])]:
        if _is_no_folder(run_dir):
            raise BadInput(f"{run_dir} is no folder. RUN_DIR is the run's job.dump_folder")
    if options.command == "export":
        from titan_elastic.launch.export import export

        return export(options.run_dir, options.out_dir, options.step, settings)
    if options.command == "ctl":
        from titan_elastic.launch.ctl import steer

        return steer(options.run_dir, options.words, options.wait)
    return _read_run(options)


def _is_no_folder(path: Path) -> bool:
    """Says whether there is surely no folder at `path`. An error of storage is left for its reader to tell of."""
    try:
        return not path.is_dir()
    except OSError:
        return False


def _refuse_different_jobs(run_dirs: Sequence[Path]) -> None:
    """Raises BadInput unless the folders are of one job. A folder that never joined a job has no id."""
    jobs: dict[str, Path] = {}
    for run_dir in run_dirs:
        with contextlib.suppress(OSError):  # The readers tell of an error of storage.
            if job := (run_dir / "job" / "id").read_text(errors="replace").strip():
                jobs.setdefault(job, run_dir)
    if len(jobs) > 1:
        named = " and ".join(f"{run_dir} is of job {job[:40]!r}" for job, run_dir in jobs.items())
        raise BadInput(f"These are folders of different jobs: {named}. Name only the folders of one job's replicas")


def _compare_runs(run_dirs: Sequence[Path], other_dirs: Sequence[Path]) -> int:
    _refuse_different_jobs(other_dirs)
    from titan_elastic.history.compare import compare_folders

    verdict, comparison = compare_folders(run_dirs, other_dirs)
    print("\n".join([*verdict.lines(), "", f"Against {' with '.join(map(str, other_dirs))}:", *comparison.lines()]))
    codes = (verdict.code, comparison.code)
    return 1 if 1 in codes else max(codes)  # What is surely wrong comes before what is not known.


def _read_run(options: argparse.Namespace) -> int:
    run_dirs = list(dict.fromkeys(options.run_dirs))
    _refuse_different_jobs(run_dirs)
    if options.command == "verify" and options.against:
        return _compare_runs(run_dirs, list(dict.fromkeys(options.against)))
    if options.command == "verify":
        from titan_elastic.history.verify import examine

        _, verdict = examine(*run_dirs)
        print("\n".join(verdict.lines()))
        return verdict.code
    if all(_is_no_folder(run_dir / "history") for run_dir in run_dirs) and not getattr(options, "watch", False):
        raise BadInput(f"{run_dirs[0]} has no history. RUN_DIR is the job.dump_folder of a run that has started")
    if options.command == "status":
        from titan_elastic.observe.status_screen import show_status

        return 0 if show_status(*run_dirs, watch=options.watch) else _CANNOT_TELL
    from titan_elastic.observe.report import write_report

    path, figures = write_report(*run_dirs, must_write=not options.json)
    print(json.dumps(figures, indent=2) if options.json else path)
    return _CANNOT_TELL if figures["unread"] else 0


def main(argv: Sequence[str] | None = None) -> int:
    parser = _parser()
    if sum(word.startswith("-") for word in argv or sys.argv) > 2000:  # argparse takes quadratic time.
        parser.error("more than 2000 flags. Put the settings in a file")
    options, rest = parser.parse_known_args(argv)
    if rest and options.command not in ("launch", "plan", "config", "doctor", "replica", "slurm", "export"):
        parser.error(f"unrecognized arguments: {' '.join(rest)}")
    try:
        return _run(options, rest)
    except BadInput as error:
        print(f"error: {error}", file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        return 130


if __name__ == "__main__":
    sys.exit(main())
