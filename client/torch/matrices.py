"""Tensors of any rank and strides as the operands of a GEMM."""

from collections.abc import Mapping
from typing import Any

import torch
from torch.fx import Node

from ...kernels.errors import FieldError
from ...kernels.problem import make_problem
from .epilogues import alike
from .graph import Apply, Value, aten, same, transposed, val
from .launching import Call, alignment_bytes, dtype_name

FLOAT_DTYPES = (torch.float16, torch.bfloat16, torch.float32)


def linear_limit(x: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None) -> str | None:
    if x.dtype not in FLOAT_DTYPES or weight.dtype != x.dtype:
        return f"we have no kernel for {x.dtype} by {weight.dtype}"
    if x.dim() < 1 or weight.dim() != 2 or x.shape[-1] != weight.shape[1]:
        return "it is no product of matrices"
    return None if alike((weight.shape[0],), x.dtype, bias) else "its bias is not one value a column"


def as_matrix(tensor: torch.Tensor) -> torch.Tensor:
    """As a batch of one, with every axis but the last taken as rows."""
    try:
        return tensor.view(1, -1, tensor.shape[-1])
    except (RuntimeError, ValueError):  # the second is the meta device's
        raise FieldError("m", "its rows are not evenly spaced, or there are none") from None


def gemm_call(views: Mapping[str, torch.Tensor], **fields: Any) -> Call:
    """The problem whose `a` and `b` are these batches of matrices. `fields` add to what they show, or replace it."""
    a, b = views["a"], views["b"]
    (batch, m, k), n = a.shape, b.shape[2]
    # A single row or column can be read either way. It is taken as in a linear layer if its elements adjoin.
    a_by_rows, b_by_columns = a.stride(2) == 1 or k == 1, b.stride(1) == 1 or k == 1
    shown = {
        "batch": batch,
        "m": m,
        "n": n,
        "k": k,
        "dtype": dtype_name(a.dtype),
        "layout": ("r" if a_by_rows else "c") + ("c" if b_by_columns else "r") + "r",
        "lda": a.stride(1 if a_by_rows else 2) or None,
        "ldb": b.stride(2 if b_by_columns else 1) or None,
        "stride_a": a.stride(0),
        "stride_b": b.stride(0),
        "align": alignment_bytes(*views.values()),
    }
    return Call(make_problem("gemm", shown | fields), views)


def sum_of(product: Value, given: Mapping[str, Any]) -> Value:
    """What is left of an `addmm` or `baddbmm` with these arguments, for Inductor to fuse into what follows."""
    if given["alpha"] != 1:
        product = Apply(aten.mul.Tensor, product, given["alpha"])
    if given["beta"] == 0:  # which also ignores a NaN
        return product
    return Apply(aten.add.Tensor, product, Apply(aten.mul.Tensor, given["self"], given["beta"]))


def linear_layer(node: Node) -> tuple[Node, Value, Node | None] | None:
    """The input, weight and bias, if the node is `F.linear` of them."""
    if node.target == aten.mm.default:
        return node.args[0], transposed(node.args[1]), None
    if node.target == aten.addmm.default and not node.kwargs and same(val(node.args[0]).shape, val(node).shape[1:]):
        return node.args[1], transposed(node.args[2]), node.args[0]
    return None
