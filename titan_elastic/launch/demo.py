"""`titan-elastic demo`: two replicas, one of which is killed and comes back."""

import fcntl
import os
import shutil
from pathlib import Path

import titan_elastic
from titan_elastic.config.errors import BadInput
from titan_elastic.launch.job import plan_job
from titan_elastic.launch.launcher import Launcher
from titan_elastic.observe.report import write_report

_RUN_DIR = Path("outputs/demo")
_OUR_FOLDERS = {"job", "history", "logs", "outcome", "checkpoint", "stacks"}


def demo_config() -> Path:
    """Finds the demo's config, which in a wheel is inside the package, and in a checkout beside it."""
    package = Path(titan_elastic.__file__).parent
    return next(path for path in (package / "demo.toml", package.parent / "configs" / "demo.toml") if path.exists())


def run_demo() -> int:
    try:
        _RUN_DIR.mkdir(parents=True, exist_ok=True)
        fcntl.flock(os.open(_RUN_DIR, os.O_RDONLY), fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        raise BadInput(f"Another demo is running in {_RUN_DIR}") from None
    except OSError as error:
        raise BadInput(f"Cannot use {_RUN_DIR}: {error.strerror}") from None
    for name in _OUR_FOLDERS:
        shutil.rmtree(_RUN_DIR / name, ignore_errors=True)
    # On a GPU, or on many cores, the survivor would finish before the victim is back.
    os.environ.update(CUDA_VISIBLE_DEVICES="", OMP_NUM_THREADS="1")
    arguments = ["--job.config_file", str(demo_config()), "--job.dump_folder", str(_RUN_DIR)]
    print("Two replicas train Llama 3 debugmodel on the CPU. Replica 1 will be killed in step 20.", flush=True)
    launcher = Launcher(plan_job(arguments, replicas=2, ranks=1, faults=["kill:1@20"], max_restarts=3))
    code = launcher.run()
    if os.path.isdir(_RUN_DIR / "history"):
        print(f"Report:   {write_report(_RUN_DIR)[0].absolute()}")
    return code or launcher.verdict.code
