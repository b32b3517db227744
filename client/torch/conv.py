"""Convolution. Our kernels take two or three dimensions with the channels last."""

from collections.abc import Sequence
from typing import Any

import torch
from torch.nn import functional

from ...kernels.epilogue import Epilogue
from ...kernels.errors import FieldError
from ...kernels.ops.conv import convolve_fused
from ...kernels.problem import make_problem
from .epilogues import Operands, alike, present, spelled_out, starts_with_bias
from .launching import Call, dtype_name
from .operators import Operator
from .plans import TorchCall

# By the rank of the weight.
_FUNCTIONS = {3: functional.conv1d, 4: functional.conv2d, 5: functional.conv3d}
_CHANNELS_LAST = {4: torch.channels_last, 5: torch.channels_last_3d}


def conv(
    x: torch.Tensor,
    weight: torch.Tensor,
    bias: torch.Tensor | None = None,
    stride: int | Sequence[int] = 1,
    padding: int | Sequence[int] = 0,
    dilation: int | Sequence[int] = 1,
    groups: int = 1,
    epilogue: str = "",
    *,
    residual: torch.Tensor | None = None,
) -> torch.Tensor:
    """`F.conv1d`, `conv2d` or `conv3d`, by the weight's rank, and then the epilogue's stages."""
    if weight.dim() not in _FUNCTIONS:
        raise FieldError("weight", "must have three to five dimensions")
    if isinstance(padding, str):
        raise FieldError("padding", "must be given in numbers")
    dims = weight.dim() - 2
    geometry = [(value,) * dims if isinstance(value, int) else tuple(value) for value in (stride, padding, dilation)]
    return CONV.call((x, weight, bias, residual), (*geometry, groups, epilogue))


class Conv(Operator):
    name = "conv"
    schema = (
        "Tensor x, Tensor weight, Tensor? bias, Tensor? residual, int[] stride, int[] padding, int[] dilation, "
        "int groups, str epilogue"
    )
    operands = ("x", "w", "bias", "residual")

    def pytorch(self, *arguments: Any) -> torch.Tensor:
        x, weight, bias, residual, *geometry, text = arguments
        convolve = _FUNCTIONS[weight.dim()]
        if not text and residual is None:
            return convolve(x, weight, bias, *geometry)
        epilogue, operands = self._epilogue(*arguments)
        if starts_with_bias(epilogue) or bias is None:
            return epilogue.on_torch(torch, convolve(x, weight, bias, *geometry), operands, bias is not None)
        operands["bias"] = bias.view(-1, *[1] * (weight.dim() - 2))
        return epilogue.on_torch(torch, convolve(x, weight, None, *geometry), operands)

    def vendor(self, instance: str) -> TorchCall:
        return self._fused if instance.endswith("_fused") else self.pytorch

    def _fused(self, *arguments: Any) -> torch.Tensor:
        return convolve_fused(torch, *arguments[:-1])

    def suits(self, *arguments: Any) -> bool:
        x, weight, bias, residual, stride, padding, dilation, *_ = arguments
        layout = _CHANNELS_LAST.get(weight.dim())
        if layout is None or x.dim() != weight.dim() or x.dtype not in (torch.float16, torch.bfloat16):
            return False
        if not (x.is_contiguous(memory_format=layout) and weight.is_contiguous(memory_format=layout)):
            return False
        # Where both can be read either way, PyTorch would put the output's channels first.
        if weight.dtype != x.dtype or (x.is_contiguous() and weight.is_contiguous()):
            return False
        if not len(stride) == len(padding) == len(dilation) == x.dim() - 2 or min(stride) < 1:
            return False
        shape = self._shape(*arguments)
        return all(size > 0 for size in shape) and alike(shape[1:2], x.dtype, bias) and alike(shape, x.dtype, residual)

    def output(self, *arguments: Any) -> torch.Tensor:
        x = arguments[0]
        shape, layout = self._shape(*arguments), _CHANNELS_LAST[x.dim()]
        return torch.empty(shape, dtype=x.dtype, device=x.device, memory_format=layout)

    def describe(self, output: torch.Tensor, *arguments: Any) -> Call | None:
        x, weight, _, _, stride, padding, dilation, groups, _ = arguments
        epilogue, operands = self._epilogue(*arguments)
        dims = x.dim() - 2
        fields = {"n": x.shape[0], "c": x.shape[1], "k": weight.shape[0], "groups": groups, "dims": dims}
        by_axis = {"": x.shape[2:], "filter_": weight.shape[2:], "stride_": stride, "pad_": padding}
        for prefix, values in (by_axis | {"dilation_": dilation}).items():
            fields |= {prefix + axis: value for axis, value in zip("dhw"[-dims:], values, strict=True)}
        problem = make_problem("conv", fields | {"dtype": dtype_name(x.dtype), "epilogue": epilogue.name})
        views = {"x": x, "w": weight, "y": output, **present(operands)}
        return Call(problem, {name: view if name == "bias" else view.movedim(1, -1) for name, view in views.items()})

    def _epilogue(self, *arguments: Any) -> tuple[Epilogue, Operands]:
        operands = {"bias": arguments[2], "residual": arguments[3]}
        epilogue = spelled_out(arguments[-1], operands)
        if epilogue.gated:
            raise FieldError("epilogue", "a convolution takes no gated stage")
        return epilogue, operands

    def _shape(self, *arguments: Any) -> tuple[int, ...]:
        x, weight, _, _, *geometry, _, _ = arguments
        sizes = [
            (size + 2 * pad - dilation * (taps - 1) - 1) // stride + 1
            for size, taps, stride, pad, dilation in zip(x.shape[2:], weight.shape[2:], *geometry, strict=True)
        ]
        return (x.shape[0], weight.shape[0], *sizes)


CONV = Conv()
