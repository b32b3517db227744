"""The kind of problem that a set of probes vouches for."""

from collections.abc import Collection, Sequence
from typing import Any

from ..kernels.launch import grain
from ..kernels.problem import Problem


class CheckedSizes:
    """Another library's instance may accept less than its operation's probes, or more than it was tried on."""

    def __init__(self, passed: Sequence[Problem], spec: Problem) -> None:
        """`passed` are the probes of that specialisation which the instance got right."""
        names = [name for name in type(spec).model_fields if name not in spec.compiled]
        self._met = {name: {getattr(probe, name) for probe in passed} for name in names}
        # An operation's own probes span several tiles, so a size that is half as long stands for any longer one.
        probes = spec.probes()
        lengths = {name: [size for probe in probes if type(size := getattr(probe, name)) is int] for name in names}
        self._long = {name: max(max(sizes, default=0) // 2, 2) for name, sizes in lengths.items()}

    def covers(self, problem: Problem) -> bool:
        values = problem.__dict__
        return all(values[name] in met or self._spans(name, values[name], met) for name, met in self._met.items())

    def _spans(self, name: str, value: Any, met: Collection[Any]) -> bool:
        alike = [each for each in met if type(each) is type(value)]
        if type(value) is float:
            return bool(alike) and min(alike) <= value <= max(alike)
        if type(value) is int and value > 0:
            least = min(value, self._long[name])
            return any(size >= least and grain(size) <= grain(value) for size in alike)
        return False
