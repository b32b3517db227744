"""Architectures that code is compiled for. A new one is a row here."""

from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

from .errors import FieldError

KIB = 1 << 10
MIB = 1 << 20

Platform = Literal["hip", "cuda", "host"]


class Unit(NamedTuple):
    """One compute unit: a CDNA compute unit, an RDNA workgroup processor or an NVIDIA multiprocessor."""

    registers: int  # that a lane has in each of the unit's four SIMDs
    register_granule: int
    waves: int  # in each SIMD
    blocks: int
    shared_bytes: int
    reserved_bytes: int = 0  # of shared memory, for each block
    # Rough peak rates, from the vendors' figures. They order candidates until there is data.
    flops_per_us: float = 1.2e6  # on 16-bit operands
    load_bytes_per_us: float = 1e5  # from the last-level cache
    memory_bytes_per_us: float = 2e4  # its share of the memory's bandwidth
    step_us: float = 0.3  # the latency of one step along K that nothing hides
    # By cluster size, the share of the units that clusters of one block a unit can fill. Sizes 1 and 2 fill all.
    cluster_reach: tuple[float, ...] = ()


@dataclass(frozen=True, slots=True)
class Target:
    arch: str
    platform: Platform
    compiler_arch: str
    wave_size: int
    shared_bytes: int  # most that one block may use
    cache_bytes: int  # the largest last-level cache sold with it, which drivers under-report on AMD
    unit: Unit
    features: frozenset[str] = frozenset()

    def __hash__(self) -> int:
        return hash(self.arch)


_GCN = Unit(256, 4, 10, 16, 64 * KIB)
_CDNA = Unit(512, 8, 8, 16, 64 * KIB)
_RDNA = Unit(1024, 16, 16, 32, 128 * KIB)
_LARGE_RDNA = Unit(1536, 24, 16, 32, 128 * KIB)
_TURING = Unit(512, 8, 8, 16, 64 * KIB)
_SMALL_SM = Unit(512, 8, 12, 16, 100 * KIB, KIB, flops_per_us=2e6)
_LARGE_SM = Unit(512, 8, 16, 32, 228 * KIB, KIB, flops_per_us=2e6)
_H100_REACH = tuple(units / 132 for units in (132, 132, 117, 120, 110, 102, 102, 120))
_CORE = Unit(32, 1, 1, 1, 256 * KIB, flops_per_us=4e4, load_bytes_per_us=4e4, memory_bytes_per_us=5e3, step_us=0.02)


def _hip(arch: str, wave_size: int, cache_mib: int, unit: Unit, *features: str, **rates: Any) -> Target:
    unit = unit._replace(**rates)
    # A workgroup processor has the LDS of two compute units, and a block gets one's.
    shared_bytes = unit.shared_bytes // (2 if wave_size == 32 else 1)
    return Target(arch, "hip", arch, wave_size, shared_bytes, cache_mib * MIB, unit, frozenset(features))


def _cuda(arch: str, cache_mib: int, unit: Unit, *features: str, **rates: Any) -> Target:
    unit = unit._replace(**rates)
    compiler_arch = f"sm_{arch[2:]}{'a' if 'wgmma' in features else ''}"
    shared_bytes = unit.shared_bytes - unit.reserved_bytes
    return Target(arch, "cuda", compiler_arch, 32, shared_bytes, cache_mib * MIB, unit, frozenset(features))


def _host(arch: str, compiler_arch: str) -> Target:
    # A host block is one thread, whose "wave" is its SIMD unit. The runtime reads the real cache size.
    return Target(arch, "host", compiler_arch, 1, _CORE.shared_bytes, 32 * MIB, _CORE)


TARGETS: dict[str, Target] = {
    target.arch: target
    for target in (
        _hip("gfx900", 64, 4, _GCN),
        _hip("gfx906", 64, 4, _GCN),
        _hip("gfx908", 64, 8, _GCN),
        _hip("gfx90a", 64, 8, _CDNA, "cdna2", flops_per_us=1.7e6),
        _hip("gfx942", 64, 256, _CDNA, "cdna3", "chiplets", flops_per_us=4e6),
        _hip("gfx950", 64, 256, _CDNA, "cdna4", "chiplets", flops_per_us=9e6, shared_bytes=160 * KIB),
        _hip("gfx90c", 64, 4, _GCN),
        _hip("gfx1030", 32, 128, _RDNA),
        _hip("gfx1031", 32, 96, _RDNA),
        _hip("gfx1032", 32, 32, _RDNA),
        _hip("gfx1035", 32, 4, _RDNA),
        _hip("gfx1036", 32, 4, _RDNA),
        _hip("gfx1100", 32, 96, _LARGE_RDNA, "rdna3"),
        _hip("gfx1101", 32, 64, _LARGE_RDNA, "rdna3"),
        _hip("gfx1102", 32, 32, _RDNA, "rdna3"),
        _hip("gfx1103", 32, 4, _RDNA, "rdna3"),
        _hip("gfx1150", 32, 32, _RDNA, "rdna3"),
        _hip("gfx1151", 32, 32, _LARGE_RDNA, "rdna3"),
        _hip("gfx1152", 32, 4, _RDNA, "rdna3"),
        _hip("gfx1153", 32, 4, _RDNA, "rdna3"),
        _hip("gfx1200", 32, 32, _LARGE_RDNA, "rdna4", flops_per_us=3e6),
        _hip("gfx1201", 32, 64, _LARGE_RDNA, "rdna4", flops_per_us=3e6),
        _hip("gfx1250", 32, 256, _RDNA),
        _cuda("sm75", 6, _TURING),
        _cuda("sm80", 40, _LARGE_SM, "mma_sync", shared_bytes=164 * KIB),
        _cuda("sm86", 6, _SMALL_SM, "mma_sync"),
        _cuda("sm87", 4, _SMALL_SM, "mma_sync", shared_bytes=164 * KIB),
        _cuda("sm89", 96, _SMALL_SM, "mma_sync", "mma_fp8"),
        _cuda("sm90", 60, _LARGE_SM, "mma_sync", "wgmma", flops_per_us=6e6, cluster_reach=_H100_REACH),
        _cuda("sm100", 126, _LARGE_SM, "mma_sync"),
        _cuda("sm103", 126, _LARGE_SM, "mma_sync"),
        _cuda("sm110", 32, _SMALL_SM, "mma_sync", shared_bytes=228 * KIB),
        _cuda("sm120", 128, _SMALL_SM, "mma_sync", "mma_fp8"),
        _cuda("sm121", 24, _SMALL_SM, "mma_sync", "mma_fp8"),
        _host("x86v3", "x86-64-v3"),
        _host("x86v4", "x86-64-v4"),
        _host("arm64", "armv8-a"),
    )
}

# By device: the vendors' dense 16-bit TFLOP/s, which 8-bit operands double, and memory TB/s.
PUBLISHED = {
    "gfx942-304-mi300x": (1307, 5.3),
    "gfx942-304-mi325x": (1307, 6.0),
    "gfx950-256-mi355x": (2500, 8.0),
    "sm90-132-h100": (989, 3.35),
    "sm90-132-h200": (989, 4.8),
}


def find_target(arch: str, field: str = "target") -> Target:
    if arch not in TARGETS:
        raise FieldError(field, f"unknown architecture {arch[:40]!r}; known: {', '.join(TARGETS)}")
    return TARGETS[arch]
