"""Finds problems that a candidate accepts and that are hard for it, knowing nothing of the operation but its fields."""

from collections.abc import Callable, Iterator, Sequence
from functools import lru_cache
from typing import Any, NamedTuple

from ..kernels.errors import TilepickError
from ..kernels.launch import ceil_div, grain
from ..kernels.problem import Problem

Accepts = Callable[[Problem], bool]

# Sizes from here on are taken to be cut into tiles. Smaller ones are counts, such as a batch or a filter's side.
_TILED = 8
_COARSEST_GRAIN = 1024
_SHORT_SUM = 200  # a few steps of a main loop, which is all that a wide probe needs


def sizes(problem: Problem) -> dict[str, int]:
    """The whole numbers that are not compiled into kernels."""
    return {name: value for name, value in problem if type(value) is int and name not in problem.compiled}


class Bulk(NamedTuple):
    read: int  # elements
    written: int
    flops: int


@lru_cache(maxsize=4096)
def bulk(problem: Problem) -> Bulk:
    tensors = problem.tensors()
    written = sum(tensor.elements for tensor in tensors if tensor.written)
    return Bulk(sum(tensor.elements for tensor in tensors if tensor.role != "output"), written, max(problem.flops, 1))


def without_strides(problem: Problem) -> Problem:
    return _changed(problem, tuple((name, None) for name in problem.implied if name in problem.fields)) or problem


def fitted(wanted: Problem, accepted: Problem, accepts: Accepts) -> Problem:
    """The nearest to `wanted` that is accepted, found by changing an accepted problem one field at a time."""
    names = [name for name in type(wanted).model_fields if name not in wanted.compiled]
    # One field may have to wait for another, as groups do for channels.
    for name in 2 * names:
        value, now = getattr(wanted, name), getattr(accepted, name)
        if value != now:
            values = _towards(value, now) if type(value) is type(now) is int and value > 0 else [value]
            accepted = _first(accepted, name, values, accepts) or accepted
    return accepted


def ragged(problem: Problem, accepts: Accepts) -> Problem:
    """With each tiled size a little larger, so that it is as ragged as is accepted."""
    for name, size in sizes(problem).items():
        if size >= _TILED and name in problem.fields:
            problem = more_ragged(problem, name, accepts) or problem
    return problem


def more_ragged(problem: Problem, name: str, accepts: Accepts) -> Problem | None:
    size = getattr(problem, name)
    finer = [size + (1 << power) for power in range(grain(size).bit_length() - 1)] if size else []
    return _first(problem, name, finer, accepts)


def widened(problem: Problem, results: int, accepts: Accepts) -> Problem:
    """Ragged, with short sums and about this many results, as far as that is accepted."""
    problem = without_strides(problem)
    for name, size in sizes(problem).items():
        shorter = size > 2 * _SHORT_SUM and _first(problem, name, _towards(_SHORT_SUM, size), accepts)
        if shorter and bulk(shorter).written == bulk(problem).written:
            problem = shorter
    for name in _widths(problem):
        if getattr(problem, name) < 3:
            problem = _first(problem, name, [3], accepts) or problem
    # The main sizes share the growth. What they cannot take falls to any that can.
    for main_only in (True, False, False):
        names = [name for name in _widths(problem) if _is_main(problem, name) or not main_only]
        for done, name in enumerate(names):
            if (factor := _room(problem, results) ** (1 / (len(names) - done))) > 1:
                problem = _grown(problem, name, factor, accepts)
    return ragged(problem, accepts)


def _is_main(problem: Problem, name: str) -> bool:
    """Not an optional count, such as a batch."""
    return getattr(problem, name) >= _TILED or type(problem).model_fields[name].is_required()


def _room(problem: Problem, results: int) -> float:
    """How much larger it may grow. Where results are few beside the inputs or the arithmetic, those set the limit."""
    read, written, flops = bulk(problem)
    return min(results / written, 8 * results / read, 4096 * results / flops)


def _grown(problem: Problem, name: str, factor: float, accepts: Accepts) -> Problem:
    size, before = getattr(problem, name), bulk(problem)

    def in_proportion(larger: Problem) -> bool:
        after = bulk(larger)
        return after.written > before.written and after.flops / before.flops > 0.7 * after.written / before.written

    values = _towards(int(size * factor) + 1, size)
    return _first(problem, name, values, lambda larger: accepts(larger) and in_proportion(larger)) or problem


@lru_cache(maxsize=4096)
def _widths(problem: Problem) -> Sequence[str]:
    """The sizes that add more work of the same kind: inputs, results and arithmetic. Not padding, nor masked rows."""
    before, names = bulk(problem), []
    for name, size in sizes(problem).items():
        if doubled := _first(problem, name, [2 * size], lambda _: True):
            after = bulk(doubled)
            if after.read > before.read and min(after.written / before.written, after.flops / before.flops) > 1.5:
                names.append(name)
    return names


def _towards(wanted: int, now: int) -> Iterator[int]:
    """Sizes that lie nearer to the wanted one than `now` does: the nearest first, and of those the raggedest."""
    grains = [1 << power for power in range(max(_COARSEST_GRAIN, now).bit_length())]
    if now and (odd_part := now // grain(now)) > 1:  # which a kernel with tiles of 96 would need
        grains += [odd_part * each for each in grains]
    yield wanted
    least, distance = wanted, max(wanted / max(now, 1), now / wanted)
    while least and wanted / least < distance:
        for each in grains:
            if (size := (ceil_div(least, each) | 1) * each) / wanted < distance and size <= max(2 * least, now):
                yield size
        least //= 2


def _first(problem: Problem, name: str, values: Iterator[Any] | Sequence[Any], accepts: Accepts) -> Problem | None:
    """The problem with the first of these values that is accepted."""
    size = getattr(problem, name)
    # Equal sizes may have to stay so, as a depthwise convolution's channels and groups do.
    equals = [each for each, value in problem.fields.items() if value == size and each not in problem.compiled]
    moves = [[name], equals] if type(size) is int and size >= _TILED and len(equals) > 1 else [[name]]
    for value in values:
        for names in moves:
            changed = _changed(problem, tuple((each, value) for each in names))
            if changed is not None and getattr(changed, name) == value and accepts(changed):
                return changed
    return None


@lru_cache(maxsize=16384)
def _changed(problem: Problem, changes: tuple[tuple[str, Any], ...]) -> Problem | None:
    """None if that is no valid problem, or needs other kernels. Cached, since candidates mostly try the same."""
    try:
        changed = problem.replace(**dict(changes))
    except (ValueError, TilepickError):
        return None
    return changed if changed.specialisation == problem.specialisation else None
