"""Routing a model's eager calls to our operators.

Nothing of the model is edited. A switched module only gets the setting that `Module.compile` uses, which takes the
place of its `__call__` and which copies and pickles leave out. Its own `forward`, hooks and patches still run, and
what is routed is the calls that they make of PyTorch's functions.
"""

import re
import weakref
from collections.abc import Callable, Iterator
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
from torch.overrides import TorchFunctionMode, _get_current_function_mode_stack, _pop_mode_temporarily
from torch.utils._device import DeviceContext

from ..dispatcher import Dispatcher
from .attention import scaled_dot_product_attention
from .conv import FUNCTIONS, conv
from .linear import LINEAR, linear
from .operators import OBSERVER, is_plain
from .plans import Plan
from .state import STATE, use

Model = TypeVar("Model", bound=nn.Module)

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
    """Calls a module, and watches it for as long as that leads to a launch."""

    def __init__(self, module: nn.Module) -> None:
        self._module = weakref.ref(module)  # so that deleting a model frees its memory at once

    def call(self, *arguments: Any, **keywords: Any) -> Any:
        module: Any = self._module()
        if is_compiling():
            return module._call_impl(*arguments, **keywords)
        if _len_torch_function_stack():
            modes = _get_current_function_mode_stack()
            if isinstance(modes[-1], Watcher):  # its parent's
                with _pop_mode_temporarily():
                    return self.call(*arguments, **keywords)
            if not all(isinstance(mode, DeviceContext) for mode in modes):  # they expect PyTorch's own functions
                return module._call_impl(*arguments, **keywords)
        x: Any = arguments[0] if arguments else next(iter(keywords.values()), None)
        try:
            key = (self, x.shape, x.dtype, x.is_cpu, is_grad_enabled(), _is_any_autocast_enabled())
            idle = STATE.thread.idle.get(key)
        except (AttributeError, RuntimeError, TypeError):  # it is no tensor, or its sizes are ragged or symbolic
            return module._call_impl(*arguments, **keywords)
        if idle is not None:
            for plan in idle:
                if not plan.still_idle():
                    break
            else:
                return self._unwatched(module, arguments, keywords)
        if _len_torch_dispatch_stack():
            return module._call_impl(*arguments, **keywords)
        with Watcher() as watcher:
            result = module._call_impl(*arguments, **keywords)
        if all(plan.is_idle for plan in watcher.seen) and isinstance(x, torch.Tensor):
            STATE.thread.note_idle(key, watcher.seen)
        return result

    def _unwatched(self, module: Any, arguments: tuple[Any, ...], keywords: dict[str, Any]) -> Any:
        return module._call_impl(*arguments, **keywords)


# PyTorch's own layers are called directly while they are as it wrote them, which wins back the time of the look-up.


class LinearRoute(Route):
    def call(self, *arguments: Any, **keywords: Any) -> Any:
        module: Any = self._module()
        if (
            not is_compiling()
            and len(arguments) == 1
            and type(arguments[0]) is torch.Tensor
            and type(module) is nn.Linear
            and functional.linear is torch_linear
            and not (keywords or _len_torch_function_stack() or _len_torch_dispatch_stack())
            and _as_written(module, _LINEAR_GLOBALS)
        ):
            return linear(arguments[0], module._parameters["weight"], module._parameters["bias"])
        return super().call(*arguments, **keywords)


class ConvRoute(Route):
    def _unwatched(self, module: Any, arguments: tuple[Any, ...], keywords: dict[str, Any]) -> Any:
        if (
            len(arguments) == 1
            and not keywords
            and type(module) is nn.Conv2d
            and module.padding_mode == "zeros"
            and getattr(module._conv_forward, "__globals__", None) is _CONV_GLOBALS
            and _as_written(module, _CONV_GLOBALS)
        ):
            tensors = (arguments[0], module._parameters["weight"], module._parameters["bias"])
            return functional.conv2d(*tensors, module.stride, module.padding, module.dilation, module.groups)
        return module._call_impl(*arguments, **keywords)


def _as_written(module: nn.Module, namespace: Any) -> bool:
    """Whether calling the layer would do nothing but run the `forward` of PyTorch's source file on its parameters."""
    return (
        "forward" not in module.__dict__
        and getattr(type(module).forward, "__globals__", None) is namespace
        and "weight" in module._parameters
        and "bias" in module._parameters
        and not _hooked(module)
    )


def _hooked(module: nn.Module) -> Any:
    return (
        module._forward_hooks
        or module._forward_pre_hooks
        or module._backward_hooks
        or module._backward_pre_hooks
        or modules._global_forward_hooks
        or modules._global_forward_pre_hooks
        or modules._global_backward_hooks
        or modules._global_backward_pre_hooks
    )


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

    def __init__(self) -> None:
        self.seen: list[Plan] = []

    def __torch_function__(
        self, function: Any, types: Any, arguments: tuple[Any, ...] = (), keywords: dict[str, Any] | None = None
    ) -> Any:
        keywords = keywords or {}
        ours = ROUTED.get(function)
        tensors = ours and [each for each in (*arguments, *keywords.values()) if isinstance(each, torch.Tensor)]
        if ours and tensors and "out" not in keywords and all(map(is_plain, tensors)):
            outer, OBSERVER.seen = OBSERVER.seen, self.seen
            try:
                with torch._C.DisableTorchFunction():  # a default device is nothing to our operators
                    if (result := ours(*arguments, **keywords)) is not None:
                        return result
            finally:
                OBSERVER.seen = outer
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
