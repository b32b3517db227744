"""The rotary embedding in PyTorch's operators."""

from collections.abc import Callable, Mapping
from typing import Any

from .problem import Rotary


def default(problem: Rotary, torch: Any, tensors: Mapping[str, Any]) -> Callable[[], Any] | None:
    return lambda: rotate(torch, tensors["x"], tensors["cos"], tensors["sin"])


def rotate(torch: Any, x: Any, cos: Any, sin: Any) -> Any:
    """As models write it with PyTorch's operators."""
    first, second = x.chunk(2, dim=-1)
    return x * cos + torch.cat((-second, first), dim=-1) * sin
