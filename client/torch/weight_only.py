"""A linear layer of 16-bit activations and 4-bit weights."""

from typing import Any

import torch

from ...kernels.errors import FieldError
from ...kernels.problem import make_problem
from .epilogues import alike, present, spelled_out
from .launching import Call, dense_views, dtype_name
from .linear import LINEAR
from .matrices import as_matrix
from .operators import HALF_DTYPES, Operator
from .weights import QuantisedWeight


def quantised_linear(
    x: torch.Tensor,
    weight: QuantisedWeight,
    bias: torch.Tensor | None = None,
    epilogue: str = "",
    *,
    residual: torch.Tensor | None = None,
) -> torch.Tensor:
    """`linear` with 4-bit weights from `pack`."""
    if weight.dtype not in ("uint4", "fp4"):
        raise FieldError("weight", "must have 4 bits; 8-bit layers are `quantised_norm` and then `scaled_mm`")
    x = x if weight.columns is None else x.index_select(-1, weight.columns)
    tensors = (x, weight.values, weight.scales, weight.zeros, bias, residual)
    result: torch.Tensor = WEIGHT_ONLY.call(tensors, (weight.dtype, weight.scaling, weight.layout, epilogue))
    return result


class WeightOnly(Operator):
    name = "quantised_linear"
    schema = (
        "Tensor x, Tensor weight, Tensor scales, Tensor? zeros, Tensor? bias, Tensor? residual, "
        "str dtype, str scaling, str layout, str epilogue"
    )
    operands = ("a", "b", "scale_b", "zero_b", "bias", "residual")

    def pytorch(self, *arguments: Any) -> torch.Tensor:
        x, values, scales, zeros, bias, residual, dtype, scaling, layout, text = arguments
        matrix = QuantisedWeight(values, scales, dtype, scaling, zeros, layout).dequantised(x.dtype)
        return LINEAR.pytorch(x, matrix, bias, residual, None, text)

    def limit(self, *arguments: Any) -> str | None:
        x, values, _, _, _, residual, *_ = arguments
        if x.dtype not in HALF_DTYPES:
            return f"we have no kernel for {x.dtype} by 4 bits"
        if x.dim() < 1 or values.dim() != 2 or x.shape[-1] != 2 * values.shape[1]:
            return "it is no product of matrices"
        return None if alike(self._shape(*arguments), x.dtype, residual) else "its residual is broadcast or cast"

    def output(self, *arguments: Any) -> torch.Tensor:
        return arguments[0].new_empty(self._shape(*arguments))

    def describe(self, output: torch.Tensor, *arguments: Any) -> Call:
        x, values, scales, zeros, bias, residual, dtype, scaling, layout, text = arguments
        rows = present({"a": x, "c": output, "residual": residual})
        views = {name: as_matrix(tensor) for name, tensor in rows.items()} | present({"bias": bias})
        _, m, k = views["a"].shape
        fields = {"m": m, "n": len(values), "k": k, "dtype": dtype_name(x.dtype), "lda": views["a"].stride(1) or None}
        fields |= {"b_dtype": dtype, "scale_b": scaling, "zero_b": zeros is not None, "b_format": layout}
        fields["epilogue"] = spelled_out(text, {"bias": bias, "residual": residual}).name
        problem = make_problem("gemm", fields)
        return Call(problem, views | dense_views(problem, {"b": values, "scale_b": scales, "zero_b": zeros}))

    def flops(self, *arguments: Any) -> int:
        flops: int = 2 * arguments[0].numel() * len(arguments[1])
        return flops

    def _shape(self, *arguments: Any) -> tuple[int, ...]:
        x, values, _, _, bias, residual, *_, text = arguments
        gated = spelled_out(text, {"bias": bias, "residual": residual}).gated
        return (*x.shape[:-1], values.shape[0] // 2 if gated else values.shape[0])


WEIGHT_ONLY = WeightOnly()
