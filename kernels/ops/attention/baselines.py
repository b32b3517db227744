"""PyTorch's best call for an attention problem."""

from collections.abc import Callable, Mapping
from typing import Any

from .problem import Attention


def default(problem: Attention, torch: Any, tensors: Mapping[str, Any]) -> Callable[[], Any] | None:
    if not problem.plain or problem.lse or problem.dtype not in ("fp16", "bf16", "fp32"):
        return None
    if problem.kv_cache != "none":
        operands = [*(tensors[name].transpose(1, 2) for name in "qkv"), *map(tensors.get, ("kv_lengths", "page_table"))]
        masks = (problem.causal, problem.window, problem.scale)
        return None if problem.varlen else lambda: masked(torch, *operands, *masks).transpose(1, 2)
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


def masked(torch: Any, *arguments: Any) -> Any:
    """Any mask and cache, by gathering the pages and spelling the mask out. Heads are indexed before tokens."""
    q, k, v, kv_lengths, page_table, causal, window, scale = arguments
    queries = q.shape[-2]
    shared = True if q.shape[-3] != k.shape[-3] else False  # noqa: SIM210 (a symbolic size compares to no bool)
    if page_table is not None:
        # Entries past a sequence's last page may hold anything.
        pages = page_table.clamp(0, k.shape[0] - 1)
        k, v = (pool[pages].transpose(1, 2).flatten(2, 3) for pool in (k, v))
    keys = torch.arange(k.shape[-2], device=q.device)
    lengths = k.shape[-2] if kv_lengths is None else kv_lengths.view(-1, 1, 1, 1)
    behind = torch.arange(-queries, 0, device=q.device).view(-1, 1) + lengths - keys
    visible = (keys < lengths) & (behind >= 0 if causal else torch.ones_like(behind, dtype=torch.bool))
    if window is not None:
        visible = visible & (behind.abs() < window)
    if kv_lengths is not None:  # a masked NaN would still spread
        k, v = (cache.where(visible.any(-2).unsqueeze(-1), 0) for cache in (k, v))
    # What a row with no key gives depends on the back end, so it sees all and is cleared afterwards.
    blind = ~visible.any(-1, keepdim=True)
    output = torch.nn.functional.scaled_dot_product_attention(q, k, v, visible | blind, scale=scale, enable_gqa=shared)
    return output.masked_fill(blind, 0)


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
