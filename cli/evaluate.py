"""tilepick evaluate."""

import json
from collections.abc import Iterator, Sequence
from dataclasses import asdict
from itertools import chain, count
from pathlib import Path
from typing import Annotated

import typer

from ..dispatcher.predictor.evaluation import HoldOut, Quality
from ..dispatcher.predictor.evaluation import evaluate as score
from ..dispatcher.predictor.examples import Example, examples
from ..dispatcher.predictor.fitting import sample
from ..dispatcher.results import Results
from ..dispatcher.snapshot import Snapshot
from ..formats.options import Options
from ..formats.reading import read_results
from ..kernels.device import Device, parse_device
from ..kernels.errors import TilepickError
from .connection import connect
from .fetching import fetch_snapshot
from .options import Db, DeviceName, Json, Token, Url
from .terminal import print_table, progress_bar, tell

HELD_OUT = {
    "pairs": "whole (N, K) pairs",
    "sizes": "every N and K of the scored problems",
    "problems": "single problems",
}


def evaluate(
    files: Annotated[
        list[Path] | None, typer.Argument(metavar="[FILE]...", help="Results to score, in place of the database's.")
    ] = None,
    device: DeviceName = None,
    op: Annotated[str | None, typer.Option(help="Default: all.")] = None,
    library: Annotated[list[str] | None, typer.Option(help="Only these libraries' instances. May be repeated.")] = None,
    hold_out: Annotated[
        HoldOut, typer.Option(help="Whole (N, K) pairs; sizes, so that N and K are both new; or single problems.")
    ] = "pairs",
    folds: Annotated[int, typer.Option(min=2, max=20, help="Each is one fit.")] = 5,
    url: Url = None,
    token: Token = None,
    db: Db = None,
    as_json: Json = False,
) -> None:
    """Score predictions on held-out shapes, as shares of the best instance's speed, beside simple baselines.

    Each fold fits a new predictor as the service would. Nothing is stored. By default every device is scored.
    """
    wanted = parse_device(device) if device else None
    snapshots = [_from_files(files, wanted)] if files else _from_database(url, token, db, wanted)
    reports = []
    for known, name, seen in _sets(snapshots, wanted, op, library):
        qualities = _score(seen, known, name, hold_out, folds)
        if not qualities:
            tell(f"{name} on {known.name}: too few different shapes to hold out {HELD_OUT[hold_out]}")
            continue
        selectors = [asdict(quality) for quality in qualities]
        reports.append({"device": known.name, "op": name, "hold_out": hold_out, "folds": folds, "selectors": selectors})
        if not as_json:
            _show(f"{name} on {known.name}, holding out {HELD_OUT[hold_out]} in {folds} folds", qualities)
    if not reports:
        raise TilepickError("there are no timings to score; import or tune some, or check --device, --op and --library")
    if as_json:
        print(json.dumps(reports, indent=2))


def _score(seen: Sequence[Example], device: Device, op: str, hold_out: HoldOut, folds: int) -> list[Quality]:
    fitted = count(1)
    with progress_bar(f"fitting {op} on {device.name}", folds) as advance:
        return score(seen, device, hold_out, folds, progress=lambda: advance(next(fitted)))


def _from_files(files: Sequence[Path], device: Device | None) -> Snapshot:
    options = Options(device=device.name if device else None)
    measurements = chain.from_iterable(read_results(path, options) for path in files)
    return Snapshot().with_results(Results.of(enumerate(measurements, 1)))


def _from_database(url: str | None, token: str | None, db: str | None, device: Device | None) -> list[Snapshot]:
    with connect(url, token, db) as service:
        names = [device.name] if device else [status.name for status in service.devices()]
        return [fetch_snapshot(service, name, predicting=False) for name in names]


def _sets(
    snapshots: Sequence[Snapshot], wanted: Device | None, op: str | None, libraries: Sequence[str] | None
) -> Iterator[tuple[Device, str, list[Example]]]:
    # A device's snapshot holds its family's results too, which are scored once.
    holders = {name: snapshot for snapshot in snapshots for name in snapshot.devices}
    for name, snapshot in sorted(holders.items()):
        if wanted is not None and name not in Snapshot.tables_of(wanted):
            continue
        device = parse_device(name)
        for each in sorted(snapshot.tables[name].counts):
            if op in (None, each) and (seen := sample(examples(snapshot, device, each, libraries))):
                yield device, each, seen


def _show(title: str, qualities: Sequence[Quality]) -> None:
    numbers = ("mean", "geometric mean", "10th percentile", "worst", "names the winner")
    rows = []
    for q in qualities:
        shares = q.mean, q.geometric_mean, q.tenth_percentile, q.worst, q.names_winner
        rows.append([q.selector, *("-" if share is None else f"{share:.2%}" for share in shares)])
    print(title)
    print_table(("selector", *numbers), rows, numbers)
    first = qualities[0]
    print(
        f"{first.problems:,} problems held out. Shares of the best are over the {first.compared:,} with two or more "
        "timings, picking among the timed instances.\n"
    )
