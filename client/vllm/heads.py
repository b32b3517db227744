"""Finds what a model does between its QKV projection and the cache write, in the graph that Dynamo has traced.

That graph may change tensors in place, so nothing is matched whose intermediate results anything else reads.
"""

import operator
from dataclasses import dataclass, field
from typing import Any

import torch
from torch.fx import Node

from ...kernels.ops.norm.problem import DEFAULT_EPS
from ..torch.graph import same

_RESHAPES = ("view", "reshape", "contiguous", "flatten", "unflatten")


@dataclass
class Heads:
    sizes: tuple[int, int]  # the heads of Q, and the elements of a head
    qkv: Any = None  # packed, with a row for each token
    weights: tuple[Any, Any] = (None, None)  # of the norms of Q and K
    eps: float = DEFAULT_EPS
    turned: int = 0
    pairs: bool = False
    positions: Any = None
    table: Any = None
    cos_sin: tuple[Node, Node] | None = None  # of each token, where Transformers' code has no table
    between: list[Node] = field(default_factory=list)


class _Unknown(Exception):
    pass


def example(node: Node) -> Any:
    return node.meta.get("example_value")


def find_heads(write: Node) -> Heads | str:
    """Or why our kernel cannot do it."""
    try:
        return _Matcher(write).heads
    except _Unknown:
        return "Q and K are not just slices of one projection, with an optional RMS norm and a rotary embedding"


def _need(condition: object) -> None:
    if not condition:
        raise _Unknown


def _is(node: Any, *targets: Any) -> bool:
    return isinstance(node, Node) and node.op in ("call_function", "call_method") and node.target in targets


def _arguments(node: Any, target: Any, count: int, last: str = "") -> tuple[Any, ...]:
    """`last` may be given by name."""
    _need(_is(node, target) and set(node.kwargs) <= {last})
    arguments = (*node.args, *node.kwargs.values())
    _need(len(arguments) == count)
    return arguments


def _is_swap(node: Any) -> bool:
    """Of heads and tokens."""
    return _is(node, "transpose") and node.args[1:] == (1, 2)


def _repeats_its_half(node: Any) -> bool:
    """As Transformers' cosines and sines do: each is of the angles twice over, scaled and cast."""
    while _is(node, "to", "cos", "sin") or (_is(node, operator.mul) and isinstance(node.args[1], float)):
        if len((node := node.args[0]).users) > 2:  # its cosine and its sine
            return False
    if not _is(node, torch.cat):
        return False
    parts, axis = _arguments(node, torch.cat, 2, "dim")
    return axis == -1 and len(parts) == 2 and parts[0] is parts[1]


