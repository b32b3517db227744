"""Knowing a causal or sliding mask that a model spells out as a tensor, as Transformers does when it is compiled."""

from typing import NamedTuple

import torch
from torch._subclasses.fake_tensor import unset_fake_temporarily
from torch.fx import Graph, GraphModule, Node
from torch.fx.node import map_arg

from .graph import val

_MAX_NODES = 200
_MAX_ELEMENTS = 1 << 27


class Band(NamedTuple):
    causal: bool
    window: int | None


# By the text of the graph that computes the mask, since every layer has its own copy.
_KNOWN: dict[str, Band | None] = {}


def band_of(mask: Node) -> Band | None:
    """What an additive mask lets each query see, if it depends on no input and is one that our kernels have."""
    if (graph := _constant_graph(mask)) is None:
        return None
    if (text := str(graph)) not in _KNOWN:
        with unset_fake_temporarily():
            _KNOWN[text] = _band(GraphModule({}, graph).forward())
    return _KNOWN[text]


def _band(mask: torch.Tensor) -> Band | None:
    visible = mask == 0
    if visible.all():
        return Band(False, None)
    queries, keys = mask.shape[-2:]
    if queries > keys or not (visible | (mask <= torch.finfo(mask.dtype).min)).all():
        return None
    window = int(visible.reshape(-1, keys)[-1].sum())
    band = (
        torch.ones(queries, keys, dtype=torch.bool, device="cpu").tril(keys - queries).triu(keys - queries - window + 1)
    )
    return Band(True, window if window < keys else None) if window and (visible == band).all() else None


def _constant_graph(result: Node) -> Graph | None:
    """The nodes that lead to this one, moved to the CPU."""
    found, pending = {result}, [result]
    while pending:
        node = pending.pop()
        if len(found) > _MAX_NODES or not _is_repeatable(node):
            return None
        pending += [each for each in node.all_input_nodes if each not in found]
        found.update(node.all_input_nodes)
    graph, copies = Graph(), dict[Node, Node]()
    for node in sorted(found):
        arguments, keywords = map_arg((node.args, node.kwargs), copies.__getitem__)
        on_cpu = {name: "cpu" if name == "device" else value for name, value in keywords.items()}
        copies[node] = graph.call_function(node.target, arguments, on_cpu)
    graph.output(copies[result])
    return graph


def _is_repeatable(node: Node) -> bool:
    target, tensor = node.target, val(node)
    if not isinstance(target, torch._ops.OpOverload) or target.namespace not in ("aten", "prims"):
        return False
    if torch.Tag.nondeterministic_seeded in target.tags or "empty" in target.__name__ or "inductor" in target.__name__:
        return False
    has_device = any(isinstance(argument, torch.device) for argument in node.args)
    return (
        torch.is_tensor(tensor) and not has_device and type(tensor.numel()) is int and tensor.numel() <= _MAX_ELEMENTS
    )
