"""Switching a model over. Its modules, parameters and state dict stay; a switched module only gets a subclass."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import cache
from typing import Any, TypeVar

import torch
from torch import nn

from ..dispatcher import Dispatcher
from .fusion import fuse
from .layers import CONVOLUTIONS, join, joinable, kind, run_conv, run_linear, separate, zero_padded
from .operators import Function
from .plans import use
from .rewriting import rewrite
from .tracing import trace

Model = TypeVar("Model", bound=nn.Module)

_PROGRAM = "_tilepick_program"


def switch(model: Model, dispatcher: Dispatcher | None = None, *, predicted: bool = False) -> Model:
    """Send the model's layers to our operators, fused where that is safe. A dispatcher is passed on to `use`.

    Call it once the model has its device and dtype, and before capturing it: weights that make one GEMM are moved.
    """
    if dispatcher is not None:
        use(dispatcher, predicted=predicted)
    for module in _children_first(model):
        _switch(module)
        for layers in _joined(module):
            join(layers)
    return model


def restore(model: Model) -> Model:
    """Undo `switch`."""
    for module in model.modules():
        for layers in _joined(module):
            separate(layers)
        _unswitch(module)
    return model


@contextmanager
def switched_for_now(model: nn.Module) -> Iterator[None]:
    """It moves no weights."""
    modules = [module for module in _children_first(model) if kind(module) is type(module)]
    try:
        for module in modules:
            _switch(module)
        yield
    finally:
        for module in modules:
            _unswitch(module)


def _children_first(module: nn.Module) -> Iterator[nn.Module]:
    for child in module.children():
        yield from _children_first(child)
    yield module


def _switch(module: nn.Module) -> None:
    _unswitch(module)
    original: Any = type(module)
    if "forward" in vars(module) or isinstance(module, torch.jit.ScriptModule):
        return
    if original is nn.Linear:
        module.__class__ = _subclass(original, _linear_forward)
    elif original in CONVOLUTIONS:
        module.__class__ = _subclass(original, _conv_forward)
    elif (traced := trace(module, original.forward)) and (program := fuse(module, traced)):
        vars(module)[_PROGRAM] = program
        module.__class__ = _subclass(original, _fused_forward(original.forward))
    elif rewritten := rewrite(original.forward):
        module.__class__ = _subclass(original, rewritten.function)


def _unswitch(module: nn.Module) -> None:
    if kind(module) is not type(module):
        module.__class__ = kind(module)
        vars(module).pop(_PROGRAM, None)


def _joined(module: nn.Module) -> list[Sequence[nn.Module]]:
    original: Any = kind(module)
    edit = original is not type(module) and (vars(module).get(_PROGRAM) or rewrite(original.forward))
    groups = [[module._modules.get(name) for name in names] for names in edit.joined] if edit else []
    return [layers for layers in groups if joinable(layers)]


# PyTorch's layers call their argument `input`.
def _linear_forward(self: nn.Module, input: torch.Tensor) -> torch.Tensor:
    return run_linear(self, input)


def _conv_forward(self: nn.Module, input: torch.Tensor) -> torch.Tensor:
    return run_conv(self, input) if zero_padded(self) else self._conv_forward(input, self.weight, self.bias)


@cache
def _fused_forward(original: Function) -> Function:
    def forward(self: nn.Module, *arguments: Any, **keywords: Any) -> Any:
        program = self._tilepick_program
        if len(arguments) == 1 and not keywords and program is not None and program.holds(self):
            return program.run(self, arguments[0])
        return original(self, *arguments, **keywords)

    return forward


@cache
def _subclass(original: type, forward: Function) -> type:
    members = {
        "__module__": original.__module__,
        "__reduce_ex__": _reduce,
        "_tilepick_original": original,
        _PROGRAM: None,
        "forward": forward,
    }
    return type(original)(original.__name__, (original,), members)


def _reduce(module: nn.Module, protocol: int) -> tuple[Any, ...]:
    """Copies and pickles are of the plain module, so a saved model loads without tilepick."""
    state = {name: value for name, value in module.__getstate__().items() if name != _PROGRAM}
    return object.__new__, (kind(module),), state
