"""One instance, bound to one kind of call. Every line of `Launcher.launch` is paid for by each eager call."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch

from ...kernels.kernel import Kernel
from ...kernels.launch import WORKSPACE, round_up
from ...kernels.problem import Problem
from ...kernels.runtimes.base import Launch, Runtime

POINTER_ALIGNMENT = 16
WORKSPACE_ALIGNMENT = 256
MAX_REMEMBERED = 1024

_DTYPE_NAMES = {torch.float32: "fp32", torch.float16: "fp16", torch.bfloat16: "bf16", torch.int32: "int32"}


def dtype_name(dtype: torch.dtype) -> str | None:
    return _DTYPE_NAMES.get(dtype)


def layout_name(tensor: torch.Tensor) -> str:
    """Of a tensor indexed by batch, head, token and dimension."""
    return "bshd" if tensor.stride(1) < tensor.stride(2) else "bhsd"


@dataclass(frozen=True, slots=True)
class Call:
    """A call seen as a problem."""

    problem: Problem
    # The arguments and the output, indexed as the problem's tensors are.
    views: Mapping[str, torch.Tensor]
    # The positions of two arguments, and the bytes from one to the other, where together they are one operand.
    adjoining: Sequence[tuple[int, int, int]] = ()

    def fits(self) -> bool:
        """Whether every operand lies in memory as the problem says."""
        for tensor in self.problem.tensors():
            view = self.views[tensor.name]
            if dtype_name(view.dtype) != tensor.dtype or tuple(view.shape) != tensor.shape:
                return False
            axes = zip(tensor.shape, view.stride(), tensor.strides, strict=True)
            if any(size > 1 and given != wanted for size, given, wanted in axes):
                return False
        return True


@dataclass(frozen=True, slots=True)
class Form:
    """What calls of one signature have in common. It holds on to no tensor."""

    problem: Problem
    operands: Sequence[str]  # by position among the arguments
    adjoining: Sequence[tuple[int, int, int]]
    device: torch.device
    output: tuple[tuple[int, ...], tuple[int, ...], torch.dtype]  # shape, strides and dtype


class Launcher:
    def __init__(self, form: Form, kernel: Kernel, runtime: Runtime) -> None:
        self.kernel = kernel
        self._form = form
        problem, index, on_gpu = form.problem, form.device.index, form.device.type == "cuda"
        (self._output_name,) = [tensor.name for tensor in problem.tensors() if tensor.role == "output"]
        # These are what Inductor's generated code calls: the caching allocator and the stream, with nothing between.
        allocate = getattr(torch._C._dynamo.guards, f"_empty_strided_{form.device.type}")
        self._stream = partial(torch._C._cuda_getCurrentRawStream, index) if on_gpu else int
        self._new_output = partial(allocate, *form.output)
        size_bytes = kernel.workspace(problem)
        self._new_workspace = size_bytes and partial(allocate, (size_bytes + WORKSPACE_ALIGNMENT,), (1,), torch.uint8)
        self._among_others = on_gpu and torch.cuda.device_count() > 1
        # Tensor maps want an aligned address to begin with. `_pack` puts the real ones in.
        addresses = dict.fromkeys([*(tensor.name for tensor in problem.tensors()), WORKSPACE], 1 << 40)
        code, steps = runtime.cache.get(kernel.program), kernel.steps(problem, runtime.device)
        self._launches = runtime.bind(code, steps, addresses)
        # PyTorch's allocator gives the same addresses at each step of a model, so their packed arguments are kept.
        self._packed: dict[tuple[int, ...], list[tuple[Launch, bytes]]] = {}

    def launch(self, tensors: Sequence[Any]) -> torch.Tensor | None:
        """The output, or None if the tensors are not where the kernel needs them."""
        if self._among_others and torch._C._cuda_getDevice() != self._form.device.index:
            with torch.cuda.device(self._form.device):
                return self.launch(tensors)
        output, workspace_address = self._new_output(), 0
        if self._new_workspace:
            workspace = self._new_workspace()  # freed on return, to later work on this stream only
            workspace_address = workspace.data_ptr()
        addresses = [workspace_address, output.data_ptr()]
        for tensor in tensors:
            addresses.append(0 if tensor is None else tensor.data_ptr())
        key = tuple(addresses)
        if (steps := self._packed.get(key)) is None:
            if len(self._packed) >= MAX_REMEMBERED:
                self._packed.clear()
            steps = self._packed[key] = self._pack(*key)
        if not steps:
            return None
        stream = self._stream()
        for launch, arguments in steps:
            launch.arguments.raw = arguments
            launch.submit(stream)
        return output

    def _pack(self, workspace: int, output: int, *inputs: int) -> list[tuple[Launch, bytes]]:
        addresses = {name: address for name, address in zip(self._form.operands, inputs, strict=True) if name}
        if any(address % POINTER_ALIGNMENT for address in addresses.values()):
            return []
        if any(inputs[second] - inputs[first] != size_bytes for first, second, size_bytes in self._form.adjoining):
            return []
        addresses |= {self._output_name: output, WORKSPACE: round_up(workspace, WORKSPACE_ALIGNMENT)}
        for launch in self._launches:
            launch.point(addresses)
        return [(launch, launch.arguments.raw) for launch in self._launches]
