"""ckProfiler's positional arguments, from problems and back."""

from collections.abc import Callable, Sequence
from itertools import pairwise
from typing import Any

from ..kernels.ops.conv import Conv
from ..kernels.ops.gemm import Gemm
from ..kernels.ops.grouped_gemm import GroupedGemm
from ..kernels.problem import Problem, make_problem
from . import values
from .report import RowError

Native = Callable[[str], str]

_PLAIN = [(name,) * 3 for name in ("fp32", "fp16", "bf16", "int8")]
_MIXED = [("fp8", "fp16", "fp16"), ("fp16", "fp8", "fp16")]
# The types of A, B and C by their code, which from 4 on differs by operation. Code 6 computes fp16 as fp8.
TYPES: dict[str, dict[int, tuple[str, ...]]] = {
    "gemm": dict(enumerate([*_PLAIN, ("fp8",) * 3])),
    "gemm_splitk": dict(enumerate([*_PLAIN, *_MIXED])),
    "gemm_universal": dict(enumerate([*_PLAIN, *_MIXED]))
    | {7: ("fp8", "fp8", "bf16"), 8: ("fp16", "int4", "fp16"), 9: ("bf16", "int4", "bf16")},
    "batched_gemm": dict(enumerate(_PLAIN)),
    "grouped_gemm": dict(enumerate([*_PLAIN, *_MIXED])),
    "grouped_conv_fwd": dict(enumerate([*_PLAIN, ("fp8",) * 3])) | {8: ("tf32",) * 3},
}
_LAYOUTS = ("rrr", "rcr", "crr", "ccr")
# Of x, w and y. Code 0 puts the groups outermost, which is the same as code 1 for one group.
_CONV_LAYOUTS = {1: ("nhwc",) * 3, 2: ("nchw", "nhwc", "nchw"), 3: ("nchw",) * 3}
# Verify; fill with small integers, whose sums are exact, so that CK's fixed tolerances fail no right kernel; print no
# tensors; time.
_SWITCHES = [1, 1, 0, 1]
WARMUP, ITERATIONS = 5, 30
GROUPED_SPLITS = "1,2,4,8"
_MAX_INDEX = (1 << 31) - 1


def _code(operation: str, types: Sequence[str], native: Native) -> int | None:
    return next((code for code, row in TYPES[operation].items() if [*map(native, row)] == [*types]), None)


def _types(operation: str, code: int, native: Native) -> dict[str, str]:
    if code not in TYPES[operation]:
        raise RowError(f"{operation}'s data type {code} has no problem key")
    return dict(zip(("dtype", "b_dtype", "out_dtype"), map(native, TYPES[operation][code]), strict=True))


def commands(problem: Problem, native: Native, rotating_mib: int) -> list[list[str]]:
    """The runs that between them try every instance that CK has for this problem, with verification on."""
    names = {tensor.name for tensor in problem.tensors()}
    plain = not problem.fields.keys() & {"epilogue", "b_format", "align"} and not names & {"scale_a", "scale_b"}
    if not plain or any(tensor.span > _MAX_INDEX for tensor in problem.tensors()):
        return []
    runs: list[list[Any]] = []
    if isinstance(problem, Gemm):
        runs = _gemm(problem, native, rotating_mib)
    elif isinstance(problem, GroupedGemm):
        runs = _grouped_gemm(problem, native)
    elif isinstance(problem, Conv):
        runs = _conv(problem, native)
    return [[str(word) for word in run] for run in runs if None not in run]


