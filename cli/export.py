"""tilepick export."""

import os
import sys
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import wraps
from pathlib import Path
from typing import IO, Annotated, Any, NamedTuple

import typer

from ..client.backend import Backend
from ..dispatcher.coverage import standings
from ..dispatcher.ranking import rankings
from ..dispatcher.records import MeasurementQuery
from ..dispatcher.results import Origin
from ..dispatcher.snapshot import Snapshot
from ..formats.reading import read_signatures
from ..formats.workload import write_workload
from ..formats.writing import LIST_WRITERS, RESULTS_WRITERS, Choices, Export, ListWriter, ResultsWriter
from ..kernels.device import parse_device
from ..kernels.errors import FieldError, TilepickError
from ..kernels.files import replacing
from ..kernels.measurement import Measurement
from ..kernels.problem import Problem
from ..kernels.ranges import ProblemRange, largest, layer_key, sampled
from .answers import choose_device
from .connection import takes_service
from .fetching import fetch_misses, fetch_snapshot
from .options import DeviceName, option_group
from .terminal import tell
from .workload import Tunables, Workload, read_tunables, require_problems

FORMATS = (*RESULTS_WRITERS, *LIST_WRITERS, "workload", "database")


class _Selection(NamedTuple):
    workload: Tunables
    aiter_table: str | None
    files: list[Path]


@wraps(read_tunables)
def _selection(**options: Any) -> _Selection:
    """--aiter-table also says which table to write."""
    files = [Path(source) for source in options["sources"] or [] if os.path.isfile(source)]  # noqa: PTH113 (long keys)
    return _Selection(read_tunables(**options), options["aiter_table"], files)


@option_group("selection", _selection)
@takes_service
def export(
    service: Backend,
    selection: _Selection,
    kind: Annotated[str, typer.Option("--format", help=", ".join(FORMATS))] = "database",
    out: Annotated[
        Path | None, typer.Option("--out", "-o", help="A file, or a folder for files under the tool's own names.")
    ] = None,
    device: DeviceName = None,
    release: Annotated[
        str | None,
        typer.Option(help="Part of the library versions that the file is for. Default: the newest imported."),
    ] = None,
    aiter_configs: Annotated[
        Path | None,
        typer.Option(
            exists=True,
            file_okay=False,
            help="aiter's own tables, whose rows are kept. Default: the installed aiter's.",
        ),
    ] = None,
    unmerged: Annotated[
        bool,
        typer.Option("--unmerged", help="For aiter and SGLang: leave out what they ship. Not for an engine to load."),
    ] = False,
) -> None:
    """Write a library's winners as that library reads them, or a list of what its tuner should do next.

    A workload narrows the results to its problems. The untuned lists take one too, or else the service's misses.
    `database` is everything, for `tilepick import` elsewhere. Without --out, or with --out -, the file is printed.
    """
    tunables, aiter_table, files = selection
    workload, out = sampled(tunables), None if out == Path("-") else out
    if kind == "workload":
        require_problems(tunables)
        write_workload(tunables, (made := Export()).file("workload.txt", len(tunables)))
        _deliver(made, out)
        return
    if kind == "database":
        if device or workload:
            raise TilepickError("a database is exported whole: leave out --device and the workload")
        with _output(out) as stream:
            service.export_database(stream)
        return
    if aiter_configs and not any(aiter_configs.glob("*tuned*.csv")):
        raise FieldError("aiter_configs", "holds none of aiter's tables: name its folder aiter/configs")
    revoked = frozenset(each.name for each in service.revocations() if each.kind == "instance")
    signatures = {key: problem for file in files for key, problem in read_signatures(file).items()}
    choices = Choices(aiter_table, release, aiter_configs, revoked, signatures, unmerged=unmerged)
    if kind in RESULTS_WRITERS:
        made = _results(service, RESULTS_WRITERS[kind], device, tunables, choices)
    elif kind in LIST_WRITERS:
        made = _untuned(service, LIST_WRITERS[kind], choose_device(device), workload, choices)
    else:
        raise FieldError("format", f"unknown format {kind[:40]!r}; known: {', '.join(FORMATS)}")
    _deliver(made, out)


def _narrowing(workload: Tunables, stored_as: Callable[[Problem], Problem]) -> Callable[[Problem], bool]:
    """Whether a result serves the workload. A range takes every size in it."""
    problems: set[Problem] = set()
    ranges: dict[Hashable, list[ProblemRange]] = defaultdict(list)
    for each in workload:
        stored = stored_as(largest(each))
        if isinstance(each, Problem):
            problems |= {each, stored}
            continue
        ranges[layer_key(each.largest)].append(each)
        if stored != each.largest:
            axes = {name: each.values[name] for name in each.axes}
            ranges[layer_key(stored)].append(ProblemRange(each.op, stored.fields | axes))

    def serves(problem: Problem) -> bool:
        return not workload or problem in problems or any(problem in each for each in ranges[layer_key(problem)])

    return serves


