"""The names under which a setting may be written, and the guess for a name that is none of them."""

import functools
from typing import Any

from titan_elastic.config import retired
from titan_elastic.config.errors import near
from titan_elastic.config.schema import keys

TIMEOUT = "fault_tolerance.timeout"


@functools.cache
def kinds() -> dict[str, Any]:
    """Gives the type of every key that is accepted, by its proper name."""
    live = {name: field.annotation for name, field in keys().items()}
    return live | {name: key.kind for name, key in retired.RETIRED.items()} | {TIMEOUT: str}


@functools.cache
def sections() -> dict[str, list[str]]:
    """Gives the keys of each section, former names included. The keys of `[resilience]` also belong to the top, ""."""
    found: dict[str, list[str]] = {}
    for name in (*kinds(), *retired.MOVED):
        section, _, key = name.rpartition(".")
        found.setdefault(section, []).append(key)
    return found | {"": found["resilience"]}


def proper(written: str) -> str:
    return f"resilience.{written}" if f"resilience.{written}" in kinds() else retired.MOVED.get(written, written)


def is_section(name: str) -> bool:
    return any(f"{section}.".startswith(f"{name}.") for section in sections())


def guess(written: str) -> str | None:
    """Gives the setting that an unknown name most likely means, or None if no setting is near."""
    section, _, key = written.rpartition(".")
    if (meant := near(section, sections())) is None:
        return None
    prefix = f"{meant}." if meant else ""
    if key in sections()[meant]:
        return proper(prefix + key)
    elsewhere = [name for name in keys() if name.endswith(f".{key}")]
    if 0 < len(elsewhere) <= 2:  # A key that many sections have, such as `enable`, points to none of them.
        return elsewhere[0]
    return proper(prefix + sibling) if (sibling := near(key, sections()[meant])) else None
