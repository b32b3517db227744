"""The rotary position embedding."""

from typing import Any

import torch

from ...kernels.ops.rotary.baselines import rotate
from ...kernels.problem import make_problem
from .launching import Call, dtype_name, layout_name
from .operators import HALF_DTYPES, Operator


def rotary(x: torch.Tensor, cos: torch.Tensor, sin: torch.Tensor) -> torch.Tensor:
    """`x * cos + cat(-second, first) * sin`, where `first` and `second` are the halves of x's last axis."""
    return ROTARY.call((x, cos, sin), ())


class Rotary(Operator):
    name = "rotary"
    schema = "Tensor x, Tensor cos, Tensor sin"
    operands = ("x", "cos", "sin")

    def pytorch(self, *arguments: Any) -> torch.Tensor:
        result: torch.Tensor = rotate(torch, *arguments)
        return result

    def limit(self, *arguments: Any) -> str | None:
        x, cos, sin = arguments
        if x.dtype not in HALF_DTYPES or not x.dtype == cos.dtype == sin.dtype:
            return f"we have no rotary embedding of {x.dtype} by {cos.dtype}"
        if x.dim() != 4 or not 1 <= cos.dim() <= 4 or cos.shape != sin.shape:
            return "x does not have four axes, or its tables differ"
        sizes = zip(cos.shape[::-1], x.shape[::-1], strict=False)
        return None if all(size == whole or size == 1 for size, whole in sizes) else "x is broadcast"

    def output(self, *arguments: Any) -> torch.Tensor:
        return torch.empty_like(arguments[0])

    def describe(self, output: torch.Tensor, *arguments: Any) -> Call:
        tensors = zip((*self.operands, "out"), (*arguments, output), strict=True)
        views = {name: tensor[(None,) * (4 - tensor.dim())] for name, tensor in tensors}
        if views["cos"].shape[1:3] != (1, output.shape[2]):  # tokens come before heads
            views = {name: view.transpose(1, 2) for name, view in views.items()}
        x, out = views["x"], views["out"]
        fields: dict[str, Any] = dict(zip(("batch", "heads", "tokens", "head_dim"), x.shape, strict=True))
        fields |= {
            f"x_{axis}_stride": stride for axis, stride in zip(("batch", "head", "token"), x.stride(), strict=False)
        }
        fields |= {"dtype": dtype_name(x.dtype), "own_tables": len(views["cos"]) > 1}
        fields["layout"] = layout_name(out)
        return Call(make_problem("rotary", fields), views)


ROTARY = Rotary()
