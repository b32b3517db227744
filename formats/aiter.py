"""aiter's tuned GEMM tables of every generation, and the lines that it logs on a miss."""

import json
import re
from collections.abc import Iterator, Sequence
from dataclasses import replace

from ..kernels.instance import Instance, Trait, foreign_instance
from ..kernels.measurement import Measurement
from . import values
from .aiter_tables import TABLES, Table, row_dtype, table_called, table_in, table_of_file
from .format import Call, Format, LogLine, cells_of, imported
from .report import RowError
from .source import Source
from .table import Row, find_header, read_rows

LIBRARY = "aiter"
ERROR_LIMIT = 0.05  # its tuners' default
_PINNED = "its table names it with no time: "
_RIVAL = "rival"  # an earlier row of the same file has the same problem and back end
_MAX_EXPONENT = 20
_RESPELLED = {name: name.replace("_", "") for name in ("kernel_name", "kernel_id", "split_k", "scale_ab", "out_dtype")}
_DIGITS = r"(\d{1,4})"
# Where each family's name has its tile.
_TILES = [
    re.compile(pattern.replace("#", _DIGITS))
    for pattern in (
        r"_t#x#x#_",
        r"cktile_(?:(?:\dx){5,12}\d_)?#x#x#_",
        r"_\d{2,4}x#x#x#_",
        r"^flydsl_\w{0,40}?_#x#x#_",
        r"^_ZN\w{0,80}?_#x#(?:_|E)",
    )
]


def _columns(source: Source) -> tuple[str, ...]:
    header = find_header(source, *"mnk")
    return tuple(_RESPELLED.get(name, name) for name in header.columns) if header else ()


def _recognise(source: Source) -> bool:
    return names_kernels(source) and not {"us", "soltimes"}.isdisjoint(_columns(source))


def names_kernels(source: Source) -> bool:
    """Whether it has the columns of a tuned table, with or without the time."""
    return not {"kernelname", "kernelid", "solidx", "splitk"}.isdisjoint(_columns(source))


def _table(source: Source) -> Table:
    columns, named = _columns(source), table_of_file(source)
    if source.options.aiter_table is None:
        if "outdtype" in columns:
            return TABLES["bf16" if "dtype" in columns else "asm_a8w8"]
        header = find_header(source, *"mnk")
        assert header is not None
        if table := table_in("\n".join(source.head[header.line :])):
            return table
    if named:
        return named
    raise source.error(f"neither its name nor its kernels tell its table: give --aiter-table ({', '.join(TABLES)})")


def row_instance(row: Row, table: Table) -> Instance:
    name, backend = row.text("kernelname"), row.text("libtype").lower()
    name = "" if name.lower() in ("none", "nan") else name
    if not backend:
        assembly = name.startswith("_ZN") or table.name == "asm_a8w8"
        backend = "asm" if assembly else "cktile" if "cktile" in name else "ck"
    split_k = row.integer("splitk", default=0)
    if backend in ("ck", "cktile") or table.name == "a4w4_blockscale":
        if not 0 <= split_k <= _MAX_EXPONENT:
            raise RowError(f"splitK: {split_k} is not an exponent from 0 to {_MAX_EXPONENT}")
        split_k = 1 << split_k
    traits: dict[str, Trait] = {"libtype": values.label("libtype", backend, 40), "split_k": max(split_k, 1)}
    # An index belongs to one version's list, so it is part of the identity only where there is nothing better.
    if not name or backend in ("hipblaslt", "rocblas"):
        traits["solution_index"] = index = row.integer("solidx", "kernelid", default=0)
        name = name or f"{table.name}_{backend}_{index}"
    if tile := next(filter(None, (pattern.search(name) for pattern in _TILES)), None):
        traits.update(zip(("block_m", "block_n", "block_k"), map(int, tile.groups()), strict=False))
    if pipeline := re.search(r"_(intrawave|interwave)_(v\d)", name):
        traits |= {"scheduler": pipeline[1], "pipeline": pipeline[2]}
    return foreign_instance(LIBRARY, "gemm", values.label("kernelName", name), traits)


def row_sizes(row: Row) -> dict[str, int]:
    return {"batch": row.integer("b", "batch", default=1), **{name: row.integer(name) for name in "mnk"}}


