"""`make bench`, or `python -m benchmarks NAME...`. docs/performance.md has the method and the figures."""

import os
import sys
import tempfile
from pathlib import Path

from benchmarks import data, methods, recovery, report, saves

BENCHMARKS = {
    "report": report.a_million_steps,
    "methods": methods.loss_against_bytes,
    "saves": saves.blocking_against_async,
    "recovery": recovery.after_faults,
    "rejoin": data.rejoin_against_steps,
    "fixed": data.fixed_batch_against_clean,
}

if __name__ == "__main__":
    if unknown := set(sys.argv[1:]) - set(BENCHMARKS):
        sys.exit(f"No benchmark {', '.join(unknown)}. There are: {', '.join(BENCHMARKS)}")
    os.environ.update(CUDA_VISIBLE_DEVICES="", OMP_NUM_THREADS="1", RUST_LOG="warn")
    for name in sys.argv[1:] or BENCHMARKS:
        print(f"== {name}", flush=True)
        with tempfile.TemporaryDirectory() as scratch:
            BENCHMARKS[name](Path(scratch))
