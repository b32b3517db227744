"""The norms and the rotary embedding of Q and K, and the write to vLLM's cache, as one `kv_write`.

vLLM splits its graph at the write, so that no compiled piece sees both. This pass therefore runs before the split, and
its operator takes the write's place between the pieces.
"""

from typing import Any

import torch
from torch.fx import Graph, GraphModule, Node
from vllm import ir
from vllm.model_executor.layers.attention import Attention
from vllm.model_executor.layers.attention.attention import get_attention_context
from vllm.utils.torch_utils import LayerNameType, _resolve_layer_name, direct_register_custom_op

from ...kernels.errors import FieldError
from ...kernels.kernel import Kernel
from ...kernels.vllm_engine import PAGE_SIZE, write_fields
from ..torch.kv_write import KV_WRITE
from ..torch.launching import Launcher, dtype_name
from ..torch.operators import LIBRARY
from . import tell_left
from .attention import layouts, refusal
from .engine import CACHE_WRITE, Engine, engine_of
from .fusions import wins_throughout
from .heads import Heads, example, find_heads
from .results import results
from .verdicts import NOT_AS_TIMED, Shape

_TIMED_LAYOUT = "LBNHC"  # layer, page, token, head and dimension


def fuse_cache_writes(module: GraphModule, config: Any) -> None:
    if (engine := engine_of(config)) is None or not engine.fuses:
        return
    graph, matches = module.graph, {}
    for write in graph.find_nodes(op="call_function", target=torch.ops.vllm.unified_kv_cache_update):
        layer = config.compilation_config.static_forward_context[_name(write.args[2])]
        heads = _refusal(engine, config, layer) or find_heads(write)
        if isinstance(heads, str):
            tell_left("the cache write", heads)
        elif _wins(engine, layer, heads):
            matches[write] = heads
    spelled_out = dict.fromkeys(heads.cos_sin for heads in matches.values() if heads.cos_sin)
    tables = {cos_sin: _as_table(graph, *cos_sin) for cos_sin in spelled_out}
    for write, heads in matches.items():
        if heads.cos_sin:
            heads.positions, heads.table = tables[heads.cos_sin]
        _replace(graph, write, heads)
    graph.lint()
    module.recompile()


def _name(argument: Any) -> str:
    value = example(argument) if isinstance(argument, Node) else argument
    name: str = _resolve_layer_name(getattr(value, "real_obj", value))
    return name


def _refusal(engine: Engine, config: Any, layer: Any) -> str:
    compilation, cache = config.compilation_config, config.cache_config
    if CACHE_WRITE not in compilation.splitting_ops or compilation.use_inductor_graph_partition:
        return "its graph is not split at attention in the usual way"
    if type(layer) is not Attention:
        return f"we do not know the class {type(layer).__name__}"
    if reason := refusal(engine, layer):
        return reason
    if layer.kv_cache_torch_dtype != layer.dtype:
        return "over an fp8 cache vLLM quantises the queries too, which our kernel does not"
    as_timed = cache.block_size == PAGE_SIZE and cache.kv_cache_layout in (None, _TIMED_LAYOUT)
    return "" if as_timed else f"only pages of {PAGE_SIZE} tokens in the layout {_TIMED_LAYOUT} are timed"


def _shape(layer: Any, normalises: bool, eps: float, turned: int, pairs: bool) -> Shape:
    fields = write_fields(layer.num_heads, layer.num_kv_heads, layer.head_size)
    fields |= {"norm": "rms", "eps": eps} if normalises else {}
    rotary = {"rotary": "pairs" if pairs else "halves", "rotary_dim": turned}
    return Shape.of("kv_write", dtype=dtype_name(layer.dtype), **fields, **rotary)


def _wins(engine: Engine, layer: Any, heads: Heads) -> bool:
    """All compiled ranges share this graph, so it must win at every size."""
    shape = _shape(layer, heads.weights[0] is not None, heads.eps, heads.turned, heads.pairs)
    try:
        return wins_throughout((1, engine.most_tokens), shape)
    except FieldError as error:
        tell_left("the cache write", str(error))
        return False


def _add(graph: Graph, function: Any, *arguments: Any, **keywords: Any) -> Node:
    node = graph.call_function(function, arguments, keywords)
    node.meta["example_value"] = function(*torch.fx.map_arg(arguments, example), **keywords)
    return node


