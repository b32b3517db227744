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
from .terminal import print_table, tell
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
        tell("warning: this machine is busy, which slows PyTorch's threads more than ours")
    providers = installed_providers([OWN_LIBRARY, VENDOR_LIBRARY])
    contests = []
    with Tuner(local, CodeCache(bundles or ()), providers, probe_all=False) as tuner:
        print(f"{local.device.name}, {tuner.toolchain}, protocol {PROTOCOL}", flush=True)
        for done, problem in enumerate(workload, 1):
            try:
                contests.append(contest(tuner, problem, exhaustive))
            except (DeviceBusy, NodeFault):
                raise
            except TilepickError as error:
                tell(f"skipped: {error}")
                continue
            last = contests[-1]
            tell(f"[{done}/{len(workload)}] {problem}: {_cell(last.ours_us)} us, vendor {_cell(last.vendor_us)}")
            for failure in last.failures:
                tell(f"  {failure.outcome}: {failure.instance.name}: {failure.detail[:200]}")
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
    print(f"ceilings: {ceilings.bytes_per_us / 1e3:.0f} GB/s, {', '.join(rates)}\n")
    rows = []
    for each in contests:
        times = map(_cell, (each.ours_us, each.vendor_us, ceilings.floor_us(each.problem)))
        rows.append([each.problem.key, *times, _cell(each.speedup, "x"), each.ours.instance.name if each.ours else "-"])
    numbers = ("ours us", "vendor us", "floor us", "speed")
    print_table(("problem", *numbers, "winner"), rows, numbers)
    print()
    rows = [
        [mean.group, str(mean.count), *(_cell(x, "x") for x in (mean.speedup, mean.worst_speedup, mean.over_floor))]
        for mean in summarise(contests, ceilings)
    ]
    numbers = ("problems", "speed", "worst", "over floor")
    print_table(("geometric means", *numbers), rows, numbers)
    if not any(each.vendor for each in contests):
        print("\nNo vendor times: they need a PyTorch that is built for this device and has the operation.")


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
