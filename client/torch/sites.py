"""The places in a compiled graph where one of our operators could run, kept without the graph itself."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import sympy
import torch
from torch._subclasses.fake_tensor import unset_fake_temporarily
from torch.fx import GraphModule, Node
from torch.fx.experimental.symbolic_shapes import free_unbacked_symbols
from torch.utils._pytree import tree_leaves, tree_map
from torch.utils.flop_counter import flop_registry

from ...kernels.problem import Problem
from .graph import PATTERNS, Apply, LaidOut, Match, Refusal, Value, is_view, val
from .launching import POINTER_ALIGNMENT
from .operators import OPERATORS, Operator

MAX_REMEMBERED = 4096

Sizes = Mapping[sympy.Symbol, sympy.Integer]


class Work(NamedTuple):
    """What a site does at given sizes."""

    what: Problem | str  # a name, where it is no problem of ours
    flops: int
    reason: str = ""  # why it is none


class Operand(NamedTuple):
    """A tensor whose sizes may be symbolic."""

    shape: tuple[Any, ...]
    strides: tuple[Any, ...]
    offset: Any  # in elements, from an aligned address
    dtype: torch.dtype

    def on_meta(self, sizes: Sizes) -> torch.Tensor:
        shape, strides, offset = _evaluate((self.shape, self.strides, self.offset), sizes)
        span = offset + 1 + sum(max(size - 1, 0) * stride for size, stride in zip(shape, strides, strict=True))
        return torch.empty(span, dtype=self.dtype, device="meta").as_strided(shape, strides, offset)


@dataclass(eq=False)
class Kind:
    """An operator's call, or a refusal. The layers of a model share a few of these."""

    operator: Operator | Refusal
    arguments: tuple[Any, ...]
    device: torch.device
    symbols: Sequence[sympy.Symbol]
    _works: dict[tuple[Any, ...], Work] = field(default_factory=dict)

    def at(self, sizes: Sizes) -> Work:
        key = tuple([sizes[symbol] for symbol in self.symbols])
        if (work := self._works.get(key)) is None:
            if len(self._works) >= MAX_REMEMBERED:
                self._works.clear()
            with unset_fake_temporarily(), torch.no_grad():
                work = self._works[key] = self._work(sizes)
        return work

    def _work(self, sizes: Sizes) -> Work:
        operator = self.operator
        if isinstance(operator, Refusal):
            return Work(operator.name, _evaluate(self.arguments[0], sizes), operator.reason)
        arguments = [
            each.on_meta(sizes) if type(each) is Operand else _evaluate(each, sizes) for each in self.arguments
        ]
        form = operator.form(*operator.split(arguments))
        if isinstance(form, str):
            return Work(operator.name, operator.flops(*arguments), form)
        return Work(form.problem, form.problem.flops)


@dataclass(frozen=True, eq=False)
class Site:
    kind: Kind
    nodes: frozenset[str]  # the names of those whose work it does
    written: bool = False  # the model itself calls our operator here


def disjoint(sites: Iterable[Site]) -> list[Site]:
    """Of sites that overlap, the earliest."""
    chosen, taken = [], set[str]()
    for site in sites:
        if taken.isdisjoint(site.nodes):
            chosen.append(site)
            taken |= site.nodes
    return chosen


