"""AMD's matrix cores: which target multiplies which dtype, and the tilings that suit them."""

from collections.abc import Iterator
from typing import NamedTuple

from ..dtypes import DTYPES
from ..targets import Target
from .tiling import Atom, Tiling


class Generation(NamedTuple):
    instruction: str
    # By dtype, the bytes of K that one atom of side 16 takes; see matrix_core.hpp.
    depth_bytes: dict[str, int]
    sides: tuple[int, ...] = (16,)


_CDNA = dict.fromkeys(("fp32", "fp16", "bf16", "int8"), 64)

GENERATIONS = {
    "cdna2": Generation("mfma", _CDNA, (16, 32)),
    "cdna3": Generation("mfma", _CDNA | {"fp8_fnuz": 64}, (16, 32)),
    # No side 32: with 64 banks its reads conflict under the swizzle that TMA and wgmma dictate.
    "cdna4": Generation("mfma", _CDNA | {"fp8": 128}),
    "rdna3": Generation("wmma", {"fp16": 32, "bf16": 32, "int8": 16}),
    "rdna4": Generation("wmma", dict.fromkeys(("fp16", "bf16", "int8", "fp8"), 32)),
}

_FEW = (1, 2, 4)
_SOME = (1, 2, 4, 8)
_MANY = (1, 2, 4, 8, 16, 64)

# Decode. Time goes to reading the weights, so steps are deep, and K is split until every unit has work.
_CDNA_SKINNY = (
    Tiling(16, 32, 512, 1, 2, "interleaved", 2, _SOME),
    Tiling(16, 64, 256, 1, 4, "interleaved", 2, _MANY),
    Tiling(16, 64, 512, 1, 4, "prefetch", 1, _SOME),
    Tiling(16, 128, 256, 1, 4, "prefetch", 1, _MANY),
    Tiling(16, 256, 128, 1, 4, "prefetch", 1, _SOME),
    Tiling(32, 32, 512, 2, 2, "interleaved", 2, _SOME),
    Tiling(32, 64, 256, 1, 4, "interleaved", 2, _SOME),
    Tiling(32, 128, 128, 1, 4, "interleaved", 2, _SOME),
    Tiling(32, 128, 256, 1, 4, "prefetch", 1, _SOME),
    Tiling(64, 32, 256, 2, 2, "interleaved", 2, _MANY),
    Tiling(64, 64, 128, 2, 2, "interleaved", 2, _SOME),
    Tiling(64, 64, 256, 2, 2, "interleaved", 2, _SOME),
    Tiling(64, 96, 128, 2, 2, "interleaved", 2, _FEW),
    Tiling(64, 128, 128, 2, 2, "interleaved", 2, _SOME),
    Tiling(64, 128, 256, 2, 2, "prefetch", 1, _FEW),
    Tiling(128, 32, 128, 4, 1, "interleaved", 2, _FEW),
    Tiling(128, 64, 128, 2, 2, "interleaved", 2, _FEW),
)

# AMD GPUs load 16 bytes from any address, so these lose only the interleaving.
_UNALIGNED = (
    Tiling(16, 64, 256, 1, 4, "prefetch", 2, _MANY, aligned=False),
    Tiling(64, 64, 128, 2, 2, "prefetch", 2, (1, 4), aligned=False),
    Tiling(128, 128, 128, 2, 4, "prefetch", 2, (1, 2), aligned=False),
)

# Widths that are no power of two fill the last wave of tiles on 104, 110, 228 or 304 units.
_CDNA_LARGE = (
    Tiling(128, 96, 128, 2, 2, "interleaved", 2, (1, 2)),
    Tiling(128, 128, 128, 2, 2, "interleaved", 2, _FEW),
    Tiling(128, 128, 128, 2, 2, "prefetch", 1, _FEW),
    Tiling(128, 160, 128, 2, 2, "prefetch", 1, (1, 2)),
    Tiling(128, 256, 128, 2, 4, "prefetch", 1, (1, 2)),
    Tiling(256, 128, 128, 4, 2, "prefetch", 1, (1, 2)),
    Tiling(256, 192, 128, 4, 2, "prefetch", 1),
    Tiling(256, 256, 128, 2, 4, "prefetch", 1),
)

# Two stages of these fit 64 KiB only with half the depth.
_CDNA_SHALLOW = (
    Tiling(128, 256, 64, 2, 2, "interleaved", 2, (1, 2)),
    Tiling(256, 128, 64, 2, 2, "interleaved", 2, (1, 2)),
    Tiling(256, 256, 64, 2, 4, "interleaved", 2),
)

_CDNA4_DEEP = (
    Tiling(128, 128, 256, 2, 2, "interleaved", 2, _FEW),
    Tiling(128, 256, 128, 2, 4, "interleaved", 2, (1, 2)),
    Tiling(256, 128, 128, 4, 2, "interleaved", 2, (1, 2)),
    Tiling(192, 256, 128, 4, 2, "interleaved", 2),
)

