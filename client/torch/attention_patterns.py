"""Attention and its backward pass in a compiled graph."""

from collections.abc import Iterator

from torch.fx import Node

from ...kernels.ops.attention.torch_calls import Operands, Settings
from .attention import ATTENTION, GENERAL, GRADIENTS, UNUSUAL, WITH_LSE
from .graph import RESHAPES, Apply, LaidOut, Match, Refusal, aten, is_call, items, named_arguments, pattern, same, val
from .launching import layout_name
from .masks import Band, band_of

_FORWARD = (
    aten._scaled_dot_product_flash_attention_for_cpu.default,
    aten._scaled_dot_product_flash_attention.default,
    aten._scaled_dot_product_efficient_attention.default,
    aten._scaled_dot_product_cudnn_attention.default,
)
_BACKWARD = tuple(getattr(aten, f"{each.overloadpacket.__name__}_backward").default for each in _FORWARD)


@pattern(*_FORWARD)
def _match(node: Node) -> Iterator[Match | Refusal]:
    given, results = named_arguments(node), items(node)
    q, k, v, causal = given["query"], _unrepeated(given["key"]), _unrepeated(given["value"]), given["is_causal"]
    if not same(val(k).shape[1:2], val(v).shape[1:2]):
        k, v = given["key"], given["value"]
    queries, keys, flops = val(q).shape[2], val(k).shape[2], ATTENTION.flops(val(q), val(k), val(v))
    mask, scale = given.get("attn_mask") or given.get("attn_bias"), given["scale"]
    if given["dropout_p"] or (causal and (mask is not None or not same([queries], [keys]))):
        yield Refusal(ATTENTION.name, flops, UNUSUAL)
    elif isinstance(scale, Node):
        yield Refusal(ATTENTION.name, flops, "its scale varies")
    elif results.keys() == {0}:
        band = Band(causal, None) if mask is None else band_of(mask)
        # A mask of one row for several queries is no band.
        if band is None or (mask is not None and band.causal and not same(val(mask).shape[-2:], (queries, keys))):
            call = Apply(GENERAL.opaque, *Operands(q, k, v, mask=mask), *Settings(scale=scale))
        else:
            call = Apply(ATTENTION.opaque, q, k, v, None, None, *band, scale)
        yield Match(call, [results[0]], [node])
    elif results.keys() == {0, 1} and mask is None and same(val(results[1]).shape, val(q).shape[:3]):
        yield Match(
            Apply(WITH_LSE.opaque, *Operands(q, k, v), *Settings(causal, None, scale)), [results[0], results[1]], [node]
        )
    else:
        yield Refusal(ATTENTION.name, flops, "its backward pass needs more of it than we give")


@pattern(*_BACKWARD)
def _match_backward(node: Node) -> Iterator[Match | Refusal]:
    given, results = named_arguments(node), items(node)
    d_out, q, k, v = node.args[:4]
    out, lse, causal, scale = given["out"], given["logsumexp"], given["is_causal"], given["scale"]
    flops, masked = GRADIENTS.flops(val(q), val(k), val(v)), given.get("attn_mask") or given.get("attn_bias")
    if masked or given["dropout_p"] or (causal and not same(val(q).shape[2:3], val(k).shape[2:3])):
        yield Refusal(
            "attention backward", flops, "it has a mask tensor, dropout, or a causal mask over unequal lengths"
        )
    elif results.keys() != {0, 1, 2} or isinstance(scale, Node) or not same(val(lse).shape[:3], val(q).shape[:3]):
        yield Refusal("attention backward", flops, "it needs only some gradients, or its scale varies")
    else:
        order = (0, 2, 1, 3) if layout_name(val(out)) == "bshd" else (0, 1, 2, 3)
        rows = LaidOut(Apply(aten.squeeze.dim, lse, -1) if val(lse).dim() == 4 else lse, (0, 1, 2))
        tensors = (*Operands(q, k, v), LaidOut(out, order), rows, LaidOut(d_out, order))
        yield Match(
            Apply(GRADIENTS.opaque, *tensors, *Settings(causal, None, scale)), [results[at] for at in range(3)], [node]
        )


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
