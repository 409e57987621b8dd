"""Writes the stored results into the README and the docs.

A figure stands between two HTML comments: `<!--BENCHMARK.MEASUREMENT FORMAT-->figure<!---->`. A comment that begins
with a space is an ordinary one, and fenced code is left alone.
"""

import difflib
import re

from benchmarks import results
from benchmarks.catalog import BENCHMARKS
from benchmarks.formats import Format, FormatError

_CODE_OR_MARKER = re.compile(
    r"^ *```.*?^ *```|<!--(?P<marker>\S[^>\n]*?|)-->(?P<figure>[^<\n]*<!---->)?", re.MULTILINE | re.DOTALL
)
_BEFORE_A_BLOCK = re.compile(r"(\s|>|[-*+]\s|\d+[.)]\s)*")
_MACHINE = "machine"
"""The one marker that names no benchmark. It describes the machines that the results are from."""


class MarkerError(ValueError):
    pass


def all_pages():
    return [results.ROOT / "README.md", *sorted((results.ROOT / "docs").glob("*.md"))]


def fill(text, stored):
    """Gives the text with the figures of the results `stored`, and a message for each marker that is wrong.

    A marker keeps its figure if it is wrong, or if its benchmark has no result yet.
    """
    mistakes = []

    def replace(match):
        if (marker := match["marker"]) is None:
            return match[0]
        try:
            _check_layout(match)
            figure = _figure(marker, stored)
        except (MarkerError, FormatError) as error:
            line = text.count("\n", 0, match.start()) + 1
            mistakes.append(f"{line}: <!--{marker}-->: {error}")
            return match[0]
        return match[0] if figure is None else f"<!--{marker}-->{figure}<!---->"

    return _CODE_OR_MARKER.sub(replace, text), mistakes


def write_all():
    """Rewrites each page whose figures are not those of the results. Gives a message for each marker that is wrong."""
    stored, mistakes = results.load_all(), []
    for page in all_pages():
        text = page.read_text()
        filled, found = fill(text, stored)
        if filled != text:
            page.write_text(filled)
        mistakes += [f"{page.relative_to(results.ROOT)}:{each}" for each in found]
    return mistakes


def _check_layout(match):
    if not match["marker"]:
        raise MarkerError("it ends a figure that no marker began")
    if match["figure"] is None:
        raise MarkerError("its figure must end in <!----> on the same line")
    if _BEFORE_A_BLOCK.fullmatch(match.string, match.string.rfind("\n", 0, match.start()) + 1, match.start()):
        raise MarkerError("it begins a line, which Markdown would take for a block of HTML. Put a word before it")


def _figure(marker, stored):
    """Gives the marker's figure, or None if there is no result to take it from."""
    if marker == _MACHINE:
        return " or ".join(sorted({_describe(**result["machine"]) for result in stored.values()})) or None
    full_name, _, words = marker.partition(" ")
    benchmark, _, name = full_name.partition(".")
    if benchmark not in BENCHMARKS:
        raise MarkerError(f"there is no benchmark {benchmark!r}{_suggestion(benchmark, BENCHMARKS)}")
    form = Format.parse(words)
    if benchmark not in stored:
        return None
    measurements = stored[benchmark]["measurements"]
    if name not in measurements:
        raise MarkerError(f"the result of {benchmark} has no measurement {name!r}{_suggestion(name, measurements)}")
    return form.write(measurements[name])


def _describe(processor, cores, memory_gib):
    return f"{cores} cores ({processor}) and {memory_gib} GiB"


def _suggestion(name, known):
    return "".join(f". Did you mean {each!r}?" for each in difflib.get_close_matches(name, known, n=1))
