"""Finding the rotary embedding in the functions with which models apply it."""

import dis
import inspect
import operator
from functools import cache
from typing import Any

import torch
from torch import fx

from .operators import Function
from .rotary import rotary

_Global = tuple[dict[str, Any], str, Function]  # a module's globals, a name among them, and its value

_PURE_ATTRIBUTES = {"shape", "chunk", "cat", "unsqueeze"}
_PURE_INSTRUCTIONS = (
    "RESUME", "NOP", "LOAD_FAST", "STORE_FAST", "LOAD_CONST", "LOAD_SMALL_INT", "BINARY_", "UNARY_NEGATIVE", "BUILD_",
    "UNPACK_SEQUENCE", "PUSH_NULL", "KW_NAMES", "PRECALL", "CALL", "RETURN_VALUE",
)  # fmt: skip


def _by_chunks(x: Any) -> Any:
    first, second = x.chunk(2, dim=-1)
    return torch.cat((-second, first), dim=-1)


def _by_slices(x: Any) -> Any:
    return torch.cat((-x[..., x.shape[-1] // 2 :], x[..., : x.shape[-1] // 2]), dim=-1)


def _rotary_by_slices(x: Any, cos: Any, sin: Any) -> Any:
    # Slices and chunks halve an odd size differently.
    return x * cos + _by_slices(x) * sin if x.shape[-1] % 2 else rotary(x, cos, sin)


@cache
def with_rotary(function: Function) -> Function | None:
    """A copy of the function that calls `rotary`, if it spells that out in one of the usual ways."""
    helpers: list[_Global] = []
    if not _is_straight(function, helpers) or (copy := _edited(function)) is None:
        return None

    def rotating(*arguments: Any, **keywords: Any) -> Any:
        # The copy has the helpers' bodies in it, and so misses a later patch of one.
        for scope, name, helper in helpers:
            if scope.get(name) is not helper:
                return function(*arguments, **keywords)
        return copy(*arguments, **keywords)

    return rotating


def _edited(function: Function) -> Function | None:
    try:
        graph = _trace(function)
    except Exception:  # it needs the value of an argument, and may fail in any way without
        return None
    # The instructions do not show these effects: calling an argument, and writing to a tensor.
    if any(node.target == "__call__" or "out" in node.kwargs for node in graph.nodes):
        return None
    found = [(node, call) for node in graph.nodes if (call := _match(node))]
    if not found:
        return None
    for node, call in found:
        node.target, node.args = call
    graph.eliminate_dead_code()
    copy: Function = fx.GraphModule({}, graph).forward
    copy.__func__.__defaults__ = function.__defaults__  # type: ignore[attr-defined]
    return copy


def _trace(function: Function) -> fx.Graph:
    """Unlike `fx.symbolic_trace` it patches nothing, so other threads may go on running models."""
    graph = fx.Graph()
    tracer = fx.proxy.GraphAppendingTracer(graph)
    code = function.__code__
    inputs = [fx.Proxy(graph.placeholder(name), tracer) for name in code.co_varnames[: code.co_argcount]]
    graph.output(tracer.create_arg(function(*inputs)))
    return graph


def _is_straight(function: Any, helpers: list[_Global], depth: int = 2) -> bool:
    """Whether a trace sees all that it does: it has no branch or state, and calls only its like and a few operators.

    Those like it are added to `helpers`.
    """
    if not inspect.isfunction(function) or function.__closure__ or not depth:
        return False
    code = function.__code__
    if code.co_kwonlyargcount or code.co_flags & (inspect.CO_VARARGS | inspect.CO_VARKEYWORDS | inspect.CO_GENERATOR):
        return False
    if "self" in code.co_varnames:  # the copy is a method, which has that name already
        return False
    for each in dis.get_instructions(code):
        if each.opname == "LOAD_GLOBAL":
            value: Any = function.__globals__.get(each.argval)
            if value is torch:
                continue
            if not _is_straight(value, helpers, depth - 1):
                return False
            helpers.append((function.__globals__, each.argval, value))
        elif each.opname in ("LOAD_ATTR", "LOAD_METHOD"):
            if each.argval not in _PURE_ATTRIBUTES:
                return False
        elif not each.opname.startswith(_PURE_INSTRUCTIONS) or each.argrepr.endswith("="):  # as in `x *= 2`
            return False
    return True


def _match(node: fx.Node) -> tuple[Function, tuple[fx.Node, ...]] | None:
    """What to call in place of `x * cos + turned * sin`."""
    products = _operands(node, operator.add)
    factors = [factor for product in products for factor in _operands(product, operator.mul)]
    if len(factors) != 4:
        return None
    x, cos, turned, sin = factors
    replacement = _spellings().get(_spelling(turned, x))
    return (replacement, (x, cos, sin)) if replacement else None


def _operands(node: fx.Node, function: Function) -> tuple[Any, ...]:
    return node.args if node.target is function and all(isinstance(each, fx.Node) for each in node.args) else ()


def _spelling(node: fx.Node, x: fx.Node) -> str:
    """The expression of a node in terms of x, whatever its parts are called."""
    if node is x:
        return "x"
    parts = fx.map_arg((node.args, node.kwargs), lambda each: _spelling(each, x))
    return f"{node.op} {node.target} {parts}"


@cache
def _spellings() -> dict[str, Function]:
    spellings: dict[str, Function] = {}
    for turn, replacement in ((_by_chunks, rotary), (_by_slices, _rotary_by_slices)):
        x, *_, result, _ = _trace(turn).nodes
        spellings[_spelling(result, x)] = replacement
    return spellings
