"""Logs: any text in which some lines describe a call. The first such line may be far from the top."""

import re
from collections.abc import Iterator

from . import aiter, aiter_moe, blas_logs, engine_configs, miopen
from .format import Call, Format, call
from .source import Source

KINDS = (blas_logs.COMMAND, blas_logs.PROFILE, miopen.COMMAND, aiter.MISS, aiter_moe.MISS, engine_configs.MISS)
# Far quicker to look for than the patterns.
_MARKS = (
    "-bench",
    "function",
    "MIOpenDriver",
    "shape is",
    "tuned config",
    "[fused_moe]",
    "blas",
    "TunableOp_",
    "file not found",
)
# A line that has one of these is a tool's record of a call, so it is never passed over in silence.
_RESEMBLANCES = {
    re.compile(pattern): reason
    for pattern, reason in {
        r"shape is\W{0,3}[BM]\b|not found tuned config|\[fused_moe\] .{0,300} for \(": "a line of aiter's",
        r"(?:hipblaslt|rocblas)-bench\S{0,4}\s+[^\w\s]{1,2}\w": "a bench command",
        r"MIOpenDriver\S{0,4}\s+\w+\s+[^\w\s]{1,2}\w": "an MIOpenDriver command",
        r"rocblas_function\b|\bfunction\W{1,4}matmul": "a BLAS profile's entry",
        r"\brocblas_[hsdcz]?gemm\w*,": "rocBLAS's trace, which ROCBLAS_LAYER=2 or 4 replaces,",
        r"\]\[(?:rocblaslt_matmul|hipblasLtMatmul)\]": "hipBLASLt's trace, which HIPBLASLT_LOG_MASK=32 or 64 replaces,",
        r"TunableOp_\w+[,(]": "a row of TunableOp's, outside its own file,",
    }.items()
}
_COLOUR = re.compile(r"\x1b\[[\d;]*m")


def _joined(source: Source) -> Iterator[tuple[int, str]]:
    """Scripts continue a command on the next line."""
    start = 0
    parts: list[str] = []
    for number, line in source.lines():
        if line.endswith("\\") and len(parts) < 100:
            start = start or number
            parts.append(line[:-1])
        elif parts:
            yield start, " ".join([*parts, line])
            start, parts = 0, []
        else:
            yield number, line
    if parts:
        yield start, " ".join(parts)


def _repeats(source: Source, before: str) -> int:
    counted = re.fullmatch(r"\s*([0-9]{1,9})[ \t][\w./-]*", before)
    if counted:
        source.report.note("a number before a command is taken for its count, as `uniq -c` writes it")
    return int(counted[1]) if counted else 1


def _read(source: Source) -> Iterator[Call]:
    titles: dict[str, None] = {}
    for number, line in _joined(source):
        for mark in _MARKS:
            if mark in line:
                break
        else:
            continue
        if line.lstrip().startswith("#"):
            continue
        text = _COLOUR.sub("", line)
        for kind in KINDS:
            if match := kind.pattern.search(text):
                titles[kind.title] = None
                with source.row(number):
                    repeats = _repeats(source, text[: match.start()])
                    yield from [call(problem, repeats * count) for problem, count in kind.read(source, match)]
                break
        else:
            if what := next((what for pattern, what in _RESEMBLANCES.items() if pattern.search(text)), None):
                source.report.leave(number, f"looks like {what} but is not understood")
    if source.report.left and not titles:
        titles["log"] = None
    source.report.format = ", ".join(titles)


FORMAT = Format("log", lambda source: True, workload=_read)
