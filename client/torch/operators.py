"""The way from a function of ours to a kernel or to PyTorch, eagerly and through torch.library.

`tilepick::NAME` is a composite: where a gradient or a cast is needed it becomes PyTorch's own operators. Otherwise it
becomes `tilepick::launch_NAME`, which compilers leave whole. Plain eager calls go round both, since PyTorch's
dispatcher would double their host time.
"""

import threading
from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Sequence
from typing import Any, ClassVar

import torch
from torch._C import (
    _are_functorch_transforms_active,
    _disabled_torch_function_impl,
    _get_deterministic_algorithms,
    _is_any_autocast_enabled,
    _is_torch_function_mode_enabled,
    _is_tracing,
    _len_torch_dispatch_stack,
)
from torch.autograd import forward_ad
from torch.compiler import is_compiling

from ...kernels.errors import FieldError
from ...kernels.problem import Problem
from .launching import POINTER_ALIGNMENT, Call, Form, Layout
from .plans import Plan, ProblemPlan, TorchCall
from .state import STATE

MAX_PLANS = 1 << 14
PLAIN_TYPES = (torch.Tensor, torch.nn.Parameter)
HALF_DTYPES = (torch.float16, torch.bfloat16)

NEEDS_GRADIENT = "it needs a gradient"
AUTOCAST = "autocast is on, which only the torch.compile back end follows"
SUBCLASS = "an operand is a tensor subclass with operators of its own"
NOT_DETERMINISTIC = "its winner is not deterministic, and PyTorch has been told to be"
TF32 = "PyTorch may use TF32, against which nothing was timed"

Tensors = tuple[Any, ...]
Options = tuple[Any, ...]

LIBRARY = torch.library.Library("tilepick", "DEF")
# By their `tilepick::launch_NAME`.
OPERATORS: dict[Any, "Operator"] = {}


class Observer(threading.local):
    seen: list[Plan] | None = None  # where a caller collects the plans that its calls follow
    counting = True  # a compiled graph counts its own calls


OBSERVER = Observer()


