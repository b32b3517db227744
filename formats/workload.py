"""Our own workload file: after a line with the version, one problem or range a line, and its calls."""

import re
from collections.abc import Iterator, Mapping
from typing import TextIO

from ..kernels.problem import Problem, find_operation, split_key
from ..kernels.ranges import Tunable, make_tunable
from . import values
from .format import Call, Format, call
from .options import DEFAULT_DTYPE, Options
from .source import Source

VERSION = 1
_FIRST_LINE = re.compile(r"^\s*# tilepick workload (\d{1,9})\s*$", re.MULTILINE)
_KEY_LINE = re.compile(r"\s*\w+:\w+=\S+(\s+\d+)?\s*")


def write_workload(calls: Mapping[Problem, int] | Mapping[Tunable, int], out: TextIO) -> None:
    out.write(f"# tilepick workload {VERSION}\n")
    out.writelines(f"{problem.key} {count}\n" for problem, count in calls.items())


def _tunable(key: str, options: Options) -> Tunable:
    op, fields = split_key(key)
    known = find_operation(op).model_fields
    defaults = {**options.fields, "dtype": options.dtype or DEFAULT_DTYPE}
    required = {name: value for name, value in defaults.items() if name in known and known[name].is_required()}
    return make_tunable(op, required | fields)


def _read(source: Source) -> Iterator[Call]:
    for number, line in source.lines():
        if (match := _FIRST_LINE.match(line)) and int(match[1]) > VERSION:
            raise source.error(f"is a version {match[1]} workload: upgrade tilepick to read it")
        if words := line.partition("#")[0].split(maxsplit=1):
            with source.row(number):
                calls = values.integer("calls", words[1].strip()) if words[1:] else 1
                yield call(_tunable(words[0], source.options), calls)


def _recognise(source: Source) -> object:
    """A list that was written by hand may start at its first key."""
    first = next(filter(str.strip, (line.partition("#")[0] for line in source.head)), "")
    return _KEY_LINE.fullmatch(first) or re.search(r"^# tilepick workload \d", source.head_text, re.MULTILINE)


FORMAT = Format("tilepick workload", _recognise, workload=_read)
