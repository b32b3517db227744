"""An operand's format: its element type, the groups that share a scale, zero points, and its order in memory."""

from dataclasses import dataclass
from math import prod

WHOLE = 0  # in a group's shape: all of that axis


@dataclass(frozen=True, slots=True)
class Packing:
    """A reordering of a dense matrix, such as weights that are shuffled to match a matrix core's registers.

    The matrix is taken as it would lie in memory unpacked, as lines of adjacent elements, and is cut into tiles.
    Tiles follow each other along the lines. Each holds `tile.reshape(*lines, *along).transpose(order)`.
    AWQ's order of eight nibbles, 0 2 4 6 1 3 5 7, is `Packing("awq", (1,), (4, 2), (0, 2, 1))`.
    """

    name: str
    lines: tuple[int, ...]  # the factors of a tile's count of lines
    along: tuple[int, ...]  # the factors of its length
    order: tuple[int, ...]

    def __post_init__(self) -> None:
        if sorted(self.order) != list(range(len(self.lines) + len(self.along))):
            raise ValueError(f"the order of the packing {self.name} must name each of its factors once")

    @property
    def tile(self) -> tuple[int, int]:
        return prod(self.lines), prod(self.along)

    def rearrangement(self, lines: int, length: int) -> tuple[tuple[int, ...], tuple[int, ...]]:
        """A shape and an order of axes, such that `matrix.reshape(shape).permute(order)` is the packed matrix."""
        tile_lines, tile_length = self.tile
        shape = (lines // tile_lines, *self.lines, length // tile_length, *self.along)
        across = 1 + len(self.lines)
        return shape, (0, across, *(factor + (1 if factor < len(self.lines) else 2) for factor in self.order))

    def offset_source(self) -> str:
        """C++ for the packed position of element `along` of line `line`, where lines are `ld` elements long."""
        tile_lines, tile_length = self.tile
        digits = [
            (f"{index} / {prod(factors[at + 1 :])} % {size}", size)
            for index, factors in (("line", self.lines), ("along", self.along))
            for at, size in enumerate(factors)
        ]
        offset = f"line / {tile_lines} * (ld / {tile_length}) + along / {tile_length}"
        for digit, size in (digits[factor] for factor in self.order):
            offset = f"({offset}) * {size} + {digit}"
        return offset


@dataclass(frozen=True, slots=True)
class Quantisation:
    """An element stands for (stored - zero point) * scale. `Tensor.quantised` gives the tensors that hold these.

    Two 4-bit elements share a byte, the earlier in its low half.
    """

    dtype: str
    # The elements that share a scale, along each of the last axes. Earlier axes count as 1. None: there is no scale.
    # For weights [N, K], (1, 128) is GPTQ's groups, (128, 128) DeepSeek's blocks, and (1, WHOLE) a scale a channel.
    group: tuple[int, ...] | None = None
    scale_dtype: str = "fp32"
    # The dtype of a tensor with a zero point for each scale, or one zero point for all, as 8 for symmetric uint4.
    zero_point: str | int = 0
    packing: Packing | None = None
    scales_transposed: bool = False  # the scales and zero points of a matrix have its two axes the other way round

    def __post_init__(self) -> None:
        if self.group is None and isinstance(self.zero_point, str):
            raise ValueError("a tensor of zero points needs the shape of a group")

    def group_shape(self, rank: int) -> tuple[int, ...]:
        """The group along every axis of a tensor."""
        return (WHOLE,) * rank if self.group is None else (1,) * (rank - len(self.group)) + self.group
