"""A linear layer with its epilogue."""

import weakref
from collections.abc import Iterator
from typing import Any

import torch
from torch import is_grad_enabled
from torch._C import _is_any_autocast_enabled
from torch._C._nn import linear as torch_linear
from torch.compiler import is_compiling
from torch.fx import Node

from ...kernels.epilogue import Epilogue
from .epilogues import Operands, alike, present, spelled_out, starts_with_bias
from .graph import Apply, Match, aten, named_arguments, packed, pattern, sizes, transposed
from .launching import POINTER_ALIGNMENT, Call, alignment_bytes
from .matrices import as_matrix, gemm_call, linear_layer, linear_limit, sum_of
from .operators import Operator, Options, Tensors, is_plain
from .plans import Plan, TorchCall
from .state import STATE
from .tails import fair_tails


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
    if not epilogue and residual is None and scale is None and not is_compiling():
        # This is the commonest call, so its way back to PyTorch is short. A wrong match could only cost a launch.
        try:
            key = (id(weight), x.shape, bias is None, is_grad_enabled(), _is_any_autocast_enabled())
            known = STATE.thread.idle.get(key)
        except (RuntimeError, TypeError):  # its sizes are ragged or symbolic
            known = None
        if known is not None and known[0]() is weight and known[1] == weight.data_ptr() and known[2].still_idle():
            return torch_linear(x, weight, bias)
    return LINEAR.call((x, weight, bias, residual, scale), (epilogue,))


class Linear(Operator):
    name = "linear"
    schema = "Tensor x, Tensor weight, Tensor? bias, Tensor? residual, Tensor? scale, str epilogue"
    operands = ("a", "b", "bias", "residual", "scale")

    def pytorch(self, *arguments: Any) -> torch.Tensor:
        x, weight, bias, residual, scale, text = arguments
        if not text and residual is None and scale is None:
            return torch_linear(x, weight, bias)
        epilogue, operands = self._epilogue(*arguments)
        biased = starts_with_bias(epilogue)
        return epilogue.on_torch(torch, torch_linear(x, weight, bias if biased else None), operands, biased)

    def limit(self, *arguments: Any) -> str | None:
        x, weight, bias, residual, scale, _ = arguments
        if reason := linear_limit(x, weight, bias):
            return reason
        if scale is not None and tuple(scale.shape) not in ((), (1,)):
            return "its scale is not one number"
        return None if alike(self._shape(*arguments), x.dtype, residual) else "its residual is broadcast or cast"

    def output(self, *arguments: Any) -> torch.Tensor:
        return arguments[0].new_empty(self._shape(*arguments))

    def describe(self, output: torch.Tensor, *arguments: Any) -> Call:
        x, weight, *_ = arguments
        epilogue, operands = self._epilogue(*arguments)
        views = {"a": as_matrix(x), "b": weight.t()[None], "c": as_matrix(output), **present(operands)}
        if "residual" in views:
            views["residual"] = as_matrix(views["residual"])
        if "scale" in views:
            views["scale"] = views["scale"].view(1)
        return gemm_call(views, epilogue=epilogue.name)

    def flops(self, *arguments: Any) -> int:
        x, weight, *_ = arguments
        flops: int = 2 * x.numel() * (weight.shape[0] if weight.dim() == 2 else 1)
        return flops

    def differentiable(self, *arguments: Any) -> TorchCall | None:
        _, _, _, residual, scale, text = arguments
        return None if text or residual is not None or scale is not None else _WithGradients.apply

    def note_idle(self, plan: Plan, tensors: Tensors, options: Options) -> None:
        x, weight, bias, residual, scale = tensors
        if options[0] or residual is not None or scale is not None or not (is_plain(x) and is_plain(weight)):
            return
        # The key is too short to tell an irregular x from the usual one, which must not lose its winner.
        usual = weight.layout == x.layout == torch.strided and x.dtype == weight.dtype and x.is_contiguous()
        if usual and not x.is_neg() and alignment_bytes(x) == POINTER_ALIGNMENT:
            key = (id(weight), x.shape, bias is None, is_grad_enabled(), _is_any_autocast_enabled())
            STATE.thread.note_idle(key, (weakref.ref(weight), weight.data_ptr(), plan))

    def _shape(self, *arguments: Any) -> tuple[int, ...]:
        x, weight, *_ = arguments
        return (*x.shape[:-1], weight.shape[0] // 2 if self._epilogue(*arguments)[0].gated else weight.shape[0])

    def _epilogue(self, *arguments: Any) -> tuple[Epilogue, Operands]:
        _, _, bias, residual, scale, text = arguments
        operands = {"scale": scale, "bias": bias, "residual": residual}
        return spelled_out(text, operands), operands


class _WithGradients(torch.autograd.Function):  # type: ignore[misc]
    """Both gradients are GEMMs too, over transposed views."""

    @staticmethod
    def forward(context: Any, x: Any, weight: Any, bias: Any, *_: Any) -> torch.Tensor:
        needs_x, needs_weight = context.needs_input_grad[:2]
        context.save_for_backward(x if needs_weight else None, weight if needs_x else None)
        # Detached, since autograd forbids changing in place a view that a Function returns.
        return LINEAR.call((x, weight, bias, None, None), ("",)).detach()

    @staticmethod
    def backward(context: Any, gradient: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        x, weight = context.saved_tensors
        rows = gradient.reshape(-1, gradient.shape[-1])
        return (
            None if weight is None else _product(rows, weight).view(*gradient.shape[:-1], -1),
            None if x is None else _product(rows.t(), x.reshape(-1, x.shape[-1])),
            rows.sum(0) if context.needs_input_grad[2] else None,
            None,
            None,
            None,
        )


def _product(a: torch.Tensor, b: torch.Tensor) -> torch.Tensor:
    return LINEAR.call((a, b.t(), None, None, None), ("",))


LINEAR = Linear()


@pattern(aten.mm.default, aten.addmm.default)
def _match(node: Node) -> Iterator[Match]:
    if (layer := linear_layer(node)) is None:
        given = named_arguments(node)
        call = Apply(LINEAR.opaque, given["mat1"], transposed(given["mat2"]), None, None, None, "")
        yield Match(call, [node], finish=lambda product: [sum_of(product, given)])
        return
    x, weight, bias = layer
    for tail in fair_tails(node, bias):
        residual = tail.residual and packed(Apply(aten.reshape.default, tail.residual, [-1, sizes(tail.residual)[-1]]))
        call = Apply(LINEAR.opaque, x, weight, packed(tail.bias), residual, None, tail.text)
        yield Match(call, [tail.end], tail.nodes, finish=tail.shaped)
