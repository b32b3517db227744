"""ckProfiler's output. Its Best line does not pick the winner: a kernel that failed verification can be named there."""

import re
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any

from ..kernels.dtypes import DTYPES
from ..kernels.errors import FieldError
from ..kernels.instance import Instance
from ..kernels.libraries.ck.instances import ck_instance
from ..kernels.measurement import Measurement
from ..kernels.problem import Problem, make_problem
from . import values
from .ck_commands import TYPES, input_types, parse_command, verifies
from .format import Format, imported
from .report import RowError
from .source import Source

PROTOCOL = "ckprofiler"
FAILED = "ckProfiler's verification failed"
_LONGEST = 4000
_COMMAND = re.compile(r"ckProfiler\s+(?!found )([a-z]\w+(?:\s+-?\d[\d,]*(?!\S))+)")
_TENSOR = re.compile(r"\b(\w{1,20}): dim \d+, lengths \{([\d, ]+)\}, strides \{([\d, ]+)\}")
_PERF = re.compile(r"(?<!Best )Perf: +(\S+) ms, \S+ TFlops, (\S+) GB/s, (.*?)(?:, KBatch (\d{1,6}))?$")
_UNSUPPORTED = re.compile(r"(\w+<.*?),? does not support this(?: GEMM problem \(KBatch: (\d{1,6}))?")
_FOUND = re.compile(r"found (\d{1,9}) instances")
_FAILURE = re.compile(r"Incorrect results|max err:|wrong values|FAILED|verification failed", re.IGNORECASE)
_BEST = re.compile(r"Best Perf|Best configuration")
_BEST_SIZES = re.compile(
    r"ALayout = +([RC])\w+ BLayout = +([RC])\w+ M = (\d+) N = (\d+) K = (\d+) "
    r"StrideA = (\d+) StrideB = (\d+) StrideC = (\d+)(?: KBatch = (\d{1,6}))? *: (.*)"
)
_OPERANDS = (("a_m_k", "b_k_n", "c_m_n"), ("a_g_m_k", "b_g_k_n", "c_g_m_n"))


@dataclass(slots=True)
class Timing:
    line: int
    name: str
    time_ms: str
    gb_per_s: str
    split_k: int | None
    seen: int  # earlier lines of the run with this name
    failed: bool = False


@dataclass(slots=True)
class Run:
    command: list[str] = field(default_factory=list)
    tensors: dict[str, tuple[str, str]] = field(default_factory=dict)
    timings: list[Timing] = field(default_factory=list)
    names: Counter[str] = field(default_factory=Counter)
    splits: set[int | None] = field(default_factory=set)
    unread: list[int] = field(default_factory=list)  # lines
    found: int = 0
    best: str = ""
    failure_pending: bool = False

    def add(self, number: int, line: str) -> None:
        if "Perf:" in line and (perf := _PERF.search(line.rstrip())):
            split_k = int(perf[4]) if perf[4] else None
            timing = Timing(number, perf[3], perf[1], perf[2], split_k, self.names[perf[3]])
            self.names[timing.name] += 1
            self.splits.add(split_k)
            # Operations that split K verify before they print the time; the others verify after.
            timing.failed = self.failure_pending and split_k is not None
            self.timings.append(timing)
            self.failure_pending = False
        elif "Perf:" in line and "TFlops" in line:
            self.unread.append(number)
        elif "does not support" in line and (unsupported := _UNSUPPORTED.search(line)):
            self.names[unsupported[1]] += 1
            if unsupported[2]:
                self.splits.add(int(unsupported[2]))
        elif _FAILURE.search(line):
            self.failure_pending = True
            if self.timings and self.timings[-1].split_k is None:
                self.timings[-1].failed = True
        elif found := _FOUND.search(line):
            self.found = int(found[1])

    def finish(self, number: int, line: str) -> None:
        """Where a log was cut down to its Best lines, they are all there is."""
        self.best = line
        if not self.names and not self.tensors and (best := _BEST_SIZES.search(line)):
            failed = self.failure_pending
            self.add(number, f"Perf: {best[10]}" + (f", KBatch {best[9]}" if best[9] else ""))
            for timing in self.timings:
                timing.failed = failed

    def checked(self, timing: Timing) -> bool:
        """False where the output ends between an instance's time and its verdict."""
        if self.command and not verifies(self.command):
            return True
        return bool(self.best) or timing.failed or timing.split_k is not None or timing is not self.timings[-1]

    def instances(self, op: str) -> Iterator[tuple[Timing, Instance]]:
        """An instance prints one line for each split that is tried, whether it supports the problem or not."""
        lines = self.names.total()
        whole = self.found and lines >= self.found and lines % self.found == 0
        splits = lines // self.found if whole else len(self.splits)
        used: set[tuple[str, int | None, int]] = set()
        for timing in self.timings:
            variant = timing.seen // splits
            while (timing.name, timing.split_k, variant) in used:
                variant += 1
            used.add((timing.name, timing.split_k, variant))
            yield timing, ck_instance(op, values.label("the type string", timing.name), timing.split_k or 1, variant)


def runs(lines: Iterable[tuple[int, str]]) -> Iterator[Run]:
    run = Run()
    for number, whole in lines:
        line = whole[:_LONGEST]  # a line of tensor values can be very long
        command = _COMMAND.search(line) if "ckProfiler" in line else None
        tensor = _TENSOR.search(line) if ": dim " in line else None
        if (command and (run.command or run.tensors)) or ((command or tensor) and run.names):
            yield run
            run = Run()
        if command:
            run.command = command[1].split()
        elif tensor:
            run.tensors[tensor[1]] = tensor[2], tensor[3]
        elif _BEST.search(line):
            run.finish(number, line)
            yield run
            run = Run()
        else:
            run.add(number, line)
    yield run


