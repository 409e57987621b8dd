"""What the checker found."""

from dataclasses import dataclass, field

GUARANTEES = {
    1: "one model",
    2: "a step that does not commit changes nothing",
    3: "progress is never lost silently",
    4: "each sample counts once",
    5: "resume is exact",
    6: "a checkpoint is whole or ignored",
}


@dataclass
class Verdict:
    violations: dict[int, list[str]] = field(default_factory=dict)
    doubts: dict[int, list[str]] = field(default_factory=dict)
    """What the history leaves open, by guarantee. A doubt that concerns every guarantee is under 0."""
    evidence: dict[int, str] = field(default_factory=dict)
    unread: list[str] = field(default_factory=list)
    """The files and folders on which storage gave an error, each with that error."""

    def violated(self, guarantee: int, how: str) -> None:
        self.violations.setdefault(guarantee, []).append(how)

    def doubted(self, guarantee: int, why: str) -> None:
        self.doubts.setdefault(guarantee, []).append(why)

    def could_not_read(self, where: str) -> None:
        self.unread.append(where)
        self.doubted(0, f"cannot read {where}")

    @property
    def has_gaps(self) -> bool:
        return 0 in self.doubts

    def lacks_a_line(self, guarantee: int, how: str) -> None:
        """Records a violation that rests on a line not being there. With gaps in the history, that is only a doubt."""
        (self.doubted if self.has_gaps else self.violated)(guarantee, how)

    @property
    def word(self) -> str:
        return "invalid" if self.violations else "cannot tell" if self.doubts else "valid"

    @property
    def code(self) -> int:
        return 1 if self.violations else 3 if self.doubts else 0

    def lines(self, most: int = 5) -> list[str]:
        lines = [f"Cannot tell: {why}" for why in self.doubts.get(0, [])[:most]]
        for number, name in GUARANTEES.items():
            if findings := list(dict.fromkeys(self.violations.get(number) or self.doubts.get(number, []))):
                lines.append(f"{number}. {name}: {'VIOLATED' if number in self.violations else 'cannot tell'}")
                lines += [f"   {finding}" for finding in findings[:most]]
                lines += [f"   and {len(findings) - most} more"] * (len(findings) > most)
            elif number in self.evidence:
                lines.append(f"{number}. {name}: no violation ({self.evidence[number]})")
        return [*lines, f"Verdict: {self.word}"]
