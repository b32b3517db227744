"""Subclasses that vLLM builds in the place of its own layers. Each is vLLM's, and then offers itself to a `Site`."""

from collections.abc import Callable
from functools import partial, partialmethod
from typing import Any
from weakref import WeakSet

import torch
from vllm.compilation.backends import VllmBackend
from vllm.config import get_current_vllm_config
from vllm.model_executor.custom_op import op_registry_oot
from vllm.model_executor.layers import linear, vocab_parallel_embedding
from vllm.model_executor.layers.attention import Attention
from vllm.model_executor.layers.attention_layer_base import AttentionLayerBase
from vllm.model_executor.layers.fused_moe.runner.moe_runner import MoERunner
from vllm.model_executor.model_loader import utils as loading
from vllm.platforms import current_platform

from .attention import attach_attention
from .cache_write import fuse_cache_writes
from .engine import Engine, engine_of
from .experts import attach_experts
from .linear import attach_linear, attach_vocabulary

Attach = Callable[[Engine, Any], None]

_ATTACH: dict[type, Attach] = {
    linear.QKVParallelLinear: attach_linear,
    linear.MergedColumnParallelLinear: attach_linear,
    linear.ColumnParallelLinear: attach_linear,
    linear.RowParallelLinear: attach_linear,
    linear.ReplicatedLinear: attach_linear,
    vocab_parallel_embedding.ParallelLMHead: attach_vocabulary,
    vocab_parallel_embedding.VocabParallelEmbedding: attach_vocabulary,
    MoERunner: attach_experts,
}
# The log accounts for every layer of these kinds.
_KINDS = (linear.LinearBase, torch.nn.Linear, vocab_parallel_embedding.ParallelLMHead, MoERunner, AttentionLayerBase)
_MET: WeakSet[Any] = WeakSet()


def register_layers() -> None:
    current_platform.get_pass_manager_cls = lambda: f"{__package__}.fusions.PassManager"
    # vLLM has no hook for a model that has just been built, but every loader calls this with it.
    if getattr(loading.record_metadata_for_reloading, "func", None) is not _built:
        loading.record_metadata_for_reloading = partial(_built, loading.record_metadata_for_reloading)
        VllmBackend.__call__ = partialmethod(_compile, VllmBackend.__call__)  # nor one for the graph before its split
    base: Any
    for base, attach in _ATTACH.items():
        if base.__name__ not in op_registry_oot:  # or another plug-in has it, or this one has been loaded before
            base.register_oot(_subclass(base, attach), name=base.__name__).name = getattr(base, "name", "")


def _subclass(base: Any, attach: Attach) -> type:
    class Layer(base):  # type: ignore[misc]
        def __init__(self, *arguments: Any, **keywords: Any) -> None:
            super().__init__(*arguments, **keywords)
            if (engine := engine_of(get_current_vllm_config())) is None:
                _withdraw(self, base)
                return
            attach(engine, self)
            _MET.add(self)

    # Checkpoints choose their quantised layers by class name.
    Layer.__name__ = Layer.__qualname__ = base.__name__
    return Layer


def _built(theirs: Callable[[Any], None], model: Any) -> None:
    """A model may be built inside another, as the language model of a multimodal one is."""
    theirs(model)
    if (engine := engine_of(get_current_vllm_config())) is None:
        return
    for name, layer in model.named_modules():
        if isinstance(layer, _KINDS) and layer not in _MET:
            _MET.add(layer)
            if type(layer) is Attention:  # vLLM has no way to replace this class
                attach_attention(engine, layer)
            else:
                engine.note(name.rpartition(".")[2], _why_unknown(type(layer)))
    engine.finish()


def _compile(backend: Any, theirs: Callable[..., Any], graph: Any, *arguments: Any, **keywords: Any) -> Any:
    fuse_cache_writes(graph, backend.vllm_config)
    return theirs(backend, graph, *arguments, **keywords)


def _why_unknown(kind: type) -> str:
    name = f"{kind.__module__}.{kind.__name__}"
    replaced = next((base for base, other in op_registry_oot.items() if other is kind), None)
    return f"another plug-in has replaced {replaced} with {name}" if replaced else f"we do not know its class, {name}"


def _withdraw(layer: Any, base: type) -> None:
    """LoRA wraps only layers of the very classes that it knows."""
    layer.__class__ = base
    for name, kind in list(op_registry_oot.items()):
        if kind.__module__ == __name__:
            del op_registry_oot[name]
