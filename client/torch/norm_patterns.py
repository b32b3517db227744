"""RMS norms and layer norms on the graph, with the residual that is added before them."""

from collections.abc import Iterator
from operator import getitem
from typing import Any, NamedTuple

import torch
from torch.fx import Node

from .graph import (
    CAST,
    RESHAPES,
    Apply,
    Match,
    Updated,
    aten,
    costs_a_kernel,
    is_call,
    is_pointwise,
    is_view,
    items,
    named_arguments,
    only_user,
    other_operand,
    packed,
    pattern,
    same,
    val,
)
from .norm import ADDING_NORM, NORM

_ADD = (aten.add.Tensor, aten.add.Scalar)


class _Norm(NamedTuple):
    kind: str
    x: Node
    nodes: list[Node]  # the result comes last
    weight: Node | None = None
    bias: Node | None = None
    plus_one: bool = False


@pattern(aten.rsqrt.default)
def _match(root: Node) -> Iterator[Match]:
    """Inductor folds a norm into the element-wise work around it, so only one that stands alone is matched."""
    shifted, scaled = root.args[0], only_user(root)
    if not _is_sum(shifted) or not isinstance(eps := shifted.args[1], float) or not is_call(scaled, aten.mul.Tensor):
        return
    if (found := _statistics(shifted.args[0], other_operand(scaled, root))) is None:
        return
    norm = _affine(found._replace(nodes=[*found.nodes, shifted, root, scaled]))
    x, (*inner, y) = norm.x, norm.nodes
    private = all(set(node.users) <= set(norm.nodes) for node in inner)  # a backward pass reads some
    if not private or val(y).dtype != val(x).dtype or not costs_a_kernel(y):
        return
    options = (None, norm.kind, eps, norm.plus_one, val(x).dtype, "none")
    vectors = packed(norm.weight), packed(norm.bias)
    if is_in_memory(x):
        yield Match(Apply(NORM.opaque, x, *vectors, None, *options), [y], inner)
    elif _is_sum(x) and all(_is_like(term, x) for term in x.args) and (terms := addends(*x.args)):
        call = Apply(ADDING_NORM.opaque, terms[0], *vectors, terms[1], *options)
        yield Match(call, [y, x], inner, finish=lambda call: [call, Updated(call, "residual")])


def addends(*terms: Node) -> tuple[Node, Node] | None:
    """The term to read and the one to add it to in place, which nothing else should read. Both must be in memory.

    An earlier sum of the residual stream will be, since the norm before this one stores it.
    """
    kept, updated = sorted(terms, key=_is_spare)
    stored = any(map(is_in_memory, terms)) and all(is_in_memory(term) or _is_sum(term) for term in terms)
    return (kept, updated) if stored and kept is not updated else None


def _is_spare(term: Node) -> bool:
    """Whether the graph made it for one reader. Others may ask for its sizes."""
    if sum(map(_reads_values, term.users)) > 1:
        return False
    return _is_spare(term.args[0]) if is_view(term) else term.op != "placeholder"


def _reads_values(user: Node) -> bool:
    return any(map(_reads_values, user.users)) if is_view(user) else not is_call(user, aten.sym_size.int)


def _statistics(variance: Any, centred: Any) -> _Norm | None:
    """The norm up to its variance, if that is of the rows that it then scales."""
    if is_call(variance, aten.mean.dim) and is_call(square := variance.args[0], aten.pow.Tensor_Scalar):
        if square.args != (centred, 2):
            return None
        kind, rows, reduction, nodes = "rms", centred, variance, [square, variance]
    elif is_call(variance, getitem) and is_call(reduction := variance.args[0], aten.var_mean.correction):
        mean, rows = items(reduction).get(1), reduction.args[0]
        if variance.args[1] != 0 or named_arguments(reduction)["correction"] != 0:
            return None
        if not is_call(centred, aten.sub.Tensor) or centred.args[1] is not mean or centred.kwargs:
            return None
        if _uncast(centred.args[0]) is not _uncast(rows):
            return None
        kind, nodes = "layer", [reduction, variance, mean, centred]
    else:
        return None
    given = named_arguments(reduction)
    if not given["keepdim"] or list(given["dim"] or ()) not in ([-1], [val(rows).dim() - 1]):
        return None
    x = _uncast(rows)
    return _Norm(kind, x, nodes if x is rows else [rows, *nodes])


def _affine(norm: _Norm) -> _Norm:
    """With the weight, the bias and the casts that follow, in whichever order the model rounds."""
    while (user := only_user(end := norm.nodes[-1])) is not None:
        longer = norm._replace(nodes=[*norm.nodes, user])
        if is_call(user, CAST) and val(user).dtype == val(norm.x).dtype:
            norm = longer
        elif is_call(user, aten.mul.Tensor) and norm.weight is None and norm.bias is None:
            factor = other_operand(user, end)
            plus_one = _is_sum(factor) and factor.args[1] == 1
            if (weight := _vector(factor.args[0] if plus_one else factor, norm.x)) is None:
                break
            norm = longer._replace(weight=weight, plus_one=plus_one)
        elif _is_sum(user) and norm.kind == "layer" and norm.bias is None:
            if (bias := _vector(other_operand(user, end), norm.x)) is None:
                break
            norm = longer._replace(bias=bias)
        else:
            break
    return norm


def _is_sum(node: Any) -> bool:
    return is_call(node, *_ADD) and len(node.args) == 2 and not node.kwargs


def _uncast(node: Any) -> Any:
    return node.args[0] if is_call(node, CAST) and val(node).dtype == torch.float32 else node


def _vector(value: Any, x: Node) -> Node | None:
    vector = _uncast(value)
    fits = isinstance(vector, Node) and torch.is_tensor(val(vector)) and same(val(vector).shape, val(x).shape[-1:])
    return vector if fits and val(vector).dtype == val(x).dtype else None


def _is_like(term: Any, x: Node) -> bool:
    """And contiguous: Inductor passes an operator that changes an argument whatever strides it has."""
    given = val(term)
    alike = torch.is_tensor(given) and given.dtype == val(x).dtype and same(given.shape, val(x).shape)
    return bool(alike and given.is_contiguous())


def is_in_memory(node: Node) -> bool:
    """Whether it is an input or a library kernel's result, which Inductor would have to read as we do."""
    while is_view(node) or is_call(node, getitem, *RESHAPES):
        node = node.args[0]
    return not (is_pointwise(node) or is_call(node, aten.embedding.default, aten.index.Tensor, aten.cat.default))
