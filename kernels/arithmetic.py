"""`min`, `max` and `gcd` for a problem's sizes.

Code generation runs limits and launches on symbolic integers, and writes C++ for each path that they take. The built-in
functions work there too, but as branches: each one doubles the paths, and a problem on an untraced path gets no plan.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any


class Symbolic:
    """An integer that can record a call of one of these functions."""

    def fold(self, function: Callable[..., int], sizes: Sequence[Any]) -> Any:
        raise NotImplementedError


def _without_branches(function: Callable[..., int]) -> Callable[..., int]:
    def apply(*sizes: int | Symbolic) -> Any:
        for size in sizes:
            if isinstance(size, Symbolic):
                return size.fold(function, sizes)
        return function(*sizes)

    return apply


minimum = _without_branches(min)
maximum = _without_branches(max)
gcd = _without_branches(math.gcd)
