"""Convolution as an implicit GEMM on any target, and its reference."""

from collections.abc import Container, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import ClassVar, TypeVar, get_args

from ..device import Device
from ..dtypes import DTYPES
from ..instance import Trait
from ..kernel import trait
from ..launch import WORKSPACE, Argument, Pointer, Step, ceil_div, round_up
from ..ops.conv import Conv, Direction
from ..targets import Target
from .conv_geometry import CHUNK, MAX_COUNT, Geometry, Rows, divisor, is_depthwise, range_limit, repack
from .reference import Reference
from .tiled import MAX_WORKSPACE_BYTES, Contraction, Tiled
from .tiling import Atom, Tiling

# Wider pixels are read well enough where they lie.
STEM_CHANNELS = 24
REPACK_CHUNKS = 256
# For layers of a few dozen channels: block_m, block_n and bytes a step, small enough that many blocks fit a unit.
_NARROW = ((128, 16, 64), (128, 32, 64), (64, 48, 64), (64, 96, 64))
# A filter is a few tiles, and its sum runs over every pixel of the batch.
_WEIGHT_SPLITS = (1, 4, 16, 64, 256)


def direction_member(direction: Direction, dims: int) -> dict[str, Trait]:
    return {"direction": get_args(Direction).index(direction), "dims": dims}


