"""Linear layers: one with its epilogue, or several on one input as a single GEMM."""

from collections.abc import Sequence
from itertools import accumulate
from typing import Any

import torch
from torch.nn import functional

from ...kernels.epilogue import Epilogue
from ...kernels.errors import FieldError
from ...kernels.problem import make_problem
from .epilogues import Operands, alike, present, spelled_out, starts_with_bias
from .launching import Call, dtype_name
from .operators import Operator
from .plans import TorchCall

MAX_JOINED = 3
_DTYPES = (torch.float16, torch.bfloat16, torch.float32)


def linear(
    x: torch.Tensor,
    weight: torch.Tensor,
    bias: torch.Tensor | None = None,
    epilogue: str = "",
    *,
    residual: torch.Tensor | None = None,
    scale: torch.Tensor | None = None,
) -> torch.Tensor:
    """`F.linear`, and then the epilogue's stages, such as `gelu` or `residual+relu`."""
    return LINEAR.call((x, weight, bias, residual, scale), (epilogue,))


def joined_linear(
    x: torch.Tensor,
    weights: Sequence[torch.Tensor],
    biases: Sequence[torch.Tensor | None] | None = None,
    epilogue: str = "",
) -> torch.Tensor:
    """`linear` with two or three weights one above the other, which is one GEMM if they lie so in memory."""
    if not 2 <= len(weights) <= MAX_JOINED or (biases is not None and len(biases) != len(weights)):
        raise FieldError("weights", "must be two or three, with as many biases or none")
    spare = [None] * (MAX_JOINED - len(weights))
    return JOINED_LINEAR.call((x, *weights, *spare, *(biases or [None] * len(weights)), *spare), (epilogue,))


class Linear(Operator):
    name = "linear"
    schema = "Tensor x, Tensor weight, Tensor? bias, Tensor? residual, Tensor? scale, str epilogue"
    operands = ("a", "b", "bias", "residual", "scale")

    def pytorch(self, *arguments: Any) -> torch.Tensor:
        x, weight, bias, residual, scale, text = arguments
        if not text and residual is None and scale is None:
            return functional.linear(x, weight, bias)
        epilogue, operands = self._epilogue(*arguments)
        biased = starts_with_bias(epilogue)
        return epilogue.on_torch(torch, functional.linear(x, weight, bias if biased else None), operands, biased)

    def suits(self, *arguments: Any) -> bool:
        x, weight, bias, residual, scale, _ = arguments
        if not _multiplies(x, weight, bias) or (scale is not None and tuple(scale.shape) not in ((), (1,))):
            return False
        return alike(_shape(x, weight.shape[0], self._epilogue(*arguments)[0]), x.dtype, residual)

    def output(self, *arguments: Any) -> torch.Tensor:
        x, weight, *_ = arguments
        return x.new_empty(_shape(x, weight.shape[0], self._epilogue(*arguments)[0]))

    def describe(self, output: torch.Tensor, *arguments: Any) -> Call | None:
        return _gemm(output, arguments[0], arguments[1], *self._epilogue(*arguments))

    def _epilogue(self, *arguments: Any) -> tuple[Epilogue, Operands]:
        _, _, bias, residual, scale, text = arguments
        operands = {"scale": scale, "bias": bias, "residual": residual}
        return spelled_out(text, operands), operands


