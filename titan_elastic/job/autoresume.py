"""A cluster's AutoResume hook, as Megatron finds and calls it."""

import importlib
import os
import sys
from typing import Protocol, cast

from titan_elastic.config.errors import BadInput


class AutoResume(Protocol):
    def init(self) -> None: ...
    def termination_requested(self) -> bool: ...
    def request_resume(self) -> None: ...


def find_autoresume() -> AutoResume:
    folder = os.environ.get("SUBMIT_SCRIPTS", ".")
    if folder not in sys.path:
        sys.path.append(folder)
    try:
        return cast(AutoResume, importlib.import_module("userlib.auto_resume").AutoResume)
    except (ImportError, AttributeError) as error:
        raise BadInput(
            f"resilience.adlr_autoresume is on, and userlib.auto_resume.AutoResume cannot be imported from "
            f"$SUBMIT_SCRIPTS ({os.environ.get('SUBMIT_SCRIPTS', 'not set')}): {error}"
        ) from None
