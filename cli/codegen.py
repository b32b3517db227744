"""tilepick codegen"""

import shlex
from collections.abc import Iterator, Mapping, Sequence
from functools import wraps
from pathlib import Path
from typing import Annotated, Any

import typer

from ..client.codegen.choices import Chooser, Row, Tables, merged
from ..client.codegen.folder import check_namespace, write_folder
from ..client.codegen.structs import struct_names
from ..dispatcher.archive import is_archive
from ..dispatcher.snapshot import Snapshot
from ..dispatcher.storage import read_snapshot
from ..kernels.cache import CodeCache
from ..kernels.device import Device, parse_device
from ..kernels.errors import FieldError, TilepickError
from ..kernels.problem import operations
from ..kernels.ranges import Tunable, largest
from .answers import choose_device
from .connection import connect
from .fetching import fetch_snapshot
from .options import Bundles, Db, Token, Url, option_group
from .terminal import tell
from .workload import Tunables, read_tunables

LISTED = 8  # stale problems that a warning names


@wraps(read_tunables)
def _unread(**options: Any) -> dict[str, Any]:
    """What a workload's file means by fp8 depends on the device, so it is read for each."""
    return options


@option_group("wanted", _unread)
def codegen(
    wanted: dict[str, Any],
    out: Annotated[Path, typer.Option(file_okay=False, help="The folder for the header and the code objects.")],
    devices: Annotated[
        list[str] | None,
        typer.Option("--device", help="May be repeated. Default: those of the snapshot files, else this machine's."),
    ] = None,
    namespace: Annotated[str, typer.Option(help="The C++ namespace, and the header's name.")] = "tilepick",
    snapshots: Annotated[
        list[str] | None,
        typer.Option("--snapshot", help="A named snapshot, live, or a saved snapshot's file. Files may be repeated."),
    ] = None,
    embed: Annotated[bool, typer.Option("--embed", help="Write the code objects as C++, to link in.")] = False,
    bundles: Bundles = None,
    url: Url = None,
    token: Token = None,
    db: Db = None,
) -> None:
    """Write a C++ header that selects and launches the devices' winners, their code objects, and a CMake package.

    It holds every problem that is tuned, or only those that are named. With snapshot files it needs no database.
    """
    check_namespace(namespace)
    sources, named = list(wanted["sources"] or ()), list(snapshots or ())
    files = [each for each in sources if _is_snapshot(Path(each))]
    files += [each for each in named if Path(each).is_file() or "/" in each]
    sources, named = ([each for each in given if each not in files] for given in (sources, named))
    if len(named) + bool(files) > 1:
        raise FieldError("snapshot", f"{named[-1][:80]!r} is no file: give one name, or only files")
    chosen = [parse_device(choose_device(name)) for name in devices or ()]
    if files:
        results = _from_files([Path(each) for each in files], chosen)
    else:
        with connect(url, token, db) as service:
            name = named[0] if named else None
            chosen = chosen or [parse_device(choose_device(None))]
            results = {device: fetch_snapshot(service, device.name, name) for device in chosen}

    cache, warnings, tables = CodeCache(bundles or ()), {}, {}
    for device, snapshot in results.items():
        wanted["context"].params["device"] = device.name
        workload, chooser = read_tunables(**{**wanted, "sources": sources}), Chooser(snapshot, device, cache)
        tables[device] = chooser.tables(workload)
        warnings[device] = list(_warnings(device, tables[device], workload, chooser.outdated(workload)))
        if not workload and (unknown := _unknown_operations(snapshot, device)):
            tell(f"left out the results of {', '.join(unknown)}: install its package, or set TILEPICK_OPERATIONS")
        if not tables[device]:
            raise TilepickError(f"none of our instances has been tuned on {device.name}: see tilepick tune")
    together = merged(tables.values())
    header = write_folder(together, cache, out, namespace, embed=embed)
    names = struct_names(together)
    for device, own in tables.items():
        print(f"{header}: for {device.name}, by {cache.toolchain(device.target)}")
        for variant, rows in own.items():
            print(f"  {namespace}::{names[variant]}: {_contents(rows)}")
        for warning in warnings[device]:
            tell(warning)


def _unknown_operations(snapshot: Snapshot, device: Device) -> list[str]:
    stored = {key.partition(":")[0] for key in snapshot.keys(device.name)}
    return sorted(stored - {*operations(), "triton"})


def _is_snapshot(path: Path) -> bool:
    try:
        if not path.is_file():  # reading a pipe would take the start of a workload
            return False
        with path.open("rb") as file:
            return is_archive(file.read(64))
    except OSError:  # such as a problem's key that is too long for a file's name
        return False


def _from_files(paths: Sequence[Path], chosen: Sequence[Device]) -> Mapping[Device, Snapshot]:
    held: dict[Device, Snapshot] = {}
    for path in dict.fromkeys(paths):
        snapshot = read_snapshot(path)
        for device in map(parse_device, snapshot.saved_for):
            if held.setdefault(device, snapshot) is not snapshot:
                raise TilepickError(f"{path} is the second snapshot of {device.name}: give one for each device")
    if not held:
        raise TilepickError(f"{paths[0]} holds no results")
    if missing := [device.name for device in chosen if device not in held]:
        raise FieldError("device", f"the snapshots are of {', '.join(each.name for each in held)}, not {missing[0]}")
    return {device: held[device] for device in chosen or held}


def _contents(rows: Sequence[Row]) -> str:
    tuned = len({row.problem for row in rows if row.tuned and not row.from_range})
    spans = {row.span for row in rows if row.span}
    ranges = f"{len({span.range for span in spans})} ranges in {len(spans)} intervals, " if spans else ""
    return f"{tuned} tuned problems, {ranges}{len({row.kernel for row in rows})} instances"


def _warnings(device: Device, tables: Tables, workload: Tunables, outdated: Sequence[Tunable]) -> Iterator[str]:
    rows = [row for rows in tables.values() for row in rows]
    held = {row.problem for row in rows}
    missing = [each for each in dict.fromkeys([*workload, *outdated]) if largest(each) not in held]
    yield from (f"left out {each}: no instance of ours runs it" for each in missing)
    if stale := [each.key for each in outdated if largest(each) in held]:
        yield (
            f"the results of {len(stale)} problems or ranges are stale, so they get their earlier winners, or a "
            f"prediction where those are gone. To renew {'the first few' if stale[LISTED:] else 'them'}, run: "
            f"tilepick tune {shlex.join(stale[:LISTED])}"
        )
    if slower := len({row.span or row.problem for row in rows if row.tuned and 0 < row.gain_over_vendor < 1}):
        yield (
            f"the vendor's library is faster on {slower} problems or intervals: "
            "call it where plan->gain_over_vendor is under 1"
        )
    if unverified := {row.kernel: row.problem for row in rows if not row.verified}:
        yield (
            f"{len(unverified)} instances are not verified on {device.name} under this toolchain, so Launcher refuses "
            f"them. Pass the --bundle that was tuned, or run: tilepick tune {' '.join(map(str, unverified.values()))}"
        )