# Half the LDS reads a multiply, at a higher power draw.
_SIDE_32 = (
    Tiling(64, 128, 128, 2, 2, "interleaved", 2, _FEW),
    Tiling(128, 128, 128, 2, 2, "interleaved", 2, _FEW),
    Tiling(256, 128, 64, 2, 2, "interleaved", 2, (1, 2)),
    Tiling(256, 256, 64, 2, 4, "interleaved", 2),
)

# Four waves have 512 registers each. Block scales need eight, since they cannot reach the accumulation registers.
_CDNA_PHASED = (
    Tiling(128, 128, 128, 2, 2, "phased", 1, _FEW),
    Tiling(128, 256, 128, 2, 4, "phased", 1, (1, 2)),
    Tiling(256, 128, 128, 4, 2, "phased", 1, (1, 2)),
    Tiling(192, 256, 128, 2, 4, "phased", 1),
    Tiling(256, 192, 128, 2, 2, "phased", 1),
    Tiling(224, 256, 128, 1, 4, "phased", 1),
    Tiling(256, 256, 128, 2, 2, "phased", 1, (1, 2)),
)

# For gfx950's transposing reads. The phased pipeline needs sides that are whole panels of 64 rows.
_TRANSPOSING = (
    Tiling(16, 128, 256, 1, 4, "prefetch", 1, _SOME),
    Tiling(64, 64, 128, 2, 2, "interleaved", 2, _SOME),
    Tiling(64, 128, 128, 2, 2, "interleaved", 2, _FEW),
    Tiling(128, 128, 128, 2, 2, "interleaved", 2, _FEW),
    Tiling(256, 128, 128, 4, 2, "interleaved", 2, (1, 2)),
)
_TRANSPOSING_PHASED = (
    Tiling(128, 128, 128, 2, 2, "phased", 2, _FEW),
    Tiling(128, 256, 128, 2, 4, "phased", 2, (1, 2)),
    Tiling(256, 128, 128, 4, 2, "phased", 2, (1, 2)),
    Tiling(192, 256, 128, 2, 4, "phased", 1),
    Tiling(192, 256, 128, 2, 4, "phased", 2),
    Tiling(256, 256, 128, 2, 4, "phased", 2, (1, 2)),
)

# For 4-bit weights. A step is a cache line of each column, and A's bytes count for less in a wider tile.
_STREAMED = (
    Tiling(16, 64, 512, 1, 4, "streamed", 2, _SOME),
    Tiling(16, 128, 512, 1, 4, "streamed", 2, _MANY),
    Tiling(16, 256, 512, 1, 4, "streamed", 2, _MANY),
    Tiling(16, 256, 512, 1, 8, "streamed", 2, _MANY),
    Tiling(16, 256, 1024, 1, 8, "streamed", 2, _SOME),
    Tiling(32, 128, 512, 1, 4, "streamed", 2, _SOME),
    Tiling(32, 256, 512, 1, 8, "streamed", 2, _SOME),
)

# gfx950's atom for two MXFP4 operands.
_MICROSCALED = (
    Tiling(32, 128, 128, 1, 2, "phased", 2, _MANY),
    Tiling(32, 256, 128, 1, 4, "phased", 2, _SOME),
    Tiling(64, 64, 128, 1, 2, "phased", 2, _SOME),
    Tiling(64, 128, 128, 2, 2, "phased", 2, _SOME),
    Tiling(128, 128, 128, 2, 2, "phased", 2, _FEW),
    Tiling(128, 256, 128, 2, 4, "phased", 2, (1, 2)),
    Tiling(256, 128, 128, 4, 2, "phased", 2, (1, 2)),
    Tiling(192, 256, 128, 2, 4, "phased", 2),
    Tiling(256, 256, 128, 2, 2, "phased", 2),
)
MICROSCALED = Atom(
    "mfma16", "arch/atoms/microscaled.hpp", "MicroscaledCore", 16, 16, 128, 64, (), buffer_tilings=_MICROSCALED
)

# A wave of 32 lanes has 256 registers, which hold a quarter of what a CDNA wave's can.
_RDNA_SKINNY = (
    Tiling(16, 32, 256, 1, 2, "interleaved", 2, _SOME),
    Tiling(16, 64, 128, 1, 4, "interleaved", 2, _MANY),
    Tiling(16, 64, 256, 1, 4, "interleaved", 2, _MANY),
    Tiling(16, 128, 128, 1, 8, "interleaved", 2, _SOME),
    Tiling(16, 128, 256, 1, 8, "prefetch", 1, _MANY),
    Tiling(16, 256, 128, 1, 8, "prefetch", 1, _SOME),
    Tiling(32, 32, 256, 2, 2, "interleaved", 2, _SOME),
    Tiling(32, 64, 256, 2, 4, "interleaved", 2, _SOME),
    Tiling(32, 128, 128, 1, 8, "interleaved", 2, _SOME),
    Tiling(32, 128, 256, 1, 8, "prefetch", 1, _SOME),
    Tiling(64, 32, 256, 4, 2, "interleaved", 2, _MANY),
    Tiling(64, 64, 64, 2, 2, "interleaved", 2, _SOME),
    Tiling(64, 64, 128, 2, 2, "interleaved", 2, _SOME),
    Tiling(64, 96, 64, 2, 2, "interleaved", 2, _FEW),
    Tiling(64, 128, 128, 2, 4, "interleaved", 2, _SOME),
    Tiling(128, 32, 128, 4, 2, "interleaved", 2, _FEW),
    Tiling(128, 64, 128, 4, 2, "interleaved", 2, _FEW),
)