def _gemm(problem: Gemm, native: Native, rotating_mib: int) -> list[list[Any]]:
    strides = problem.strides
    sizes = [problem.m, problem.n, problem.k, *(strides[f"ld{operand}"] for operand in "abc")]

    def run(operation: str, *rest: int) -> list[Any]:
        code = _code(operation, problem.dtypes, native)
        return [operation, code, _LAYOUTS.index(problem.layout), *_SWITCHES, *sizes, *rest]

    if problem.batch > 1:
        return [run("batched_gemm", *(strides[f"stride_{operand}"] for operand in "abc"), problem.batch)]
    # gemm_universal has no fp32 or int8, and would swap M and N without a word if only M is a multiple of 8.
    # In fp16 it has only the layouts whose A is row-major.
    lacking = problem.dtype in ("fp32", "int8") or (problem.dtype == "fp16" and problem.layout[0] == "c")
    if lacking or (problem.n % 8 and not problem.m % 8):
        return [run("gemm", WARMUP, ITERATIONS)]
    # It rotates over no more buffers than it has iterations. A split of 0 tries them all.
    footprint = sum(tensor.span_bytes for tensor in problem.tensors()[:2])
    iterations = min(max(ITERATIONS, -(-(rotating_mib << 20) // footprint)), 1000)
    return [run("gemm_universal", 0, WARMUP, iterations, rotating_mib)]


def _grouped_gemm(problem: GroupedGemm, native: Native) -> list[list[Any]]:
    rows = [end - start for start, end in pairwise([0, *problem.offsets(0)]) if end > start]
    n, k = problem.n, problem.k
    shared = (n, k, k, k if problem.layout == "rcr" else n, n)
    lists = [",".join(map(str, rows)), *(",".join([str(size)] * len(rows)) for size in shared)]
    types = {tensor.name: tensor.dtype for tensor in problem.tensors()}
    code = _code("grouped_gemm", [types[operand] for operand in "abc"], native)
    # Older releases read one split, and only when nothing follows it.
    return [["grouped_gemm", code, _LAYOUTS.index(problem.layout), *_SWITCHES, *lists, GROUPED_SPLITS]]


def _conv(problem: Conv, native: Native) -> list[list[Any]]:
    if problem.direction != "forward" or problem.fields.keys() & {"out_dtype", "cast_in", "cast_filter", "cast_out"}:
        return []
    code = _code("grouped_conv_fwd", [problem.dtype] * 3, native)
    layout = next((code for code, layouts in _CONV_LAYOUTS.items() if layouts == tuple(problem.layouts)), None)
    axes = problem.axes[-problem.dims :]
    groups = problem.groups
    window = [getattr(axis, name) for name in ("filter", "size", "stride", "dilation", "pad", "pad") for axis in axes]
    sizes = [len(axes), groups, problem.n, problem.k // groups, problem.c // groups, *window]
    return [["grouped_conv_fwd", code, layout, 0, *_SWITCHES, *sizes]]


def input_types(words: Sequence[str], native: Native) -> dict[str, str]:
    return _types(words[0], values.integer("data type", words[1]), native)


def parse_command(words: Sequence[str], native: Native) -> Problem:
    """The problem of a run whose output does not describe it: a grouped GEMM, a convolution, or a filtered log."""
    if words[0] in TYPES and not words[0].startswith("grouped"):
        return _parse_gemm(words, native)
    if words[0] == "grouped_conv_fwd":
        return _parse_conv([values.integer("argument", word) for word in words[1:]], native)
    if words[0] != "grouped_gemm" or len(words) < 13:
        raise RowError(f"ckProfiler's {words[0]} is not read, or its command is cut short")
    rows, *shared = [[values.integer("size", size) for size in word.split(",")] for word in words[7:13]]
    layout = _LAYOUTS[values.integer("layout", words[2]) % 4]
    n, k = shared[0][0], shared[1][0]
    packed = (n, k, k, k if layout == "rcr" else n, n)
    if any(set(sizes) - {size, -1} for sizes, size in zip(shared, packed, strict=True)):
        raise RowError("a grouped GEMM has a problem key only if its groups are packed, and share N and K")
    load = "even" if max(rows) * len(rows) <= 2 * sum(rows) else "skewed"
    fields = {"groups": len(rows), "m": sum(rows), "n": n, "k": k, "layout": layout, "load": load}
    return make_problem("grouped_gemm", {**fields, **input_types(words, native)})


def verifies(words: Sequence[str]) -> bool:
    return words[5 if words[0] == "grouped_conv_fwd" else 3 :][:1] != ["0"]


def _parse_gemm(words: Sequence[str], native: Native) -> Problem:
    names = ["m", "n", "k", "lda", "ldb", "ldc"]
    names += ["stride_a", "stride_b", "stride_c", "batch"] if words[0] == "batched_gemm" else []
    if len(words) < 7 + len(names) or words[2] not in ("0", "1", "2", "3"):
        raise RowError(f"{words[0]}'s command is cut short, or has no such layout")
    sizes = {name: values.integer(name, word) for name, word in zip(names, words[7:], strict=False)}
    if words[0] == "gemm_universal" and sizes["n"] % 8 and not sizes["m"] % 8:
        raise RowError("gemm_universal may have swapped M and N: keep the run's first lines")
    given = {name: size for name, size in sizes.items() if size >= 0}  # -1 is packed
    return make_problem("gemm", {**given, "layout": _LAYOUTS[int(words[2])], **input_types(words, native)})


def _parse_conv(numbers: list[int], native: Native) -> Problem:
    rank = numbers[7] if len(numbers) > 7 else 0
    if rank not in (1, 2, 3) or len(numbers) != 12 + 6 * rank:
        raise RowError("grouped_conv_fwd's command has the wrong number of arguments")
    groups, n, k, c, *window = numbers[8:]
    filters, sizes, strides, dilations, left, right = (window[i : i + rank] for i in range(0, 6 * rank, rank))
    layouts = _CONV_LAYOUTS.get(numbers[1] or int(groups == 1))
    if left != right or layouts is None:
        raise RowError("uneven padding and layouts with the groups outermost have no problem key")
    fields: dict[str, Any] = {"n": n, "c": c * groups, "k": k * groups, "groups": groups, "dims": rank}
    fields |= zip(("layout", "filter_layout", "out_layout"), layouts, strict=True)
    parts = {"": sizes, "filter_": filters, "stride_": strides, "dilation_": dilations, "pad_": left}
    for prefix, part in parts.items():
        fields |= zip([prefix + axis for axis in "dhw"[-rank:]], part, strict=True)
    return make_problem("conv", {**fields, "dtype": _types("grouped_conv_fwd", numbers[0], native)["dtype"]})
