"""Batches of matrix products, as `matmul` and `einsum` become."""

from collections.abc import Iterator
from typing import Any

import torch
from torch.fx import Node

from .graph import Apply, Match, aten, named_arguments, pattern
from .launching import Call
from .matrices import FLOAT_DTYPES, gemm_call, sum_of
from .operators import Operator


class Bmm(Operator):
    name = "bmm"
    schema = "Tensor a, Tensor b"
    operands = ("a", "b")

    def pytorch(self, *arguments: Any) -> torch.Tensor:
        return torch.bmm(*arguments)

    def limit(self, *arguments: Any) -> str | None:
        a, b = arguments
        if a.dtype not in FLOAT_DTYPES or b.dtype != a.dtype:
            return f"we have no kernel for {a.dtype} by {b.dtype}"
        return None if a.dim() == b.dim() == 3 else "it is no batch of matrices"

    def output(self, *arguments: Any) -> torch.Tensor:
        a, b = arguments
        return a.new_empty(*a.shape[:2], b.shape[2])

    def describe(self, output: torch.Tensor, *arguments: Any) -> Call:
        return gemm_call({"a": arguments[0], "b": arguments[1], "c": output})

    def flops(self, *arguments: Any) -> int:
        flops: int = 2 * arguments[0].numel() * arguments[1].shape[-1]
        return flops


BMM = Bmm()


@pattern(aten.bmm.default)
def _match(node: Node) -> Iterator[Match]:
    yield Match(Apply(BMM.opaque, *node.args), [node])


@pattern(aten.baddbmm.default)
def _match_with_sum(node: Node) -> Iterator[Match]:
    given = named_arguments(node)
    call = Apply(BMM.opaque, given["batch1"], given["batch2"])
    yield Match(call, [node], finish=lambda product: [sum_of(product, given)])
