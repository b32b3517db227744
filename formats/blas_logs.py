"""hipblaslt-bench and rocblas-bench commands, and the two libraries' profile logs."""

import re
from collections.abc import Iterator, Mapping

from ..kernels.problem import Problem, make_problem
from . import values
from .blas import from_arguments
from .commands import command_options, profile_entry
from .format import Call, LogLine, call
from .report import RowError
from .source import Source

_NAMES = {
    "r": "precision", "f": "function", "sizem": "m", "sizen": "n", "sizek": "k", "batch": "batch_count",
    "transposea": "transa", "transposeb": "transb", "swizzlea": "swizzle_a", "swizzleb": "swizzle_b",
}  # fmt: skip
_GEMM = re.compile(r"(?:rocblas_)?([hsdcz]?)gemm(_strided)?(_batched)?(_ex3?)?(_64)?|matmul")
_PRECISIONS = {"h": "f16_r", "s": "f32_r", "d": "f64_r", "c": "f32_c", "z": "f64_c"}


def _problem(source: Source, arguments: Mapping[str, str], default_type: str) -> Problem:
    function = arguments.get("rocblas_function") or arguments.get("function", "matmul")
    match = _GEMM.fullmatch(function)
    if match is None:
        raise RowError(f"{function[:40]} is not a GEMM")
    return from_arguments(arguments, source.native, _PRECISIONS.get(match[1] or "", default_type))


def _command(source: Source, match: re.Match[str]) -> Iterator[Call]:
    options = list(command_options(match.string[match.end() :], _NAMES))
    arguments = dict(options)
    if "yaml" in arguments or "data" in arguments:
        raise RowError("its problems are in another file: give that one")
    if "grouped_gemm" in arguments:
        yield _grouped(source, options), 1
    else:
        yield _problem(source, arguments, "f32_r" if match[1] == "rocblas" else "f16_r"), 1


def _grouped(source: Source, options: list[tuple[str, str]]) -> Problem:
    sizes = {size: [values.integer(size, value) for name, value in options if name == size] for size in "mnk"}
    if len(set(sizes["m"])) != 1 or len(set(sizes["k"])) != 1:
        raise RowError("a grouped GEMM has a problem key only if its groups share m and k")
    shared = {name: value for name, value in options if not name.startswith(("ld", "stride_"))}
    one = _problem(source, {**shared, "n": str(sum(sizes["n"]))}, "f16_r")
    return make_problem("grouped_gemm", {**one.fields, "groups": len(sizes["n"])})


def _profile(source: Source, match: re.Match[str]) -> Iterator[Call]:
    text, closed, _ = match.string[match.start() :].partition("}")
    if not closed:
        raise RowError("the entry is cut short")
    arguments = {_NAMES.get(name, name): value for name, value in profile_entry(text).items()}
    yield call(_problem(source, arguments, "f32_r"), values.integer("call_count", arguments.get("call_count", "1")))


COMMAND = LogLine("bench commands", re.compile(r"(hipblaslt|rocblas)-bench(?:\.exe)?(?=\s+-)"), _command)
PROFILE = LogLine("BLAS profile", re.compile(r"\{\s*(?:rocblas_)?function:"), _profile)
