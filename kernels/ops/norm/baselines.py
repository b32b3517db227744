"""The norm in PyTorch's operators."""

from collections.abc import Callable, Mapping
from typing import Any

from ...dtypes import DTYPES
from ...scalings import SCALE_BLOCK
from .problem import Norm


def default(problem: Norm, torch: Any, tensors: Mapping[str, Any]) -> Callable[[], Any] | None:
    weight, bias, residual = map(tensors.get, ("weight", "bias", "residual"))
    out_dtype = getattr(torch, DTYPES[problem.out_dtype or problem.dtype].numpy)

    def call() -> tuple[Any, ...]:
        x = tensors["x"] if residual is None else residual.add_(tensors["x"])
        y = normalise(torch, x, weight, bias, problem.kind, problem.eps, problem.weight == "plus_one")
        results: tuple[Any, ...] = (y,)
        if problem.scaling == "static":
            results = (quantise(torch, y, out_dtype, tensors["y_scale"]),)
        elif problem.out_dtype:
            y, scales = quantise_dynamically(torch, y, out_dtype, problem.scale == "block128")
            results = (
                y,
                scales.t().contiguous() if problem.scale_transposed else scales.view(tensors["y_scale"].shape),
            )
        return results if residual is None else (residual, *results)

    return call


def normalise(torch: Any, x: Any, weight: Any, bias: Any, kind: str, eps: float, plus_one: bool) -> Any:
    if kind == "none":
        return x
    function, dtype = torch.nn.functional, x.dtype
    if plus_one:  # 16 bits would lose the weight's low bits
        x, weight, bias = x.float(), 1 + weight.float(), None if bias is None else bias.float()
    if kind == "rms":
        return function.rms_norm(x, x.shape[-1:], weight, eps).to(dtype)
    return function.layer_norm(x, x.shape[-1:], weight, bias, eps).to(dtype)


def _largest(torch: Any, dtype: Any) -> float:
    return float((torch.finfo if dtype.is_floating_point else torch.iinfo)(dtype).max)


def quantise(torch: Any, x: Any, dtype: Any, scale: Any) -> Any:
    largest = _largest(torch, dtype)
    scaled = (x.float() / scale).clamp(-largest, largest)
    return (scaled if dtype.is_floating_point else scaled.round()).to(dtype)


def quantise_dynamically(torch: Any, x: Any, dtype: Any, by_block: bool) -> tuple[Any, Any]:
    """The values, and the scales as [..., groups of a row]."""
    groups = x.unflatten(-1, (-1, SCALE_BLOCK)) if by_block else x.unsqueeze(-2)
    scales = groups.abs().amax(-1, keepdim=True).float().clamp(min=2.0**-100) / _largest(torch, dtype)
    return quantise(torch, groups, dtype, scales).flatten(-2), scales.squeeze(-1)
