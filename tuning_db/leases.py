"""A job in a worker's hands: claimed, extended, and finished or taken back.

A job lists the nodes that have declined it and those that it failed on, so that no one node can keep it from the rest.
A job that is done may still have a `followup`, which queues it again whenever some node can give it that.
"""

import secrets
from collections.abc import Sequence
from functools import cache
from typing import Any, NamedTuple

from sqlalchemy import (
    ColumnElement,
    Connection,
    Row,
    Select,
    Text,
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

from ..dispatcher.records import Ending, Lease, Worker, read_job_key
from ..dispatcher.refusals import Forbidden, LeaseLost
from ..dispatcher.selection import VENDOR_LIBRARY
from ..kernels.instance import OWN_LIBRARY
from . import fleet
from .database import Now, parts
from .queue import read_job
from .schema import FOLLOWED_UP, PARKED, QUEUED, RUNNING, jobs

FOLLOWUPS = {
    "baseline": "it has not been timed beside the vendor's default",
    "recheck": "another node is to check what one has reported",
}
SETTLED_AT_ONCE = 500


def _mark(node: Any) -> Any:
    """A node in a job's list of them."""
    return "\n" + node + "\n"


def _lists(column: ColumnElement[str], mark: object) -> ColumnElement[bool]:
    return func.replace(column, mark, "") != column  # SQLite's LIKE would ignore case


def _with_holder(column: ColumnElement[str]) -> ColumnElement[str]:
    return func.replace(column, _mark(jobs.c.node), "", type_=Text).concat(_mark(jobs.c.node))


_MARK = bindparam("mark", type_=Text)
_NOT_FOR_IT = or_(
    _lists(jobs.c.declined_by, _MARK), _lists(jobs.c.failed_by, _MARK), jobs.c.followup == bindparam("lacks")
)
# A job that has its results is done, though no node could follow them up.
_GIVEN_UP = case((jobs.c.followup != "", "done"), else_="parked")
_TAKE = (
    update(jobs)
    .values(state="running", rerun=False, unconfirmed=jobs.c.unconfirmed + 1)
    .values(expires_at=Now() + bindparam("lease_s"))
    .returning(jobs)
)


class _Offer(NamedTuple):
    """Statements over the queued jobs that a worker may be given."""

    claim: Update
    passed_over: Select[Any]


def _offer(*conditions: ColumnElement[bool] | TextClause) -> _Offer:
    most_urgent = (
        select(jobs.c.id)
        .where(*conditions, ~_NOT_FOR_IT)
        .order_by(jobs.c.requested.desc(), jobs.c.stake_us.desc(), jobs.c.id)
        .limit(1)
        .with_for_update(skip_locked=True)
    )
    claim = _TAKE.where(jobs.c.id == most_urgent.correlate(None).scalar_subquery())
    return _Offer(claim, select(jobs).where(*conditions, _NOT_FOR_IT).limit(SETTLED_AT_ONCE))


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
    fence, has_baseline = secrets.token_hex(16), VENDOR_LIBRARY in worker.libraries
    holder = {"worker": worker.name, "node": worker.node, "generation_id": standing.generation, "fence": fence}
    holder |= {"libraries": fleet.libraries_text(worker), "compared": has_baseline, "lease_s": lease_s}
    # A node that leaves our instances out must not settle a problem for the fleet. 0.1.0 names no libraries.
    holder["doubted"] = bool(worker.libraries) and OWN_LIBRARY not in worker.libraries
    asker = {"on": worker.device, "mark": _mark(worker.node), "lacks": "nothing" if has_baseline else "baseline"}
    toolchains = [""] if standing.current or only is not None else []
    if worker.toolchain:
        toolchains.append(worker.toolchain)
    for toolchain in toolchains:
        for among in [{}] if only is None else [{"only": part} for part in parts(only)]:
            offer, given = _AMONG if among else _ANY, {**asker, **among, "under": toolchain}
            while (row := connection.execute(offer.claim, given | holder).first()) is not None:
                if read_job_key(row.key):
                    return Lease(job=read_job(row), fence=fence, lease_s=lease_s)
                # Left at the head of the queue, it would stop every job behind it.
                parked = {"state": "parked", "expires_at": None, "reason": "the service could not read its problem"}
                connection.execute(update(jobs).where(jobs.c.id == row.id).values(parked))
            # The node that they were left for may have gone since.
            for job in _settle(connection, connection.execute(offer.passed_over, given).all(), worker):
                again = _TAKE.where(jobs.c.id == job, jobs.c.state == "queued")
                if (row := connection.execute(again, holder).first()) is not None:
                    return Lease(job=read_job(row), fence=fence, lease_s=lease_s)
    return None


def _may_take(worker: Worker, job: Row[Any]) -> bool:
    lacking = job.followup == "baseline" and VENDOR_LIBRARY not in worker.libraries
    return worker.state != "faulted" and not lacking and _mark(worker.node) not in job.declined_by


def _settle(connection: Connection, queued: Sequence[Row[Any]], asker: Worker | None = None) -> list[int]:
    """End the jobs that no worker is left for. Returns those that the asker may try again, there being no other."""
    if not queued:
        return []
    suited, unwanted, retries = cache(fleet.Roster(connection).suited), [], []
    for job in queued:
        takers = [worker for worker in suited(job.device, job.toolchain) if _may_take(worker, job)]
        untried = any(each.state != "waiting" and _mark(each.node) not in job.failed_by for each in takers)
        if asker is not None and not untried and _may_take(asker, job):
            retries.append(job.id)
        elif not takers:
            unwanted.append(job.id)
    if unwanted:
        connection.execute(update(jobs).where(jobs.c.id.in_(unwanted), text(QUEUED)).values(state=_GIVEN_UP))
    return retries


def revive(connection: Connection, worker: Worker, arrival: fleet.Arrival, max_attempts: int) -> None:
    """Queue again what had been given up for want of such a worker."""
    mark = _mark(worker.node)
    theirs = update(jobs).where(jobs.c.device == worker.device, jobs.c.toolchain.in_(("", worker.toolchain)))
    # A job that has failed on several nodes is at fault itself, and must not go on to tour the fleet.
    failures = (func.length(jobs.c.failed_by) - func.length(func.replace(jobs.c.failed_by, "\n", ""))) // 2
    theirs = theirs.where(~_lists(jobs.c.failed_by, mark), failures < max_attempts)
    theirs = theirs.values(state="queued", attempts=0, unconfirmed=0, queued_at=Now())
    not_declined = ~_lists(jobs.c.declined_by, mark)
    parked = theirs.where(text(PARKED)).values(declined_by=func.replace(jobs.c.declined_by, mark, ""))
    connection.execute(parked if arrival.restarted else parked.where(not_declined))
    offered = list(FOLLOWUPS) if VENDOR_LIBRARY in worker.libraries else ["recheck"]
    connection.execute(theirs.where(text(FOLLOWED_UP), jobs.c.followup.in_(offered), not_declined))


def distrust(connection: Connection, device: str, node: str) -> None:
    """Have another node check the jobs that this one finished."""
    finished = update(jobs).filter_by(device=device, node=node, state="done").where(jobs.c.followup != "recheck")
    values = {"followup": "recheck", "reason": FOLLOWUPS["recheck"], "declined_by": _mark(node)}
    # With no other node, its next claim ends them again, and they wait for one to come.
    connection.execute(finished.values(state="queued", requested=False, queued_at=Now(), **values))


# An attempt counts from when its worker is first heard from: a claim whose answer was lost is not the job's fault.
_ATTEMPTS = jobs.c.attempts + case((jobs.c.unconfirmed > 0, 1), else_=0)


def reap(connection: Connection, max_attempts: int) -> None:
    """Offer the jobs of silent workers to others. The fence stays, so a worker that is only late loses nothing."""
    expired = select(jobs.c.id).where(text(RUNNING), jobs.c.expires_at < Now()).with_for_update(skip_locked=True)
    reason = "the lease ran out on " + jobs.c.worker
    statement = update(jobs).where(jobs.c.id.in_(expired.correlate(None)))
    # Unconfirmed claims are bounded too, in case the job kills each worker at once.
    spent = or_(jobs.c.attempts >= max_attempts, jobs.c.unconfirmed >= 3 * max_attempts)
    state = case((spent, _GIVEN_UP), else_="queued")
    connection.execute(statement.values(state=state, reason=reason, failed_by=_with_holder(jobs.c.failed_by)))


_FENCED = and_(jobs.c.id == bindparam("job"), jobs.c.fence == bindparam("proof"))
_HELD = and_(_FENCED, jobs.c.expires_at.is_not(None))
_EXTEND = (
    update(jobs)
    .where(_HELD)
    .values(state="running", expires_at=Now() + bindparam("lease_s"), results=jobs.c.results + bindparam("more"))
    .values(attempts=_ATTEMPTS, unconfirmed=0)
    .returning(jobs.c.device, jobs.c.key, jobs.c.node, jobs.c.compared)
)


def extend(connection: Connection, job: int, fence: str, lease_s: float, results: int = 0) -> Row[Any] | None:
    """The job's device, key and node if the lease is still held. The job stays locked until the transaction ends."""
    return connection.execute(_EXTEND, {"job": job, "proof": fence, "lease_s": lease_s, "more": results}).first()


def note(connection: Connection, job: int, *, compared: bool, doubted: bool) -> None:
    """Whether a report had the vendor's default in it, and whether it had something for another node to check."""
    if values := {name: True for name, found in (("compared", compared), ("doubted", doubted)) if found}:
        connection.execute(update(jobs).where(jobs.c.id == job).values(values))


def lost(job: int) -> LeaseLost:
    return LeaseLost(f"this worker does not hold job {job}")


_WHY = bindparam("why", type_=Text)
_END = update(jobs).where(_HELD).values(expires_at=None, unconfirmed=0, reason=_WHY).returning(jobs)
_RELEASE = _END.values(state="queued", attempts=_ATTEMPTS - 1)
_FOLLOWUP = case((jobs.c.rerun, ""), (jobs.c.doubted, "recheck"), (~jobs.c.compared, "baseline"), else_="")
_ENDINGS: dict[Ending, Update] = {
    "done": _END.values(
        state=case((jobs.c.rerun, "queued"), else_="done"),
        attempts=0,
        followup=_FOLLOWUP,
        reason=case(FOLLOWUPS, value=_FOLLOWUP, else_=_WHY),
        failed_by="",
        # A node does not check its own word.
        declined_by=case((_FOLLOWUP == "recheck", _with_holder(jobs.c.declined_by)), else_=""),
    ),
    "failed": _END.values(
        state=case((bindparam("max_attempts") <= _ATTEMPTS, _GIVEN_UP), else_="queued"),
        attempts=_ATTEMPTS,
        failed_by=_with_holder(jobs.c.failed_by),
    ),
    "released": _RELEASE,
    "declined": _RELEASE.values(
        declined_by=_with_holder(jobs.c.declined_by), reason=_WHY + " [declined by " + jobs.c.node + "]"
    ),
}


def finish(connection: Connection, job: int, fence: str, ending: Ending, reason: str, max_attempts: int) -> None:
    proof = {"job": job, "proof": fence}
    limit = {"max_attempts": max_attempts} if ending == "failed" else {}
    ended = connection.execute(_ENDINGS[ending], {**proof, **limit, "why": reason}).first()
    if ended is None:
        # The fence outlives the lease, so that a repeat of this call succeeds.
        if connection.scalar(select(jobs.c.id).where(_FENCED), proof) is None:
            raise lost(job)
    elif ending == "declined":
        _settle(connection, [ended])
    elif ending == ended.state == "done" and ended.followup and _has_taker(connection, ended):
        connection.execute(update(jobs).where(jobs.c.id == job).values(state="queued", queued_at=Now()))


def _has_taker(connection: Connection, job: Row[Any]) -> bool:
    # A fleet with no PyTorch comes here after every job, and need not list its workers for that.
    if job.followup == "baseline" and not fleet.has_library(connection, VENDOR_LIBRARY):
        return False
    return any(_may_take(worker, job) for worker in fleet.Roster(connection).suited(job.device, job.toolchain))
