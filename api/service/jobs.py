"""The queue and its workers."""

import time
from collections.abc import Mapping, Sequence
from datetime import UTC, datetime

from ...client import wire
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
    read_problem,
    storable,
)
from ...dispatcher.refusals import Forbidden
from ...kernels.device import parse_device
from ...kernels.measurement import Measurement
from ...kernels.problem import Problem
from ...tuning_db import fleet, leases, queue, results
from ...tuning_db.database import Database
from ..misses import outdated, stake_us
from ..settings import Settings
from .core import Core

ANNOUNCE_S = 5  # a worker that polls faster than this is not written down each time


class JobCalls(Core):
    def __init__(self, database: Database, settings: Settings | None = None) -> None:
        super().__init__(database, settings)
        self._announced: dict[str, tuple[Worker, float]] = {}
        self._row_ids = results.RowIds()  # from one report to the next, which mostly names the same instances

    def submit(
        self,
        device: str,
        calls: Mapping[Problem, int],
        *,
        retune: bool = False,
        exhaustive: bool = False,
        toolchain: str | None = None,
    ) -> list[Job]:
        self.replica.catch_up()
        known, live = parse_device(device), self.replica.live
        needs = {
            problem.key: queue.Need(
                count, count * stake_us(live, known, problem, toolchain), outdated(live, known.name, problem.key)
            )
            for problem, count in calls.items()
        }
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

    def queue(self) -> list[QueueStatus]:
        with self.database.read() as connection:
            return queue.status(connection)

    def announce(self, worker: Worker) -> None:
        with self.database.write() as connection:
            fleet.announce(connection, worker)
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
            return leases.claim(connection, worker, self.settings.lease_s, only)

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
                raise leases.lost(job)
            _check_belongs(report.results, held.device, read_problem(held.key))
            taken = [result.plain(node=held.node, date=result.date or now) for result in report.results]
            ids.witness = results.append(connection, ids.rows(connection, taken)[0], f"job {job}", key)
        self._stored_results, self._row_ids = True, ids
        return Stored(added=count, duplicates=0)

    def finish(self, lease: Lease, ending: Ending = "done", reason: str = "") -> None:
        self.end(lease.job.id, wire.Finish(fence=lease.fence, ending=ending, reason=storable(reason)))

    def end(self, job: int, finish: wire.Finish) -> None:
        # First, so that whoever sees the job done gets its result, and a late miss does not queue it again.
        if self.replica.following:
            self.replica.catch_up()
        with self.database.write() as connection:
            leases.finish(connection, job, finish.fence, finish.ending, finish.reason, self.settings.max_attempts)

    def workers(self) -> list[WorkerStatus]:
        with self.database.read() as connection:
            return fleet.listing(connection)


def _check_belongs(reported: Sequence[Result], device: str, problem: Problem) -> None:
    for index, result in enumerate(reported):
        probe = result.stage == "probe" and result.problem.specialisation == problem.specialisation
        if result.device != device or result.instance.op != problem.op or not (probe or result.problem == problem):
            raise Forbidden(f"result {index} is not of this job, which is {problem} on {device}")
