"""The CSVs of CK's tile_engine: its profiler's, and its sweep's."""

import re
from collections.abc import Iterator
from typing import Any

from ..kernels.instance import Instance, Trait, foreign_instance
from ..kernels.measurement import Measurement
from ..kernels.problem import Problem, make_problem
from . import values
from .format import Format, imported
from .report import RowError
from .source import Source
from .table import Row, find_header, read_rows

LIBRARY = "ck_tile"
_TYPE_AND_LAYOUT = re.compile(r"(?:^|_)(fp\d\d?|bf\d\d?|int8)_([rc]{3})_")
_SHAPES = re.compile("_".join([r"(\d{1,4})x(\d{1,4})x(\d{1,4})"] * 3))
_SHAPE_TRAITS = [f"{part}_{axis}" for part in ("block", "waves", "atom") for axis in "mnk"]
_CHOICES = {
    "pipeline": re.compile(r"_(mem|compv\d|comp_async|preshufflev\d)_"),
    "epilogue": re.compile(r"_(cshuffle|default)_"),
    "scheduler": re.compile(r"_(intrawave|interwave)_"),
}
_SWITCHES = ("pad_m", "pad_n", "pad_k", "persistent")
# Kernels with more operands than A and B: extra tensors, quantisation scales, or sparsity.
_OTHER_OPERATION = re.compile(r"multi_a?b?d|quant|grouped|batched|_sparse|_d\d$|(?:^|_)mx_")


def _instance(row: Row, name: str) -> Instance:
    suffix = re.search(r"_splitk(\d{1,4})", name)
    traits: dict[str, Trait] = {"split_k": row.integer("split_k", default=int(suffix[1]) if suffix else 1)}
    if shapes := _SHAPES.search(name):
        traits.update(zip(_SHAPE_TRAITS, map(int, shapes.groups()), strict=True))
        traits["warps"] = int(shapes[4]) * int(shapes[5]) * int(shapes[6])
    traits |= {trait: found[1] for trait, pattern in _CHOICES.items() if (found := pattern.search(name))}
    switches = re.findall(r"_(true|false)(?=_)", name.lower())
    traits.update(zip(_SWITCHES, [switch == "true" for switch in switches], strict=False))
    return foreign_instance(LIBRARY, "gemm", name, traits)


def _problem(source: Source, row: Row, name: str, arch: str) -> Problem:
    extra = any(column.startswith(("dtype_aq", "dtype_bq", "dtype_d")) for column in row.cells)
    if extra or _OTHER_OPERATION.search(name) or row.flag("structured_sparsity"):
        raise RowError("is not a plain or preshuffled GEMM")
    fields: dict[str, Any] = {size: row.integer(size) for size in "mnk"}
    if row.text("dtype_a"):
        types = {"dtype": row.text("dtype_a"), "b_dtype": row.text("dtype_b"), "out_dtype": row.text("dtype_c")}
        layout = "".join(row.text(f"layout_{operand}")[:1].lower() for operand in "abc")
    else:
        named = _TYPE_AND_LAYOUT.search(name)
        dtype, layout = named.groups() if named else (source.options.dtype or "", source.options.layout or "")
        if not (dtype and layout):
            raise RowError("the kernel's name gives no type and layout: give --dtype and --layout")
        types = {"dtype": dtype, "out_dtype": {"fp8": "fp16", "bf8": "fp16", "int8": "int32"}.get(dtype, dtype)}
    for field, text in types.items():
        fields[field] = source.native(values.dtype(field, text.replace("pk_int4_t", "int4")), arch)
    fields |= {f"ld{operand}": row.integer(f"stride_{operand}", default=0) or None for operand in "abc"}
    return make_problem(
        "gemm", {**fields, "layout": layout, "b_format": "preshuffled" if "preshuffle" in name else "plain"}
    )


def _time_us(row: Row, problem: Problem) -> float:
    """The profiler rounds both figures to four decimals, which leaves a short kernel's rate the more exact."""
    latency_ms = row.number("latency(ms)", "latency_ms")
    tflops = row.number("tflops(tflops)", default=0.0)
    if tflops > latency_ms > 0 and abs(problem.flops / tflops / 1e9 - latency_ms) <= 0.5e-4:
        return problem.flops / tflops / 1e6
    return 1000 * latency_ms


def _wrong(row: Row) -> str:
    if row.text("verified") and not row.flag("verified"):
        return "tile_engine's verification failed"
    return "its output was all zeros" if row.text("non_zero").lower() in ("0", "false") else ""


def _read(source: Source) -> Iterator[Measurement]:
    for row in read_rows(source, *"mnk"):
        with source.row(row.line):
            name = values.label("name", row.text("name", "kernel"))
            arch = row.text("device_name") if row.text("device_name").startswith("gfx") else ""
            version = row.text("rocm_version")
            problem = _problem(source, row, name, arch)
            yield imported(
                source.device(arch),
                problem,
                _instance(row, name),
                "tile_engine",
                _time_us(row, problem),
                wrong=_wrong(row),
                toolchain=version and "rocm " + values.label("rocm_version", version, 100),
            )


def _recognise(source: Source) -> object:
    return find_header(source, *"mnk", "name", "latency(ms)") or find_header(source, *"mnk", "kernel", "latency_ms")


FORMAT = Format("tile_engine CSV", _recognise, results=_read)