def _geometry(run: Run) -> dict[str, Any]:
    """From what was run, not from the command: gemm_universal may have swapped M and N."""
    if not run.tensors and (best := _BEST_SIZES.search(run.best)):
        stated_sizes = zip(("m", "n", "k", "lda", "ldb", "ldc"), best.groups()[2:], strict=False)
        layout = f"{best[1]}{best[2]}r".lower()
        return {"layout": layout, **{name: values.integer(name, size) for name, size in stated_sizes}}
    names = next((names for names in _OPERANDS if set(names) == set(run.tensors)), None)
    if names is None:
        known = ", ".join(TYPES)
        raise RowError(f"the run is none of {known}, or lacks its first lines; the last two need their command echoed")
    fields: dict[str, Any] = {"layout": ""}
    stated = dict(re.findall(r"([AB])Layout = +([RC])", run.best))
    for operand, name, sizes in zip("abc", names, ("mk", "kn", "mn"), strict=True):
        lengths, strides = (
            [values.integer(name, part.strip()) for part in text.split(",")] for text in run.tensors[name]
        )
        if len(lengths) != len(strides) or len(lengths) != name.count("_"):
            raise RowError(f"{name} has the wrong number of dimensions")
        # Both strides are 1 in a vector, whose layout is then only on the Best line.
        by_rows = strides[-1] == 1 and (strides[-2] != 1 or lengths[-1] == 1)
        order = stated.get(operand.upper(), "R" if by_rows else "C").lower()
        fields["layout"] += order
        fields |= {**dict(zip(sizes, lengths[-2:], strict=True)), f"ld{operand}": strides[-2 if order == "r" else -1]}
        if len(lengths) == 3:
            fields |= {"batch": lengths[0], f"stride_{operand}": strides[0]}
    return fields


def _types(source: Source, run: Run, sizes: dict[str, Any]) -> tuple[str, ...]:
    """The Best line names only the output's type, but the bandwidth that was printed gives away the inputs' widths."""
    stated = re.search(r"datatype = (\w+)", run.best)
    output = values.dtype("datatype", stated[1]) if stated else ""
    given = values.dtype("--dtype", source.options.dtype).removesuffix("_fnuz") if source.options.dtype else ""
    known = dict.fromkeys(row for operation in ("gemm", "gemm_universal") for row in TYPES[operation].values())
    candidates = [row for row in known if output in ("", row[2]) and given in ("", row[0])]
    if not candidates or not (output or given):
        raise RowError("the run's types are not named, or not those of --dtype: give --dtype, or echo the command")
    first = run.timings[0]
    moved = values.number("GB/s", first.gb_per_s) * values.number("time", first.time_ms) * 1e6 / sizes.get("batch", 1)
    elements = [sizes[rows] * sizes[columns] for rows, columns in ("mk", "kn", "mn")]
    misfits = {
        row: abs(sum(count * DTYPES[name].bits / 8 for count, name in zip(elements, row, strict=True)) - moved)
        for row in candidates
    }
    fitting = [row for row in candidates if misfits[row] <= 2e-5 * moved]  # both figures have six digits
    if len(fitting) > 1 and fitting[0] != candidates[0]:
        either = " or ".join(f"{a} x {b}" for a, b, _ in fitting)
        raise RowError(f"the inputs may be {either}: give A's type with --dtype, or echo the command")
    return (fitting or candidates)[0]


def _problem(source: Source, run: Run) -> Problem:
    operation = run.command[0] if run.command else ""
    described = run.tensors or _BEST_SIZES.search(run.best)
    if operation and (operation.startswith("grouped") or operation not in TYPES or not described):
        return parse_command(run.command, source.native)
    fields = _geometry(run)
    if min(fields.get("batch", 1), fields["m"], fields["n"], fields["k"]) < 1:
        raise RowError("the run has a size of 0")
    if operation:
        return make_problem("gemm", fields | input_types(run.command, source.native))
    types = map(source.native, _types(source, run, fields))
    return make_problem("gemm", fields | dict(zip(("dtype", "b_dtype", "out_dtype"), types, strict=True)))


def _read(source: Source) -> Iterator[Measurement]:
    device = source.device()
    for run in runs(source.lines()):
        for number in run.unread:
            source.report.leave(number, "looks like a Perf line but is not understood")
        if not run.timings:
            continue
        if not run.tensors and (not run.command or (verifies(run.command) and not run.best)):
            source.report.note("the log was filtered, so a failed verification may be missing from it")
        try:
            problem = _problem(source, run)
            results = [
                (timing, instance, 1000 * values.number("time", timing.time_ms))
                for timing, instance in run.instances(problem.op)
            ]
        except (RowError, FieldError) as error:
            for timing in run.timings:
                source.report.leave(timing.line, str(error))
            continue
        for timing, instance, time_us in results:
            if run.checked(timing):
                yield imported(device, problem, instance, PROTOCOL, time_us, wrong=FAILED if timing.failed else "")
            else:
                source.report.leave(timing.line, "the output ends before this instance's verdict")


def _recognise(source: Source) -> bool:
    text = source.head_text
    return (
        ("Perf" in text and " TFlops, " in text and " GB/s, " in text)
        or "> does not support this problem" in text
        or "a_m_k: dim 2" in text
    )


FORMAT = Format("ckProfiler output", _recognise, results=_read)
