"""Misses are added up in memory as they are answered, and go to the queue later."""

import threading
from collections import defaultdict

import numpy as np

from ..dispatcher.predictor import cost_model
from ..dispatcher.records import MAX_BATCH
from ..dispatcher.refusals import Unavailable
from ..dispatcher.results import RECORD
from ..dispatcher.selection import EXPECTED_GAIN, Constraints, NoInstance, select
from ..dispatcher.snapshot import Snapshot
from ..kernels.device import Device, parse_device
from ..kernels.problem import Problem, parse_key
from ..tuning_db import queue
from ..tuning_db.database import Database

MAX_PENDING = 2 * MAX_BATCH
# Pairs of device and toolchain in one flush. Each costs statements, during which workers may be waiting.
MAX_SCOPES = 100

Miss = tuple[str, str | None, str]  # device, toolchain and problem key


def unserved_stake_us(problem: Problem, device: Device) -> float:
    """Of one call of a problem that no known instance runs. A daemon may yet have a library that does."""
    return cost_model.floor_us(problem, device) * EXPECTED_GAIN["default"]


def stake_us(snapshot: Snapshot, device: Device, problem: Problem, toolchain: str | None) -> float:
    try:
        return select(snapshot, device, problem, Constraints(toolchain=toolchain), top=1).stake_us
    except NoInstance:
        return unserved_stake_us(problem, device)


def outdated(snapshot: Snapshot, device: str, key: str) -> bool:
    """Whether the problem has results of a library's earlier version, and has not been tuned since the next one came.

    Any later result ends that, since a node that still has the earlier version would otherwise tune it for ever.
    """
    superseded = snapshot.superseded(device)
    if not superseded:
        return False
    records = np.frombuffer(snapshot.records(device, key), RECORD)
    pairs = set(records[["instance", "origin"]].tolist())
    used = {(snapshot.instances[instance].library, snapshot.origins[origin].toolchain) for instance, origin in pairs}
    return any(records["sequence"][-1] < _upgrades(snapshot, device)[library] for library, _ in used & superseded)


def _upgrades(snapshot: Snapshot, device: str) -> dict[str, int]:
    """For each library, the sequence of the first result of the version that came last."""
    upgrades: dict[str, int] | None = snapshot.derived.get(("upgrades", device))
    if upgrades is None:
        arrivals: dict[tuple[str, str], int] = {}
        for (instance, index), sequence in sorted(snapshot.tables[device].firsts.items(), key=lambda first: first[1]):
            if (origin := snapshot.origins[index]).stage != "import":
                arrivals.setdefault((snapshot.instances[instance].library, origin.toolchain), sequence)
        upgrades = snapshot.derived["upgrades", device] = {library: at for (library, _), at in arrivals.items()}
    return upgrades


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
                stake = stake_us(snapshot, parse_device(device), parse_key(key), toolchain)
                pending[device, toolchain, key] = calls, stake
            needs[device, toolchain or ""][key] = queue.Need(calls, calls * stake, outdated(snapshot, device, key))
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
