"""Storing measurements, and reading them back in full."""

import json
import struct
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from datetime import UTC, datetime
from itertools import islice
from typing import Any

from pydantic import ValidationError
from sqlalchemy import ColumnElement, Connection, Table, bindparam, insert, or_, select

from ..dispatcher.builds import Build
from ..dispatcher.first_release import upgraded
from ..dispatcher.records import (
    MAX_TOOLCHAIN,
    InstanceRecord,
    MeasurementQuery,
    Stored,
    read_key,
    read_problem,
    storable,
)
from ..dispatcher.refusals import Refused
from ..dispatcher.results import Origin, noise_of
from ..kernels.instance import Instance, content_id
from ..kernels.measurement import Measurement
from .database import Now, copy_in, exclude_others, parts, plain_rows, upsert
from .schema import batches, builds, instances, measurements, origins, problems, ranges, revocations

BATCH_ROWS = 10_000
REMEMBERED_IDS = 50_000
BUILD_COLUMNS = ("instance", "source_hash", "toolchain", "code_hash", "node")

_COLUMNS = [column.name for column in measurements.columns if column.name != "id"]
# A stored measurement with the same values in these columns is the same measurement.
_IDENTITY = slice(_COLUMNS.index("problem_id"), _COLUMNS.index("workspace_bytes") + 1)
_NEW_BATCH = insert(batches).values(stored_at=Now()).returning(batches.c.id, batches.c.stored_at)
_FIND_BATCHES = select(batches.c.key, batches.c.id, batches.c.stored_at).where(
    or_(batches.c.key == bindparam("key"), batches.c.id == bindparam("witness"))
)
_FIND_IDS = {
    table: select(table.c.key, table.c.id).where(table.c.key.in_(bindparam("keys")))
    for table in (instances, origins, problems)
}
_FIND_IDS[problems] = _FIND_IDS[problems].filter_by(device=bindparam("device"))


@dataclass
class RowIds:
    """The row ids of instances and origins met so far. Keep one past its transaction only if that commits."""

    # These are replaced and never changed, so that copies can share them.
    instances: dict[str, int] = field(default_factory=dict)
    origins: dict[tuple[Any, ...], int] = field(default_factory=dict)
    # The id and time of a batch stored with them. If it is gone, a backup was restored, and the ids may be others' now.
    witness: tuple[int, float] = (0, 0.0)

    def rows(self, connection: Connection, taken: Sequence[Measurement]) -> tuple[list[list[Any]], set[int]]:
        """Rows for `measurements` with the batch left open, and the ids of those problems that were stored before."""
        problem_ids, known = _problem_ids(connection, {(m.device, m.problem.key): None for m in taken})
        if new := {m.instance.id: m.instance for m in taken if m.instance.id not in self.instances}:
            self.instances = self.instances | _intern(connection, instances, new, _instance_row)[0]
        kinds = [(m.outcome, m.stage, m.protocol, m.toolchain, m.node, m.reproduced) for m in taken]
        if fresh := {content_id(*kind): Origin(*kind) for kind in dict.fromkeys(kinds) if kind not in self.origins}:
            found, _ = _intern(connection, origins, fresh, _origin_row)
            self.origins = self.origins | {fresh[key]: row_id for key, row_id in found.items()}
        rows = [
            [
                None,
                problem_ids[m.device][m.problem.key],
                self.instances[m.instance.id],
                self.origins[kind],
                m.time_us,
                m.date and m.date.timestamp(),
                m.workspace_bytes,
                noise_of(m.samples_us) if m.samples_us else 0.0,
                struct.pack(f"<{len(m.samples_us)}d", *m.samples_us) if m.samples_us else None,
                m.error,
                m.code_hash,
                m.detail and storable(m.detail),
                m.launch_hash,
                m.source_hash,
            ]
            for m, kind in zip(taken, kinds, strict=True)
        ]
        return rows, known


def _problem_ids(
    connection: Connection, wanted: Collection[tuple[str, str]]
) -> tuple[dict[str, dict[str, int]], set[int]]:
    ids, known = {}, set()
    for device in sorted({device for device, _ in wanted}):
        keys = {key: None for other, key in wanted if other == device}
        ids[device], found = _intern(connection, problems, keys, lambda _: {}, device=device)
        known.update(found)
    return ids, known


