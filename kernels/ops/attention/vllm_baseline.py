"""What vLLM runs over a paged cache on Hopper: FlashAttention-3, or FlashMLA for latent keys.

Both have a scheduler, which vLLM runs once a step for all layers. So it is left out of their time.
"""

from collections.abc import Callable, Mapping
from typing import Any

from .problem import Attention

_MLA_SHAPE = (576, 512, 1, 64)  # of keys and values, heads of them, and keys in a page


def call(problem: Attention, torch: Any, tensors: Mapping[str, Any]) -> Callable[[], Any] | None:
    if problem.page_size is None or problem.alibi or problem.mask != "none" or problem.lse:
        return None
    if not torch.version.cuda or torch.cuda.get_device_capability()[0] != 9:
        return None
    return (_flash_mla if problem.latent else _flash_attention)(problem, torch, tensors)


def _flash_attention(problem: Attention, torch: Any, tensors: Mapping[str, Any]) -> Callable[[], Any] | None:
    if problem.kv_dtype or problem.out_dtype:  # vLLM quantises the queries for an 8-bit cache
        return None
    from vllm.vllm_flash_attn import flash_attn_varlen_func, get_scheduler_metadata

    q, lengths = tensors["q"].flatten(0, 1), tensors["kv_lengths"]
    starts = tensors.get("q_starts")
    if starts is None:
        starts = torch.arange(problem.batch + 1, dtype=torch.int32, device=q.device) * problem.seq_q
    sizes = (problem.batch, problem.seq_q, problem.seq_kv, problem.heads, problem.key_heads, problem.head_dim)
    masks = {"causal": problem.causal, "window_size": (-1, -1) if problem.window is None else problem.reach}
    layout = {"headdim_v": problem.width("v"), "cu_seqlens_q": starts, "page_size": problem.page_size}
    plan = get_scheduler_metadata(*sizes, lengths, q.dtype, **layout, **masks, has_softcap=problem.softcap > 0)
    options = {
        f"{name}_descale": tensors[f"{name}_scale"].expand(problem.batch, problem.key_heads) for name in problem.scaled
    }
    options |= {"seqused_k": lengths, "block_table": tensors["page_table"], "scheduler_metadata": plan, **masks}
    options |= {"softmax_scale": problem.softmax_scale, "softcap": problem.softcap, "fa_version": 3}
    if problem.sinks:
        options["s_aux"] = tensors["sinks"].bfloat16()
    return lambda: flash_attn_varlen_func(
        q, tensors["k"], tensors["v"], problem.seq_q, starts, problem.seq_kv, **options
    )


def _flash_mla(problem: Attention, torch: Any, tensors: Mapping[str, Any]) -> Callable[[], Any] | None:
    shape = (problem.head_dim, problem.width("v"), problem.key_heads, problem.page_size)
    if shape != _MLA_SHAPE or not problem.plain or problem.varlen or problem.window:
        return None
    from vllm.third_party.flashmla.flash_mla_interface import flash_mla_with_kvcache, get_mla_metadata

    operands = [tensors[name] for name in ("q", "k", "page_table", "kv_lengths")]
    plan, _ = get_mla_metadata()  # its first call fills it
    options = {"softmax_scale": problem.softmax_scale, "causal": problem.causal}
    return lambda: flash_mla_with_kvcache(*operands, problem.width("v"), plan, **options)[0]
