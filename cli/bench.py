"""tilepick bench"""

import csv
import os
import tempfile
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from statistics import geometric_mean
from typing import Annotated, TextIO

import typer

from ..client.backend import Backend
from ..dispatcher.selection import VENDOR_LIBRARY
from ..kernels.cache import CodeCache
from ..kernels.errors import TilepickError
from ..kernels.files import replacing
from ..kernels.instance import OWN_LIBRARY
from ..kernels.runtimes import local_devices
from ..profiler.bench import Ceilings, Contest, contest, measure_ceilings, summarise
from ..profiler.errors import DeviceBusy, NodeFault
from ..profiler.providers import installed_providers
from ..profiler.suite import standard_suite
from ..profiler.timing import PROTOCOL
from ..profiler.tuner import Tuner
from .connection import connect
from .options import Bundles, DeviceName
from .terminal import print_table, tell
from .workload import Workload, takes_workload


@takes_workload
def bench(
    workload: Workload,
    device: DeviceName = None,
    bundles: Bundles = None,
    exhaustive: Annotated[
        bool, typer.Option("--exhaustive", help="Time every instance, not only the search's.")
    ] = False,
    csv_path: Annotated[Path | None, typer.Option("--csv", dir_okay=False, help="Also write the rows here.")] = None,
    export: Annotated[
        Path | None,
        typer.Option(
            dir_okay=False, help="Write every measurement here, for `tilepick import`. The suite always does."
        ),
    ] = None,
) -> None:
    """Tune each problem on this machine, and show our winner beside PyTorch's default and the floor.

    With no problem it runs the standard suite. The floor is the longer of the least memory traffic and the arithmetic,
    at the best rates measured in this run. Your database is not touched.
    """
    if csv_path:
        csv_path.open("a").close()  # a bad path should not cost the run
    local = local_devices(device)[0]
    standard, start_s = not workload, time.monotonic()
    if standard:
        workload = Workload(standard_suite(local.device.target))
        export = export or Path(f"{local.device.name}-{time.strftime('%Y%m%d-%H%M%S')}.export")
    if local.device.target.platform == "host" and os.getloadavg()[0] > local.device.units:
        tell("warning: this machine is busy, which slows PyTorch's threads more than ours")
    providers = installed_providers([OWN_LIBRARY, VENDOR_LIBRARY])
    contests = []
    with ExitStack() as stack:
        tuner = stack.enter_context(Tuner(local, CodeCache(bundles or ()), providers, probe_all=False))
        database = stack.enter_context(_exported(export)) if export else None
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
            if database:
                database.add(last.results, "bench")
            tell(f"[{done}/{len(workload)}] {problem}: {_cell(last.ours_us)} us, vendor {_cell(last.vendor_us)}")
            for failure in last.failures:
                tell(f"  {failure.outcome}: {failure.instance.name}: {failure.detail[:200]}")
        if not contests:
            raise TilepickError("no problem could be timed")
        ceilings = measure_ceilings(tuner, contests)
    _show(contests, ceilings, by_group=not standard)
    if export:
        print(f"\nTook {time.monotonic() - start_s:.0f} s. Every measurement is in {export}, for `tilepick import`.")
    if csv_path:
        with csv_path.open("w", newline="", encoding="utf-8") as file:
            _write(file, contests, ceilings)
    if missing := len(workload) - sum(each.ours is not None for each in contests):
        raise TilepickError(f"{missing} of {len(workload)} problems have no time of ours")


@contextmanager
def _exported(path: Path) -> Iterator[Backend]:
    """An empty database, which is written out even if the run is cut short."""
    path.open("a").close()  # a bad path should not cost the run
    with tempfile.TemporaryDirectory() as folder, connect(None, None, f"sqlite:///{folder}/bench.db") as database:
        try:
            yield database
        finally:
            if database.devices():
                with replacing(path) as draft, draft.open("wb") as file:
                    database.export_database(file)
            elif not path.stat().st_size:
                path.unlink()


def _cell(value: float | None, unit: str = "") -> str:
    return f"{value:.2f}{unit}" if value else "-"


def _show(contests: Sequence[Contest], ceilings: Ceilings, by_group: bool) -> None:
    rates = [f"{dtype} {rate / 1e6:.3g} TFLOP/s" for dtype, rate in ceilings.flops_per_us.items()]
    print(f"ceilings: {ceilings.bytes_per_us / 1e3:.0f} GB/s, {', '.join(rates)}\n")
    rows = []
    for each in contests:
        times = map(_cell, (each.ours_us, each.vendor_us, ceilings.floor_us(each.problem)))
        rows.append([each.problem.key, *times, _cell(each.speedup, "x"), each.ours.instance.name if each.ours else "-"])
    numbers = ("ours us", "vendor us", "floor us", "speed")
    print_table(("problem", *numbers, "winner"), rows, numbers)
    if by_group:
        _show_means(contests, ceilings)
    elif speedups := [each.speedup for each in contests if each.speedup]:
        mean, worst = geometric_mean(speedups), min(speedups)
        print(
            f"\nOn the {len(speedups)} problems that both ran, the mean speed is {mean:.2f}x, the worst {worst:.2f}x."
        )
    if not any(each.vendor for each in contests):
        print("\nNo vendor times: they need a PyTorch that is built for this device and has the operation.")


def _show_means(contests: Sequence[Contest], ceilings: Ceilings) -> None:
    print()
    rows = [
        [mean.group, str(mean.count), *(_cell(x, "x") for x in (mean.speedup, mean.worst_speedup, mean.over_floor))]
        for mean in summarise(contests, ceilings)
    ]
    numbers = ("problems", "speed", "worst", "over floor")
    print_table(("geometric means", *numbers), rows, numbers)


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