def _intern(
    connection: Connection,
    table: Table,
    values: Mapping[str, Any],
    describe: Callable[[Any], dict[str, Any]],
    **scope: str,
) -> tuple[dict[str, int], list[int]]:
    """Each key's row id, with rows added as needed; and the ids that were there already."""

    def find(keys: list[str]) -> dict[str, int]:
        found = (plain_rows(connection, _FIND_IDS[table], {"keys": part, **scope}) for part in parts(keys))
        return {key: row_id for rows in found for key, row_id in rows}

    ids = find(list(values))
    known = list(ids.values())
    # In one order for all writers, so that two who add the same keys cannot deadlock.
    if missing := sorted(values.keys() - ids.keys()):
        adding = upsert(connection, table).on_conflict_do_nothing().returning(table.c.key, table.c.id)
        rows = [{"key": key, **scope, **describe(values[key])} for key in missing]
        ids.update((key, row_id) for key, row_id in connection.execute(adding, rows).all())
        ids |= find([key for key in missing if key not in ids])
    return ids, known


def _instance_row(instance: Instance) -> dict[str, Any]:
    try:
        fields = InstanceRecord.of(instance).model_dump(exclude={"id"})
    except ValidationError as error:
        first = error.errors()[0]
        raise Refused(f"cannot store the instance {instance.name[:80]!r}: {first['loc'][0]}: {first['msg']}") from None
    row = {name: fields.pop(name) for name in ("name", "library", "op")}
    return row | {"description": json.dumps(fields)}


def _origin_row(origin: Origin) -> dict[str, Any]:
    if len(origin.toolchain) > MAX_TOOLCHAIN or "\0" in origin.toolchain:
        raise Refused(f"cannot store the toolchain {origin.toolchain[:80]!r}: it is too long, or not text")
    return origin._asdict()


def read_instance(row: Any) -> Instance:
    return Instance(row.key, row.name, row.library, row.op, **json.loads(row.description))


def read_origin(row: Any) -> Origin:
    return Origin(*(getattr(row, name) for name in Origin._fields))


def read_date(seconds: float) -> datetime:
    return datetime.fromtimestamp(seconds, UTC)


def read_measurement(row: Any, device: str, key: str, instance: Instance, origin: Origin) -> Measurement:
    samples = row.samples_us or b""
    return Measurement(
        device,
        read_problem(key),
        instance,
        **origin._asdict(),
        time_us=row.time_us,
        samples_us=struct.unpack(f"<{len(samples) // 8}d", samples),
        error=row.error,
        workspace_bytes=row.workspace_bytes,
        code_hash=row.code_hash,
        date=None if row.measured_at is None else read_date(row.measured_at),
        detail=row.detail,
        launch_hash=row.launch_hash,
        source_hash=row.source_hash,
    )


def begin_report(connection: Connection, key: str, earlier: RowIds) -> RowIds | None:
    """The ids to store a report with: a copy of the earlier ones if they hold. None if it is stored already."""
    found = plain_rows(connection, _FIND_BATCHES, {"key": key, "witness": earlier.witness[0]})
    if any(row[0] == key for row in found):
        return None
    holds = any(row[1:] == earlier.witness for row in found)
    return replace(earlier) if holds and len(earlier.instances) + len(earlier.origins) < REMEMBERED_IDS else RowIds()


def append(connection: Connection, rows: list[list[Any]], source: str, key: str | None = None) -> tuple[int, float]:
    """Returns the new batch's id and time."""
    batch, stored_at = connection.execute(_NEW_BATCH, {"key": key, "source": source, "size": len(rows)}).one()
    for row in rows:
        row[0] = batch
    copy_in(connection, measurements, _COLUMNS, rows)
    return batch, stored_at


