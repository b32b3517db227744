"""tilepick coverage."""

import json
from collections.abc import Sequence
from typing import Annotated

import typer

from ..client.backend import Backend
from ..dispatcher.candidates import models_for
from ..dispatcher.coverage import Standing, shares, standings
from ..dispatcher.snapshot import Snapshot
from ..kernels.device import Device, parse_device
from .answers import choose_device
from .connection import takes_service
from .fetching import fetch_misses, fetch_snapshot
from .options import DeviceName, Json
from .terminal import print_table, tell
from .workload import Tunables, takes_tunables


@takes_tunables
@takes_service
def coverage(
    service: Backend,
    workload: Tunables,
    device: DeviceName = None,
    top: Annotated[int, typer.Option(min=0, help="How many problems to list; 0 for all.")] = 20,
    as_json: Json = False,
) -> None:
    """Show what a workload has results for, and rank what is unmeasured or stale by the GPU time at stake.

    With no workload, it ranks the misses that the service has counted. It needs no GPU, and queues nothing.
    """
    name = choose_device(device)
    # A fit takes seconds, and would sharpen the estimates but hardly change their order.
    snapshot = fetch_snapshot(service, name, predicting=False)
    ranked = standings(snapshot, parse_device(name), workload or fetch_misses(service, name))
    if unfitted := _unfitted(snapshot, parse_device(name), ranked):
        tell(
            f"the predictor of {', '.join(unfitted)} is not fitted yet, so untimed problems have rough estimates. "
            "The service fits it, or else the first tilepick select of such a problem"
        )
    by_source = shares(ranked)
    if as_json:
        problems = [{**standing._asdict(), "problem": standing.problem.key} for standing in ranked]
        print(json.dumps({"device": name, "sources": by_source, "problems": problems}, indent=2))
        return
    total_us = sum(share["time_us"] for share in by_source.values())
    print(f"{len(ranked):,} problems on {name}, about {total_us / 1000:,.3f} ms of GPU time")
    numbers = ("problems", "calls", "share of time")
    rows = [
        (source, f"{share['problems']:,}", f"{share['calls']:,}", f"{share['time_us'] / total_us:.1%}")
        for source, share in by_source.items()
    ]
    print_table(("answer", *numbers), rows, numbers)
    _show_gaps([standing for standing in ranked if standing.is_miss], top)


def _unfitted(snapshot: Snapshot, device: Device, ranked: Sequence[Standing]) -> list[str]:
    """The operations that have results to learn from, and problems that a fit would answer better."""
    guessed = {each.problem.op for each in ranked if each.source in ("default", "none")}
    held = {op for name in snapshot.tables_of(device) for op in snapshot.table(name).counts}
    return sorted(op for op in guessed & held if not any(model.fitted for _, model in models_for(snapshot, device, op)))


def _show_gaps(gaps: Sequence[Standing], top: int) -> None:
    if not gaps:
        print("\nNothing is unmeasured or stale.")
        return
    print(f"\nWorth tuning next ({len(gaps):,}):")
    numbers = ("at stake, us", "calls", "us a call")
    rows = [
        (gap.source, f"{gap.stake_us:,.1f}", f"{gap.calls:,}", f"{gap.time_us:,.1f}", gap.problem.key)
        for gap in gaps[: top or None]
    ]
    print_table(("answer", *numbers, "problem"), rows, numbers)
    print("Times are estimates, except stale ones. At stake: calls x time x the gain expected from tuning.")
