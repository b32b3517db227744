"""What operators decide: revocations, lifted claims, named snapshots, and which of those is served."""

from collections.abc import Iterable

from sqlalchemy import Connection, delete, func, insert, select

from ..dispatcher.records import LIVE, Revocation, SnapshotInfo
from ..dispatcher.refusals import Conflict, NotFound
from ..dispatcher.snapshot import Snapshot
from ..dispatcher.storage import dump_snapshot, load_snapshot
from .database import Database, Now, exclude_others, upsert
from .first_release import logical_id_of
from .results import read_date
from .schema import instances, lifts, origins, promotions, revocations, snapshots, workers

_REVOKED = select(revocations).order_by(revocations.c.created_at)
_PROMOTED = select(promotions.c.snapshot).order_by(promotions.c.id.desc()).limit(1)


def revoke(connection: Connection, revocation: Revocation) -> bool:
    """Whether it was not revoked before."""
    revocation = _by_logical_id(connection, revocation)
    # A misspelt name would leave the bad results in service, with the operator sure that they are gone.
    columns = [instances.c.key] if revocation.kind == "instance" else [origins.c.node, workers.c.node]
    if not any(connection.scalar(select(column).where(column == revocation.name).limit(1)) for column in columns):
        what = "instance with the id" if revocation.kind == "instance" else "node named"
        raise NotFound(f"the database knows no {what} {revocation.name!r}")
    statement = upsert(connection, revocations).values(**revocation.model_dump(), created_at=Now())
    return connection.scalar(statement.on_conflict_do_nothing().returning(revocations.c.name)) is not None


def _by_logical_id(connection: Connection, revocation: Revocation) -> Revocation:
    if revocation.kind != "instance":
        return revocation
    return revocation.model_copy(update={"name": logical_id_of(connection, revocation.name)})


def reinstate(connection: Connection, revocation: Revocation) -> None:
    revocation = _by_logical_id(connection, revocation)
    if not connection.execute(delete(revocations).filter_by(kind=revocation.kind, name=revocation.name)).rowcount:
        hint = "; tilepick bars --lift lifts what a node has claimed of it" if revocation.kind == "instance" else ""
        raise NotFound(f"the {revocation.kind} {revocation.name!r} is not revoked{hint}")


def revoked(connection: Connection) -> list[Revocation]:
    return [Revocation(kind=row.kind, name=row.name, reason=row.reason) for row in connection.execute(_REVOKED)]


def lift(connection: Connection, claims: Iterable[str]) -> None:
    for key in sorted(claims):
        connection.execute(upsert(connection, lifts).values(claim=key, created_at=Now()).on_conflict_do_nothing())


def lifted(connection: Connection) -> frozenset[str]:
    return frozenset(connection.scalars(select(lifts.c.claim)))


def save_snapshot(database: Database, name: str, snapshot: Snapshot) -> None:
    """A repeat with the same contents changes nothing."""
    if name == LIVE:
        raise Conflict(f"{LIVE!r} stands for the current results; choose another name")
    values = {"version": snapshot.version, "measurements": snapshot.count, "content": dump_snapshot(snapshot)}
    with database.write(long=True) as connection:
        statement = upsert(connection, snapshots).values(name=name, created_at=Now(), **values)
        connection.execute(statement.on_conflict_do_nothing())
        if connection.scalar(select(snapshots.c.version).filter_by(name=name)) != snapshot.version:
            raise Conflict(f"a snapshot is already named {name!r}, and snapshots never change")


def delete_snapshot(connection: Connection, name: str) -> None:
    """A rollback then passes over it."""
    exclude_others(connection, "promotion")
    if name == promoted(connection) != LIVE:
        raise Conflict(f"{name!r} is being served; promote another first")
    connection.execute(delete(promotions).filter_by(snapshot=name))
    if not connection.execute(delete(snapshots).filter_by(name=name)).rowcount:
        raise _no_snapshot(name)


def versions(connection: Connection) -> set[tuple[str, str]]:
    """Of the named snapshots."""
    return {(name, version) for name, version in connection.execute(select(snapshots.c.name, snapshots.c.version))}


def read_snapshot(connection: Connection, name: str) -> Snapshot:
    content = connection.scalar(select(snapshots.c.content).filter_by(name=name))
    if content is None:
        raise _no_snapshot(name)
    return load_snapshot(content)


def _no_snapshot(name: str) -> NotFound:
    return NotFound(f"no snapshot is named {name!r}", field="snapshot")


def list_snapshots(connection: Connection) -> list[SnapshotInfo]:
    served = promoted(connection)
    columns = (snapshots.c.name, snapshots.c.version, snapshots.c.measurements, snapshots.c.created_at)
    return [
        SnapshotInfo(name=name, version=version, measurements=count, created=read_date(at), promoted=name == served)
        for name, version, count, at in connection.execute(select(*columns).order_by(snapshots.c.created_at))
    ]


def promoted(connection: Connection) -> str:
    return connection.scalar(_PROMOTED) or LIVE


def promote(connection: Connection, name: str) -> None:
    exclude_others(connection, "promotion")
    if name != LIVE and connection.scalar(select(snapshots.c.name).filter_by(name=name)) is None:
        raise _no_snapshot(name)
    if name != promoted(connection):
        connection.execute(insert(promotions).values(snapshot=None if name == LIVE else name, created_at=Now()))


def roll_back(connection: Connection) -> str:
    """Undo the last promotion, and return what is served now."""
    exclude_others(connection, "promotion")
    last = select(func.max(promotions.c.id)).scalar_subquery()
    if not connection.execute(delete(promotions).where(promotions.c.id == last)).rowcount:
        raise Conflict("nothing has been promoted, so there is nothing to roll back")
    return promoted(connection)
