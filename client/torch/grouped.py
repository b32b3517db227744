"""Grouped GEMM, the expert layers of a mixture."""

from collections.abc import Iterator
from itertools import pairwise
from typing import Any

import torch
from torch.fx import Node

from ...kernels.epilogue import Epilogue
from ...kernels.problem import make_problem
from .epilogues import Operands, alike, present, spelled_out
from .graph import Apply, Match, aten, named_arguments, packed, pattern, val
from .launching import Call, dtype_name
from .operators import HALF_DTYPES, Operator
from .tails import fair_tails


def grouped_mm(
    a: torch.Tensor,
    b: torch.Tensor,
    offsets: torch.Tensor,
    bias: torch.Tensor | None = None,
    epilogue: str = "",
    *,
    residual: torch.Tensor | None = None,
) -> torch.Tensor:
    """The rows of `a[M, K]` up to each int32 offset, times that group's matrix of `b[G, K, N]`, plus `bias[G, N]`.

    As in `torch._grouped_mm`, rows past the last offset hold anything.
    """
    return GROUPED_MM.call((a, b, offsets, bias, residual), (epilogue,))


class GroupedMm(Operator):
    name = "grouped_mm"
    schema = "Tensor a, Tensor b, Tensor offsets, Tensor? bias, Tensor? residual, str epilogue"
    operands = ("a", "b", "offsets", "bias", "residual")

    def pytorch(self, *arguments: Any) -> torch.Tensor:
        a, b, offsets, bias, _, _ = arguments
        epilogue, operands = self._epilogue(*arguments)
        if bias is not None:
            rows = torch.arange(a.shape[0], dtype=offsets.dtype, device=offsets.device)
            operands["bias"] = bias[torch.bucketize(rows, offsets, right=True).clamp(max=b.shape[0] - 1)]
        if a.shape[-1] % 8 == b.shape[-1] % 8 == 0 and a.is_contiguous() and a.dtype.itemsize <= 4:
            product = torch._grouped_mm(a, b, offsets)
            if product.requires_grad:  # its backward pass refuses the broadcast gradient of a sum
                product = product * 1
        else:
            ends = offsets.tolist()
            parts = [a[start:end] @ matrix for (start, end), matrix in zip(pairwise([0, *ends]), b, strict=True)]
            product = torch.cat([*parts, a.new_zeros(a.shape[0] - ends[-1], b.shape[-1])])
        return epilogue.on_torch(torch, product, operands)

    def limit(self, *arguments: Any) -> str | None:
        a, b, _, bias, residual, _ = arguments
        if a.dtype not in HALF_DTYPES or b.dtype != a.dtype:
            return f"we have no grouped GEMM of {a.dtype} by {b.dtype}"
        if (a.dim(), b.dim()) != (2, 3):
            return "it does not group the rows of a matrix"
        fits = alike((b.shape[0], b.shape[2]), a.dtype, bias) and alike(self._shape(*arguments), a.dtype, residual)
        return None if fits else "its bias or residual is broadcast or cast"

    def flops(self, *arguments: Any) -> int:
        flops: int = 2 * arguments[0].numel() * arguments[1].shape[-1]
        return flops

    def output(self, *arguments: Any) -> torch.Tensor:
        return arguments[0].new_empty(self._shape(*arguments))

    def describe(self, output: torch.Tensor, *arguments: Any) -> Call:
        a, b, offsets, *_ = arguments
        epilogue, operands = self._epilogue(*arguments)
        fields = {
            "groups": b.shape[0],
            "m": a.shape[0],
            "n": b.shape[2],
            "k": a.shape[1],
            "dtype": dtype_name(a.dtype),
            "layout": "rcr" if b.stride(1) == 1 else "rrr",
            "epilogue": epilogue.name,
        }
        views = {"a": a, "b": b, "offsets": offsets, "c": output, **present(operands)}
        return Call(make_problem("grouped_gemm", fields), views)

    def _epilogue(self, *arguments: Any) -> tuple[Epilogue, Operands]:
        *_, bias, residual, text = arguments
        operands = {"bias": bias, "residual": residual}
        return spelled_out(text, operands), operands

    def _shape(self, *arguments: Any) -> tuple[int, int]:
        a, b, *_ = arguments
        return a.shape[0], b.shape[2] // 2 if self._epilogue(*arguments)[0].gated else b.shape[2]


GROUPED_MM = GroupedMm()


@pattern(aten._grouped_mm.default)
def _match(node: Node) -> Iterator[Match]:
    a, b, offsets, bias, dtype = named_arguments(node).values()
    if offsets is not None and bias is None and dtype in (None, val(a).dtype):
        for tail in fair_tails(node, takes_bias=False):
            if tail.residual is None:
                call = Apply(GROUPED_MM.opaque, packed(a), b, offsets, None, None, tail.text)
                yield Match(call, [tail.end], tail.nodes, finish=tail.shaped)
