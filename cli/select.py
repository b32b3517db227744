"""tilepick select: the answer that a caller would get."""

import json
from typing import Annotated

import typer

from ..client.backend import Backend
from ..dispatcher.records import Filters
from ..kernels.errors import TilepickError
from ..kernels.problem import Problem
from ..kernels.ranges import ProblemRange
from .answers import choose_device, describe
from .connection import takes_service
from .options import DeviceName, Json
from .terminal import printable
from .workload import Tunables, require_problems, takes_tunables

EXPLAINED_RANKS = 10


@takes_tunables
@takes_service
def select(
    workload: Tunables,
    service: Backend,
    device: DeviceName = None,
    library: Annotated[list[str] | None, typer.Option(help="Only this library's instances; may be repeated.")] = None,
    toolchain: Annotated[str | None, typer.Option(help="The caller's. Default: the device's current one.")] = None,
    deterministic: Annotated[bool, typer.Option("--deterministic", help="Only instances known to be.")] = False,
    max_workspace: Annotated[int | None, typer.Option(min=0, help="In bytes.")] = None,
    top: Annotated[int | None, typer.Option(min=1, help="The winner and its alternatives, in all.")] = None,
    snapshot: Annotated[str | None, typer.Option(help="A named snapshot, or live.")] = None,
    explain: Annotated[bool, typer.Option("--explain", help="Show the ranking, failures and evidence.")] = False,
    as_json: Json = False,
) -> None:
    """Show the best instance for each problem, on this machine's device unless --device names another.

    A problem that has not been measured gets a prediction, and is queued for tuning. A range shows its table.
    """
    require_problems(workload)
    filters = Filters(
        library=tuple(library or ()),
        toolchain=toolchain,
        deterministic=deterministic,
        max_workspace=max_workspace,
        top=top or (EXPLAINED_RANKS if explain else Filters().top),
        snapshot=snapshot,
    )
    device = choose_device(device)
    if ranges := [each for each in workload if isinstance(each, ProblemRange)]:
        _show_ranges(service, device, ranges, filters, as_json)
    problems = [each for each in workload if isinstance(each, Problem)]
    answers = service.select(device, problems, filters)
    for problem, answer in zip(problems, answers, strict=True):
        if as_json:
            print(json.dumps(answer))
        elif answer["instance"] is not None and explain:
            from .explanation import show_explanation

            show_explanation(service, device, problem, answer)
        elif answer["instance"] is not None:
            print(describe(problem, device, answer))
    if missing := [answer["detail"] for answer in answers if answer["instance"] is None]:
        others = f" (and {len(missing) - 1} more problems)" if len(missing) > 1 else ""
        raise TilepickError(printable(missing[0]) + others)


def _show_ranges(service: Backend, device: str, ranges: list[ProblemRange], filters: Filters, as_json: bool) -> None:
    from ..dispatcher.selection import Constraints
    from .ranges import fetch_tables, show_tables

    tables = fetch_tables(service, device, ranges, Constraints.of(filters), filters.snapshot)
    if as_json:
        print(*map(json.dumps, tables), sep="\n")
    else:
        show_tables(tables)
