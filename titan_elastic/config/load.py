"""From a TOML file and flags to checked settings. A flag beats the file, and the file beats the default."""

import difflib
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import tomli
from pydantic import ValidationError

from titan_elastic.config.errors import BadInput, nearest
from titan_elastic.config.flags import parse_flags
from titan_elastic.config.schema import Settings, keys

_TIMEOUT = "fault_tolerance.timeout"
_TIMEOUT_MS = "fault_tolerance.process_group_timeout_ms"
_UNIT_MS = {"ms": 1, "s": 1000, "m": 60_000, "min": 60_000, "h": 3_600_000}
_LARGEST_FILE = 1 << 20


def load_settings(argv: Sequence[str]) -> Settings:
    flags = parse_flags(argv)
    path = flags.pop("job.config_file", None)
    _refuse_unknown(flags, "the command line")
    if path is None:
        raise BadInput("Name a config file with --job.config_file FILE, such as configs/demo.toml")
    from_file = _read(Path(path))
    _refuse_unknown(from_file, path)
    sections: dict[str, dict[str, Any]] = {}
    for name, value in (_with_timeout_in_ms(from_file) | _with_timeout_in_ms(flags)).items():
        section, key = name.split(".")
        sections.setdefault(section, {})[key] = value
    try:
        return Settings.model_validate(sections)
    except ValidationError as error:
        raise BadInput(_explain(error)) from None


def _read(path: Path) -> dict[str, Any]:
    try:
        with path.open("rb") as file:
            raw = file.read(_LARGEST_FILE + 1)
        if len(raw) > _LARGEST_FILE:
            raise BadInput(f"{path} is larger than 1 MB, so it is no config file")
        document = tomli.loads(raw.decode("utf-8-sig"))
    except OSError as error:
        raise BadInput(f"Cannot read the config file {path}: {error.strerror}") from None
    except UnicodeDecodeError:
        raise BadInput(f"{path} is not UTF-8 text. Save it as UTF-8") from None
    except tomli.TOMLDecodeError as error:
        raise BadInput(f"{path}, line {error.lineno}: not valid TOML ({error.msg})") from None
    except (ValueError, RecursionError) as error:
        raise BadInput(f"{path} is not valid TOML: {error}") from None
    values: dict[str, Any] = {}
    for section, table in document.items():
        if isinstance(table, dict):
            values |= {f"{section}.{key}": value for key, value in table.items()}
        else:
            values[section] = table
    return values


def _refuse_unknown(values: dict[str, Any], source: str) -> None:
    known = [*keys(), _TIMEOUT]
    for name in values:
        if name not in known:
            section, _, key = name.rpartition(".")
            same_key = [other for other in known if other.endswith(f".{key}")]
            siblings = [other.split(".")[1] for other in known if other.startswith(f"{section}.")]
            similar = [f"{section}.{match}" for match in difflib.get_close_matches(key, siblings)]
            guess = nearest(name, same_key or similar or known)
            raise BadInput(f"Unknown setting {name} in {source}. Did you mean {guess}?")


def _with_timeout_in_ms(values: dict[str, Any]) -> dict[str, Any]:
    if _TIMEOUT not in values:
        return values
    values = dict(values)
    text = values.pop(_TIMEOUT)
    match = re.fullmatch(r"\s*(\d+(?:\.\d+)?)\s*([a-z]+)\s*", str(text).lower())
    if not match or match[2] not in _UNIT_MS:
        raise BadInput(f'{_TIMEOUT} = {text!r} needs a number and a unit (ms, s, m or h), such as "10s" or "500ms"')
    milliseconds = round(float(match[1]) * _UNIT_MS[match[2]])
    if values.setdefault(_TIMEOUT_MS, milliseconds) != milliseconds:
        raise BadInput(f"{_TIMEOUT} and {_TIMEOUT_MS} are the same setting, and disagree. Keep one of them")
    return values


def _explain(error: ValidationError) -> str:
    problems = error.errors()
    first = problems[0]
    if first["type"] == "value_error":
        return first["msg"].removeprefix("Value error, ")
    where = first["loc"][:2]
    # A key that takes one of several types has a problem for each.
    wanted = dict.fromkeys(p["msg"].removeprefix("Input should be ") for p in problems if p["loc"][:2] == where)
    return f"{'.'.join(map(str, where))} is {first['input']!r}, and should be {' or '.join(wanted)}"
