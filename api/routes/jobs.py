"""The queue and its workers."""

from typing import Annotated

from fastapi import Path, Query, Response

from ...client import wire
from ...dispatcher.records import (
    MAX_BATCH,
    MAX_ID,
    DeviceName,
    Job,
    JobState,
    Lease,
    QueueStatus,
    RowId,
    Stored,
    Worker,
    WorkerStatus,
)
from ..guard import TheService, router

reads, work, admin = router("read", "queue"), router("worker", "workers"), router("admin", "queue")
ROUTERS = [work, reads, admin]

JobId = Annotated[int, Path(ge=0, le=MAX_ID)]


@work.post("/v1/jobs/{job}/results", response_model=Stored)
def report(service: TheService, job: JobId, report: wire.Report) -> Response:
    """Store results of a job that this worker holds, and extend its lease. A repeated `sequence` is skipped."""
    # FastAPI would take a second trip to a thread to check a returned record.
    return Response(service.take_report(job, report).model_dump_json(), media_type="application/json")


@work.post("/v1/jobs/claim", response_model=Lease, responses={204: {"description": "No job for this worker"}})
def claim(service: TheService, claim: wire.Claim) -> Lease | Response:
    """Lease the most urgent job of the worker's device and toolchain."""
    return service.claim(claim.worker, claim.only) or Response(status_code=204)


@work.post("/v1/jobs/{job}/heartbeat", status_code=204)
def heartbeat(service: TheService, job: JobId, heartbeat: wire.Heartbeat) -> None:
    """Extend a lease. 410 means that the job has passed to another worker."""
    service.extend(job, heartbeat.fence)


@work.post("/v1/jobs/{job}/finish", status_code=204)
def finish(service: TheService, job: JobId, finish: wire.Finish) -> None:
    """End a lease. Only `failed` uses up one of the job's attempts; `declined` leaves the job to other nodes."""
    service.end(job, finish)


@work.post("/v1/workers", status_code=204)
def announce(service: TheService, worker: Worker) -> None:
    """Say that a worker is alive, and in what state."""
    service.announce(worker)


@work.post("/v1/builds")
def add_builds(service: TheService, found: wire.Builds) -> Stored:
    """Say what instances compile to, which carries their results into the release that has those sources."""
    return service.add_builds(found.builds)


@admin.post("/v1/jobs")
def submit(service: TheService, submission: wire.Submission) -> list[Job]:
    """Queue problems ahead of all misses. There is one job a distinct problem, however often it is submitted."""
    options = submission.model_dump(include={"retune", "exhaustive", "toolchain"})
    return service.submit(submission.device, submission.calls, **options)


@admin.post("/v1/jobs/cancel")
def cancel(service: TheService, wanted: wire.JobIds) -> list[Job]:
    """Remove those of the jobs that are not done, and return them. Their results so far are kept."""
    return service.cancel(wanted.ids)


@reads.get("/v1/jobs")
def list_jobs(
    service: TheService,
    device: Annotated[DeviceName | None, Query()] = None,
    state: JobState | None = None,
    offset: Annotated[RowId, Query()] = 0,
    limit: Annotated[int, Query(ge=1, le=MAX_BATCH)] = 100,
) -> list[Job]:
    """The most urgent first."""
    return service.list_jobs(device, state, offset, limit)


@reads.post("/v1/jobs/find")
def find_jobs(service: TheService, wanted: wire.JobIds) -> list[Job]:
    """Jobs by id, in the order given."""
    return service.jobs(wanted.ids)


@reads.get("/v1/queue")
def queue_status(service: TheService) -> list[QueueStatus]:
    """Each device's jobs by state, and why they are not being run if they are not."""
    return service.queue()


@reads.get("/v1/workers")
def list_workers(service: TheService) -> list[WorkerStatus]:
    return service.workers()
