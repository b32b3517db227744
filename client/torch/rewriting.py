"""Local edits to the source of an attention layer's `forward`, which is too free in form to trace.

Calls of PyTorch's attention and of a rotary embedding become ours, and the projections to Q, K and V become one.
All else runs as written.
"""

import ast
import dis
import inspect
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache, partial, reduce, update_wrapper
from types import CellType, FunctionType
from typing import Any

import torch
from torch import nn
from torch.nn import functional

from .attention import scaled_dot_product_attention
from .layers import inferring, kind, run_joined, unobserved
from .linear import MAX_JOINED
from .operators import Function
from .rotary_tracing import with_rotary

_ATTENTION = "scaled_dot_product_attention"
# In Transformers' models this variable holds the back end that the configuration names.
_BACK_END = "attention_interface"
_SHAPING = {"view", "reshape", "unflatten"}
_PERMUTING = {"transpose", "permute"}


@dataclass(frozen=True)
class Rewritten:
    function: Function
    joined: Sequence[tuple[str, ...]]  # names of children


@cache
def rewrite(function: Function) -> Rewritten | None:
    if not inspect.isfunction(function):
        return None
    if hasattr(function, "__wrapped__"):
        return _rewrite_wrapped(function)
    if (definition := _definition(function)) is None:
        return None
    editor = _Editor(function)
    editor.generic_visit(definition)
    definition.body = editor.join_projections(definition.body)
    return Rewritten(_compile(definition, function, editor.helpers), editor.joined) if editor.helpers else None


def _rewrite_wrapped(wrapper: Any) -> Rewritten | None:
    """A copy of a decorator's wrapper, around the rewritten function."""
    places = [at for at, cell in enumerate(wrapper.__closure__ or ()) if cell.cell_contents is wrapper.__wrapped__]
    if len(places) != 1 or (inner := rewrite(wrapper.__wrapped__)) is None:
        return None
    cells = list(wrapper.__closure__)
    cells[places[0]] = CellType(inner.function)
    function = FunctionType(wrapper.__code__, wrapper.__globals__, None, wrapper.__defaults__, tuple(cells))
    function.__kwdefaults__ = wrapper.__kwdefaults__
    update_wrapper(function, wrapper).__wrapped__ = inner.function
    return Rewritten(function, inner.joined)


def _definition(function: Function) -> ast.FunctionDef | None:
    """Its source, if it may matter to us and can be compiled again on its own."""
    if function.__closure__:
        return None
    code = function.__code__
    if not {_ATTENTION, _BACK_END, *_PERMUTING} & {*code.co_names, *code.co_varnames}:
        return None
    try:
        lines, start = inspect.getsourcelines(function)
        (block,) = ast.parse("".join(["if True:\n" * lines[0][0].isspace(), *lines])).body
    except (OSError, SyntaxError, ValueError):
        return None
    definition = block.body[0] if isinstance(block, ast.If) else block
    if not isinstance(definition, ast.FunctionDef):
        return None
    ast.increment_lineno(definition, start - 1 - isinstance(block, ast.If))
    definition.decorator_list = []
    # The file may have been edited since it was imported.
    return definition if _outline(_compile(definition, function, {}).__code__) == _outline(code) else None


def _outline(code: Any) -> list[Any]:
    """The instructions, less jump targets and the way of loading a function, which depends on the whole file."""
    outline: list[Any] = []
    for each in dis.get_instructions(code):
        if inspect.iscode(each.argval):
            outline.append(_outline(each.argval))
        elif each.opname not in ("PUSH_NULL", "EXTENDED_ARG"):
            operation = each.opname.replace("LOAD_METHOD", "LOAD_ATTR")
            outline.append((operation, None if each.opcode in dis.hasjrel else each.argval))
    return outline


def _compile(definition: ast.FunctionDef, original: Any, helpers: dict[str, Function]) -> Any:
    """With the original's globals and defaults, and the helpers in a closure."""
    signature = definition.args
    for argument in ast.walk(signature):
        if isinstance(argument, ast.arg):
            argument.annotation = None
    definition.returns, signature.defaults, signature.kw_defaults = None, [], [None] * len(signature.kwonlyargs)
    module = ast.parse(f"def enclose({', '.join(helpers)}): return {definition.name}")
    assert isinstance(module.body[0], ast.FunctionDef)
    module.body[0].body.insert(0, definition)
    scope: dict[str, Any] = {}
    exec(compile(ast.fix_missing_locations(module), original.__code__.co_filename, "exec"), original.__globals__, scope)
    function = scope["enclose"](**helpers)
    for name in ("__defaults__", "__kwdefaults__", "__annotations__", "__qualname__"):
        setattr(function, name, getattr(original, name))
    return function


