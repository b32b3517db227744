"""tilepick bench"""

import csv
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, TextIO

import typer

from ..dispatcher.selection import VENDOR_LIBRARY
from ..kernels.cache import CodeCache
from ..kernels.errors import TilepickError
from ..kernels.instance import OWN_LIBRARY
from ..kernels.runtimes import local_devices
from ..profiler.bench import Ceilings, Contest, contest, measure_ceilings, summarise
from ..profiler.errors import DeviceBusy, NodeFault
from ..profiler.providers import installed_providers
from ..profiler.timing import PROTOCOL
from ..profiler.tuner import Tuner
from .options import Bundles, DeviceName
from .workload import Workload, require_problems, takes_workload


@takes_workload
def bench(
    workload: Workload,
    device: DeviceName = None,
    bundles: Bundles = None,
    exhaustive: Annotated[
        bool, typer.Option("--exhaustive", help="Time every instance, not only the search's.")
    ] = False,
    csv_path: Annotated[Path | None, typer.Option("--csv", dir_okay=False, help="Also write the rows here.")] = None,
) -> None:
    """Tune each problem on this machine, and show our winner beside PyTorch's default and the floor.

    The floor is the longer of the least memory traffic and the arithmetic, at the best rates measured in this run.
    Nothing is stored.
    """
    require_problems(workload)
    if csv_path:
        csv_path.open("a").close()  # a bad path should not cost the run
    local = local_devices(device)[0]
    if local.device.target.platform == "host" and os.getloadavg()[0] > local.device.units:
        typer.echo("warning: this machine is busy, which slows PyTorch's threads more than ours", err=True)
    providers = installed_providers([OWN_LIBRARY, VENDOR_LIBRARY])
    contests = []
    with Tuner(local, CodeCache(bundles or ()), providers, probe_all=False) as tuner:
        typer.echo(f"{local.device.name}, {tuner.toolchain}, protocol {PROTOCOL}")
        for done, problem in enumerate(workload, 1):
            try:
                contests.append(contest(tuner, problem, exhaustive))
            except (DeviceBusy, NodeFault):
                raise
            except TilepickError as error:
                typer.echo(f"skipped: {error}", err=True)
                continue
            last = contests[-1]
            typer.echo(
                f"[{done}/{len(workload)}] {problem}: {_cell(last.ours_us)} us, vendor {_cell(last.vendor_us)}",
                err=True,
            )
            for failure in last.failures:
                typer.echo(f"  {failure.outcome}: {failure.instance.name}: {failure.detail[:200]}", err=True)
        if not contests:
            raise TilepickError("no problem could be timed")
        ceilings = measure_ceilings(tuner, contests)
    _show(contests, ceilings)
    if csv_path:
        with csv_path.open("w", newline="", encoding="utf-8") as file:
            _write(file, contests, ceilings)
    if missing := len(workload) - sum(each.ours is not None for each in contests):
        raise TilepickError(f"{missing} of {len(workload)} problems have no time of ours")


def _cell(value: float | None, unit: str = "") -> str:
    return f"{value:.2f}{unit}" if value else "-"


def _show(contests: Sequence[Contest], ceilings: Ceilings) -> None:
    rates = [f"{dtype} {rate / 1e6:.3g} TFLOP/s" for dtype, rate in ceilings.flops_per_us.items()]
    typer.echo(f"ceilings: {ceilings.bytes_per_us / 1e3:.0f} GB/s, {', '.join(rates)}\n")
    width = max(len(each.problem.key) for each in contests)
    typer.echo(f"{'problem':{width}} {'ours us':>10} {'vendor us':>10} {'floor us':>10} {'speed':>7}  winner")
    for each in contests:
        times = " ".join(f"{_cell(us):>10}" for us in (each.ours_us, each.vendor_us, ceilings.floor_us(each.problem)))
        winner = each.ours.instance.name if each.ours else "-"
        typer.echo(f"{each.problem.key:{width}} {times} {_cell(each.speedup, 'x'):>7}  {winner}")
    typer.echo(f"\n{'geometric means':30} {'problems':>8} {'speed':>7} {'worst':>7} {'over floor':>11}")
    for row in summarise(contests, ceilings):
        speeds = f"{_cell(row.speedup, 'x'):>7} {_cell(row.worst_speedup, 'x'):>7}"
        typer.echo(f"{row.group:30} {row.count:8} {speeds} {_cell(row.over_floor, 'x'):>11}")
    if not any(each.vendor for each in contests):
        typer.echo("\nNo vendor times: they need a PyTorch that is built for this device and has the operation.")


def _write(file: TextIO, contests: Sequence[Contest], ceilings: Ceilings) -> None:
    rows = csv.writer(file)
    rows.writerow(
        ["problem", "ours_us", "vendor_us", "floor_us", "speedup", "instance", "device", "toolchain", "protocol"]
    )
    for each in contests:
        figures = (each.ours_us, each.vendor_us, ceilings.floor_us(each.problem), each.speedup)
        run = each.vendor or each.ours
        origin = (run.device, run.toolchain, run.protocol) if run else ("", "", "")
        name = each.ours.instance.name if each.ours else ""
        rows.writerow([each.problem.key, *(figure and round(figure, 3) for figure in figures), name, *origin])
