"""Candidates that run on torch tensors, such as PyTorch's own calls and Triton kernels. PyTorch is imported late."""

import ctypes
from abc import abstractmethod
from collections.abc import Callable, Mapping, Sequence
from functools import cache
from types import SimpleNamespace
from typing import Any

from .dtypes import DTYPES
from .problem import Problem
from .provider import Candidate, Unsupported
from .runtimes.base import OutOfMemory, Runtime, Work
from .tensor import Tensor

INDUCTOR = "inductor"  # the variant of the vendor's call that is what torch.compile makes of it


class TorchCandidate(Candidate):
    in_place = False
    startup_s = 120

    @abstractmethod
    def call(self, torch: Any, problem: Any, tensors: Mapping[str, Any]) -> Callable[[], Any] | None:
        """A call that fills the output tensors or returns new ones, in their order. None: not for this problem."""

    def bind(self, runtime: Runtime, problem: Problem, addresses: Mapping[str, int]) -> Work:
        return self._bind(runtime, problem, addresses)[0]

    def run(self, runtime: Runtime, problem: Problem, addresses: Mapping[str, int]) -> None:
        torch = _torch_on(runtime)
        try:
            work, outputs = self._bind(runtime, problem, addresses)
            results = work()
        except Unsupported:
            raise
        except torch.OutOfMemoryError as error:
            raise OutOfMemory(str(error)) from None
        except Exception as error:  # torch and Triton refuse sizes with errors of many types
            runtime.synchronize()  # raises if that was a fault on the device
            raise Unsupported(f"{type(error).__name__}: {error}".partition("\n")[0]) from None
        if results is not None:
            for output, result in zip(outputs, [results] if torch.is_tensor(results) else results, strict=False):
                output.copy_(result.reshape(output.shape))

    def capture(self, runtime: Runtime, works: Sequence[Work]) -> Work:
        if runtime.target.platform == "host":
            return runtime.capture(works)
        # PyTorch's own capture, so that its allocator gives the graph memory that stays.
        cuda = _torch_on(runtime).cuda
        cuda.empty_cache()  # of earlier graphs
        graph = cuda.CUDAGraph()
        graph.capture_begin(capture_error_mode="relaxed")
        try:
            results = [work() for work in works]  # all alive at once, so that no launch reuses a cached output
        finally:
            graph.capture_end()
        del results
        replay: Work = graph.replay
        return replay

    def _bind(self, runtime: Runtime, problem: Problem, addresses: Mapping[str, int]) -> tuple[Work, list[Any]]:
        torch = _torch_on(runtime)
        tensors = {t.name: torch_view(torch, runtime, t, addresses[t.name]) for t in problem.tensors()}
        work = self.call(torch, problem, tensors)
        if work is None:
            raise Unsupported("it has no call for this problem")
        return work, [tensors[t.name] for t in problem.tensors() if t.written]


def torch_view(torch: Any, runtime: Runtime, tensor: Tensor, address: int) -> Any:
    """A torch tensor over memory that the runtime owns. One of 4-bit elements is seen as bytes."""
    if DTYPES[tensor.dtype].bits == 4:
        if (whole_bytes := tensor.as_bytes()) is None:
            raise Unsupported(f"the lines of {tensor.name} are not whole bytes")
        tensor = whole_bytes
    if runtime.target.platform == "host":
        raw = torch.frombuffer((ctypes.c_char * tensor.span_bytes).from_address(address), dtype=torch.uint8)
    else:
        interface = {"shape": (tensor.span_bytes,), "typestr": "|u1", "data": (address, False), "version": 2}
        raw = torch.as_tensor(SimpleNamespace(__cuda_array_interface__=interface), device="cuda")
    return raw.view(getattr(torch, DTYPES[tensor.dtype].numpy)).as_strided(tensor.shape, tensor.strides)


@cache
def _torch_on(runtime: Runtime) -> Any:
    import torch

    if runtime.target.platform == "host":
        torch.set_num_threads(runtime.device.units)
    else:
        torch.cuda.set_device(runtime.ordinal)
        torch.cuda.set_stream(torch.cuda.ExternalStream(runtime.stream))
    return torch
