"""A whole database as one file, which SQLite and PostgreSQL read alike: gzipped lines of JSON.

The first line names the format and the schema version, the last counts the rows, and each between holds some rows
of one table.
"""

import gzip
import json
import zlib
from base64 import b64decode, b64encode
from collections import Counter
from collections.abc import Iterator, Sequence
from math import inf
from types import SimpleNamespace
from typing import IO, Any

from sqlalchemy import Connection, LargeBinary, Table, Text, select

from ..dispatcher.builds import Build
from ..dispatcher.records import Imported, Stored
from ..dispatcher.refusals import Refused, TooLarge
from ..kernels.measurement import Measurement
from . import first_release, results, schema
from .database import Database, continue_ids, copy_in, exclude_others, upsert

FIRST_VERSION = "0001"
_MAGIC = b'{"format": "tilepick database"'
_LINE_ROWS = 1000  # few enough that the widest rows stay within the limits below
# A line is parsed whole, so these bound the memory that an import takes.
MAX_LINE_BYTES = 64 << 20
MAX_SNAPSHOT_LINE_BYTES = 512 << 20  # some ten million measurements
MAX_LINE_VALUES = 3_000_000
_SNAPSHOT_LINE = b'{"table": "snapshots"'
_BLOCK_BYTES = 1 << 20
# In an order in which nothing refers ahead. The other two are rebuilt by themselves.
_TABLES = {name: table for name, table in schema.metadata.tables.items() if name not in ("checkpoints", "duties")}
# These mean the same in any database.
_PORTABLE = (schema.revocations, schema.lifts, schema.snapshots, schema.tokens)

Rows = list[list[Any]]


def write(database: Database, out: IO[bytes]) -> None:
    counts: Counter[str] = Counter()
    with database.still() as connection, gzip.GzipFile("", "wb", 4, out, mtime=0) as packed:

        def line(**values: Any) -> None:
            packed.write(json.dumps(values, default=lambda blob: b64encode(blob).decode()).encode() + b"\n")

        line(format="tilepick database", schema=schema.VERSION)
        for name, table in _TABLES.items():
            for rows in _pages(connection, table):
                line(table=name, columns=table.columns.keys(), rows=[tuple(row) for row in rows])
                counts[name] += len(rows)
        line(counts=counts)


def _pages(connection: Connection, table: Table) -> Iterator[Sequence[Any]]:
    query = select(table).order_by(*table.primary_key)
    if "id" not in table.c:
        # Few rows, and some hold a whole snapshot.
        for key in connection.execute(query.with_only_columns(*table.primary_key)).all():
            yield connection.execute(query.filter_by(**key._asdict())).all()
        return
    last = -1
    while rows := connection.execute(query.where(table.c.id > last).limit(_LINE_ROWS)).all():
        yield rows
        last = rows[-1].id


def recognise(file: IO[bytes]) -> bool:
    try:
        return _unpacked(file).read(len(_MAGIC)) == _MAGIC
    except (OSError, EOFError, zlib.error):
        return False
    finally:
        file.seek(0)


def _unpacked(file: IO[bytes]) -> IO[bytes] | gzip.GzipFile:
    packed = file.read(2) == b"\x1f\x8b"
    file.seek(0)
    return gzip.GzipFile(fileobj=file, mode="rb") if packed else file


def read(database: Database, file: IO[bytes], name: str, with_tokens: bool, max_bytes: float = inf) -> Imported:
    """An empty database becomes a copy. Any other gains the results, revocations and snapshots that it lacks."""
    counts: Counter[str] = Counter()
    notes = []
    try:
        parsed = _bounded_lines(file, name, max_bytes)
        if (version := next(parsed)["schema"]) not in (FIRST_VERSION, schema.VERSION):
            raise Refused(f"this export is from a newer release (schema {version!s:.20}); upgrade tilepick")
        tables = _tables(parsed, version, counts)
        lines = ((table, rows) for table, rows in tables if with_tokens or table is not schema.tokens)
        with database.write(long=True) as connection:
            exclude_others(connection, "import")
            others = [table for table in _TABLES.values() if table is not schema.tokens]
            if any(connection.execute(select(*table.primary_key).limit(1)).first() for table in others):
                stored = results.add(connection, _merging(connection, lines), name)
                first_release.rename_revocations(connection)
                notes.append("this database was not empty, so it keeps its own queue, workers, models and promotion")
            else:
                _copy(connection, lines)
                if version == FIRST_VERSION:
                    first_release.adopt(connection)
                stored = Stored(added=counts["measurements"], duplicates=0)
    except (ValueError, LookupError, TypeError, EOFError, RecursionError, zlib.error, gzip.BadGzipFile) as error:
        raise Refused(f"{name} is damaged or cut short, and nothing was imported: {str(error)[:200]}") from None
    if counts["tokens"] and not with_tokens:
        notes.append(f"left its {counts['tokens']} token(s); --with-tokens lets their holders into this database")
    held = ", ".join(f"{counts[table]:,} {table}" for table in ("measurements", "jobs", "snapshots", "revocations"))
    summary = [f"{name}: tilepick database: {held}", *(f"  note: {note}" for note in notes)]
    return Imported(
        **dict(stored), format="tilepick database", taken=counts["measurements"], notes=notes, summary=summary
    )


