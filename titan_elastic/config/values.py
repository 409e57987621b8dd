"""A value as someone wrote it, in a file or a flag, as the type that its key takes."""

import contextlib
import json
import math
import re
import types
from typing import Annotated, Any, Literal, Union, get_args, get_origin

_TRUTH = dict.fromkeys(("true", "yes", "on", "y", "t", "1"), True) | dict.fromkeys(
    ("false", "no", "off", "n", "f", "0"), False
)


def alternatives(kind: Any) -> list[Any]:
    if get_origin(kind) is Annotated:
        return alternatives(get_args(kind)[0])
    if get_origin(kind) in (Union, types.UnionType):
        return [each for member in get_args(kind) for each in alternatives(member)]
    return [kind]


def is_list(kind: Any) -> bool:
    return any(get_origin(each) is list for each in alternatives(kind))


def convert(kind: Any, value: Any) -> Any:
    """What cannot be converted stays as it is, for the schema to refuse."""
    kinds = alternatives(kind)
    word = value.strip().lower() if isinstance(value, str) else None
    for choice in (choice for each in kinds if get_origin(each) is Literal for choice in get_args(each)):
        if word == choice.lower():
            return choice
    if type(None) in kinds and word in ("none", "null", ""):
        return None
    for each in kinds:
        with contextlib.suppress(ValueError, KeyError, OverflowError, RecursionError):
            return _as(each, value, word)
    return value


def _as(kind: Any, value: Any, word: str | None) -> Any:
    if get_origin(kind) is list and (word is not None or isinstance(value, list)):
        return [convert(get_args(kind)[0], item) for item in (value if word is None else _items(value))]
    if kind is bool and word is not None:
        return _TRUTH[word]
    if kind is str and type(value) is int:
        return str(value)
    if kind in (int, float) and (word is not None or isinstance(value, float)):
        if word is not None and kind is int and re.fullmatch(r"[-+]?\d[\d_]*", word):
            return int(word)
        number = float(value)
        if kind is float or (math.isfinite(number) and number.is_integer()):
            return kind(number)
    raise ValueError


def _items(text: str) -> list[Any]:
    with contextlib.suppress(ValueError):
        if text.lstrip().startswith("["):
            return list(json.loads(text.replace("'", '"')))
    return [item.strip() for item in text.strip("[] ").split(",") if item.strip()]
