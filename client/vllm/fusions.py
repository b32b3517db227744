"""A pass over vLLM's compiled graphs, after its own, that fuses gates and norms with our linear layers.

A fused call cannot fall back on Inductor's kernels, so it is made only if it wins at every size of its graph.
"""

from collections.abc import Iterator
from functools import cache, partial
from operator import getitem
from typing import Any

import torch
from torch._guards import detect_fake_mode
from torch.fx import Graph, Node
from vllm.compilation.passes.inductor_pass import InductorPass, get_pass_context
from vllm.compilation.passes.pass_manager import PostGradPassManager

from ..torch.graph import (
    RESHAPES,
    Apply,
    Match,
    Updated,
    aten,
    costs_a_kernel,
    is_call,
    items,
    only_user,
    transposed,
    val,
)
from ..torch.launching import dtype_name
from ..torch.norm import SCALING_NORM, norm_for
from ..torch.norm_patterns import addends, is_in_memory
from ..torch.operators import HALF_DTYPES
from ..torch.quantised import REQUANTISING_MM
from ..torch.replacing import replace
from ..torch.tails import Tail, gated, tails
from . import LOG, tell_left
from .engine import is_on
from .results import results
from .sites import SITE_CALL, SITES, Operands
from .verdicts import Shape

Sizes = tuple[int, int]  # the fewest and the most tokens


class PassManager(PostGradPassManager):  # type: ignore[misc]
    def configure(self, config: Any) -> None:
        super().configure(config)
        if is_on(config):
            self.add(FusionPass())


class FusionPass(InductorPass):  # type: ignore[misc]
    def uuid(self) -> str:
        return results().digest

    def __call__(self, graph: Graph) -> None:
        span = get_pass_context().compile_range
        fuse(graph, (span.start, span.end))
        results().report_misses()


def fuse(graph: Graph, sizes: Sizes) -> None:
    with detect_fake_mode([val(node) for node in graph.nodes if torch.is_tensor(val(node))]), torch.no_grad():
        for find in (_gates, _norms, _requantised):
            if matches := list(find(graph, sizes)):
                replace(graph.owning_module, matches)


