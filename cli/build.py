"""tilepick build"""

from pathlib import Path
from typing import Annotated

import typer

from ..kernels.bundle import build_bundle, choose_kernels
from ..kernels.cache import CodeCache
from ..kernels.dtypes import DTYPES
from ..kernels.errors import FieldError, TilepickError
from ..kernels.targets import Target
from .connection import connect, has_results
from .options import Db, Token, Url
from .specialisations import TARGET_HELP, Operations, Selection, read_target, selected_problems, takes_selection
from .terminal import progress_bar


@takes_selection
def build(
    selection: Selection,
    target: Annotated[str, typer.Option(help=TARGET_HELP)],
    out: Annotated[
        Path | None, typer.Option(file_okay=False, help="The bundle's folder. An earlier bundle is replaced.")
    ] = None,
    op: Operations = None,
    without: Annotated[
        list[str] | None, typer.Option(metavar="FAMILY|DTYPE", help="Leave these out; may be repeated.")
    ] = None,
    limit: Annotated[
        int | None, typer.Option(min=1, help="At most this many instances, spread over the space.")
    ] = None,
    jobs: Annotated[int | None, typer.Option(min=1, help="Compilers at once. Default: one a core.")] = None,
    url: Url = None,
    token: Token = None,
    db: Db = None,
) -> None:
    """Precompile the instances that a workload needs, and carry earlier results into this release, with no GPU.

    Without --out it does only the second. Results whose code and launch are the same stay measured.
    With no workload: each operation's plain form, in bf16 unless --dtype, --layout or --set say otherwise.
    """
    chosen = read_target(target)
    if out is None:
        if not has_results(url, db):
            raise FieldError("out", "name the bundle's folder; there is no database with results to carry over")
        count = _carry(chosen, url, token, db, jobs)
        typer.echo(f"Compared {count:,} instances for {chosen.arch} with the code that was measured.")
        return
    problems = selected_problems(selection, op)
    families = {kernel.family for problem in problems for kernel in problem.kernels(chosen)} if without else set()
    for name in without or ():
        if name not in families and name not in DTYPES:
            raise FieldError("without", f"{name[:40]!r} is no dtype, nor a family here: {', '.join(sorted(families))}")
    kernels = choose_kernels(problems, chosen, without or (), limit)
    if not kernels:
        raise TilepickError(f"nothing to build: {chosen.arch} has no instances for this selection")
    with progress_bar("compiling") as advance:
        built = build_bundle(kernels, chosen, out, CodeCache(), jobs, advance)
    manifest = built.manifest
    typer.echo(f"{out}: {len(manifest.instances)} instances for {manifest.target}, by {manifest.toolchain}")
    try:
        if has_results(url, db):
            _carry(chosen, url, token, db, jobs)
    except TilepickError as trouble:
        typer.echo(f"the bundle is written, but no results were carried over: {trouble}", err=True)
    for kernel, error in built.failures:
        typer.echo(f"left out {kernel.name}: {str(error)[:400]}", err=True)
    if built.failures:
        raise TilepickError(f"{len(built.failures)} instances did not compile; the bundle holds the others")


def _carry(target: Target, url: str | None, token: str | None, db: str | None, jobs: int | None) -> int:
    from .carrying import carry_results

    with connect(url, token, db) as service:
        return carry_results(service, target, CodeCache(), jobs=jobs)
