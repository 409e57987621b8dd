"""Reads a TOML or YAML config file, as dotted names with their values and lines."""

import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import tomli
import yaml

from titan_elastic.config.errors import BadInput

_LARGEST_FILE = 1 << 20
_DEEPEST = 12
_MOST_NODES = 20_000
_LONGEST_NAME = 200
# The patterns are possessive, so that they read a line once.
_KEY_LINE = re.compile(r"""\s*+(\[++)?+([\w."' -]++)(?(1)\]|=)""")
_DEEP_KEY = re.compile(r"""(?:\.[ \t]*+(?:[\w-]++|"(?:[^"\\\n]|\\.)*+"|'[^'\n]*+')[ \t]*+){32}""")
_TAG_DIRECTIVE = re.compile(r"(?<![^\n\x85\u2028\u2029])%TAG")
_LOADER = getattr(yaml, "CSafeLoader", yaml.SafeLoader)
_TAG = "tag:yaml.org,2002:"


class Entry(NamedTuple):
    name: str
    value: Any
    where: str


def is_yaml(path: Path) -> bool:
    return path.suffix.lower() in (".yaml", ".yml")


def read_entries(path: Path) -> list[Entry]:
    try:
        with path.expanduser().open("rb") as file:
            raw = file.read(_LARGEST_FILE + 1)
        if len(raw) > _LARGEST_FILE:
            raise BadInput(f"{path} is larger than 1 MB, so it is no config file")
        text = raw.decode("utf-8-sig")
    except OSError as error:
        raise BadInput(f"Cannot read the config file {path}: {error.strerror}") from None
    except UnicodeDecodeError as error:
        line = raw.count(b"\n", 0, error.start) + 1
        raise BadInput(f"{path}, line {line}: not UTF-8 text. Save it as UTF-8") from None
    text = re.sub(r"\r\n?", "\n", text)
    return _Yaml(path).entries(text) if is_yaml(path) else _toml(path, text)


def _refuse(pattern: re.Pattern[str], path: Path, text: str, problem: str) -> None:
    """Refuses text on which the parser's own work would grow with the square of the file's size."""
    if match := pattern.search(text):
        line = text.count("\n", 0, match.start()) + 1
        raise BadInput(f"{path}, line {line}: {problem}")


def _checked_name(name: str, where: str) -> str:
    if len(name) > _LONGEST_NAME:
        raise BadInput(f"{where}: the name {name[:40]}... is longer than {_LONGEST_NAME} characters")
    return name


def _fits_64_bits(value: Any) -> bool:
    if isinstance(value, list | dict):
        return all(map(_fits_64_bits, value.values() if isinstance(value, dict) else value))
    return not isinstance(value, int) or value.bit_length() <= 64


def _toml(path: Path, text: str) -> list[Entry]:
    _refuse(_DEEP_KEY, path, text, "nested too deeply for a config file")
    try:
        document = tomli.loads(text)
    except tomli.TOMLDecodeError as error:
        cause = "this key is already set" if error.msg == "Cannot overwrite a value" else error.msg
        raise BadInput(f"{path}, line {error.lineno}: not valid TOML ({cause})") from None
    except (ValueError, RecursionError) as error:
        raise BadInput(f"{path} is not valid TOML: {error}") from None
    # tomli keeps no positions.
    lines: dict[str, int] = {}
    table = ""
    for number, line in enumerate(text.split("\n"), 1):
        if match := _KEY_LINE.match(line):
            name = re.sub(r"[\"' ]", "", match[2])[: _LONGEST_NAME + 1]
            table, name = (f"{name}.", name) if match[1] else (table, table + name)
            lines.setdefault(name[: _LONGEST_NAME + 1], number)

    def walk(value: Any, name: str, line: int) -> Iterator[Entry]:
        line = lines.get(name[: _LONGEST_NAME + 1], line)
        _checked_name(name, f"{path}, line {line}")
        if name.count(".") > _DEEPEST:
            raise BadInput(f"{path}, line {line}: nested too deeply for a config file")
        if not isinstance(value, dict):
            if not _fits_64_bits(value):
                raise BadInput(f"{path}, line {line}: {name} holds an integer of more than 64 bits")
            yield Entry(name, value, f"{path}, line {line}")
        for key, item in value.items() if isinstance(value, dict) else ():
            yield from walk(item, f"{name}.{key}" if name else key, line)

    return list(walk(document, "", 1))


