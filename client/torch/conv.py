"""Convolution and its gradients. Our kernels take two or three dimensions with the channels last."""

from collections.abc import Sequence
from math import prod
from typing import Any, ClassVar

import torch

from ...kernels.epilogue import Epilogue
from ...kernels.errors import FieldError
from ...kernels.ops.conv.baselines import convolve_fused
from ...kernels.problem import make_problem
from .epilogues import Operands, alike, present, spelled_out, starts_with_bias
from .launching import Call, dtype_name
from .operators import HALF_DTYPES, Operator
from .plans import TorchCall

# By the rank of the weight.
FUNCTIONS = {3: torch.conv1d, 4: torch.conv2d, 5: torch.conv3d}
CHANNELS_LAST = {4: torch.channels_last, 5: torch.channels_last_3d}

_GEOMETRY = "int[] stride, int[] padding, int[] dilation, int groups"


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
    if weight.dim() not in FUNCTIONS:
        raise FieldError("weight", "must have three to five dimensions")
    if isinstance(padding, str):
        raise FieldError("padding", "must be given in numbers")
    dims = weight.dim() - 2
    geometry = [(value,) * dims if isinstance(value, int) else tuple(value) for value in (stride, padding, dilation)]
    return CONV.call((x, weight, bias, residual), (*geometry, groups, epilogue))


class Conv(Operator):
    name = "conv"
    schema = f"Tensor x, Tensor weight, Tensor? bias, Tensor? residual, {_GEOMETRY}, str epilogue"
    operands: ClassVar[tuple[str, ...]] = ("x", "w", "bias", "residual")

    def pytorch(self, *arguments: Any) -> torch.Tensor:
        (x, weight, bias, residual, *_), geometry = arguments, arguments[-5:-1]
        convolve = FUNCTIONS[weight.dim()]
        if not arguments[-1] and residual is None:
            return convolve(x, weight, bias, *geometry)
        epilogue, operands = self._epilogue(*arguments)
        biased = starts_with_bias(epilogue)
        for name in present(operands).keys() - {"residual"}:  # one value a channel
            operands[name] = operands[name].view(-1, *[1] * (weight.dim() - 2))  # type: ignore[union-attr]
        return epilogue.on_torch(torch, convolve(x, weight, bias if biased else None, *geometry), operands, biased)

    def vendor(self, instance: str) -> TorchCall:
        return self._fused if instance == "pytorch_conv_fused" else self.pytorch

    def _fused(self, *arguments: Any) -> torch.Tensor:
        return convolve_fused(torch, *arguments[:4], *arguments[-5:-1])

    def limit(self, *arguments: Any) -> str | None:
        (x, weight, bias, residual, *_), geometry = arguments, arguments[-5:-2]
        if reason := _limit(x, weight, *geometry):
            return reason
        shape = output_shape(x.shape, weight.shape, *geometry)
        if not all(size > 0 for size in shape):
            return "its output is empty"
        # Where both can be read either way, PyTorch would put the output's channels first.
        if x.is_contiguous() and weight.is_contiguous() and shape[1] != 1 and prod(shape[2:]) != 1:
            return "its output would have the channels first"
        fits = alike(shape[1:2], x.dtype, bias) and alike(shape, x.dtype, residual)
        return None if fits else "its bias or residual is broadcast or cast"

    def output(self, *arguments: Any) -> torch.Tensor:
        x, weight, *_ = arguments
        return _empty(x, output_shape(x.shape, weight.shape, *arguments[-5:-2]))

    def describe(self, output: torch.Tensor, *arguments: Any) -> Call:
        epilogue, operands = self._epilogue(*arguments)
        views = {"x": arguments[0], "w": arguments[1], "y": output, **present(operands)}
        return _conv_call(views, *arguments[-5:-1], epilogue=epilogue.name)

    def flops(self, *arguments: Any) -> int:
        x, weight, *_ = arguments
        dims = weight.dim() - 2
        geometry = [(*each,) * dims if len(each) == 1 else each for each in arguments[-5:-2]]
        images, _, *pixels = output_shape((1, *x.shape)[-dims - 2 :], weight.shape, *geometry)
        flops: int = 2 * images * prod(pixels) * weight.numel()
        return flops

    def differentiable(self, *arguments: Any) -> TorchCall | None:
        return None if arguments[-1] or arguments[3] is not None else _WithGradients.apply

    def _epilogue(self, *arguments: Any) -> tuple[Epilogue, Operands]:
        operands = dict(zip(self.operands[2:], arguments[2:], strict=False))
        epilogue = spelled_out(arguments[-1], operands)
        if epilogue.gated:
            raise FieldError("epilogue", "a convolution takes no gated stage")
        return epilogue, operands


class ScaledConv(Conv):
    """With an fp32 scale and shift for each channel, so that a batch norm needs no folded copy of the weight."""

    name = "scaled_conv"
    schema = Conv.schema.replace("residual,", "residual, Tensor? column_scale, Tensor? column_shift,")
    operands = (*Conv.operands, "column_scale", "column_shift")


