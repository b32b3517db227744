"""What ran on which kernel, and why the rest did not."""

import shlex
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace

from ...kernels.problem import Problem
from .choices import AWAITS_TUNING
from .state import STATE, Tally

_SHOWN_ROWS = 20


@dataclass(frozen=True)
class Row:
    what: Problem | str  # a name, for calls that are no problem of ours
    device: str  # as PyTorch names it
    calls: int
    flops: int  # of all the calls
    kernel: str  # the instance that was launched; empty where PyTorch ran
    reason: str  # why PyTorch ran
    time_us: float  # of all the calls, as timed in tuning; 0 where they were not
    pytorch_time_us: float


@dataclass(frozen=True)
class Report:
    rows: Sequence[Row]  # most FLOPs first

    @property
    def flops(self) -> int:
        return sum(row.flops for row in self.rows)

    @property
    def reached(self) -> float:
        """The share of the FLOPs that is in problems of ours, tuned or not."""
        return self._share(row for row in self.rows if isinstance(row.what, Problem))

    @property
    def launched(self) -> float:
        """The share of the FLOPs that ran on a winner."""
        return self._share(row for row in self.rows if row.kernel)

    @property
    def saved_us(self) -> float:
        """Device time, by the timings of tuning."""
        return sum(row.pytorch_time_us - row.time_us for row in self.rows)

    @property
    def untuned(self) -> list[Problem]:
        rows = (row for row in self.rows if row.reason in AWAITS_TUNING)
        return list(dict.fromkeys(row.what for row in rows if isinstance(row.what, Problem)))

    @property
    def command(self) -> str:
        """The one that tunes the untuned problems; empty if there are none."""
        return _command(self.untuned, self.rows)

    def _share(self, rows: Iterable[Row]) -> float:
        return sum(row.flops for row in rows) / (self.flops or 1)

    def __str__(self) -> str:
        if not self.rows:
            return "No call has reached tilepick. Compile with its back end, or `switch` the model, and run it."
        lines = [
            f"{self.launched:.1%} of {self.flops / 1e9:,.3f} GFLOP ran on tuned winners, "
            f"and {self.reached:.1%} reached tilepick's operators."
        ]
        if time_us := sum(row.time_us for row in self.rows):
            gain = 1 + self.saved_us / time_us
            lines.append(f"Expected gain on the tuned calls: {gain:.2f}x, or {self.saved_us:,.0f} us of device time.")
        lines += ["", " FLOPs   calls   gain"]
        for row in self.rows[:_SHOWN_ROWS]:
            gain_text = f"{row.pytorch_time_us / row.time_us:.2f}x" if row.kernel and row.time_us else ""
            lines.append(f"{self._share([row]):6.1%} {row.calls:7} {gain_text:>6}  {row.what}")
            lines.append(f"{'':23}  {row.kernel or 'PyTorch: ' + row.reason}")
        if rest := self.rows[_SHOWN_ROWS:]:
            lines.append(f"{self._share(rest):6.1%} in {len(rest)} more rows")
        if untuned := self.untuned:
            which = "the rest" if len(untuned) <= _SHOWN_ROWS else f"the largest {_SHOWN_ROWS} of {len(untuned)} left"
            lines += ["", f"To tune {which}:", "  " + _command(untuned[:_SHOWN_ROWS], self.rows)]
        return "\n".join(lines)

    __repr__ = __str__


def report() -> Report:
    """Of the matrix products, convolutions and attention since the last `use`, eager and compiled."""
    tallies = list(all_tallies())
    calls: Counter[Row] = Counter()
    for tally in tallies:
        calls[_one_call(tally)] += tally.calls
    rows = [
        replace(row, calls=n, flops=n * row.flops, time_us=n * row.time_us, pytorch_time_us=n * row.pytorch_time_us)
        for row, n in calls.items()
    ]
    return Report(sorted(rows, key=lambda row: -row.flops))


def all_tallies() -> Iterator[Tally]:
    yield from (tally for tally in list(STATE.tallies.values()) if tally.calls)
    for graph in list(STATE.graphs_run):
        yield from graph.tallies()


def _one_call(tally: Tally) -> Row:
    selection, winner = tally.choice.selection, tally.choice.winner
    pytorch_us = (
        selection.evidence.get("vendor_time_us", 0) if selection and tally.choice.reason not in AWAITS_TUNING else 0
    )
    time_us = selection.time_us if selection and winner and pytorch_us else pytorch_us
    kernel = winner.instance.name if winner else ""
    return Row(tally.what, str(tally.device), 1, tally.flops, kernel, tally.choice.reason, time_us, pytorch_us)


def _command(problems: Sequence[Problem], rows: Sequence[Row]) -> str:
    on_cpu = all(row.device == "cpu" for row in rows)
    words = ["tilepick", "tune", *(problem.key for problem in problems), *["--device", "cpu"] * on_cpu]
    return shlex.join(words) if problems else ""
