"""The words in which a pattern is written.

A pattern is a function from a node of the ATen graph to the ways in which one of our operators could replace it:

    @pattern(aten.bmm.default)
    def _match(node):
        yield Match(Apply(BMM.opaque, *node.args), [node])

It changes nothing. The back end applies a match only where the dispatcher has a winner for its problem.
"""

from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from operator import getitem
from typing import Any

import torch
from torch.fx import Node
from torch.utils._pytree import tree_map

aten, prims = torch.ops.aten, torch.ops.prims

CAST = prims.convert_element_type.default
RESHAPES = (aten.view.default, aten.reshape.default, aten._unsafe_view.default)
_REDUCTIONS = (aten.amax, aten.mean, aten.sum, aten.var_mean)
_COPIES = (aten.cat, aten.clone, aten.copy, aten.index_put, aten.slice_scatter)

Value = Any  # a Node of the graph, an Apply, a LaidOut or a constant


class Apply:
    """A node that is added to the graph only if its match is taken."""

    def __init__(self, target: Any, *arguments: Value, **keywords: Any) -> None:
        self.target = target
        self.arguments = arguments
        self.keywords = keywords

    @cached_property
    def val(self) -> Any:
        return self.target(*tree_map(val, self.arguments), **self.keywords)


class Preparation(Apply):
    """Little work on parameters alone. All of a graph's is done in one launch, at each call, so none goes stale."""


class Updated(Apply):
    """What a call leaves in the argument that it changes. Inductor copies that first only if others still read it."""

    def __init__(self, call: Apply, name: str) -> None:
        super().__init__(None, call)
        names = [each.name for each in call.target._schema.arguments]
        self.val = val(call.arguments[names.index(name)])


class LaidOut:
    """An argument whose axes must lie in this order, outermost first. Inductor copies it only if it has to."""

    def __init__(self, source: Value, order: Sequence[int]) -> None:
        self.source = source
        self._order = tuple(order)

    @cached_property
    def val(self) -> torch.Tensor:
        like = val(self.source)
        if like.permute(*self._order).is_contiguous():
            return like
        return torch.empty_permuted(like.shape, self._order, dtype=like.dtype, device=like.device)


@dataclass
class Match:
    call: Apply  # of an operator's `opaque`
    replaced: Sequence[Node]  # each by a result of the call
    covered: Collection[Node] = ()  # the other nodes whose work the call does
    # From the call to the values of the replaced nodes, where they are not just its results.
    finish: Callable[[Apply], Sequence[Value]] | None = field(default=None, kw_only=True)


@dataclass
class Refusal:
    """Work that no operator of ours can take, for the report."""

    name: str
    flops: Any
    reason: str


Pattern = Callable[[Node], Iterable[Match | Refusal]]
PATTERNS: defaultdict[Any, list[Pattern]] = defaultdict(list)


def pattern(*targets: Any) -> Callable[[Pattern], Pattern]:
    def register(function: Pattern) -> Pattern:
        for target in targets:
            PATTERNS[target].append(function)
        return function

    return register


def val(value: Value) -> Any:
    """The fake tensor that stands for it."""
    if isinstance(value, Node):
        return value.meta.get("val")
    return value.val if isinstance(value, Apply | LaidOut) else value


def named_arguments(node: Node) -> dict[str, Any]:
    """By the names of the operator's schema, with their defaults."""
    parameters = node.target._schema.arguments
    defaults = {each.name: each.default_value for each in parameters}
    return defaults | {each.name: given for each, given in zip(parameters, node.args, strict=False)} | dict(node.kwargs)


def is_call(value: Value, *targets: Any) -> bool:
    return isinstance(value, Node) and value.target in targets


def only_user(node: Node) -> Any:
    """None if it has several."""
    return next(iter(node.users)) if len(node.users) == 1 else None


def other_operand(binary: Node, operand: Node) -> Value:
    return binary.args[1] if binary.args[0] is operand else binary.args[0]


def items(node: Node) -> dict[int, Node]:
    """The results that are used, of a node that has several."""
    return {user.args[1]: user for user in node.users if user.users}


def same(first: Sequence[Any], second: Sequence[Any]) -> bool:
    """Whether the sizes are equal whatever their symbols stand for. It adds no guard to the graph."""
    from torch.fx.experimental.symbolic_shapes import statically_known_true

    return len(first) == len(second) and all(statically_known_true(a == b) for a, b in zip(first, second, strict=True))


def sizes(value: Value) -> list[Value]:
    shape = val(value).shape
    return [size if isinstance(size, int) else Apply(aten.sym_size.int, value, axis) for axis, size in enumerate(shape)]


def transposed(matrix: Value) -> Value:
    return Apply(aten.permute.default, matrix, [1, 0])


def packed(value: Value) -> Value:
    return None if value is None else LaidOut(value, range(val(value).dim()))


def channels_last(value: Value) -> Value:
    return None if value is None else LaidOut(value, (0, *range(2, val(value).dim()), 1))


def is_view(node: Node) -> bool:
    return node.target in RESHAPES or getattr(node.target, "is_view", False)


def is_pointwise(node: Node) -> bool:
    return node.target == CAST or torch.Tag.pointwise in getattr(node.target, "tags", ())


def from_inputs_alone(value: Value) -> bool:
    """Whether it is views and arithmetic of the graph's inputs, as a weight is, and so can be had at any point."""
    pending, seen = [value], 0
    while pending and seen < 64:
        value, seen = pending.pop(), seen + 1
        if isinstance(value, Apply):
            pending += value.arguments
        elif isinstance(value, Node) and value.op == "call_function":
            if not (is_view(value) or is_pointwise(value)):
                return False
            pending += value.all_input_nodes
    return not pending


def costs_a_kernel(node: Node) -> bool:
    """Whether Inductor would launch a kernel just for this element-wise work, and not fold it into a later one.

    A fused problem's baseline pays for that kernel, so it is fair only where this holds.
    """
    return _is_stored(node) and not _feeds_a_reduction(node)


def _is_stored(node: Node) -> bool:
    for user in node.users:
        if is_view(user) or user.target is getitem:
            if _is_stored(user):
                return True
        elif not (is_pointwise(user) or _packet(user) in (*_REDUCTIONS, *_COPIES, aten.sym_size)):
            return True
    return False


def _feeds_a_reduction(node: Node) -> bool:
    """As into a norm, whose kernel can store it on the way."""
    onward = [user for user in node.users if user.target in RESHAPES or _is_unary(user)]
    reduced = any(_packet(user) in _REDUCTIONS for user in node.users)
    return reduced or any(_feeds_a_reduction(user) for user in onward)


def _is_unary(node: Node) -> bool:
    return is_pointwise(node) and len(node.all_input_nodes) == 1


def _packet(node: Node) -> Any:
    return getattr(node.target, "overloadpacket", None)
