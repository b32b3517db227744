"""tilepick instances"""

import json
from collections.abc import Iterable, Mapping
from typing import Annotated, Any

import typer

from ..kernels.bundle import choose_kernels
from ..kernels.cache import CodeCache
from ..kernels.errors import TilepickError
from ..kernels.problem import Problem
from ..kernels.reflection import describe_kernel, filter_kernels
from ..kernels.targets import Target
from .answers import choose_device
from .options import Bundles, Json
from .specialisations import (
    TARGET_HELP,
    Operations,
    Selection,
    names_problems,
    read_target,
    selected_problems,
    takes_selection,
)

Description = Mapping[str, Any]


@takes_selection
def instances(
    selection: Selection,
    target: Annotated[str | None, typer.Option(help=f"{TARGET_HELP} Default: this machine's.")] = None,
    op: Operations = None,
    where: Annotated[
        list[str] | None,
        typer.Option(metavar="CONDITION", help="Such as 'block_m>=128' or atom=mfma16; may be repeated."),
    ] = None,
    name: Annotated[str | None, typer.Option(help="An id, a name, or a part of a name.")] = None,
    supported: Annotated[
        bool, typer.Option("--supported", help="Leave out those that cannot run the problem.")
    ] = False,
    resources: Annotated[
        bool, typer.Option("--resources", help="Compile what is missing, to show registers, LDS and occupancy.")
    ] = False,
    bundles: Bundles = None,
    as_json: Json = False,
) -> None:
    """List our instances with their traits. Given problems, say which instances cannot run them, and why.

    With no problem: each operation's plain form, in bf16 unless --dtype, --layout or --set say otherwise.
    A single match is described in full.
    """
    chosen = read_target(target or choose_device(None))
    problems = selected_problems(selection, op)
    matching = {kernel.id for kernel in filter_kernels(choose_kernels(problems, chosen), where or (), name)}
    judged = names_problems(selection)
    rows = [
        (kernel, problem if judged else None)
        for problem in problems
        for kernel in problem.kernels(chosen)
        if kernel.id in matching and not (judged and supported and kernel.rejects(problem))
    ]
    single = len(rows) == 1
    cache = CodeCache(bundles or ())
    codes = cache.get_all(
        kernel.program for kernel, _ in rows if resources or (single and cache.offers(kernel.program))
    )
    # One at a time, since a workload times its instances can be millions.
    descriptions = (describe_kernel(kernel, problem, codes.get(kernel.program.id)) for kernel, problem in rows)
    if as_json:
        _show_json(descriptions)
    elif not rows:
        raise TilepickError(
            f"{chosen.arch} has no instance that matches{_left_out(problems, chosen, where or (), name)}"
        )
    elif single:
        _show_one(next(descriptions))
    else:
        _show_list(descriptions, max(len(kernel.name) for kernel, _ in rows))


def _left_out(problems: Iterable[Problem], target: Target, where: Iterable[str], name: str | None) -> str:
    """The configurations that would have matched, each with the rule of its family that it breaks."""
    considered = [kernel for spec in dict.fromkeys(p.specialisation for p in problems) for kernel in spec.space(target)]
    broken = [kernel for kernel in filter_kernels(considered, where, name) if kernel.broken_rule]
    return "".join(f"\n  {kernel.name} breaks the rule: {kernel.broken_rule}" for kernel in broken[:20])


def _show_json(descriptions: Iterable[Description]) -> None:
    """An array, with one instance a line."""
    print("[", end="")
    for at, description in enumerate(descriptions):
        print(",\n" if at else "\n", json.dumps(description), end="")
    print("\n]")


def _verdict(description: Description) -> str:
    if not description["supported"]:
        return f"no: {description['reason']}"
    return f"yes, with {size:,} bytes of workspace" if (size := description["workspace_bytes"]) else "yes"


def _show_one(description: Description) -> None:
    facts = [(name, description[name]) for name in ("name", "id", "target", "op")]
    facts += [*description["specialisation"].items(), *description["traits"].items()]
    if "problem" in description:
        facts.append((f"runs {description['problem']}", _verdict(description)))
    for entry in description["resources"] or ():
        facts.append(("kernel", entry["symbol"]))
        facts += [(f"  {name}", value) for name, value in entry.items() if name != "symbol" and value is not None]
    for name, value in facts:
        print(f"{name:<20} {value}")


def _show_list(descriptions: Iterable[Description], width: int) -> None:
    """One line an instance, whose name spells out its traits."""
    numbers = ("registers", "shared_bytes", "scratch_bytes", "blocks_per_unit")
    heading = None
    for description in descriptions:
        cells = {"id": description["id"], "name": description["name"].ljust(width)}
        if entries := description["resources"]:
            main = max(entries, key=lambda entry: entry["shared_bytes"])
            cells |= {name: str(main[name]).rjust(len(name)) for name in numbers}
        if "problem" in description:
            cells[f"runs {description['problem']}"] = _verdict(description)
        if list(cells) != heading:
            heading = list(cells)
            print("  ".join(name.ljust(len(cell)) for name, cell in cells.items()).rstrip())
        print("  ".join(cells.values()).rstrip())
