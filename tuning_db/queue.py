"""The job queue: one job a device, problem and toolchain, leased to one worker at a time."""

import secrets
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from sqlalchemy import (
    Boolean,
    ColumnElement,
    Connection,
    Row,
    Select,
    TextClause,
    Update,
    and_,
    bindparam,
    case,
    delete,
    exists,
    func,
    or_,
    select,
    text,
    update,
)

from ..dispatcher.records import Ending, Job, JobState, Lease, QueueStatus, Worker, WorkerStatus, is_readable
from ..dispatcher.refusals import Forbidden, LeaseLost
from . import fleet
from .database import Now, parts, upsert
from .results import by_id, read_date
from .schema import DISPOSABLE, QUEUED, RUNNING, generations, jobs, measurements, origins, problems


class Need(NamedTuple):
    calls: int
    stake_us: float  # of all those calls
    outdated: bool = False  # a library that it was tuned with has been upgraded since


def read_job(row: Any) -> Job:
    copied = {name: getattr(row, name) for name in Job.model_fields if name not in ("problem", "calls", "queued")}
    return Job(**copied, problem=row.key, calls=int(row.calls), queued=read_date(row.queued_at))


def _read_jobs(rows: Iterable[Any]) -> list[Job]:
    return [read_job(row) for row in rows if is_readable(row.key)]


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
    if not toolchain or toolchain == fleet.current_toolchains(connection).get(device):
        toolchain = ""
    statement = upsert(connection, jobs).values(queued_at=Now())
    old, new = jobs.c, statement.excluded

    # A finished job runs again only if that could turn out differently. Otherwise a miss would loop for ever.
    reasons: list[ColumnElement[bool]] = [
        old.generation_id.is_distinct_from(fleet.wanted_generation(connection, device, toolchain)),
        and_(old.state == "done", bindparam("outdated", type_=Boolean)),
    ]
    if requested:
        reasons += [old.state == "parked", old.results == 0, and_(new.exhaustive, ~old.exhaustive)]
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
    if requested:
        changes["requested"] = True
        changes["exhaustive"] = case((again, new.exhaustive), else_=or_(old.exhaustive, new.exhaustive))
        changes["rerun"] = or_(old.rerun, and_(old.state == "running", new.exhaustive, ~old.exhaustive))

    fresh = {"device": device, "toolchain": toolchain, "requested": requested, "exhaustive": exhaustive}
    fresh |= {
        "state": "queued",
        "rerun": False,
        "attempts": 0,
        "unconfirmed": 0,
        "results": 0,
        "worker": "",
        "reason": "",
    }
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


# A job's reason lists the nodes that have declined it, so that whatever queues it afresh also forgets them.
_DECLINED = " [declined by "


def _mark(node: str) -> str:
    return f"{_DECLINED}{node}]"


def _reason_has(part: object) -> ColumnElement[bool]:
    return func.replace(jobs.c.reason, part, "") != jobs.c.reason  # SQLite's LIKE would ignore case


_DECLINED_HERE = _reason_has(bindparam("mark", type_=jobs.c.reason.type))


class _Offer(NamedTuple):
    """Statements over the queued jobs that a worker may be given."""

    claim: Update
    declined: Select[Any]


def _offer(*conditions: ColumnElement[bool] | TextClause) -> _Offer:
    most_urgent = (
        select(jobs.c.id)
        .where(*conditions, ~_DECLINED_HERE)
        .order_by(jobs.c.requested.desc(), jobs.c.stake_us.desc(), jobs.c.id)
        .limit(1)
        .with_for_update(skip_locked=True)
    )
    claim = (
        update(jobs)
        .where(jobs.c.id == most_urgent.correlate(None).scalar_subquery())
        .values(
            state="running", rerun=False, unconfirmed=jobs.c.unconfirmed + 1, expires_at=Now() + bindparam("lease_s")
        )
        .returning(jobs)
    )
    return _Offer(claim, select(jobs).where(*conditions, _DECLINED_HERE).with_for_update(skip_locked=True))


_ANY = _offer(text(QUEUED), jobs.c.device == bindparam("on"), jobs.c.toolchain == bindparam("under"))
# Spelt so that no index but the ids' applies, since the other would be walked to the end of a long queue.
_AMONG = _offer(
    jobs.c.id.in_(bindparam("only")),
    jobs.c.state.concat("") == "queued",
    jobs.c.device.concat("") == bindparam("on"),
    jobs.c.toolchain == bindparam("under"),
)


def claim(connection: Connection, worker: Worker, lease_s: float, only: Sequence[int] | None = None) -> Lease | None:
    """The worker must have been announced."""
    standing = fleet.standing(connection, worker)
    if standing.revoked:
        raise Forbidden(f"the node {worker.node!r} is revoked. Once it is repaired, give it a new name")
    fence = secrets.token_hex(16)
    values = {"worker": worker.name, "node": worker.node, "generation_id": standing.generation, "fence": fence}
    values |= {"on": worker.device, "lease_s": lease_s, "mark": _mark(worker.node)}
    toolchains = [""] if standing.current or only is not None else []
    for toolchain in toolchains + [worker.toolchain] * bool(worker.toolchain):
        for among in [{}] if only is None else [{"only": part} for part in parts(only)]:
            offer, given = _AMONG if among else _ANY, {**values, **among, "under": toolchain}
            while (row := connection.execute(offer.claim, given).first()) is not None:
                if is_readable(row.key):
                    return Lease(job=read_job(row), fence=fence, lease_s=lease_s)
                # Left at the head of the queue, it would stop every job behind it.
                parked = {"state": "parked", "expires_at": None, "reason": "the service could not read its problem"}
                connection.execute(update(jobs).where(jobs.c.id == row.id).values(parked))
            # The node that they were left for may have gone since.
            _park_unwanted(connection, connection.execute(offer.declined, given).all())
    return None


