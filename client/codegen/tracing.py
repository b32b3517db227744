"""Integers that write down, as C++, what is done with them.

Launch logic exists once, in Python. Running it on these gives the same logic in C++, for every problem that takes the
same branches; each branch becomes a condition that the C++ checks first.
"""

import operator
import re
from collections.abc import Callable, Sequence
from functools import reduce
from typing import Any

from ...kernels.arithmetic import Symbolic

_LIMIT = 1 << 63
_NEUTRAL = {operator.add: 0, operator.sub: 0, operator.mul: 1, operator.floordiv: 1}
_NAME = re.compile(r"\bt\d+\b")


class Trace:
    def __init__(self) -> None:
        self._names: dict[str, str] = {}
        # In order: a name with its expression, or no name and a condition.
        self._lines: dict[tuple[str, str], None] = {}

    def define(self, expression: str, value: int) -> "Traced":
        name = self._names.setdefault(expression, f"t{len(self._names)}")
        self._lines[name, expression] = None
        return Traced(self, name, value)

    def require(self, condition: str) -> None:
        self._lines["", condition] = None

    def body(self, results: list[str]) -> list[str]:
        """Statements that return false unless the conditions hold, then `results`. Unused values are left out."""
        used = set(_NAME.findall(" ".join(results)))
        statements = []
        for name, expression in reversed(self._lines):
            if not name or name in used:
                used.update(_NAME.findall(expression))
                statements.append(
                    f"const i64 {name} = {expression};" if name else f"if (!({expression})) return false;"
                )
        return [*reversed(statements), *results]


def cpp(value: "int | Traced") -> str:
    return value.name if isinstance(value, Traced) else str(int(value))


def _concrete(value: Any) -> Any:
    return value.value if isinstance(value, Traced) else value


def _pinned(value: Any) -> Any:
    return int(value) if isinstance(value, Traced) else value


def _fits(value: Any) -> bool:
    return isinstance(value, Traced) or (isinstance(value, int) and -_LIMIT < value < _LIMIT)


def _arithmetic(function: Callable[[Any, Any], Any], form: str | None) -> tuple[Callable[..., Any], Callable[..., Any]]:
    def apply(trace: Trace, left: Any, right: Any) -> Any:
        value = function(_concrete(left), _concrete(right))
        if function in _NEUTRAL and type(right) is int and right == _NEUTRAL[function]:
            return left
        if form and _fits(left) and _fits(right) and _fits(value):
            return trace.define(form.format(cpp(left), cpp(right)), value)
        return function(_pinned(left), _pinned(right))

    return lambda self, other: apply(self.trace, self, other), lambda self, other: apply(self.trace, other, self)


def _comparison(function: Callable[[Any, Any], bool], holds: str, fails: str) -> Callable[..., bool]:
    def compare(self: "Traced", other: Any) -> bool:
        outcome = function(self.value, _concrete(other))
        if isinstance(other, Traced) and other.name == self.name:
            return outcome
        if _fits(other):
            self.trace.require(f"{self.name} {holds if outcome else fails} {cpp(other)}")
        elif isinstance(other, float):
            int(self)
        return outcome

    return compare


class Traced(Symbolic):
    """No subclass of int, so that any use which C++ cannot follow has to ask for the value, and thereby pins it."""

    def __init__(self, trace: Trace, name: str, value: int) -> None:
        self.trace, self.name, self.value = trace, name, value

    def __index__(self) -> int:
        self.trace.require(f"{self.name} == {self.value}")
        return self.value

    def __hash__(self) -> int:
        return hash(int(self))

    def __bool__(self) -> bool:
        return self != 0

    def __neg__(self) -> "Traced":
        return self.trace.define(f"math.sub(0, {self.name})", -self.value)

    def __abs__(self) -> "Traced":
        return self.trace.define(f"math.abs({self.name})", abs(self.value))

    def bit_length(self) -> "Traced":
        return self.trace.define(f"math.bit_length({self.name})", self.value.bit_length())

    def fold(self, function: Callable[..., int], sizes: Sequence[Any]) -> Any:
        """`min`, `max` or `gcd`, which C++ has under the same name."""

        def pair(left: Any, right: Any) -> Any:
            if not (Traced in (type(left), type(right)) and _fits(left) and _fits(right)):
                return function(left, right)
            value = function(_concrete(left), _concrete(right))
            return self.trace.define(f"std::{function.__name__}<i64>({cpp(left)}, {cpp(right)})", value)

        return reduce(pair, sizes)

    def __divmod__(self, other: Any) -> tuple[Any, Any]:
        return self // other, self % other

    __add__, __radd__ = _arithmetic(operator.add, "math.add({}, {})")
    __sub__, __rsub__ = _arithmetic(operator.sub, "math.sub({}, {})")
    __mul__, __rmul__ = _arithmetic(operator.mul, "math.mul({}, {})")
    __floordiv__, __rfloordiv__ = _arithmetic(operator.floordiv, "math.div({}, {})")
    __mod__, __rmod__ = _arithmetic(operator.mod, "math.mod({}, {})")
    __lshift__, __rlshift__ = _arithmetic(operator.lshift, "math.mul({}, math.two_to({}))")
    __rshift__, __rrshift__ = _arithmetic(operator.rshift, "math.div({}, math.two_to({}))")
    __and__, __rand__ = _arithmetic(operator.and_, "{} & {}")
    __or__, __ror__ = _arithmetic(operator.or_, "{} | {}")
    __truediv__, __rtruediv__ = _arithmetic(operator.truediv, None)
    __pow__, __rpow__ = _arithmetic(operator.pow, None)
    __eq__ = _comparison(operator.eq, "==", "!=")
    __ne__ = _comparison(operator.ne, "!=", "==")
    __lt__ = _comparison(operator.lt, "<", ">=")
    __le__ = _comparison(operator.le, "<=", ">")
    __gt__ = _comparison(operator.gt, ">", "<=")
    __ge__ = _comparison(operator.ge, ">=", "<")
