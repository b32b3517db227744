"""A reference that is a NumPy or PyTorch function, for an operation that has no C++."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple


class Within(NamedTuple):
    """A result with a tolerance of the reference's own. Where that is negative, the element must stay untouched."""

    value: Any
    tolerance: Any


@dataclass(frozen=True)
class FunctionReference:
    """What `Problem.reference` may return in place of a kernel.

    `function` takes each tensor that is read, by name, and returns those that are written: one alone, a tuple in the
    order of `tensors()`, or a dictionary. Floats arrive as float64 and integers as int64. Quantised tensors arrive
    dequantised, without their scales and zero points, and are returned unquantised.
    """

    function: Callable[..., Any]
    library: Literal["numpy", "torch"] = "numpy"
    # The narrowest type to which a right kernel rounds on its way to a result. Tolerances follow from it.
    precision: Literal["fp32", "fp16", "bf16"] = "fp32"
