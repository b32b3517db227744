"""One instance, bound to one kind of call. Every line of a `launch` is paid for by each eager call."""

import copy
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import torch

from ...kernels.dtypes import DTYPES
from ...kernels.errors import FieldError
from ...kernels.kernel import Kernel
from ...kernels.launch import WORKSPACE, round_up
from ...kernels.problem import Problem
from ...kernels.provider import Candidate
from ...kernels.runtimes.base import Launch, Runtime, Work
from ...kernels.tensor import Tensor
from ...kernels.torch_candidate import TorchCandidate

POINTER_ALIGNMENT = 16
WORKSPACE_ALIGNMENT = 256
MAX_REMEMBERED = 1024

# Reversed, so that float32 is fp32 and not tf32.
_DTYPE_NAMES = {getattr(torch, each.numpy, None): name for name, each in reversed(DTYPES.items())}


def dtype_name(dtype: torch.dtype) -> str | None:
    return _DTYPE_NAMES.get(dtype)


def layout_name(tensor: torch.Tensor) -> str:
    """Of a tensor indexed by batch, head, token and dimension."""
    return "bshd" if tensor.stride(1) < tensor.stride(2) else "bhsd"


def alignment_bytes(*tensors: torch.Tensor | None) -> int:
    """The largest power of two, up to 16, that divides every address."""
    bits = POINTER_ALIGNMENT
    for tensor in tensors:
        bits |= 0 if tensor is None else tensor.data_ptr()
    return bits & -bits


class Layout(NamedTuple):
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: torch.dtype

    @classmethod
    def of(cls, tensor: torch.Tensor) -> "Layout":
        return cls(tuple(tensor.shape), tensor.stride(), tensor.dtype)


@dataclass(frozen=True, slots=True)
class Call:
    """A call seen as a problem."""

    problem: Problem
    # The arguments and the outputs, indexed as the problem's tensors are.
    views: Mapping[str, torch.Tensor]
    # The tensors whose first axis may be of any size, as a pool of pages is.
    pools: Sequence[str] = ()

    def misfit(self) -> str | None:
        """Why an operand does not lie in memory as the problem says."""
        for tensor in map(_as_held, self.problem.tensors()):
            view, first = self.views[tensor.name], int(tensor.name in self.pools)
            if dtype_name(view.dtype) != tensor.dtype or tuple(view.shape[first:]) != tensor.shape[first:]:
                return f"its operand {tensor.name} has another dtype or shape than our kernels take"
            axes = zip(view.shape, view.stride(), tensor.strides, strict=True)
            if any(size > 1 and given != wanted for size, given, wanted in axes):
                return f"its operand {tensor.name} has strides that our kernels do not take"
            if alignment_bytes(view) < self.problem.alignment_bytes:
                return f"its operand {tensor.name} does not start at a multiple of {POINTER_ALIGNMENT} bytes"
        return None


def _as_held(tensor: Tensor) -> Tensor:
    """PyTorch holds 4-bit elements as bytes, and in one line if the tensor's own are not whole bytes."""
    if DTYPES[tensor.dtype].bits != 4:
        return tensor
    return tensor.as_bytes() or Tensor.packed(tensor.name, "uint8", (tensor.span_bytes,))


def dense_views(problem: Problem, given: Mapping[str, torch.Tensor | None]) -> dict[str, torch.Tensor]:
    """Of scales and packed weights, whose order in memory is the problem's, whatever axes they come with."""
    views = {}
    for tensor in map(_as_held, problem.tensors()):
        if tensor.name in given:
            held = given[tensor.name]
            if held is None or held.numel() != tensor.elements or not held.is_contiguous():
                raise FieldError(tensor.name, f"must be {tensor.elements} contiguous elements")
            views[tensor.name] = held.as_strided(tensor.shape, tensor.strides)
    return views


@dataclass(frozen=True, slots=True)
class Form:
    """What calls of one signature have in common. It holds on to no tensor."""

    problem: Problem
    device: torch.device
    operands: Sequence[str]  # by position among the arguments
    outputs: Sequence[Layout]  # as the caller gets them, in the order of the problem's
    views: Mapping[str, Layout]  # as the problem indexes them


class Launcher(ABC):
    def __init__(self, form: Form) -> None:
        self._form = form
        self._output_names = [tensor.name for tensor in form.problem.tensors() if tensor.role == "output"]
        on_gpu = form.device.type == "cuda"
        # These are what Inductor's generated code calls: the caching allocator and the stream, with nothing between.
        self._allocate = getattr(torch._C._dynamo.guards, f"_empty_strided_{form.device.type}")
        self._stream = partial(torch._C._cuda_getCurrentRawStream, form.device.index) if on_gpu else int
        self._among_others = on_gpu and torch.cuda.device_count() > 1

    def launch(self, tensors: Sequence[Any]) -> list[torch.Tensor]:
        if self._among_others and torch._C._cuda_getDevice() != self._form.device.index:
            with torch.cuda.device(self._form.device):
                return self.launch(tensors)
        outputs = []
        for layout in self._form.outputs:
            outputs.append(self._allocate(*layout))
        self._fill(outputs, tensors)
        return outputs

    def launch_into(self, outputs: list[torch.Tensor], tensors: Sequence[Any]) -> None:
        """For an engine that has allocated the outputs, on the current device."""
        self._fill(outputs, tensors)

    @abstractmethod
    def _fill(self, outputs: list[torch.Tensor], tensors: Sequence[Any]) -> None: ...

    def _by_name(self, operands: Sequence[Any]) -> dict[str, Any]:
        """Of the outputs and then the arguments."""
        count = len(self._output_names)
        # An argument that is absent may bear an output's name.
        named = zip((*self._form.operands, *self._output_names), (*operands[count:], *operands[:count]), strict=True)
        return {name: operand for name, operand in named if name in self._form.views}


