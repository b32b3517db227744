"""The way from a function of ours to a kernel or to PyTorch, eagerly and through torch.library.

`tilepick::NAME` is a composite: where a gradient or a cast is needed it becomes PyTorch's own operators, so autograd
never sees a kernel of ours. Otherwise it becomes `tilepick::launch_NAME`, which compilers leave whole. Plain eager
calls go round both, since PyTorch's dispatcher would double their host time.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable
from typing import Any, ClassVar

import torch
from torch._C import (
    _are_functorch_transforms_active,
    _is_any_autocast_enabled,
    _is_torch_function_mode_enabled,
    _is_tracing,
    _len_torch_dispatch_stack,
)
from torch.autograd import forward_ad
from torch.compiler import is_compiling

from ...kernels.errors import FieldError
from .launching import Call, Form
from .plans import STATE, Plan, TorchCall

MAX_PLANS = 1 << 14
PLAIN_TYPES = (torch.Tensor, torch.nn.Parameter)

Function = Callable[..., Any]
Tensors = tuple[Any, ...]
Options = tuple[Any, ...]

_LIBRARY = torch.library.Library("tilepick", "DEF")


class Operator(ABC):
    """Its arguments are tensors, some of them None, and then options. The output has the first one's dtype."""

    name: ClassVar[str]
    schema: ClassVar[str]
    # For each tensor argument, the name of the problem's tensor that starts at its address.
    operands: ClassVar[tuple[str, ...]]

    def __init__(self) -> None:
        launch = f"launch_{self.name}"
        _LIBRARY.define(f"{self.name}({self.schema}) -> Tensor")
        _LIBRARY.impl(self.name, self._decompose, "CompositeImplicitAutograd")
        _LIBRARY.define(f"{launch}({self.schema}) -> Tensor", tags=(torch.Tag.needs_exact_strides,))
        _LIBRARY.impl(launch, self._launch, "CompositeExplicitAutograd")
        torch.library.register_fake(f"tilepick::{launch}", self.output, lib=_LIBRARY)
        self._composite = getattr(torch.ops.tilepick, self.name).default
        self._opaque = getattr(torch.ops.tilepick, launch).default

    @abstractmethod
    def pytorch(self, *arguments: Any) -> torch.Tensor:
        """The same function from PyTorch's operators. It takes whatever they take, and raises what they raise."""

    @abstractmethod
    def suits(self, *arguments: Any) -> bool:
        """Whether `output` and `describe` apply. Sizes may be symbolic."""

    @abstractmethod
    def output(self, *arguments: Any) -> torch.Tensor:
        """Allocated, not filled."""

    @abstractmethod
    def describe(self, output: torch.Tensor, *arguments: Any) -> Call | None:
        """None, or a FieldError, where it is no problem of ours."""

    def vendor(self, instance: str) -> TorchCall:
        """The PyTorch call that won under this name, if any did. Unlike `pytorch` it needs no gradient."""
        return self.pytorch

    def call(self, tensors: Tensors, options: Options) -> torch.Tensor:
        for tensor in tensors:
            # Sharded and quantised tensors know PyTorch's operators, and not ours.
            if tensor is not None and type(tensor) not in PLAIN_TYPES:
                return self.pytorch(*tensors, *options)
        # On the meta device PyTorch would run only `output`, and a recording would miss the call.
        if (
            is_compiling()
            or _len_torch_dispatch_stack()
            or (_is_torch_function_mode_enabled() and not tensors[0].is_meta)
        ):
            return self._composite(*tensors, *options)
        if _transformed(tensors) or _is_tracing():
            return self.pytorch(*tensors, *options)
        result = self._run(tensors, options)
        return result(*tensors, *options) if callable(result) else result

    def _run(self, tensors: Tensors, options: Options) -> torch.Tensor | TorchCall:
        """Our kernel's output, or else the PyTorch call to make."""
        key: tuple[Hashable, ...] = (self.name, options)
        try:
            for tensor in tensors:
                key += (None,) if tensor is None else (tensor.shape, tensor.stride(), tensor.dtype, tensor.device)
        except RuntimeError:  # sparse and nested tensors have no strides
            return self.pytorch
        plans = STATE.thread.plans
        try:
            plan = plans[key]
        except KeyError:
            if len(plans) >= MAX_PLANS:
                plans.clear()
            plan = plans[key] = self._plan(tensors, options)
        if plan is None:
            return self.pytorch
        if STATE.recordings:
            for calls in STATE.recordings:
                calls[plan.problem] += 1
            if tensors[0].is_meta:  # where PyTorch's convolution forgets the layout
                return self.output
        if (launcher := plan.launcher()) is not None and (output := launcher.launch(tensors)) is not None:
            return output
        return plan.fallback

    def _plan(self, tensors: Tensors, options: Options) -> Plan | None:
        if not _dense(tensors) or not self.suits(*tensors, *options):
            return None
        output = self.output(*tensors, *options)
        try:
            call = self.describe(output, *tensors, *options)
        except FieldError:
            return None
        if call is None or not call.fits():
            return None
        layout = (tuple(output.shape), output.stride(), output.dtype)
        return Plan(Form(call.problem, self.operands, call.adjoining, output.device, layout), self.vendor)

    def _decompose(self, *arguments: Any) -> torch.Tensor:
        tensors = arguments[: len(self.operands)]
        if _transformed(tensors) or not _dense(tensors) or not self.suits(*arguments):
            return self.pytorch(*arguments)
        return self._opaque(*arguments)

    def _launch(self, *arguments: Any) -> torch.Tensor:
        count = len(self.operands)
        options = tuple([tuple(option) if type(option) is list else option for option in arguments[count:]])
        result = self._run(arguments[:count], options)
        if not callable(result):
            return result
        # Compiled code counts on the strides that `output` promised, and PyTorch may have chosen others.
        result, output = result(*arguments[:count], *options), self.output(*arguments)
        return result if result.stride() == output.stride() and not result.storage_offset() else output.copy_(result)


def _transformed(tensors: Tensors) -> bool:
    """Whether autograd, autocast or torch.func has a say in this call."""
    if torch.is_grad_enabled() and any(tensor is not None and tensor.requires_grad for tensor in tensors):
        return True
    return bool(_is_any_autocast_enabled() or _are_functorch_transforms_active() or forward_ad._current_level >= 0)


def _dense(tensors: Tensors) -> bool:
    device = tensors[0].device
    return all(
        tensor.layout == torch.strided and not tensor.is_nested and tensor.device == device
        for tensor in tensors
        if tensor is not None
    )
