"""Following the database: a snapshot in memory, kept current by reading only what is new.

Transactions do not commit in the order of their ids, so "ids above the last one seen" would skip results for good.
Instead a batch is stored with no revision, and `number_batches` later gives one to those that it can see, which are
those that have committed. A follower reads what is above its revision or has none. Writers never wait for each other.
"""

import sys
from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import Any

import numpy as np
from sqlalchemy import Connection, Row, bindparam, delete, func, insert, select, union_all, update

from ..dispatcher.builds import Build, code_tag, launch_tag
from ..dispatcher.predictor.model import Model
from ..dispatcher.results import ROW, Origin, Results
from ..dispatcher.snapshot import Policy, Snapshot
from ..dispatcher.storage import dump_snapshot, load_snapshot
from ..kernels.errors import TilepickError
from ..kernels.instance import Instance
from . import decisions, fleet
from .database import MAX_PARAMETERS, Database, exclude_others, parts, plain_rows, upsert
from .results import BUILD_COLUMNS, by_id, read_instance, read_origin
from .schema import batches, builds, checkpoints, instances, measurements, models, origins, problems, ranges

READ_ROWS = 20_000  # in one statement, which bounds the Python objects alive at once
MERGE_ROWS = 200_000

PRUNED = "prune:"  # starts the key of an empty batch, which says that measurements were deleted

_BATCHES = select(batches.c.id, batches.c.key, batches.c.revision, batches.c.size, batches.c.stored_at)
_UNNUMBERED = batches.c.revision.is_(None)
_NEW_BATCHES = union_all(_BATCHES.where(batches.c.revision > bindparam("after")), _BATCHES.where(_UNNUMBERED))
_STILL_THERE = select(batches.c.id).filter_by(id=bindparam("id"), stored_at=bindparam("stored_at"))
_ROWS = select(
    measurements.c.problem_id,
    measurements.c.id,
    measurements.c.instance_id,
    measurements.c.origin_id,
    measurements.c.time_us,
    measurements.c.noise,
    func.coalesce(measurements.c.workspace_bytes, -1),
    func.coalesce(measurements.c.measured_at, 0),
    measurements.c.code_hash,
    measurements.c.launch_hash,
    measurements.c.source_hash,
).where(measurements.c.batch_id.in_(bindparam("batches")))
_PLAIN, _HASHES = [name for name, *_ in ROW.descr[:-2]], ("code_hash", "launch_hash", "source_hash")
_STORED = np.dtype([*ROW.descr[:-2], *((name, object) for name in _HASHES)])
_BUILDS = select(*[builds.c[name] for name in BUILD_COLUMNS]).where(builds.c.batch_id.in_(bindparam("batches")))
_RANGES = select(ranges.c.device, ranges.c.id, ranges.c.key).where(ranges.c.batch_id.in_(bindparam("batches")))
_PROBLEMS = select(problems).where(problems.c.id.in_(bindparam("ids")))
_MODELS = select(models.c.device, models.c.op, models.c.digest)


def number_batches(database: Database) -> None:
    with database.read() as connection:
        if connection.scalar(select(batches.c.id).where(_UNNUMBERED).limit(1)) is None:
            return
    with database.write() as connection:
        exclude_others(connection, "numbering")
        last = connection.scalar(select(func.max(batches.c.revision))) or 0
        connection.execute(update(batches).where(_UNNUMBERED).values(revision=last + 1))


def store_model(connection: Connection, device: str, op: str, model: Model) -> None:
    values = {"digest": model.id, "content": model.to_bytes()}
    statement = upsert(connection, models).values(device=device, op=op, **values)
    connection.execute(statement.on_conflict_do_update(index_elements=["device", "op"], set_=values))


