"""The rotary position embedding."""

from collections.abc import Iterator
from operator import getitem
from typing import Any

import torch
from torch.fx import Node

from ...kernels.ops.rotary.baselines import rotate
from ...kernels.problem import make_problem
from .graph import (
    Apply,
    Match,
    aten,
    costs_a_kernel,
    is_call,
    named_arguments,
    only_user,
    other_operand,
    packed,
    pattern,
    same,
    val,
)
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


@pattern(aten.cat.default)
def _match(cat: Node) -> Iterator[Match]:
    parts, axis = named_arguments(cat).values()
    if len(parts) != 2 or axis not in (-1, val(cat).dim() - 1) or not is_call(parts[0], aten.neg.default):
        return
    x, turned = _halved(parts[1], 0), only_user(cat)
    if x is None or x is not _halved(parts[0].args[0], 1) or not is_call(turned, aten.mul.Tensor):
        return
    total = only_user(turned)
    if not is_call(total, aten.add.Tensor) or total.kwargs or not costs_a_kernel(total):
        return
    straight = other_operand(total, turned)
    if is_call(straight, aten.mul.Tensor) and x in straight.args and only_user(straight):
        tables = other_operand(straight, x), other_operand(turned, cat)
        if all(torch.is_tensor(val(table)) for table in tables):
            yield Match(Apply(ROTARY.opaque, x, *map(packed, tables)), [total], [cat, turned, straight])


def _halved(part: Node, which: int) -> Node | None:
    """The tensor of whose last axis this is the first or the second half, by a slice or by `chunk`."""
    if is_call(part, getitem) and is_call(part.args[0], aten.split.Tensor) and part.args[1] == which:
        whole, _, axis = named_arguments(part.args[0]).values()
    elif is_call(part, aten.slice.Tensor):
        whole, axis, start, _, step = named_arguments(part).values()
        if step != 1 or not same([val(start) or 0], [which * val(part).shape[-1]]):
            return None
    else:
        return None
    *outer, half = val(part).shape
    return whole if axis in (-1, len(outer)) and same(val(whole).shape, [*outer, 2 * half]) else None
