"""The queue and its workers."""

import logging
import time
from collections.abc import Mapping, Sequence
from datetime import UTC, datetime
from typing import Any

from sqlalchemy import Connection, Row

from ...client import wire
from ...dispatcher.first_release import upgraded
from ...dispatcher.records import (
    MAX_BATCH,
    Ending,
    Job,
    JobState,
    Lease,
    QueueStatus,
    Result,
    Stored,
    Worker,
    WorkerStatus,
    read_range,
    read_tunable,
    storable,
)
from ...dispatcher.refusals import Conflict, Forbidden
from ...dispatcher.results import split_toolchain
from ...dispatcher.selection import is_vendor
from ...kernels.device import parse_device
from ...kernels.instance import OWN_LIBRARY
from ...kernels.measurement import Measurement
from ...kernels.ranges import ProblemRange, Tunable, largest
from ...tuning_db import fleet, leases, queue, results
from ...tuning_db.database import Database
from .. import scrutiny
from ..misses import need_of
from ..settings import Settings
from .core import Core

ANNOUNCE_S = 5  # a worker that polls faster than this is not written down each time

log = logging.getLogger("tilepick.service")


class JobCalls(Core):
    def __init__(self, database: Database, settings: Settings | None = None) -> None:
        super().__init__(database, settings)
        self._announced: dict[str, tuple[Worker, float]] = {}
        self._row_ids = results.RowIds()  # from one report to the next, which mostly names the same instances

    def submit(
        self,
        device: str,
        calls: Mapping[Tunable, int],
        *,
        retune: bool = False,
        exhaustive: bool = False,
        toolchain: str | None = None,
    ) -> list[Job]:
        self.replica.catch_up()
        known, live = parse_device(device), self.replica.live
        needs = {problem.key: need_of(live, known, problem, toolchain, count) for problem, count in calls.items()}
        with self.database.write(long=len(needs) > 1000) as connection:
            rows = queue.enqueue(
                connection, known.name, toolchain, needs, requested=True, retune=retune, exhaustive=exhaustive
            )
        return [queue.read_job(rows[key]) for key in needs]

    def jobs(self, ids: Sequence[int]) -> list[Job]:
        with self.database.read() as connection:
            return queue.find(connection, ids)

    def list_jobs(
        self, device: str | None = None, state: JobState | None = None, offset: int = 0, limit: int = 100
    ) -> list[Job]:
        with self.database.read() as connection:
            return queue.listing(connection, device and parse_device(device).name, state, offset, limit)

    def cancel(self, ids: Sequence[int]) -> list[Job]:
        with self.database.write() as connection:
            return queue.cancel(connection, ids)

    def queue(self) -> list[QueueStatus]:
        with self.database.read() as connection:
            return queue.status(connection)

    def announce(self, worker: Worker) -> None:
        with self.database.write() as connection:
            if arrival := fleet.announce(connection, worker):
                leases.revive(connection, worker, arrival, self.settings.max_attempts)
        if len(self._announced) > MAX_BATCH:
            self._announced.clear()
        self._announced[worker.name] = worker, time.monotonic()

    def claim(self, worker: Worker, only: Sequence[int] | None = None) -> Lease | None:
        last, at = self._announced.get(worker.name, (None, 0))
        if last != worker or time.monotonic() - at > ANNOUNCE_S:
            self.announce(worker)
        with self.database.write() as connection:
            if self._chores is None:
                leases.reap(connection, self.settings.max_attempts)
            lease = leases.claim(connection, worker, self.settings.lease_s, only)
            # Another node may lift such a bar before this one reports, and the report would then show nothing.
            if lease and scrutiny.own_bars(self.replica.live, worker.device, largest(lease.job.problem), worker.node):
                leases.note(connection, lease.job.id, compared=False, doubted=True)
            return lease

    def heartbeat(self, lease: Lease) -> None:
        self.extend(lease.job.id, lease.fence)

    def extend(self, job: int, fence: str) -> None:
        with self.database.write() as connection:
            if leases.extend(connection, job, fence, self.settings.lease_s) is None:
                raise leases.lost(job)

    def report(self, lease: Lease, sequence: int, measurements: Sequence[Measurement]) -> Stored:
        report = wire.Report(fence=lease.fence, sequence=sequence, results=[Result.of(m) for m in measurements])
        return self.take_report(lease.job.id, report)

    def take_report(self, job: int, report: wire.Report) -> Stored:
        key = f"{job}:{report.fence}:{report.sequence}"
        count, now = len(report.results), datetime.now(UTC)
        with self.database.write(long=count > 1000) as connection:
            # The job is locked first, so that a repeat sent while the original is in flight waits and then sees it.
            held = leases.extend(connection, job, report.fence, self.settings.lease_s, count)
            if (ids := results.begin_report(connection, key, self._row_ids)) is None:
                return Stored(added=0, duplicates=count)
            if held is None:
                # A report that was refused ended its lease, and its repeat must get the same answer.
                refusal = scrutiny.impossible([result.plain(node="this node") for result in report.results])
                raise Conflict(refusal) if refusal else leases.lost(job)
            _check_belongs(report.results, held.device, read_tunable(held.key))
            taken = [upgraded(result.plain(node=held.node, date=result.date or now)) for result in report.results]
            if refusal := scrutiny.impossible(taken):
                leases.finish(connection, job, report.fence, "declined", storable(refusal), self.settings.max_attempts)
                leases.distrust(connection, held.device, held.node)
            else:
                ids.witness = results.append(connection, ids.rows(connection, taken)[0], f"job {job}", key)
                self._weigh(connection, job, held, taken)
        if refusal:
            log.error("refused: %s", refusal)
            raise Conflict(refusal)
        self._stored_results, self._row_ids = True, ids
        return Stored(added=count, duplicates=0)

    def _weigh(self, connection: Connection, job: int, held: Row[Any], taken: Sequence[Measurement]) -> None:
        """Note what a report says of its node's libraries, and what it leaves for another node to do."""
        others = {m.instance.library: m.toolchain for m in taken if m.instance.library != OWN_LIBRARY}
        versions = {library: version for library, joint in others.items() if (version := split_toolchain(joint)[1])}
        fleet.note_libraries(connection, held.device, held.node, versions)
        doubts = list(scrutiny.doubts(self.replica.live, taken))
        for doubt in doubts:
            log.warning("%s", doubt)
        compared = not held.compared and any(is_vendor(m.instance) for m in taken)
        leases.note(connection, job, compared=compared, doubted=bool(doubts))

    def finish(self, lease: Lease, ending: Ending = "done", reason: str = "", tuned: str | None = None) -> None:
        self.end(lease.job.id, wire.Finish(fence=lease.fence, ending=ending, reason=storable(reason), tuned=tuned))

    def end(self, job: int, finish: wire.Finish) -> None:
        if finish.tuned is not None and finish.ending == "done":
            self._store_range(job, finish.fence, finish.tuned)
        # First, so that whoever sees the job done gets its result, and a late miss does not queue it again.
        if self.replica.following:
            self.replica.catch_up()
        with self.database.write() as connection:
            leases.finish(connection, job, finish.fence, finish.ending, finish.reason, self.settings.max_attempts)

    def _store_range(self, job: int, fence: str, key: str) -> None:
        with self.database.write() as connection:
            if (held := leases.extend(connection, job, fence, self.settings.lease_s)) is None:
                return  # a repeat, or a lost lease, which ending it tells apart
            tuned, asked = read_range(key), read_range(held.key)
            if tuned is None or asked is None or tuned.bounds != asked.bounds:
                raise Forbidden(f"{key} is not the range of this job, which is {held.key}")
            results.add_range(connection, held.device, key, f"job {job}", f"{job}:{fence}:range")

    def workers(self) -> list[WorkerStatus]:
        with self.database.read() as connection:
            return fleet.listing(connection)


def _check_belongs(reported: Sequence[Result], device: str, problem: Tunable) -> None:
    for index, result in enumerate(reported):
        # Another library's instance spans specialisations, so the recheck of a claim against it may be of another.
        spans = result.instance.library != OWN_LIBRARY and result.problem.op == problem.op
        probe = result.stage == "probe" and (spans or result.problem.specialisation == problem.specialisation)
        timed = result.problem in problem if isinstance(problem, ProblemRange) else result.problem == problem
        if result.device != device or result.instance.op != problem.op or not (probe or timed):
            raise Forbidden(f"result {index} is not of this job, which is {problem} on {device}")
