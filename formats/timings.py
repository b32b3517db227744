"""The timings CSV, in which anyone can bring their own kernels."""

import math
from collections.abc import Iterator, Sequence
from functools import lru_cache
from itertools import chain
from typing import TextIO

from ..kernels.instance import Instance, Trait, foreign_instance
from ..kernels.measurement import Measurement
from ..kernels.problem import Problem, make_problem, parse_key
from . import values
from .format import Format, imported
from .source import Source
from .table import Row, find_header, read_rows, write_rows

DEFAULT_LIBRARY = "custom"
_REQUIRED = ("instance", "time_us")
_PROBLEM = ("m", "n", "k", "batch", "dtype", "layout", "problem")
_FIRST_COLUMNS = ("m", "n", "k", "batch", "dtype", "layout", "library", "instance", "time_us")
_NOT_TRAITS = frozenset((*_REQUIRED, *_PROBLEM, "library", ""))


def _problem(source: Source, row: Row) -> Problem:
    if key := row.text("problem"):
        return parse_key(key)
    fields = {
        **{name: row.integer(name) for name in "mnk"},
        "batch": row.integer("batch", default=1),
        "dtype": values.dtype("dtype", row.text("dtype") or source.options.dtype or ""),
        "layout": (row.text("layout") or source.options.layout or "rcr").lower(),
    }
    return make_problem("gemm", fields)


def _trait(row: Row, name: str) -> Trait:
    text = row.plain(name)
    if values.is_number(text) and math.isfinite(value := float(text)):
        return int(value) if value.is_integer() and abs(value) < 1 << 53 else value
    return {"true": True, "false": False}.get(text.lower(), values.label(name, text))


def _instance(row: Row, op: str) -> Instance:
    names = [name for name, cell in row.cells.items() if cell and name not in _NOT_TRAITS]
    traits = {values.label("a column name", name, 64): _trait(row, name) for name in names}
    library = values.label("library", row.text("library").lower() or DEFAULT_LIBRARY, 64)
    return foreign_instance(library, op, values.label("instance", row.text("instance")), traits)


def _read(source: Source) -> Iterator[Measurement]:
    # A table is a cross product, so few problems and instances are new.
    @lru_cache(maxsize=1 << 12)
    def problem_of(cells: tuple[str | None, ...]) -> Problem:
        return _problem(source, row)

    @lru_cache(maxsize=1 << 15)
    def instance_of(op: str, cells: tuple[tuple[str, str], ...]) -> Instance:
        return _instance(row, op)

    for row in read_rows(source, *_REQUIRED):
        with source.row(row.line):
            cells = row.cells.copy()
            problem = problem_of(tuple([cells.pop(name, None) for name in _PROBLEM]))
            del cells["time_us"]
            instance = instance_of(problem.op, tuple(cells.items()))
            yield imported(source.device(), problem, instance, "timings", row.number("time_us"))


def _problem_cells(problem: Problem) -> dict[str, object]:
    """A problem that the six plain columns cannot describe has its key in the column `problem`."""
    batch, m, n, k = problem.extents
    cells: dict[str, object] = {"m": m, "n": n, "k": k, "batch": batch}
    cells |= {name: getattr(problem, name, "") for name in ("dtype", "layout")}
    plain = problem.op == "gemm" and problem.fields.keys() <= set(_PROBLEM)
    return cells if plain else {**cells, "problem": problem.key}


def _instance_cells(instance: Instance) -> dict[str, object]:
    traits = {f"trait_{name}" if name in _NOT_TRAITS else name: value for name, value in instance.traits.items()}
    return {"library": instance.library, "instance": instance.name, **traits}


def write_timings(results: Sequence[Measurement], out: TextIO) -> None:
    problems = {problem: _problem_cells(problem) for problem in dict.fromkeys(result.problem for result in results)}
    instances = {
        instance: _instance_cells(instance) for instance in dict.fromkeys(result.instance for result in results)
    }
    others = (name for cells in chain(problems.values(), instances.values()) for name in cells)
    columns = list(dict.fromkeys(chain(_FIRST_COLUMNS, others)))
    rows = (
        {**problems[result.problem], **instances[result.instance], "time_us": f"{result.time_us:.10g}"}
        for result in results
    )
    write_rows(columns, rows, out)


FORMAT = Format("timings CSV", lambda source: find_header(source, *_REQUIRED), results=_read)
