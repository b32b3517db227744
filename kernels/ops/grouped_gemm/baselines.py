"""PyTorch's call for a grouped GEMM."""

from collections.abc import Callable, Mapping
from typing import Any

from ...torch_weights import dequantised
from .problem import GroupedGemm


def default(problem: GroupedGemm, torch: Any, tensors: Mapping[str, Any]) -> Callable[[], Any] | None:
    fused = problem.fused
    a, b, offsets = tensors["a"], tensors["b"], tensors["offsets"]
    known = problem.has_kernels or (problem.plain and problem.dtype == "fp32")
    aligned = problem.k % 8 == problem.n % 8 == 0
    if (
        not (known and aligned)
        or any(stage.torch is None for stage in fused.stages)
        or not hasattr(torch, "_grouped_mm")
    ):
        return None
    by_group = [stage.name for stage in fused.stages if stage.by_column]
    rows = torch.arange(problem.m, dtype=offsets.dtype, device=offsets.device)

    def product() -> Any:
        dtype, (of_a, of_b) = tensors["c"].dtype, problem.quantisations
        if problem.plain:
            return torch._grouped_mm(a, b, offsets)
        if a.is_cuda and (problem.dtype[:3], problem.scale_a, problem.scale_b, dtype) == (
            "fp8",
            "row",
            "row",
            torch.bfloat16,
        ):
            return torch._scaled_grouped_mm(a, b, tensors["scale_a"], tensors["scale_b"], offsets, out_dtype=dtype)
        rows = dequantised(torch, of_a, dtype, a, tensors.get("scale_a"))
        weights = dequantised(torch, of_b, dtype, b.mT, tensors["scale_b"], tensors.get("zero_b"))
        return torch._grouped_mm(rows, weights.mT, offsets)

    def call() -> Any:
        operands = {name: tensors[name][torch.bucketize(rows, offsets, right=True)] for name in by_group}
        return fused.on_torch(torch, product(), {**tensors, **operands})

    return call