@dataclass(frozen=True, kw_only=True)
class ConvContraction(Contraction):
    """The arguments of conv/tile.hpp, and the steps of conv/repack.hpp around the family's own."""

    stem: bool = trait("stem", default=False)  # for few channels: first copies x with its padding into the workspace

    @property
    def direction(self) -> Direction:
        """Of the contraction, which need not be the problem's."""
        direction: Direction = self.spec.direction
        return direction

    @property
    def granule(self) -> int:
        """What each tap's channels are padded to a multiple of."""
        return CHUNK

    @property
    def tile_rows(self) -> int:
        return self.block_m

    def stem_layout(self, problem: Conv) -> tuple[int, int]:
        """The channels of a pixel in the copy of x, and what a filter row is padded to a multiple of."""
        return problem.c, 1

    def geometry(self, problem: Conv) -> Geometry:
        geometry = Geometry.of(problem)
        return geometry.folded(*self.stem_layout(problem)) if self.stem else geometry

    def _padded(self, geometry: Geometry) -> int:
        if self.direction == "backward_weight":
            return geometry.c if geometry.c % self.granule == 0 else round_up(geometry.c, self.block_n)
        return round_up(geometry.c if self.direction == "forward" else geometry.k, self.granule)

    def _grid(self, geometry: Geometry) -> tuple[int, int]:
        if self.direction == "backward_weight":
            rows, columns = geometry.k, geometry.taps * self._padded(geometry)
        else:
            rows, columns = geometry.pixels, geometry.k if self.direction == "forward" else geometry.c
        return ceil_div(rows, self.tile_rows), ceil_div(columns, self.block_n)

    def tiles(self, problem: Conv) -> int:
        geometry = self.geometry(problem)
        down, across = self._grid(geometry)
        return problem.groups * geometry.phases * down * across

    def _copies(self, problem: Conv) -> tuple[Rows, Rows, int]:
        """Where a stem keeps x and w, after the family's own workspace, and where they end."""
        geometry, (channels, granule) = self.geometry(problem), self.stem_layout(problem)
        x = Rows(Pointer(WORKSPACE, super().workspace(problem)), geometry.sweeps[0].size * geometry.x_pitch, channels)
        end = x.pointer.offset_bytes + round_up(2 * problem.in_pixels // problem.w * x.length, 256)
        if granule == 1:
            return x, Rows(Pointer("w"), geometry.c, channels), end
        return x, Rows(Pointer(WORKSPACE, end), geometry.c, channels), end + 2 * problem.k * geometry.taps * geometry.c

    def pointers(self, problem: Conv) -> dict[str, Pointer]:
        pointers = {name: Pointer(name) for name in "xwy"}
        if self.stem:
            x, w, _ = self._copies(problem)
            pointers |= {"x": x.pointer, "w": w.pointer}
        return pointers

    def workspace(self, problem: Conv) -> int:
        return self._copies(problem)[2] if self.stem else super().workspace(problem)

    def limit(self, problem: Conv) -> str | None:
        if problem.groups > 1 and is_depthwise(problem):
            return "a depthwise layer would use one column of its tile"
        if self.stem:
            if problem.c > STEM_CHANNELS or problem.groups > 1 or problem.dilation_w > 1:
                return f"it is for at most {STEM_CHANNELS} channels, one group and no dilation along the width"
            if max(self.workspace(problem), 2 * problem.in_pixels * problem.c) > MAX_WORKSPACE_BYTES:
                return "the padded copy of x would take over 1 GiB of workspace"
        geometry = self.geometry(problem)
        if max(geometry.taps * max(self._padded(geometry), geometry.c), self.tiles(problem)) > MAX_COUNT:
            return "it counts tiles and the elements of a filter in 31 bits"
        return range_limit(problem) or super().limit(problem)

    def headers(self) -> Sequence[str]:
        return [*super().headers(), *(["conv/repack.hpp"] if self.stem else [])]  # type: ignore[safe-super]

    @property
    def repack_threads(self) -> int:
        return 1 if self.target.platform == "host" else REPACK_CHUNKS

    @property
    def many_parts(self) -> bool:
        """Whether its second kernel is that of conv/reduce.hpp."""
        return self.direction == "backward_weight"

    def reduce_rows(self, threads: int) -> int:
        return max(self.block_m // 64, 1) if self.many_parts else super().reduce_rows(threads)

    def reduce_bytes(self, threads: int) -> int:
        return max(16 * threads, 4 * self.reduce_rows(threads) * self.block_n)

    def members(self) -> Mapping[str, Trait]:
        sizes = {"repack_threads": self.repack_threads, "repack_chunks": REPACK_CHUNKS}
        return {**super().members(), **direction_member(self.direction, self.spec.dims), **sizes}

    def arguments(self, problem: Conv) -> Mapping[str, Argument]:
        geometry = self.geometry(problem)
        down, across = self._grid(geometry)
        return {
            **self.pointers(problem),
            **geometry.arguments(),
            **divisor("padded", self._padded(geometry)),
            **divisor("tiles_m", down),
            **divisor("tiles_n", across),
            "tiles": self.tiles(problem),
            "c": geometry.c,
            "k": geometry.k,
            "x_pitch": geometry.x_pitch,
            "w_pitch": geometry.taps * geometry.c,
            "y_pitch": geometry.k * problem.groups,
        }

    def contraction_steps(self, problem: Conv, device: Device) -> list[Step]:
        main, *rest = super().steps(problem, device)  # type: ignore[safe-super]
        if self.many_parts:
            rest = [replace(step, shared_bytes=self.reduce_bytes(step.threads)) for step in rest]
        return [main, *rest]

    def steps(self, problem: Conv, device: Device) -> Sequence[Step]:
        steps = self.contraction_steps(problem, device)
        if not self.stem:
            return steps

        def step(entry: str, blocks: int, arguments: Mapping[str, Argument]) -> Step:
            return Step(entry, (blocks, 1, 1), self.repack_threads, arguments)

        x, w, _ = self._copies(problem)
        x_rows, w_rows = problem.in_pixels // problem.w, problem.k * problem.taps // problem.filter_w
        given_x = Rows(Pointer("x"), problem.w * problem.c, problem.c)
        given_w = Rows(Pointer("w"), problem.filter_w * problem.c, problem.c)
        x_blocks = ceil_div(x_rows * x.length, CHUNK * REPACK_CHUNKS)
        w_blocks = ceil_div(w_rows * w.length, CHUNK * REPACK_CHUNKS) if w != given_w else 0
        packing = repack("x", x_rows, given_x, x, problem.pad_w) | repack("w", w_rows, given_w, w)
        forward = problem.direction == "forward"
        if not forward and w_blocks:
            steps.append(step("conv_unpack", w_blocks, repack("w", w_rows, w, given_w)))
        return self.after(step("conv_pack", x_blocks + forward * w_blocks, packing | {"x_blocks": x_blocks}), steps)

    def after(self, first: Step, steps: Sequence[Step]) -> list[Step]:
        return [first, *(replace(step, overlap="wgmma" in self.target.features) for step in steps)]

    def legal(self) -> bool:
        # A gradient that is unpacked afterwards has no place for an epilogue.
        suits_stem = self.spec.direction == "forward" or (
            self.spec.direction == "backward_weight" and not self.fused.stages
        )
        return (suits_stem or not self.stem) and bool(super().legal())  # type: ignore[misc]


@dataclass(frozen=True, kw_only=True)
class TiledConv(ConvContraction, Tiled):
    entry: ClassVar[str] = "conv"

    @classmethod
    def tilings(cls, atom: Atom) -> Sequence[Tiling]:
        # GEMM's tiles for a few rows by a long K suit no convolution.
        shared = [t for t in atom.tilings if not t.aligned or (t.block_m >= 32 and t.depth_bytes <= 256)]
        if atom.n != 16 or atom.lanes == 1:
            return shared
        pipeline = "async" if atom.name == "mma" else "prefetch"
        return [*shared, *(Tiling(*shape, 4, 1, pipeline, 2) for shape in _NARROW)]

    def legal(self) -> bool:
        forward = self.direction == "forward"
        return (forward or self.turns_operands) and not self._spills_on_rdna(forward) and super().legal()

    def _spills_on_rdna(self, forward: bool) -> bool:
        """A window costs several registers for each chunk that a thread fetches. The bounds are the compiler's."""
        chunks, results = self.stage_bytes // (16 * self.threads), self.block_m * self.block_n // self.threads
        if not self.atom.startswith("wmma"):
            return False
        if chunks == 8 and "rdna3" in self.target.features and not forward:
            return results >= 64 or (self.spec.dims == 3 and not self.aligned)
        return chunks > 8

    def limit(self, problem: Conv) -> str | None:
        geometry = self.geometry(problem)
        if self.aligned and (geometry.c % CHUNK or (geometry.k % CHUNK and self.direction != "forward")):
            return f"it needs a group's channels to be a multiple of {CHUNK}"
        return super().limit(problem)


TiledVariant = TypeVar("TiledVariant", bound=TiledConv)


def one_of_each_shape(kernels: Iterable[TiledVariant], widths: Container[int]) -> list[TiledVariant]:
    """For a variant that few layers need: unsplit tiles of 64 rows or more, each on the best atom that has it."""
    shapes: dict[tuple[int, int, bool], TiledVariant] = {}
    for kernel in kernels:
        if kernel.block_m >= 64 and kernel.block_n in widths and kernel.split_k == 1:
            shapes.setdefault((kernel.block_m, kernel.block_n, kernel.aligned), kernel)
    return list(shapes.values())


def tiled_convs(spec: Conv, target: Target) -> Iterator[TiledConv]:
    for kernel in TiledConv.space(spec, target):
        variants = [kernel] if kernel.aligned else [kernel, replace(kernel, stem=True)]
        for variant in filter(TiledConv.legal, variants):
            if spec.direction != "backward_weight":
                yield from [variant] if variant.split_k <= (1 if variant.stem else 8) else []
            elif variant.split_k == 1:
                yield from (replace(variant, split_k=split_k) for split_k in _WEIGHT_SPLITS)


@dataclass(frozen=True, kw_only=True)
class ConvReference(Reference):
    @property
    def shares(self) -> int:
        return 16 if self.spec.direction == "backward_weight" and self.target.platform != "host" else 1

    @property
    def threads(self) -> int:
        return max(super().threads, 16 * self.shares) if self.shares > 1 else super().threads

    def headers(self) -> Sequence[str]:
        return ["conv_reference.hpp"]

    def preamble(self) -> str:
        return str(self.spec.fused.source(exact=True))

    def members(self) -> Mapping[str, Trait]:
        types = {"T": str(DTYPES[self.spec.dtype].cpp), "Fused": "tile::Fused"}
        direction = direction_member(self.spec.direction, self.spec.dims)
        return {**super().members(), **direction, **types, "shares": self.shares}

    def steps(self, problem: Conv, device: Device) -> Sequence[Step]:
        output = problem.tensors()[-1]
        sizes: dict[str, Argument] = {
            f"{field}_{name}": value
            for name, axis in zip("dhw", problem.axes, strict=True)
            for field, value in {**axis._asdict(), "out": axis.out}.items()
        }
        sizes |= {name: getattr(problem, name) for name in ("n", "c", "k", "groups")}
        sizes |= {"elements": output.elements, "columns": output.shape[-1], "depth": problem.extents.k}
        # The definition names all three tensors, though it never reads the one that it computes.
        sizes |= dict.fromkeys((output.name, "expected"), Pointer(f"{output.name}_expected"))
        step = self.step("conv_reference", problem, output.elements * self.shares, sizes)
        return [replace(step, shared_bytes=8 * self.threads)]
