"""The job queue: one job a device, problem and toolchain. `leases` hands them to workers."""

from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from sqlalchemy import (
    Boolean,
    ColumnElement,
    Connection,
    Row,
    and_,
    bindparam,
    case,
    delete,
    exists,
    func,
    literal_column,
    or_,
    select,
    text,
    update,
)

from ..dispatcher.records import Job, JobState, QueueStatus, WorkerStatus, read_job_key
from . import fleet
from .database import Now, parts, upsert
from .results import by_id, read_date
from .schema import DISPOSABLE, generations, jobs, library_versions, measurements, origins, problems, workers


class Need(NamedTuple):
    calls: int
    stake_us: float  # of all those calls
    outdated: bool = False  # some of its results no longer hold
    layer: str = ""


class Sibling(NamedTuple):
    key: str
    state: JobState
    requested: bool


def read_job(row: Any) -> Job:
    copied = {name: getattr(row, name) for name in Job.model_fields if name not in ("problem", "calls", "queued")}
    return Job(**copied, problem=row.key, calls=int(row.calls), queued=read_date(row.queued_at))


def _read_jobs(rows: Iterable[Any]) -> list[Job]:
    return [read_job(row) for row in rows if read_job_key(row.key)]


# The worker that did the job has other providers now. Spelt out, since an upsert cannot correlate its table.
_OTHER_PROVIDERS = exists().where(
    workers.c.name == literal_column("jobs.worker"),
    text("jobs.libraries NOT IN ('', workers.libraries)"),
)


def _stored_toolchain(connection: Connection, device: str, toolchain: str | None) -> str:
    return "" if not toolchain or toolchain == fleet.current_toolchains(connection).get(device) else toolchain


def siblings(connection: Connection, device: str, toolchain: str, layers: Collection[str]) -> dict[str, list[Sibling]]:
    """Each layer's jobs, the oldest first."""
    scope = device, _stored_toolchain(connection, device, toolchain)
    found: dict[str, list[Sibling]] = {layer: [] for layer in layers}
    query = select(jobs.c.layer, jobs.c.device, jobs.c.toolchain, *(jobs.c[name] for name in Sibling._fields))
    for part in parts(sorted(layers)):
        for layer, *row in connection.execute(query.where(jobs.c.layer.in_(part)).order_by(jobs.c.id)):
            if tuple(row[:2]) == scope:
                found[layer].append(Sibling(*row[2:]))
    return found


def enqueue(
    connection: Connection,
    device: str,
    toolchain: str | None,
    needs: Mapping[str, Need],
    *,
    requested: bool = False,
    retune: bool = False,
    exhaustive: bool = False,
) -> dict[str, Row[Any]]:
    """Add or update the jobs of these problem keys. Misses add up; a repeated request changes nothing."""
    toolchain = _stored_toolchain(connection, device, toolchain)
    statement = upsert(connection, jobs).values(queued_at=Now())
    old, new = jobs.c, statement.excluded

    # A finished job runs again only if that could turn out differently. Otherwise a miss would loop for ever.
    outdated = bindparam("outdated", type_=Boolean)
    reasons: list[ColumnElement[bool]]
    if requested:
        reasons = [
            outdated,
            old.state == "parked",
            old.results == 0,
            and_(new.exhaustive, ~old.exhaustive),
            _OTHER_PROVIDERS,
        ]
    else:
        upgraded_at = connection.scalar(select(func.max(library_versions.c.since)).filter_by(device=device)) or 0
        reasons = [
            old.generation_id.is_distinct_from(fleet.wanted_generation(connection, device, toolchain)),
            and_(old.state == "done", outdated, old.queued_at < upgraded_at),
        ]
    again = or_(old.state == "done", old.state == "parked")
    if not retune:
        again = and_(again, or_(*reasons))

    changes: dict[str, Any] = {
        name: case((again, value), else_=old[name]) for name, value in fleet.requeued("").items()
    }
    for name in ("calls", "stake_us"):
        changes[name] = (
            case((new[name] > old[name], new[name]), else_=old[name]) if requested else old[name] + new[name]
        )
    changes["layer"] = new.layer
    if requested:
        changes["requested"] = True
        changes["exhaustive"] = case((again, new.exhaustive), else_=or_(old.exhaustive, new.exhaustive))
        changes["rerun"] = or_(old.rerun, and_(old.state == "running", new.exhaustive, ~old.exhaustive))

    fresh = {"device": device, "toolchain": toolchain, "requested": requested, "exhaustive": exhaustive}
    fresh |= {"state": "queued", "rerun": False, "worker": "", "reason": ""}
    fresh |= {"attempts": 0, "unconfirmed": 0, "results": 0}
    # Sorted, so that two replicas with the same misses lock them in one order.
    rows = [{**fresh, "key": key, **need._asdict(), "calls": float(need.calls)} for key, need in sorted(needs.items())]
    if not rows:
        return {}
    connection.execute(
        statement.on_conflict_do_update(index_elements=["device", "key", "toolchain"], set_=changes), rows
    )
    if not requested:
        return {}
    query = select(jobs).filter_by(device=device, toolchain=toolchain)
    return {row.key: row for part in parts(list(needs)) for row in connection.execute(query.where(old.key.in_(part)))}


