"""The monitor's deadlines, and how they are learned."""

from typing import Literal, NamedTuple

from titan_elastic.config.schema import Monitor

SectionName = Literal["setup", "step", "checkpoint", "heal", "validation", "other"]
# A save or a heal is as slow as the storage or the network happens to be, so past ones say little about the next.
LEARNED: tuple[SectionName, ...] = ("step", "validation", "other")


class Deadline(NamedTuple):
    seconds: float
    setting: str


class Deadlines:
    def __init__(self, settings: Monitor, *, learn: bool, earlier: dict[str, float]) -> None:
        """`earlier` is `longest` as a former launch left it."""
        self._settings = settings
        self._learn = learn
        self._earlier = earlier
        self._seen: dict[str, float] = {}
        self._steps = 0

    def observe(self, section: SectionName, seconds: float) -> None:
        if section in LEARNED:
            self._seen[section] = max(seconds, self._seen.get(section, 0.0))

    def count_step(self) -> None:
        self._steps += 1

    @property
    def longest(self) -> dict[str, float]:
        """Gives the longest time of each section, on which the deadlines rest.

        At each launch, a stored time counts half, blended with the new one. A new time that is longer counts in full.
        """
        if self._steps < self._settings.learn_after_steps:
            return {name: max(seconds, self._seen.get(name, 0.0)) for name, seconds in self._earlier.items()}
        blended = {name: max(seen, (seen + self._earlier.get(name, seen)) / 2) for name, seen in self._seen.items()}
        return self._earlier | blended

    def of(self, section: SectionName, passes: int = 1) -> Deadline:
        """Gives a section's deadline. `passes` is how many times the usual work the section holds."""
        key = f"{section}_timeout_seconds"
        given = getattr(self._settings, key) * passes
        longest = self.longest if self._learn else {}
        if section not in longest:
            return Deadline(given, f"monitor.{key}")
        # On a GPU, the time of a step's last kernels shows up in whatever follows them.
        seen = max(longest[section], longest.get("step", 0.0))
        learned = max(self._settings.safety_factor * seen * passes, self._settings.min_timeout_seconds)
        return (
            Deadline(learned, "resilience.calc_ft_timeouts") if learned < given else Deadline(given, f"monitor.{key}")
        )


class Stall:
    """Times a trainer's silence. Time in which the observer did not run either, as on a paused host, is left out."""

    _LONGEST_GAP_SECONDS = 1.0

    def __init__(self, now: float) -> None:
        self._mark: object = None
        self._last = now
        self._seconds = 0.0

    def seconds(self, mark: object, now: float) -> float:
        gap, self._last = min(now - self._last, self._LONGEST_GAP_SECONDS), now
        self._seconds = self._seconds + gap if mark == self._mark else 0.0
        self._mark = mark
        return self._seconds


class StorageStall:
    """Times a trainer's waits for storage. A wait counts once it has lasted a second, which a healthy call does not."""

    _SHORTEST_SECONDS = 1.0

    def __init__(self, now: float) -> None:
        self.seconds = 0.0
        """The length of the wait that goes on now, or 0."""
        self.total = 0.0
        """The length of all waits since the trainer's last sign of progress."""
        self._wait = Stall(now)
        self._beats = 0

    def observe(self, beats: int, waits_for: str | None, now: float) -> None:
        seconds = self._wait.seconds((beats, waits_for), now)
        seconds = seconds if waits_for and seconds >= self._SHORTEST_SECONDS else 0.0
        self.total = self.total + max(seconds - self.seconds, 0.0) if beats == self._beats else 0.0
        self.seconds, self._beats = seconds, beats
