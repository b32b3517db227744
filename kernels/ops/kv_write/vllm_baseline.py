"""What vLLM runs: Inductor's code for the norms and the rotary embedding, and then its own kernel for the write."""

from collections.abc import Callable, Mapping
from typing import Any

from ...vllm_engine import compiled
from .problem import KvWrite


def call(problem: KvWrite, torch: Any, tensors: Mapping[str, Any]) -> Callable[[], Any] | None:
    """Over an fp8 cache it quantises the queries too, and on ROCm it has other back ends."""
    if problem.kv_dtype or problem.norm == "plus_one" or problem.rotary == "none" or torch.version.hip:
        return None
    from vllm import ir
    from vllm.v1.attention.backends import flash_attn

    definitions = [operator.impls["native"].impl_fn for operator in (ir.ops.rms_norm, ir.ops.rotary_embedding)]
    operands = [tensors.get(name) for name in ("q", "k", "positions", "cos_sin", "q_weight", "k_weight")]
    for each in operands[:2]:  # as in the engine, the heads are constants and only the tokens vary
        torch._dynamo.mark_static(each, [1, 2])
    torch._dynamo.mark_static(tensors["cos_sin"], 1)
    caches, one = (tensors["k_cache"], tensors["v_cache"]), tensors["q"].new_ones((), dtype=torch.float32)
    rotated = compiled(_rotated)

    def write() -> tuple[Any, ...]:
        q, k = rotated(*definitions, *operands, problem.eps, problem.rotary == "halves")
        flash_attn.reshape_and_cache_flash(k, tensors["v"], *caches, tensors["slots"], "auto", one, one)
        return *caches, q

    return write


def _rotated(normalise: Any, rotate: Any, q: Any, k: Any, positions: Any, table: Any, *more: Any) -> Any:
    q_weight, k_weight, eps, halves = more
    if q_weight is not None:
        q, k = normalise(q, q_weight, eps), normalise(k, k_weight, eps)
    return rotate(positions, q, k, q.shape[-1], table, halves)