class AddressLauncher(Launcher):
    """PyTorch's allocator gives the same addresses at each step of a model, so what was bound to them is kept."""

    def __init__(self, form: Form, workspace_bytes: int) -> None:
        super().__init__(form)
        self._workspace = workspace_bytes and Layout((workspace_bytes + WORKSPACE_ALIGNMENT,), (1,), torch.uint8)
        self._bound: dict[tuple[int, ...], Callable[[int], None]] = {}

    def _fill(self, outputs: list[torch.Tensor], tensors: Sequence[Any]) -> None:
        # The workspace is freed on return, to later work on this stream only.
        workspace = self._allocate(*self._workspace) if self._workspace else None
        addresses = []
        for tensor in (workspace, *outputs, *tensors):
            addresses.append(0 if tensor is None else tensor.data_ptr())
        key = tuple(addresses)
        if (submit := self._bound.get(key)) is None:
            if len(self._bound) >= MAX_REMEMBERED:
                self._bound.clear()
            named = self._by_name(key[1:]) | {WORKSPACE: round_up(key[0], WORKSPACE_ALIGNMENT)}
            submit = self._bound[key] = self._bind(named)
        submit(self._stream())

    @abstractmethod
    def _bind(self, addresses: Mapping[str, int]) -> Callable[[int], None]:
        """A function that enqueues one run on a stream."""


class KernelLauncher(AddressLauncher):
    """One of our own instances, whose steps are worked out once and then aimed at each set of addresses."""

    def __init__(self, form: Form, kernel: Kernel, runtime: Runtime) -> None:
        super().__init__(form, kernel.workspace(form.problem))
        # Tensor maps want an aligned address to begin with.
        addresses = dict.fromkeys([*form.views, WORKSPACE], 1 << 40)
        code, steps = runtime.cache.get(kernel.program), kernel.steps(form.problem, runtime.device)
        self._launches = runtime.bind(code, steps, addresses)

    def _bind(self, addresses: Mapping[str, int]) -> Callable[[int], None]:
        for launch in self._launches:
            launch.point(addresses)
        return partial(_submit_steps, [(launch, launch.arguments.raw) for launch in self._launches])


def _submit_steps(steps: Sequence[tuple[Launch, bytes]], stream: int) -> None:
    for launch, arguments in steps:
        launch.arguments.raw = arguments
        launch.submit(stream)


class CandidateLauncher(AddressLauncher):
    """A provider's kernel that takes addresses."""

    def __init__(self, form: Form, candidate: Candidate, runtime: Runtime) -> None:
        super().__init__(form, candidate.workspace(form.problem))
        self._candidate = candidate
        self._runtime = copy.copy(runtime)  # its stream follows this thread's

    def _bind(self, addresses: Mapping[str, int]) -> Callable[[int], None]:
        runtime, works = self._runtime, dict[int, Work]()

        def submit(stream: int) -> None:
            runtime.stream = stream
            if stream not in works:  # a candidate may read the stream as it is bound
                works[stream] = self._candidate.bind(runtime, self._form.problem, addresses)
            works[stream]()

        return submit


class TorchLauncher(Launcher):
    """A provider's kernel that takes torch tensors."""

    def __init__(self, form: Form, candidate: TorchCandidate) -> None:
        super().__init__(form)
        self._candidate = candidate

    def _fill(self, outputs: list[torch.Tensor], tensors: Sequence[Any]) -> None:
        form = self._form
        named = self._by_name([*outputs, *tensors])
        views = {name: tensor.as_strided(*form.views[name][:2]) for name, tensor in named.items()}
        work = self._candidate.call(torch, form.problem, views)
        assert work is not None, "it was verified on this problem"
        if (results := work()) is None:
            return
        for at, result in enumerate([results] if torch.is_tensor(results) else results):
            view = views[self._output_names[at]]
            result = result.reshape(view.shape)
            if _alike(result, view):  # a copy would add to the time that was measured
                outputs[at] = result.as_strided(*form.outputs[at][:2])
            else:
                view.copy_(result)


def _alike(result: torch.Tensor, view: torch.Tensor) -> bool:
    strides = zip(view.shape, result.stride(), view.stride(), strict=True)
    same_strides = all(size == 1 or given == wanted for size, given, wanted in strides)
    return same_strides and result.dtype == view.dtype and not result.storage_offset()
