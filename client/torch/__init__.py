"""PyTorch operators that launch the selected instance, and the switch of a model over to them."""

from .attention import attention, scaled_dot_product_attention
from .conv import conv
from .grouped import grouped_mm
from .joined import joined_linear, linears
from .linear import linear
from .recording import record
from .rotary import rotary
from .state import use
from .switching import restore, switch

__all__ = [
    "attention",
    "conv",
    "grouped_mm",
    "joined_linear",
    "linear",
    "linears",
    "record",
    "restore",
    "rotary",
    "scaled_dot_product_attention",
    "switch",
    "use",
]
