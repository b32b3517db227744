"""Convolutions on the graph, with their batch norms, in whatever layout the model keeps them."""

from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

from torch.fx import Node

from .conv import CONV, CONV_GRADIENT, SCALED_CONV
from .graph import (
    Apply,
    Match,
    Value,
    aten,
    channels_last,
    costs_a_kernel,
    is_call,
    items,
    named_arguments,
    only_user,
    packed,
    pattern,
    sizes,
    val,
)
from .tails import Tail, tails


@pattern(aten.convolution.default)
def _match(node: Node) -> Iterator[Match]:
    given = named_arguments(node)
    x, weight, bias, geometry = _image(given["input"]), _image(given["weight"]), given["bias"], _geometry(given)
    # By itself it leaves its bias to Inductor, which folds that into what follows.
    add_bias = partial(_add_bias, node, bias)
    if given["transposed"]:  # the gradient of the ordinary convolution that goes the other way
        size = _sizes(given["input"], node)
        if all(isinstance(each, int) for each in size[1:]):
            yield Match(Apply(CONV_GRADIENT.opaque, x, None, weight, size, *geometry), [node], finish=add_bias)
        return
    yield Match(Apply(CONV.opaque, x, weight, None, None, *geometry, ""), [node], finish=add_bias)
    for tail in tails(node, bias, channel_axis=1):
        if tail.stages and (costs_a_kernel(tail.end) or _is_shortcut(tail)):
            tensors = [x, weight, packed(tail.bias), _image(tail.residual)]
            affine = [tail.column_scale, tail.column_shift]
            operator, scales = (SCALED_CONV, map(packed, affine)) if any(affine) else (CONV, [])
            call = Apply(operator.opaque, *tensors, *scales, *geometry, tail.text)
            yield Match(call, [tail.end], tail.nodes, finish=partial(_add_bias, node, None))


@pattern(aten.convolution_backward.default)
def _match_gradients(node: Node) -> Iterator[Match]:
    """One node computes both gradients, and either may be replaced by itself."""
    given, results = named_arguments(node), items(node)
    if given["transposed"]:
        return
    y, x, weight = (_image(given[name]) for name in ("grad_output", "input", "weight"))
    for index, tensors, like in ((0, (None, weight), given["input"]), (1, (x, None), given["weight"])):
        if index in results:
            call = Apply(CONV_GRADIENT.opaque, y, *tensors, _sizes(like, like), *_geometry(given))
            yield Match(call, [results[index]], finish=partial(_add_bias, results[index], None))


def drop_unused_gradients(node: Node) -> None:
    """Tell PyTorch not to compute those that we now do."""
    mask = [index in items(node) for index in range(3)]
    node.update_arg(len(node.args) - 1, mask)


def _is_shortcut(tail: Tail) -> bool:
    """Whether it is added to another layer's result, which takes that sum into its own epilogue."""
    user = only_user(tail.end)
    return tail.residual is None and is_call(user, aten.add.Tensor) and all(isinstance(a, Node) for a in user.args)


def _image(value: Value) -> Value:
    """With the channels last, and a sequence as an image of one row."""
    if value is not None and val(value).dim() == 3:
        value = Apply(aten.unsqueeze.default, value, 2)
    return channels_last(value)


def _sizes(batch_like: Node, like: Node) -> list[Value]:
    """Of `like` as an image. The batch is read elsewhere, since `like` may be the node that is replaced."""
    size = [sizes(batch_like)[0], *sizes(like)[1:]]
    return [*size[:2], 1, size[2]] if len(size) == 3 else size


def _geometry(given: dict[str, Any]) -> list[Any]:
    dims = val(given["weight"]).dim() - 2

    def per_axis(values: Sequence[int], neutral: int) -> list[int]:
        return [neutral, *values] if dims == 1 else list(values) * (dims // len(values))

    return [
        per_axis(given["stride"], 1),
        per_axis(given["padding"], 0),
        per_axis(given["dilation"], 1),
        given["groups"],
    ]


def _add_bias(like: Node, bias: Node | None, result: Value) -> list[Value]:
    dims = val(like).dim() - 2
    if dims == 1:
        result = Apply(aten.squeeze.dim, result, 2)
    if bias is not None:
        result = Apply(aten.add.Tensor, result, Apply(aten.reshape.default, bias, [-1, *[1] * dims]))
    return [result]
