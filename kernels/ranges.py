"""A layer at every size in a range, such as `gemm:m=1..8192,n=4096,k=4096,dtype=bf16`.

An operation lists the sizes that may range in `Problem.ranging`. Another field may follow one of them, as in
`seq_kv=seq_q` or `k_head_stride=128*seq_q`. A range that has been tuned also lists the sizes that were timed, as in
`m=1..16..64..8192`.
"""

import re
from collections import Counter
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from itertools import pairwise, product
from math import prod
from operator import attrgetter
from typing import Any, NamedTuple

from .cached import cached
from .errors import FieldError
from .problem import Problem, find_operation, make_problem, split_key

MAX_AXES = 2  # with more, the sizes that can be timed lie too far apart to vouch for those between
MAX_TIMED = 64

_SIZES = re.compile(rf"[0-9]{{1,12}}(\.\.[0-9]{{1,12}}){{1,{MAX_TIMED - 1}}}")
_MULTIPLE = re.compile(r"(?:([1-9][0-9]{0,11})\*)?([a-z_]+)")

Sizes = tuple[int, ...]  # one for each axis of a range


class Axis(NamedTuple):
    """The first and the last size, with any that were timed between them."""

    sizes: tuple[int, ...]

    def __str__(self) -> str:
        return "..".join(map(str, self.sizes))


class Multiple(NamedTuple):
    factor: int
    axis: str

    def __str__(self) -> str:
        return self.axis if self.factor == 1 else f"{self.factor}*{self.axis}"


@dataclass(frozen=True, eq=False)
class ProblemRange:
    """Build one with `make_tunable`."""

    op: str
    values: Mapping[str, Any]  # by field: an Axis, a Multiple, or what it is at every size

    @cached
    def axes(self) -> dict[str, tuple[int, ...]]:
        return {name: value.sizes for name, value in self.values.items() if isinstance(value, Axis)}

    @cached
    def multiples(self) -> dict[str, Multiple]:
        return {name: value for name, value in self.values.items() if isinstance(value, Multiple)}

    @cached
    def fields(self) -> dict[str, Any]:
        """As JSON has them."""
        return {name: str(value) if isinstance(value, tuple) else value for name, value in self.values.items()}

    @cached
    def key(self) -> str:
        return f"{self.op}:" + ",".join(f"{name}={value}" for name, value in self.fields.items())

    @cached
    def largest(self) -> Problem:
        return self.at(tuple(sizes[-1] for sizes in self.axes.values()))

    @property
    def specialisation(self) -> Problem:
        specialisation: Problem = self.largest.specialisation
        return specialisation

    def __hash__(self) -> int:
        return hash(self.key)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, ProblemRange) and self.key == other.key

    def __str__(self) -> str:
        return self.key

    def fields_at(self, sizes: Sequence[Any]) -> dict[str, Any]:
        fields = {**self.values, **dict(zip(self.axes, sizes, strict=True))}
        for name, (factor, axis) in self.multiples.items():
            fields[name] = factor * fields[axis]
        return fields

    def at(self, sizes: Sizes) -> Problem:
        """Raises FieldError where the operation does not allow these sizes."""
        return make_problem(self.op, self.fields_at(sizes))

    def sizes_of(self, problem: Problem) -> Sizes | None:
        """Where the problem lies in this range, if it does."""
        if problem.op != self.op:
            return None
        sizes = tuple([getattr(problem, name) for name in self.axes])
        for size, axis in zip(sizes, self.axes.values(), strict=True):
            if size is None or not axis[0] <= size <= axis[-1]:
                return None
        if self.fields_at(sizes) == problem.fields:
            return sizes
        # At some sizes a problem has a shorter spelling, as when a window takes in all the keys.
        try:
            return sizes if self.at(sizes) == problem else None
        except FieldError:
            return None

    def __contains__(self, problem: Problem) -> bool:
        return self.sizes_of(problem) is not None

    def covers(self, other: "ProblemRange") -> bool:
        return all(other.at(sizes) in self for sizes in other.bounds.points())

    def meets(self, other: "ProblemRange") -> bool:
        """Whether a corner of one lies in the other."""
        return any(a.at(sizes) in b for a, b in ((self, other), (other, self)) for sizes in a.bounds.points())

    def points(self) -> Iterator[Sizes]:
        """Every combination of the sizes that are listed."""
        return product(*self.axes.values())

    def with_axes(self, axes: Sequence[Sequence[int]]) -> "ProblemRange":
        """The same layer with these sizes listed."""
        listed = {name: Axis(tuple(sizes)) for name, sizes in zip(self.axes, axes, strict=True)}
        return ProblemRange(self.op, {**self.values, **listed})

    @cached
    def bounds(self) -> "ProblemRange":
        """With only the first and last sizes."""
        return self.with_axes([(sizes[0], sizes[-1]) for sizes in self.axes.values()])

    @cached
    def ladder(self) -> "ProblemRange":
        """With the powers of two listed as well, or as many of them as may be timed."""
        listed = [set(sizes) for sizes in self.axes.values()]
        powers = [
            [1 << power for power in range(sizes[-1].bit_length()) if 1 << power > sizes[0] and 1 << power not in sizes]
            for sizes in self.axes.values()
        ]
        while prod(len(own) + len(more) for own, more in zip(listed, powers, strict=True)) > MAX_TIMED:
            max(powers, key=len).pop(0)  # small sizes differ least
        return self.with_axes([sorted({*own, *more}) for own, more in zip(listed, powers, strict=True)])


