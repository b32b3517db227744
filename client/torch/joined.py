"""Two or three linear layers on one input as a single GEMM, which reads each weight where it lies."""

from collections.abc import Iterator, Sequence
from functools import partial
from operator import getitem
from typing import Any

import torch
from torch._C._nn import linear as torch_linear
from torch.fx import Node

from ...kernels.epilogue import fusions
from ...kernels.errors import FieldError
from .epilogues import spelled_out
from .graph import (
    CAST,
    RESHAPES,
    Apply,
    Match,
    Value,
    aten,
    costs_a_kernel,
    from_inputs_alone,
    is_call,
    only_user,
    other_operand,
    pattern,
    same,
    val,
)
from .launching import Call
from .matrices import as_matrix, gemm_call, linear_layer, linear_limit
from .operators import LIBRARY, Operator
from .tails import GATES, Tail, gated, tails

MAX_JOINED = 3
_SUFFIXES = ("", "2", "3")  # of the problem's tensors
_SCHEMA = (
    "Tensor x, Tensor weight0, Tensor weight1, Tensor? weight2, Tensor? bias0, Tensor? bias1, Tensor? bias2, "
    "str epilogue"
)

Biases = Sequence[torch.Tensor | None] | None


def linears(x: torch.Tensor, weights: Sequence[torch.Tensor], biases: Biases = None) -> list[torch.Tensor]:
    """`F.linear` with each of two or three weights, such as those of Q, K and V."""
    results: list[torch.Tensor] = LINEARS.call((x, *padded(weights, biases)), ("",))
    return results


def joined_linear(
    x: torch.Tensor, weights: Sequence[torch.Tensor], biases: Biases = None, epilogue: str = ""
) -> torch.Tensor:
    """`linear` as if the weights lay one above the other. With a gate and an up weight, `swiglu` is a gated MLP's."""
    return _joined_linear(x, *padded(weights, biases), epilogue)


def padded(weights: Sequence[Any], biases: Sequence[Any] | None) -> tuple[Any, ...]:
    """Three weights and three biases, as the operator takes them."""
    if not 2 <= len(weights) <= MAX_JOINED or (biases is not None and len(biases) != len(weights)):
        raise FieldError("weights", "must be two or three, with as many biases or none")
    spare = [None] * (MAX_JOINED - len(weights))
    return (*weights, *spare, *(biases or [None] * len(weights)), *spare)


def _joined_linear(*arguments: Any) -> torch.Tensor:
    tensors, text = arguments[:-1], arguments[-1]
    _, gate, up, third, *_ = tensors
    if text in GATES.values() and third is None and gate.shape == up.shape:
        return LINEARS.call(tensors, (text,))[0]
    joined = torch.cat(LINEARS.call(tensors, ("",)), dim=-1)
    return spelled_out(text, {}).on_torch(torch, joined, {}) if text else joined


class Linears(Operator):
    """Its epilogue is empty, or a gated stage, which leaves one result."""

    name = "linears"
    schema = _SCHEMA
    returns = "Tensor[]"
    operands = ("a", "b", "b2", "b3", "bias", "bias2", "bias3")

    def pytorch(self, *arguments: Any) -> list[torch.Tensor]:
        results = [torch_linear(arguments[0], weight, bias) for weight, bias in _layers(arguments)]
        gate = fusions()[arguments[-1]].torch if _gated(arguments) else None
        return [gate(torch, *results)] if gate else results

    def limit(self, *arguments: Any) -> str | None:
        layers = _layers(arguments)
        if len({bias is None for _, bias in layers}) > 1:
            return "only some of its layers have a bias"
        return next(filter(None, (linear_limit(arguments[0], *layer) for layer in layers)), None)

    def output(self, *arguments: Any) -> list[torch.Tensor]:
        x, layers = arguments[0], _layers(arguments)[: 1 if _gated(arguments) else None]
        return [x.new_empty((*x.shape[:-1], weight.shape[0])) for weight, _ in layers]

    def describe(self, output: list[torch.Tensor], *arguments: Any) -> Call:
        layers = _layers(arguments)
        views = {"a": as_matrix(arguments[0])}
        views |= {f"c{suffix}": as_matrix(result) for suffix, result in zip(_SUFFIXES, output, strict=False)}
        widths = {}
        for suffix, (weight, bias) in zip(_SUFFIXES, layers, strict=False):
            views[f"b{suffix}"], widths[f"n{suffix}"] = weight.t()[None], weight.shape[0]
            if bias is not None:
                views[f"bias{suffix}"] = bias
        epilogue = spelled_out(arguments[-1], {"bias": views.get("bias")})
        return gemm_call(views, **widths | {"n": sum(widths.values())}, joined=len(layers), epilogue=epilogue.name)

    def flops(self, *arguments: Any) -> int:
        return sum(2 * arguments[0].numel() * weight.shape[0] for weight, _ in _layers(arguments))


