"""Everything that the service does, with no HTTP in it. The routes call this, and so do commands with no service.

`client.backend.Backend` describes the calls.
"""

import gc
import json
import logging
import shutil
import tempfile
import time
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from datetime import UTC, datetime
from pathlib import Path
from typing import IO, Any, Self

from sqlalchemy import Connection

from ..client import wire
from ..dispatcher.fitting import due
from ..dispatcher.records import (
    LIVE,
    MAX_BATCH,
    Comparison,
    DeviceStatus,
    Ending,
    Filters,
    Imported,
    ImportOptions,
    Job,
    JobState,
    Lease,
    MeasurementQuery,
    NewToken,
    Promoted,
    QueueStatus,
    Result,
    Revocation,
    Scope,
    Served,
    SnapshotInfo,
    Stored,
    TokenInfo,
    Worker,
    WorkerStatus,
    read_problem,
    storable,
    write_problem,
)
from ..dispatcher.refusals import Forbidden, Unavailable
from ..dispatcher.snapshot import Snapshot
from ..kernels.device import parse_device
from ..kernels.measurement import Measurement
from ..kernels.problem import Problem, operations
from ..tuning_db import archive, decisions, feed, fleet, leases, queue, results, tokens
from ..tuning_db.database import Database
from . import comparison, upkeep
from .answers import Answers
from .chores import Chores
from .copies import Copies
from .misses import Misses, outdated, stake_us
from .replica import Replica
from .settings import Settings
from .tuned import tuned_keys

ANNOUNCE_S = 5  # a worker that polls faster than this is not written down each time
SETTLE_S = 60  # how long a write waits for this replica's own answers to show it

log = logging.getLogger("tilepick.service")


def relax_collector() -> None:
    """For a process that runs a Service. Collecting every 700 objects takes a sixth of an import's time."""
    gc.set_threshold(50_000)


