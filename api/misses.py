"""Misses are added up in memory as they are answered, and go to the queue later."""

import threading
from collections import defaultdict

from ..dispatcher.intervals import table_of
from ..dispatcher.predictor import cost_model
from ..dispatcher.records import MAX_BATCH
from ..dispatcher.refusals import Unavailable
from ..dispatcher.selection import EXPECTED_GAIN, Constraints, NoInstance, select
from ..dispatcher.snapshot import Snapshot
from ..dispatcher.standing import superseded
from ..kernels.device import Device, parse_device
from ..kernels.problem import Problem, parse_key
from ..kernels.ranges import ProblemRange, Tunable
from ..tuning_db import queue
from ..tuning_db.database import Database

MAX_PENDING = 2 * MAX_BATCH
# Pairs of device and toolchain in one flush. Each costs statements, during which workers may be waiting.
MAX_SCOPES = 100

Miss = tuple[str, str | None, str]  # device, toolchain and problem key


def unserved_stake_us(problem: Problem, device: Device) -> float:
    """Of one call of a problem that no known instance runs. A daemon may yet have a library that does."""
    return cost_model.floor_us(problem, device) * EXPECTED_GAIN["default"]


def need_of(snapshot: Snapshot, device: Device, problem: Tunable, toolchain: str | None, calls: int) -> queue.Need:
    constraints = Constraints(toolchain=toolchain)
    if isinstance(problem, ProblemRange):
        table = table_of(snapshot, device, problem, constraints)
        stake_us = calls * unserved_stake_us(problem.largest, device)
        return queue.Need(calls, stake_us, outdated=table is None or not table.holds(snapshot))
    try:
        answer = select(snapshot, device, problem, constraints, top=1)
    except NoInstance:
        return queue.Need(calls, calls * unserved_stake_us(problem, device), outdated=True)
    return queue.Need(calls, calls * answer.stake_us, outdated=answer.is_miss or answer.source != "measured")


def _library_upgraded(snapshot: Snapshot, device: str, key: str) -> bool:
    """Whether the problem was last tuned with a version of some library that no node uses now."""
    if not snapshot.policy.libraries:
        return False
    last = {run.instance.library: run.origin for run in snapshot.runs(device, key) if run.origin.stage != "import"}
    return any(superseded(snapshot, device, library, origin) for library, origin in last.items())


class Misses:
    def __init__(self) -> None:
        self.dropped = 0  # shapes that found no room, here or in the queue
        self._pending: dict[Miss, tuple[int, float | None]] = {}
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

    def flush(self, database: Database, snapshot: Snapshot, most: int) -> None:
        """Queue what has been counted. If the database is away, it stays counted."""
        # A caller must not return while another thread still holds the misses that it took.
        with self._flushing:
            self._flush(database, snapshot, most)

    def _flush(self, database: Database, snapshot: Snapshot, most: int) -> None:
        with self._lock:
            pending, self._pending = self._pending, {}
        if not pending:
            return
        needs: dict[tuple[str, str], dict[str, queue.Need]] = defaultdict(dict)
        for (device, toolchain, key), (calls, stake) in pending.items():
            if stake is None:
                stake = need_of(snapshot, parse_device(device), parse_key(key), toolchain, 1).stake_us
                pending[device, toolchain, key] = calls, stake
            outdated = _library_upgraded(snapshot, device, key)
            needs[device, toolchain or ""][key] = queue.Need(calls, calls * stake, outdated)
        tunable = snapshot.policy.toolchains
        scopes = sorted(needs, key=lambda scope: (scope[0] not in tunable, scope[1] not in ("", tunable.get(scope[0]))))
        try:
            with database.write() as connection:
                for device, toolchain in sorted(scopes[:MAX_SCOPES]):
                    queue.enqueue(connection, device, toolchain, needs[device, toolchain])
                trimmed = queue.trim(connection, most)
        except Unavailable:
            for miss, (calls, stake) in pending.items():
                self.add(miss, calls, stake)
            raise
        self.dropped += trimmed + sum(len(needs[scope]) for scope in scopes[MAX_SCOPES:])
