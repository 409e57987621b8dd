"""The workload of `traces`: the two-layer model, whose passes all take the same time, as if on a device.

So the survivors of a fault get no faster, and no slower while another replica does its imports on the same two cores.
"""

import contextlib
import os
import time
from pathlib import Path

from benchmarks import workload
from benchmarks.snapshots import Snapshots
from tests import tiny_model
from tests.harness import FOREVER, flags

MEMBERS = 3
FOLDER = "BENCH_PACED_FOLDER"
"""The variable that names the run's folder. Once it has a file `end`, the next pass stores the weights there."""
_PASS_SECONDS = 0.5


def settings(corpus):
    """The rate stays at its peak, since the runs end at a time and not at a step."""
    whole = workload.training_settings(seed=1) | {"training.dataset_path": corpus / "training.jsonl"}
    ours = {
        key: value for key, value in whole.items() if key.split(".")[0] in ("model", "training", "optimizer", "debug")
    }
    return ours | {"training.steps": FOREVER, "lr_scheduler.warmup_steps": 60, "lr_scheduler.decay_ratio": 0}


def slow_down(progress):
    """`progress` gives, for an engine, the number that names a snapshot. At 0 none is taken."""
    from torchtitan.training_engine import TrainingEngine

    folder = Path(os.environ[FOLDER])

    def paced(engine, *arguments, original=TrainingEngine._non_pp_forward_backward_microbatch, **named):
        if progress(engine) and (folder / "end").exists():
            with contextlib.suppress(FileExistsError):
                (folder / "last").mkdir()
                snapshots = Snapshots(folder / "last")
                snapshots.start_clock()
                snapshots.take(progress(engine), dict(engine.model_parts[0].named_parameters()))
        ends_at = time.monotonic() + _PASS_SECONDS
        result = original(engine, *arguments, **named)
        time.sleep(max(ends_at - time.monotonic(), 0))
        return result

    TrainingEngine._non_pp_forward_backward_microbatch = paced


def recipe():
    """For `titan-elastic launch --module benchmarks.paced --config recipe`."""
    slow_down(lambda engine: engine.num_completed_steps)
    chosen = {key: value for key, value in settings(Path()).items() if key != "training.dataset_path"}
    return tiny_model.recipe(flags(chosen))