class Operator(ABC):
    """Its arguments are tensors, some of them None, and then options."""

    name: ClassVar[str]
    schema: ClassVar[str]
    returns: ClassVar[str] = "Tensor"  # or "Tensor[]"
    # For each tensor argument, the name of the problem's tensor that starts at its address.
    operands: ClassVar[tuple[str, ...]]

    def __init__(self) -> None:
        launch = f"launch_{self.name}"
        LIBRARY.define(f"{self.name}({self.schema}) -> {self.returns}")
        LIBRARY.impl(self.name, self._decompose, "CompositeImplicitAutograd")
        LIBRARY.define(f"{launch}({self.schema}) -> {self.returns}", tags=(torch.Tag.needs_exact_strides,))
        LIBRARY.impl(launch, self._launch, "CompositeExplicitAutograd")
        torch.library.register_fake(f"tilepick::{launch}", self.output, lib=LIBRARY)
        self._composite = getattr(torch.ops.tilepick, self.name).default
        self._single = self.returns == "Tensor"
        self.opaque = getattr(torch.ops.tilepick, launch).default
        OPERATORS[self.opaque] = self

    @abstractmethod
    def pytorch(self, *arguments: Any) -> Any:
        """The same function from PyTorch's operators. It takes whatever they take, and raises what they raise."""

    @abstractmethod
    def limit(self, *arguments: Any) -> str | None:
        """Why `output` and `describe` do not apply. Sizes may be symbolic."""

    @abstractmethod
    def output(self, *arguments: Any) -> Any:
        """Allocated, not filled."""

    @abstractmethod
    def describe(self, output: Any, *arguments: Any) -> Call:
        """Raises a FieldError where it is no problem of ours."""

    def flops(self, *arguments: Any) -> int:
        """Of a call that is no problem of ours, for the report."""
        return 0

    def vendor(self, instance: str) -> TorchCall:
        """The PyTorch call that won under this name, if any did. Unlike `pytorch` it needs no gradient."""
        return self.pytorch

    def differentiable(self, *arguments: Any) -> TorchCall | None:
        """The same function with a backward pass that calls our operators, where there is one."""
        return None

    def note_idle(self, plan: Plan, tensors: Tensors, options: Options) -> None:  # noqa: B027
        """Told of a call that went to PyTorch, so that the next one like it can be sent there sooner."""

    def call(self, tensors: Tensors, options: Options) -> Any:
        plain = True
        for tensor in tensors:
            if tensor is not None and type(tensor) not in PLAIN_TYPES and not is_plain(tensor):
                plain = False
        if is_compiling() or _len_torch_dispatch_stack():
            return (self._composite if plain else self.pytorch)(*tensors, *options)
        if _is_tracing() or _are_functorch_transforms_active() or forward_ad._current_level >= 0:
            return self.pytorch(*tensors, *options)
        if not plain:  # sharded and quantised tensors know PyTorch's operators, and not ours
            return self.leave(SUBCLASS, tensors, options)
        if _is_any_autocast_enabled():
            return self.leave(AUTOCAST, tensors, options)
        if _needs_gradient(tensors):
            return self._train(tensors, options)
        # On the meta device PyTorch would run only `output`, and a recording would miss the call.
        if _is_torch_function_mode_enabled() and not tensors[0].is_meta:
            return self._composite(*tensors, *options)
        return self._run(tensors, options)

    def launch_if(self, admits: Callable[[Problem], object], tensors: Tensors, options: Options) -> Any:
        """The result of the call's winner, or None, for a caller that has a kernel of its own to fall back on."""
        plan = self._plan(tensors, options)
        if plan is None or plan.launcher is None or plan.problem is None or not admits(plan.problem):
            return None
        plan.tally.calls += 1
        outputs = plan.launcher.launch(tensors)
        return outputs[0] if self._single else outputs

    def leave(self, reason: str, tensors: Tensors, options: Options) -> Any:
        """Make PyTorch's call, and count it under the reason."""
        result = self.pytorch(*tensors, *options)
        self.count_left(reason, tensors, options)
        return result

    def count_left(self, reason: str, tensors: Tensors, options: Options) -> None:
        # Fake tensors and proxies stand for no work, and nested tensors have no shape.
        if isinstance(tensors[0], torch.Tensor) and not tensors[0].is_nested:
            flops = self.flops(*tensors, *options)
            if type(flops) is int:
                self._count(Plan(self.name, tensors[0].device, flops, reason, self.pytorch), tensors, options)

    def form(self, tensors: Tensors, options: Options) -> Form | str:
        """The call as a problem, or why it is none."""
        if reason := _irregular(tensors) or self.limit(*tensors, *options):
            return reason
        output = self.output(*tensors, *options)
        try:
            call = self.describe(output, *tensors, *options)
        except FieldError as error:
            return str(error)
        if reason := call.misfit():
            return reason
        outputs = [Layout.of(each) for each in ([output] if self._single else output)]
        views = {tensor.name: Layout.of(call.views[tensor.name]) for tensor in call.problem.tensors()}
        return Form(call.problem, tensors[0].device, self.operands, outputs, views)

    def _plan(self, tensors: Tensors, options: Options) -> Plan | None:
        key: list[Hashable] = [self, options]
        try:
            for tensor in tensors:
                if tensor is None:
                    key.append(None)
                else:
                    misalignment = tensor.data_ptr() % POINTER_ALIGNMENT
                    key += (tensor.shape, tensor.stride(), tensor.dtype, tensor.device, tensor.is_neg(), misalignment)
        except RuntimeError:  # sparse and nested tensors have no strides
            return None
        plans, signature = STATE.thread.plans, tuple(key)
        plan: Plan | None = plans.get(signature)
        if plan is None:
            if len(plans) >= MAX_PLANS:
                plans.clear()
            form = self.form(tensors, options)
            if isinstance(form, str):
                plan = Plan(self.name, tensors[0].device, self.flops(*tensors, *options), form, self.pytorch)
            else:
                plan = ProblemPlan(form, self.vendor)
            plans[signature] = plan
        plan.follow()
        return plan

    def _run(self, tensors: Tensors, options: Options, exact_strides: bool = False) -> Any:
        plan = self._plan(tensors, options)
        if plan is None:
            return self.pytorch(*tensors, *options)
        tally = plan.tally
        if plan.launcher is not None and (reason := overruled(tally.choice.winner, tensors[0].dtype, tally.device)):
            plan = Plan(tally.what, tally.device, tally.flops, reason, plan.fallback)
            plan.is_idle = False  # the setting may be changed back
        self._count(plan, tensors, options)
        if plan.launcher is not None:
            outputs = plan.launcher.launch(tensors)
            return outputs[0] if self._single else outputs
        if plan.problem is not None and tensors[0].is_meta:  # where PyTorch's convolution forgets the layout
            return self.output(*tensors, *options)
        result = plan.fallback(*tensors, *options)
        if not exact_strides:
            return result
        # Compiled code counts on the strides that `output` promised, and PyTorch may have chosen others.
        output = self.output(*tensors, *options)
        return _laid_out(result, output) if self._single else list(map(_laid_out, result, output))

    def _train(self, tensors: Tensors, options: Options) -> Any:
        """A backward pass in Python costs host time, so it is used only where the forward pass has a winner."""
        function = self.differentiable(*tensors, *options)
        if function is None or (plan := self._plan(tensors, options)) is None:
            return self.leave(NEEDS_GRADIENT, tensors, options)
        if plan.launcher is not None or (plan.problem is not None and STATE.recordings):
            return function(*tensors, *options)
        self._count(plan, tensors, options)
        return self.pytorch(*tensors, *options)

    def _count(self, plan: Plan, tensors: Tensors, options: Options) -> None:
        observer = OBSERVER
        if not observer.counting:
            return
        plan.tally.calls += 1
        if observer.seen is not None:
            observer.seen.append(plan)
        elif plan.is_idle:
            self.note_idle(plan, tensors, options)
        for calls in STATE.recordings:
            if plan.problem is not None:
                calls[plan.problem] += 1

    def _decompose(self, *arguments: Any) -> Any:
        tensors = arguments[: len(self.operands)]
        transformed = _is_any_autocast_enabled() or _are_functorch_transforms_active() or forward_ad._current_level >= 0
        if transformed or _needs_gradient(tensors) or _irregular(tensors) or self.limit(*arguments):
            return self.pytorch(*arguments)
        return self.opaque(*arguments)

    def _launch(self, *arguments: Any) -> Any:
        return self._run(*self.split(arguments), exact_strides=True)

    def split(self, arguments: Sequence[Any]) -> tuple[Tensors, Options]:
        count = len(self.operands)
        options = [tuple(option) if isinstance(option, list) else option for option in arguments[count:]]
        return tuple(arguments[:count]), tuple(options)


