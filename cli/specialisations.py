"""Naming compiled code on a command line: a target, and the problems whose instances are meant."""

from functools import wraps
from typing import Annotated, Any

import typer

from ..kernels.device import parse_device
from ..kernels.errors import FieldError, TilepickError
from ..kernels.problem import Problem, find_operation, operations
from ..kernels.targets import Target, find_target
from .options import option_group
from .terminal import tell
from .workload import read_workload

TARGET_HELP = "An architecture such as gfx942 or sm90, a device's name, or cpu."
Operations = Annotated[list[str] | None, typer.Option("--op", help="Only this operation; may be repeated.")]

Selection = dict[str, Any]


@wraps(read_workload)
def _unread(**options: Any) -> Selection:
    """The workload's options as given, since --dtype and the like also apply when no problem is named."""
    return options


takes_selection = option_group("selection", _unread)


def names_problems(selection: Selection) -> bool:
    return bool(selection["sources"] or selection["gemm"])


def selected_problems(selection: Selection, ops: list[str] | None) -> list[Problem]:
    """Those that were named, or else the plain form of each operation that takes the options."""
    named = read_workload(**selection) if names_problems(selection) else None  # which may define operations
    kinds = [find_operation(name) for name in ops or operations()]
    if named is not None:
        return [problem for problem in named if type(problem) in kinds]
    problems: list[Problem] = []
    refusals = []
    for kind in kinds:
        plain: Selection = selection | {"sources": [_plain_key(kind)]}
        try:
            problems += read_workload(**plain)
        except FieldError as error:
            if ops:
                raise
            refusals.append(f"{kind.op} ({error})")
    if not problems:
        raise TilepickError(f"no operation takes these options: {'; '.join(refusals)}")
    for refusal in refusals:
        tell(f"left out {refusal}")
    return problems


def read_target(name: str) -> Target:
    return parse_device(name).target if name == "cpu" or "-" in name else find_target(name)


def _plain_key(kind: type[Problem]) -> str:
    fields = kind.examples()[0].fields
    return f"{kind.op}:" + ",".join(f"{name}={value}" for name, value in fields.items() if name != "dtype")
