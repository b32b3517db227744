"""Writing a KV cache in PyTorch's operators. Nothing waits for the device, so a graph can capture it."""

from collections.abc import Callable, Mapping
from typing import Any

from ..norm.baselines import normalise, quantise
from .problem import KvWrite


def default(problem: KvWrite, torch: Any, tensors: Mapping[str, Any]) -> Callable[[], Any] | None:
    def call() -> tuple[Any, ...]:
        out = write(torch, tensors, problem.norm == "plus_one", problem.eps, problem.rotary == "pairs")
        return tensors["k_cache"], tensors["v_cache"], out

    return call


def write(torch: Any, tensors: Mapping[str, Any], plus_one: bool, eps: float, pairs: bool) -> Any:
    """Returns Q. The tensors have the problem's names, and those that are absent may be None."""
    heads = {name: tensors[name] for name in "qkv"}
    for name in "qk":
        if (weight := tensors.get(f"{name}_weight")) is not None:
            heads[name] = normalise(torch, heads[name], weight, None, "rms", eps, plus_one)
        if (table := tensors.get("cos_sin")) is not None:
            heads[name] = _rotate(torch, heads[name], table[tensors["positions"]].unsqueeze(1), pairs)
    for name in "kv":
        cache, scale = tensors[f"{name}_cache"], tensors.get(f"{name}_scale")
        if scale is None:
            _scatter(torch, cache, heads[name], tensors["slots"])
        else:  # not every type can be indexed
            stored = quantise(torch, heads[name], cache.dtype, scale)
            _scatter(torch, cache.view(torch.uint8), stored.view(torch.uint8), tensors["slots"])
    return heads["q"].clone() if heads["q"] is tensors["q"] else heads["q"]


def _rotate(torch: Any, x: Any, angles: Any, pairs: bool) -> Any:
    (cos, sin), turned = angles.chunk(2, -1), angles.shape[-1]
    first, second = (x[..., :turned:2], x[..., 1:turned:2]) if pairs else x[..., :turned].chunk(2, -1)
    parts = (first * cos - second * sin, second * cos + first * sin)
    return torch.cat([*([torch.stack(parts, -1).flatten(-2)] if pairs else parts), x[..., turned:]], -1).to(x.dtype)


def _scatter(torch: Any, cache: Any, rows: Any, slots: Any) -> None:
    """A token with no slot repeats one that has, or if none has, writes back what the first slot holds."""
    if not len(slots):
        return
    sources = torch.arange(len(slots), device=slots.device).where(slots >= 0, slots.argmax())
    slots = slots[sources]
    place = (slots.clamp(min=0) // cache.shape[1], slots.clamp(min=0) % cache.shape[1])
    cache.index_put_(place, rows[sources].where((slots >= 0).view(-1, 1, 1), cache[:1, 0]))
