"""aiter's fused mixture-of-experts tables, and the lines that it logs as it looks a layer up in them."""

import re
from collections.abc import Iterator, Mapping
from contextlib import suppress
from typing import Any

from ..kernels.dtypes import DTYPES
from ..kernels.errors import FieldError
from ..kernels.instance import Instance, Trait, foreign_instance
from ..kernels.measurement import Measurement
from ..kernels.ops.moe import Moe
from ..kernels.problem import Problem, make_problem
from . import values
from .aiter import LIBRARY
from .aiter_tables import Table
from .format import Call, Format, LogLine, cells_of, imported
from .report import RowError
from .source import Source
from .table import Row, find_header, read_rows

ERROR_LIMIT = 0.1  # its tuner's default
SIZES = {"token": "tokens", "model_dim": "hidden", "inter_dim": "intermediate", "expert": "experts", "topk": "top_k"}
_KEY = (*SIZES, "act_type", "dtype", "q_dtype_a", "q_dtype_w", "q_type", "use_g1u1", "doweight_stage1")
_RESULT = "block_m,ksplit,us1,kernelName1,err1,us2,kernelName2,err2,us,run_1stage,xbf16,flat,tflops,bw,_tag"
TABLE = Table("fmoe", "tuned_fmoe.csv", ",".join(_KEY), "bf16", result=_RESULT)

_SETTINGS = ("block_m", "ksplit", "run_1stage", "xbf16", "flat")
_ACTIVATIONS = {"Silu": "swiglu", "Gelu": "geglu", "Swiglu": "swiglu_clamped"}
# aiter takes per_128x128 for per_1x128.
_SCALINGS = {
    "No": "none", "per_Tensor": "tensor", "per_Token": "row", "per_1x32": "block32",
    "per_1x128": "block128", "per_128x128": "block128",
}  # fmt: skip


def _member(column: str, text: str, known: Mapping[str, str]) -> str:
    """What a member of one of aiter's enumerations, such as QuantType.per_Token, stands for."""
    name = text.rpartition(".")[2].lower()
    if (found := next((meant for member, meant in known.items() if member.lower() == name), None)) is None:
        raise RowError(f"{column}: {text[:40]!r} has no problem key")
    return found


def _problem(cells: Mapping[str, str]) -> Problem:
    if not values.flag("use_g1u1", cells.get("use_g1u1") or "1"):
        raise RowError("experts with no gate have no problem key")
    dtype = values.dtype("dtype", cells.get("dtype") or "bf16")
    of_a, of_w = (values.dtype(name, cells.get(name) or dtype) for name in ("q_dtype_a", "q_dtype_w"))
    fields: dict[str, Any] = {field: values.integer(column, cells.get(column, "")) for column, field in SIZES.items()}
    fields |= {
        "dtype": dtype,
        "w_dtype": of_w,
        "scale_w": _member("q_type", cells.get("q_type") or "No", _SCALINGS),
        "activation": _member("act_type", cells.get("act_type") or "Silu", _ACTIVATIONS),
        "routing": "given",
        "weigh_first": values.flag("doweight_stage1", cells.get("doweight_stage1", "")),
    }
    if of_w == "int4" and fields["scale_w"] == "block32":
        fields |= {"w_dtype": "uint4", "scale_w": "group32"}
    if of_a != (of_w if of_w.startswith("fp8") else dtype):
        fields["a_dtype"] = of_a
    return make_problem("moe", fields)


def _row_problem(row: Row) -> Problem:
    return _problem(row.cells | {column: str(row.integer(column)) for column in SIZES})


