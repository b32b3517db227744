"""Deleting measurements, which only an operator's command does."""

import secrets
from collections.abc import Sequence

from sqlalchemy import Connection, delete, insert, select

from ..dispatcher.snapshot import Snapshot
from .database import Now, exclude_others, parts
from .feed import PRUNED
from .results import add_builds
from .schema import batches, checkpoints, measurements


def prune(connection: Connection, snapshot: Snapshot, ids: Sequence[int]) -> int:
    """Delete these of the snapshot's measurements, and have every follower read the rest afresh. Returns how many."""
    exclude_others(connection, "import")
    exclude_others(connection, "checkpoint")
    deleted, sources = 0, set[str]()
    for part in parts(ids):
        sources.update(connection.scalars(select(measurements.c.source_hash).where(measurements.c.id.in_(part))))
        deleted += connection.execute(delete(measurements).where(measurements.c.id.in_(part))).rowcount
    # A result may have been the only word on what another release's source compiles to.
    sources -= set(connection.scalars(select(measurements.c.source_hash).distinct()))
    known = (build for builds in snapshot.builds.values() for build in builds)
    add_builds(connection, [build for build in known if build.source_hash in sources], "prune")
    connection.execute(delete(checkpoints))
    connection.execute(
        insert(batches).values(key=PRUNED + secrets.token_hex(8), source="prune", size=0, stored_at=Now())
    )
    return deleted
