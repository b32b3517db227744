"""tilepick import."""

import json
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated, Any

import typer
from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn, TimeRemainingColumn

from ..client.backend import Backend
from ..dispatcher.records import ImportOptions
from ..formats.options import Options
from ..formats.reading import read_results
from ..kernels.device import parse_device
from .answers import printable
from .connection import takes_service
from .options import Json
from .terminal import plain_console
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
    told: dict[str, Any] = {"dtype": dtype, "layout": layout, "aiter_table": aiter_table}
    told["device"] = (
        ",".join(parse_device(name.strip()).name for name in ",".join(device).split(",")) if device else None
    )
    # Each file is one transaction, so only those after the first need a trial. A pipe can be read only once.
    for path in files[1:]:
        if not path.is_fifo():
            with _progress("checking", path) as advance:
                for _ in read_results(path, Options(**told, progress=advance)):
                    pass
    options = ImportOptions(**{name: value[:200] for name, value in told.items() if value}, with_tokens=with_tokens)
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


@contextmanager
def _progress(doing: str, path: Path) -> Iterator[Callable[[int], None]]:
    console = plain_console(stderr=True)
    columns = (TextColumn("{task.description}", markup=False), BarColumn(), TaskProgressColumn(), TimeRemainingColumn())
    with Progress(*columns, console=console, transient=True, disable=not console.is_terminal) as bar:
        task = bar.add_task(printable(f"{doing} {path.name}"), total=path.stat().st_size if path.is_file() else None)
        yield lambda done: bar.update(task, completed=done)