class ConvGradient(Operator):
    """From the gradient of y, that of x if the weight is given, or that of the weight if x is. `size` is its own."""

    name = "conv_gradient"
    schema = f"Tensor y, Tensor? x, Tensor? weight, SymInt[] size, {_GEOMETRY}"
    operands = ("y", "x", "w")

    def pytorch(self, *arguments: Any) -> torch.Tensor:
        y, x, weight, size, *geometry, groups = arguments
        wanted = [x is None, weight is None, False]
        pair = [_empty(y, size) if given is None else given for given in (x, weight)]
        transposed, output_padding = False, [0] * (y.dim() - 2)
        gradients = torch.ops.aten.convolution_backward(
            y, *pair, None, *geometry, transposed, output_padding, groups, wanted
        )
        return gradients[wanted.index(True)]

    def limit(self, *arguments: Any) -> str | None:
        y, x, weight, size, *geometry, _ = arguments
        if (x is None) == (weight is None):
            raise FieldError("x", "give either x or the weight")
        return _limit(y, weight if x is None else x, *geometry) if len(size) == y.dim() else "its size has another rank"

    def output(self, *arguments: Any) -> torch.Tensor:
        return _empty(arguments[0], arguments[3])

    def describe(self, output: torch.Tensor, *arguments: Any) -> Call:
        y, x, weight, _, *geometry = arguments
        views = {"x": output if x is None else x, "w": output if weight is None else weight, "y": y}
        return _conv_call(views, *geometry, direction="backward_data" if x is None else "backward_weight")

    def flops(self, *arguments: Any) -> int:
        y, _, weight, size, *_ = arguments
        flops: int = 2 * y.numel() * prod((size if weight is None else weight.shape)[1:])
        return flops


class _WithGradients(torch.autograd.Function):  # type: ignore[misc]
    @staticmethod
    def forward(context: Any, x: Any, weight: Any, bias: Any, residual: None, *options: Any) -> torch.Tensor:
        needs_x, needs_weight = context.needs_input_grad[:2]
        context.save_for_backward(x if needs_weight else None, weight if needs_x else None)
        context.sizes, context.geometry = (tuple(x.shape), tuple(weight.shape)), options[:-1]
        return CONV.call((x, weight, bias, residual), options)

    @staticmethod
    def backward(context: Any, gradient: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        (x, weight), (x_size, weight_size) = context.saved_tensors, context.sizes
        y = gradient.contiguous(memory_format=CHANNELS_LAST[gradient.dim()])
        return (
            None if weight is None else CONV_GRADIENT.call((y, None, weight), (x_size, *context.geometry)),
            None if x is None else CONV_GRADIENT.call((y, x, None), (weight_size, *context.geometry)),
            y.sum([0, *range(2, y.dim())]) if context.needs_input_grad[2] else None,
            *[None] * 6,
        )


def output_shape(x: Sequence[int], weight: Sequence[int], *geometry: Sequence[int]) -> tuple[int, ...]:
    sizes = [
        (size + 2 * pad - dilation * (taps - 1) - 1) // max(stride, 1) + 1
        for size, taps, stride, pad, dilation in zip(x[2:], weight[2:], *geometry, strict=False)
    ]
    return (x[0], weight[0], *sizes)


def _limit(first: torch.Tensor, second: torch.Tensor, *geometry: Sequence[int]) -> str | None:
    layout = CHANNELS_LAST.get(second.dim())
    if first.dtype not in HALF_DTYPES or second.dtype != first.dtype:
        return f"we have no convolution in {first.dtype}"
    if layout is None or first.dim() != second.dim():
        return "it is not a batch in two or three dimensions"
    if not (first.is_contiguous(memory_format=layout) and second.is_contiguous(memory_format=layout)):
        return "its channels are not last, which only the torch.compile back end changes"
    if any(len(each) != first.dim() - 2 for each in geometry) or min(geometry[0]) < 1:
        return "its strides, padding and dilations are not one for each axis"
    return None


def _empty(like: torch.Tensor, shape: Sequence[int]) -> torch.Tensor:
    layout = CHANNELS_LAST.get(len(shape), torch.contiguous_format)
    return torch.empty(shape, dtype=like.dtype, device=like.device, memory_format=layout)


def _conv_call(views: dict[str, torch.Tensor], *geometry: Any, **fields: Any) -> Call:
    (stride, padding, dilation, groups), x, weight = geometry, views["x"], views["w"]
    dims = x.dim() - 2
    fields |= {"n": x.shape[0], "c": x.shape[1], "k": weight.shape[0], "groups": groups, "dims": dims}
    by_axis = {"": x.shape[2:], "filter_": weight.shape[2:], "stride_": stride, "pad_": padding, "dilation_": dilation}
    for prefix, values in by_axis.items():
        fields |= {prefix + axis: value for axis, value in zip("dhw"[-dims:], values, strict=True)}
    problem = make_problem("conv", fields | {"dtype": dtype_name(x.dtype)})
    return Call(problem, {name: view.movedim(1, -1) if view.dim() > 1 else view for name, view in views.items()})


CONV = Conv()
SCALED_CONV = ScaledConv()
CONV_GRADIENT = ConvGradient()
