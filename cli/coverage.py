"""tilepick coverage."""

import json
from collections.abc import Mapping
from typing import Annotated

import typer
from rich.table import Column, Table

from ..client.backend import Backend
from ..dispatcher.coverage import shares, standings
from ..dispatcher.snapshot import Snapshot
from ..dispatcher.storage import load_snapshot
from ..kernels.device import parse_device
from ..kernels.errors import TilepickError
from ..kernels.problem import Problem
from .answers import choose_device
from .connection import takes_service
from .options import DeviceName, Json
from .terminal import plain_console
from .workload import Workload, takes_workload

_PAGE = 1000


@takes_workload
@takes_service
def coverage(
    service: Backend,
    workload: Workload,
    device: DeviceName = None,
    top: Annotated[int, typer.Option(min=0, help="How many problems to list; 0 for all.")] = 20,
    as_json: Json = False,
) -> None:
    """Show what a workload has results for, and rank what is unmeasured or stale by the GPU time at stake.

    With no workload, it ranks the misses that the service has counted. It needs no GPU, and queues nothing.
    """
    name = choose_device(device)
    ranked = standings(live_snapshot(service, name), parse_device(name), demand(service, name, workload))
    by_source = shares(ranked)
    if as_json:
        problems = [{**standing._asdict(), "problem": standing.problem.key} for standing in ranked]
        print(json.dumps({"device": name, "sources": by_source, "problems": problems}, indent=2))
        return
    console = plain_console()
    total_us = sum(share["time_us"] for share in by_source.values())
    console.print(f"{len(ranked):,} problems on {name}, about {total_us / 1000:,.3f} ms of GPU time")
    summary = _table("answer", "problems", "calls", "share of time")
    for source, share in by_source.items():
        summary.add_row(source, f"{share['problems']:,}", f"{share['calls']:,}", f"{share['time_us'] / total_us:.1%}")
    console.print(summary)
    gaps = [standing for standing in ranked if standing.is_miss]
    console.print(f"\nWorth tuning next ({len(gaps):,}):" if gaps else "\nNothing is unmeasured or stale.")
    if gaps:
        table = _table("answer", "at stake, us", "calls", "us a call")
        table.add_column("problem", overflow="fold")
        for gap in gaps[: top or None]:
            table.add_row(gap.source, f"{gap.stake_us:,.1f}", f"{gap.calls:,}", f"{gap.time_us:,.1f}", gap.problem.key)
        console.print(table)
        console.print("Times are estimates, except stale ones. At stake: calls x time x the gain expected from tuning.")


def live_snapshot(service: Backend, device: str, *, predicting: bool = True) -> Snapshot:
    served = service.snapshot(device, "live", predicting=predicting)
    assert served is not None
    return load_snapshot(served.content)


def demand(service: Backend, device: str, workload: Workload) -> Mapping[Problem, int]:
    if workload:
        return workload
    calls = Workload()
    name = parse_device(device).name
    total = sum(each.queued + each.running + each.done + each.parked for each in service.queue() if each.device == name)
    for offset in range(0, total, _PAGE):
        jobs = service.list_jobs(device, offset=offset, limit=_PAGE)
        calls.update({job.problem: max(job.calls, 1) for job in jobs if job.state != "done"})
    if calls:
        return calls
    raise TilepickError(f"no problem given, and no miss on {device} is queued: name a workload file, or --gemm MxNxK")


def _table(first: str, *numbers: str) -> Table:
    return Table(first, *(Column(name, justify="right", no_wrap=True) for name in numbers), box=None)