def _park_unwanted(connection: Connection, declined: Sequence[Row[Any]]) -> None:
    """Those of these jobs that every node with a sound worker for them has declined."""
    if not declined:
        return
    roster = _Roster(connection)
    for job in declined:
        sound = (worker for worker in roster.suited(job.device, job.toolchain) if worker.state != "faulted")
        if all(_mark(worker.node) in job.reason for worker in sound):
            connection.execute(update(jobs).where(jobs.c.id == job.id).values(state="parked"))


# An attempt counts from when its worker is first heard from: a claim whose answer was lost is not the job's fault.
_ATTEMPTS = jobs.c.attempts + case((jobs.c.unconfirmed > 0, 1), else_=0)


def reap(connection: Connection, max_attempts: int) -> None:
    """Offer the jobs of silent workers to others. The fence stays, so a worker that is only late loses nothing."""
    expired = select(jobs.c.id).where(text(RUNNING), jobs.c.expires_at < Now()).with_for_update(skip_locked=True)
    reason = "the lease ran out on " + jobs.c.worker
    statement = update(jobs).where(jobs.c.id.in_(expired.correlate(None)))
    # Unconfirmed claims are bounded too, in case the job kills each worker at once.
    spent = or_(jobs.c.attempts >= max_attempts, jobs.c.unconfirmed >= 3 * max_attempts)
    connection.execute(statement.values(state=case((spent, "parked"), else_="queued"), reason=reason))


_FENCED = and_(jobs.c.id == bindparam("job"), jobs.c.fence == bindparam("proof"))
_HELD = and_(_FENCED, jobs.c.expires_at.is_not(None))
_EXTEND = (
    update(jobs)
    .where(_HELD)
    .values(state="running", expires_at=Now() + bindparam("lease_s"), results=jobs.c.results + bindparam("more"))
    .values(attempts=_ATTEMPTS, unconfirmed=0)
    .returning(jobs.c.device, jobs.c.key, jobs.c.node)
)


def extend(connection: Connection, job: int, fence: str, lease_s: float, results: int = 0) -> Row[Any] | None:
    """The job's device, key and node if the lease is still held. The job stays locked until the transaction ends."""
    return connection.execute(_EXTEND, {"job": job, "proof": fence, "lease_s": lease_s, "more": results}).first()


def lost(job: int) -> LeaseLost:
    return LeaseLost(f"this worker does not hold job {job}")


def finish(connection: Connection, job: int, fence: str, ending: Ending, reason: str, max_attempts: int) -> None:
    values: dict[str, Any] = {
        "state": case((max_attempts <= _ATTEMPTS, "parked"), else_="queued"),
        "attempts": _ATTEMPTS,
    }
    if ending in ("released", "declined"):
        values = {"state": "queued", "attempts": _ATTEMPTS - 1}
    elif ending == "done":
        values = {"state": case((jobs.c.rerun, "queued"), else_="done"), "attempts": 0}
    proof = {"job": job, "proof": fence}
    values |= {"reason": reason, "expires_at": None, "unconfirmed": 0}
    if ending == "declined":
        earlier = case((_reason_has(_DECLINED), jobs.c.reason), else_=reason)
        values["reason"] = earlier + _DECLINED + jobs.c.node + "]"
    ended = connection.execute(update(jobs).where(_HELD).values(values).returning(jobs), proof).all()
    if ending == "declined":
        _park_unwanted(connection, ended)
    # The fence outlives the lease, so that a repeat of this call succeeds.
    if not ended and connection.scalar(select(jobs.c.id).where(_FENCED), proof) is None:
        raise lost(job)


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
    """The most urgent first."""
    wanted = {name: value for name, value in {"device": device, "state": state}.items() if value}
    query = select(jobs).filter_by(**wanted).order_by(jobs.c.requested.desc(), jobs.c.stake_us.desc(), jobs.c.id)
    return _read_jobs(connection.execute(query.offset(offset).limit(limit)))


def heaviest(connection: Connection, device: str | None, limit: int, *, waiting: bool = False) -> list[Job]:
    """Those with the most at stake, submitted or not. With `waiting`, none that is done."""
    query = select(jobs).filter_by(**({"device": device} if device else {}))
    if waiting:
        query = query.where(jobs.c.state != "done")
    return _read_jobs(connection.execute(query.order_by(jobs.c.stake_us.desc(), jobs.c.id).limit(limit)))


def status(connection: Connection) -> list[QueueStatus]:
    groups = (jobs.c.device, jobs.c.toolchain, jobs.c.state)
    rows = connection.execute(select(*groups, func.count(), Now() - func.min(jobs.c.queued_at)).group_by(*groups)).all()
    roster = _Roster(connection)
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


class _Roster:
    def __init__(self, connection: Connection) -> None:
        self.alive = [worker for worker in fleet.listing(connection) if worker.alive]
        self._toolchains, self._releases = fleet.current_toolchains(connection), fleet.current_releases(connection)

    def suited(self, device: str, toolchain: str) -> list[WorkerStatus]:
        """The live workers that may take a job of this toolchain, or with none, of the current one."""
        needed = toolchain or self._toolchains.get(device)
        suited = [worker for worker in self.alive if worker.device == device and worker.toolchain == needed]
        return [worker for worker in suited if toolchain or worker.release == self._releases[device]]


def _able(worker: WorkerStatus) -> bool:
    return worker.state in ("idle", "working")


def _starvation(suited: Sequence[WorkerStatus], what: str) -> str:
    reasons = [f"{worker.name} is {worker.state}" + f" ({worker.detail})" * bool(worker.detail) for worker in suited]
    return "; ".join(reasons[:5]) or f"no daemon is running for {what}"
