"""Keeps a file that is broken, or still being copied, from stopping a replica that does not need it."""

from collections.abc import Callable, Sequence
from pathlib import Path

from titan_elastic.config.errors import BadInput
from titan_elastic.corpus.index import DataFile

Look = Callable[[Sequence[Path]], list[DataFile]]


def sound_files(look: Look, paths: Sequence[Path], *, run_exists: bool) -> tuple[list[DataFile], BadInput | None]:
    """Gives the files that `look` accepts, and what is wrong with the first of the others.

    A replica that rejoins a job reads only the job's files, and learns which those are when it heals. So for a run that
    exists, a fault is held back until someone would take the file in.
    """
    files, problem = _sort_out(look, paths) if run_exists else (look(paths), None)
    if problem and not files:
        raise problem
    return files, problem


def _sort_out(look: Look, paths: Sequence[Path]) -> tuple[list[DataFile], BadInput | None]:
    try:
        return look(paths), None
    except BadInput as error:
        if len(paths) == 1:
            return [], error.with_traceback(None)
    first, second = _sort_out(look, paths[: len(paths) // 2]), _sort_out(look, paths[len(paths) // 2 :])
    return first[0] + second[0], first[1] or second[1]
