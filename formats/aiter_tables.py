"""aiter's tables. Each holds one kind of GEMM, which its rows do not spell out: X[M,K] times weight[N,K] transposed."""

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import PurePath
from typing import Any

from ..kernels.dtypes import DTYPES
from ..kernels.errors import FieldError
from ..kernels.problem import Problem, make_problem
from . import values
from .report import RowError
from .source import Source

_ROWS = {"scale_a": "row", "scale_b": "row"}
_BLOCKS = {"scale_a": "block128", "scale_b": "block128"}
_MX = {"scale_a": "block32", "scale_b": "block32"}
_SCALE_BLOCKS = {"1x32": "block32", "128x128": "block128"}
_SHUFFLED = {"b_format": "preshuffled"}
_RESULT = "kernelId,splitK,us,kernelName,tflops,bw,errRatio"


@dataclass(frozen=True, slots=True)
class Table:
    name: str
    file: str  # as aiter names the tuned one
    key: str  # the columns of the untuned one
    dtype: str  # where no column gives it; a bare fp8 is the GPU's own
    fields: Mapping[str, str] = field(default_factory=dict)
    result: str = _RESULT
    device: str = "gfx,cu_num,"

    @property
    def columns(self) -> list[str]:
        return f"{self.device}{self.key},{self.result}".split(",")

    def problem(self, sizes: Mapping[str, int], cells: Mapping[str, str], dtype: str) -> Problem:
        """`cells` are by lower-case column name."""
        fields: dict[str, Any] = {**sizes, **self.fields, "dtype": dtype}
        if cells.get("outdtype", "") not in ("", "None"):
            fields["out_dtype"] = values.dtype("outdtype", cells["outdtype"])
        if values.flag("bias", cells.get("bias", "")):
            fields["epilogue"] = "bias"
        if values.flag("scaleAB", cells.get("scaleab", "")):
            fields["scale_a"] = fields["scale_b"] = "tensor"
        if values.flag("bpreshuffle", cells.get("bpreshuffle", "")):
            fields |= _SHUFFLED
        if block := cells.get("w_scale_block", "").lower():
            if block not in _SCALE_BLOCKS:
                raise RowError(f"w_scale_block: scales in blocks of {block[:20]!r} have no problem key")
            fields["scale_a"] = fields["scale_b"] = _SCALE_BLOCKS[block]
        return make_problem("gemm", fields)

    def cells(self, problem: Problem, native: Callable[[str], str]) -> dict[str, str] | None:
        """A problem's cells in this table's key columns; None if the table cannot hold it."""
        if problem.op != "gemm":
            return None
        gemm = dict(problem)
        dtype, output = gemm["dtype"], problem.tensors()[-1].dtype
        known = {
            "b": gemm["batch"], "m": gemm["m"], "n": gemm["n"], "k": gemm["k"],
            "dtype": f"torch.{DTYPES[dtype].numpy}", "q_dtype_w": f"torch.{DTYPES[dtype].numpy}",
            "outdtype": f"torch.{DTYPES[output].numpy}", "bias": gemm["epilogue"] == "bias",
            "scaleab": gemm["scale_a"] == "tensor", "bpreshuffle": gemm["b_format"] == "preshuffled",
            "w_scale_block": "1x32",
        }  # fmt: skip
        cells = {column: str(known[column.lower()]) for column in self.key.split(",")}
        lowered = {column.lower(): cell for column, cell in cells.items()}
        sizes = {"batch": gemm["batch"] if "b" in lowered else 1, **{name: gemm[name] for name in "mnk"}}
        if "dtype" in lowered:
            typed = DTYPES[dtype].bits == (8 if known["scaleab"] else 16)
        else:
            typed = dtype in (("int8", native("fp8")) if "q_dtype_w" in lowered else (native(self.dtype),))
        return cells if typed and self.problem(sizes, lowered, dtype) == problem else None


