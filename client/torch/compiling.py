"""The back end of `torch.compile`: Inductor, with our operators wherever they beat what it would run."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import sympy
import torch
from torch._guards import TracingContext, detect_fake_mode
from torch._inductor import list_mode_options
from torch._inductor.compile_fx import compile_fx, compile_fx_inner
from torch._inductor.fx_passes.post_grad import view_to_reshape
from torch.fx import GraphModule, Node

from .compiled import CompiledGraph, Source
from .graph import val
from .launching import POINTER_ALIGNMENT
from .replacing import replace
from .sites import find_sites
from .state import STATE


def compile_graph(
    module: GraphModule, inputs: Sequence[Any], mode: str | None = None, options: Mapping[str, Any] | None = None
) -> Callable[..., Any]:
    patches = {**list_mode_options(mode or "default"), **{k.replace("-", "_"): v for k, v in (options or {}).items()}}
    frame = (TracingContext.get_traced_code() or [None])[0]
    misaligned = {at: each.data_ptr() % POINTER_ALIGNMENT for at, each in enumerate(inputs) if _is_weight(each)}
    # That cache lies before the patterns, so it would serve an earlier choice of kernels, or plain Inductor's.
    # Inductor's own cache lies after them, and stays in use.
    with torch._functorch.config.patch(enable_autograd_cache=False):
        inner = partial(_compile_aten, frame, misaligned)
        compiled: Callable[..., Any] = compile_fx(module, inputs, inner_compile=inner, config_patches=patches)
    return compiled


def _is_weight(value: Any) -> bool:
    return type(value) is torch.nn.Parameter and value.layout == torch.strided


def _compile_aten(
    frame: Any, misaligned: Mapping[int, int], module: GraphModule, inputs: Sequence[Any], **settings: Any
) -> Any:
    """One functional graph of ATen operators: a forward or a backward pass, with autocast's casts spelled out."""

    def misalignment(placeholder: Node) -> int | None:
        return misaligned.get(getattr(placeholder.meta.get("desc"), "idx", -1))

    placeholders = module.graph.find_nodes(op="placeholder")
    fake_mode = detect_fake_mode([each for each in map(val, placeholders) if torch.is_tensor(each)])
    if fake_mode is None:
        return compile_fx_inner(module, inputs, **settings)
    with fake_mode, torch.no_grad():
        matches = find_sites(module, misalignment)
        if not matches:
            return compile_fx_inner(module, inputs, **settings)
        symbols = {symbol for site in matches for symbol in site.kind.symbols}
        hints = {symbol: fake_mode.shape_env.backed_var_to_val[symbol] for symbol in symbols}
        with torch._subclasses.fake_tensor.unset_fake_temporarily():
            graph = CompiledGraph(list(matches), hints, _sources(placeholders, symbols), frame)
        if STATE.surveyed is None and (taken := [match for site in graph.taken if (match := matches[site])]):
            replace(module, taken)
    if STATE.surveyed is not None:  # it is compiled again after tuning, so no code is generated yet
        STATE.surveyed.append(graph)
        view_to_reshape(module)  # as Inductor does, since real strides may differ from the traced ones
        return graph.counting(partial(_interpret, module))
    compiled = compile_fx_inner(module, inputs, **settings)
    if not hasattr(compiled, "current_callable"):  # Inductor returns a graph with no work in it as it is
        return graph.counting(compiled)
    compiled.current_callable = graph.counting(compiled.current_callable)
    return compiled


def _interpret(module: GraphModule, inputs: list[Any]) -> Any:
    return torch.fx.Interpreter(module).boxed_run(inputs)


def _sources(placeholders: Sequence[Node], symbols: set[sympy.Symbol]) -> dict[sympy.Symbol, Source]:
    sources: dict[sympy.Symbol, Source] = {}
    for at, value in enumerate(map(val, placeholders)):
        for axis, size in enumerate(value.shape) if torch.is_tensor(value) else [(None, value)]:
            if isinstance(size, torch.SymInt) and size.node.expr in symbols:
                sources.setdefault(size.node.expr, (at, axis))
    return sources