def _results(
    service: Backend, writer: ResultsWriter, device: str | None, workload: Tunables, choices: Choices
) -> Export:
    serves = _narrowing(workload, writer.stored_as)
    chosen = parse_device(choose_device(device)) if device else None
    names = [status.name for status in service.devices()] if chosen is None else Snapshot.tables_of(chosen)
    ranked: list[Measurement] = []
    newest: list[Measurement] = []
    untimed: list[Measurement] = []
    for name in sorted(names, key=lambda name: not parse_device(name).model):  # a model's own before its family's
        queries = [MeasurementQuery(device=name, library=each, outcome="ok") for each in writer.libraries or [None]]
        found = [result for query in queries for result in service.measurements(query) if result.time_us]
        if found := [result for result in found if serves(result.problem)]:
            best_first, newest_first = _order(fetch_snapshot(service, name, predicting=False), name, found)
            ranked += best_first
            newest += newest_first
        for library in writer.libraries if writer.unranked else ():
            found = list(service.measurements(MeasurementQuery(device=name, library=library, outcome="unsupported")))
            untimed += [result for result in found if serves(result.problem)]
    made = writer.write(ranked, newest, replace(choices, imported=untimed))
    if not made.files:
        where = f" for {chosen.name}" if chosen else ""
        where += " in this workload" if workload else ""
        raise TilepickError("; ".join([f"no result{where} fits this format: {writer.missing}", *made.notes]))
    return made


class _Place(NamedTuple):
    merit: tuple[int, int, int]  # the problem's number, its ranking's, and the rank in that
    sequence: int  # of the ranking's newest measurement


def _order(snapshot: Snapshot, name: str, found: Sequence[Measurement]) -> tuple[list[Measurement], list[Measurement]]:
    """As selection ranks them, so without the barred, the revoked and the failed; and again with the newest first."""
    device = parse_device(name)
    places: dict[tuple[object, ...], _Place] = {}
    for position, problem in enumerate(dict.fromkeys(result.problem for result in found)):
        own = [ranking for ranking in rankings(snapshot, device, problem) if ranking.device == name]
        for preference, ranking in enumerate(own):
            for rank, entry in enumerate(ranking.entries):
                key = problem, entry.instance.id, ranking.protocol, ranking.toolchain, entry.stage
                places.setdefault(key, _Place((position, preference, rank), ranking.sequence))
    placed: list[tuple[_Place, Measurement]] = []
    for result in reversed(found):  # of an instance's repeated results, the newest leads
        toolchain = Origin(result.outcome, result.stage, result.protocol, result.toolchain).node_toolchain
        if place := places.get((result.problem, result.instance.id, result.protocol, toolchain, result.stage)):
            placed.append((place, result))
    best_first = sorted(placed, key=lambda pair: pair[0].merit)
    newest_first = sorted(placed, key=lambda pair: -pair[0].sequence)
    return [result for _, result in best_first], [result for _, result in newest_first]


def _untuned(service: Backend, writer: ListWriter, name: str, workload: Workload, choices: Choices) -> Export:
    device, snapshot = parse_device(name), fetch_snapshot(service, name)
    recorded = set(choices.signatures.values())
    calls = {
        problem: count
        for problem, count in (workload or sampled(fetch_misses(service, name))).items()
        if (problem in recorded and writer.by_signature)
        or all(ranking.protocol != writer.protocol for ranking in rankings(snapshot, device, writer.stored_as(problem)))
    }
    if recorded and writer.by_signature:
        queries = [MeasurementQuery(device=table, outcome="ok") for table in Snapshot.tables_of(device)]
        found = (result for query in queries for result in service.measurements(query))
        choices = replace(choices, imported=[result for result in found if result.protocol == writer.protocol])
    # What another library has measured is still all to gain for this one.
    urgent = sorted(standings(snapshot, device, calls), key=lambda standing: -standing.calls * standing.time_us)
    made = writer.write([largest(standing.problem) for standing in urgent], device.arch, choices)
    if not made.files:
        raise TilepickError("; ".join(["nothing to list", *(made.notes or ["every problem is tuned already"])]))
    return made


def _deliver(made: Export, out: Path | None) -> None:
    into_folder = out is not None and (out.is_dir() or ((len(made.files) > 1 or made.keeps_names) and not out.suffix))
    if made.shipped:
        if out is None or not into_folder:
            raise TilepickError("this export carries the engine's own files too: give a folder as --out")
        _copy_shipped(made, out)
    if len(made.files) > 1 and not into_folder:
        names = list(made.files)
        choice = "name one layer as the workload" if made.keeps_names else "choose with --aiter-table"
        listed = ", ".join([*names[:3], "..."] if names[3:] else names)
        raise TilepickError(f"this makes {len(names)} files ({listed}): give a folder as --out, or {choice}")
    for name, text in made.files.items():
        if out is None:
            sys.stdout.write(text.getvalue())
            continue
        path = out / name if into_folder else out
        if into_folder:
            path.parent.mkdir(parents=True, exist_ok=True)
        with _output(path) as stream:
            stream.write(text.getvalue().encode())
        tell(f"wrote {made.rows[name]:,} rows to {path}")
    for note in made.notes:
        tell(f"note: {note}")


def _copy_shipped(made: Export, folder: Path) -> None:
    """A file that is there already may be an earlier export's, and stays."""
    missing = [name for name in made.shipped if name not in made.files and not (folder / name).exists()]
    for name in missing:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        with _output(folder / name) as stream:
            stream.write(made.shipped[name].read_bytes())
    tell(f"copied {len(missing):,} of the engine's own files to {folder}")


@contextmanager
def _output(path: Path | None) -> Iterator[IO[bytes]]:
    """A file is replaced by rename, so that neither a failure nor a running engine meets half of it."""
    if path is None:
        if sys.stdout.isatty():
            raise TilepickError("a database is not for a terminal: give --out FILE, or another --format")
        yield sys.stdout.buffer
    elif path.exists() and not path.is_file():
        with path.open("wb") as stream:
            yield stream
    else:
        with replacing(path.resolve()) as draft, draft.open("wb") as stream:
            yield stream
