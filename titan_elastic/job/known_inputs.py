"""Remembers which paths a run has read, which tells data that is away from a path that is wrong."""

import contextlib
import glob
import hashlib
import os
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from titan_elastic.config import environment
from titan_elastic.config.errors import BadInput
from titan_elastic.config.locations import is_url
from titan_elastic.config.schema import Settings
from titan_elastic.corpus.files import Outage, Unreadable
from titan_elastic.job.folder import RunFolder


class Input(NamedTuple):
    """Data or a model's folder, as the settings or a recipe name it."""

    path: str
    field: str = ""


class Unsuitable(BadInput):
    """The data was read, and does not suit the model. No wait would change that."""


class Missing(BadInput):
    """This host lacks something that the settings need. Either they are wrong, or the host is."""

    surely = False
    """Whether it is known to be the host."""


def is_absent(path: str) -> bool:
    """Says whether a local path, glob or Megatron prefix names nothing, or an empty folder. An outage is neither."""
    if is_url(path):
        return False
    path = os.path.expanduser(path)
    try:
        with os.scandir(path) as entries:
            return not any(entries)
    except FileNotFoundError:
        return not (os.path.exists(f"{path}.bin") or any(glob.iglob(path, recursive=True)))
    except OSError as error:
        return isinstance(error, PermissionError)


@contextlib.contextmanager
def noting_absence(*inputs: Input) -> Iterator[None]:
    """Turns a refusal into Missing if one of the inputs is absent."""
    try:
        yield
    except BadInput as error:
        if isinstance(error, Unreadable | Unsuitable) or not any(is_absent(each.path) for each in inputs):
            raise
        raise Missing(str(error)) from None


def training_inputs(settings: Settings) -> list[Input]:
    return [Input(each.path, each.field or "text") for each in settings.training.file_sources]


def held_out_input(settings: Settings) -> Input | None:
    validation = settings.validation
    if not (validation.enable and validation.dataset_path):
        return None
    return Input(validation.dataset_path, validation.dataset_field or settings.training.dataset_field)


class KnownInputs:
    """Keeps an empty file for each input in `job/inputs/`. Its name is a hash, since a URL may hold a secret."""

    def __init__(self, folder: RunFolder) -> None:
        self._run, self._folder = folder, folder.path / "job" / "inputs"

    def note(self, inputs: Iterable[Input]) -> None:
        """Records the inputs. It writes nothing for those on record, so a restart does not wait for a frozen disk."""
        paths = (self._folder / _name_of(each) for each in inputs)
        with contextlib.suppress(OSError):
            if not self._folder.exists():  # With no inputs too, or the run would pass for one from before the record.
                self._folder.mkdir(parents=True, exist_ok=True)
            for path in (path for path in paths if not path.exists()):
                path.touch()

    def has(self, given: Input) -> bool:
        """Says whether the run is on record as having read this."""
        return os.path.exists(self._folder / _name_of(given)) and self._run.has_run

    def expects(self, *inputs: Input) -> bool:
        """Says whether these inputs should be there, so that a failure to read them is an outage.

        A restart has the settings of an attempt that was not refused. A run from before the record may have read any.
        """
        if environment.is_restart():
            return True
        try:
            names = os.listdir(self._folder)
        except (FileNotFoundError, NotADirectoryError):
            return self._run.has_run
        except OSError:
            return True  # Only a path that is surely new is refused.
        return bool(inputs) and all(_name_of(each) in names for each in inputs) and self._run.has_run

    @contextlib.contextmanager
    def reading(self, *inputs: Input) -> Iterator[None]:
        """Turns a refusal of expected inputs into Outage: a file that is half copied looks like a broken one."""
        try:
            with noting_absence(*inputs):
                yield
        except (BadInput, FileNotFoundError) as error:
            if isinstance(error, Outage | Unsuitable) or not self.expects(*inputs):
                raise
            raise Outage(str(error)) from None


def _name_of(given: Input) -> str:
    path = given.path if is_url(given.path) else os.path.abspath(os.path.expanduser(given.path))
    return hashlib.sha256(os.fsencode(f"{path}\0{given.field}")).hexdigest()[:32]