def _as_table(graph: Graph, cos: Node, sin: Node) -> tuple[Node, Node]:
    """Positions and a table, once a step, from the cosines and sines that Transformers has for each token."""
    half = example(cos).shape[-1] // 2
    with graph.inserting_before(max(cos, sin).next), example(cos).fake_mode:
        halves = [_add(graph, torch.narrow, each, -1, 0, half) for each in (cos, sin)]
        table = _add(graph, torch.squeeze, _add(graph, torch.cat, halves, -1), 0)
        tokens = _add(graph, torch.ops.aten.sym_size.int, table, 0)
        return _add(graph, torch.arange, tokens, device=example(cos).device), table


def _replace(graph: Graph, write: Node, heads: Heads) -> None:
    """FlashAttention reads keys and values from the cache alone, so it is given none."""
    (attention,), name = write.users, write.args[2]
    operands = (heads.qkv, heads.positions, heads.table, *heads.weights, heads.eps, heads.pairs)
    with graph.inserting_before(write):
        query = graph.call_function(torch.ops.tilepick.vllm_kv_write, (*operands, *heads.sizes, name))
    with (qkv := example(heads.qkv)).fake_mode:
        query.meta["example_value"] = _output(qkv, *heads.sizes, name)
    attention.args = (query, None, None, *attention.args[3:])
    attention.update_kwarg("kv_cache_dummy_dep", None)
    for node in sorted([write, *heads.between], reverse=True):
        if not node.users:
            graph.erase_node(node)


def _output(qkv: torch.Tensor, *arguments: Any) -> torch.Tensor:
    *_, heads, head_dim, _ = arguments
    return qkv.new_empty(qkv.shape[-2], heads, head_dim)


def _write(
    qkv: torch.Tensor,
    positions: torch.Tensor,
    table: torch.Tensor,
    q_weight: torch.Tensor | None,
    k_weight: torch.Tensor | None,
    eps: float,
    pairs: bool,
    heads: int,
    head_dim: int,
    name: LayerNameType,
) -> torch.Tensor:
    _, layer, cache, slots = get_attention_context(_resolve_layer_name(name))
    out = _output(qkv, heads, head_dim, name)
    if slots is None or not len(slots):  # it is measuring its memory, and has no cache
        return out.zero_()
    # Rows past the slots only pad the step, and attention does not read them.
    tokens = min(len(slots), len(out))
    q, k, v = qkv.view(len(out), -1, head_dim)[:tokens].split([heads, layer.num_kv_heads, layer.num_kv_heads], 1)
    slots, positions = slots[:tokens], positions[:tokens]
    caches = cache.transpose(1, 2).split(head_dim, -1)
    tensors = (q, k, v, *caches, slots, positions, table, q_weight, k_weight, None, None)
    signature = (CACHE_WRITE, tokens, eps, pairs, *layouts(q, k, cache, slots, positions, table, q_weight, k_weight))
    if launcher := results().judge.launcher(signature, lambda: _launcher(layer, tensors, eps, pairs)):
        launcher.launch_into([out], tensors)
        return out
    tell_left("some cache writes", f"{NOT_AS_TIMED}, and they run uncompiled")
    if q_weight is not None:
        q, k = ir.ops.rms_norm(q, q_weight, eps), ir.ops.rms_norm(k, k_weight, eps)
    out[:tokens], k = ir.ops.rotary_embedding(positions, q, k, head_dim, table, not pairs)
    layer.impl.do_kv_cache_update(layer, k, v, cache, slots)
    return out


def _launcher(layer: Any, tensors: tuple[Any, ...], eps: float, pairs: bool) -> Launcher | None:
    """The compiled code is gone, so the winner is launched also on a cache that has other strides than were timed."""
    verdicts, (q, *_, table, weight, _, _, _) = results().judge, tensors
    timed = _shape(layer, weight is not None, eps, table.shape[1], pairs).at(len(q))
    winner, form = verdicts.of(timed).winner, KV_WRITE.form(tensors, (False, eps, pairs))
    if not isinstance(winner, Kernel) or isinstance(form, str):
        return None
    fits = form.problem.specialisation == timed.specialisation and winner.supports(form.problem)
    return verdicts.chooser.launcher(form, winner) if fits else None


direct_register_custom_op("vllm_kv_write", _write, fake_impl=_output, target_lib=LIBRARY)