def find_sites(module: GraphModule, misalignment: Callable[[Node], int | None]) -> dict[Site, Match | None]:
    """Those that do the most work come first. `misalignment` gives that of a weight's address, in bytes."""
    found: list[tuple[Node, Match | Refusal]] = []
    for node in module.graph.nodes:
        written = _written_call(node)
        known = node.target in PATTERNS or written or _flop_formula(node)
        if not known or not _has_sizes(node):
            continue
        if written:
            found.append((node, Match(written, [node])))
        else:
            matches = [match for pattern in PATTERNS.get(node.target, ()) for match in pattern(node)]
            found += [(node, match) for match in matches or _unknown(node)]
    kinds: dict[Any, Kind] = {}
    ranked = []
    for node, match in found:
        if isinstance(match, Refusal):
            operator, arguments, nodes = match, (_expression(match.flops),), {node}
            key: Any = (match.name, match.reason)
        else:
            key = operator = OPERATORS[match.call.target]  # type: ignore[assignment]
            arguments = tuple(_abstract(argument, misalignment) for argument in match.call.arguments)
            nodes = {*match.replaced, *match.covered}
        device = next(each.device for each in tree_leaves(val(node)) if torch.is_tensor(each))
        symbols = {symbol for leaf in tree_leaves(arguments) for symbol in getattr(leaf, "free_symbols", ())}
        kind = kinds.setdefault((key, arguments, device), Kind(operator, arguments, device, list(symbols)))
        site = Site(kind, frozenset(each.name for each in nodes), _written_call(node) is not None)
        rank = (sum(each.target in PATTERNS for each in nodes), len(nodes), _operands(match))
        ranked.append((rank, site, match if isinstance(match, Match) and not site.written else None))
    return {site: match for _, site, match in sorted(ranked, key=lambda each: each[0], reverse=True)}


def _written_call(node: Node) -> Apply | None:
    """The call, where the model itself makes it of an operator of ours."""
    if node.target in OPERATORS:
        return Apply(node.target, *node.args)
    if node.target is not torch.ops.higher_order.auto_functionalized_v2 or node.args[0] not in OPERATORS:
        return None
    # One that changes an argument is wrapped, and that argument is passed by its place in a list.
    given = node.kwargs
    places = {each.name: given.get(f"_{each.name}_base_index") for each in node.args[0]._schema.arguments}
    return Apply(
        node.args[0], *(given.get(name) if at is None else given["_all_bases"][at] for name, at in places.items())
    )


def _operands(match: Match | Refusal) -> int:
    return sum(argument is not None for argument in match.call.arguments) if isinstance(match, Match) else 0


def _has_sizes(node: Node) -> bool:
    """False where they depend on the data, or are not known."""
    values = [val(each) for each in (node, *node.all_input_nodes)]
    tensors = [each for each in tree_leaves(values) if isinstance(each, torch.Tensor | torch.SymInt)]
    return all(value is not None for value in values) and not free_unbacked_symbols(tensors)


def _flop_formula(node: Node) -> Callable[..., Any] | None:
    formula: Callable[..., Any] | None = flop_registry.get(getattr(node.target, "overloadpacket", None))
    return formula


def _unknown(node: Node) -> list[Refusal]:
    if (formula := _flop_formula(node)) is None:
        return []
    arguments, keywords = tree_map(val, (node.args, node.kwargs))
    flops = formula(*arguments, **keywords, out_val=val(node))
    return [Refusal(str(node.target.overloadpacket), flops, "we have no operator for this form of it")]


def _abstract(argument: Value, misalignment: Callable[[Node], int | None]) -> Any:
    tensor = val(argument)
    if not torch.is_tensor(tensor):
        return tuple(_expression(val(each)) for each in tensor) if isinstance(tensor, list) else _expression(tensor)
    offset = tensor.storage_offset()
    if (base := _input_under(argument)) is not None and (size_bytes := misalignment(base)) is not None:
        offset += size_bytes // tensor.element_size() - val(base).storage_offset()
    if isinstance(offset, int):
        offset %= POINTER_ALIGNMENT
    shape, strides = (tuple(map(_expression, sizes)) for sizes in (tensor.shape, tensor.stride()))
    return Operand(shape, strides, _expression(offset), tensor.dtype)


def _input_under(value: Value) -> Node | None:
    """The input of the graph that the value is a view of."""
    while True:
        if isinstance(value, LaidOut) and value.val is val(value.source):
            value = value.source
        elif isinstance(value, Apply) and getattr(value.target, "is_view", False):
            value = value.arguments[0]
        elif isinstance(value, Node) and is_view(value):
            value = value.args[0]
        else:
            return value if isinstance(value, Node) and value.op == "placeholder" else None


def _expression(value: Any) -> Any:
    return value.node.expr if isinstance(value, torch.SymInt) else value


def _evaluate(value: Any, sizes: Sizes) -> Any:
    if isinstance(value, tuple):
        return tuple(_evaluate(each, sizes) for each in value)
    return int(value.xreplace(sizes)) if isinstance(value, sympy.Basic) else value