_RDNA_LARGE = (
    Tiling(64, 256, 64, 2, 4, "interleaved", 2, _FEW),
    Tiling(128, 96, 64, 4, 2, "interleaved", 2, (1, 2)),
    Tiling(128, 128, 64, 2, 4, "interleaved", 2, _FEW),
    Tiling(128, 128, 128, 4, 4, "interleaved", 2, _FEW),
    Tiling(128, 128, 128, 4, 4, "prefetch", 1, _FEW),
    Tiling(128, 128, 64, 2, 2, "prefetch", 2, (1, 2)),
    Tiling(128, 256, 64, 4, 4, "interleaved", 2, (1, 2)),
    Tiling(128, 256, 64, 2, 4, "prefetch", 2, (1, 2)),
    Tiling(256, 128, 64, 4, 2, "prefetch", 2, (1, 2)),
)


def _tilings(generation: str, side: int, dtype: str) -> tuple[Tiling, ...]:
    if side == 32:
        return _SIDE_32
    if generation == "cdna4":
        # fp8's fragments are twice as large, and do not fit beside the largest tile's results.
        largest = 256 * 192 if dtype == "fp8" else 256 * 256
        every = _CDNA_SKINNY + _UNALIGNED + _CDNA_LARGE + _CDNA4_DEEP
        return tuple(each for each in every if each.block_m * each.block_n <= largest)
    if generation.startswith("cdna"):
        return _CDNA_SKINNY + _UNALIGNED + _CDNA_LARGE + _CDNA_SHALLOW
    tilings = _RDNA_SKINNY + _RDNA_LARGE + _UNALIGNED
    if (generation, dtype) == ("rdna3", "int8"):
        # Its atom is half as deep as any other, and the reads of a deep step would not fit the registers.
        shallow = (each._replace(depth_bytes=64) if each.block_m >= 128 else each for each in tilings)
        return tuple(dict.fromkeys(shallow))
    return tilings


def _phased_tilings(generation: str, side: int, dtype: str) -> tuple[Tiling, ...]:
    if side == 32 or dtype == "fp32" or generation == "rdna3":
        return ()
    if generation == "rdna4":
        return tuple(Tiling(128, 128, 128, warps_m, 4, "phased", 1, _FEW) for warps_m in (2, 4))
    if generation != "cdna4":
        return _CDNA_PHASED
    # Loads into LDS leave the registers for eight waves on the largest tile.
    *smaller, largest = _CDNA_PHASED
    return (*_CDNA_PHASED, *(each._replace(stages=2) for each in (*smaller, largest._replace(warps_n=4))))


def _transposed_results(generation: str, dtype: str) -> int | None:
    """See Atom. Transposing an 8-bit type takes the most registers, and CDNA has the most to spare."""
    if generation.startswith("rdna"):
        return 32 if DTYPES[dtype].bytes == 1 else 64
    return 64 if DTYPES[dtype].bytes == 1 else None


def amd_atoms(target: Target, dtype: str) -> Iterator[Atom]:
    for name in target.features & GENERATIONS.keys():
        instruction, depth_bytes, sides = GENERATIONS[name]
        if dtype not in depth_bytes:
            return
        for side in sides[:1] if dtype == "fp32" else sides:
            streams = name.startswith("cdna") and side == 16 and DTYPES[dtype].bytes == 2
            yield Atom(
                name=f"{instruction}{side}",
                header="arch/atoms/matrix_core.hpp",
                cpp=f"MatrixCore<{DTYPES[dtype].cpp}, {side}>",
                m=side,
                n=side,
                k=depth_bytes[dtype] * 16 // side // DTYPES[dtype].bytes,
                lanes=target.wave_size,
                tilings=_tilings(name, side, dtype),
                transposed_results=_transposed_results(name, dtype),
                buffer_tilings=_phased_tilings(name, side, dtype) + (_STREAMED if streams else ()),
            )
        if name == "cdna4" and DTYPES[dtype].bytes == 2:
            yield Atom(
                name="mfma16tr",
                header="arch/atoms/transposing_core.hpp",
                cpp=f"TransposingCore<{DTYPES[dtype].cpp}>",
                m=16,
                n=16,
                k=32,
                lanes=target.wave_size,
                tilings=_TRANSPOSING,
                buffer_tilings=_TRANSPOSING_PHASED,
                transposing_reads=True,
            )