def key_cells(problem: Problem) -> dict[str, str] | None:
    """A layer's row in the untuned table. aiter is given the routing, so any router will do."""
    if not isinstance(problem, Moe) or problem.zero_w or problem.activation not in _ACTIVATIONS.values():
        return None
    scaling = "block32" if problem.scale_w == "group32" else problem.scale_w
    if scaling not in _SCALINGS.values():
        return None

    def spelled(dtype: str) -> str:
        return "torch." + {"fp4": "float4_e2m1fn_x2", "uint4": "int4"}.get(dtype, DTYPES[dtype].numpy)

    of_w = problem.weight_dtype
    return {column: str(getattr(problem, field)) for column, field in SIZES.items()} | {
        "expert": str(problem.local),
        "act_type": "ActivationType." + next(name for name, ours in _ACTIVATIONS.items() if ours == problem.activation),
        "dtype": spelled(problem.dtype),
        "q_dtype_a": spelled(problem.a_dtype or (of_w if of_w.startswith("fp8") else problem.dtype)),
        "q_dtype_w": spelled(of_w),
        "q_type": "QuantType." + next(name for name, ours in _SCALINGS.items() if ours == scaling),
        "use_g1u1": "1",
        "doweight_stage1": str(int(problem.weigh_first)),
    }


def as_in_table(problem: Problem) -> Problem:
    """The problem that its row is imported as, which has lost its router and its share of the experts."""
    with suppress(FieldError, RowError):
        if cells := key_cells(problem):
            return _problem(cells)
    return problem


def row_instance(row: Row) -> Instance:
    kernels = [name for column in ("kernelname1", "kernelname2") if (name := row.text(column)) not in ("", "Null", "0")]
    traits: dict[str, Trait] = {name: value for name in _SETTINGS if (value := row.integer(name, default=0))}
    return foreign_instance(LIBRARY, "moe", values.label("kernelName1", " + ".join(kernels)), traits)


def row_fault(row: Row) -> str:
    error = max(row.number(column, default=0.0) for column in ("err1", "err2"))
    return "" if error <= ERROR_LIMIT else f"its error ratio of {error:g} is over {ERROR_LIMIT}"


def _results(source: Source) -> Iterator[Measurement]:
    for row in read_rows(source, *SIZES):
        if not row.cells.keys() >= {"us", "block_m"}:
            raise source.error("is not aiter's tuned_fmoe table, so it is read as a workload only")
        with source.row(row.line):
            if row.text("_tag") == "flydsl_fallback":
                raise RowError("is a fallback, which aiter does not look up")
            kept = {
                column: values.label(column, row.text(column), 500)
                for column in ("kernelname1", "kernelname2")
                if row.text(column)
            }
            kept |= {column: f"{row.number(column, default=0.0):g}" for column in ("us1", "us2", "tflops", "bw")}
            kept |= {column: f"{row.number(column, default=0.0):.1%}" for column in ("err1", "err2")}
            device = source.device(row.text("gfx"), row.integer("cu_num", default=0))
            problem, instance = _row_problem(row), row_instance(row)
            cells = kept | {"table": TABLE.name, "_tag": row.text("_tag")[:100]}
            yield imported(device, problem, instance, LIBRARY, row.number("us"), wrong=row_fault(row), cells=cells)


def tuned_row(winner: Measurement) -> dict[str, object] | None:
    if (key := key_cells(winner.problem)) is None:
        return None
    arch, units = winner.device.split("-")[:2]
    kept = {column: cells_of(winner).get(column.lower(), "") for column in TABLE.columns}
    settings = {name: winner.instance.traits.get(name, 0) for name in _SETTINGS}
    return {**kept, **key, **settings, "gfx": arch, "cu_num": units, "us": f"{winner.time_us:.10g}"}


def _workload(source: Source) -> Iterator[Call]:
    for row in read_rows(source, *SIZES):
        with source.row(row.line):
            yield _row_problem(row), 1


def _miss(source: Source, match: re.Match[str]) -> Iterator[Call]:
    """The key is a Python tuple. Newer releases begin it with the architecture."""
    cells = [re.sub(r"^[\s'<]+|(: -?\d+>)?[\s']*$", "", cell) for cell in match[1].split(",")]
    cells = cells[2 if cells[0].startswith("gfx") else 1 :]
    if len(cells) < len(_KEY):
        raise RowError("its key is cut short")
    yield _problem(dict(zip(_KEY, cells, strict=False))), 1


FORMAT = Format("aiter fused MoE table", lambda source: find_header(source, *SIZES), _results, _workload)
MISS = LogLine("aiter log", re.compile(r"\[fused_moe\] using \dstage .{0,2000}?for \(([^)]{0,600})"), _miss)
