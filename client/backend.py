"""What commands and daemons ask of tilepick. `http.Client` does it over HTTP, `api.service.Service` in process."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import IO, Any, Protocol

from ..dispatcher.comparisons import Comparison
from ..dispatcher.records import (
    Bar,
    BuildRecord,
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
    Pruned,
    QueueStatus,
    Revocation,
    Scope,
    Served,
    SnapshotInfo,
    Stored,
    TokenInfo,
    Worker,
    WorkerStatus,
)
from ..kernels.measurement import Measurement
from ..kernels.problem import Problem
from ..kernels.ranges import Tunable


class Backend(Protocol):
    """Calls raise FieldError, a `Refused`, or `Unavailable`. Any thread may make them.

    All but `create_token` and `roll_back` are safe to repeat.
    """

    address: str  # the URL of the service or the database, with no password

    def select(self, device: str, problems: Sequence[Problem], filters: Filters | None = None) -> list[dict[str, Any]]:
        """The answers' JSON, in order. Where nothing can run a problem, `instance` is None and `detail` says why."""

    def snapshot(
        self,
        device: str,
        name: str | None = None,
        etag: str | None = None,
        problem: Tunable | None = None,
        *,
        predicting: bool = True,
        since: str | None = None,
    ) -> Served | None:
        """What selection on this device (of this one problem) needs, or None if `etag` is still current.

        The name `live` ignores a promotion. Where there is no service, a model that is behind is fitted first, unless
        the caller is not `predicting`. With `since`, from `deltas.attempts`, the answer may be a delta.
        """

    def report_misses(self, device: str, calls: Mapping[Problem, int], toolchain: str | None = None) -> None: ...

    def submit(
        self,
        device: str,
        calls: Mapping[Tunable, int],
        *,
        retune: bool = False,
        exhaustive: bool = False,
        toolchain: str | None = None,
    ) -> list[Job]:
        """One job a problem or range, in order. A job that is already done stays so, unless `retune` is set."""

    def jobs(self, ids: Sequence[int]) -> list[Job]: ...

    def list_jobs(
        self, device: str | None = None, state: JobState | None = None, offset: int = 0, limit: int = 100
    ) -> list[Job]:
        """The most urgent first. Those that are not `requested` came from misses."""

    def cancel(self, ids: Sequence[int]) -> list[Job]:
        """Remove those of the jobs that are not done, and return them as they were."""

    def queue(self) -> list[QueueStatus]: ...

    def check_writes(self) -> None:
        """Raise Unavailable, with the cause, if the database is known to take no writes."""

    def announce(self, worker: Worker) -> None:
        """Say that a worker is alive, and in what state. Claims and heartbeats do so too."""

    def claim(self, worker: Worker, only: Sequence[int] | None = None) -> Lease | None:
        """The most urgent job for this worker, of those in `only` if given."""

    def heartbeat(self, lease: Lease) -> None:
        """Extend the lease by `lease_s`, or raise LeaseLost."""

    def report(self, lease: Lease, sequence: int, measurements: Sequence[Measurement]) -> Stored:
        """Store results durably, and extend the lease. A `sequence` number already stored for it is skipped.

        A time that cannot be true raises Conflict: nothing is stored, and the job is left to other nodes.
        """

    def finish(self, lease: Lease, ending: Ending = "done", reason: str = "", tuned: str | None = None) -> None:
        """A range that is done answers for its sizes once `tuned` gives its key with those that were timed."""

    def workers(self) -> list[WorkerStatus]: ...

    def devices(self) -> list[DeviceStatus]: ...

    def measurements(self, query: MeasurementQuery) -> Iterator[Measurement]:
        """Every matching measurement that is not revoked, oldest first."""

    def add(self, measurements: Iterable[Measurement], source: str = "") -> Stored:
        """Store results from outside the queue, leaving out those that are stored already."""

    def add_builds(self, builds: Sequence[BuildRecord]) -> Stored:
        """Say what instances compile to, which carries their results into the release that has those sources."""

    def import_file(
        self, path: Path, options: ImportOptions | None = None, progress: Callable[[int], None] | None = None
    ) -> Imported:
        """All of another tool's file or of an exported database, or none of it. `progress` gets the bytes read."""

    def prune(self, *, other_toolchains: bool = False, delete: bool = False) -> Pruned:
        """Count, or delete, the measurements that later ones have replaced."""

    def export_database(self, out: IO[bytes]) -> None: ...

    def create_token(self, name: str, scope: Scope) -> NewToken: ...

    def revoke_token(self, name: str) -> None: ...

    def tokens(self) -> list[TokenInfo]: ...

    def revoke(self, revocation: Revocation) -> None: ...

    def reinstate(self, revocation: Revocation) -> None: ...

    def revocations(self) -> list[Revocation]: ...

    def bars(self) -> list[Bar]:
        """What nodes have claimed against instances, and nothing has overruled yet; the newest first."""

    def lift(self, instance: str) -> None:
        """Set aside all that has been claimed against this instance so far."""

    def create_snapshot(self, name: str) -> SnapshotInfo: ...

    def snapshots(self) -> list[SnapshotInfo]: ...

    def delete_snapshot(self, name: str) -> None: ...

    def promote(self, name: str) -> Promoted: ...

    def roll_back(self) -> Promoted: ...

    def compare_snapshots(self, before: str, after: str, device: str | None = None, limit: int = 100) -> Comparison: ...

    def compare_toolchains(
        self, before: str, after: str, device: str | None = None, limit: int = 100
    ) -> Comparison: ...

    def close(self) -> None: ...
