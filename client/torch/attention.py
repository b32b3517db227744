"""Attention, on tensors indexed as `scaled_dot_product_attention` indexes them: batch, head, token, dimension."""

from collections.abc import Iterator
from math import prod
from typing import Any

import torch
from torch._C._nn import scaled_dot_product_attention as torch_attention
from torch.fx import Node

from ...kernels.errors import FieldError
from ...kernels.ops.attention import Attention as AttentionProblem
from ...kernels.ops.attention.baselines import masked
from ...kernels.ops.attention.space import has_kernels
from ...kernels.problem import make_problem
from .graph import RESHAPES, Apply, Match, Refusal, aten, is_call, items, named_arguments, pattern, same, val
from .launching import Call, dtype_name, layout_name
from .masks import Band, band_of
from .operators import HALF_DTYPES, Operator

UNUSUAL = "it has a mask tensor, dropout, or a causal mask over unequal lengths"


def attention(
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    *,
    causal: bool = False,
    window: int | None = None,
    scale: float | None = None,
    kv_lengths: torch.Tensor | None = None,
    page_table: torch.Tensor | None = None,
) -> torch.Tensor:
    """Masks align each sequence's last query with its last key. K and V may have fewer heads than Q.

    `kv_lengths` counts each sequence's keys. With a `page_table`, the first axis of K and V is a pool of pages.
    """
    if page_table is not None and kv_lengths is None:
        raise FieldError("kv_lengths", "is required with a page_table")
    if window is not None and window < 1:
        raise FieldError("window", "must be at least 1")
    return ATTENTION.call((q, k, v, kv_lengths, page_table), (causal, window, scale))