class _Yaml:
    """Reads YAML with every scalar left as text, for its key's type to say what it is.

    So `1e-3` is a number, and `no` may be a name.
    """

    def __init__(self, path: Path) -> None:
        self._path = path
        self._nodes = 0
        self._characters = 0

    def entries(self, text: str) -> list[Entry]:
        _refuse(_TAG_DIRECTIVE, self._path, text, "%TAG is not supported")
        try:
            depth = 0
            for count, event in enumerate(yaml.parse(text, _LOADER)):  # Composing a deep one would overflow the stack.
                depth += isinstance(event, yaml.CollectionStartEvent) - isinstance(event, yaml.CollectionEndEvent)
                self._bound(event, depth, count)
            root = yaml.compose(text, _LOADER)
        except yaml.MarkedYAMLError as error:
            line = error.problem_mark.line + 1 if error.problem_mark else 1
            cause = ", ".join(filter(None, (error.context, error.problem)))
            raise BadInput(f"{self._path}, line {line}: not valid YAML ({cause})") from None
        except yaml.YAMLError as error:
            raise BadInput(f"{self._path} is not valid YAML: {str(error).splitlines()[0]}") from None
        if root is not None and not isinstance(root, yaml.MappingNode):
            raise BadInput(f"{self._where(root)}: a config file is a mapping of sections")
        return list(self._walk(root, "", 0)) if root else []

    def _walk(self, node: Any, prefix: str, depth: int) -> Iterator[Entry]:
        for last, (key, value) in self._pairs(node, depth).items():
            name = _checked_name(prefix + last, self._where(key))
            if isinstance(value, yaml.MappingNode):
                yield from self._walk(value, f"{name}.", depth + 1)
            else:
                yield Entry(name, self._value(value, depth + 1), self._where(key))

    def _pairs(self, node: Any, depth: int) -> dict[str, tuple[Any, Any]]:
        self._visit(node, depth)
        merged: dict[str, tuple[Any, Any]] = {}
        own: dict[str, tuple[Any, Any]] = {}
        for key, value in node.value:
            self._visit(key, depth)
            sources = value.value if isinstance(value, yaml.SequenceNode) else [value]
            if key.tag == _TAG + "merge" and all(isinstance(source, yaml.MappingNode) for source in sources):
                for source in sources:
                    for name, pair in self._pairs(source, depth + 1).items():
                        merged.setdefault(name, pair)
            elif not isinstance(key, yaml.ScalarNode):
                raise BadInput(f"{self._where(key)}: a key must be a name")
            elif own.setdefault(key.value, (key, value))[0] is not key:
                raise BadInput(
                    f"{self._where(key)}: {key.value} is already set, in line {own[key.value][0].start_mark.line + 1}"
                )
        return merged | own

    def _value(self, node: Any, depth: int) -> Any:
        if isinstance(node, yaml.MappingNode):
            return {name: self._value(value, depth + 1) for name, (_, value) in self._pairs(node, depth).items()}
        self._visit(node, depth)
        if isinstance(node, yaml.SequenceNode):
            return [self._value(item, depth + 1) for item in node.value]
        if node.tag == _TAG + "int" and re.fullmatch(r"[-+]?0\d+", node.value):
            raise BadInput(f"{self._where(node)}: {node.value} is octal to some readers. Drop the zero, or quote it")
        return None if node.tag == _TAG + "null" else node.value

    def _visit(self, node: Any, depth: int) -> None:
        self._nodes += 1
        self._characters += len(node.tag.removeprefix(_TAG)) + len(node.value)  # An alias counts each time.
        self._bound(node, depth, self._nodes)
        if not node.tag.startswith(_TAG) or "python/" in node.tag:
            raise BadInput(f"{self._where(node)}: the tag {node.tag} is not supported")

    def _bound(self, place: Any, depth: int, count: int) -> None:
        if depth > _DEEPEST or count > _MOST_NODES or self._characters > 2 * _LARGEST_FILE:
            raise BadInput(f"{self._where(place)}: nested or aliased too much for a config file")

    def _where(self, place: Any) -> str:
        return f"{self._path}, line {place.start_mark.line + 1}"
