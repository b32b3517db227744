"""Comparisons read every result, so they run beside the requests, one at a time, and the last few are kept."""

import sys
import threading
from bisect import bisect_right
from collections import Counter, OrderedDict
from concurrent.futures import Future, wait
from dataclasses import dataclass, field
from datetime import UTC, datetime
from itertools import pairwise
from typing import Literal, NamedTuple

from markupsafe import Markup

from ...dispatcher.comparisons import Change, Comparison
from ..comparison import NOISE
from ..service import Service
from . import charts

KEPT = 4
PATIENCE_S = 1.0

Kind = Literal["snapshots", "toolchains"]
Order = Literal["worst", "best", "switched"]

_EDGES = (0.5, 0.8, 0.9, 1 - NOISE, 1 + NOISE, 1.1, 1.25, 2)


class Question(NamedTuple):
    kind: Kind
    before: str
    after: str
    device: str | None


@dataclass
class Run:
    version: str  # of the live results when it began
    began: datetime = field(default_factory=lambda: datetime.now(UTC))
    outcome: Future[Comparison] = field(default_factory=Future)
    shown: bool = False


class Comparisons:
    def __init__(self, service: Service) -> None:
        self._service = service
        self._runs: OrderedDict[Question, Run] = OrderedDict()
        self._lock, self._turn = threading.Lock(), threading.Lock()

    def ask(self, question: Question) -> Run | None:
        """None while it is being worked out. A run is shown once even if results came meanwhile, or none might be."""
        version = self._service.replica.live.version
        with self._lock:
            run = self._runs.get(question)
            if run is None or (run.shown and (run.version != version or run.outcome.exception())):
                run = self._runs[question] = Run(version)
                threading.Thread(target=self._work, args=(question, run), name="tilepick-compare", daemon=True).start()
            self._runs.move_to_end(question)
            if len(self._runs) > KEPT:
                self._runs.popitem(last=False)[1].outcome.cancel()
        run.shown = bool(wait([run.outcome], PATIENCE_S).done) and not run.outcome.cancelled()
        return run if run.shown else None

    def _work(self, question: Question, run: Run) -> None:
        kind, before, after, device = question
        compare = self._service.compare_snapshots if kind == "snapshots" else self._service.compare_toolchains
        with self._turn:
            if run.outcome.set_running_or_notify_cancel():
                try:
                    run.outcome.set_result(compare(before, after, device, sys.maxsize))
                except Exception as error:
                    run.outcome.set_exception(error)


def in_order(comparison: Comparison, order: Order) -> list[Change]:
    """Problems that are merely new go last, or they would bury those that got faster."""
    changes = comparison.changes[::-1] if order == "best" else comparison.changes
    if order == "switched":
        changes = [each for each in changes if each.before and each.after and each.before.id != each.after.id]
    return sorted(changes, key=lambda change: change.before is None)


def histogram(comparison: Comparison, width: int) -> Markup | None:
    bins = Counter(bisect_right(_EDGES, change.speedup) for change in comparison.changes if change.speedup)
    if not bins:
        return None
    between = [f"{low:g} to {high:g}" for low, high in pairwise(_EDGES)]
    labels = [f"under {_EDGES[0]:g}", *between, f"{_EDGES[-1]:g} or more"]
    counts = {label: bins[place] for place, label in enumerate(labels)}
    level = bisect_right(_EDGES, 1)

    def look(place: int) -> str:
        return "slower" if place < level else "faster" if place > level else "other"

    return charts.bars("Speedups", "speedup", "problems that changed", counts, look, width)