def _read(source: Source) -> Iterator[Measurement]:
    table, seen = None, set()
    for row in read_rows(source, *"mnk"):
        table = table or _table(source)
        row.cells = {_RESPELLED.get(name, name): cell for name, cell in row.cells.items()}
        with source.row(row.line):
            arch, units = row.text("gfx"), row.integer("cu_num", default=0)
            device = source.device(arch, units)
            problem = table.problem(row_sizes(row), row.cells, row_dtype(source, table, row.cells, arch, units))
            # The first tuner, which wrote no kernel names, wrote milliseconds.
            unit = 1000 if "soltimes" in row.cells and "kernelname" not in row.cells else 1
            error = row.number("errratio", "err_ratio", default=0.0)
            cells = {
                "table": table.name,
                "index": str(row.integer("kernelid", "solidx", default=0)),
                "splitK": str(row.integer("splitk", default=0)),
                "error": str(error),
                "named": "yes" if row.text("kernelname") else "",
            }
            time_us = unit * row.number("us", "soltimes")
            instance = row_instance(row, table)
            if time_us > 0 and error <= ERROR_LIMIT:
                scope = hash((device, problem.key, instance.traits["libtype"]))
                cells |= {_RIVAL: "yes"} if scope in seen else {}
                seen.add(scope)
            result = imported(
                device,
                problem,
                instance,
                LIBRARY,
                time_us,
                wrong="" if error <= ERROR_LIMIT else f"its error ratio of {error:g} is over {ERROR_LIMIT}",
                cells=cells,
            )
            if time_us == 0 and error <= ERROR_LIMIT:
                source.report.note("a row with a time of 0 was chosen by hand: it is exported, but never ranked")
                result = replace(result, detail=f"{_PINNED}{json.dumps(cells)}")
            yield result


def latest_choices(ranked: Sequence[Measurement], newest: Sequence[Measurement]) -> list[Measurement]:
    """A later table replaces a back end's earlier kernel for a problem, which has lost there or no longer exists."""
    kept, closed = set(), set()
    for result in newest:
        scope = result.device, result.problem, result.instance.traits.get("libtype")
        if result.instance.library == LIBRARY and scope not in closed:
            kept.add(id(result))
            if _RIVAL not in cells_of(result):
                closed.add(scope)
    return [result for result in ranked if id(result) in kept]


def is_pinned(result: Measurement) -> bool:
    return result.detail.startswith(_PINNED)


def tuned_row(table: Table, winner: Measurement) -> dict[str, object] | None:
    """None if the table has no key for the winner's problem, which is so for a type that the GPU lacks."""
    arch, units = winner.device.split("-")[:2]
    key = table.cells(winner.problem, lambda dtype: values.native(dtype, arch))
    if key is None:
        return None
    cells, time_us = cells_of(winner), winner.time_us or 0
    index, error = cells.get("index", "0"), cells.get("error", "0")
    row = {
        **key,
        "gfx": arch,
        "cu_num": units,
        "libtype": winner.instance.traits.get("libtype", ""),
        "kernelId": index,
        "solidx": index,
        "splitK": cells.get("splitK", "0"),
        "us": f"{time_us:.10g}",
        "kernelName": winner.instance.name if cells.get("named") else "",
        "tflops": time_us and round(winner.problem.flops / time_us / 1e6, 2),
        "bw": time_us and round(winner.problem.traffic_bytes / time_us / 1e3, 2),
        "errRatio": error,
        "err_ratio": error,
    }
    return {column: row[column] for column in table.columns}


def _miss(source: Source, match: re.Match[str]) -> Iterator[Call]:
    described, missed, place = match.string[match.start() :].partition("not found tuned")
    if not missed:  # a hit, which AITER_LOG_TUNED_CONFIG logs
        described, _, place = described.partition(" is tuned on ")
    # A hit goes on to name the padded sizes, so the first of each name counts.
    pairs = re.findall(r"(?<!\w)(\w{1,20})\s?[:=]\s?'?([\w.]+)", described)
    cells = {name.lower().replace("otype", "outdtype"): cell for name, cell in reversed(pairs)}
    sizes = {"batch": cells.get("b", "1"), **{name: cells.get(name, "") for name in "mnk"}}
    file = re.search(r"(?<![\w.-])[\w.-]{1,200}\.csv|ASMGEMM", place)
    if "outdtype" in cells:
        table: Table | None = TABLES["bf16"]
    elif "b" in cells and "CKGEMM" in place:
        table = TABLES["bf16_batched" if "dtype is bf16" in described else "a8w8_batched"]
    elif "CKGEMM or asmGEMM" in place:
        table = TABLES["a4w4_blockscale"]
    else:
        table = table_called(file[0] if file else "") or (table_of_file(source) if source.options.aiter_table else None)
    if table is None:
        raise RowError("does not say which of aiter's tables it is for: give --aiter-table")
    numbers = {name: values.integer(name, text) for name, text in sizes.items()}
    yield table.problem(numbers, cells, row_dtype(source, table, cells)), 1


FORMAT = Format("aiter tuned CSV", _recognise, results=_read)
MISS = LogLine("aiter log", re.compile(r"shape is (?:B: ?\d+, )?M: ?\d"), _miss)