def scaled_dot_product_attention(
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    attn_mask: torch.Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> torch.Tensor:
    """Takes the place of PyTorch's, which still gets masks, dropout and causal calls with unequal lengths."""
    if attn_mask is None and not dropout_p and query.dim() == key.dim() == value.dim() == 4 and not query.is_nested:
        (_, heads, queries, _), (_, key_heads, keys, _) = query.shape, key.shape
        if (enable_gqa or heads == key_heads) and (not is_causal or queries == keys):
            return ATTENTION.call((query, key, value, None, None), (is_causal, None, scale))
    result = torch_attention(query, key, value, attn_mask, dropout_p, is_causal, scale=scale, enable_gqa=enable_gqa)
    if not torch.compiler.is_compiling():
        ATTENTION.count_left(UNUSUAL, (query, key, value, None, None), (is_causal, None, scale))
    return result


class Attention(Operator):
    name = "attention"
    schema = (
        "Tensor q, Tensor k, Tensor v, Tensor? kv_lengths, Tensor? page_table, bool causal, int? window, float? scale"
    )
    operands = ("q", "k", "v", "kv_lengths", "page_table")

    def pytorch(self, *arguments: Any) -> torch.Tensor:
        q, k, v, kv_lengths, _, causal, window, scale = arguments
        shared = True if q.shape[-3] != k.shape[-3] else False  # noqa: SIM210 (a symbolic size compares to no bool)
        queries = q.shape[-2]
        if kv_lengths is None and window is None and (not causal or queries in (1, k.shape[-2])):
            causal = True if causal and queries > 1 else False  # noqa: SIM210
            return torch_attention(q, k, v, is_causal=causal, scale=scale, enable_gqa=shared)
        return masked(torch, *arguments)

    def limit(self, *arguments: Any) -> str | None:
        q, k, v, _, page_table, *_ = arguments
        if q.dtype not in HALF_DTYPES:
            return f"we have no attention in {q.dtype}"
        if not q.dim() == k.dim() == v.dim() == 4:
            return "its tensors do not have four axes"
        whole = k.shape[:3] == v.shape[:3] and (page_table is not None or k.shape[0] == q.shape[0])
        return None if whole else "its keys or values are broadcast"

    def flops(self, *arguments: Any) -> int:
        q, k, v, *_ = arguments
        flops: int = 2 * prod(q.shape[:-1]) * k.shape[-2] * (q.shape[-1] + v.shape[-1])
        return flops

    def output(self, *arguments: Any) -> torch.Tensor:
        q, _, v, *_ = arguments
        batch, heads, queries, _ = q.shape
        if layout_name(q) == "bhsd":  # it follows Q's, as PyTorch's does
            return q.new_empty(batch, heads, queries, v.shape[3])
        width = v.shape[3]
        return q.new_empty_strided((batch, heads, queries, width), (queries * heads * width, width, heads * width, 1))

    def describe(self, output: torch.Tensor, *arguments: Any) -> Call:
        q, k, v, kv_lengths, page_table, causal, window, scale = arguments
        views = {name: tensor.transpose(1, 2) for name, tensor in {"q": q, "k": k, "v": v, "out": output}.items()}
        fields: dict[str, Any] = dict(zip(("batch", "heads", "seq_q", "head_dim"), q.shape, strict=True))
        fields |= {"kv_heads": k.shape[1], "seq_kv": k.shape[2], "v_dim": v.shape[3], "dtype": dtype_name(q.dtype)}
        fields |= {"causal": causal, "window": window, "scale": scale, "layout": layout_name(q)}
        for name in "qkv":
            axes = zip(("batch", "token", "head"), views[name].stride(), strict=False)
            fields |= {f"{name}_{axis}_stride": stride for axis, stride in axes}
        if kv_lengths is not None:
            fields["kv_cache"], views["kv_lengths"] = "padded", kv_lengths
        if page_table is not None:
            if kv_lengths is None or page_table.dim() != 2:
                raise FieldError("page_table", "must have two axes, and go with kv_lengths")
            fields |= {"kv_cache": "paged", "page_size": k.shape[2], "seq_kv": page_table.shape[1] * k.shape[2]}
            views["page_table"] = page_table
        problem = make_problem("attention", fields)
        assert isinstance(problem, AttentionProblem)
        if not has_kernels(problem):
            raise FieldError("head_dim", f"we have no attention with heads of {q.shape[3]} and {v.shape[3]}")
        return Call(problem, views, pools=() if page_table is None else ("k", "v"))


ATTENTION = Attention()

_FORWARD = (
    aten._scaled_dot_product_flash_attention_for_cpu.default,
    aten._scaled_dot_product_flash_attention.default,
    aten._scaled_dot_product_efficient_attention.default,
    aten._scaled_dot_product_cudnn_attention.default,
)


@pattern(*_FORWARD)
def _match(node: Node) -> Iterator[Match | Refusal]:
    given, results = named_arguments(node), items(node)
    q, k, v, causal = given["query"], _unrepeated(given["key"]), _unrepeated(given["value"]), given["is_causal"]
    if not same(val(k).shape[1:2], val(v).shape[1:2]):
        k, v = given["key"], given["value"]
    queries, keys, flops = val(q).shape[2], val(k).shape[2], ATTENTION.flops(val(q), val(k), val(v))
    mask = given.get("attn_mask") or given.get("attn_bias")
    band = Band(causal, None) if mask is None else None if causal else band_of(mask)
    # A mask of one row for several queries is no band.
    broadcast = mask is not None and band and band.causal and not same(val(mask).shape[-2:], (queries, keys))
    if band is None or broadcast or given["dropout_p"] or (causal and not same([queries], [keys])):
        yield Refusal(ATTENTION.name, flops, UNUSUAL)
    elif results.keys() != {0} or isinstance(given["scale"], Node):
        yield Refusal(ATTENTION.name, flops, "it needs a gradient, or its scale varies")
    else:
        yield Match(Apply(ATTENTION.opaque, q, k, v, None, None, *band, given["scale"]), [results[0]], [node])


@pattern(*(getattr(aten, f"{each.overloadpacket.__name__}_backward").default for each in _FORWARD))
def _match_backward(node: Node) -> Iterator[Refusal]:
    forward_flops = ATTENTION.flops(*map(val, node.args[1:4]))
    yield Refusal("attention backward", forward_flops * 5 // 2, "we have no kernel for it")


def _unrepeated(heads: Node) -> Node:
    """K or V as it was before each head was copied for the query heads that share it."""
    source = heads
    for targets in (RESHAPES, [aten.clone.default], [aten.expand.default], [aten.unsqueeze.default]):
        if is_call(source, *targets):
            last, source = source, source.args[0]
        elif targets != [aten.clone.default]:  # a single head is repeated with no copy
            return heads
    before, after = val(source).shape, val(heads).shape
    whole = len(before) == 4 and same([before[0], *before[2:]], [after[0], *after[2:]])
    expanded = val(heads.args[0]).shape
    return source if whole and last.args[1] == 2 and same([*expanded[:2], *expanded[3:]], before) else heads
