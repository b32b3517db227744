"""The tables of tuned ranges, as `tune` and `select` print them."""

from collections.abc import Mapping, Sequence
from typing import Any

from ..client.backend import Backend
from ..dispatcher.intervals import Interval, table_of, tables_for
from ..dispatcher.records import LIVE, write_problem
from ..dispatcher.results import rounded
from ..dispatcher.selection import Alternative, Constraints
from ..kernels.device import parse_device
from ..kernels.ranges import ProblemRange
from .answers import instance_label
from .fetching import fetch_snapshot
from .terminal import print_table

Table = Mapping[str, Any]


def fetch_tables(
    service: Backend, device: str, ranges: Sequence[ProblemRange], constraints: Constraints, name: str | None = LIVE
) -> list[Table]:
    """As JSON has them. A range that has not been tuned has no intervals, but names those that it overlaps."""
    if not ranges:
        return []
    snapshot = fetch_snapshot(service, device, name, predicting=False)
    tables: list[Table] = []
    for wanted in ranges:
        timed, intervals, overlaps = [], [], []
        if table := table_of(snapshot, parse_device(device), wanted, constraints):
            timed = [list(sizes) for sizes in table.range.points()]
            for interval in table.intervals(snapshot):
                if _meets(wanted, table.range, interval):
                    winner = interval.winner
                    chosen = Alternative(winner.instance, rounded(winner.time_us)).to_json()
                    intervals.append({**chosen, "evidence": table.evidence(interval, winner)})
        else:
            others = tables_for(snapshot, parse_device(device), wanted.largest, constraints)
            overlaps = [each.range.bounds.key for each in others if each.range.meets(wanted) and each.holds(snapshot)]
        tables.append(
            {
                "device": device,
                "problem": write_problem(wanted),
                "key": wanted.key,
                "timed": timed,
                "intervals": intervals,
                "overlaps": overlaps,
            }
        )
    return tables


def _meets(wanted: ProblemRange, tuned: ProblemRange, interval: Interval) -> bool:
    low, high = wanted.at(min(wanted.points())), wanted.largest
    bounds = zip(tuned.axes, interval.first, interval.last, strict=True)
    return all(first <= getattr(high, name) and getattr(low, name) <= last for name, first, last in bounds)


def show_tables(tables: Sequence[Table]) -> None:
    for table in tables:
        if table["overlaps"]:
            parts = " and ".join(table["overlaps"])
            print(f"{table['key']} on {table['device']} is tuned only in parts, as {parts}; tilepick tune does it all")
            continue
        if not table["intervals"]:
            print(f"{table['key']} on {table['device']} has no results that hold; tilepick tune gives it some")
            continue
        print(f"{table['key']} on {table['device']}, from {len(table['timed'])} timed sizes")
        rows = [
            [
                *(f"{first}..{last}" if first < last else str(last) for first, last in evidence["interval"].values()),
                instance_label(interval["instance"]),
                f"{interval['time_us']:.2f}",
                f"{evidence['gain_over_vendor']:.2f}" if "gain_over_vendor" in evidence else "",
            ]
            for interval in table["intervals"]
            for evidence in [interval["evidence"]]
        ]
        numbers = ["us, at most", "x vendor"]
        print_table([*table["intervals"][0]["evidence"]["interval"], "winner", *numbers], rows, numbers)