class Service:
    def __init__(self, database: Database, settings: Settings | None = None) -> None:
        self.database = database
        self.address = database.name
        self.settings = settings or Settings.from_environment()
        self.replica = Replica(database)
        self.misses = Misses()
        self.answers = Answers(self.replica, self.misses)
        self.copies = Copies(self.replica)
        self._chores: Chores | None = None
        self._announced: dict[str, tuple[Worker, float]] = {}
        self._stored_results = False
        self._row_ids = results.RowIds()  # from one report to the next, which mostly names the same instances

    @classmethod
    def open(cls, db: str | None = None, *, background: bool = False, settings: Settings | None = None) -> Self:
        """`db` defaults to TILEPICK_DB, and that to SQLite in the user's data folder.

        With `background`, threads keep it current. Without, each read catches up, and `close` does the rest.
        """
        service = cls(Database(db), settings)
        if background:
            service.start()
        return service

    def start(self) -> None:
        if self._chores is None:
            self.replica.start()
            self._chores = Chores(self.database, self.replica, self.answers, self.misses, self.settings)

    def close(self) -> None:
        if self._chores is not None:
            self._chores.stop()
            self.replica.stop()
        try:
            self.flush_misses()
            if self._stored_results and self._chores is None:
                self._stored_results = False
                upkeep.checkpoint_if_due(self.database, feed.Follower(self.database))
        except Unavailable as error:
            log.warning("the last misses were not queued, or no checkpoint was written: %s", error)
        finally:
            self.database.close()

    @contextmanager
    def _changing(self, *, long: bool = False) -> Iterator[Connection]:
        """A transaction whose effect this replica serves by the time it returns."""
        with self.database.write(long=long) as connection:
            yield connection
        self._settle()

    def _settle(self) -> None:
        if self.replica.following:
            self.replica.catch_up(SETTLE_S)

    # Selection.

    def select(self, device: str, problems: Sequence[Problem], filters: Filters | None = None) -> list[dict[str, Any]]:
        self.replica.catch_up()
        known = parse_device(device)
        tables = self.replica.live.tables_of(known)
        self._fit({p.op for p in problems if not any(self.replica.live.records(t, p.key) for t in tables)}, tables)
        answers = self.answers.many(known, [write_problem(problem) for problem in problems], filters or Filters())
        return [json.loads(answer.body) for answer in answers]

    def snapshot(
        self,
        device: str,
        name: str | None = None,
        etag: str | None = None,
        problem: Problem | None = None,
        *,
        predicting: bool = True,
    ) -> Served | None:
        self.replica.catch_up()
        if predicting and name in (None, LIVE):
            self._fit([problem.op] if problem else operations(), self.replica.live.tables_of(parse_device(device)))
        tag, content = self.copies.get(device, name, etag, problem.key if problem else None)
        return None if content is None else Served(etag=tag, content=content)

    def _fit(self, ops: Collection[str], devices: Collection[str]) -> None:
        """With no service to do it meanwhile, a model is fitted by the first command that needs it."""
        if self.settings.refit and not self.replica.following:
            for device, op in due(self.replica.live):
                if op in ops and device in _teachers(self.replica.live, devices, op):
                    log.warning("Fitting the predictor of %s on %s to the new results...", op, device)
                    upkeep.store_refit(self.database, self.replica.live, device, op)
                    self.replica.refresh()

    def report_misses(self, device: str, calls: Mapping[Problem, int], toolchain: str | None = None) -> None:
        name = parse_device(device).name
        for problem, count in calls.items():
            self.misses.add((name, toolchain or None, problem.key), count)

    def flush_misses(self) -> None:
        self.misses.flush(self.database, self.replica.live, self.settings.max_misses)

    # The queue.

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
        with self.database.write() as connection:
            leases.finish(connection, job, finish.fence, finish.ending, finish.reason, self.settings.max_attempts)
        if self.replica.following:
            self.replica.catch_up()  # whoever sees the daemon finish and then asks must get its result

    def workers(self) -> list[WorkerStatus]:
        with self.database.read() as connection:
            return fleet.listing(connection)

    # Results.

    def devices(self) -> list[DeviceStatus]:
        self.replica.catch_up()
        live = self.replica.live
        return [
            DeviceStatus(
                name=name,
                toolchain=live.toolchain(name),
                toolchains=comparison.toolchains(live, name),
                problems=len(tuned_keys(live, name)),
            )
            for name in sorted({*live.devices, *live.policy.toolchains})
        ]

    def measurements(self, query: MeasurementQuery) -> Iterator[Measurement]:
        after = 0
        while page := self.measurement_page(query, after, MAX_BATCH):
            yield from (measurement for _, measurement in page)
            after = page[-1][0]

    def measurement_page(self, query: MeasurementQuery, after: int, limit: int) -> list[tuple[int, Measurement]]:
        with self.database.read() as connection:
            return results.page(connection, query, after, limit)

    def add(self, measurements: Iterable[Measurement], source: str = "") -> Stored:
        return self.add_checked((Result.of(measurement).plain() for measurement in measurements), source)

    def add_checked(self, measurements: Iterable[Measurement], source: str) -> Stored:
        with self._changing(long=True) as connection:
            stored = results.add(connection, measurements, storable(source))
        self._stored_results |= stored.added > 0
        return stored

    def import_file(
        self, path: Path, options: ImportOptions | None = None, progress: Callable[[int], None] | None = None
    ) -> Imported:
        with ExitStack() as stack:
            file: IO[bytes] = stack.enter_context(path.open("rb"))
            if not file.seekable():
                pipe, file = file, stack.enter_context(tempfile.TemporaryFile())
                shutil.copyfileobj(pipe, file)
                file.seek(0)
            return self.import_stream(file, str(path), options or ImportOptions(), progress)

    def import_stream(
        self, file: IO[bytes], name: str, options: ImportOptions, progress: Callable[[int], None] | None = None
    ) -> Imported:
        if archive.recognise(file):
            imported = archive.read(self.database, file, name, options.with_tokens)
            self._stored_results = True
            self._settle()
            return imported
        from ..formats.options import Options
        from ..formats.reading import read_results

        told = options.model_dump(include=set(ImportOptions.model_fields) - {"with_tokens"})
        reading = read_results(file, Options(**told, progress=progress), name=name)
        stored = self.add_checked(reading, Path(name).name)
        report = reading.report
        if self.settings.refit and 0 < stored.added <= upkeep.QUICK_ROWS:
            self.replica.catch_up(SETTLE_S)
            upkeep.store_limits(self.database, self.replica.live, report.devices, report.ops)
            self._settle()
        copied = {field: getattr(report, field) for field in Imported.model_fields if hasattr(report, field)}
        return Imported(**dict(stored), **copied, summary=report.lines())

    def export_database(self, out: IO[bytes]) -> None:
        archive.write(self.database, out)

    # Operators' decisions.

    def create_token(self, name: str, scope: Scope) -> NewToken:
        with self._changing() as connection:
            return tokens.create(connection, **dict(wire.TokenRequest(name=name, scope=scope)))

    def revoke_token(self, name: str) -> None:
        with self._changing() as connection:
            tokens.revoke(connection, name)

    def tokens(self) -> list[TokenInfo]:
        with self.database.read() as connection:
            return tokens.listing(connection)

    def revoke(self, revocation: Revocation) -> None:
        with self._changing() as connection:
            if decisions.revoke(connection, revocation) and revocation.kind == "node":
                queue.redo_node(connection, revocation.name)

    def reinstate(self, revocation: Revocation) -> None:
        with self._changing() as connection:
            decisions.reinstate(connection, revocation)

    def revocations(self) -> list[Revocation]:
        with self.database.read() as connection:
            return decisions.revoked(connection)

    def create_snapshot(self, name: str) -> SnapshotInfo:
        name = wire.SnapshotRequest(name=name).name
        self.replica.refresh()
        self._fit(operations(), self.replica.live.devices)
        decisions.save_snapshot(self.database, name, self.replica.live)
        return next(snapshot for snapshot in self.snapshots() if snapshot.name == name)

    def snapshots(self) -> list[SnapshotInfo]:
        with self.database.read() as connection:
            return decisions.list_snapshots(connection)

    def promote(self, name: str) -> Promoted:
        with self._changing() as connection:
            decisions.promote(connection, name)
        return Promoted(name=name)

    def roll_back(self) -> Promoted:
        with self._changing() as connection:
            return Promoted(name=decisions.roll_back(connection))

    def compare_snapshots(self, before: str, after: str, device: str | None = None, limit: int = 100) -> Comparison:
        self.replica.catch_up()
        snapshots = self.replica.snapshot(before), self.replica.snapshot(after)
        return comparison.of_snapshots(*snapshots, device and parse_device(device).name, limit)

    def compare_toolchains(self, before: str, after: str, device: str | None = None, limit: int = 100) -> Comparison:
        self.replica.catch_up()
        return comparison.of_toolchains(self.replica.live, before, after, device and parse_device(device).name, limit)


def _teachers(live: Snapshot, devices: Collection[str], op: str) -> list[str]:
    """Whose models answer for these devices: their own, or where they have no results, their architecture's."""
    holders = [name for name, table in live.tables.items() if op in table.counts]
    archs = {parse_device(name).arch for name in devices}
    return [name for name in holders if name in devices] or [n for n in holders if parse_device(n).arch in archs]


def _check_belongs(reported: Sequence[Result], device: str, problem: Problem) -> None:
    for index, result in enumerate(reported):
        probe = result.stage == "probe" and result.problem.specialisation == problem.specialisation
        if result.device != device or result.instance.op != problem.op or not (probe or result.problem == problem):
            raise Forbidden(f"result {index} is not of this job, which is {problem} on {device}")
