"""The atoms that a target has for a dtype, each with the tilings that suit it."""

from collections.abc import Iterator
from functools import cache

from ..dtypes import DTYPES
from ..targets import Target
from .amd import amd_atoms
from .tiling import Atom, Tiling
from .wgmma import WGMMA_DTYPES, wgmma_source

_SPLITS = (1, 2, 4, 8)
_LONG_SPLITS = (1, 2, 4, 8, 16, 64)

_MMA_SYNC = (
    Tiling(16, 32, 512, 1, 2, "async", 4, _SPLITS),
    Tiling(16, 64, 256, 1, 4, "async", 5, _LONG_SPLITS),
    Tiling(16, 128, 128, 1, 4, "async", 5, _SPLITS),
    Tiling(32, 32, 256, 2, 2, "async", 5, _SPLITS),
    Tiling(32, 64, 256, 1, 4, "async", 4, _SPLITS),
    Tiling(32, 128, 128, 1, 4, "async", 4, _SPLITS),
    Tiling(64, 16, 256, 4, 1, "async", 4, _LONG_SPLITS),
    Tiling(64, 32, 256, 2, 2, "async", 4, _SPLITS),
    Tiling(64, 64, 128, 2, 2, "async", 5, _SPLITS),
    Tiling(64, 128, 128, 2, 2, "async", 4, _SPLITS),
    Tiling(128, 64, 128, 2, 2, "async", 4, (1, 2, 4)),
    Tiling(128, 128, 64, 2, 2, "async", 4, (1, 2, 4)),
    Tiling(128, 128, 128, 2, 2, "async", 3, (1, 2, 4)),
    Tiling(128, 256, 64, 2, 4, "async", 4, (1, 2)),
    Tiling(128, 256, 128, 2, 4, "async", 3, (1, 2)),
    Tiling(256, 128, 128, 4, 2, "async", 3, (1, 2)),
    Tiling(16, 32, 256, 1, 2, "prefetch", 2, (4, 8, 16), aligned=False),
    Tiling(16, 64, 256, 1, 4, "prefetch", 2, _LONG_SPLITS, aligned=False),
    Tiling(64, 64, 128, 2, 2, "prefetch", 2, (1, 4), aligned=False),
    Tiling(128, 128, 64, 2, 4, "prefetch", 2, aligned=False),
)

# Hopper's own family is faster wherever TMA can reach the operands. These serve the views that it cannot.
_WGMMA = {
    64: (
        Tiling(64, 64, 128, 1, 1, "async", 4, _SPLITS),
        Tiling(128, 64, 128, 2, 1, "async", 4, (1, 2)),
        Tiling(64, 64, 128, 1, 1, "prefetch", 2, (1, 4), aligned=False),
    ),
    128: (
        Tiling(64, 128, 128, 1, 1, "async", 4, (1, 2, 4)),
        Tiling(128, 128, 128, 2, 1, "async", 3, (1, 2)),
        Tiling(128, 128, 128, 2, 1, "prefetch", 2, aligned=False),
    ),
}


def _fma(target: Target, cpp: str, size: int) -> Atom:
    warps_m = 128 // target.wave_size
    tilings = (
        Tiling(16, 64, 32 * size, warps_m // 2, 2, "prefetch", 2, (1, 4, 16)),
        Tiling(64, 64, 16 * size, warps_m, 2, "prefetch", 2, (1, 4)),
        Tiling(128, 128, 16 * size, warps_m, 2, "prefetch", 2),
        Tiling(64, 64, 16 * size, warps_m, 2, "prefetch", 2, aligned=False),
    )
    lanes, speed = target.wave_size, 0.06 if target.features else 1.0
    return Atom("fma", "arch/atoms/fma.hpp", f"Fma<{cpp}, {lanes}>", lanes // 8, 8, 4, lanes, tilings, speed=speed)


def _simd(target: Target, cpp: str, size: int) -> Iterator[Atom]:
    # As many results as leave a few registers free: AVX-512 has 32 of 16 lanes, the others 16 or 32 narrower ones.
    m, n = (8, 32) if target.arch == "x86v4" else (4, 16)
    shapes = {
        (m, n): (
            Tiling(16, 64, 128 * size, 1, 1, "direct", 1, (1, 4), aligned=False),
            Tiling(64, 64, 64 * size, 1, 1, "direct", 1, aligned=False),
            Tiling(128, 128, 64 * size, 1, 1, "direct", 1, aligned=False),
        ),
    }
    for (rows, columns), tilings in shapes.items():
        yield Atom("simd", "arch/atoms/simd.hpp", f"Simd<{cpp}, {rows}, {columns}, 64>", rows, columns, 64, 1, tilings)


def _nvidia(target: Target, dtype: str, cpp: str, size: int) -> Iterator[Atom]:
    # Hopper has no fp8 mma.sync of its own; the assembler converts to fp16, which still beats plain FMA.
    fp8 = dtype == "fp8" and target.features & {"mma_fp8", "wgmma"}
    if "mma_sync" in target.features and (fp8 or dtype in ("fp16", "bf16", "fp32", "int8")):
        # Splitting fp32 into three products takes registers that the largest tiles do not leave.
        tilings = [t for t in _MMA_SYNC if dtype != "fp32" or t.block_m * t.block_n <= 128 * 64 or not t.aligned]
        speed = 0.6 if "wgmma" in target.features else 1.0
        yield Atom("mma", "arch/atoms/mma_sync.hpp", f"MmaSync<{cpp}>", 16, 16, 32 // size, 32, tilings, speed=speed)
    # Not fp8: wgmma keeps too few bits over a long K, unless the sums are moved out as Hopper's own family does.
    if "wgmma" in target.features and dtype in WGMMA_DTYPES and dtype != "fp8":
        for n, wide in _WGMMA.items():
            source = wgmma_source(dtype, n)
            yield Atom(
                f"wgmma{n}",
                "arch/atoms/wgmma.hpp",
                f"Wgmma<{cpp}, {n}>",
                64,
                n,
                32 // size,
                128,
                wide,
                source,
                size == 2,
            )


@cache
def find_atoms(target: Target, dtype: str) -> dict[str, Atom]:
    """By name, the matrix cores first. Empty for a dtype that we have no kernels for."""
    cpp, size = DTYPES[dtype].cpp, DTYPES[dtype].bytes
    if cpp is None or dtype not in ("fp32", "fp16", "bf16", "fp8", "fp8_fnuz", "int8"):
        return {}
    if target.platform == "host":
        atoms = list(_simd(target, cpp, size))
    else:
        atoms = [*amd_atoms(target, dtype), *_nvidia(target, dtype, cpp, size), _fma(target, cpp, size)]
    return {atom.name: atom for atom in atoms}
