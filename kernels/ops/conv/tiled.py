"""Convolution's tiled instances, for any target."""

from collections.abc import Container, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, ClassVar, Self, TypeVar

from ...families.tiled import Tiled
from ...families.tiling import Atom, Tiling
from ...kernel import Kernel
from ...launch import Argument
from ...prepass import Wrapped
from ...targets import Target
from .geometry import CHUNK
from .problem import Conv
from .stem import Stem
from .tile import ConvContraction

# For layers of a few dozen channels: block_m, block_n and bytes a step, small enough that many blocks fit a unit.
_NARROW = ((128, 16, 64), (128, 32, 64), (64, 48, 64), (64, 96, 64))
# A filter is a few tiles, and its sum runs over every pixel of the batch.
_WEIGHT_SPLITS = (1, 4, 16, 64, 256)


@dataclass(frozen=True, kw_only=True)
class TiledConv(ConvContraction, Tiled):
    entry: ClassVar[str] = "conv"

    @classmethod
    def tilings(cls, atom: Atom) -> Sequence[Tiling]:
        # GEMM's tiles for a few rows by a long K suit no convolution.
        shared = [t for t in atom.tilings if not t.aligned or (t.block_m >= 32 and t.depth_bytes <= 256)]
        if atom.n != 16 or atom.lanes == 1 or atom.transposing_reads:
            return shared
        pipeline = "async" if atom.name == "mma" else "prefetch"
        return [*shared, *(Tiling(*shape, 4, 1, pipeline, 2) for shape in _NARROW)]

    @classmethod
    def has_transposed_operand(cls, spec: Conv) -> bool:
        return spec.direction != "forward"

    @classmethod
    def space(cls, spec: Conv, target: Target, **traits: Any) -> Iterator[Self]:
        # On RDNA3 a weight gradient's unaligned loads spill, unless twice the waves share them.
        crowded = "rdna3" in target.features and spec.direction == "backward_weight"
        for kernel in super().space(spec, target, **traits):
            spills = crowded and kernel.atom.startswith("wmma") and not kernel.aligned and not kernel.broken_rule
            yield replace(kernel, warps=2 * kernel.warps) if spills else kernel

    def rules(self) -> Mapping[str, bool]:
        forward = self.direction == "forward"
        return {
            "it can transpose a gradient's operands": forward or self.transposes_operands,
            "the windows' addresses fit in RDNA's registers": not self._spills_on_rdna(forward),
            **super().rules(),
        }

    def _spills_on_rdna(self, forward: bool) -> bool:
        """A window costs several registers for each chunk that a thread fetches. The bounds are the compiler's."""
        chunks, results = self.stage_bytes // (16 * self.threads), self.block_m * self.block_n // self.threads
        if not self.atom.startswith("wmma"):
            return False
        if chunks == 8 and "rdna3" in self.target.features and not forward:
            return results >= 64 or (self.spec.dims == 3 and not self.aligned)
        return chunks > 8

    def arguments(self, problem: Conv) -> Mapping[str, Argument]:
        return {**super().arguments(problem), **self.prepass.arguments(self, problem)}

    def limit(self, problem: Conv) -> str | None:
        geometry = self.geometry(problem)
        if self.aligned and (geometry.c % CHUNK or (geometry.k % CHUNK and self.direction != "forward")):
            return f"it needs a group's channels to be a multiple of {CHUNK}"
        return super().limit(problem)


TiledVariant = TypeVar("TiledVariant", TiledConv, Wrapped)


def one_of_each_shape(kernels: Iterable[TiledVariant], widths: Container[int]) -> list[TiledVariant]:
    """For a variant that few layers need: unsplit tiles of 64 rows or more, each on the best atom that has it."""
    shapes: dict[tuple[int, int, bool], TiledVariant] = {}
    for kernel in kernels:
        if kernel.block_m >= 64 and kernel.block_n in widths and kernel.split_k == 1 and not kernel.broken_rule:
            shapes.setdefault((kernel.block_m, kernel.block_n, kernel.aligned), kernel)
    return list(shapes.values())


def tiled_convs(spec: Conv, target: Target) -> Iterator[Kernel]:
    for kernel in TiledConv.space(spec, target):
        if spec.direction == "backward_weight":
            splits = [replace(kernel, split_k=split_k) for split_k in _WEIGHT_SPLITS] if kernel.split_k == 1 else []
        else:
            splits = [kernel] if kernel.split_k <= 8 else []
        yield from splits
        if not kernel.aligned and kernel.split_k == 1:
            yield from map(Stem().wrap, splits)
