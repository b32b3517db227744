"""A plain `forward` as a list of steps.

Plain means that it names nothing but its module's children, attributes that are None, and a few known functions.
Such a method has no state or side effect that a trace could miss, which is not so for what torch.fx accepts.
"""

import dis
import inspect
import operator
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

import torch
from torch.nn import functional

_PURE_NAMES = {"nn", "functional", "relu", "silu", "gelu", "flatten"}
_NAMESPACES = (torch, torch.nn, functional)


@dataclass(frozen=True)
class Slot:
    """The forward's input is slot 0, and each step's result has the next."""

    index: int


@dataclass(frozen=True)
class Step:
    slot: Slot
    target: str | Callable[..., Any]  # a child's name, or a function
    arguments: tuple[Any, ...]
    keywords: dict[str, Any] = field(default_factory=dict)

    @property
    def inputs(self) -> list[Slot]:
        return [value for value in (*self.arguments, *self.keywords.values()) if isinstance(value, Slot)]


@dataclass
class Trace:
    steps: list[Step] = field(default_factory=list)
    result: Slot = field(default_factory=lambda: Slot(0))
    absent: list[str] = field(default_factory=list)  # attributes that were None

    def add(self, target: str | Callable[..., Any], /, *arguments: Any, **keywords: Any) -> "_Value":
        slot = Slot(len(self.steps) + 1)
        self.steps.append(
            Step(slot, target, tuple(map(_plain, arguments)), {k: _plain(v) for k, v in keywords.items()})
        )
        return _Value(self, slot)


def trace(module: torch.nn.Module, forward: Callable[..., Any]) -> Trace | None:
    if forward is not torch.nn.Sequential.forward and not _is_plain(module, forward):
        return None
    found = Trace()
    try:
        result = forward(_Module(found, module), _Value(found, Slot(0)))
    except (TypeError, AttributeError):  # it does something with a tensor that we do not follow
        return None
    if not isinstance(result, _Value):
        return None
    found.result = result._slot
    return found


def _is_plain(module: torch.nn.Module, forward: Callable[..., Any]) -> bool:
    if not inspect.isfunction(forward) or forward.__closure__ or forward.__defaults__:
        return False
    code = forward.__code__
    if code.co_argcount != 2 or len(inspect.signature(forward).parameters) != 2:
        return False
    if any(inspect.iscode(constant) for constant in code.co_consts) or code.co_exceptiontable:
        return False
    for instruction in dis.get_instructions(code):
        name = instruction.argval
        if instruction.opname == "LOAD_GLOBAL":
            if not any(forward.__globals__.get(name) is namespace for namespace in _NAMESPACES):
                return False
        elif instruction.opname in ("LOAD_ATTR", "LOAD_METHOD"):
            if not (name in module._modules or name in _PURE_NAMES or getattr(module, name, False) is None):
                return False
        elif instruction.opcode in dis.hasname or instruction.opname == "IS_OP":
            return False
    return True


def _plain(value: Any) -> Any:
    if isinstance(value, _Value):
        return value._slot
    if value is None or isinstance(value, int | float | str):
        return value
    raise TypeError


class _Value:
    """Stands for a tensor."""

    def __init__(self, found: Trace, slot: Slot) -> None:
        self._trace = found
        self._slot = slot

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> "_Value":
        if not (args and isinstance(args[0], _Value)):
            raise TypeError
        return args[0]._trace.add(function, *args, **(kwargs or {}))

    def __add__(self, other: Any) -> "_Value":
        return self._trace.add(operator.add, self, other)

    def __iadd__(self, other: Any) -> "_Value":
        return self._trace.add(operator.iadd, self, other)

    def __mul__(self, other: Any) -> "_Value":
        return self._trace.add(operator.mul, self, other)

    def __imul__(self, other: Any) -> "_Value":
        return self._trace.add(operator.imul, self, other)

    def __bool__(self) -> bool:
        raise TypeError

    def __eq__(self, other: object) -> bool:
        raise TypeError


class _Child:
    def __init__(self, found: Trace, name: str) -> None:
        self._trace = found
        self._name = name

    def __call__(self, *arguments: Any, **keywords: Any) -> _Value:
        return self._trace.add(self._name, *arguments, **keywords)

    def __bool__(self) -> bool:
        raise TypeError  # an empty container is false


class _Module:
    """Stands for `self`."""

    def __init__(self, found: Trace, module: torch.nn.Module) -> None:
        self._trace = found
        self._module = module

    def __getattr__(self, name: str) -> _Child | None:
        if self._module._modules.get(name) is not None:
            return _Child(self._trace, name)
        if getattr(self._module, name) is not None:
            raise AttributeError(name)
        self._trace.absent.append(name)
        return None

    def __iter__(self) -> Iterator[_Child]:
        if type(self._module).__iter__ is not torch.nn.Sequential.__iter__:
            raise TypeError
        return iter([_Child(self._trace, name) for name in self._module._modules])
