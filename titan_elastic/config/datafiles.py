"""Which files `training.dataset_path` names, and how a line of one becomes text."""

import functools
import glob
import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Literal

from titan_elastic.config.errors import BadInput

C4_TEST = "tests/assets/c4_test/data.json"
Format = Literal["json", "parquet", "text"]
_FORMATS: dict[str, Format] = {
    ".jsonl": "json",
    ".ndjson": "json",
    ".json": "json",
    ".parquet": "parquet",
    ".txt": "text",
    ".text": "text",
}
_COMPRESSED = (".gz", ".zst", ".bz2", ".xz")


class Unreadable(BadInput):
    """Bad input at the start. Once the file has been read from, an outage."""


def is_url(path: str) -> bool:
    return "://" in path


def is_hub_name(text: str) -> bool:
    return bool(re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", text, re.ASCII))


def format_of(path: str | Path) -> Format:
    suffix = Path(path).suffix.lower()
    if suffix not in _FORMATS:
        raise BadInput(f"Cannot tell the format of the data file {path}. Its name should end in {', '.join(_FORMATS)}")
    return _FORMATS[suffix]


def find_files(dataset_path: str) -> list[Path]:
    """The data files in a fixed order, each readable and with a sound first sample."""
    if is_url(dataset_path):
        raise BadInput(f"The dataset_path {dataset_path!r} is a URL, which needs dataloader.streaming = true")
    path = Path(dataset_path).expanduser()
    if path.is_dir():
        files = _in_folder(path)
    elif path.exists():
        files = [path]
    else:
        files = [Path(p) for p in glob.glob(str(path), recursive=True) if not Path(p).is_dir()]
    if not files:
        raise BadInput(f"The dataset_path {dataset_path!r} matches no JSONL, Parquet or text file")
    for file in files:
        if format_of(file) != "parquet":
            first = next(lines(file), None)
            if first is None:
                raise BadInput(f"The data file {file} is empty")
            if not first[2].endswith(b"\n") and b"\r" in first[2].strip():
                raise BadInput(f"The lines of {file} end in CR alone. Save it with LF or CRLF")
            parse_line(file, first[0], first[2])
    return sorted(files)


def _in_folder(folder: Path) -> list[Path]:
    """All that are not hidden. A shard that cannot be read is refused, since a run would quietly do without it."""
    found = sorted({Path(name) for name in glob.glob(f"{glob.escape(str(folder))}/**", recursive=True)})
    for path in found:
        inner = path.with_suffix("")
        packed = path.suffix.lower() in _COMPRESSED and inner.suffix.lower() in _FORMATS and not inner.exists()
        if packed or path.suffix.lower() == ".arrow":
            raise BadInput(f"The data file {path} cannot be read. Unpack or convert it, or name the others by a glob")
    return [path for path in found if path.suffix.lower() in _FORMATS and not path.is_dir()]


def lines(file: Path) -> Iterator[tuple[int, int, bytes]]:
    """The number, offset and bytes of each line that is not blank."""
    offset = 0
    try:
        with file.open("rb") as stream:
            for number, line in enumerate(stream, 1):
                if line.removeprefix(b"\xef\xbb\xbf").strip():
                    yield number, offset, line
                offset += len(line)
    except OSError as error:
        raise Unreadable(f"Cannot read the data file {file}: {error.strerror}") from None


def parse_line(file: Path, number: int, line: bytes) -> str:
    where = f"{file}, line {number}"
    try:
        text = line.decode("utf-8-sig").rstrip("\r\n")
    except UnicodeDecodeError:
        raise BadInput(f"{where}: not UTF-8 text") from None
    if "\0" in text:
        raise BadInput(f"{where}: holds a NUL byte. Save the file as UTF-8")
    if format_of(file) == "text":
        return text
    try:
        row = json.loads(text, object_pairs_hook=functools.partial(_with_one_text, where))
    except (ValueError, RecursionError) as error:
        reason = getattr(error, "msg", "nested too deeply")
        raise BadInput(f"{where}: not valid JSON ({reason}). JSONL has one object on each line") from None
    if not isinstance(row, dict) or "text" not in row:
        found = f" (it has {', '.join(row) or 'none'})" if isinstance(row, dict) else ""
        raise BadInput(f'{where}: no "text" field{found}')
    return checked_text(row["text"], where)


def _with_one_text(where: str, pairs: list[tuple[str, object]]) -> dict[str, object]:
    row = dict(pairs)
    if len(row) < len(pairs) and sum(key == "text" for key, _ in pairs) > 1:
        raise BadInput(f'{where}: two "text" fields')
    return row


def checked_text(value: object, where: str) -> str:
    if not isinstance(value, str):
        raise BadInput(f'{where}: the "text" field is {value!r:.40}, and should be a string')
    try:
        value.encode()
    except UnicodeEncodeError:
        raise BadInput(f'{where}: the "text" field holds half of a surrogate pair') from None
    return value
