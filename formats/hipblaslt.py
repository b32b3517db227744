"""hipBLASLt's tuning (override) files, and the output of hipblaslt-bench, which has the same rows."""

import re
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import partial
from typing import TextIO

from ..kernels.instance import Instance, Trait, content_id
from ..kernels.measurement import Measurement
from . import values
from .blas import from_arguments
from .format import Format, cells_of, imported
from .report import RowError
from .source import Source
from .table import SEPARATORS, Numbers, split

LIBRARY = "hipblaslt"
_RELEASE = re.compile(r"git version: *([\w.+-]{1,64})", re.IGNORECASE)
_HEADER = re.compile(rf"\btransA\"? *([{SEPARATORS}]) *\"?transB\b", re.IGNORECASE)
_ROW = re.compile(rf"\s*[NTC] *[{SEPARATORS}] *[NTC] *[{SEPARATORS}]")  # even one that is cut short
_ANNOTATION = re.compile(r"\s*--(Solution index|Solution name):\s*(\S+)")
_CHECKS = ("cpu-gflops", "cpu-us", "norm_error", "atol", "rtol")
# The limits of hipBLASLt's own tests, by output type. The benchmark prints the error and does not judge it.
_NORM_LIMITS = {"fp64": 1e-12, "fp32": 1e-5, "fp16": 0.01, "bf16": 0.1, "fp8": 0.125, "bf8": 0.25, "int32": 1e-4}


def _column(name: str) -> str:
    """The first release with tuning files misspelt one."""
    return name.lower().replace("soulution", "solution")


def solution(release: str, arch: str, index: int, name: str = "") -> Instance:
    """An index means one kernel in one release on one architecture, whichever file or program names it."""
    traits: dict[str, Trait] = {"solution_index": index, "release": release}
    if tile := re.search(r"_MT(\d{1,4})x(\d{1,4})x(\d{1,4})", name):
        traits |= {"block_m": int(tile[2]), "block_n": int(tile[1]), "block_k": int(tile[3])}
    if split_k := re.search(r"_GSU(\d{1,4})_", name):
        traits["split_k"] = max(1, int(split_k[1]))
    return Instance(content_id(LIBRARY, release, arch, index), name or f"hipblaslt_{index}", LIBRARY, "gemm", traits)


@dataclass(slots=True)
class Entry:
    """One timed solution."""

    line: int
    release: str
    header: list[str]
    row: list[str]
    annotations: dict[str, str] = field(default_factory=dict)

    def pairs(self) -> Iterator[tuple[str, str]]:
        if len(self.row) != len(self.header):
            raise RowError(f"has {len(self.row)} cells, but the header has {len(self.header)}")
        return zip(self.header, self.row, strict=True)

    @property
    def cells(self) -> dict[str, str]:
        return {_column(name): cell for name, cell in self.pairs()}

    def instance(self, arch: str) -> Instance:
        cells = self.cells
        index = cells.get("solution_index") or self.annotations.get("Solution index")
        if not index:
            raise RowError("names no solution: run hipblaslt-bench with --print_kernel_info")
        if cells.get("splitk", "0") != "0" or cells.get("wgm", "0") != "0":
            raise RowError("was run with --splitk or --wgm, which no override file can hold")
        name = self.annotations.get("Solution name") or cells.get("solution_name") or cells.get("kernel_name")
        return solution(
            self.release, arch, values.integer("solution_index", index), (name and values.label("name", name)) or ""
        )

    def wrong(self) -> str:
        """Why verification failed, if it did."""
        cells = self.cells
        if "failed" in (cells.get("atol"), cells.get("rtol")):
            return "hipblaslt-bench found elements outside every tolerance"
        if "norm_error" not in cells:
            return ""
        output = values.dtype("d_type", cells.get("d_type", "")).removesuffix("_fnuz")
        limit = 0.01 if "xf32" in cells.get("compute_type", "") else _NORM_LIMITS.get(output, 0.01)
        error = values.number("norm_error", cells["norm_error"])
        return "" if error < limit else f"its error norm of {error:g} is over hipBLASLt's limit of {limit:g}"

    def override_cells(self, device: str) -> dict[str, str]:
        """Its row in a tuning file. Some releases read columns by position, so they stay as they were printed."""
        cells = {name: cell for name, cell in self.pairs() if name.lower() not in _CHECKS}
        arch, units = [*device.split("-"), ""][:2]
        added = {"solution_index": self.annotations.get("Solution index", ""), "gcnArchName": arch, "CUs": units}
        if "solution_index" not in self.cells:
            cells |= added
        return cells


def entries(lines: Iterable[tuple[int, str]]) -> Iterator[Entry]:
    release, separator = "", ","
    header: list[str] = []
    entry: Entry | None = None
    repeated = False
    for number, line in lines:
        if annotation := _ANNOTATION.match(line):
            if entry:
                entry.annotations[annotation[1]] = annotation[2]
        elif found := _RELEASE.search(line):
            release = found[1]
        elif line.startswith("Winner:"):
            repeated = True
        elif found := _HEADER.search(line):
            separator = found[1]
            header = _cells(re.sub(r"^\s*\[\d+\]:", "", line), separator)
        elif (_ROW.match(line) or (header and line.count(separator) > 4)) and (row := _cells(line, separator)):
            if entry:
                yield entry
            entry, repeated = None if repeated else Entry(number, release, header, row), False
    if entry:
        yield entry


def _cells(line: str, separator: str) -> list[str]:
    cells = split(line, separator)
    while cells and not cells[-1]:
        cells.pop()
    return cells


def _read(source: Source) -> Iterator[Measurement]:
    header = _HEADER.search(source.head_text)
    assert header is not None
    numbers = Numbers(source, header[1], source.head[:2000])
    for saved in entries(source.lines()):
        with source.row(saved.line):
            entry = replace(saved, row=[numbers.plain(saved.line, name, cell) for name, cell in saved.pairs()])
            cells = entry.cells
            if values.flag("grouped_gemm", cells.get("grouped_gemm", "")):
                raise RowError("a grouped GEMM's row does not give its groups")
            arch, units = cells.get("gcnarchname", ""), values.integer("CUs", cells.get("cus") or "0")
            device = source.device(arch, units)
            yield imported(
                device,
                from_arguments(cells, partial(source.native, arch=arch, units=units), ""),
                entry.instance(device.partition("-")[0]),
                LIBRARY,
                values.number("us", cells.get("us", "")),
                wrong=entry.wrong(),
                toolchain=entry.release,
                cells=entry.override_cells(device),
            )


def release_of(measurement: Measurement) -> str:
    """The release whose override file can hold this result; nothing if none can."""
    exportable = measurement.instance.library == LIBRARY and "solution_index" in map(_column, cells_of(measurement))
    return str(measurement.instance.traits.get("release", "")) if exportable else ""


def write_overrides(release: str, rows: Iterable[Mapping[str, str]], out: TextIO) -> None:
    out.write(f"Git Version: {release}\n")
    for cells in rows:
        out.write(f"    {','.join(cells)}\n    {','.join(cells.values())}\n")


def _recognise(source: Source) -> bool:
    text = source.head_text.lower()
    return bool(_HEADER.search(text)) and ("hipblaslt-gflops" in text or "solution_index" in text)


FORMAT = Format("hipBLASLt tuning file", _recognise, results=_read)
