"""4-bit weights in `fragments` order, as pipelines/packed_weights.hpp loads them."""

from dataclasses import dataclass

from ..dtypes import DTYPES
from ..instance import Trait
from ..launch import Argument, Pointer, TensorMap, ceil_div, round_up
from ..quantisation import WHOLE, Quantisation

_TILE_ROWS, _TILE_DEPTH, _TILE_BYTES = 16, 64, 512


@dataclass(frozen=True)
class PackedWeights:
    quantisation: Quantisation
    rows: int  # of a tile, or of one half of a gated tile
    block_k: int

    @property
    def _group(self) -> int:
        return self.quantisation.group_shape(2)[-1]

    @property
    def _groups(self) -> int:
        """In one step."""
        return 1 if self._group == WHOLE else max(self.block_k // self._group, 1)

    @property
    def _scale_bytes(self) -> int:
        return DTYPES[self.quantisation.scale_dtype].bytes

    @property
    def zero_points(self) -> bool:
        return isinstance(self.quantisation.zero_point, str)

    @property
    def step_bytes(self) -> int:
        """Of shared memory, for `rows` rows."""
        count = self._groups * self.rows
        zeros = round_up(count // 2, 128) if self.zero_points else 0
        return self.rows * self.block_k // 2 + round_up(count * self._scale_bytes, 128) + zeros

    @property
    def granule(self) -> int:
        """What a tile's rows, and a matrix's, must be a multiple of. TMA moves 16 bytes at least."""
        return 32 if self.zero_points else _TILE_ROWS

    def members(self) -> dict[str, Trait]:
        types = {"Weight": self.quantisation.dtype, "Scale": self.quantisation.scale_dtype}
        return {
            "Pipeline": "PackedPipeline<Traits>",
            **{name: str(DTYPES[dtype].cpp) for name, dtype in types.items()},
            "group": self._group,
            "zero_points": self.zero_points,
        }

    def maps(self, weights: str, scales: str, zeros: str, n: int, k: int, batches: int = 1) -> dict[str, Argument]:
        """For the tensors of these names, which hold that many matrices [n, k]."""
        tiles, groups = k // _TILE_DEPTH, 1 if self._group == WHOLE else ceil_div(k, self._group)
        shape = (_TILE_BYTES // 4, tiles, batches * n // _TILE_ROWS)
        box = (_TILE_BYTES // 4, self.block_k // _TILE_DEPTH, self.rows // _TILE_ROWS)

        def by_group(name: str, element_bytes: int, length: int, box_length: int) -> TensorMap:
            strides = (length * element_bytes, length * element_bytes * groups)
            return TensorMap(
                Pointer(name), element_bytes, (length, groups, batches), strides, (box_length, self._groups, 1), 0
            )

        maps: dict[str, Argument] = {
            "b_map": TensorMap(Pointer(weights), 4, shape, (_TILE_BYTES, _TILE_BYTES * tiles), box, 0),
            "scale_map": by_group(scales, self._scale_bytes, n, self.rows),
        }
        return maps | {"zero_map": by_group(zeros, 1, n // 2, self.rows // 2)} if self.zero_points else maps