class Follower:
    """For one thread at a time; `snapshot` may be read from any."""

    def __init__(self, database: Database) -> None:
        self.snapshot = Snapshot()
        self._database = database
        self._start_over()

    def _start_over(self) -> None:
        self._revision: int | None = None
        self._newest: dict[str, Any] | None = None  # the last batch seen
        self._unnumbered: set[int] = set()  # batches read before they had a revision
        self._instances: dict[int, Instance] = {}
        self._origins: dict[int, Origin] = {}

    def refresh(self) -> Snapshot:
        with self._database.read() as connection:
            if self._newest and connection.scalar(_STILL_THERE, self._newest) is None:
                # A backup was restored, or a standby that was behind took over, and ids are being given out again.
                self._start_over()
            revision, snapshot = self._revision, self.snapshot
            if revision is None:
                revision, snapshot = _read_checkpoint(connection)
            # Those of the revision itself are listed once more at the start, to have a newest batch.
            listed = connection.execute(_NEW_BATCHES, {"after": revision - (self._revision is None)}).all()
            new = [batch for batch in listed if batch.id not in self._unnumbered and batch.revision != revision]
            if snapshot.tables and any((batch.key or "").startswith(PRUNED) for batch in new):
                revision, snapshot = 0, Snapshot()
                new = listed = list(connection.execute(_NEW_BATCHES, {"after": revision}))
            for group in _groups(new, MERGE_ROWS):
                snapshot = snapshot.with_results(*[self._read(connection, part) for part in _groups(group, READ_ROWS)])
            snapshot = snapshot.with_models(_changed_models(connection, snapshot))
            revoked = decisions.revoked(connection)
            policy = Policy(
                frozenset(revocation.name for revocation in revoked if revocation.kind == "instance"),
                frozenset(revocation.name for revocation in revoked if revocation.kind == "node"),
                fleet.current_toolchains(connection),
                fleet.libraries_in_use(connection),
                decisions.lifted(connection),
            )
        self.snapshot = snapshot.with_policy(policy)
        self._revision = max([revision, *(batch.revision for batch in listed if batch.revision)])
        self._unnumbered = {batch.id for batch in listed if batch.revision is None}
        if listed:
            newest = max(listed, key=lambda batch: batch.stored_at)
            self._newest = {"id": newest.id, "stored_at": newest.stored_at}
        return self.snapshot

    def save_checkpoint(self) -> None:
        """Spare the next follower the reading of all that this one has read."""
        content = dump_snapshot(self.snapshot)
        with self._database.write(long=True) as connection:
            exclude_others(connection, "checkpoint")
            connection.execute(delete(checkpoints))
            connection.execute(insert(checkpoints).values(revision=self._revision, content=content))

    def _read(self, connection: Connection, part: Sequence[Row[Any]]) -> Results:
        wanted = {"batches": [batch.id for batch in part]}
        found = np.array(plain_rows(connection, _ROWS, wanted), _STORED)
        rows = np.zeros(len(found), ROW)
        rows[_PLAIN] = found[_PLAIN]
        unknown = set(rows["instance"].tolist()) - self._instances.keys()
        self._instances |= {row.id: read_instance(row) for row in by_id(connection, instances, unknown)}
        unknown = set(rows["origin"].tolist()) - self._origins.keys()
        self._origins |= {row.id: read_origin(row) for row in by_id(connection, origins, unknown)}
        named = {
            row_id: (sys.intern(device), key)
            for ids in parts(np.unique(rows["problem"]).tolist())
            for row_id, device, key in plain_rows(connection, _PROBLEMS, {"ids": ids})
        }
        built = {Build(*row) for row in plain_rows(connection, _BUILDS, wanted)}
        hashed = np.flatnonzero((found["code_hash"] != "") | (found["source_hash"] != ""))  # imports are not
        codes, launches, sources = (found[name][hashed].tolist() for name in _HASHES)
        rows["code"][hashed] = list(map(code_tag, codes, launches, sources))
        rows["launch"][hashed] = list(map(launch_tag, launches))
        who = (rows[name][hashed].tolist() for name in ("instance", "origin"))
        measured = set(zip(*who, sources, codes, (each.partition(":")[2] for each in launches), strict=True))
        for instance, index, source_hash, code_hash, release in (each for each in measured if each[2]):
            name, origin = self._instances[instance].id, self._origins[index]
            built.add(Build(name, source_hash, origin.node_toolchain, code_hash, origin.node, release))
        tuned = [(device, number, key) for device, number, key in plain_rows(connection, _RANGES, wanted)]
        return Results(rows, named, self._instances, self._origins, built, tuned)


def rows_since_checkpoint(connection: Connection) -> int:
    revision = connection.scalar(select(checkpoints.c.revision)) or 0
    return int(connection.scalar(select(func.sum(_NEW_BATCHES.subquery().c.size)), {"after": revision}) or 0)


def _groups(listed: Sequence[Row[Any]], rows: int) -> Iterator[list[Row[Any]]]:
    group: list[Row[Any]] = []
    size = 0
    for batch in listed:
        group.append(batch)
        size += batch.size
        if size >= rows or len(group) == MAX_PARAMETERS:
            yield group
            group, size = [], 0
    if group:
        yield group


def _read_checkpoint(connection: Connection) -> tuple[int, Snapshot]:
    row = connection.execute(select(checkpoints)).first()
    try:
        return (row.revision, load_snapshot(row.content)) if row else (0, Snapshot())
    except TilepickError:
        # It is only a short cut, and a newer replica may have written it.
        return 0, Snapshot()


def _changed_models(connection: Connection, snapshot: Snapshot) -> dict[tuple[str, str], Model]:
    changed = {}
    for device, op, digest in connection.execute(_MODELS).all():
        if (model := snapshot.models.get((device, op))) is None or model.id != digest:
            content = connection.execute(select(models.c.content).filter_by(device=device, op=op)).scalar_one()
            # One that another release wrote, and this one cannot read, counts as missing and is fitted again.
            with suppress(TilepickError):
                changed[device, op] = Model.from_bytes(content)
    return changed
