"""Subclasses that vLLM builds in the place of its own layers. Each is vLLM's, and then offers itself to a `Site`."""

from collections.abc import Callable
from functools import partial
from typing import Any

from vllm.config import get_current_vllm_config
from vllm.model_executor.custom_op import op_registry_oot
from vllm.model_executor.layers import linear, vocab_parallel_embedding
from vllm.model_executor.layers.fused_moe.runner.moe_runner import MoERunner
from vllm.platforms import current_platform

from .attention import attach_attention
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


def register_layers() -> None:
    current_platform.get_pass_manager_cls = lambda: f"{__package__}.fusions.PassManager"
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
            if attach is attach_linear:  # vLLM calls this once every layer is built and loaded
                self.process_weights_after_loading = partial(_finish, engine)

    # Checkpoints choose their quantised layers by class name.
    Layer.__name__ = Layer.__qualname__ = base.__name__
    return Layer


def _finish(engine: Engine) -> None:
    if engine.is_unfinished:
        attach_attention(engine)
        engine.finish()


def _withdraw(layer: Any, base: type) -> None:
    """LoRA wraps only layers of the very classes that it knows."""
    layer.__class__ = base
    for name, kind in list(op_registry_oot.items()):
        if kind.__module__ == __name__:
            del op_registry_oot[name]
