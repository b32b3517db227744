"""Our own workload file: after a line with the version, one problem or range a line, and its calls."""

import re
from collections.abc import Iterator, Mapping
from typing import TextIO

from ..kernels.problem import Problem
from ..kernels.ranges import Tunable, parse_tunable
from . import values
from .format import Call, Format, call
from .source import Source

VERSION = 1
_FIRST_LINE = re.compile(r"^\s*# tilepick workload (\d{1,9})\s*$", re.MULTILINE)


def write_workload(calls: Mapping[Problem, int] | Mapping[Tunable, int], out: TextIO) -> None:
    out.write(f"# tilepick workload {VERSION}\n")
    out.writelines(f"{problem.key} {count}\n" for problem, count in calls.items())


def _read(source: Source) -> Iterator[Call]:
    for number, line in source.lines():
        if (match := _FIRST_LINE.match(line)) and int(match[1]) > VERSION:
            raise source.error(f"is a version {match[1]} workload: upgrade tilepick to read it")
        if words := line.partition("#")[0].split(maxsplit=1):
            with source.row(number):
                yield call(parse_tunable(words[0]), values.integer("calls", words[1].strip()) if words[1:] else 1)


def _recognise(source: Source) -> object:
    return re.search(r"^# tilepick workload \d", source.head_text, re.MULTILINE)


FORMAT = Format("tilepick workload", _recognise, workload=_read)
