"""`titan-elastic export`: chooses a checkpoint, and has it converted into a folder that appears whole or not at all."""

import contextlib
import logging
import os
import shutil
import signal
import sys
import uuid
from collections.abc import Iterator, Sequence
from pathlib import Path

from titan_elastic.config.errors import BadInput
from titan_elastic.config.load import load_settings, named_recipe
from titan_elastic.config.schema import Settings
from titan_elastic.config.versions import check_versions
from titan_elastic.config.weights import resolve_weights
from titan_elastic.job.background import brief
from titan_elastic.launch.settings import read_settings
from titan_elastic.storage.directory import CheckpointDirectory, checkpoint_location, damage, noted_folder
from titan_elastic.storage.manifest import Manifest
from titan_elastic.storage.step_folder import DCP_METADATA
from titan_elastic.storage.store import Store, check_location

_TRIES = 3
_WITHOUT_A_CONFIG = ("checkpoint.folder", "checkpoint.export_dtype")


def export(run_dir: Path, out_dir: str, step: int | None, argv: Sequence[str]) -> int:
    """Exports a checkpoint, and gives the exit code. `argv` has the run's config, which only some checkpoints need."""
    os.environ["CUDA_VISIBLE_DEVICES"] = ""  # A live run may need all of their memory.
    logging.getLogger("absl").setLevel(logging.ERROR)  # Importing the data loader warns of a profiler.
    out = _vacant(out_dir)
    named = bool(named_recipe(argv)) or any(flag.replace("-", "_").startswith("__job.config_file") for flag in argv)
    settings = read_settings(argv) if named else load_settings(argv, recipe={})
    if not named and (idle := [key for key in settings.sources.given if key not in _WITHOUT_A_CONFIG]):
        raise BadInput(f"--{idle[0]} has an effect on an export only with the run's config file or recipe")
    settings = resolve_weights(settings, _warn).replace("job", dump_folder=str(run_dir))
    directory = _directory(run_dir, settings)
    previous = signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    try:
        manifest = _export_from(directory, step, settings, out, named=named)
    except BadInput:
        raise
    except Exception as error:
        if not isinstance(error, OSError) and not type(error).__module__.startswith("botocore"):
            raise
        print(f"error: Could not export from {directory.store.location} to {out}: {brief(error)}", file=sys.stderr)
        return 1
    finally:
        signal.signal(signal.SIGTERM, previous)
    print(f"Exported step {manifest.step} to {out}")
    return 0


def _export_from(
    directory: CheckpointDirectory, step: int | None, settings: Settings, out: Path, *, named: bool
) -> Manifest:
    """Exports the chosen checkpoint, and chooses again if it disappears.

    A live run may delete the checkpoint meanwhile. Open files outlast that, but not on S3 or NFS.
    """
    for _ in range(_TRIES):
        chosen = _choose(directory, step)
        folder = directory.folder(chosen)
        try:
            manifest = _manifest(directory, chosen, named=named)
            with (
                directory.store.holding(f"{folder}/{name}" for name in manifest.files),
                _drafted(out) as draft,
            ):
                _check(directory.store, folder, manifest)
                check_versions()
                from titan_elastic.titan.checkpoints.hf_offline import convert_checkpoint

                convert_checkpoint(directory.store, folder, manifest, settings, draft, _warn, named=named)
            return manifest
        except (OSError, BadInput):
            if directory.inspect(chosen).condition in ("whole", "damaged"):
                raise
            _warn(f"The run deleted step {chosen} while it was read")
    raise OSError("the run deletes its checkpoints faster than they are read. Export a milestone, with --step")


def _directory(run_dir: Path, settings: Settings) -> CheckpointDirectory:
    if "checkpoint.folder" not in settings.sources.given and (folder := noted_folder(run_dir)):
        settings = settings.replace("checkpoint", folder=folder)
    check_location("checkpoint.folder", settings.checkpoint.folder)
    return CheckpointDirectory(checkpoint_location(settings))


def _choose(directory: CheckpointDirectory, step: int | None) -> int:
    found, rewind = [each for each in directory.survey() if each.condition != "leftover"], directory.last_rewind()
    fitting = [each.step for each in found if (not each.is_undone_by(rewind) if step is None else each.step == step)]
    if fitting:
        return fitting[-1]
    if step is None or not found:
        raise BadInput(
            f"{directory.store.location} has no whole checkpoint. RUN_DIR is the run's job.dump_folder; "
            "if its checkpoints are elsewhere, add --checkpoint.folder"
        )
    there = ", ".join(str(each.step) for each in found)
    raise BadInput(f"--step is {step}, and the steps in {directory.store.location} are: {there}")


def _manifest(directory: CheckpointDirectory, step: int, *, named: bool) -> Manifest:
    found = directory.inspect(step)
    if not found.manifest:
        raise _damaged(directory.url(step), found.problem)
    if not named and not ((model := found.manifest.model) and (model.config or model.flavor)):
        raise BadInput(
            f"The checkpoint {directory.url(step)} does not describe its model. Add what the run was started with: "
            "--job.config_file FILE or --module MODULE --config FUNCTION, and its flags"
        )
    return found.manifest


def _check(store: Store, folder: str, manifest: Manifest) -> None:
    """Checks what the export reads: not the optimizer's state, nor an export that is in the checkpoint."""
    for name, part in manifest.files.items():
        is_read = name.endswith(".distcp") or name in (DCP_METADATA, manifest.assets)
        if is_read and (problem := damage(store, f"{folder}/{name}", part, weights_only=True)):
            raise _damaged(store.url(folder), problem)


def _damaged(url: str, problem: str) -> BadInput:
    return BadInput(f"The checkpoint {url} is damaged: {problem}. Choose another with --step")


def _vacant(out_dir: str) -> Path:
    if "://" in out_dir or not out_dir:
        raise BadInput(f"OUT_DIR is {out_dir!r}, and should be a path")
    out = Path(os.path.realpath(os.path.expanduser(out_dir)))
    try:
        entries = sorted(os.listdir(out))
    except FileNotFoundError:
        return out
    except OSError as error:
        raise BadInput(f"{out_dir} cannot be OUT_DIR: {error.strerror}") from None
    if entries:
        raise BadInput(f"{out_dir} is not empty: it holds {entries[0]}. Name a new or an empty folder")
    return out


@contextlib.contextmanager
def _drafted(out: Path) -> Iterator[Path]:
    """Gives a folder whose files become those of `out`. One that exists stays, as it may be a mount or a shell's."""
    existed = out.is_dir()
    draft = (out if existed else out.parent) / f".{out.name[:64]}.partial-{uuid.uuid4().hex[:8]}"
    try:
        draft.mkdir(parents=True)
        yield draft
        store = Store(str(draft))
        for name in [*store.list(), ""]:
            store.sync(name)
        if not existed:
            draft.rename(out)
        elif os.listdir(out) != [draft.name]:
            raise OSError("something else has written there meanwhile")
        else:
            for name in sorted(store.list(), key=lambda name: name == "config.json"):  # Nothing loads without it.
                (draft / name).rename(out / name)
    finally:
        shutil.rmtree(draft, ignore_errors=True)


def _warn(text: str) -> None:
    print(f"warning: {text}", file=sys.stderr)
