"""Has an install refuse another platform with a sentence. Hatchling runs this file, and the wheel leaves it out."""

import os
import runpy
from pathlib import Path
from typing import Any

from hatchling.builders.hooks.plugin.interface import BuildHookInterface


class PlatformHook(BuildHookInterface):
    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        platforms = runpy.run_path(str(Path(__file__).with_name("platforms.py")))  # The package is not installed yet.
        if problem := platforms["problem"]():
            raise SystemExit(problem)
        if not os.environ.get(platforms["OVERRIDE"]):
            # The wheel is pure Python. The tag has an installer refuse it where its dependencies would not be found.
            build_data["tag"] = "py3-none-manylinux_{}_{}_x86_64".format(*platforms["OLDEST_GLIBC"])
