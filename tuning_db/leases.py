"""A job in a worker's hands: claimed, extended, and finished or taken back."""

import secrets
from collections.abc import Sequence
from typing import Any, NamedTuple

from sqlalchemy import (
    ColumnElement,
    Connection,
    Row,
    Select,
    TextClause,
    Update,
    and_,
    bindparam,
    case,
    func,
    or_,
    select,
    text,
    update,
)

from ..dispatcher.records import Ending, Lease, Worker, read_key
from ..dispatcher.refusals import Forbidden, LeaseLost
from . import fleet
from .database import Now, parts
from .queue import read_job
from .schema import QUEUED, RUNNING, jobs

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
    if worker.toolchain:
        toolchains.append(worker.toolchain)
    for toolchain in toolchains:
        for among in [{}] if only is None else [{"only": part} for part in parts(only)]:
            offer, given = _AMONG if among else _ANY, {**values, **among, "under": toolchain}
            while (row := connection.execute(offer.claim, given).first()) is not None:
                if read_key(row.key):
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
    roster = fleet.Roster(connection)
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