def _choose(theirs: Function, ours: Function, chosen: Function) -> Function:
    return ours if chosen is theirs else chosen


def _project(module: nn.Module, names: Sequence[str], x: torch.Tensor) -> Sequence[torch.Tensor]:
    layers = [getattr(module, name) for name in names]
    if inferring() and all(kind(layer) is nn.Linear and unobserved(layer) for layer in layers):
        parts: Sequence[torch.Tensor] = run_joined(layers, x).split_with_sizes(
            [each.out_features for each in layers], -1
        )
        return parts
    return [layer(x) for layer in layers]


@dataclass(frozen=True)
class _Projection:
    """A statement `target = self.layer(source).view(...).transpose(...)`."""

    target: str
    layer: str
    source: str
    shaping: ast.Attribute  # `self.layer(source).view`


class _Editor(ast.NodeTransformer):
    def __init__(self, function: Function) -> None:
        self._code = function.__code__
        self._globals = function.__globals__
        self.helpers: dict[str, Function] = {}
        self.joined: list[tuple[str, ...]] = []

    def visit_Call(self, node: ast.Call) -> ast.Call:
        self.generic_visit(node)
        called = ast.unparse(node.func)
        function = self._global(called)
        if function is functional.scaled_dot_product_attention:
            node.func = self._helper("attention", scaled_dot_product_attention)
        elif called == _BACK_END:
            module = sys.modules.get("transformers.integrations.sdpa_attention")
            if (theirs := getattr(module, "sdpa_attention_forward", None)) and (ours := rewrite(theirs)):
                self._substitute(node, theirs, ours.function)
        elif inspect.isfunction(function) and (rotating := with_rotary(function)):
            self._substitute(node, function, rotating)
        return node

    def _substitute(self, call: ast.Call, theirs: Function, ours: Function) -> None:
        """As long as the call would be one of `theirs`."""
        helper = self._helper(f"choose{len(self.helpers)}", partial(_choose, theirs, ours))
        call.func = ast.Call(helper, [call.func], [])

    def join_projections(self, body: list[ast.stmt]) -> list[ast.stmt]:
        """Where consecutive statements project one tensor to Q, K and V."""
        for at in range(len(body) - MAX_JOINED + 1):
            found = [each for statement in body[at : at + MAX_JOINED] if (each := self._projection(statement))]
            sources, layers = {each.source for each in found}, tuple(each.layer for each in found)
            if len(set(layers)) < MAX_JOINED or len(sources) > 1 or sources & {each.target for each in found[:-1]}:
                continue
            self.joined.append(layers)
            for each in found:
                take = ast.parse("_tilepick_parts.pop(0)", mode="eval").body
                each.shaping.value = ast.increment_lineno(take, each.shaping.lineno - 1)
                # A slice of the joint result cannot be viewed in every shape.
                each.shaping.attr = each.shaping.attr.replace("view", "reshape")
            self._helper("project", _project)
            call = f"_tilepick_parts = [*_tilepick_project({self._code.co_varnames[0]}, {layers}, {sources.pop()})]"
            (statement,) = ast.parse(call).body
            return [*body[:at], ast.increment_lineno(statement, body[at].lineno - 1), *body[at:]]
        return body

    def _projection(self, statement: ast.stmt) -> _Projection | None:
        # After a transpose no later line can count on the result being contiguous.
        match statement:
            case ast.Assign(
                targets=[ast.Name(id=target)],
                value=ast.Call(func=ast.Attribute(value=ast.Call(func=ast.Attribute() as shaping), attr=permuting)),
            ) if permuting in _PERMUTING and shaping.attr in _SHAPING:
                calls = sum(isinstance(node, ast.Call | ast.NamedExpr) for node in ast.walk(statement))
                match shaping.value:
                    case ast.Call(
                        func=ast.Attribute(value=ast.Name(id=owner), attr=layer),
                        args=[ast.Name(id=source)],
                        keywords=[],
                    ) if calls == 3 and (owner,) == self._code.co_varnames[:1]:
                        return _Projection(target, layer, source, shaping)
        return None

    def _global(self, dotted: str) -> Any:
        first, *rest = dotted.split(".")
        # Any other attribute might run code when it is read.
        if (rest and rest[-1] != _ATTENTION) or first in (*self._code.co_varnames, *self._code.co_cellvars):
            return None
        return reduce(lambda owner, name: getattr(owner, name, None), rest, self._globals.get(first))

    def _helper(self, name: str, function: Function) -> ast.Name:
        self.helpers[f"_tilepick_{name}"] = function
        return ast.Name(f"_tilepick_{name}", ast.Load())
