"""tilepick import."""

import json
from contextlib import AbstractContextManager
from dataclasses import replace
from itertools import islice
from pathlib import Path
from typing import Annotated, Any

import typer

from ..client.backend import Backend
from ..dispatcher.records import ImportOptions
from ..formats.options import Options
from ..formats.reading import read_results
from ..formats.report import FormatError, NothingUsable
from ..kernels.device import parse_device
from ..kernels.errors import TilepickError
from .connection import takes_service
from .options import Json
from .terminal import Advance, printable, progress_bar, tell
from .workload import AiterTable


@takes_service
def import_(
    service: Backend,
    files: Annotated[
        list[Path], typer.Argument(metavar="FILE...", help="Plain, or compressed with gzip, bzip2 or xz.")
    ],
    device: Annotated[
        list[str] | None,
        typer.Option(help="ARCH-UNITS[-MODEL], for rows that do not name their GPU in full. May be repeated."),
    ] = None,
    dtype: Annotated[str | None, typer.Option(help="For rows that name none.")] = None,
    layout: Annotated[str | None, typer.Option(help="For rows that name none: rcr, rrr, crr or ccr.")] = None,
    aiter_table: AiterTable = None,
    with_tokens: Annotated[bool, typer.Option("--with-tokens", help="Of a database: accept its tokens here.")] = False,
    as_json: Json = False,
) -> None:
    """Read other tools' results, which are then served as `imported`.

    The format is recognised from the content: aiter tuned CSVs, TunableOp results, hipBLASLt tuning files, ckProfiler
    output, tile_engine CSVs, MIOpen find-dbs and timings CSVs. If one file cannot be read, none is imported.
    Importing a file again adds nothing. It also reads a whole database that `tilepick export` wrote.
    """
    devices = [parse_device(name.strip()).name for names in device or () for name in names.split(",")]
    given = {"device": ",".join(devices), "dtype": dtype, "layout": layout, "aiter_table": aiter_table}
    told: dict[str, Any] = {name: value for name, value in given.items() if value}
    options = ImportOptions(**told, with_tokens=with_tokens)
    reports = []
    for path in _usable(files, Options(**told)) if files[1:] else files:
        with _progress("importing", path) as advance:
            imported = service.import_file(path, options, advance)
        reports.append({"file": str(path), **imported.model_dump(exclude={"summary"})})
        if not as_json:
            print(*map(printable, imported.summary), sep="\n")
            print(f"  {imported.added:,} new, {imported.duplicates:,} stored already")
    if as_json:
        print(json.dumps(reports, indent=2))


def _usable(files: list[Path], options: Options) -> list[Path]:
    """Those that have a result. An engine's folder also holds files for types that no problem describes."""
    usable: list[Path] = []
    for at, path in enumerate(files):
        try:
            if not path.is_fifo():  # a pipe can be read only once
                with _progress("checking", path) as advance:
                    results = read_results(path, replace(options, progress=advance))
                    # Each file is one transaction, so only those after the first need a whole trial.
                    for _ in islice(results, None if usable else 1):
                        pass
        except NothingUsable as error:
            tell(f"left {error}")
            continue
        except FormatError:
            if at:  # the first may be a whole database, and otherwise fails again before anything is stored
                raise
        usable.append(path)
    if not usable:
        raise TilepickError(f"nothing in these {len(files):,} files can be used")
    return usable


def _progress(doing: str, path: Path) -> AbstractContextManager[Advance]:
    return progress_bar(f"{doing} {path.name}", path.stat().st_size if path.is_file() else None, counted=False)
