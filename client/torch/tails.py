"""Reading an epilogue off the graph: the element-wise nodes that follow a matrix product or a convolution."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cache
from typing import Any

import torch
from torch._subclasses.fake_tensor import unset_fake_temporarily
from torch.fx import Node
from torch.fx.node import map_arg

from ...kernels.epilogue import MAX_STAGES, fusions
from .graph import (
    CAST,
    RESHAPES,
    Apply,
    Preparation,
    Value,
    aten,
    costs_a_kernel,
    is_call,
    items,
    only_user,
    other_operand,
    same,
    sizes,
    val,
)

_ADD, _SUB, _MUL, _DIV = aten.add.Tensor, aten.sub.Tensor, aten.mul.Tensor, aten.div.Tensor
# Two formulas of these that agree at many points are one function. That does not hold with a clamp or a comparison.
_ANALYTIC = (
    _ADD, _SUB, _MUL, _DIV, aten.neg.default, aten.exp.default, aten.erf.default, aten.tanh.default,
    aten.sigmoid.default, aten.reciprocal.default, aten.pow.Tensor_Scalar,
)  # fmt: skip
_MAX_ACTIVATION_NODES = 24
# The gated stages, by the activation of their gate.
GATES = {"silu": "swiglu", "gelu": "geglu", "gelu_tanh": "geglu_tanh"}


@dataclass(frozen=True)
class Tail:
    """A product and the stages after it, up to `end`."""

    nodes: tuple[Node, ...]
    stages: tuple[str, ...] = ()
    bias: Value = None
    column_scale: Value = None
    column_shift: Value = None
    residual: Value = None

    @property
    def end(self) -> Node:
        return self.nodes[-1]

    @property
    def text(self) -> str:
        return "+".join(self.stages)

    def then(self, nodes: Sequence[Node], stage: str = "", **operands: Value) -> "Tail":
        return replace(self, nodes=(*self.nodes, *nodes), stages=(*self.stages, *filter(None, [stage])), **operands)

    def shaped(self, result: Value) -> list[Value]:
        """The product's result in the shape of `end`."""
        reshapes = [node for node in self.nodes if node.target in RESHAPES]
        if not reshapes:
            return [result]
        halved = not set(self.stages).isdisjoint(GATES.values())
        *rows, columns = reshapes[-1].args[1]
        return [Apply(aten.reshape.default, result, [*rows, sizes(result)[-1] if halved else columns])]


def tails(product: Node, bias: Value = None, *, channel_axis: int = -1, takes_bias: bool = True) -> list[Tail]:
    """Every epilogue that could follow the product, shortest first. Each ends in the product's dtype.

    With the channels on an inner axis, as in a convolution, a batch norm becomes `column_scale+column_shift`.
    """
    tail: Tail | None = Tail((product,), () if bias is None else ("bias",), bias)
    dtype, found = val(product).dtype, {}
    while tail is not None and len(set(tail.stages)) == len(tail.stages) <= MAX_STAGES:
        if val(tail.end).dtype == dtype:
            found[tail.stages] = tail
        tail = (
            _cast_or_reshape(tail, dtype, channel_axis)
            or (_affine(tail, dtype, channel_axis) if takes_bias else None)
            or _residual(tail, dtype)
            or _activation(tail, dtype)
            or (_gate(tail, dtype) if channel_axis == -1 else None)
        )
    return list(found.values())


def fair_tails(product: Node, bias: Value = None, **options: Any) -> Iterator[Tail]:
    """The product by itself, and those epilogues that would cost Inductor a kernel."""
    for at, tail in enumerate(tails(product, bias, **options)):
        if at == 0 or costs_a_kernel(tail.end):
            yield tail


def _widens(cast: Node, dtype: torch.dtype) -> bool:
    return cast.args[1] in (dtype, torch.float32, torch.float64)


def _cast_or_reshape(tail: Tail, dtype: torch.dtype, channel_axis: int) -> Tail | None:
    user = only_user(tail.end)
    if is_call(user, CAST) and _widens(user, dtype):
        return tail.then([user])
    if channel_axis == -1 and is_call(user, *RESHAPES) and same(val(user).shape[-1:], val(tail.end).shape[-1:]):
        return tail.then([user])
    return None


def _arithmetic(node: Node, *targets: Any) -> tuple[Node, Node] | None:
    """The node's only user and its other operand, if it is one of these and leaves the shape as it is."""
    user = only_user(node)
    if not is_call(user, *targets) or user.kwargs or (user.target in (_SUB, _DIV) and user.args[0] is not node):
        return None
    other = other_operand(user, node)
    fits = torch.is_tensor(val(other)) and other is not node and same(val(user).shape, val(node).shape)
    return (user, other) if fits and val(other).is_floating_point() else None


def _by_channel(node: Node, channel_axis: int, *targets: Any) -> tuple[Node, Value] | None:
    """Likewise, where the operand has one value a channel. It is given as a vector."""
    if (found := _arithmetic(node, *targets)) is None:
        return None
    (user, other), shape = found, val(node).shape
    wanted = [size if axis == channel_axis % len(shape) else 1 for axis, size in enumerate(shape)]
    given = [1] * (len(shape) - val(other).dim()) + list(val(other).shape)
    if not same(given, wanted) or val(other).device != val(node).device:
        return None
    return user, other if val(other).dim() == 1 else Apply(aten.reshape.default, other, [-1])


