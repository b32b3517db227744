"""How each problem's best result differs between two snapshots, or between two toolchains."""

from collections.abc import Callable, Iterable
from math import exp, log
from statistics import fmean

from ..dispatcher.comparisons import Change, Comparison, Winner
from ..dispatcher.ranking import rankings
from ..dispatcher.records import read_key
from ..dispatcher.refusals import NotFound
from ..dispatcher.results import rounded
from ..dispatcher.snapshot import Snapshot
from ..kernels.device import Device, parse_device
from ..kernels.problem import Problem

NOISE = 0.02  # a smaller change counts as neither faster nor slower

Side = Callable[[Device, Problem], Winner | None]


def of_snapshots(before: Snapshot, after: Snapshot, device: str | None, limit: int) -> Comparison:
    devices = [device] if device else sorted({*before.devices, *after.devices})
    keys = [(name, key) for name in devices for key in sorted({*before.keys(name), *after.keys(name)})]
    return _compare(keys, _side(before, None), _side(after, None), limit)


def of_toolchains(snapshot: Snapshot, before: str, after: str, device: str | None, limit: int) -> Comparison:
    devices = [device] if device else snapshot.devices
    known = sorted({toolchain for name in devices for toolchain in toolchains(snapshot, name)})
    for field, toolchain in (("before", before), ("after", after)):
        if toolchain not in known:
            raise NotFound(f"no results under the toolchain {toolchain!r}; there are some under {known}", field=field)
    keys = [
        (name, key)
        for name in devices
        if {before, after} & set(toolchains(snapshot, name))
        for key in sorted(snapshot.keys(name))
    ]
    return _compare(keys, _side(snapshot, before), _side(snapshot, after), limit)


def toolchains(snapshot: Snapshot, device: str) -> list[str]:
    """Those that the device has results under."""
    used = {origin for _, origin in snapshot.tables[device].firsts} if device in snapshot.tables else set()
    return sorted({snapshot.origins[origin].node_toolchain for origin in used} - {""})


def _side(snapshot: Snapshot, toolchain: str | None) -> Side:
    def winner(device: Device, problem: Problem) -> Winner | None:
        for ranking in rankings(snapshot, device, problem, toolchain):
            if ranking.device == device.name and toolchain in (None, ranking.toolchain):
                best = ranking.entries[0]
                return Winner(
                    id=best.instance.id,
                    name=best.instance.name,
                    source=ranking.source,
                    protocol=ranking.protocol,
                    time_us=rounded(best.time_us),
                    traits=dict(best.instance.traits),
                )
        return None

    return winner


def _compare(keys: Iterable[tuple[str, str]], first: Side, second: Side, limit: int) -> Comparison:
    problems = 0
    speedups, changes = [], []
    for name, key in keys:
        if (problem := read_key(key)) is None:
            continue
        device = parse_device(name)
        before, after = first(device, problem), second(device, problem)
        problems += bool(before or after)
        speedup = None
        if before and after and before.protocol == after.protocol:
            speedups.append(speedup := before.time_us / after.time_us)
        if before != after:
            changes.append(Change(device=name, problem=key, before=before, after=after, speedup=speedup))
    # Slower first, then what has lost its result, then the rest.
    changes.sort(key=lambda change: change.speedup or (1 - NOISE if change.after is None else 1))
    return Comparison(
        problems=problems,
        faster=sum(speedup > 1 + NOISE for speedup in speedups),
        slower=sum(speedup < 1 - NOISE for speedup in speedups),
        switched=sum(c.before.id != c.after.id for c in changes if c.before and c.after),
        only_before=sum(change.after is None for change in changes),
        only_after=sum(change.before is None for change in changes),
        speedup=exp(fmean(map(log, speedups))) if speedups else None,
        changes=changes[:limit],
    )
