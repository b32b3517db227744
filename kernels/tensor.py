"""The operands of a problem, described so that generic code can allocate, fill and check them."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from math import prod
from typing import Literal

from .dtypes import DTYPES

# input: random values. scale: positive values near 1. index: integers from `contents`. output: written by the kernel.
Role = Literal["input", "scale", "index", "output"]


@dataclass(frozen=True, slots=True)
class Tensor:
    name: str
    dtype: str
    shape: tuple[int, ...]
    strides: tuple[int, ...]  # in elements
    role: Role = "input"
    # Of an index tensor, by seed. Seed 0 is the typical load, which is timed; others are the hard cases.
    contents: Callable[[int], Sequence[int]] | None = None

    @classmethod
    def packed(
        cls,
        name: str,
        dtype: str,
        shape: tuple[int, ...],
        role: Role = "input",
        contents: Callable[[int], Sequence[int]] | None = None,
    ) -> "Tensor":
        return cls(name, dtype, shape, tuple(prod(shape[axis + 1 :]) for axis in range(len(shape))), role, contents)

    @property
    def elements(self) -> int:
        return prod(self.shape)

    @property
    def span(self) -> int:
        """Elements from the first to the last, padding included."""
        return 1 + sum((size - 1) * stride for size, stride in zip(self.shape, self.strides, strict=True))

    @property
    def span_bytes(self) -> int:
        return -(-self.span * DTYPES[self.dtype].bits // 8)