def _layers(arguments: Sequence[Any]) -> list[tuple[Any, Any]]:
    weights, biases = arguments[1 : 1 + MAX_JOINED], arguments[1 + MAX_JOINED : -1]
    return [(weight, bias) for weight, bias in zip(weights, biases, strict=True) if weight is not None]


def _gated(arguments: Sequence[Any]) -> bool:
    _, gate, up, third, *_, text = arguments
    if text and (text not in GATES.values() or third is not None or gate.shape != up.shape):
        raise FieldError("epilogue", "must be empty, or a gated stage over two weights of one shape")
    return bool(text)


LINEARS = Linears()
LIBRARY.define(f"joined_linear({_SCHEMA}) -> Tensor")
LIBRARY.impl("joined_linear", _joined_linear, "CompositeImplicitAutograd")


@pattern(aten.mm.default, aten.addmm.default)
def _match(node: Node) -> Iterator[Match]:
    siblings = _siblings(node)
    if node not in siblings:
        return
    at = siblings.index(node)
    if at % MAX_JOINED == 0 and len(group := siblings[at : at + MAX_JOINED]) > 1:
        yield Match(_call(group, ""), group)
    gates = tails(node, _parts(node)[2], takes_bias=False)
    if (up := _multiplied_by(gates[-1].end)) in siblings:
        tail = tails(up, _parts(up)[2], takes_bias=False)[0]
        stage, nodes = gated(gates, tail)
        if stage and costs_a_kernel(nodes[-1]):
            yield Match(_call([node, up], stage), nodes[-1:], nodes, finish=partial(_only_result, tail))


def _multiplied_by(node: Node) -> Value:
    if not is_call(product := only_user(node), aten.mul.Tensor):
        return None
    other = other_operand(product, node)
    while is_call(other, *RESHAPES):
        other = other.args[0]
    return other


def _only_result(tail: Tail, call: Apply) -> list[Value]:
    return tail.shaped(Apply(getitem, call, 0))


def _parts(layer: Node) -> tuple[Node, Value, Node | None]:
    parts = linear_layer(layer)
    assert parts is not None
    return parts


def _call(layers: Sequence[Node], epilogue: str) -> Apply:
    inputs, weights, biases = zip(*map(_parts, layers), strict=True)
    return Apply(LINEARS.opaque, inputs[0], *padded(weights, biases), epilogue)


def _siblings(node: Node) -> list[Node]:
    """In the graph's order, the layers of this one's kind on the same input. Each reshapes or casts it for itself."""
    if (layer := linear_layer(node)) is None:
        return []
    steps, source = [], layer[0]
    while is_call(source, CAST, *RESHAPES):
        steps.append(source)
        source = source.args[0]
    inputs = [source]
    for step in reversed(steps):
        inputs = [user for each in inputs for user in each.users if _repeats(user, step)]
    users = {user for each in inputs for user in each.users if user.target == node.target}
    return sorted(user for user in users if user.args[-2] in inputs and _joinable(user))


def _repeats(node: Node, step: Node) -> bool:
    return node.target == step.target and val(node).dtype == val(step).dtype and same(val(node).shape, val(step).shape)


def _joinable(layer: Node) -> bool:
    # A weight that is computed from a sibling's result would close a cycle.
    if (parts := linear_layer(layer)) is None or not all(map(from_inputs_alone, parts[1:])):
        return False
    columns = val(layer.args[-1])
    return same(columns.stride(), (1, columns.shape[0]))
