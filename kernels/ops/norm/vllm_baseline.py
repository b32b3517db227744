"""What vLLM runs for a norm: Inductor's code for its definition, and then its own kernel to quantise by block."""

from collections.abc import Callable, Mapping
from typing import Any

from ...vllm_engine import compiled, quantised_by_block
from .problem import Norm


def call(problem: Norm, torch: Any, tensors: Mapping[str, Any]) -> Callable[[], Any] | None:
    by_block = problem.scaling == "block128" and problem.out_dtype != "int8"
    if problem.kind == "layer" or problem.weight != "plain" or not (by_block or problem.scaling == "none"):
        return None
    if problem.kind == "none" and problem.residual:
        return None
    from vllm import ir

    operator = ir.ops.fused_add_rms_norm if problem.residual else ir.ops.rms_norm
    normalise = compiled(operator.impls["native"].impl_fn)
    operands = [tensors[name] for name in ("x", "residual", "weight") if name in tensors]

    def norm() -> tuple[Any, ...]:
        result = tensors["x"] if problem.kind == "none" else normalise(*operands, problem.eps)
        y, *total = result if problem.residual else [result]
        return (*total, *(quantised_by_block(y, transposed=problem.scale_transposed) if by_block else [y]))

    return norm
