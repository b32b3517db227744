"""Misses are added up in memory as they are answered, and go to the queue later."""

import threading
from collections import defaultdict
from collections.abc import Collection, Mapping
from heapq import nlargest
from itertools import islice

from ..dispatcher.intervals import table_of
from ..dispatcher.predictor import cost_model
from ..dispatcher.records import MAX_BATCH
from ..dispatcher.refusals import Unavailable
from ..dispatcher.selection import EXPECTED_GAIN, Constraints, NoInstance, Selection, select
from ..dispatcher.snapshot import Snapshot
from ..dispatcher.standing import superseded
from ..kernels.device import Device, parse_device
from ..kernels.problem import Problem, parse_key
from ..kernels.ranges import ProblemRange, Tunable, largest
from ..tuning_db import queue
from ..tuning_db.database import Database
from .planning import Route, layer_of, routes
from .settings import Settings

MAX_PENDING = 2 * MAX_BATCH
# Pairs of device and toolchain in one flush. Each costs statements, during which workers may be waiting.
MAX_SCOPES = MAX_EARNED = 100

Miss = tuple[str, str | None, str]  # device, toolchain and problem key
_Scope = tuple[str, str | None]
_Needs = dict[Problem, queue.Need]


def unserved_stake_us(problem: Problem, device: Device) -> float:
    """Of one call of a problem that no known instance runs. A daemon may yet have a library that does."""
    return cost_model.floor_us(problem, device) * EXPECTED_GAIN["default"]


def _answer(snapshot: Snapshot, device: Device, problem: Problem, toolchain: str | None) -> Selection | None:
    try:
        return select(snapshot, device, problem, Constraints(toolchain=toolchain), top=1)
    except NoInstance:
        return None


def need_of(snapshot: Snapshot, device: Device, wanted: Tunable, toolchain: str | None, calls: int) -> queue.Need:
    stake_us, outdated = unserved_stake_us(largest(wanted), device), True
    if isinstance(wanted, ProblemRange):
        table = table_of(snapshot, device, wanted, Constraints(toolchain=toolchain))
        outdated = table is None or not table.holds(snapshot)
    elif answer := _answer(snapshot, device, wanted, toolchain):
        stake_us, outdated = answer.stake_us, answer.is_miss or answer.source != "measured"
    return queue.Need(calls, calls * stake_us, outdated, layer_of(wanted))


def _library_upgraded(snapshot: Snapshot, device: str, key: str) -> bool:
    """Whether the problem was last tuned with a version of some library that no node uses now."""
    if not snapshot.policy.libraries:
        return False
    last = {run.instance.library: run.origin for run in snapshot.runs(device, key) if run.origin.stage != "import"}
    return any(superseded(snapshot, device, library, origin) for library, origin in last.items())


