"""What the launcher shows of the history: the job's progress, and a summary. Nothing that it decides rests on this."""

import contextlib
import functools
import time
from collections.abc import Callable, Iterator
from pathlib import Path

from rich.console import Console

from titan_elastic.history.events import Event
from titan_elastic.history.reader import HistoryTail
from titan_elastic.history.verdict import Verdict
from titan_elastic.history.verify import examine
from titan_elastic.launch.apart import Apart, attempt
from titan_elastic.observe.progress import Progress
from titan_elastic.observe.summary import summarize

_POLL_SECONDS = 0.05
_BATCH = 50
_MOST_BATCHES = 20
_LAST_LINES_SECONDS = 3.0


class Reporter:
    def __init__(self, run_dir: Path, steps: int, earlier: list[str]) -> None:
        """`earlier` names the processes of former launches."""
        self._run_dir, self._began = run_dir, time.time()
        self._console = Console(highlight=False, markup=False)
        self._progress = Progress(self._console, steps)
        self._reader = Apart(functools.partial(_follow, run_dir, earlier))

    def __enter__(self) -> "Reporter":
        self._progress.__enter__()
        return self

    def __exit__(self, *_: object) -> None:
        now = time.monotonic()
        while not self._reader.over and time.monotonic() < now + _LAST_LINES_SECONDS and self._show_batch(0.1) < now:
            pass
        self._reader.close()
        self._progress.__exit__()

    def show(self, event: Event) -> None:
        with contextlib.suppress(KeyError, IndexError, TypeError, ValueError):  # A damaged line.
            if event["time"] >= self._began:
                self._progress.show(event)

    def catch_up(self) -> None:
        for _ in range(_MOST_BATCHES):
            self._show_batch(0)

    def summarize(self, cancelled: Callable[[], object], *, trained: bool, whole: bool) -> Verdict:
        """Prints the summary, and gives the verdict. If the run folder is away, that is "cannot tell".

        A folder that takes no writes may still be read. `whole` says whether it has all of the history.
        """
        lines: list[str] = []
        verdict = Verdict()
        if not whole:
            verdict.doubted(0, f"{self._run_dir} lacks the end of the history")
        else:
            try:
                lines, verdict = attempt(self._examine, cancelled)
            except OSError as error:
                verdict.doubted(0, f"{self._run_dir} could not be read: {error}")
        if lines or trained:
            lines = lines or [f"Verify:   {verdict.word} ({verdict.doubts[0][0]})"]
            self._console.print("\n" + "\n".join(lines), soft_wrap=True)
        return verdict

    def _examine(self) -> tuple[list[str], Verdict]:
        tree, verdict = examine(self._run_dir)
        return summarize(tree, verdict, self._began) if tree.commits else [], verdict

    def _show_batch(self, seconds: float) -> float:
        """Shows the next batch of events, if there is one. Gives the time up to which all are now shown, or 0."""
        for complete, batch in self._reader.take(seconds):
            for event in batch:
                self.show(event)
            return complete
        return 0.0


def _follow(run_dir: Path, earlier: list[str]) -> Iterator[tuple[float, list[Event]]]:
    tail = HistoryTail(run_dir, without=earlier, prefix="replica-")
    while True:
        began, found = time.monotonic(), tail.poll()
        for first in range(0, len(found), _BATCH):
            yield 0.0, found[first : first + _BATCH]
        yield began, []
        time.sleep(_POLL_SECONDS)