class _Matcher:
    def __init__(self, write: Node) -> None:
        _need(len(write.users) == 1)
        (attention,) = write.users
        _need(_is(attention, torch.ops.vllm.unified_attention_with_output) and attention.args[1:3] == write.args[:2])
        _need(write.next is attention and attention.kwargs.get("unquantized_query") is None)
        query, key, value = attention.args[:3]
        (self._tokens, heads, self._size), self._dtype = example(query).shape, example(query).dtype
        self.heads = found = Heads((heads, self._size))
        q, k = self._unrotated(self._source(query), self._source(key))
        (q, q_weight, found.eps), (k, k_weight, k_eps) = self._unnormalised(q), self._unnormalised(k)
        _need(found.eps == k_eps and (q_weight is None) == (k_weight is None))
        found.weights = q_weight, k_weight
        found.qkv = self._projection(q, k, self._source(value), [example(each).shape[1] for each in attention.args[:3]])
        inside = {*found.between, write, attention}
        for node in (found.qkv, *found.between):
            _need(all(user in inside or _is(user, "size") for user in node.users))
        sizes = {user for node in found.between for user in node.users if user not in inside}
        found.between = list({*found.between, *sizes})

    def _take(self, node: Any, target: Any, count: int, last: str = "") -> tuple[Any, ...]:
        arguments = _arguments(node, target, count, last)
        self.heads.between.append(node)
        return arguments

    def _source(self, node: Any) -> Any:
        """The same elements in the same order, before they were given other axes."""
        while _is(node, *_RESHAPES) or (_is_swap(node) and _is_swap(node.args[0])):
            _need(example(node.args[0]).dtype == self._dtype)
            node = (
                self._swapped(self._swapped(node))
                if _is_swap(node)
                else self._take(node, node.target, len(node.args))[0]
            )
        return node

    def _swapped(self, node: Any) -> Any:
        _need(_is_swap(node))
        return self._take(node, "transpose", 3)[0]

    def _unrotated(self, q: Any, k: Any) -> tuple[Any, Any]:
        found = self.heads
        if _is_swap(q):
            (q, *of_q), (k, *of_k) = self._spelled_out(q), self._spelled_out(k)
            _need(of_q == of_k)
            found.cos_sin, found.turned = (of_q[0], of_q[1]), self._size
            return q, k
        rotary, first = self._take(q, operator.getitem, 2)
        _need(first == 0 and self._take(k, operator.getitem, 2) == (rotary, 1))
        found.positions, q, k, size, found.table, halves = self._take(
            rotary, torch.ops.vllm_ir.rotary_embedding.default, 6
        )
        positions, table = example(found.positions), example(found.table)
        _need(size == self._size and (positions.dim(), positions.dtype) == (1, torch.int64))
        _need(table.dtype == self._dtype and table.dim() == 2 and table.is_contiguous())
        _need(all(same(example(each).shape[:1], [self._tokens]) for each in (q, k)))
        found.turned, found.pairs = table.shape[1], not halves
        return self._source(q), self._source(k)

    def _spelled_out(self, node: Any) -> tuple[Any, Node, Node]:
        """Transformers' x * cos + cat(-second half, first half) * sin, on heads that come before the tokens."""
        kept, turned = self._take(self._swapped(node), operator.add, 2)
        (x, cos), (rotated, sin) = self._take(kept, operator.mul, 2), self._take(turned, operator.mul, 2)
        parts, axis = self._take(rotated, torch.cat, 2, "dim")
        _need(axis == -1 and len(parts) == 2)
        half, (second,) = self._size // 2, self._take(parts[0], operator.neg, 1)
        _need(self._take(parts[1], operator.getitem, 2) == (x, (..., slice(None, half))))
        _need(self._take(second, operator.getitem, 2) == (x, (..., slice(half, None))))
        _need(len(shape := example(x).shape) == 4 and same([shape[0], *shape[2:]], [1, self._tokens, self._size]))
        return self._source(self._swapped(x)), self._of_each_token(cos), self._of_each_token(sin)

    def _of_each_token(self, by_head: Any) -> Node:
        node, axis = self._take(by_head, "unsqueeze", 2)
        _need(axis == 1 and same(example(node).shape, [1, self._tokens, self._size]))
        _need(example(node).dtype == self._dtype and _repeats_its_half(node))
        _need(all(_is(user, "unsqueeze", "size") for user in node.users))
        found: Node = node
        return found

    def _unnormalised(self, node: Any) -> tuple[Any, Any, float]:
        if not _is(node, norm := torch.ops.vllm_ir.rms_norm.default):
            return node, None, DEFAULT_EPS
        x, weight, eps, part = self._take(node, norm, 4)
        _need(weight is not None and part is None and eps and example(x).shape[-1] == self._size)
        _need((example(weight).shape, example(weight).dtype) == ((self._size,), self._dtype))
        return self._source(x), weight, eps

    def _projection(self, q: Any, k: Any, v: Any, heads: list[int]) -> Any:
        taken = [self._take(each, operator.getitem, 2) for each in (q, k, v)]
        _need(taken == [(taken[0][0], at) for at in range(3)])
        qkv, widths, axis = self._take(taken[0][0], "split", 3, "dim")
        _need(axis == -1 and widths == [each * self._size for each in heads])
        _need(example(qkv).is_contiguous() and example(qkv).dtype == self._dtype)
        _need(same(example(qkv).shape[-2:-1], [self._tokens]))
        return qkv
