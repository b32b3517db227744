"""From problems that have been seen to the ranges that they were drawn from."""

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from itertools import pairwise
from typing import Any

from .errors import FieldError
from .problem import Problem
from .ranges import MAX_AXES, Multiple, ProblemRange, Tunable, make_tunable

SEVERAL = 4  # sizes of one layer, after which more are to be expected
# Lengths grow, so a range reaches this many times the longest that was seen, but no further than that for it.
HEADROOM, LONG = 4, 8192

Pattern = tuple[tuple[str, Any], ...]  # a problem's fields, without the sizes that may range


def fold(problems: Iterable[Problem], fewest: int = SEVERAL) -> list[ProblemRange]:
    """A range for each layer that was seen at that many sizes. With 1, every size over 1 is taken to vary."""
    layers: dict[tuple[str, Pattern], list[Problem]] = {}
    for problem in dict.fromkeys(problems):
        layers.setdefault((problem.op, _pattern(problem)), []).append(problem)
    found = dict.fromkeys(each for (_, pattern), seen in layers.items() for each in _ranges(pattern, seen, fewest))
    # Small sizes may have a shorter spelling, and so a pattern of their own.
    kept: list[ProblemRange] = []
    for each in found:
        if not any(other.covers(each) for other in kept):
            kept = [*(other for other in kept if not each.covers(other)), each]
    return kept


def fold_calls(calls: Mapping[Problem, int]) -> Counter[Tunable]:
    """One model's calls. If any layer was seen at several sizes, so will the rest be, though one prompt shows one."""
    ranges = fold(calls, 1) if fold(calls) else []
    folded: Counter[Tunable] = Counter()
    for problem, count in calls.items():
        folded[next((each for each in ranges if problem in each), problem)] += count
    return folded


def widened(known: ProblemRange, problem: Problem) -> ProblemRange | None:
    """The range with its bounds moved to take in the problem, if that is of the same layer."""
    if problem.op != known.op:
        return None
    bounds = []
    for name, (first, *_, last) in known.axes.items():
        size = getattr(problem, name)
        bounds.append((first if first <= size else 1, last if size <= last else _reach(problem, name, size)))
    wider = _valid(known.op, known.with_axes(bounds).fields)
    return wider if wider is not None and problem in wider else None


def _pattern(problem: Problem) -> Pattern:
    fields: dict[str, Any] = {name: value for name, value in problem.fields.items() if name not in problem.ranging}
    sizes = {name: getattr(problem, name) or 0 for name in problem.ranging}
    for name, later in pairwise(problem.ranging):
        if sizes[later] == sizes.get(name, 0) > 1:
            fields[later] = Multiple(1, name)
            sizes[later] = 0
    declared = type(problem).model_fields
    for name, value in fields.items():
        if type(value) is int and declared[name].default is None and name not in problem.compiled:
            stepped = (axis for axis, size in sizes.items() if size > 1 and _steps_over(problem, value, size))
            if axis := next(stepped, None):
                fields[name] = Multiple(value // sizes[axis], axis)
    return tuple(fields.items())


def _steps_over(problem: Problem, stride: int, size: int) -> bool:
    """Whether it is a tensor's stride over whole runs of a dimension of that size, and so grows with the size."""
    return any(
        length == size and 0 < step < stride and stride % (size * step) == 0
        for tensor in problem.tensors()
        if stride in tensor.strides
        for length, step in zip(tensor.shape, tensor.strides, strict=True)
    )


def _ranges(pattern: Pattern, seen: Sequence[Problem], fewest: int) -> Iterator[ProblemRange]:
    fields, example = dict(pattern), seen[0]
    sizes = {name: {getattr(each, name) for each in seen} for name in example.ranging if name not in fields}
    axes = [name for name, met in sizes.items() if len(met) > 1 or (fewest == 1 and max(met) > 1)]
    if len(seen) < fewest or not axes:
        return
    outer, *_ = axes
    if len(axes) > MAX_AXES and len(sizes[outer]) > 1:
        for size in sorted(sizes[outer]):
            yield from _ranges(pattern, [each for each in seen if getattr(each, outer) == size], fewest)
        return
    axes = axes[-MAX_AXES:]
    for name, value in pattern:
        if isinstance(value, Multiple):
            fields[name] = str(value) if value.axis in axes else getattr(example, name)
    fields |= {
        name: f"1..{_reach(example, name, max(met))}" if name in axes else max(met) for name, met in sizes.items()
    }
    if found := _valid(example.op, fields):
        yield found


def _reach(problem: Problem, name: str, size: int) -> int:
    """A power of two. The first of several sizes is a batch, which gets no headroom: it would multiply the others'."""
    least = 1 << (size - 1).bit_length()
    is_batch = len(problem.ranging) > 1 and name == problem.ranging[0]
    return least if is_batch else max(least, min(HEADROOM * least, LONG))


def _valid(op: str, fields: Mapping[str, Any]) -> ProblemRange | None:
    """None where some other field holds the sizes back, as a leading dimension does."""
    with suppress(FieldError):
        if isinstance(found := make_tunable(op, fields), ProblemRange):
            return found
    return None
