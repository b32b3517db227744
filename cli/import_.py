"""tilepick import."""

import json
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Annotated, Any

import typer

from ..client.backend import Backend
from ..dispatcher.records import ImportOptions
from ..formats.options import Options
from ..formats.reading import read_results
from ..kernels.device import parse_device
from .connection import takes_service
from .options import Json
from .terminal import Advance, printable, progress_bar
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
    # Each file is one transaction, so only those after the first need a trial. A pipe can be read only once.
    for path in files[1:]:
        if not path.is_fifo():
            with _progress("checking", path) as advance:
                for _ in read_results(path, Options(**told, progress=advance)):
                    pass
    reports = []
    for path in files:
        with _progress("importing", path) as advance:
            imported = service.import_file(path, options, advance)
        reports.append({"file": str(path), **imported.model_dump(exclude={"summary"})})
        if not as_json:
            print(*map(printable, imported.summary), sep="\n")
            print(f"  {imported.added:,} new, {imported.duplicates:,} stored already")
    if as_json:
        print(json.dumps(reports, indent=2))


def _progress(doing: str, path: Path) -> AbstractContextManager[Advance]:
    return progress_bar(f"{doing} {path.name}", path.stat().st_size if path.is_file() else None, counted=False)
