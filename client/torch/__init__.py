"""PyTorch operators that launch the selected instance, and two ways to put a model on them."""

from typing import Any

from . import attention_patterns, bmm, conv_patterns, moe_patterns, norm_patterns  # noqa: F401 (they register patterns)
from .attention import attention, scaled_dot_product_attention
from .conv import conv
from .grouped import grouped_mm
from .joined import joined_linear, linears
from .kv_write import kv_write
from .linear import linear
from .moe import Router, moe
from .norm import norm, quantised_norm
from .quantised import scaled_mm
from .recording import record
from .reporting import report
from .rotary import rotary
from .state import use
from .switching import restore, switch
from .tuning import tuning
from .weight_only import quantised_linear
from .weights import QuantisedWeight, pack

__all__ = [
    "QuantisedWeight",
    "Router",
    "attention",
    "backend",
    "conv",
    "grouped_mm",
    "joined_linear",
    "kv_write",
    "linear",
    "linears",
    "moe",
    "norm",
    "pack",
    "quantised_linear",
    "quantised_norm",
    "record",
    "report",
    "restore",
    "rotary",
    "scaled_dot_product_attention",
    "scaled_mm",
    "switch",
    "tuning",
    "use",
]


def backend(module: Any, inputs: Any, **settings: Any) -> Any:
    """What `torch.compile(model, backend="tilepick")` calls. It takes Inductor's `mode` and `options`."""
    from .compiling import compile_graph  # importing Inductor takes seconds, which eager callers are spared

    return compile_graph(module, inputs, **settings)
