"""tilepick build"""

from functools import wraps
from pathlib import Path
from typing import Annotated, Any

import typer
from rich.console import Console
from rich.progress import MofNCompleteColumn, Progress

from ..kernels.bundle import build_bundle, choose_kernels
from ..kernels.cache import CodeCache
from ..kernels.device import parse_device
from ..kernels.dtypes import DTYPES
from ..kernels.errors import FieldError, TilepickError
from ..kernels.problem import Problem, find_operation, operations
from ..kernels.targets import find_target
from .options import option_group
from .workload import read_workload


@wraps(read_workload)
def _unread(**options: Any) -> dict[str, Any]:
    """The workload's options as given, since --dtype and the like also apply when no problem is named."""
    return options


def _plain_key(kind: type[Problem]) -> str:
    fields = kind.examples()[0].fields
    return f"{kind.op}:" + ",".join(f"{name}={value}" for name, value in fields.items() if name != "dtype")


@option_group("selection", _unread)
def build(
    selection: dict[str, Any],
    target: Annotated[str, typer.Option(help="An architecture such as gfx942 or sm90, a device's name, or cpu.")],
    out: Annotated[Path, typer.Option(file_okay=False, help="The bundle's folder. An earlier bundle is replaced.")],
    op: Annotated[list[str] | None, typer.Option(help="Only this operation; may be repeated.")] = None,
    without: Annotated[
        list[str] | None, typer.Option(metavar="FAMILY|DTYPE", help="Leave these out; may be repeated.")
    ] = None,
    limit: Annotated[
        int | None, typer.Option(min=1, help="At most this many instances, spread over the space.")
    ] = None,
    jobs: Annotated[int | None, typer.Option(min=1, help="Compilers at once. Default: one a core.")] = None,
) -> None:
    """Precompile the instances that a workload needs, with no GPU.

    With no workload: each operation's plain form, in bf16 unless --dtype, --layout or --set say otherwise.
    """
    chosen = parse_device(target).target if target == "cpu" or "-" in target else find_target(target)
    kinds = [find_operation(name) for name in op or operations()]
    if not (selection["sources"] or selection["gemm"]):
        selection["sources"] = [_plain_key(kind) for kind in kinds]
    problems = [problem for problem in read_workload(**selection) if type(problem) in kinds]
    families = {kernel.family for problem in problems for kernel in problem.kernels(chosen)} if without else set()
    for name in without or ():
        if name not in families and name not in DTYPES:
            raise FieldError("without", f"{name[:40]!r} is no dtype, nor a family here: {', '.join(sorted(families))}")
    kernels = choose_kernels(problems, chosen, without or (), limit)
    if not kernels:
        raise TilepickError(f"nothing to build: {chosen.arch} has no instances for this selection")
    console = Console(stderr=True)
    columns = (*Progress.get_default_columns(), MofNCompleteColumn())
    with Progress(*columns, console=console, transient=True, disable=not console.is_terminal) as bar:
        task = bar.add_task("compiling", total=None)
        built = build_bundle(
            kernels, chosen, out, CodeCache(), jobs, lambda done, total: bar.update(task, completed=done, total=total)
        )
    manifest = built.manifest
    typer.echo(f"{out}: {len(manifest.instances)} instances for {manifest.target}, by {manifest.toolchain}")
    for kernel, error in built.failures:
        typer.echo(f"left out {kernel.name}: {str(error)[:400]}", err=True)
    if built.failures:
        raise TilepickError(f"{len(built.failures)} instances did not compile; the bundle holds the others")
