"""A problem's checks and an instance's launches, traced into C++ statements."""

import struct
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from contextlib import suppress
from functools import cache
from itertools import count
from typing import Any, NamedTuple, TypeVar

from ...kernels.device import Device
from ...kernels.kernel import Kernel
from ...kernels.launch import Pointer, Step, TensorMap
from ...kernels.problem import Problem
from .tracing import Trace, cpp

T = TypeVar("T")

Statements = tuple[str, ...]

_serial_numbers = count()


class Variant(NamedTuple):
    """The problems that one C++ struct can describe: they differ only in the integers that are its members."""

    op: str
    sizes: tuple[str, ...]
    fixed: tuple[tuple[str, Any], ...]

    @classmethod
    def of(cls, problem: Problem) -> "Variant":
        values = sizes_of(problem)
        fixed = tuple((name, value) for name, value in problem.fields.items() if name not in values)
        return cls(problem.op, tuple(values), fixed)


def sizes_of(problem: Problem) -> dict[str, int]:
    values = {name: getattr(problem, name) for name in type(problem).model_fields} | dict(problem.implied)
    return {name: value for name, value in values.items() if type(value) is int and name not in problem.compiled}


def _traced(problem: Problem, trace: Trace, unset: Collection[str] = ()) -> Any:
    values = {name: getattr(problem, name) for name in type(problem).model_fields}
    for name, value in sizes_of(problem).items():
        values[name] = None if name in unset else trace.define(f"p.{name}", value)
    copy = problem.model_copy()
    copy.__dict__.clear()
    # A key of its own keeps it out of the caches of real problems.
    copy.__dict__.update(values, key=f"traced:{next(_serial_numbers)}", specialisation=problem.specialisation)
    return copy


def trace_defaults(problem: Problem) -> Iterator[Statements]:
    """For each implied field in turn, what fills it in from those before it."""
    names = [name for name in sizes_of(problem) if name in problem.implied]
    for at, name in enumerate(names):
        trace = Trace()
        value = _traced(problem, trace, names[at:]).implied[name]
        yield f"if (p.{name} == unset) {{", *(f"  {line}" for line in trace.body([f"p.{name} = {cpp(value)};"])), "}"


def trace_checks(problem: Problem) -> Statements:
    """What holds of the problems that are valid, and spelled canonically, for the same reasons as this one."""
    trace = Trace()
    traced, sizes = _traced(problem, trace, problem.implied), sizes_of(problem)
    for name, value in traced.canonical().items():
        if name in sizes and name not in problem.implied and value is not getattr(traced, name):
            trace.require(f"{cpp(value)} == p.{name}")
    _traced(problem, trace).check_implied()
    return tuple(trace.body([]))


def trace_launch(kernel: Kernel, problem: Problem, device: Device) -> Statements:
    """What fills in `plan`, for the problems that the instance runs in the same way as this one."""
    trace = Trace()
    traced = _traced(problem, trace)
    reason = kernel.limit(traced)
    assert reason is None, f"{kernel.name} was chosen for {problem}, but {reason}"
    results = ["plan.steps.clear();", f"plan.workspace_bytes = {cpp(kernel.workspace(traced))};"]
    results.append(f"plan.alignment_bytes = {cpp(traced.alignment_bytes)};")
    for step in kernel.steps(traced, device):
        results += _step(step, _entries(kernel).index(step.entry), kernel)
    return tuple(trace.body(results))


@cache
def _entries(kernel: Kernel) -> list[str]:
    return list(kernel.entries)


def _list(values: Iterable[Any]) -> str:
    return "{" + ", ".join(map(cpp, values)) + "}"


def _address(pointer: Pointer, offset: int) -> str:
    return f"{{{offset}, tensor_{pointer.tensor}, {cpp(pointer.offset_bytes)}}}"


def _step(step: Step, entry: int, kernel: Kernel) -> list[str]:
    words: list[Any] = [0] * (step.argument_bytes // 8)
    pointers, maps = [], []
    for slot in step.slots():
        value = step.arguments[slot.name]
        if isinstance(value, TensorMap):
            axes = (value.shape, value.strides_bytes, value.box, value.lower_corner, value.upper_corner)
            members = [_address(value.pointer, slot.offset), cpp(value.element_bytes), cpp(value.swizzle_bytes)]
            maps.append("{" + ", ".join([*members, *map(_list, (*axes, value.element_strides))]) + "}")
        elif isinstance(value, Pointer):
            pointers.append(_address(value, slot.offset))
        else:
            words[slot.offset // 8] = struct.unpack("<q", struct.pack("<d", value))[0] if slot.type == "f64" else value
    shape = [entry, step.threads, step.cluster, step.dynamic_shared_bytes(kernel.target)]
    return [
        f"plan.steps.push_back({{{', '.join(map(cpp, shape))}, {str(step.overlap).lower()}, {_list(step.grid)},",
        f"    {_list(words)},",
        f"    {{{', '.join(pointers)}}},",
        f"    {{{', '.join(maps)}}}}});",
    ]


def neighbours(problem: Problem) -> Iterator[Problem]:
    """Problems of the same variant that differ in one size."""
    variant = Variant.of(problem)
    for name, value in sizes_of(problem).items():
        if name in problem.implied:
            continue
        for other in dict.fromkeys((1, 2, 3, value // 2, value + 1, 2 * value, 16 * value)):
            with suppress(ValueError):
                if other != value and Variant.of(near := problem.replace(**{name: other})) == variant:
                    yield near


def explore(starts: Sequence[Problem], path: Callable[[Problem], T | None], most: int) -> dict[T, Problem]:
    """The different paths that these problems take, and up to `most` more from around them, each with an example."""
    found: dict[T, Problem] = {}
    pending: list[Problem] = []

    @cache  # an interval's ends are often timed sizes too, and neighbours have neighbours in common
    def visit(problem: Problem) -> None:
        if (taken := path(problem)) is not None and taken not in found:
            found[taken] = problem
            pending.append(problem)

    for start in starts:
        visit(start)
    most += len(found)
    for problem in pending:
        for near in neighbours(problem):
            if len(found) >= most:
                return found
            visit(near)
    return found
