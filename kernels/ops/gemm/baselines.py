"""PyTorch's call for a GEMM."""

from collections.abc import Callable, Mapping
from typing import Any

from .problem import SUFFIXES, Gemm


def default(problem: Gemm, torch: Any, tensors: Mapping[str, Any]) -> Callable[[], Any] | None:
    fused = problem.fused
    if any(stage.torch is None for stage in fused.stages) or problem.b_format != "plain":
        return None
    if problem.joined > 1:
        return _separately(problem, torch, tensors) if len(set(problem.dtypes)) == 1 else None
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


def _separately(problem: Gemm, torch: Any, tensors: Mapping[str, Any]) -> Callable[[], Any] | None:
    """A joined GEMM as the linear layers that it stands for."""
    fused, x = problem.fused, tensors["a"][0]
    has_bias = problem.epilogue.startswith("bias")
    if (fused.operands and not has_bias) or any(stage.gated for stage in fused.stages[has_bias + 1 :]):
        return None
    layers = [(tensors[f"b{each}"][0].t(), tensors.get(f"bias{each}")) for each in SUFFIXES[: problem.joined]]

    def call() -> Any:
        results = [torch.nn.functional.linear(x, *layer) for layer in layers]
        if fused.gated:
            gate: Any = fused.stages[has_bias].torch
            return fused.on_torch(torch, gate(torch, *results), {}, skip=has_bias + 1)
        return [fused.on_torch(torch, result, {}, skip=has_bias) for result in results]

    return call