# What a workload lists, and a job tunes.
Tunable = Problem | ProblemRange


def largest(tunable: Tunable) -> Problem:
    return tunable.largest if isinstance(tunable, ProblemRange) else tunable


def sampled(calls: Mapping[Tunable, int]) -> Counter[Problem]:
    """For what takes only single problems: a range stands for the sizes of its ladder, each with its calls."""
    found: Counter[Problem] = Counter()
    for tunable, count in calls.items():
        problems = map(tunable.at, tunable.ladder.points()) if isinstance(tunable, ProblemRange) else [tunable]
        found.update(dict.fromkeys(problems, count))
    return found


def steps_between(low: int, high: int, most: int) -> list[int]:
    """At most so many sizes above `low`, up to `high`: the multiples of a power of two, since tiles end at those."""
    step = 1
    while (high - 1) // step - low // step >= most:
        step *= 2
    return [*range(low // step * step + step, high, step), high]


def layer_key(problem: Problem) -> Hashable:
    """What all the problems of a range share. Problems of two layers may share it too."""
    return _fixed_fields(type(problem))(problem)


@cache
def _fixed_fields(kind: type[Problem]) -> Callable[[Problem], Hashable]:
    required = [name for name, field in kind.model_fields.items() if field.is_required() and name not in kind.ranging]
    return attrgetter("op", *required, *kind.compiled)


def parse_tunable(key: str) -> Tunable:
    return make_tunable(*split_key(key))


def make_tunable(op: object, fields: Mapping[str, Any]) -> Tunable:
    """A range if some field is text such as 1..8192, and otherwise what `make_problem` gives."""
    if not any(isinstance(value, str) and ".." in value for value in fields.values()):
        return make_problem(op, fields)
    kind = find_operation(op)
    axes = {name: _read_axis(kind, name, text) for name, text in fields.items() if ".." in str(text)}
    if len(axes) > MAX_AXES:
        raise FieldError(
            list(axes)[-1], f"at most {MAX_AXES} sizes may range; others can follow one, as in seq_kv=seq_q"
        )
    if prod(len(axis.sizes) for axis in axes.values()) > MAX_TIMED:
        raise FieldError(list(axes)[-1], f"a range may list at most {MAX_TIMED} combinations of sizes")
    multiples = {
        name: Multiple(int(match[1] or 1), match[2])
        for name, text in fields.items()
        if (match := _MULTIPLE.fullmatch(str(text))) and match[2] in axes
    }
    for name in multiples.keys() & kind.model_fields.keys():
        if name not in kind.ranging and (name in kind.compiled or kind.model_fields[name].is_required()):
            raise FieldError(name, "cannot follow a range")
    given = ProblemRange(kind.op, _in_order(kind, {**fields, **axes, **multiples}))
    if points := {name: sizes[0] for name, sizes in given.axes.items() if len(sizes) == 1}:
        followers = {name: factor * points[axis] for name, (factor, axis) in multiples.items() if axis in points}
        return make_tunable(op, {**fields, **points, **followers})
    return _shortest(given)


def _read_axis(kind: type[Problem], name: str, text: object) -> Axis:
    if name not in kind.ranging:
        raise FieldError(name, f"cannot range; in {kind.op}, {' or '.join(kind.ranging) or 'no size'} can")
    if not _SIZES.fullmatch(str(text)):
        raise FieldError(name, f"{str(text)[:40]!r} is not a range such as 1..8192")
    sizes = tuple(map(int, str(text).split("..")))
    if any(low > high for low, high in pairwise(sizes)):
        raise FieldError(name, "a range goes from its smallest size to its largest")
    return Axis(tuple(dict.fromkeys(sizes)))


def _in_order(kind: type[Problem], values: Mapping[str, Any]) -> dict[str, Any]:
    return {name: values[name] for name in (*kind.model_fields, *values) if name in values}


def _shortest(given: ProblemRange) -> ProblemRange:
    """Spelt as its problems are. The largest hides a stride that is packed only there, so its neighbour helps."""
    corners = {sizes: given.at(sizes) for sizes in given.points()}
    if len({problem.specialisation for problem in corners.values()}) > 1:
        raise FieldError(next(iter(given.axes)), "its smallest and largest sizes need different kernels")
    samples = [given.largest]
    below = tuple(sizes[-1] - 1 for sizes in given.axes.values())
    try:
        samples.append(corners.setdefault(below, given.at(below)))
    except FieldError as error:
        raise FieldError(error.field, f"{error.reason}, at every size of a range") from None
    for sample in samples:
        varying = {name: given.values[name] for name in given.multiples if name in sample.fields}
        varying |= {name: given.values[name] for name in given.axes}
        short = ProblemRange(given.op, _in_order(type(sample), {**sample.fields, **varying}))
        if all(short.sizes_of(problem) == sizes for sizes, problem in corners.items()):
            return short
    return given
