"""The operands of a problem, described so that generic code can allocate, fill and check them."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from math import prod
from typing import Any, Literal, NamedTuple

from .dtypes import DTYPES
from .quantisation import WHOLE, Quantisation

# input: random values. scale: positive values. index: `contents`, under several seeds.
# output: written by the kernel. updated: read and written in place.
Role = Literal["input", "scale", "index", "output", "updated"]

Contents = Callable[[int], Any]


class Scales(NamedTuple):
    """Where a quantised tensor's scales are. Its zero points, if they are a tensor, are laid out alike."""

    name: str
    zero_name: str | None
    strides: tuple[int, ...]  # from one group to the next, along each axis of the quantised tensor


@dataclass(frozen=True, slots=True)
class Tensor:
    name: str
    dtype: str
    shape: tuple[int, ...]
    strides: tuple[int, ...]  # in elements
    role: Role = "input"
    # The values in their order in memory, by seed, where random ones will not do.
    # Seed 0 is the typical load, which is timed; others are the hard cases.
    contents: Contents | None = None
    quantisation: Quantisation | None = None
    scales: Scales | None = None
    # Of a scale: it is also tried near 2 to the power of plus and minus this, as far as the problem's types allow.
    extreme_exponent: int = 30
    # A power of two that multiplies random floats, where results would otherwise be far from a model's.
    magnitude: float = 1.0

    @classmethod
    def packed(
        cls, name: str, dtype: str, shape: tuple[int, ...], role: Role = "input", contents: Contents | None = None
    ) -> "Tensor":
        return cls(name, dtype, shape, tuple(prod(shape[axis + 1 :]) for axis in range(len(shape))), role, contents)

    @property
    def written(self) -> bool:
        return self.role in ("output", "updated")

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

    @property
    def line_axis(self) -> int:
        """The axis whose elements are adjacent, or the nearest to it."""
        return min(reversed(range(len(self.shape))), key=lambda axis: (self.strides[axis] != 1, self.shape[axis] == 1))

    def quantised(
        self,
        quantisation: Quantisation,
        scale: str | None = None,
        zero: str | None = None,
        *,
        static: bool = False,
        order: Sequence[int] | None = None,
    ) -> list["Tensor"]:
        """This tensor in that format, followed by the scales and zero points that it has.

        Those are named `NAME_scale` and `NAME_zero` by default. They are dense, with an axis for each axis that a
        group does not take whole, in this tensor's order or in `order`. A kernel that writes the tensor writes its
        scales too, unless they are `static`.
        """
        values = replace(self, dtype=quantisation.dtype, quantisation=quantisation)
        values._check_format(quantisation)
        if quantisation.group is None:
            return [values]
        group = quantisation.group_shape(len(self.shape))
        if quantisation.scales_transposed:
            order = (*range(len(group) - 2), len(group) - 1, len(group) - 2)
        axes = [axis for axis in order or range(len(group)) if group[axis] != WHOLE]
        shape = tuple(-(-self.shape[axis] // group[axis]) for axis in axes) or (1,)
        role: Role = self.role if self.written and not static else "scale"
        scales = Tensor.packed(scale or f"{self.name}_scale", quantisation.scale_dtype, shape, role)
        zeros = []
        if isinstance(quantisation.zero_point, str):
            zeros.append(Tensor.packed(zero or f"{self.name}_zero", quantisation.zero_point, shape))
        strides = dict(zip(axes, scales.strides, strict=False))
        link = Scales(
            scales.name, zeros[0].name if zeros else None, tuple(strides.get(a, 0) for a in range(len(group)))
        )
        return [replace(values, scales=link), scales, *zeros]

    def transposed(self) -> "Tensor":
        """The same memory, with the last two axes swapped."""

        def swap(values: tuple[int, ...]) -> tuple[int, ...]:
            return (*values[:-2], values[-1], values[-2])

        quantisation, scales = self.quantisation, self.scales
        if quantisation and scales:
            quantisation = replace(quantisation, group=swap(quantisation.group_shape(len(self.shape))))
            scales = scales._replace(strides=swap(scales.strides))
        return replace(
            self, shape=swap(self.shape), strides=swap(self.strides), quantisation=quantisation, scales=scales
        )

    def as_bytes(self) -> "Tensor | None":
        """A 4-bit tensor as PyTorch holds one: bytes, in lines half as long. None unless lines are whole bytes."""
        line = self.line_axis
        others = [stride for axis, stride in enumerate(self.strides) if axis != line and self.shape[axis] > 1]
        if self.strides[line] != 1 or any(count % 2 for count in (self.shape[line], *others)):
            return None
        shape = tuple(size // 2 if axis == line else size for axis, size in enumerate(self.shape))
        strides = tuple(1 if axis == line else stride // 2 for axis, stride in enumerate(self.strides))
        return Tensor(self.name, "uint8", shape, strides, self.role)

    def _check_format(self, quantisation: Quantisation) -> None:
        if self.written and (quantisation.zero_point or quantisation.packing):
            raise ValueError(f"{self.name} is written, so it can have neither a zero point nor a packing")
        if packing := quantisation.packing:
            line, (tile_lines, tile_length) = self.line_axis, packing.tile
            lines = self.shape[-1] if line == len(self.shape) - 2 else prod(self.shape[-2:-1])
            if self.span != self.elements or lines % tile_lines or self.shape[line] % tile_length:
                raise ValueError(f"{self.name} must be dense, and whole tiles of {tile_lines} x {tile_length}")