def _gates(graph: Graph, sizes: Sizes) -> Iterator[Match]:
    for node in graph.find_nodes(op="call_function", target=SITE_CALL):
        *tensors, name, _ = node.args
        halves = sorted(_past_reshapes(node).users, key=lambda user: _columns(user) or (0, 0))
        width = val(node).shape[-1]
        if list(map(_columns, halves)) != [(0, width // 2), (width // 2, width)]:
            continue
        stage, nodes = gated(tails(halves[0], takes_bias=False), Tail((halves[1],)))
        coverage = SITES[name].coverages.get(stage) if stage else None
        if coverage and coverage.covers(*sizes) and costs_a_kernel(nodes[-1]):
            _tell(f"{stage} with {coverage.shapes[-1].up_to(coverage.most)}", sizes)
            yield Match(Apply(SITE_CALL, *tensors, name, stage), nodes[-1:], finish=partial(_as_result, nodes[-1]))


def _columns(node: Node) -> tuple[int, int] | None:
    """Those that it takes, if it is a slice of the last axis."""
    if not is_call(node, aten.slice.Tensor) or len(node.args) != 4:
        return None
    source, axis, start, stop = node.args
    shape = val(source).shape
    known = axis in (-1, len(shape) - 1) and all(type(each) is int for each in (start, stop, shape[-1]))
    return (start, min(stop, shape[-1])) if known else None


def _norms(graph: Graph, sizes: Sizes) -> Iterator[Match]:
    plain, adding = torch.ops.vllm_ir.rms_norm.default, torch.ops.vllm_ir.fused_add_rms_norm.default
    for node in [node for node in graph.nodes if is_call(node, plain, adding)]:
        *terms, weight, eps = node.args[: 4 if node.target is adding else 3]
        y, total = (items(node).get(0), items(node).get(1)) if node.target is adding else (node, None)
        if is_call(terms[0], aten.add.Tensor) and not terms[0].kwargs and node.target is plain:
            total, terms = terms[0], list(terms[0].args)
        whole_rows = not any((*node.args[len(node.target._schema.arguments) - 1 :], *node.kwargs.values()))
        if (
            y is None
            or weight is None
            or not (whole_rows and 0 < eps <= 1)
            or not _has_a_row_a_token(val(y), *map(val, (weight, *terms)))
        ):
            continue
        if operands := addends(*terms) if len(terms) == 2 else is_in_memory(terms[0]) and (terms[0], None):
            yield from _norm(y, total, operands[0], operands[1], weight, eps, sizes)


def _has_a_row_a_token(y: Any, weight: Any, *terms: Any) -> bool:
    alike = all(torch.is_tensor(term) and term.shape == y.shape and term.is_contiguous() for term in terms)
    one_axis = sum(type(size) is not int or size > 1 for size in y.shape[:-1]) <= 1
    return alike and one_axis and y.dtype in HALF_DTYPES and all(each.dtype == y.dtype for each in (weight, *terms))


def _norm(y: Node, total: Any, x: Node, residual: Any, weight: Node, eps: float, sizes: Sizes) -> Iterator[Match]:
    """With the quantising of the layer that reads it, if that layer would do it, and otherwise alone."""
    columns, dtype = val(y).shape[-1], val(y).dtype
    fields = {"columns": columns, "dtype": dtype_name(dtype), "residual": residual is not None, "eps": eps}
    rows = [term and Apply(aten.reshape.default, term, [-1, columns]) for term in (x, residual)]
    operands = (rows[0], weight, None, rows[1], None, "rms", eps, False)
    totals = [total] if total is not None else []

    def sums(call: Apply) -> list[Apply]:
        return [_like(Updated(call, "residual"), each) for each in totals]

    reader = only_user(_past_reshapes(y))
    if is_call(reader, SITE_CALL) and SITES[reader.args[-2]].quantises:
        (name, gate), fp8 = reader.args[-2:], val(reader.args[1]).dtype
        blocks = {"out_dtype": dtype_name(fp8), "scale": "block128", "scale_transposed": True}
        if wins_throughout(sizes, Shape.of("norm", **fields, **blocks), SITES[name].coverages[gate].shapes[-1]):
            call = Apply(SCALING_NORM.opaque, *operands, fp8, "block128_transposed")
            yield Match(call, [reader, *totals], finish=lambda call: [*_reading(reader, call), *sums(call)])
            return
    if costs_a_kernel(y) and wins_throughout(sizes, Shape.of("norm", **fields)):
        call = Apply(norm_for(residual).opaque, *operands, dtype, "none")
        yield Match(call, [y, *totals], finish=lambda call: [_like(call, y), *sums(call)])


def _requantised(graph: Graph, sizes: Sizes) -> Iterator[Match]:
    """A gated product in fp8 that writes its result as the next layer would have quantised it."""
    for node in graph.find_nodes(op="call_function", target=SITE_CALL):
        (*tensors, name, gate), reader = node.args, only_user(_past_reshapes(node))
        first = Operands(*tensors)
        if not (gate and first.x_scales and is_call(reader, SITE_CALL) and SITES[reader.args[-2]].quantises):
            continue
        if val(node).dtype != torch.bfloat16 or not val(first.scales).is_contiguous():
            continue
        shape, after = SITES[name].coverages[gate].shapes[-1], SITES[reader.args[-2]].coverages[reader.args[-1]]
        fields = dict(shape.fields) | {"out_dtype": dtype_name(val(first.x).dtype), "scale_c": "block128_transposed"}
        if wins_throughout(sizes, Shape.of("gemm", **fields), after.shapes[-1]):
            operands = (first.x, transposed(first.weight), first.x_scales, transposed(first.scales), None)
            call = Apply(REQUANTISING_MM.opaque, *operands, torch.bfloat16, gate)
            yield Match(call, [reader], finish=partial(_reading, reader))


def _reading(reader: Node, quantised: Apply) -> list[Apply]:
    """The same layer, on x in fp8 and its scales."""
    *tensors, name, gate = reader.args
    operands = Operands(*tensors)._replace(x=Apply(getitem, quantised, 0), x_scales=Apply(getitem, quantised, 1))
    return [Apply(SITE_CALL, *operands, name, gate)]


@cache
def wins_throughout(sizes: Sizes, *shapes: Shape) -> bool:
    fusion = shapes[0].up_to(sizes[1]).key
    if gap := results().judge.survey(shapes, sizes[1]).gap(*sizes):
        tell_left(f"{fusion} in the graph for {sizes[0]}..{sizes[1]} tokens", gap)
        return False
    _tell(fusion, sizes)
    return True


@cache
def _tell(fusion: str, sizes: Sizes) -> None:
    LOG.info("tilepick: the graph for %d..%d tokens runs %s", *sizes, fusion)


def _past_reshapes(node: Node) -> Node:
    """The last of those that follow it and keep its rows."""
    while is_call(user := only_user(node), *RESHAPES) and val(user).shape[-1:] == val(node).shape[-1:]:
        node = user
    return node


def _as_result(node: Node, call: Apply) -> list[Apply]:
    return [_like(call, node)]


def _like(value: Apply, node: Node) -> Apply:
    return Apply(aten.reshape.default, value, [size if type(size) is int else -1 for size in val(node).shape])
