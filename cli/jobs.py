"""tilepick jobs"""

from collections.abc import Iterator
from itertools import count
from typing import Annotated

import typer

from ..client.backend import Backend
from ..dispatcher.records import MAX_BATCH, Job, JobState
from ..kernels.errors import TilepickError
from .connection import takes_service
from .listing import show
from .options import DeviceName, Json
from .terminal import tell

app = typer.Typer(help="List and cancel tuning jobs.", rich_markup_mode=None)

State = Annotated[JobState | None, typer.Option(help="Only jobs in this state.")]


@app.command("list")
@takes_service
def list_(
    service: Backend,
    device: DeviceName = None,
    state: State = None,
    limit: Annotated[int, typer.Option(min=1, max=MAX_BATCH)] = 100,
    as_json: Json = False,
) -> None:
    """List jobs, the most urgent first."""
    fields = ["id", "device", "state", "requested", "calls", "stake_us", "problem", "reason"]
    jobs = service.list_jobs(device, state, limit=limit)
    show(jobs, fields, as_json, "There are no such jobs.")
    if len(jobs) == limit and service.list_jobs(device, state, offset=limit, limit=1):
        tell(f"These are the first {limit:,}; --limit lists more, and tilepick status counts them.")


@app.command()
@takes_service
def cancel(
    service: Backend,
    ids: Annotated[list[int] | None, typer.Argument(metavar="[ID]...")] = None,
    device: DeviceName = None,
    state: State = None,
) -> None:
    """Cancel these jobs, or all in one --state. Their results so far are kept, and a new miss queues them again."""
    if bool(ids) == bool(state) or (ids and device) or state == "done":
        raise TilepickError("name jobs by their ids, or give --state queued, running or parked, and perhaps --device")
    wanted = ids or [job.id for job in _every(service, device, state)]
    cancelled = {job.id for job in service.cancel(wanted)}
    print(f"Cancelled {len(cancelled):,} job(s).")
    if ids and (left := sorted(set(ids) - cancelled)):
        raise TilepickError(f"done already, or not known: {', '.join(map(str, left[:20]))}")


def _every(service: Backend, device: str | None, state: JobState | None) -> Iterator[Job]:
    for offset in count(0, MAX_BATCH):
        if not (page := service.list_jobs(device, state, offset, MAX_BATCH)):
            return
        yield from page
