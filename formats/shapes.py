"""Tables of M, N and K: anyone's, aiter's untuned ones, and DeepBench's."""

import re
from collections.abc import Iterator
from typing import Any

from ..kernels.ops.gemm import Gemm
from ..kernels.problem import Problem, make_problem
from . import values
from .aiter import row_sizes
from .aiter_tables import TABLES, Table, row_dtype, table_of_file
from .blas import from_blas
from .format import Call, Format, call
from .source import Source
from .table import Row, find_header, read_rows

DEFAULT_DTYPE = "bf16"
_CALLS = ("calls", "call_count", "count")
_BATCH = ("batch", "b", "batch_count", "batch_size")
_TRANSPOSES = (("transa", "trans_a", "a_t"), ("transb", "trans_b", "b_t"))
_DTYPE = ("dtype", "data_type", "datatype", "precision")
# Of each operand, as the table has them: with transposes, its A is our B.
_OPERAND_TYPES = {
    "a": ("a_type", "type_a", "a_dtype", "dtype_a"),
    "b": ("b_dtype", "b_type", "type_b", "dtype_b"),
    "c": ("out_dtype", "d_type", "type_d", "c_type", "type_c", "c_dtype", "dtype_c", "out_type", "output_type"),
}
_AITER = ("bias", "outdtype", "scaleab", "bpreshuffle", "q_dtype_w", "w_scale_block")
_STRIDES = ("lda", "ldb", "ldc", "stride_a", "stride_b", "stride_c")
_KNOWN = {"", *Gemm.model_fields, *_CALLS, *_BATCH, *_TRANSPOSES[0], *_TRANSPOSES[1], *_DTYPE, *_AITER, "ldd"}
_KNOWN.update(*_OPERAND_TYPES.values())


def _aiter_table(source: Source, columns: tuple[str, ...]) -> Table | None:
    named = table_of_file(source)
    if named and (source.options.aiter_table or re.search("tuned|a8w8_gemm", source.name.lower())):
        return named
    if "q_dtype_w" in columns:
        return TABLES["a8w8"]
    return TABLES["bf16"] if set(columns) & {"outdtype", "scaleab", "bpreshuffle"} else None


def _dtype(source: Source, name: str, text: str) -> str:
    # Transformer Engine has one name for the OCP and the FNUZ type.
    bare = {"float8e4m3": "fp8", "float8e5m2": "bf8"}.get(text.lower())
    return source.native(bare) if bare else values.dtype(name, text)


def _problem(source: Source, row: Row) -> Problem:
    stated = row.text(*_OPERAND_TYPES["a"], *_DTYPE)
    if not stated and not source.options.dtype:
        if typed := [name for name in row.cells if "type" in name and name not in _KNOWN]:
            raise source.error(f"the column {typed[0][:40]!r} may be the type: name it dtype, or give --dtype")
        source.report.note(f"names no type, so it is read as {DEFAULT_DTYPE}; --dtype changes that")
    dtype = _dtype(source, "dtype", stated or source.options.dtype or DEFAULT_DTYPE)
    fields: dict[str, Any] = {name: row.integer(name) for name in "mnk"}
    fields |= {name: row.integer(name) for name in _STRIDES if row.text(name)}
    fields |= {"ldc": row.integer("ldd")} if row.text("ldd") else {}
    fields["batch"] = row.integer(*_BATCH, default=1)
    fields["epilogue"] = row.text("epilogue").lower() or ("bias" if row.flag("bias") else "")
    fields |= {name: row.text(name).lower() for name in ("scale_a", "scale_b") if row.text(name)}
    others = (_OPERAND_TYPES[operand] for operand in "bc")
    types = {names[0]: _dtype(source, names[0], row.text(*names)) for names in others if row.text(*names)}
    if any(row.text(*names) for names in _TRANSPOSES):
        source.report.note("has transposes, so it is read as column-major BLAS calls, whose m is our n")
        transposes = "".join(_transpose(row, names) for names in _TRANSPOSES)
        return from_blas(
            transposes, **fields, a_type=dtype, b_type=types.get("b_dtype", dtype), c_type=types.get("out_dtype")
        )
    fields |= {name: row.text(name).lower() for name in ("b_format", "align") if row.text(name)}
    layout = (row.text("layout") or source.options.layout or "rcr").lower()
    return make_problem("gemm", {**fields, **types, "dtype": dtype, "layout": layout})


def _transpose(row: Row, names: tuple[str, ...]) -> str:
    return "T" if row.text(*names).upper() == "C" or row.flag(*names) else "N"


def _read(source: Source) -> Iterator[Call]:
    header = find_header(source, *"mnk")
    assert header is not None
    if ignored := [name[:40] for name in header.columns if name not in _KNOWN]:
        source.report.note(f"ignored the columns {', '.join(ignored[:20])}")
    table = _aiter_table(source, header.columns)
    if table:
        source.report.format = f"aiter untuned CSV ({table.name})"
    for row in read_rows(source, *"mnk"):
        with source.row(row.line):
            if table:
                problem = table.problem(row_sizes(row), row.cells, row_dtype(source, table, row.cells))
            else:
                problem = _problem(source, row)
            yield call(problem, row.integer(*_CALLS, default=1))


FORMAT = Format("M,N,K table", lambda source: find_header(source, *"mnk"), workload=_read)
