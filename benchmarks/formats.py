"""Turns a measurement into the text of a figure. docs/performance.md, under "Measuring again", lists the formats."""

import math
import re
import statistics
from typing import NamedTuple

_UNITS = {"": 1, "%": 0.01, "s": 1, "ms": 1e-3, "kB": 1e3, "MB": 1e6, "GB": 1e9, "GiB": 2**30, "MB/s": 1e6, "GB/s": 1e9}
_NUMBER = re.compile(r"(?P<sign>\+?)0(\.(?P<decimals>0+))?(?P<unit>.*)")
_RECIPROCAL, _EXPONENT = "1/N", "0.0e0"


class FormatError(ValueError):
    """A format is unknown, or does not fit its measurement."""


def _interval(ratios):
    """Gives the geometric mean of ratios that were each taken within a pair, and the ends of its 95% interval."""
    if len(ratios) < 2 or min(ratios) <= 0:
        raise FormatError("an interval needs two values or more, all above 0")
    logs = [math.log(each) for each in ratios]
    mean, margin = statistics.fmean(logs), 1.96 * statistics.stdev(logs) / math.sqrt(len(logs))
    return [math.exp(mean + each) for each in (0, -margin, margin)]


# Each has a template, and a function that gives its numbers. The unit follows the number that has `{unit}` after it.
_STATISTICS = {
    "median": ("{}{unit}", lambda values: [statistics.median(values)]),
    "mean": ("{}{unit}", lambda values: [statistics.fmean(values)]),
    "max": ("{}{unit}", lambda values: [max(values)]),
    "span": ("{} to {}{unit}", lambda values: [min(values), max(values)]),
    "range": ("{}{unit} ({} to {})", lambda values: [statistics.median(values), min(values), max(values)]),
    "mean-range": ("{}{unit} ({} to {})", lambda values: [statistics.fmean(values), min(values), max(values)]),
    "interval": ("{}{unit} (95% interval {} to {})", _interval),
}
_COUNTS = {
    "count": lambda values: str(len(values)),
    "tally": lambda values: f"{sum(map(bool, values))} of {len(values)}",
}


class Number(NamedTuple):
    """How one number is written."""

    pattern: str
    unit: str = ""

    @classmethod
    def parse(cls, word):
        if word in (_RECIPROCAL, _EXPONENT):
            return cls(word)
        if not (match := _NUMBER.fullmatch(word)) or match["unit"] not in _UNITS:
            units, counts = " ".join(filter(None, _UNITS)), ", ".join(_COUNTS)
            raise FormatError(
                f"there is no format {word!r}. Write {counts}, {_RECIPROCAL}, {_EXPONENT}, "
                f"or a number such as 0.00 or +0, which may end in one of {units}"
            )
        return cls(f"{match['sign']}z,.{len(match['decimals'] or '')}f", match["unit"])

    def digits(self, value):
        if self.pattern == _RECIPROCAL:
            return f"1/{1 / value:,.0f}" if value else "0"
        if self.pattern == _EXPONENT:
            return re.sub(r"e(-?)\+?0?", r"e\1", f"{value:.1e}") if value else "0"
        return format(value / _UNITS[self.unit], self.pattern)

    @property
    def suffix(self):
        return self.unit if self.unit in ("", "%") else f" {self.unit}"


class Format(NamedTuple):
    """How a measurement is written. With neither a number nor a statistic, it is a text that is shown as it is."""

    number: Number | None
    statistic: str | None
    if_none: str
    """What is written if no run gave a value."""

    @classmethod
    def parse(cls, text):
        """Reads `[NUMBER [STATISTIC] | count | tally] [else WORDS]`."""
        words, _, if_none = f" {text}".partition(" else ")
        if_none = if_none or "no result"
        match words.split():
            case []:
                return cls(None, None, if_none)
            case [count] if count in _COUNTS:
                return cls(None, count, if_none)
            case [number]:
                return cls(Number.parse(number), "median", if_none)
            case [number, statistic] if statistic in _STATISTICS:
                return cls(Number.parse(number), statistic, if_none)
        raise FormatError(f"there is no format {words.strip()!r}. After a number may come: {', '.join(_STATISTICS)}")

    def write(self, measurement):
        values = measurement if isinstance(measurement, list) else [measurement]
        if self.statistic in _COUNTS:
            return _COUNTS[self.statistic](values)
        if not (found := [value for value in values if value is not None]):
            return self.if_none
        if isinstance(measurement, str):
            if self.number:
                raise FormatError("the measurement is a text, which takes no format")
            return measurement
        if not self.number:
            raise FormatError("the measurement is a number, which needs a format such as 0.00")
        has_no_range = len(found) == 1 and self.statistic != "interval"
        template, numbers = _STATISTICS["median" if has_no_range else self.statistic]
        text = template.format(*map(self.number.digits, numbers(found)), unit=self.number.suffix)
        missing = len(values) - len(found)
        return f"{text}, with no result in {missing} of {len(values)} runs" if missing else text
