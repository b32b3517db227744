"""tilepick snapshots, and tilepick regressions"""

from pathlib import Path
from typing import Annotated

import typer

from ..client.backend import Backend
from ..dispatcher.comparisons import Comparison, Winner
from ..dispatcher.records import LIVE
from ..kernels.files import write_whole
from .answers import choose_device
from .connection import takes_service
from .listing import print_values, show
from .options import DeviceName, Json

app = typer.Typer(help="Keep, compare, promote and delete named snapshots.", rich_markup_mode=None)

Limit = Annotated[int, typer.Option(min=0, max=10_000, help="How many changes to list, the worst first.")]
Check = Annotated[bool, typer.Option("--check", help="Exit with status 1 if any problem is slower.")]


@app.command()
@takes_service
def create(service: Backend, name: str) -> None:
    """Keep the current results and models under a name, never to change."""
    print(f"Kept {service.create_snapshot(name).measurements:,} measurements as {name}.")


@app.command("list")
@takes_service
def list_(service: Backend, as_json: Json = False) -> None:
    """List the snapshots."""
    show(service.snapshots(), ["name", "created", "measurements", "promoted"], as_json, "There are no snapshots.")


@app.command()
@takes_service
def delete(service: Backend, name: str) -> None:
    """Delete a snapshot that is not being served. Dispatchers that follow it keep their answers, but get no bars."""
    service.delete_snapshot(name)
    print(f"Deleted {name}.")


@app.command()
@takes_service
def promote(service: Backend, name: str) -> None:
    """Answer from this snapshot wherever a request names none. `live` follows the results again."""
    print(f"Serving {service.promote(name).name}.")


@app.command()
@takes_service
def rollback(service: Backend) -> None:
    """Undo the last promotion."""
    print(f"Serving {service.roll_back().name}.")


@app.command()
@takes_service
def save(
    service: Backend,
    out: Path,
    device: Annotated[
        str | None, typer.Option(help="Whose questions it is to answer. Default: this machine's.")
    ] = None,
    name: Annotated[str | None, typer.Option(help="Default: the one that is served.")] = None,
) -> None:
    """Write a snapshot to a file, for Dispatcher.load."""
    served = service.snapshot(chosen := choose_device(device), name)
    assert served is not None
    write_whole(out, served.content)
    print(f"Wrote {out} for {chosen}.")


@app.command()
@takes_service
def compare(
    service: Backend,
    before: str,
    after: Annotated[str, typer.Argument()] = LIVE,
    device: DeviceName = None,
    limit: Limit = 30,
    check: Check = False,
    as_json: Json = False,
) -> None:
    """Show how each problem's best result differs between two snapshots."""
    _report(service.compare_snapshots(before, after, device, limit), before, after, check, as_json)


@takes_service
def regressions(
    service: Backend,
    before: str,
    after: str,
    device: DeviceName = None,
    limit: Limit = 30,
    check: Check = False,
    as_json: Json = False,
) -> None:
    """Show how each problem's best result differs between two toolchains."""
    _report(service.compare_toolchains(before, after, device, limit), before, after, check, as_json)


def _report(comparison: Comparison, before: str, after: str, check: bool, as_json: bool) -> None:
    def cells(winner: Winner | None) -> list[object]:
        return [winner.name, winner.time_us] if winner else [None, None]

    if as_json:
        print(comparison.model_dump_json(indent=2))
    else:
        if comparison.changes:
            rows = [[c.device, c.problem, *cells(c.before), *cells(c.after), c.speedup] for c in comparison.changes]
            print_values(["device", "problem", "before", "us", "after", "us", "speedup"], rows)
        print(
            f"{comparison.problems:,} problems: {comparison.slower:,} slower, {comparison.faster:,} faster, "
            f"{comparison.switched:,} with another winner; "
            f"{comparison.only_before:,} only in {before}, {comparison.only_after:,} only in {after}."
        )
        if comparison.speedup is not None:
            print(f"Geometric mean speedup: {comparison.speedup:.3f}x.")
    if check and comparison.slower:
        raise typer.Exit(1)
