"""What results are stored under: the kernel's source, its configurations, and the values of its key."""

import ast
import inspect
import textwrap
from collections.abc import Iterator, Mapping
from math import isfinite
from typing import Any
from urllib.parse import quote

import triton

from ..kernels.instance import Instance, Trait, content_id, foreign_instance
from ..kernels.ops.triton_call import TritonCall

LIBRARY = "triton"
_LONGEST_ARGUMENTS = 1400


def source_text(kernel: Any) -> str:
    """Of the kernel with the functions and constants that it names. Comments and its place in its file do not count."""
    return "\n".join(_texts(kernel, set()))


def _texts(kernel: Any, seen: set[int]) -> Iterator[str]:
    while not inspect.isfunction(kernel):
        if isinstance(kernel, triton.runtime.Heuristics):
            yield from map(function_text, kernel.values.values())
        kernel = kernel.fn
    if id(kernel) in seen or kernel.__module__.startswith("triton."):  # which Triton's version covers
        return
    seen.add(id(kernel))
    # A string that is indented less than its function would defeat `dedent`.
    block = ast.parse(f"if 1:\n{textwrap.indent(inspect.getsource(kernel), ' ')}")
    tree = next(node for node in ast.walk(block) if isinstance(node, ast.FunctionDef))
    tree.decorator_list = []
    yield ast.unparse(tree)
    scope = kernel.__globals__ | dict(inspect.getclosurevars(kernel).nonlocals)
    for node in ast.walk(tree):
        value = _named(node, scope)
        if isinstance(value, triton.language.constexpr):
            value = value.value
        if isinstance(value, int | float | str | tuple | triton.language.dtype):
            yield str(value)
        elif inspect.isfunction(getattr(value, "fn", None)):
            yield from _texts(value, seen)


def _named(node: ast.AST, scope: Mapping[str, Any]) -> Any:
    if isinstance(node, ast.Attribute) and inspect.ismodule(owner := _named(node.value, scope)):
        return getattr(owner, node.attr, None)
    return scope.get(node.id) if isinstance(node, ast.Name) else None


def function_text(function: Any) -> str:
    """Of a heuristic, a hook or a reference: what it names and its constants, which every Python gives alike."""
    code = getattr(function, "__code__", None)
    if code is None:
        return type(function).__name__
    return repr((code.co_names, [each for each in code.co_consts if isinstance(each, int | float | str)]))


def config_instance(kernel_name: str, config: triton.Config) -> Instance:
    traits = {name: _trait(value) for name, value in config.all_kwargs().items()}
    if config.pre_hook is not None:
        traits["pre_hook"] = _trait(config.pre_hook)
    settings = " ".join(f"{name}={value}" for name, value in traits.items())
    return foreign_instance(LIBRARY, TritonCall.op, f"{kernel_name} {settings}", traits)


def call_of(kernel_name: str, source: str, values: Mapping[str, Any]) -> TritonCall:
    arguments = ";".join(f"{name}={quote(str(_trait(value)), safe='')}" for name, value in values.items())
    if len(arguments) > _LONGEST_ARGUMENTS:
        arguments = f"digest={content_id(arguments)}"
    return TritonCall(kernel=kernel_name[:200], source=source, arguments=arguments)


def _trait(value: Any) -> Trait:
    """The same in every process, as an object's address would not be."""
    value = value.value if isinstance(value, triton.language.constexpr) else value
    if isinstance(value, int) or (isinstance(value, float) and isfinite(value)):
        return value
    return getattr(value, "__name__", None) or str(value).removeprefix("torch.")[:1000]
