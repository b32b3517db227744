"""Routing a model's eager calls to our operators.

Nothing of the model is edited. A switched module only gets the setting that `Module.compile` uses, which takes the
place of its `__call__` and which copies and pickles leave out. Its own `forward`, hooks and patches still run, and
what is routed is the calls that they make of PyTorch's functions.
"""

import re
import weakref
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any, TypeVar

import torch
from torch import is_grad_enabled, nn
from torch._C import _is_any_autocast_enabled, _len_torch_dispatch_stack, _len_torch_function_stack
from torch._C._nn import linear as torch_linear
from torch.compiler import is_compiling
from torch.nn import functional
from torch.nn.modules import module as modules
from torch.overrides import (
    TorchFunctionMode,
    _get_current_function_mode,
    _get_current_function_mode_stack,
    _pop_mode_temporarily,
)
from torch.utils._device import DeviceContext

from ..dispatcher import Dispatcher
from .attention import scaled_dot_product_attention
from .conv import FUNCTIONS, conv
from .linear import LINEAR
from .operators import OBSERVER, is_plain
from .plans import Plan
from .state import STATE, use

Model = TypeVar("Model", bound=nn.Module)

_MAX_IDLE = 256
_ATTENTION = re.compile("attention|attn", re.IGNORECASE)
_LINEAR_GLOBALS: dict[str, Any] = vars(nn.modules.linear)
_CONV_GLOBALS: dict[str, Any] = vars(nn.modules.conv)


def switch(model: Model, dispatcher: Dispatcher | None = None, *, predicted: bool = False) -> Model:
    """Send the model's linear, convolution and attention calls to our operators. A dispatcher is passed on to `use`."""
    if dispatcher is not None:
        use(dispatcher, predicted=predicted)
    _switch(model)
    return model


def restore(model: Model) -> Model:
    """Undo `switch`."""
    for module in model.modules():
        _restore(module)
    return model


@contextmanager
def switched_for_now(model: nn.Module) -> Iterator[None]:
    switched = _switch(model)
    try:
        yield
    finally:
        for module in switched:
            _restore(module)


def _switch(model: nn.Module) -> list[nn.Module]:
    switched = [each for each in model.modules() if each._compiled_call_impl is None and _may_multiply(each)]
    for module in switched:
        route = {nn.Linear: LinearRoute, nn.Conv2d: ConvRoute}.get(type(module), Route)
        vars(module).update(_compiled_call_impl=route(module).call, _replicate_for_data_parallel=_Replicate(module))
    return switched


def _restore(module: nn.Module) -> None:
    if isinstance(getattr(module._compiled_call_impl, "__self__", None), Route):
        del module._compiled_call_impl, module._replicate_for_data_parallel


def _may_multiply(module: nn.Module) -> bool:
    """Watching a module costs host time, so only likely ones are watched. A wrong guess changes no result."""
    # MultiheadAttention takes a slower path when it finds that it is watched.
    if isinstance(module, torch.jit.ScriptModule | nn.Embedding | nn.MultiheadAttention):
        return False
    if isinstance(module, nn.Linear | nn.Conv1d | nn.Conv2d | nn.Conv3d):
        return True
    weight = module._parameters.get("weight")
    if weight is not None and not nn.parameter.is_lazy(weight) and weight.dim() == 2:
        return True
    has_children_that_mind = any(isinstance(each, nn.MultiheadAttention) for each in module.modules())
    return bool(_ATTENTION.search(type(module).__name__)) and not has_children_that_mind


class Route:
    """Calls a module, and watches it for as long as that leads to a launch.

    Every line on the way to `_unwatched` is paid for by each call that stays with PyTorch.
    """

    def __init__(self, module: nn.Module) -> None:
        self._module = weakref.ref(module)  # so that deleting a model frees its memory at once
        self._idle: dict[Hashable, Sequence[Plan]] = {}  # by input, the plans of a call that launched nothing
        self._setting = STATE.thread  # under which those were made

    def call(self, *arguments: Any, **keywords: Any) -> Any:
        module: Any = self._module()
        if is_compiling():
            return module._call_impl(*arguments, **keywords)
        if _len_torch_function_stack() and isinstance(_get_current_function_mode(), Watcher):  # its parent's
            with _pop_mode_temporarily():
                return self.call(*arguments, **keywords)
        x: Any = arguments[0] if arguments else next(iter(keywords.values()), None)
        try:
            key = (x.shape, x.dtype, x.is_cpu, is_grad_enabled(), _is_any_autocast_enabled())
            idle = self._idle.get(key)
        except (AttributeError, RuntimeError, TypeError):  # it is no tensor, or its sizes are ragged or symbolic
            return module._call_impl(*arguments, **keywords)
        if idle is not None and self._setting is STATE.thread:
            for plan in idle:
                if not plan.still_idle():
                    break
            else:
                return self._unwatched(module, arguments, keywords)
        if _under_a_mode() or not isinstance(x, torch.Tensor):
            return module._call_impl(*arguments, **keywords)
        seen: list[Plan] = []
        result = self._watched(module, arguments, keywords, seen)
        if all(plan.is_idle for plan in seen) and not STATE.recordings:
            if self._setting is not STATE.thread or len(self._idle) >= _MAX_IDLE:
                self._idle, self._setting = {}, STATE.thread
            self._idle[key] = seen
        return result

    def _watched(self, module: Any, arguments: tuple[Any, ...], keywords: dict[str, Any], seen: list[Plan]) -> Any:
        with Watcher(seen):
            return module._call_impl(*arguments, **keywords)

    def _unwatched(self, module: Any, arguments: tuple[Any, ...], keywords: dict[str, Any]) -> Any:
        return module._call_impl(*arguments, **keywords)


