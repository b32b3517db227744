"""What vLLM runs over a paged cache on Hopper: FlashAttention 3, or 4 in fp8, or FlashMLA for latent keys.

Two have a scheduler, which vLLM runs once a step for all layers. So it is left out of their time.
"""

from collections.abc import Callable, Mapping
from typing import Any

from .problem import Attention

_MLA_SHAPE = (576, 512, 1, 64)  # of keys and values, heads of them, and keys in a page


def call(problem: Attention, torch: Any, tensors: Mapping[str, Any]) -> Callable[[], Any] | None:
    if problem.page_size is None or problem.alibi or problem.mask != "none" or problem.lse:
        return None
    return (_flash_mla if problem.latent else _flash_attention)(problem, torch, tensors)


def _flash_attention(problem: Attention, torch: Any, tensors: Mapping[str, Any]) -> Callable[[], Any] | None:
    if problem.kv_dtype or problem.out_dtype:  # vLLM quantises the queries for an 8-bit cache
        return None
    from vllm.config import AttentionConfig
    from vllm.utils.torch_utils import canonicalize_singleton_dim_strides as unambiguous
    from vllm.v1.attention.backends import flash_attn

    needs = {"has_sinks": problem.sinks, "requires_softcap": problem.softcap > 0, "fp8_kv_cache": bool(problem.scaled)}
    if (version := flash_attn.get_flash_attn_version(head_size=problem.head_dim, **needs)) not in (3, 4):
        return None
    q, out, lengths = tensors["q"].flatten(0, 1), tensors["out"].flatten(0, 1), tensors["kv_lengths"]
    starts = tensors.get("q_starts")
    if starts is None:
        starts = torch.arange(problem.batch + 1, dtype=torch.int32, device=q.device) * problem.seq_q
    splits = AttentionConfig().flash_attn_max_num_splits_for_cuda_graph if problem.seq_q == 1 else 0
    options = {"cu_seqlens_q": starts, "max_seqlen_q": problem.seq_q, "max_seqlen_k": problem.seq_kv}
    options |= {"causal": problem.causal, "window_size": (-1, -1) if problem.window is None else problem.reach}
    options["num_splits"] = splits
    if version == 3:
        sizes = {"batch_size": problem.batch, "num_heads_q": problem.heads, "num_heads_kv": problem.key_heads}
        sizes |= {"headdim": problem.head_dim, "headdim_v": problem.width("v"), "page_size": problem.page_size or 0}
        options["scheduler_metadata"] = flash_attn.get_scheduler_metadata(
            cache_seqlens=lengths, qkv_dtype=q.dtype, has_softcap=problem.softcap > 0, **sizes, **options
        )
    for name in problem.scaled:
        options[f"{name}_descale"] = unambiguous(tensors[f"{name}_scale"].expand(problem.batch, problem.key_heads))
    options |= {"k": unambiguous(tensors["k"]), "v": unambiguous(tensors["v"]), "block_table": tensors["page_table"]}
    options |= {"softmax_scale": problem.softmax_scale, "softcap": problem.softcap, "fa_version": version}
    if problem.sinks:
        options["s_aux"] = tensors["sinks"].bfloat16()

    def attend() -> Any:
        flash_attn._FA4_DENSE_ATTENTION_KERNEL(q=q, out=out, seqused_k=lengths, **options)  # of every version
        return out

    return attend


def _flash_mla(problem: Attention, torch: Any, tensors: Mapping[str, Any]) -> Callable[[], Any] | None:
    shape = (problem.head_dim, problem.width("v"), problem.key_heads, problem.page_size)
    if shape != _MLA_SHAPE or not problem.plain or problem.varlen or problem.window:
        return None
    if not torch.version.cuda or torch.cuda.get_device_capability()[0] != 9:
        return None
    from vllm.third_party.flashmla.flash_mla_interface import flash_mla_with_kvcache, get_mla_metadata

    operands = [tensors[name] for name in ("q", "k", "page_table", "kv_lengths")]
    plan, _ = get_mla_metadata()  # its first call fills it
    options = {"softmax_scale": problem.softmax_scale, "causal": problem.causal}
    return lambda: flash_mla_with_kvcache(*operands, problem.width("v"), plan, **options)[0]