class Misses:
    def __init__(self, repay_s: float) -> None:
        self.dropped = 0  # shapes that found no room, here or in the queue
        self._repay_us = 1e6 * repay_s
        self._pending: dict[Miss, tuple[int, float | None]] = {}
        # The calls and the time at stake of sizes that have no job of their own yet, and those that have earned one.
        self._earning: dict[Miss, tuple[int, float]] = {}
        self._earned: dict[Miss, tuple[int, float]] = {}
        self._lock = threading.Lock()
        self._flushing = threading.Lock()

    def add(self, miss: Miss, calls: int, call_stake_us: float | None = None) -> None:
        with self._lock:
            if (counted := self._pending.get(miss)) is not None:
                self._pending[miss] = counted[0] + calls, counted[1] or call_stake_us
            elif len(self._pending) < MAX_PENDING:
                self._pending[miss] = calls, call_stake_us
            else:
                self.dropped += 1

    def earn(self, miss: Miss, calls: int, call_stake_us: float) -> None:
        """Count calls of a size that gets a job of its own only once that would repay the time that it takes."""
        with self._lock:
            earlier, stake_us = self._earning.pop(miss, (0, 0.0))
            total = earlier + calls, stake_us + calls * call_stake_us
            repays = total[1] >= self._repay_us and len(self._earned) < MAX_PENDING
            (self._earned if repays else self._earning)[miss] = total
            if len(self._earning) > MAX_PENDING:
                self._earning = dict(nlargest(MAX_PENDING // 2, self._earning.items(), key=lambda item: item[1][1]))

    def flush(self, database: Database, snapshot: Snapshot, settings: Settings) -> None:
        """Queue what has been counted. If the database is away, it stays counted."""
        # A caller must not return while another thread still holds the misses that it took.
        with self._flushing:
            with self._lock:
                pending, self._pending = self._pending, {}
            missed = self._weighed(snapshot, pending)
            if not (missed or self._earned):
                return
            try:
                self._queue(database, snapshot, missed, settings)
            except Unavailable:
                for scope, needs in missed.items():
                    for problem, need in needs.items():
                        self.add((*scope, problem.key), need.calls, need.stake_us / need.calls)
                raise

    def _weighed(self, snapshot: Snapshot, pending: Mapping[Miss, tuple[int, float | None]]) -> dict[_Scope, _Needs]:
        """Without those that a range answers, and those of more devices and toolchains than one flush takes."""
        missed: dict[_Scope, _Needs] = defaultdict(dict)
        for miss, (calls, stake_us) in pending.items():
            device, toolchain, problem = miss[0], miss[1], parse_key(miss[2])
            if stake_us is None:
                answer = _answer(snapshot, parse_device(device), problem, toolchain)
                stake_us = answer.stake_us if answer else unserved_stake_us(problem, parse_device(device))
                if answer and answer.source == "range":
                    self.earn(miss, calls, stake_us)
                    continue
            missed[device, toolchain][problem] = queue.Need(calls, calls * stake_us)
        tunable = snapshot.policy.toolchains
        scopes = sorted(missed, key=lambda at: (at[0] not in tunable, at[1] not in (None, tunable.get(at[0]))))
        self.dropped += sum(len(missed[scope]) for scope in scopes[MAX_SCOPES:])
        return {scope: missed[scope] for scope in scopes[:MAX_SCOPES]}

    def _queue(
        self, database: Database, snapshot: Snapshot, missed: Mapping[_Scope, _Needs], settings: Settings
    ) -> None:
        jobs: dict[tuple[str, str], dict[str, queue.Need]] = defaultdict(dict)

        def count(device: str, toolchain: str | None, job: Tunable, calls: int, stake_us: float) -> None:
            needs = jobs[device, toolchain or ""]
            if (need := needs.get(job.key)) is None:
                need = queue.Need(0, 0, _library_upgraded(snapshot, device, largest(job).key), layer_of(job))
            needs[job.key] = need._replace(calls=need.calls + calls, stake_us=need.stake_us + stake_us)

        for scope, needs in missed.items():
            for problem, (job, may_earn) in _routes(database, scope, needs, settings.range_after).items():
                calls, stake_us, *_ = needs[problem]
                if job is not None:
                    count(*scope, job, calls, stake_us)
                if may_earn:
                    self.earn((*scope, problem.key), calls, stake_us / calls)
        with self._lock:
            earned = dict(islice(self._earned.items(), MAX_EARNED))
        for (device, toolchain, key), total in earned.items():
            count(device, toolchain, parse_key(key), *total)
        with database.write() as connection:
            for device, toolchain in sorted(jobs):
                queue.enqueue(connection, device, toolchain, jobs[device, toolchain])
            self.dropped += queue.trim(connection, settings.max_misses)
        with self._lock:
            for miss in earned:
                del self._earned[miss]


def _routes(database: Database, scope: _Scope, missed: Collection[Problem], range_after: int) -> dict[Problem, Route]:
    layers: dict[str, list[Problem]] = defaultdict(list)
    for problem in missed:
        layers[layer_of(problem) if range_after else ""].append(problem)
    found = {problem: Route(problem, may_earn=False) for problem in layers.pop("", ())}
    if layers:
        with database.read() as connection:
            siblings = queue.siblings(connection, scope[0], scope[1] or "", layers)
        for layer, problems in layers.items():
            found |= routes(problems, siblings[layer], max(range_after, 2))
    return found
