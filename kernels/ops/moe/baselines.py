"""A mixture-of-experts layer in PyTorch's operators. Nothing waits for the device, so a graph can capture it."""

from collections.abc import Callable, Mapping
from typing import Any

from ...launch import ceil_div
from ...torch_weights import dequantised
from .problem import Moe

Tensors = Mapping[str, Any]


def default(problem: Moe, torch: Any, tensors: Tensors) -> Callable[[], Any] | None:
    return None if problem.imported_only else lambda: layer(problem, torch, tensors)


def route(problem: Moe, torch: Any, tensors: Tensors) -> tuple[Any, Any]:
    """Each token's experts and their weights."""
    if problem.routing == "given":
        return tensors["topk_ids"].long(), tensors["topk_weights"]
    logits = tensors["logits"].float()
    scores = logits.softmax(-1) if problem.routing == "softmax" else logits.sigmoid()
    ranks = scores + tensors["routing_bias"] if problem.routing_bias else logits
    if problem.groups > 1:
        ranks = ranks.unflatten(-1, (problem.groups, -1))
        of_groups = ranks.topk(2 if problem.routing_bias else 1).values.sum(-1)
        left_out = torch.ones_like(of_groups, dtype=torch.bool).scatter(
            1, of_groups.topk(problem.top_groups).indices, False
        )
        ranks = ranks.masked_fill(left_out[..., None], -torch.inf).flatten(-2)
    ids = ranks.topk(problem.top_k).indices
    weights = scores.gather(1, ids)
    if problem.renormalise:
        weights = weights / (weights.sum(-1, keepdim=True) + 1e-20)
    return ids, weights * problem.routed_scale if problem.routed_scale != 1 else weights


def layer(problem: Moe, torch: Any, tensors: Tensors) -> Any:
    x = tensors["x"]
    ids, weights = route(problem, torch, tensors)
    if problem.expert_map:
        known = (ids >= 0) & (ids < problem.experts)
        ids = torch.where(known, tensors["expert_map"][ids * known], -1)
    # The pairs that are skipped sort last.
    skipped = (ids < 0) | (ids >= problem.local)
    experts, order = ids.masked_fill(skipped, problem.local).flatten().sort()
    multiply = _multiplier(problem, torch, tensors, experts)

    def linear(rows: Any, name: str) -> Any:
        rows = multiply(rows, name)
        return rows + tensors[f"{name}_bias"][experts.clamp(max=problem.local - 1)] if problem.bias else rows

    gated = problem.fused.on_torch(torch, linear(x[order // problem.top_k], "w1"), {}, skip=problem.bias)
    outputs = linear(gated, "w2")
    outputs = torch.empty_like(outputs).index_copy(0, order, outputs).unflatten(0, ids.shape)
    return (outputs * weights[..., None]).masked_fill(skipped[..., None], 0).sum(1).to(x.dtype)


def _multiplier(problem: Moe, torch: Any, tensors: Tensors, experts: Any) -> Callable[[Any, str], Any]:
    """What multiplies each sorted row by its expert's matrix of that name."""
    x = tensors["x"]
    ends = torch.searchsorted(experts, torch.arange(problem.local, device=x.device), right=True, out_int32=True)

    def matrices(name: str, chosen: Any = None) -> Any:
        parts = [tensors[each] for each in (name, f"{name}_scale", f"{name}_zero") if each in tensors]
        if chosen is not None:
            # Not every type can be indexed.
            parts = [
                part.view(torch.uint8)[chosen].view(part.dtype) if part.itemsize == 1 else part[chosen]
                for part in parts
            ]
        return dequantised(torch, problem.weight_format, x.dtype, *parts).mT

    if _grouped_mm_is_capturable(torch, x) and (problem.pairs > problem.local or not problem.w_dtype):
        return lambda rows, name: torch._grouped_mm(rows, matrices(name), ends)

    # A batched product, over tiles of one expert's rows. Only those experts are dequantised.
    height = ceil_div(problem.pairs, problem.local)
    tiles = min(problem.pairs, ceil_div(problem.pairs, height) + problem.local)
    counts = ends.diff(prepend=ends.new_zeros(1))
    own_tiles = (counts + (height - 1)) // height
    tile_ends = own_tiles.cumsum(0)
    tile_experts = torch.searchsorted(tile_ends, torch.arange(tiles, device=x.device), right=True)
    padding = (tile_ends - own_tiles) * height - (ends - counts)
    places = torch.arange(problem.pairs, device=x.device) + padding[experts.clamp(max=problem.local - 1)]
    places = places.masked_fill(experts == problem.local, tiles * height)

    def by_tiles(rows: Any, name: str) -> Any:
        padded = rows.new_zeros(tiles * height + 1, rows.shape[1]).index_copy(0, places, rows)[:-1]
        products = padded.unflatten(0, (tiles, height)) @ matrices(name, tile_experts.clamp(max=problem.local - 1))
        return products.flatten(0, 1)[places.clamp(max=tiles * height - 1)]

    return by_tiles


def _grouped_mm_is_capturable(torch: Any, x: Any) -> bool:
    """Without a kernel of its own, it reads the offsets on the host."""
    if not hasattr(torch, "_grouped_mm") or not x.is_cuda:
        return hasattr(torch, "_grouped_mm")
    return (
        x.dtype == torch.bfloat16 and not torch.version.hip and torch.cuda.get_device_capability(x.device)[0] in (9, 10)
    )