# By the kernels that only it has, or its file's name. The first match counts.
_TABLES = {
    "a4w4|f4gemm": Table(
        "a4w4_blockscale", "a4w4_blockscale_tuned_gemm.csv", "M,N,K", "fp4",
        _MX | _SHUFFLED,
    ),
    "a8w8_mxfp8_bpreshuffle|mxfp8_32_bpreshuffle": Table(
        "a8w8_mxfp8_bpreshuffle", "a8w8_mxfp8_bpreshuffle_tuned_gemm.csv", "M,N,K,w_scale_block", "fp8",
        _MX | _SHUFFLED, "libtype," + _RESULT,
    ),
    "mxscale": Table(
        "a8w8_blockscale_batched", "batched_gemm_a8w8_blockscale_mxscale_tuned.csv", "b,m,n,k", "fp8", _BLOCKS,
        "libtype," + _RESULT, "gfx,",
    ),
    r"a8w8_((un)?tuned_)?batched": Table("a8w8_batched", "a8w8_tuned_batched_gemm.csv", "B,M,N,K", "int8", _ROWS),
    r"bf16_((un)?tuned_)?batched": Table("bf16_batched", "bf16_tuned_batched_gemm.csv", "B,M,N,K", "bf16"),
    "blockscale_bpreshuffle|mxfp8_128_bpreshuffle|bs_bpreshuf": Table(
        "a8w8_blockscale_bpreshuffle", "a8w8_blockscale_bpreshuffle_tuned_gemm.csv", "M,N,K", "fp8",
        _BLOCKS | _SHUFFLED, "libtype," + _RESULT,
    ),
    # Its CK Tile kernels serve the table above too.
    "a8w8_blockscale(?!_cktile)": Table(
        "a8w8_blockscale", "a8w8_blockscale_tuned_gemm.csv", "M,N,K", "fp8", _BLOCKS, "libtype," + _RESULT
    ),
    "a8w8_bpreshuffle|pertokeni8|flydsl_bpreshuf": Table(
        "a8w8_bpreshuffle", "a8w8_bpreshuffle_tuned_gemm.csv", "M,N,K,q_dtype_w", "fp8",
        _ROWS | _SHUFFLED, "libtype," + _RESULT,
    ),
    "asm_a8w8|asmgemm": Table(
        "asm_a8w8", "asm_a8w8_gemm.csv", "M,N,K,bias,outdtype", "int8", _ROWS | _SHUFFLED, "splitK,us", ""
    ),
    "a8w8(?!_blockscale)": Table("a8w8", "a8w8_tuned_gemm.csv", "M,N,K,q_dtype_w", "int8", _ROWS),
    r"bf16_(un)?tuned|tuned_gemm_bf16|^(un)?tuned_gemm": Table(
        "bf16", "bf16_tuned_gemm.csv", "M,N,K,bias,dtype,outdtype,scaleAB,bpreshuffle", "bf16",
        result="libtype,solidx,splitK,us,kernelName,err_ratio,tflops,bw",
    ),
}  # fmt: skip
TABLES = {table.name: table for table in _TABLES.values()}
# Other widths and scale formats, whose names and kernels can look like those of a table above.
_UNKNOWN = re.compile(r"(a(?!8w8|4w4|16w16)\d+w\d+|a\d+w\d+\w{0,40}_(mx|group\d))\w{0,60}tuned")


def named_table(name: str) -> Table:
    if name not in TABLES:
        raise FieldError("aiter_table", f"unknown table {name[:40]!r}; known: {', '.join(TABLES)}")
    return TABLES[name]


def table_in(text: str) -> Table | None:
    """The table that these kernel names, or this file name, belong to."""
    return next((table for pattern, table in _TABLES.items() if re.search(pattern, text.lower())), None)


def table_called(file: str) -> Table | None:
    table = table_in(file)
    if (found := _UNKNOWN.search(file.lower())) and not (table and found[0] in _both_names(table)):
        raise RowError(f"{found[0]} is a kind of aiter table whose types or scales have no problem key")
    return table


def _both_names(table: Table) -> str:
    return f"{table.file} {table.file.replace('tuned', 'untuned')}"


def table_of_file(source: Source) -> Table | None:
    if option := source.options.aiter_table:
        return named_table(option)
    try:
        return table_called(PurePath(source.name).name)
    except RowError as error:
        raise source.error(f"{error}; if its name misleads, give --aiter-table") from None


def row_dtype(source: Source, table: Table, cells: Mapping[str, str], arch: str = "", units: int = 0) -> str:
    if stated := cells.get("q_dtype_w") or cells.get("dtype"):
        return values.dtype("dtype", stated)
    if source.options.dtype:
        given = values.dtype("--dtype", source.options.dtype)
        # One --dtype goes with all the files of a command, so it counts only where the table has such a type.
        if DTYPES[given].bits == DTYPES[table.dtype].bits or not table.fields:
            return source.native(given, arch, units)
    dtype = source.native(table.dtype, arch, units)
    if "dtype" in table.key:
        source.report.note(f"names no type, so it is read as {dtype}, aiter's default; --dtype changes that")
    return dtype
