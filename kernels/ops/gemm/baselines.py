"""PyTorch's call for a GEMM."""

from collections.abc import Callable, Mapping
from typing import Any

from .problem import Gemm


def default(problem: Gemm, torch: Any, tensors: Mapping[str, Any]) -> Callable[[], Any] | None:
    fused = problem.fused
    if any(stage.torch is None for stage in fused.stages) or problem.b_format != "plain":
        return None
    a, b = tensors["a"], tensors["b"]
    if problem.batch == 1:
        a, b = a[0], b[0]
    unscaled = problem.scale_a == problem.scale_b == "none"
    if unscaled and len(set(problem.dtypes)) == 1 and problem.dtype != "int8":
        if problem.batch == 1 and problem.epilogue.startswith("bias"):
            return lambda: fused.on_torch(torch, torch.addmm(tensors["bias"], a, b), tensors, skip=1)
        return lambda: fused.on_torch(torch, torch.matmul(a, b), tensors)
    if problem.batch > 1:
        return None
    if unscaled and problem.dtypes == ("int8", "int8", "int32"):
        return lambda: fused.on_torch(torch, torch._int_mm(a, b), tensors)
    if problem.dtype.startswith("fp8") and problem.scale_a == problem.scale_b in ("tensor", "row"):
        by_row = problem.scale_a == "row"
        scale_a = tensors["scale_a"].view((-1, 1) if by_row else ())
        scale_b = tensors["scale_b"].view((1, -1) if by_row else ())
        out = tensors["c"].dtype
        biased = problem.epilogue.startswith("bias") and out != torch.float32
        operands = (a, b, scale_a, scale_b, tensors["bias"] if biased else None)
        return lambda: fused.on_torch(torch, torch._scaled_mm(*operands, out_dtype=out), tensors, skip=biased)
    return None