def is_plain(tensor: Any) -> bool:
    """Whether its class, which may be a subclass of Parameter, leaves every operator as it is."""
    kind = type(tensor)
    if kind in PLAIN_TYPES:
        return True
    own_functions = getattr(kind, "__torch_function__", None) is not _disabled_torch_function_impl
    return not own_functions and kind.__torch_dispatch__ is torch.Tensor.__torch_dispatch__


def overruled(winner: Any, dtype: torch.dtype, device: torch.device) -> str | None:
    """Why PyTorch's settings of the moment rule a winner out."""
    if _get_deterministic_algorithms() and not winner.instance.deterministic:
        return NOT_DETERMINISTIC
    if dtype is torch.float32 and device.type == "cuda" and torch.backends.cuda.matmul.fp32_precision == "tf32":
        return TF32
    return None


def _laid_out(result: torch.Tensor, output: torch.Tensor) -> torch.Tensor:
    return result if result.stride() == output.stride() and not result.storage_offset() else output.copy_(result)


def _needs_gradient(tensors: Tensors) -> bool:
    return bool(torch.is_grad_enabled()) and any(tensor is not None and tensor.requires_grad for tensor in tensors)


def _irregular(tensors: Tensors) -> str | None:
    for tensor in tensors:
        if tensor is None:
            continue
        if tensor.layout != torch.strided or tensor.is_nested:
            return "an operand is sparse or nested"
        if tensor.is_neg():
            return "an operand is a negated view"
        if tensor.device != tensors[0].device:
            return "its operands are on several devices"
    return None
