"""The one way to name problems of any operation on a command line."""

import re
from collections import Counter
from pathlib import Path
from typing import Annotated

import typer

from ..kernels.errors import FieldError, TilepickError
from ..kernels.problem import Problem, find_operation, make_problem
from .options import option_group

# Problems in the order given, each with its number of calls.
Workload = Counter[Problem]

DEFAULT_DTYPE = "bf16"
_KEY = re.compile(r"(\w+):(\w+=.*)")


def read_workload(
    sources: Annotated[
        list[str] | None,
        typer.Argument(metavar="[FILE|PROBLEM]...", help="Workload files, or problems such as gemm:m=16,n=64,k=64."),
    ] = None,
    gemm: Annotated[list[str] | None, typer.Option(metavar="MxNxK", help="A GEMM; may be repeated.")] = None,
    dtype: Annotated[str | None, typer.Option(help=f"For problems that name none. Default: {DEFAULT_DTYPE}.")] = None,
    layout: Annotated[str | None, typer.Option(help="For problems that name none: rcr, rrr, crr or ccr.")] = None,
    settings: Annotated[
        list[str] | None,
        typer.Option("--set", metavar="FIELD=VALUE", help="Any other field, such as epilogue=bias+gelu."),
    ] = None,
) -> Workload:
    defaults = _fields(settings or [])
    defaults.update({name: value for name, value in (("dtype", dtype), ("layout", layout)) if value is not None})
    workload = Workload()
    for source in sources or []:
        key = _KEY.fullmatch(source)
        if key:
            workload[_problem(key[1], {**defaults, **_fields(key[2].split(","))})] += 1
        else:
            workload.update(_read_file(Path(source), defaults))
    for shape in gemm or []:
        sizes = re.split(r"[xX]", shape)
        if len(sizes) != 3:
            raise FieldError("gemm", f"{shape[:80]!r} is not MxNxK, such as 16x4096x4096")
        workload[_problem("gemm", {**defaults, **dict(zip("mnk", sizes, strict=True))})] += 1
    return workload


takes_workload = option_group("workload", read_workload)


def require_problems(workload: Workload) -> None:
    if not workload:
        raise TilepickError("no problem given: name a file, --gemm MxNxK, or a problem such as gemm:m=16,n=64,k=64")


def _problem(op: str, fields: dict[str, str]) -> Problem:
    if "dtype" in find_operation(op).model_fields:
        fields.setdefault("dtype", DEFAULT_DTYPE)
    return make_problem(op, fields)


def _fields(pairs: list[str]) -> dict[str, str]:
    fields = {}
    for pair in pairs:
        name, equals, value = pair.partition("=")
        if not equals:
            raise TilepickError(f"{pair[:80]!r} is not FIELD=VALUE")
        fields[name.strip()] = value.strip()
    return fields


def _read_file(path: Path, defaults: dict[str, str]) -> Workload:
    raise TilepickError(f"{path}: not a problem such as gemm:m=16,n=64,k=64")
