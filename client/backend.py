"""What commands and daemons ask of tilepick. `client.http.Client` does it over HTTP, `api.service.Service` in process."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, Protocol

from ..dispatcher.records import (
    DeviceStatus,
    Ending,
    Filters,
    Job,
    Lease,
    MeasurementQuery,
    QueueStatus,
    Served,
    Stored,
    Worker,
    WorkerStatus,
)
from ..kernels.measurement import Measurement
from ..kernels.problem import Problem


class Backend(Protocol):
    """Calls raise FieldError, a `Refused`, or `Unavailable`. All are safe to repeat, and to make from any thread."""

    def select(self, device: str, problems: Sequence[Problem], filters: Filters | None = None) -> list[dict[str, Any]]:
        """The answers' JSON, in order. Misses are counted and queued."""

    def snapshot(self, device: str, name: str | None = None, etag: str | None = None) -> Served | None:
        """What selection on this device needs, or None if `etag` is still current. `live` ignores a promotion."""

    def report_misses(self, device: str, calls: Mapping[Problem, int], toolchain: str | None = None) -> None: ...

    def submit(
        self,
        device: str,
        calls: Mapping[Problem, int],
        *,
        retune: bool = False,
        exhaustive: bool = False,
        toolchain: str | None = None,
    ) -> list[Job]:
        """One job a problem, in order. A job that is already done stays so, unless `retune` is set."""

    def jobs(self, ids: Sequence[int]) -> list[Job]: ...

    def queue(self) -> list[QueueStatus]: ...

    def announce(self, worker: Worker) -> None:
        """Say that a worker is alive, and in what state. Claims and heartbeats do so too."""

    def claim(self, worker: Worker, only: Sequence[int] | None = None) -> Lease | None:
        """The most urgent job for this worker, of those in `only` if given."""

    def heartbeat(self, lease: Lease) -> None:
        """Extend the lease by `lease_s`, or raise LeaseLost."""

    def report(self, lease: Lease, sequence: int, measurements: Sequence[Measurement]) -> Stored:
        """Store results durably, and extend the lease. A `sequence` number already stored for it is skipped."""

    def finish(self, lease: Lease, ending: Ending = "done", reason: str = "") -> None: ...

    def workers(self) -> list[WorkerStatus]: ...

    def devices(self) -> list[DeviceStatus]: ...

    def measurements(self, query: MeasurementQuery) -> Iterator[Measurement]:
        """Every matching measurement that is not revoked, oldest first."""

    def add(self, measurements: Iterable[Measurement], source: str = "") -> Stored:
        """Store results from outside the queue, leaving out those that are stored already."""

    def close(self) -> None: ...
