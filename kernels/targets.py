"""Architectures that code is compiled for. A new one is a row here."""

from dataclasses import dataclass
from typing import Literal

from .errors import FieldError

KIB = 1 << 10
MIB = 1 << 20

Platform = Literal["hip", "cuda", "host"]


@dataclass(frozen=True, slots=True)
class Target:
    arch: str
    platform: Platform
    compiler_arch: str
    wave_size: int
    shared_bytes: int  # most that one block may use
    cache_bytes: int  # the largest last-level cache sold with it, which drivers under-report on AMD
    features: frozenset[str] = frozenset()

    def __hash__(self) -> int:
        return hash(self.arch)


def _hip(arch: str, wave_size: int, cache_mib: int, *features: str, shared_kib: int = 64) -> Target:
    return Target(arch, "hip", arch, wave_size, shared_kib * KIB, cache_mib * MIB, frozenset(features))


def _cuda(arch: str, shared_kib: int, cache_mib: int, *features: str) -> Target:
    suffix = "a" if "wgmma" in features else ""
    return Target(arch, "cuda", f"sm_{arch[2:]}{suffix}", 32, shared_kib * KIB, cache_mib * MIB, frozenset(features))


def _host(arch: str, compiler_arch: str) -> Target:
    # A host block is one thread, whose "wave" is its SIMD unit. The runtime reads the real cache size.
    return Target(arch, "host", compiler_arch, 1, 256 * KIB, 32 * MIB)


TARGETS: dict[str, Target] = {
    target.arch: target
    for target in (
        _hip("gfx900", 64, 4),
        _hip("gfx906", 64, 4),
        _hip("gfx908", 64, 8),
        _hip("gfx90a", 64, 8, "cdna2"),
        _hip("gfx942", 64, 256, "cdna3", "chiplets"),
        _hip("gfx950", 64, 256, "cdna4", "chiplets", shared_kib=160),
        _hip("gfx90c", 64, 4),
        _hip("gfx1030", 32, 128),
        _hip("gfx1031", 32, 96),
        _hip("gfx1032", 32, 32),
        _hip("gfx1035", 32, 4),
        _hip("gfx1036", 32, 4),
        _hip("gfx1100", 32, 96, "rdna3"),
        _hip("gfx1101", 32, 64, "rdna3"),
        _hip("gfx1102", 32, 32, "rdna3"),
        _hip("gfx1103", 32, 4, "rdna3"),
        _hip("gfx1150", 32, 32, "rdna3"),
        _hip("gfx1151", 32, 32, "rdna3"),
        _hip("gfx1200", 32, 32, "rdna4"),
        _hip("gfx1201", 32, 64, "rdna4"),
        _hip("gfx1250", 32, 256),
        _cuda("sm75", 64, 6),
        _cuda("sm80", 163, 40, "mma_sync"),
        _cuda("sm86", 99, 6, "mma_sync"),
        _cuda("sm89", 99, 96, "mma_sync", "mma_fp8"),
        _cuda("sm90", 227, 60, "mma_sync", "wgmma"),
        _cuda("sm100", 227, 126, "mma_sync"),
        _cuda("sm103", 227, 126, "mma_sync"),
        _cuda("sm120", 99, 128, "mma_sync", "mma_fp8"),
        _host("x86v3", "x86-64-v3"),
        _host("x86v4", "x86-64-v4"),
        _host("arm64", "armv8-a"),
    )
}


def find_target(arch: str, field: str = "target") -> Target:
    if arch not in TARGETS:
        raise FieldError(field, f"unknown architecture {arch[:40]!r}; known: {', '.join(TARGETS)}")
    return TARGETS[arch]
