"""What describes an atom to the tiled family."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple


class Tiling(NamedTuple):
    """A tile and how it is fed. The depth is in bytes, so that one row serves every dtype."""

    block_m: int
    block_n: int
    depth_bytes: int
    warps_m: int
    warps_n: int
    pipeline: str
    stages: int
    splits: tuple[int, ...] = (1,)
    aligned: bool = True


@dataclass(frozen=True, slots=True)
class Atom:
    name: str
    header: str
    cpp: str
    m: int
    n: int
    k: int
    lanes: int
    tilings: Sequence[Tiling]
    preamble: str = ""
    # Whether it reads shared tiles whose lines run along M or N.
    transposes: bool = True
    # Where transposing such operands takes registers, the most results that a lane can hold beside them.
    transposed_results: int | None = None
    speed: float = 1.0  # its share of the target's peak
    # Those of the pipelines on AMD's buffer loads, which read only matrices whose rows run along K.
    buffer_tilings: Sequence[Tiling] = ()
    # Whether its reads of shared memory transpose. It then serves only operands along M or N, by any loads.
    transposing_reads: bool = False
