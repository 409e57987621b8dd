"""Tells an outage of the data from a broken file and from a bug, so that only the first is waited out."""

import contextlib
import traceback
from collections.abc import Callable, Iterator
from typing import TypeVar

from titan_elastic.config.errors import BadInput
from titan_elastic.corpus.files import Outage, Unreadable
from titan_elastic.job.background import brief
from titan_elastic.protocol.exits import Exit
from titan_elastic.titan.data.sources import Corpus

T = TypeVar("T")
_NETWORK_LIBRARIES = {
    *("aiohttp", "azure", "botocore", "fsspec", "gcsfs", "google", "grpc", "http", "httpcore", "httpx"),
    *("huggingface_hub", "requests", "s3fs", "urllib3"),
}


class NoBatch(Exception):
    def __init__(self, why: Exit) -> None:
        super().__init__(why)
        self.why = why


def bad_data(message: str) -> NoBatch:
    return NoBatch(Exit(outcome="fatal", reason="bad_data", message=message))


def is_outage(error: BaseException) -> bool:
    """Says whether storage or the network raised this error, or one of its causes."""
    libraries = {kind.__module__.partition(".")[0] for kind in type(error).__mro__}
    if isinstance(error, OSError | Unreadable) or libraries & _NETWORK_LIBRARIES:
        return True
    return error.__cause__ is not None and is_outage(error.__cause__)


@contextlib.contextmanager
def naming_outages() -> Iterator[None]:
    """Turns the errors of storage and of the network into Outage, but for those that a wrong path gives too."""
    try:
        yield
    except Exception as error:
        if isinstance(error, BadInput | FileNotFoundError | PermissionError) or not is_outage(error):
            raise
        raise Outage(brief(error)) from error


@contextlib.contextmanager
def blaming_the_recipe() -> Iterator[None]:
    """Shows the traceback of a bug in a recipe's source, and makes it bad input, which no restart would cure."""
    try:
        yield
    except BadInput:
        raise
    except Exception as error:
        if is_outage(error) and not isinstance(error, FileNotFoundError):
            raise
        traceback.print_exc()
        raise BadInput(f"The recipe's data source failed: {brief(error)}") from None


def sorting_errors(read: Callable[[], T], corpus: Corpus, *, ever_read: bool) -> Callable[[], T | str]:
    """Wraps `read`, so that it describes an outage in place of a result, and raises NoBatch for any other error."""
    first = True

    def attempt() -> T | str:
        nonlocal first
        try:
            return read()
        except (NoBatch, MemoryError):
            raise
        except Exception as error:
            if not isinstance(error, Unreadable):
                _refuse_unless_outage(error, corpus, ever_read=ever_read, first=first)
                first = False
            return str(error) if isinstance(error, BadInput) else brief(error)

    return attempt


def _refuse_unless_outage(error: Exception, corpus: Corpus, *, ever_read: bool, first: bool) -> None:
    try:
        for source in corpus.sources if first else ():
            source.explain_failure()
    except BadInput as explained:
        raise bad_data(str(explained)) from None
    if isinstance(error, BadInput):
        raise bad_data(f"{error}{_about_pins(corpus)}") from None
    # Hugging Face's streams raise errors of any kind when a download breaks off.
    if not is_outage(error) and not any(source.access == "streamed" for source in corpus.sources):
        traceback.print_exception(error)
        raise bad_data(f"Reading the data failed: {brief(error)}") from None
    if first and corpus.of_recipe:
        traceback.print_exception(error)  # A source's own bug may pass for an outage, as a wrong path does.
    # A wrong name, split or subset. What was never read from cannot have dropped out.
    if isinstance(error, FileNotFoundError | ValueError) and not ever_read:
        names = ", ".join(source.name for source in corpus.sources)
        raise bad_data(f"Cannot read the data, {names}: {brief(error)}{_about_pins(corpus)}") from None


def _about_pins(corpus: Corpus) -> str:
    """Tells a user who would mend a data set on the Hub that the run does not follow it by itself."""
    if not (names := [data.name for source in corpus.sources for data in source.hub.values()]):
        return ""
    how = "add @COMMIT to training.dataset"
    if corpus.of_recipe:
        how = "set its source's revision, and dataloader.allow_repeated_data"
    return f". The run keeps to one commit of {', '.join(names)}; to read a mended one, {how}"