# PyTorch's own layers are called directly while they are as it wrote them, which wins back the time of the look-up.


class LinearRoute(Route):
    def _watched(self, module: Any, arguments: tuple[Any, ...], keywords: dict[str, Any], seen: list[Plan]) -> Any:
        tensors = _as_written(module, nn.Linear, _LINEAR_GLOBALS, arguments, keywords)
        if tensors is None or functional.linear is not torch_linear or _len_torch_function_stack():
            return super()._watched(module, arguments, keywords, seen)
        return _observed(seen, _linear, *tensors)

    def _unwatched(self, module: Any, arguments: tuple[Any, ...], keywords: dict[str, Any]) -> Any:
        if tensors := _as_written(module, nn.Linear, _LINEAR_GLOBALS, arguments, keywords):
            return functional.linear(*tensors)
        return module._call_impl(*arguments, **keywords)


class ConvRoute(Route):
    def _unwatched(self, module: Any, arguments: tuple[Any, ...], keywords: dict[str, Any]) -> Any:
        tensors = _as_written(module, nn.Conv2d, _CONV_GLOBALS, arguments, keywords)
        unpatched = getattr(module._conv_forward, "__globals__", None) is _CONV_GLOBALS
        if tensors and unpatched and module.padding_mode == "zeros":
            return functional.conv2d(*tensors, module.stride, module.padding, module.dilation, module.groups)
        return module._call_impl(*arguments, **keywords)


def _as_written(module: Any, kind: Any, source: Any, arguments: tuple[Any, ...], keywords: dict[str, Any]) -> Any:
    """The input, weight and bias, if the call would do nothing but run `forward` as PyTorch's source file has it."""
    state = module.__dict__
    if (
        keywords
        or type(module) is not kind
        or "forward" in state
        or state["_forward_hooks"]
        or state["_forward_pre_hooks"]
        or state["_backward_hooks"]
        or state["_backward_pre_hooks"]
        or modules._global_forward_hooks
        or modules._global_forward_pre_hooks
        or modules._global_backward_hooks
        or modules._global_backward_pre_hooks
    ):
        return None
    try:
        (x,), parameters = arguments, state["_parameters"]
        return (x, parameters["weight"], parameters["bias"]) if kind.forward.__globals__ is source else None
    except (AttributeError, KeyError, ValueError):
        return None


def _under_a_mode() -> bool:
    """One of the caller's, which expects PyTorch's own functions. A default device is nothing to our operators."""
    modes = _get_current_function_mode_stack() if _len_torch_function_stack() else ()
    return bool(_len_torch_dispatch_stack()) or not all(isinstance(mode, DeviceContext) for mode in modes)


def _observed(seen: list[Plan], function: Callable[..., Any], *arguments: Any, **keywords: Any) -> Any:
    outer, OBSERVER.seen = OBSERVER.seen, seen
    try:
        return function(*arguments, **keywords)
    finally:
        OBSERVER.seen = outer


class _Replicate:
    """DataParallel copies a module's attributes, and its replicas would otherwise call the original."""

    def __init__(self, module: nn.Module) -> None:
        self._module = weakref.ref(module)

    def __call__(self) -> nn.Module:
        module: Any = self._module()
        replica = type(module)._replicate_for_data_parallel(module)
        _restore(replica)
        return replica

    def __reduce__(self) -> tuple[Any, ...]:
        module = self._module()
        return partial, (type(module)._replicate_for_data_parallel, module)  # type: ignore[union-attr]


class Watcher(TorchFunctionMode):  # type: ignore[misc]
    """Hands the calls of the functions in ROUTED to our operators, and notes the plans that they follow."""

    def __init__(self, seen: list[Plan]) -> None:
        self._seen = seen

    def __torch_function__(
        self, function: Any, types: Any, arguments: tuple[Any, ...] = (), keywords: dict[str, Any] | None = None
    ) -> Any:
        keywords = keywords or {}
        ours = ROUTED.get(function)
        tensors = ours and [each for each in (*arguments, *keywords.values()) if isinstance(each, torch.Tensor)]
        if ours and tensors and "out" not in keywords and all(map(is_plain, tensors)):
            with torch._C.DisableTorchFunction():
                if (result := _observed(self._seen, ours, *arguments, **keywords)) is not None:
                    return result
        return function(*arguments, **keywords)


# The parameters have PyTorch's names. None leaves the call to it.


def _linear(input: Any, weight: Any, bias: Any = None) -> Any:
    return LINEAR.call((input, weight, bias, None, None), ("",))


def _addmm(input: Any, mat1: Any, mat2: Any, *rest: Any, **factors: Any) -> Any:
    plain = not (rest or factors) and all(torch.is_tensor(each) for each in (input, mat1, mat2))
    return _linear(mat1, mat2.t(), input) if plain and (input.dim(), mat1.dim(), mat2.dim()) == (1, 2, 2) else None


def _conv(
    rank: int,
    input: Any,
    weight: Any,
    bias: Any = None,
    stride: Any = 1,
    padding: Any = 0,
    dilation: Any = 1,
    groups: int = 1,
) -> Any:
    numbers = all(isinstance(each, int | tuple | list) for each in (stride, padding, dilation))
    return conv(input, weight, bias, stride, padding, dilation, groups) if numbers and weight.dim() == rank else None


ROUTED: dict[Any, Callable[..., Any]] = {
    torch_linear: _linear,
    torch.addmm: _addmm,
    torch._C._nn.scaled_dot_product_attention: scaled_dot_product_attention,
    **{function: partial(_conv, rank) for rank, function in FUNCTIONS.items()},
}
