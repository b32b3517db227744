"""Linear layers in 8 bits, as `torch._scaled_mm` and `torch._int_mm` compute them."""

from collections.abc import Iterator
from typing import Any

import torch
from torch.fx import Node

from ...kernels.errors import FieldError
from ...kernels.launch import ceil_div
from ...kernels.ops.gemm.baselines import block_scaled_mm, int8_mm
from ...kernels.ops.norm.problem import DEFAULT_EPS
from ...kernels.scalings import SCALE_BLOCK
from .epilogues import present, spelled_out
from .graph import Apply, Match, aten, named_arguments, pattern, val
from .launching import Call, dense_views, dtype_name
from .matrices import FLOAT_DTYPES, gemm_call
from .norm import SCALING_NORM
from .operators import Operator

_FP8_DTYPES = (torch.float8_e4m3fn, torch.float8_e4m3fnuz)


def scaled_mm(
    a: torch.Tensor,
    b: torch.Tensor,
    scale_a: torch.Tensor,
    scale_b: torch.Tensor,
    bias: torch.Tensor | None = None,
    dtype: torch.dtype = torch.bfloat16,
    epilogue: str = "",
) -> torch.Tensor:
    """`torch._scaled_mm`. It also takes int8, and block scales for any sizes and on any device."""
    result: torch.Tensor = SCALED_MM.call((a, b, scale_a, scale_b, bias), (dtype, epilogue))
    return result


def _by_block(a: torch.Tensor, b: torch.Tensor, scale_a: torch.Tensor, scale_b: torch.Tensor) -> bool:
    if not a.dim() == b.dim() == 2 or scale_a.dtype != torch.float32:
        return False
    along, across = (ceil_div(size, SCALE_BLOCK) for size in b.shape)
    return (scale_a.shape, scale_b.shape) == ((a.shape[0], along), (along, across))


