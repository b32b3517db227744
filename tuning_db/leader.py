"""Leader leases: one process does some work for all replicas, and its death frees the lease."""

from sqlalchemy import Connection, delete, or_, select

from .database import Now, upsert
from .schema import duties


def take(connection: Connection, name: str, holder: str, lease_s: float) -> bool:
    """Take the lease or keep it for longer, unless another holds it."""
    values = {"holder": holder, "expires_at": Now() + lease_s}
    free = or_(duties.c.holder == holder, duties.c.expires_at < Now())
    statement = upsert(connection, duties).values(name=name, **values)
    taking = statement.on_conflict_do_update(index_elements=["name"], set_=values, where=free)
    return connection.scalar(taking.returning(duties.c.name)) is not None


def give_up(connection: Connection, name: str, holder: str) -> None:
    connection.execute(delete(duties).filter_by(name=name, holder=holder))


def is_held(connection: Connection, name: str) -> bool:
    return (
        connection.scalar(select(duties.c.name).where(duties.c.name == name, duties.c.expires_at > Now())) is not None
    )
