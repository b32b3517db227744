"""What a reading took from a file, and what it left."""

from collections import Counter
from dataclasses import dataclass, field
from typing import NamedTuple

from ..kernels.errors import TilepickError

MAX_LISTED = 1000


class FormatError(TilepickError):
    """The file cannot be read as a whole. Nothing that was read from it may be kept."""


class NothingUsable(FormatError):
    """The file is in a known format, but every row of it was left."""


class RowError(TilepickError):
    """One row cannot be used. It is reported, and reading goes on."""


class Left(NamedTuple):
    line: int
    reason: str


@dataclass(slots=True)
class Report:
    name: str
    format: str = ""
    taken: int = 0  # measurements, or rows of a workload
    failures: int = 0  # of those taken: results that their tool failed, which never win
    left_count: int = 0
    left: list[Left] = field(default_factory=list)  # the first MAX_LISTED
    devices: Counter[str] = field(default_factory=Counter)
    ops: set[str] = field(default_factory=set)  # of the times and failures, which a predictor learns from
    notes: list[str] = field(default_factory=list)  # what was assumed or ignored

    def leave(self, line: int, reason: str) -> None:
        self.left_count += 1
        if len(self.left) < MAX_LISTED:
            self.left.append(Left(line, reason))

    def note(self, text: str) -> None:
        if len(self.notes) < MAX_LISTED and text not in self.notes:
            self.notes.append(text)

    def lines(self, most: int = 10) -> list[str]:
        """For people: a summary, the notes, and up to `most` reasons, each with its lines."""
        failures = f" ({self.failures:,} as failures)" if self.failures else ""
        devices = f" for {', '.join(self.devices)}" if self.devices else ""
        text = [f"{self.name}: {self.format}: took {self.taken:,}{failures}{devices}, left {self.left_count:,}"]
        text += [f"  note: {note}" for note in self.notes]
        by_reason: dict[str, list[int]] = {}
        for line, reason in self.left:
            by_reason.setdefault(reason, []).append(line)
        shown = list(by_reason.items())[:most]
        text += [f"  left {_spans(lines)}: {reason}" for reason, lines in shown]
        if unlisted := self.left_count - sum(len(lines) for _, lines in shown):
            text.append(f"  and {unlisted:,} more")
        return text


def _spans(lines: list[int]) -> str:
    spans: list[list[int]] = []
    for line in lines:
        if spans and line <= spans[-1][1] + 1:
            spans[-1][1] = line
        else:
            spans.append([line, line])
    text = ", ".join(str(first) if first == last else f"{first}-{last}" for first, last in spans[:12])
    return f"{'lines' if len(set(lines)) > 1 else 'line'} {text}{', ...' if len(spans) > 12 else ''}"
