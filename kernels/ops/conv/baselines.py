"""PyTorch's calls for a convolution."""

from collections.abc import Callable, Mapping
from typing import Any

from .problem import Conv


def default(problem: Conv, torch: Any, tensors: Mapping[str, Any]) -> Callable[[], Any] | None:
    epilogue = problem.fused
    if (
        not problem.plain
        or problem.dtype not in ("fp16", "bf16", "fp32")
        or any(s.torch is None for s in epilogue.stages)
    ):
        return None
    x, w, y = (tensors[name].movedim(-1, 1) for name in "xwy")
    geometry = (*_prepare(problem, torch), False, [0] * problem.dims, problem.groups)
    if problem.direction == "forward":
        has_bias = problem.epilogue.partition("+")[0] == "bias"
        bias = tensors["bias"] if has_bias else None
        return lambda: epilogue.on_torch(
            torch, torch.convolution(x, w, bias, *geometry).movedim(1, -1), tensors, skip=has_bias
        )
    wanted = [problem.direction == "backward_data", problem.direction == "backward_weight", False]

    def backward() -> Any:
        gradients = torch.ops.aten.convolution_backward(y, x, w, None, *geometry, wanted)
        return epilogue.on_torch(torch, gradients[wanted.index(True)].movedim(1, -1), tensors)

    return backward


def fused(problem: Conv, torch: Any, tensors: Mapping[str, Any]) -> Callable[[], Any] | None:
    """cuDNN's or MIOpen's one kernel for the convolution and its epilogue."""
    x, w = (tensors[name].movedim(-1, 1) for name in "xw")
    if not x.is_cuda:
        return None
    residual = tensors["residual"].movedim(-1, 1) if "residual" in tensors else None
    arguments = (x, w, tensors["bias"], residual, *_prepare(problem, torch), problem.groups)
    return lambda: convolve_fused(torch, *arguments).movedim(1, -1)


def _prepare(problem: Conv, torch: Any) -> list[list[int]]:
    """The strides, padding and dilations, as PyTorch takes them."""
    # Without this cuDNN and MIOpen guess at an algorithm, which would flatter us.
    torch.backends.cudnn.benchmark = True
    return [[getattr(axis, name) for axis in problem.axes[-problem.dims :]] for name in ("stride", "pad", "dilation")]


def convolve_fused(torch: Any, x: Any, w: Any, bias: Any, residual: Any, *geometry: Any) -> Any:
    """The vendor's kernel for a convolution, its bias, a residual or None, and ReLU."""
    library = "miopen" if torch.version.hip else "cudnn"
    if residual is None:
        return getattr(torch, f"{library}_convolution_relu")(x, w, bias, *geometry)
    return getattr(torch, f"{library}_convolution_add_relu")(x, w, residual, 1.0, bias, *geometry)
