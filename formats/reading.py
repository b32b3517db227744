"""The way in: any supported file, recognised from its content, as results or as a workload."""

import io
import pickle
import tempfile
from collections import Counter
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, fields
from itertools import islice
from operator import attrgetter
from os import PathLike
from pathlib import Path
from typing import IO

from ..kernels.measurement import Measurement
from ..kernels.ranges import Tunable
from . import (
    aiter,
    aiter_moe,
    ckprofiler,
    engine_configs,
    hipblaslt,
    huggingface,
    logs,
    miopen,
    shapes,
    tile_engine,
    timings,
    tunableop,
    workload,
)
from .format import Format
from .models.checkpoints import locate
from .options import Options
from .report import FormatError, NothingUsable, Report
from .source import Source

# The first that recognises a file reads it, so the particular come before the general.
FORMATS = (
    workload.FORMAT,
    engine_configs.FORMAT,
    huggingface.FORMAT,
    miopen.FIND_DB,
    tunableop.RESULTS,
    tunableop.UNTUNED,
    hipblaslt.FORMAT,
    ckprofiler.FORMAT,
    timings.FORMAT,
    tile_engine.FORMAT,
    aiter.FORMAT,
    aiter_moe.FORMAT,
    shapes.FORMAT,
    logs.FORMAT,
)

File = str | PathLike[str] | IO[bytes]
_NO_OPTIONS = Options()
_DATABASE = '{"format": "tilepick database"'
_STAGED_ROWS = 10_000
_FIELDS = attrgetter(*(field.name for field in fields(Measurement)))  # tuples pickle several times as fast


class Results:
    """A file's measurements, streamed once. If iterating raises, keep none. The report is complete at the end."""

    def __init__(self, file: File, options: Options, name: str) -> None:
        self.report = Report(name)
        self._measurements = self._read(file, options)

    def __iter__(self) -> Iterator[Measurement]:
        return self._measurements

    @contextmanager
    def staged(self) -> Iterator[Iterator[Measurement]]:
        """Read the whole file now, into a temporary one, from which the measurements then stream with no errors."""
        with tempfile.TemporaryFile() as stage:
            batches = 0
            while batch := [_FIELDS(measurement) for measurement in islice(self._measurements, _STAGED_ROWS)]:
                pickle.dump(batch, stage)
                batches += 1
            stage.seek(0)
            yield (Measurement(*row) for _ in range(batches) for row in pickle.load(stage))

    def _read(self, file: File, options: Options) -> Iterator[Measurement]:
        report = self.report
        with _open(file, report.name) as stream:
            source = Source(stream, report, options)
            kind = _recognise(source)
            if kind.results is None:
                if kind is logs.FORMAT and not any(line.pattern.search(source.head_text) for line in logs.KINDS):
                    raise _unknown(source)
                advice = "give it to tune or coverage"
                if kind is shapes.FORMAT and aiter.names_kernels(source):
                    raise source.error("is a tuned table of aiter's with no column `us`, so it has no times to import")
                if kind is shapes.FORMAT:
                    advice += ". To import timings, name their columns instance and time_us (in microseconds)"
                raise source.error(f"is read as a workload only ({kind.title}): {advice}")
            for measurement in kind.results(source):
                report.taken += 1
                report.failures += measurement.outcome != "ok"
                report.devices[measurement.device] += 1
                if measurement.time_us or measurement.outcome != "ok":
                    report.ops.add(measurement.problem.op)
                yield measurement
            _check_taken(source)


@dataclass(frozen=True, slots=True)
class Workload:
    calls: Counter[Tunable]  # in the order of first appearance
    report: Report


def read_results(file: File, options: Options = _NO_OPTIONS, *, name: str = "") -> Results:
    """`file` is a path, or a binary stream with the `name` that it had: some tools put the GPU or the op there."""
    return Results(file, options, name or _name(file))


def read_workload(file: File, options: Options = _NO_OPTIONS, *, name: str = "") -> Workload:
    """Repeats count as calls. A file of results gives each of its problems once.

    A path may also be a model's folder, or its name on the Hugging Face Hub.
    """
    path = locate(Path(file)) if isinstance(file, str | PathLike) else None
    report = Report(name or _name(path if path and path.parent == Path(str(file)) else file))
    calls: Counter[Tunable] = Counter()
    with _open(path or file, report.name) as stream:
        source = Source(stream, report, options, of_results=False, path=path)
        kind = _recognise(source)
        if kind.workload:
            for problem, count in kind.workload(source):
                calls[problem] += count
                report.taken += 1
        elif kind.results:
            for measurement in kind.results(source):
                calls[measurement.problem] = 1
                report.taken += 1
        _check_taken(source)
    return Workload(calls, report)


def read_signatures(file: Path) -> tunableop.Signatures:
    """Those that TunableOp recorded, if this is one of its files."""
    with _open(file, str(file)) as stream:
        source = Source(stream, Report(str(file)), _NO_OPTIONS, of_results=False)
        return tunableop.recorded(source) if _recognise(source) in (tunableop.RESULTS, tunableop.UNTUNED) else {}


def _name(file: File) -> str:
    return str(file) if isinstance(file, str | PathLike) else "input"


@contextmanager
def _open(file: File, name: str) -> Iterator[IO[bytes]]:
    with ExitStack() as stack:
        try:
            stream = stack.enter_context(Path(file).open("rb")) if isinstance(file, str | PathLike) else file
        except OSError as error:
            raise FormatError(f"{name}: {error.strerror}") from None
        yield stream if stream.seekable() else io.BytesIO(stream.read())


def _recognise(source: Source) -> Format:
    if not source.head_text.strip():
        raise source.error("is empty")
    if source.head_text[:400].count("\0") > 4:
        raise source.error("is not UTF-8 text: save a workbook or a UTF-16 file as CSV UTF-8, and unpack an archive")
    if source.head_text.startswith(_DATABASE):
        raise source.error("is a whole database: only tilepick import reads it, and only as its first file")
    kind = next(kind for kind in FORMATS if kind.recognise(source))
    source.report.format = kind.title
    return kind


def _unknown(source: Source) -> FormatError:
    first = next(line for line in source.head if line.strip())
    return source.error(
        f"is in no format that tilepick knows; it starts {first.strip()[:80]!r}. A table needs a header with the "
        "columns M, N and K, and timings need dtype, instance and time_us too. See docs/formats.md"
    )


def _check_taken(source: Source) -> None:
    report = source.report
    if not report.format:
        raise _unknown(source)
    if report.left and not report.taken:
        line, reason = report.left[0]
        raise NothingUsable(f"{source.name}: nothing in it ({report.format}) can be used; line {line}: {reason}")
