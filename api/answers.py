"""Selections as JSON bytes, remembered for as long as they stay right."""

import threading
import weakref
from collections import OrderedDict
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from typing import Any

from pydantic_core import to_json

from ..dispatcher.records import Filters, read_problem, write_problem
from ..dispatcher.selection import Constraints, NoInstance, select
from ..dispatcher.snapshot import Snapshot
from ..kernels.device import Device
from ..kernels.errors import FieldError
from ..kernels.problem import Problem
from .misses import Miss, Misses, unserved_stake_us
from .refit import limits_pending
from .replica import Replica

CACHE_BYTES = 80 << 20
_OVERHEAD_BYTES = 1500  # of an entry, beside its body


@dataclass(slots=True)
class Answer:
    body: bytes
    op: str
    source: str  # "none" where nothing can run the problem
    miss: Miss | None
    stake_us: float
    # What tells whether it still holds.
    device: Device
    key: str
    snapshot_name: str | None
    stamp: object
    checked: "weakref.ref[Snapshot]"

    def holds(self, snapshot: Snapshot) -> bool:
        if self.checked() is not snapshot:
            if snapshot.stamp(self.device, self.key) != self.stamp:
                return False
            self.checked = weakref.ref(snapshot)
        return True


class Answers:
    """Entries are found by the question as it was spelt, so a repeat is not even parsed."""

    def __init__(self, replica: Replica, misses: Misses, *, refit: bool) -> None:
        self._replica = replica
        self._misses = misses
        self._refit = refit
        self._known: OrderedDict[Hashable, Answer] = OrderedDict()
        self._bytes = 0
        self._lock = threading.Lock()

    def recall(self, spelling: Hashable) -> Answer | None:
        """A remembered answer, unless it is from a snapshot asked for by name, which may have to be read first."""
        answer = self._known.get(spelling)
        if answer is None or answer.snapshot_name is not None or not answer.holds(self._replica.snapshot(None)):
            return None
        return self._counted(answer)

    def one(self, spelling: Hashable, device: Device, problem: Problem, filters: Filters) -> Answer:
        snapshot = self._replica.snapshot(filters.snapshot)
        answer = self._known.get(spelling)
        if answer is None or not answer.holds(snapshot):
            answer = self._work_out(snapshot, device, problem, filters)
            if not filters.count_miss:
                answer.miss = None  # for `recall`, which does not read the question
            self._remember(spelling, answer)
        return self._counted(answer)

    def many(self, device: Device, problems: Sequence[Any], filters: Filters) -> list[Answer]:
        """The problems are in their wire form, and all are answered from one snapshot."""
        snapshot = self._replica.snapshot(filters.snapshot)
        context = _context(device, filters)
        answers = []
        for index, given in enumerate(problems):
            spelling = (context, *given, *given.values()) if isinstance(given, dict) else (context, given)
            try:
                answer = self._known.get(spelling)
            except TypeError:  # a list or an object where a value belongs
                spelling, answer = (context, repr(given), None), None
            if answer is None or not answer.holds(snapshot):
                try:
                    problem = read_problem(given)
                except FieldError as error:
                    raise FieldError(f"problems.{index}.{error.field}", error.reason) from None
                answer = self._work_out(snapshot, device, problem, filters)
                self._remember(spelling, answer)
            answers.append(answer)
        return [self._counted(answer) for answer in answers] if filters.count_miss else answers

    def _work_out(self, snapshot: Snapshot, device: Device, problem: Problem, filters: Filters) -> Answer:
        try:
            selection = select(snapshot, device, problem, Constraints.of(filters), filters.top)
            fields = selection.to_json(launch=filters.launch)
            is_miss = selection.is_miss or selection.source == "range"
            stake_us = selection.stake_us if is_miss else 0
        except NoInstance as error:
            fields = {"device": device.name, "problem": write_problem(problem)}
            fields |= {"instance": None, "source": "none", "detail": str(error)}
            # A named snapshot never changes, so there is nothing to wait for.
            live = self._replica.is_live(filters.snapshot)
            if self._refit and live and limits_pending(snapshot, device, problem.op):
                detail = f"the predictor of {problem.op} on {device.name} is being fitted to new results; try again"
                fields |= {"detail": detail, "retry": True}
            is_miss, stake_us = True, unserved_stake_us(problem, device)
        return Answer(
            to_json(fields, inf_nan_mode="null"),
            problem.op,
            fields["source"],
            (device.name, filters.toolchain, problem.key) if is_miss else None,
            stake_us,
            device,
            problem.key,
            filters.snapshot,
            snapshot.stamp(device, problem.key),
            weakref.ref(snapshot),
        )

    def _counted(self, answer: Answer) -> Answer:
        if answer.miss is not None:
            (self._misses.earn if answer.source == "range" else self._misses.add)(answer.miss, 1, answer.stake_us)
        return answer

    def _remember(self, spelling: Hashable, answer: Answer) -> None:
        # Padding can make a spelling of any length.
        if len(repr(spelling)) > _OVERHEAD_BYTES:
            return
        with self._lock:
            self._forget(spelling)
            self._known[spelling] = answer
            self._bytes += len(answer.body) + _OVERHEAD_BYTES
            while self._bytes > CACHE_BYTES:
                self._forget(next(iter(self._known)))

    def _forget(self, spelling: Hashable) -> None:
        if (answer := self._known.pop(spelling, None)) is not None:
            self._bytes -= len(answer.body) + _OVERHEAD_BYTES


def _context(device: Device, filters: Filters) -> str:
    """All that an answer depends on, but for its problem."""
    return device.name + filters.model_dump_json(include=Filters.model_fields.keys() - {"count_miss"})