def _affine(tail: Tail, dtype: torch.dtype, channel_axis: int) -> Tail | None:
    """Scales and shifts by channel, at the start of an epilogue, as one scale and one shift."""
    if tail.stages not in ((), ("bias",)):
        return None
    if channel_axis == -1:
        found = None if tail.stages else _by_channel(tail.end, channel_axis, _ADD)
        return tail.then(found[:1], "bias", bias=found[1]) if found and val(found[1]).dtype == dtype else None
    nodes: list[Node] = []
    scale, shift = None, tail.bias and _in_fp32(tail.bias)
    while found := _by_channel(nodes[-1] if nodes else tail.end, channel_axis, _ADD, _SUB, _MUL, _DIV):
        nodes.append(found[0])
        target, operand = found[0].target, _in_fp32(found[1])
        if target in (_SUB, _DIV):
            operand = Apply(aten.neg.default if target == _SUB else aten.reciprocal.default, operand)
        if target in (_ADD, _SUB):
            shift = Apply(_ADD, shift, operand) if shift else operand
        else:
            scale, shift = Apply(_MUL, scale, operand) if scale else operand, shift and Apply(_MUL, shift, operand)
    if not nodes:
        return None
    operands = {"column_scale": scale, "column_shift": shift}
    prepared = {name: Preparation(_MUL, value, 1) for name, value in operands.items() if value}
    return Tail((*tail.nodes, *nodes), tuple(prepared), **prepared)


def _in_fp32(vector: Value) -> Value:
    return vector if val(vector).dtype == torch.float32 else Apply(CAST, vector, torch.float32)


def _residual(tail: Tail, dtype: torch.dtype) -> Tail | None:
    if (found := _arithmetic(tail.end, _ADD)) is None:
        return None
    user, other = found
    whole = val(other).dtype == dtype and same(val(other).shape, val(tail.end).shape)
    return tail.then([user], "residual", residual=other) if whole else None


def _gate(tail: Tail, dtype: torch.dtype) -> Tail | None:
    """`activation(left) * right`, of the halves of the columns."""
    split, rank = only_user(tail.end), val(tail.end).dim()
    if not is_call(split, aten.split.Tensor) or split.args[2:] not in ((-1,), (rank - 1,)) or tail.residual:
        return None
    halves = items(split)
    if len(val(split)) != 2 or len(halves) != 2 or not same(val(halves[0]).shape, val(halves[1]).shape):
        return None
    stage, nodes = gated(tails(halves[0], takes_bias=False), Tail((halves[1],)))
    return tail.then([split, *nodes], stage) if stage else None


def gated(gates: Sequence[Tail], up: Tail) -> tuple[str, list[Node]]:
    """The stage and the nodes of `activation(gate) * up`, with the product last, if that is what follows."""
    for gate in gates:
        stage = gate.stages and gate.stages[:-1] == up.stages and GATES.get(gate.stages[-1])
        found = _arithmetic(gate.end, _MUL) if same(val(gate.end).shape, val(up.end).shape) else None
        if stage and found and found[1] is up.end and only_user(up.end):
            return stage, [*up.nodes, *gate.nodes, found[0]]
    return "", []


def _activation(tail: Tail, dtype: torch.dtype) -> Tail | None:
    """Models and compilers spell an activation in many ways, so it is known by its values."""
    start = tail.end
    if is_call(user := only_user(start), aten.relu.default):
        return tail.then([user], "relu")
    with unset_fake_temporarily():
        points, activations = _activations()
        values = {start: points}
        while len(values) <= _MAX_ACTIVATION_NODES:
            waiting = {user: None for node in values for user in node.users if user not in values}
            node: Any = next((each for each in waiting if all(given in values for given in each.all_input_nodes)), None)
            if is_call(node, CAST) and _widens(node, dtype):
                values[node] = values[node.args[0]]
            elif is_call(node, *_ANALYTIC) and not node.kwargs:
                values[node] = node.target(*map_arg(node.args, values.__getitem__))
            else:
                return None
            if all(user in values for inner in values if inner is not node for user in inner.users):
                for name, expected in activations.items():
                    if torch.allclose(values[node], expected, rtol=1e-5, atol=1e-5):
                        return tail.then(list(values)[1:], name)
    return None


@cache
def _activations() -> tuple[torch.Tensor, dict[str, torch.Tensor]]:
    """Points, and the values there of each stage that takes no operand."""
    far = torch.logspace(1, 5, 9, dtype=torch.float64, device="cpu")
    points = torch.cat([-far, torch.linspace(-8, 8, 129, dtype=torch.float64, device="cpu"), far])
    stages = [each for each in fusions().values() if each.code and each.operand == "none" and not each.gated]
    return points, {each.name: each.torch(torch, points, None) for each in stages if each.torch}
