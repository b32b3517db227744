"""PyTorch's best call for an attention problem."""

from collections.abc import Callable, Mapping
from typing import Any

from .problem import Attention


def default(problem: Attention, torch: Any, tensors: Mapping[str, Any]) -> Callable[[], Any] | None:
    if not problem.plain or problem.kv_cache != "none" or problem.lse or problem.dtype not in ("fp16", "bf16", "fp32"):
        return None
    # SDPA aligns its causal mask at the first key, and takes any other as a dense tensor, which skips no work.
    unusual = problem.window is not None or (problem.causal and problem.seq_q != problem.seq_kv)
    if (unusual or problem.varlen) and tensors["q"].is_cuda and problem.dtype != "fp32" and not problem.v_dim:
        return flash_call(problem, torch, tensors)
    # What a fully masked row gives depends on the back end.
    if problem.varlen or (unusual and problem.seq_q > problem.seq_kv):
        return None

    q, k, v = (tensors[name].transpose(1, 2) for name in "qkv")
    options: dict[str, Any] = {"scale": problem.scale, "enable_gqa": problem.group > 1}
    if unusual:
        (before, after), own = problem.reach, problem.seq_kv - problem.seq_q
        visible = torch.ones(problem.seq_q, problem.seq_kv, dtype=torch.bool, device=q.device)
        options["attn_mask"] = visible.tril(own + after).triu(own - before)
    else:
        options["is_causal"] = problem.causal
    backends = torch.nn.attention.SDPBackend
    # cuDNN is the fastest where it applies; on other GPUs and the CPU PyTorch moves down the list.
    order = [backends.CUDNN_ATTENTION, backends.FLASH_ATTENTION, backends.EFFICIENT_ATTENTION, backends.MATH]

    def call() -> Any:
        with torch.nn.attention.sdpa_kernel(order, set_priority=True):
            return torch.nn.functional.scaled_dot_product_attention(q, k, v, **options).transpose(1, 2)

    return call


def flash_call(problem: Attention, torch: Any, tensors: Mapping[str, Any]) -> Callable[[], Any]:
    """The operator under SDPA's flash back end, which also takes windows and packed sequences."""
    operands = [tensors[name][0] if problem.varlen else tensors[name] for name in "qkv"]
    starts = [tensors.get("q_starts"), tensors.get("kv_starts")]
    options: dict[str, Any] = {"scale": problem.scale}
    if problem.window is not None:
        options["window_size_left"], options["window_size_right"] = problem.reach

    def call() -> Any:
        sizes, dropout, debug = (problem.seq_q, problem.seq_kv), 0.0, False
        results = torch.ops.aten._flash_attention_forward(
            *operands, *starts, *sizes, dropout, problem.causal, debug, **options
        )
        return results[0].unsqueeze(0) if problem.varlen else results[0]

    return call
