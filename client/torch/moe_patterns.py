"""A mixture's experts as Transformers spells them, from each token's choices to the summed output."""

from collections.abc import Iterator
from operator import getitem
from typing import Any

import torch
from torch.fx import Node

from .graph import (
    CAST,
    RESHAPES,
    Apply,
    Match,
    aten,
    is_call,
    items,
    named_arguments,
    only_user,
    other_operand,
    packed,
    pattern,
    prims,
    same,
    val,
)
from .moe import MOE, arguments_of
from .tails import GATES, tails


@pattern(aten._grouped_mm.default)
def _match(up: Node) -> Iterator[Match]:
    """The pairs of a token and an expert are sorted, gathered, multiplied twice, put back in order, and summed."""
    rows, w1, ends, *extras = named_arguments(up).values()
    if any(extras) or val(w1).dim() != 3 or (sort := _sort_behind(ends, val(w1).shape[0])) is None:
        return
    pairs = _Pairs(sort, val(w1).shape[0])
    if not is_call(sort.args[0], *RESHAPES) or val(ids := sort.args[0].args[0]).dim() != 2:
        return
    x = pairs.gathered_from(rows, val(ids).shape[1])
    gate = tails(pairs.past_mask(up), takes_bias=False)[-1]
    down = only_user(gate.end)
    if x is None or gate.text not in GATES.values() or not is_call(down, up.target):
        return
    gated, w2, *rest = named_arguments(down).values()
    if gated is not gate.end or rest != [ends, None, None] or (summed := pairs.summed(down, val(ids).shape)) is None:
        return
    y, weights = summed
    if val(y).dtype == val(x).dtype and same(val(y).shape, val(x).shape):
        first, second = [Apply(aten.permute.default, each, [0, 2, 1]) for each in (w1, w2)]
        weights = Apply(aten.reshape.default, weights, [-1, val(ids).shape[1]])
        choices = (packed(Apply(CAST, ids, torch.int32)), packed(Apply(CAST, weights, torch.float32)))
        tensors, options = arguments_of(packed(x), first, second, choices, activation=gate.text)
        yield Match(Apply(MOE.opaque, *tensors, *options), [y], [up, *gate.nodes, down])


def _sort_behind(ends: Any, experts: int) -> Any:
    """The sort of the chosen experts, if these offsets count each expert's pairs."""
    if not is_call(ends, aten.cumsum.default) or not is_call(counts := ends.args[0], aten.histc.default):
        return None
    ids = counts.args[0].args[0] if is_call(counts.args[0], CAST) else counts.args[0]
    if counts.args[1:] != (experts, 0, experts - 1) or not is_call(ids, getitem) or ids.args[1] != 0:
        return None
    sort = ids.args[0]
    ascending = is_call(sort, aten.sort.default) and not named_arguments(sort)["descending"]
    return sort if ascending and len(items(sort)) == 2 else None


class _Pairs:
    def __init__(self, sort: Node, experts: int) -> None:
        self._ids, self._order = items(sort)[0], items(sort)[1]
        self._experts = experts

    def _is_mask(self, node: Any) -> bool:
        """Whether it only clears the rows of ids that are out of range."""
        if not is_call(node, aten.where.self) or not is_call(rows := node.args[0], aten.unsqueeze.default):
            return False
        skipped, zero = rows.args[0], node.args[1]
        beyond = is_call(skipped, aten.ge.Scalar) and skipped.args == (self._ids, self._experts)
        return beyond and rows.args[1] in (-1, 1) and is_call(zero, aten.full.default) and zero.args[:2] == ([], 0)

    def past_mask(self, node: Node) -> Node:
        user = only_user(node)
        return user if self._is_mask(user) else node

    def gathered_from(self, rows: Node, top_k: int) -> Any:
        rows = rows.args[2] if self._is_mask(rows) else rows
        if not is_call(rows, aten.index.Tensor) or len(rows.args[1]) != 1:
            return None
        (tokens,) = rows.args[1]
        divides = is_call(tokens, aten.div.Tensor_mode) and tokens.args == (self._order, top_k)
        return rows.args[0] if divides and tokens.kwargs["rounding_mode"] else None

    def summed(self, node: Node, shape: Any) -> tuple[Node, Node] | None:
        """The result, and the weights in the tokens' order. They may be applied before or after the rows go back."""
        node, weights = self.past_mask(node), None
        if factor := _factor(node):
            if not is_call(factor, aten.index.Tensor) or list(factor.args[1]) != [self._order]:
                return None
            node, weights = only_user(node), factor.args[0]
        if not self._unsorts(only_user(node), node) or not is_call(view := only_user(only_user(node)), *RESHAPES):
            return None
        if not same(val(view).shape[:-1], shape):
            return None
        node = view
        if weights is None and (weights := _factor(node)):
            node = only_user(node)
        total = only_user(node)
        if weights is None or not is_call(total, aten.sum.dim_IntList) or total.args[1:] != ([1],):
            return None
        cast = only_user(total)
        return cast if is_call(cast, CAST) else total, weights

    def _unsorts(self, user: Any, rows: Node) -> bool:
        if not is_call(user, aten.index.Tensor):
            return self._scatters(user, rows)
        (inverse, *others) = user.args[1]
        places: Any = inverse.args[2] if is_call(inverse, aten.index_put.default) else None
        counts_up = is_call(places, prims.iota.default) and (places.kwargs["start"], places.kwargs["step"]) == (0, 1)
        return user.args[0] is rows and not others and counts_up and self._scatters(inverse, places)

    def _scatters(self, node: Any, values: Any) -> bool:
        if not is_call(node, aten.index_put.default):
            return False
        target, places, given, accumulate = named_arguments(node).values()
        whole = same(val(target).shape, val(values).shape)
        return list(places) == [self._order] and given is values and whole and not accumulate


def _factor(rows: Node) -> Any:
    """What each row is multiplied by next, if that is one number a row."""
    if not is_call(product := only_user(rows), aten.mul.Tensor):
        return None
    column = other_operand(product, rows)
    by_row = is_call(column, aten.unsqueeze.default) and same(val(column).shape, [*val(rows).shape[:-1], 1])
    return column.args[0] if by_row and same(val(column.args[0]).shape, val(rows).shape[:-1]) else None