class ScaledMm(Operator):
    """8 bits with scales by tensor, by row of a and column of b, or by block; or int8 into int32 with no scales."""

    name = "scaled_mm"
    schema = "Tensor a, Tensor b, Tensor? scale_a, Tensor? scale_b, Tensor? bias, ScalarType dtype, str epilogue"
    operands = ("a", "b", "scale_a", "scale_b", "bias")

    def pytorch(self, *arguments: Any) -> torch.Tensor:
        a, b, scale_a, scale_b, bias, dtype, text = arguments
        if text:
            epilogue = spelled_out(text, {"bias": bias})
            return epilogue.on_torch(torch, self.pytorch(a, b, scale_a, scale_b, None, dtype, ""), {"bias": bias})
        if scale_a is None:
            return torch._int_mm(a, b)
        if a.dtype == torch.int8:
            product = (int8_mm(torch, a, b) * scale_a * scale_b).to(dtype)
        elif _by_block(a, b, scale_a, scale_b):
            product = block_scaled_mm(torch, a, b, scale_a, scale_b, dtype)
        else:
            if scale_a.numel() * scale_b.numel() > 1:  # it takes no mixture of scales by tensor and by row
                scale_a, scale_b = scale_a.expand(len(a), 1).contiguous(), scale_b.expand(1, b.shape[1]).contiguous()
            return torch._scaled_mm(a, b, scale_a, scale_b, bias, out_dtype=dtype)
        return product if bias is None else product + bias

    def limit(self, *arguments: Any) -> str | None:
        a, b, scale_a, scale_b, bias, dtype, text = arguments
        integers = (a.dtype, dtype) == (torch.int8, torch.int32) and scale_a is scale_b is bias is None and not text
        has_scales = scale_a is not None and scale_b is not None
        scaled = a.dtype in (*_FP8_DTYPES, torch.int8) and dtype in FLOAT_DTYPES and has_scales
        known = (integers or scaled) and b.dtype == a.dtype and a.dim() == b.dim() == 2
        return None if known else f"we have no kernel for {a.dtype} by {b.dtype} into {dtype}"

    def output(self, *arguments: Any) -> torch.Tensor:
        a, b, _, _, bias, dtype, text = arguments
        return a.new_empty(a.shape[0], b.shape[1] // (1 + spelled_out(text, {"bias": bias}).gated), dtype=dtype)

    def describe(self, output: torch.Tensor, *arguments: Any) -> Call:
        a, b, scale_a, scale_b, bias, dtype, text = arguments
        views, fields = {"a": a[None], "b": b[None], "c": output[None]}, dict[str, Any](out_dtype=dtype_name(dtype))
        if scale_a is not None and a.dtype != torch.int8 and _by_block(a, b, scale_a, scale_b):
            transposed = not scale_a.is_contiguous() or scale_a.stride(0) < scale_a.shape[1]  # also of one row
            fields |= {"scale_a": "block128", "scale_b": "block128", "scale_a_transposed": transposed}
            views |= {"scale_a": (scale_a.t() if transposed else scale_a)[None], "scale_b": scale_b.t()[None]}
        elif scale_a is not None:
            for name, scales, by_row in (("scale_a", scale_a.t(), (1, len(a))), ("scale_b", scale_b, (1, b.shape[1]))):
                if scales.shape != by_row and scales.numel() != 1:
                    raise FieldError(name, "only scales by tensor, row or block are taken")
                is_row = scales.shape == by_row and not scale_a.shape == scale_b.shape == (1, 1)
                fields[name], views[name] = ("row", scales) if is_row else ("tensor", scales.view(1))
        return gemm_call(views | present({"bias": bias}), **fields, epilogue=spelled_out(text, {"bias": bias}).name)

    def flops(self, *arguments: Any) -> int:
        flops: int = 2 * arguments[0].numel() * arguments[1].shape[-1]
        return flops


class RequantisingMm(ScaledMm):
    """The bf16 result in a's fp8, with scales by block, as the next such product takes them."""

    name = "requantising_mm"
    returns = "(Tensor, Tensor)"

    def pytorch(self, *arguments: Any) -> Any:
        return SCALING_NORM.pytorch(*self._quantising(super().pytorch(*arguments), arguments[0]))

    def limit(self, *arguments: Any) -> str | None:
        if reason := super().limit(*arguments):
            return reason
        fits = arguments[0].dtype in _FP8_DTYPES and arguments[-2] == torch.bfloat16
        return (
            SCALING_NORM.limit(*self._quantising(super().output(*arguments), arguments[0])) if fits else "it is not fp8"
        )

    def output(self, *arguments: Any) -> Any:
        return SCALING_NORM.output(*self._quantising(super().output(*arguments), arguments[0]))

    def describe(self, output: Any, *arguments: Any) -> Call:
        (values, scales), a = output, arguments[0]
        call = super().describe(values, *arguments)
        problem = call.problem.replace(out_dtype=dtype_name(a.dtype), scale_c="block128_transposed")
        return Call(problem, {**call.views, **dense_views(problem, {"scale_c": scales.t()})})

    def _quantising(self, product: torch.Tensor, a: torch.Tensor) -> tuple[Any, ...]:
        return product, None, None, None, None, "none", DEFAULT_EPS, False, a.dtype, "block128_transposed"


SCALED_MM, REQUANTISING_MM = ScaledMm(), RequantisingMm()


@pattern(aten._scaled_mm.default, aten._int_mm.default)
def _match(node: Node) -> Iterator[Match]:
    given = named_arguments(node)
    # The baseline is timed with exact sums, so it says nothing of PyTorch's speed with fast ones.
    if given.get("scale_result") is None and not given.get("use_fast_accum"):
        tensors = map(given.get, ("self", "mat2", "scale_a", "scale_b", "bias"))
        yield Match(Apply(SCALED_MM.opaque, *tensors, val(node).dtype, ""), [node])