def _bounded_lines(file: IO[bytes], name: str, max_bytes: float) -> Iterator[Any]:
    """Each line's JSON. A line is refused as soon as it passes a limit, before any of it is parsed."""
    unpacked, line = _unpacked(file), bytearray()
    total_bytes = values = 0
    while block := unpacked.readline(_BLOCK_BYTES):
        line += block
        total_bytes += len(block)
        values += sum(map(block.count, (b",", b"[", b"{")))
        most = MAX_SNAPSHOT_LINE_BYTES if line.startswith(_SNAPSHOT_LINE) else MAX_LINE_BYTES
        if len(line) > most or values > MAX_LINE_VALUES:
            raise TooLarge(f"{name} has a line over the limit of {most >> 20} MiB or {MAX_LINE_VALUES:,} values")
        if total_bytes > max_bytes:
            raise TooLarge(f"{name} is larger than the limit of {max_bytes:,} bytes, uncompressed")
        if block.endswith(b"\n"):
            yield json.loads(line.decode("ascii"))
            line, values = bytearray(), 0
    if line:
        yield json.loads(line.decode("ascii"))


def _tables(lines: Iterator[Any], version: str, counts: Counter[str]) -> Iterator[tuple[Table, Rows]]:
    for line in lines:
        if "counts" in line:
            # Reading on to the end is what checks gzip's checksum.
            if line["counts"] != counts or next(lines, None) is not None:
                raise ValueError("its rows are not those that it counts")
            return
        table, rows = _TABLES[line["table"]], line["rows"]
        # The columns that were added since come last, and they alone have defaults.
        added = [column for column in table.columns if column.server_default and version == FIRST_VERSION]
        columns = table.columns.keys()[: len(table.columns) - len(added)]
        if line["columns"] != columns or not rows or any(len(row) != len(columns) for row in rows):
            raise ValueError(f"the rows or columns of {table.name} are wrong")
        if defaults := ["" if isinstance(column.type, Text) else False for column in added]:
            rows = [row + defaults for row in rows]
        for index, column in enumerate(table.columns):
            if isinstance(column.type, LargeBinary):
                for row in rows:
                    row[index] = None if row[index] is None else b64decode(row[index])
        counts[table.name] += len(rows)
        yield table, rows
    raise EOFError("its last line is missing")


def _add_portable(connection: Connection, table: Table, rows: Rows) -> None:
    named = [dict(zip(table.columns.keys(), row, strict=True)) for row in rows]
    connection.execute(upsert(connection, table).on_conflict_do_nothing(), named)


def _copy(connection: Connection, lines: Iterator[tuple[Table, Rows]]) -> None:
    for table, rows in lines:
        if table in _PORTABLE:
            _add_portable(connection, table, rows)
        else:
            copy_in(connection, table, table.columns.keys(), rows)
    for table in _TABLES.values():
        continue_ids(connection, table)
    for column, table in (("problem", schema.problems), ("instance", schema.instances), ("origin", schema.origins)):
        reference = schema.measurements.c[f"{column}_id"]
        if connection.scalar(select(reference).where(~select(table).where(table.c.id == reference).exists()).limit(1)):
            raise ValueError(f"a measurement's {column} is missing")


def _merging(connection: Connection, lines: Iterator[tuple[Table, Rows]]) -> Iterator[Measurement]:
    problems, instances, origins = {}, {}, {}
    for table, rows in lines:
        if table in _PORTABLE:
            _add_portable(connection, table, rows)
        elif table is schema.builds:
            results.add_builds(connection, [Build(*row[2:]) for row in rows], "import")
        elif table is schema.ranges:
            for *_, device, key in rows:
                results.add_range(connection, device, key, "import")
        columns = table.columns.keys()
        for row in (SimpleNamespace(**dict(zip(columns, values, strict=True))) for values in rows):
            if table is schema.problems:
                problems[row.id] = row.device, row.key
            elif table is schema.instances:
                instances[row.id] = results.read_instance(row)
            elif table is schema.origins:
                origins[row.id] = results.read_origin(row)
            elif table is schema.measurements:
                device, key = problems[row.problem_id]
                yield results.read_measurement(row, device, key, instances[row.instance_id], origins[row.origin_id])
