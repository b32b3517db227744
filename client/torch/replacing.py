"""Putting matches into the graph.

Our results may lie otherwise than those they replace, as a convolution's does with its channels last. That spreads
through the graph, which saves converting at each layer, and is undone only where somebody could tell.
"""

from collections.abc import Sequence
from operator import getitem
from typing import Any

import torch
from torch._inductor.pattern_matcher import stable_topological_sort
from torch.fx import Graph, GraphModule, Node
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils._pytree import tree_map

from .conv_patterns import drop_unused_gradients
from .graph import Apply, LaidOut, Match, Preparation, Updated, Value, aten, from_inputs_alone, same, sizes, val
from .operators import OPERATORS

_BY_STRIDES = ("as_strided", "resize", "set", "view_as_complex", "view.dtype")


def replace(module: GraphModule, matches: Sequence[Match]) -> None:
    graph = module.graph
    builder = _Builder(graph)
    strict = any(map(_reads_strides, graph.nodes)) or _outputs_alias(graph)
    # All is built before anything is replaced, since one match's arguments are another's results.
    replacements = [pair for match in matches for pair in builder.build(match, keep_strides=strict)]
    moved = {new for old, new in replacements if not same(val(old).stride(), val(new).stride())}
    shown = {at: val(node) for at, node in _shown_outputs(graph).items()}
    for old, new in replacements:
        old.replace_all_uses_with(new)
    builder.batch_preparations()
    stable_topological_sort(graph)
    for node in graph.nodes:
        if not moved.isdisjoint(node.all_input_nodes):
            moved.add(node)
    output = graph.output_node()
    with graph.inserting_before(output):
        results = [
            builder.node(_laid_out_as(result, shown[at])) if at in shown and result in moved else result
            for at, result in enumerate(output.args[0])
        ]
    output.args = (tuple(results),)
    graph.eliminate_dead_code()
    for node in graph.find_nodes(op="call_function", target=aten.convolution_backward.default):
        drop_unused_gradients(node)
    graph.lint()
    module.recompile()


def _reads_strides(node: Node) -> bool:
    """Whether its result may depend on how an argument lies in memory. Nothing is known of others' operators."""
    if node.op != "call_function" or node.target in OPERATORS:
        return False
    if isinstance(node.target, torch._ops.OpOverload):
        return node.target.namespace not in ("aten", "prims") or node.target.__name__.startswith(_BY_STRIDES)
    return isinstance(node.target, torch._ops.HigherOrderOperator)


def _shown_outputs(graph: Graph) -> dict[int, Node]:
    """Those whose strides must stay. A backward pass is compiled for the strides that it gets, if they are constant."""
    output = graph.output_node()
    visible = output.meta.get("user_visible_output_idxs", ())
    return {
        at: node
        for at, node in enumerate(output.args[0])
        if torch.is_tensor(val(node)) and (at in visible or any(type(size) is not int for size in val(node).shape))
    }


def _outputs_alias(graph: Graph) -> bool:
    """PyTorch rebuilds such outputs from their base, by the strides that it traced."""
    shown = set(_shown_outputs(graph).values())
    return len({StorageWeakRef(val(node).untyped_storage()) for node in shown}) < len(shown)


class _Builder:
    def __init__(self, graph: Graph) -> None:
        self._graph = graph
        self._nodes: dict[Apply, Node] = {}
        self._results: dict[Apply, Node] = {}  # of the calls that change an argument

    def build(self, match: Match, keep_strides: bool) -> list[tuple[Node, Node]]:
        """The replaced nodes, each with its replacement."""
        call = match.call
        if match.finish is not None:
            values = match.finish(call)
        elif OPERATORS[call.target].returns == "Tensor":
            values = [call]
        else:
            values = [Apply(getitem, call, at) for at in range(len(match.replaced))]
        if keep_strides:
            pairs = zip(values, map(val, match.replaced), strict=True)
            values = [new if same(val(new).stride(), old.stride()) else _laid_out_as(new, old) for new, old in pairs]
        with self._graph.inserting_before(min(match.replaced)):
            new = list(map(self.node, values))
        # Inductor gives an operator its arguments with these strides, so it meets the problem that was asked about.
        if self._nodes[call].target is call.target:
            self._nodes[call].meta["eager_input_vals"] = (tree_map(val, call.arguments), {})
        return list(zip(match.replaced, new, strict=True))

    def batch_preparations(self) -> None:
        """Inductor compiles a `foreach`, with all that leads to it, into one kernel."""
        prepared = [node for each, node in self._nodes.items() if type(each) is Preparation and from_inputs_alone(each)]
        if len(prepared) < 2:
            return
        with self._graph.inserting_before(min(prepared)):
            batch = Apply(aten._foreach_mul.Scalar, prepared, 1)
            copies = [self.node(Apply(getitem, batch, at)) for at in range(len(prepared))]
        for node, copy in zip(prepared, copies, strict=True):
            node.replace_all_uses_with(copy, lambda user: user is not self._nodes[batch])

    def node(self, value: Value) -> Any:
        if isinstance(value, LaidOut):
            return self.node(value.source)
        if not isinstance(value, Apply):
            return value
        if value not in self._nodes:
            self._nodes[value] = self._add(value)
            self._nodes[value].meta.setdefault("val", value.val)
        return self._nodes[value]

    def _add(self, value: Apply) -> Node:
        arguments = tree_map(self.node, value.arguments)
        if isinstance(value, Updated):
            results = self._results[value.arguments[0]]
            return self._graph.call_function(getitem, (results, len(val(results)) - 1))
        if value.target in OPERATORS and value.target._schema.is_mutable:
            # The graph has no side effects at this stage. This gives the results, and then the changed argument.
            named = {each.name: given for each, given in zip(value.target._schema.arguments, arguments, strict=True)}
            results = self._graph.call_function(torch.ops.higher_order.auto_functionalized, (value.target,), named)
            self._results[value], several = results, isinstance(value.val, tuple)
            pairs = zip(value.target._schema.arguments, value.arguments, strict=True)
            changed = [val(given) for each, given in pairs if each.is_write]
            results.meta["val"] = (*(value.val if several else [value.val]), *changed)
            return results if several else self._graph.call_function(getitem, (results, 0))
        return self._graph.call_function(value.target, arguments, value.keywords)


def _laid_out_as(value: Value, like: torch.Tensor) -> Value:
    """Inductor drops the copy where it would change nothing. It fails on some views whose sizes are symbolic."""
    order, shape = like.dim_order(), sizes(value)
    empty = Apply(aten.empty.memory_format, [shape[axis] for axis in order], dtype=like.dtype, device=like.device)
    target = Apply(aten.permute.default, empty, [order.index(axis) for axis in range(like.dim())])
    return Apply(aten.copy.default, target, value)
