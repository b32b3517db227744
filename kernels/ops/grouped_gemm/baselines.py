"""PyTorch's call for a grouped GEMM."""

from collections.abc import Callable, Mapping
from typing import Any

from .problem import GroupedGemm


def default(problem: GroupedGemm, torch: Any, tensors: Mapping[str, Any]) -> Callable[[], Any] | None:
    fused = problem.fused
    a, b, offsets = tensors["a"], tensors["b"], tensors["offsets"]
    known = problem.plain and problem.dtype in ("fp16", "bf16", "fp32") and problem.k % 8 == problem.n % 8 == 0
    if not known or any(stage.torch is None for stage in fused.stages) or not hasattr(torch, "_grouped_mm"):
        return None
    by_group = [stage.name for stage in fused.stages if stage.by_column]
    rows = torch.arange(problem.m, dtype=offsets.dtype, device=offsets.device)

    def call() -> Any:
        operands = {name: tensors[name][torch.bucketize(rows, offsets, right=True)] for name in by_group}
        return fused.on_torch(torch, torch._grouped_mm(a, b, offsets), {**tensors, **operands})

    return call