class JoinedLinear(Operator):
    name = "joined_linear"
    schema = (
        "Tensor x, Tensor weight0, Tensor weight1, Tensor? weight2, Tensor? bias0, Tensor? bias1, Tensor? bias2, "
        "str epilogue"
    )
    operands = ("a", "b", "", "", "bias", "", "")

    def pytorch(self, *arguments: Any) -> torch.Tensor:
        x, text = arguments[0], arguments[-1]
        parts = [functional.linear(x, weight, bias) for weight, bias in _layers(arguments)]
        if text == "swiglu" and len(parts) == 2 and parts[0].shape == parts[1].shape:
            return functional.silu(parts[0]) * parts[1]
        joined = torch.cat(parts, dim=-1)
        return spelled_out(text, {}).on_torch(torch, joined, {}) if text else joined

    def vendor(self, instance: str) -> TorchCall:
        return self._at_once

    def _at_once(self, *arguments: Any) -> torch.Tensor:
        if arguments[-1]:  # a stage reads separate results faster than the halves of one
            return self.pytorch(*arguments)
        weights, biases = zip(*_layers(arguments), strict=True)
        weight, bias = _as_one(weights), None if biases[0] is None else _as_one(biases)
        if weight is None or (bias is None and biases[0] is not None):
            return self.pytorch(*arguments)
        return functional.linear(arguments[0], weight, bias)

    def suits(self, *arguments: Any) -> bool:
        layers = _layers(arguments)
        all_or_no_bias = len({bias is None for _, bias in layers}) == 1
        return all_or_no_bias and all(_multiplies(arguments[0], weight, bias) for weight, bias in layers)

    def output(self, *arguments: Any) -> torch.Tensor:
        x, rows = arguments[0], sum(weight.shape[0] for weight, _ in _layers(arguments))
        return x.new_empty(_shape(x, rows, spelled_out(arguments[-1], {})))

    def describe(self, output: torch.Tensor, *arguments: Any) -> Call | None:
        x, layers = arguments[0], _layers(arguments)
        if not all(tensor is None or tensor.is_contiguous() for layer in layers for tensor in layer):
            return None
        *starts, rows = accumulate(weight.shape[0] for weight, _ in layers)
        weight = x.new_empty((rows, x.shape[-1]), device="meta")
        operands = {"bias": None if layers[0][1] is None else x.new_empty(rows, device="meta")}
        if (call := _gemm(output, x, weight, spelled_out(arguments[-1], operands), operands)) is None:
            return None
        row_bytes = {self.operands.index("b"): x.shape[-1] * x.element_size()}
        if operands["bias"] is not None:
            row_bytes[self.operands.index("bias")] = x.element_size()
        adjoining = [
            (first, first + place, start * size_bytes)
            for first, size_bytes in row_bytes.items()
            for place, start in enumerate(starts, 1)
        ]
        return Call(call.problem, call.views, adjoining)


def _layers(arguments: Sequence[Any]) -> list[tuple[Any, Any]]:
    weights, biases = arguments[1 : 1 + MAX_JOINED], arguments[1 + MAX_JOINED : -1]
    return [(weight, bias) for weight, bias in zip(weights, biases, strict=True) if weight is not None]


def adjoin(tensors: Sequence[torch.Tensor]) -> bool:
    """Whether they are consecutive rows of one storage."""
    first = tensors[0]
    address = first.data_ptr()
    for tensor in tensors:
        if tensor.data_ptr() != address or not tensor.is_contiguous():
            return False
        address += tensor.nbytes
    storage = first.untyped_storage()
    return bool(address <= storage.data_ptr() + storage.nbytes())


def _as_one(tensors: Sequence[torch.Tensor]) -> torch.Tensor | None:
    if not adjoin(tensors):
        return None
    rows, rest = sum([tensor.shape[0] for tensor in tensors]), tensors[0].shape[1:]
    return tensors[0].as_strided((rows, *rest), (*rest, 1))


def _multiplies(x: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None) -> bool:
    if x.dtype not in _DTYPES or weight.dtype != x.dtype or x.dim() < 1 or weight.dim() != 2:
        return False
    return bool(x.shape[-1] == weight.shape[1]) and alike((weight.shape[0],), x.dtype, bias)


def _shape(x: torch.Tensor, rows: int, epilogue: Epilogue) -> tuple[int, ...]:
    return (*x.shape[:-1], rows // 2 if epilogue.gated else rows)


def _gemm(
    output: torch.Tensor, x: torch.Tensor, weight: torch.Tensor, epilogue: Epilogue, operands: Operands
) -> Call | None:
    views = {"a": x, "b": weight.t(), "c": output, **present(operands)}
    try:
        for name in views.keys() & {"a", "b", "c", "residual"}:
            views[name] = views[name].view(1, -1, views[name].shape[-1])
    except RuntimeError:  # the rows are not evenly spaced, or there are none
        return None
    if "scale" in views:
        views["scale"] = views["scale"].view(1)
    (_, m, k), n = views["a"].shape, weight.shape[0]
    transposed = weight.stride(1) != 1 and k > 1
    fields = {
        "m": m,
        "n": n,
        "k": k,
        "dtype": dtype_name(x.dtype),
        "layout": "rrr" if transposed else "rcr",
        "epilogue": epilogue.name,
        "lda": views["a"].stride(1),
        "ldb": weight.stride(int(transposed)),
    }
    return Call(make_problem("gemm", fields), views)


LINEAR = Linear()
JOINED_LINEAR = JoinedLinear()