def trim(connection: Connection, most: int) -> int:
    """Keep the `most` queued misses with most at stake, and as many that came to nothing. Returns how many went."""
    dropped = 0
    for pool in (jobs.c.state == "queued", jobs.c.state != "queued"):
        disposable = select(jobs.c.id).where(text(DISPOSABLE), pool)
        excess = connection.execute(select(func.count()).select_from(disposable.subquery())).scalar_one() - most
        if excess > 0:
            # Misses for a device or toolchain that no daemon has had must not push out those that can be tuned.
            tunable = exists().where(
                generations.c.device == jobs.c.device,
                or_(jobs.c.toolchain == "", jobs.c.toolchain == generations.c.toolchain),
            )
            least = disposable.order_by(tunable, jobs.c.stake_us).limit(excess).with_for_update(skip_locked=True)
            dropped += connection.execute(delete(jobs).where(jobs.c.id.in_(least.correlate(None)))).rowcount
    return dropped


def cancel(connection: Connection, ids: Sequence[int]) -> list[Job]:
    """Remove those of the jobs that are not done, and return them. A worker that holds one loses its lease."""
    removal = delete(jobs).where(jobs.c.state != "done").returning(jobs)
    return _read_jobs(
        row for part in parts(ids) for row in connection.execute(removal.where(jobs.c.id.in_(part))).all()
    )


def redo_node(connection: Connection, node: str) -> None:
    """Take its jobs from a revoked node, and queue again all those that it reported on."""
    reported = (
        select(problems.c.id)
        .join(measurements, measurements.c.problem_id == problems.c.id)
        .join(origins, origins.c.id == measurements.c.origin_id)
        .where(problems.c.device == jobs.c.device, problems.c.key == jobs.c.key, origins.c.node == node)
    )
    affected = or_(jobs.c.node == node, and_(jobs.c.state == "done", reported.exists()))
    connection.execute(update(jobs).where(affected).values(fleet.requeued(f"the node {node} was revoked")))


def find(connection: Connection, ids: Sequence[int]) -> list[Job]:
    """In the order given, without those that are gone."""
    found = {job.id: job for job in _read_jobs(by_id(connection, jobs, set(ids)))}
    return [found[job] for job in ids if job in found]


def listing(connection: Connection, device: str | None, state: JobState | None, offset: int, limit: int) -> list[Job]:
    """The most urgent first, and those that are done last."""
    wanted = {name: value for name, value in {"device": device, "state": state}.items() if value}
    urgency = jobs.c.requested.desc(), jobs.c.stake_us.desc(), jobs.c.id
    query = select(jobs).filter_by(**wanted).order_by(*(() if state else [jobs.c.state == "done"]), *urgency)
    return _read_jobs(connection.execute(query.offset(offset).limit(limit)))


def of_problem(connection: Connection, device: str, key: str) -> list[Job]:
    """One for each toolchain that it was asked for under."""
    return _read_jobs(connection.execute(select(jobs).filter_by(device=device, key=key).order_by(jobs.c.id)))


def heaviest(connection: Connection, device: str | None, limit: int, *, waiting: bool = False) -> list[Job]:
    """Those with the most at stake, submitted or not. With `waiting`, none that is done."""
    query = select(jobs).filter_by(**({"device": device} if device else {}))
    if waiting:
        query = query.where(jobs.c.state != "done")
    return _read_jobs(connection.execute(query.order_by(jobs.c.stake_us.desc(), jobs.c.id).limit(limit)))


def status(connection: Connection) -> list[QueueStatus]:
    groups = (jobs.c.device, jobs.c.toolchain, jobs.c.state)
    rows = connection.execute(select(*groups, func.count(), Now() - func.min(jobs.c.queued_at)).group_by(*groups)).all()
    roster = fleet.Roster(connection)
    alive = roster.alive
    statuses: dict[str, dict[str, Any]] = {worker.device: {} for worker in alive}
    for device, toolchain, state, count, age_s in rows:
        fields = statuses.setdefault(device, {})
        fields[state] = fields.get(state, 0) + count
        if state == "queued":
            fields["oldest_s"] = max(fields.get("oldest_s", 0), age_s)
            suited = roster.suited(device, toolchain)
            if not any(map(_able, suited)):
                fields["starved"] = _starvation(suited, f"{device} with {toolchain}" if toolchain else device)
    return [
        QueueStatus(device=device, workers=sum(_able(w) for w in alive if w.device == device), **statuses[device])
        for device in sorted(statuses)
    ]


def _able(worker: WorkerStatus) -> bool:
    return worker.state in ("idle", "working")


def _starvation(suited: Sequence[WorkerStatus], what: str) -> str:
    reasons = [
        f"{worker.name} is {worker.state} ({worker.detail})" if worker.detail else f"{worker.name} is {worker.state}"
        for worker in suited
    ]
    return "; ".join(reasons[:5]) or f"no daemon is running for {what}"