def add(connection: Connection, stream: Iterable[Measurement], source: str) -> Stored:
    """Store a stream of any length in bounded memory, leaving out what was stored before it began."""
    exclude_others(connection, "import")
    ids, remaining = RowIds(), map(upgraded, stream)
    added = duplicates = 0
    before = select(*[measurements.c[name] for name in _COLUMNS[_IDENTITY]])
    before = before.where(measurements.c.problem_id.in_(bindparam("ids")))
    while taken := list(islice(remaining, BATCH_ROWS)):
        rows, known = ids.rows(connection, taken)
        if known:
            stored = set(plain_rows(connection, before, {"ids": list(known)}))
            rows = [row for row in rows if tuple(row[_IDENTITY]) not in stored]
        if rows:
            batch, _ = append(connection, rows, source)
            if not added:
                # The sum keeps the planner to the index of problems.
                before = before.where(measurements.c.batch_id + 0 < batch)
        added += len(rows)
        duplicates += len(taken) - len(rows)
    return Stored(added=added, duplicates=duplicates)


def add_builds(connection: Connection, found: Collection[Build], source: str) -> int:
    """In a batch of their own, so that replicas follow them as they do results. Returns how many were new."""
    stated = select(*[builds.c[name] for name in BUILD_COLUMNS]).where(builds.c.source_hash.in_(bindparam("sources")))
    new = {build[: len(BUILD_COLUMNS)] for build in found}
    for part in parts(sorted({build.source_hash for build in found})):
        new -= set(plain_rows(connection, stated, {"sources": part}))
    if new:
        batch, _ = connection.execute(_NEW_BATCH, {"key": None, "source": source, "size": len(new)}).one()
        copy_in(connection, builds, ["batch_id", *BUILD_COLUMNS], [(batch, *build) for build in sorted(new)])
    return len(new)


def add_range(connection: Connection, device: str, key: str, source: str, report: str | None = None) -> None:
    """Say that a range has been tuned, at the sizes that its key lists. A repeat of a worker's `report` is skipped."""
    stored = select(batches.c.id).filter_by(key=report) if report else select(ranges).filter_by(device=device, key=key)
    if connection.execute(stored).first() is None:
        batch, _ = connection.execute(_NEW_BATCH, {"key": report, "source": source, "size": 1}).one()
        connection.execute(insert(ranges).values(batch_id=batch, device=device, key=key))


def details(connection: Connection, ids: Iterable[int]) -> dict[int, str]:
    return {row.id: row.detail for row in by_id(connection, measurements, ids)}


def by_id(connection: Connection, table: Table, ids: Iterable[int]) -> Iterable[Any]:
    for part in parts(sorted(ids)):
        yield from connection.execute(select(table).where(table.c.id.in_(part))).all()


def page(connection: Connection, query: MeasurementQuery, after: int, limit: int) -> list[tuple[int, Measurement]]:
    """Measurements with their ids, in order, without those of revoked instances and nodes."""
    columns = {
        "device": problems.c.device,
        "problem": problems.c.key,
        "op": instances.c.op,
        "library": instances.c.library,
        "instance": instances.c.key,
        "node": origins.c.node,
        "toolchain": origins.c.toolchain,
        "outcome": origins.c.outcome,
    }
    conditions: list[ColumnElement[bool]] = [
        column == value for name, column in columns.items() if (value := getattr(query, name)) is not None
    ]
    for kind in ("instance", "node"):
        conditions.append(columns[kind].not_in(select(revocations.c.name).where(revocations.c.kind == kind)))
    ordered = (
        select(measurements, problems.c.device, problems.c.key)
        .join(problems, problems.c.id == measurements.c.problem_id)
        .join(instances, instances.c.id == measurements.c.instance_id)
        .join(origins, origins.c.id == measurements.c.origin_id)
        .where(*conditions)
        .order_by(measurements.c.id)
        .limit(limit)
    )
    rows: list[Any] = []
    while len(rows) < limit and (part := connection.execute(ordered.where(measurements.c.id > after)).all()):
        rows += [row for row in part if read_key(row.key)][: limit - len(rows)]
        after = part[-1].id
        if len(part) < limit:
            break
    used = {row.id: read_instance(row) for row in by_id(connection, instances, {row.instance_id for row in rows})}
    kinds = {row.id: read_origin(row) for row in by_id(connection, origins, {row.origin_id for row in rows})}
    return [
        (row.id, read_measurement(row, row.device, row.key, used[row.instance_id], kinds[row.origin_id]))
        for row in rows
    ]
