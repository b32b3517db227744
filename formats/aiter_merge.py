"""The rows that aiter ships. A table named in its environment replaces them all, so an export has to carry them."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from . import aiter, aiter_moe
from .aiter_tables import Table
from .options import Options
from .report import Report, RowError
from .source import Source
from .table import Row, column_name, find_header, read_rows, split

Cells = Mapping[str, object]

# How aiter itself completes a table from before it had the column `gfx`.
_ARCHITECTURES = {"80": "gfx942", "304": "gfx942", "256": "gfx950"}
_UNTIMED_US = 1e300  # a row of ours with no time gives way to any of aiter's but a failure


@dataclass(frozen=True, slots=True)
class Shipped:
    cells: Cells
    instance_id: str  # empty if we cannot read the row
    time_us: float  # infinite for a failure


def shipped_rows(table: Table, configs: Path) -> list[Shipped]:
    """From the files that aiter reads when its variable is not set."""
    models = configs.glob(f"model_configs/*{table.file.removesuffix('.csv')}*.csv")
    paths = [configs / table.file, *sorted(path for path in models if "untuned" not in path.name)]
    return [row for path in paths if path.is_file() and path.stat().st_size for row in _read(path, table)]


def _read(path: Path, table: Table) -> Iterator[Shipped]:
    with path.open("rb") as file:
        source = Source(file, Report(str(path)), Options(), of_results=False)
        required = [*aiter_moe.SIZES] if table is aiter_moe.TABLE else [*"mnk"]
        if (header := find_header(source, *required)) is None:
            raise source.error("is not one of aiter's tables")
        spelling = {column_name(cell): cell for cell in split(source.head[header.line - 1], header.separator)}
        for row in read_rows(source, *required):
            yield Shipped({spelling.get(name, name): cell for name, cell in row.cells.items()}, *_standing(row, table))
    for line, reason in source.report.left:
        raise source.error(f"line {line} {reason}, so an export would lose it")


def _standing(row: Row, table: Table) -> tuple[str, float]:
    try:
        time_us = row.number("us")
        if table is aiter_moe.TABLE:
            return aiter_moe.row_instance(row).id, float("inf") if time_us < 0 or aiter_moe.row_fault(row) else time_us
        failed = time_us < 0 or row.number("errratio", "err_ratio", default=0.0) > aiter.ERROR_LIMIT
        return aiter.row_instance(row, table).id, float("inf") if failed else time_us
    except RowError:
        return "", float("inf")


def row_key(table: Table, cells: Cells) -> tuple[str, ...]:
    """aiter refuses a table in which this repeats."""
    cells = _completed(cells)
    return tuple(str(cells.get(column, "")) for column in f"{table.device}{table.key},_tag".split(","))


def _completed(cells: Cells) -> Cells:
    return {"gfx": _ARCHITECTURES.get(str(cells.get("cu_num")), ""), **cells}


def merge(
    table: Table, ranked: Sequence[tuple[Cells, str]], shipped: Sequence[Shipped], revoked: Collection[str]
) -> tuple[list[str], list[Cells]]:
    """The columns and the rows, one a key. `ranked` has our rows with their instances' ids, each key's best first.

    A shipped row stays unless ours is faster, or its kernel is revoked, or the database has ranked that kernel too.
    """
    winners: dict[tuple[str, ...], Cells] = {}
    for cells, _ in ranked:
        winners.setdefault(row_key(table, cells), cells)
    judged = {(row_key(table, cells), instance_id) for cells, instance_id in ranked}
    times_us = {key: float(str(cells["us"])) or _UNTIMED_US for key, cells in winners.items()}
    for row in shipped:
        key = row_key(table, row.cells)
        faster = key not in winners or row.time_us < times_us[key]
        if faster and row.instance_id not in revoked and (key, row.instance_id) not in judged:
            winners[key], times_us[key] = row.cells, row.time_us
    columns = list(dict.fromkeys([*table.columns, *(column for row in shipped for column in row.cells)]))
    # As in aiter's own merge, a cell that a file lacks is 0.
    blank = {column: "" if column == "_tag" else 0 for column in columns}
    return columns, [{**blank, **_completed(cells)} for cells in winners.values()]
