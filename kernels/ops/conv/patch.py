"""Forward instances for the usual stems; see patch.hpp."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import ClassVar

from ...arithmetic import minimum
from ...cost_hints import CostHints
from ...device import Device
from ...families.atoms import find_atoms
from ...families.tiled import Contraction
from ...families.tiling import Atom
from ...instance import Trait
from ...kernel import trait
from ...launch import Argument, Pointer, Step, ceil_div, round_up
from ...targets import Target
from .geometry import MAX_COORDINATE, divisor, range_limit
from .problem import STEM_FILTERS, Conv

_CHANNELS = 3
_ACROSS = 8  # output pixels in a row of a patch
_MAX_GRID_Y = 65535


@dataclass(frozen=True, kw_only=True)
class Patch(Contraction):
    family: ClassVar[str] = "patch"
    entry: ClassVar[str] = "conv_patch"

    atom: str = trait("{}")
    filter: int = trait("f{}")  # its height, and its greatest width
    stride: int = trait("u{}")  # down the image
    blocks: int = trait("b{}", compiled=False)  # a compute unit

    @property
    def _atom(self) -> Atom:
        return find_atoms(self.target, self.dtype)[self.atom]

    @property
    def threads(self) -> int:
        return self.warps * self.target.wave_size

    @property
    def shared_bytes(self) -> int:
        lines = (self.block_m // _ACROSS - 1) * self.stride + self.filter
        patch_bytes = 2 * lines * _ACROSS * self.block_k // self.filter
        slab_bytes = 4 * self.threads // self._atom.lanes * self._atom.m * self.block_n
        return 2 * self.block_n * self.block_k + max(patch_bytes, slab_bytes)

    @property
    def cost_hints(self) -> CostHints:
        return CostHints(atom_speed=self._atom.speed)

    def headers(self) -> Sequence[str]:
        return [
            self._atom.header,
            "ops/conv/patch_wgmma.hpp" if self.atom.startswith("wgmma") else "ops/conv/patch.hpp",
        ]

    def preamble(self) -> str:
        return f"{self._atom.preamble}\n{self.fused.source()}"

    def members(self) -> Mapping[str, Trait]:
        sizes = {"threads": self.threads, "shared_bytes": self.shared_bytes, "run": self.block_k // self.filter}
        return {**super().members(), **sizes, "used": _CHANNELS * self.filter, "Atom": self._atom.cpp}

    def limit(self, problem: Conv) -> str | None:
        plain = problem.groups == problem.dilation_h == problem.dilation_w == 1
        fits = problem.c * problem.filter_w <= _CHANNELS * self.filter
        if not plain or not fits or (problem.filter_h, problem.stride_h) != (self.filter, self.stride):
            return f"it is for {_CHANNELS} channels at most, a filter of side {self.filter} and stride {self.stride}"
        padded_line = (problem.w + 2 * problem.pad_w + _ACROSS * problem.stride_w) * problem.c
        if padded_line > MAX_COORDINATE or problem.k > _MAX_GRID_Y * self.block_n:
            return "the image is too wide, or the grid would be too large"
        return range_limit(problem)

    def _grid(self, problem: Conv) -> tuple[int, int]:
        _, height, width = problem.axes
        return ceil_div(height.out, self.block_m // _ACROSS), ceil_div(width.out, _ACROSS)

    def tiles(self, problem: Conv) -> int:
        down, across = self._grid(problem)
        return problem.n * down * across

    def arguments(self, problem: Conv) -> Mapping[str, Argument]:
        (_, height, width), (down, across), c = problem.axes, self._grid(problem), problem.c
        return {
            **{name: Pointer(name) for name in "xwy"},
            **divisor("tiles_h", down),
            **divisor("tiles_w", across),
            "tiles": self.tiles(problem),
            "k": problem.k,
            "size_h": height.size,
            "pad_h": height.pad,
            "out_h": height.out,
            "out_w": width.out,
            # Along a line of x, in elements.
            "line_length": width.size * c,
            "filter_row": width.filter * c,
            "step_w": width.stride * c,
            "pad_w": width.pad * c,
        }

    def steps(self, problem: Conv, device: Device) -> Sequence[Step]:
        across = ceil_div(problem.k, self.block_n)
        workers = minimum(self.tiles(problem), ceil_div(device.units * self.blocks, across))
        arguments = {**self.arguments(problem), **self.epilogue_arguments(), "workers": workers}
        # Left alone, NVIDIA's compiler spends registers on addresses, and too few blocks fit to hide the loads.
        resident = 3 if self.atom.startswith("wgmma") else 1
        return [Step(self.entry, (workers, across, 1), self.threads, arguments, self.shared_bytes, resident=resident)]


def patch_convs(spec: Conv, target: Target) -> Iterator[Patch]:
    if spec.direction != "forward" or spec.dims != 2:
        return
    for atom in find_atoms(target, spec.dtype).values():
        widths = {"mma": (32, 64), "mfma16": (32, 64), "wmma16": (32, 64), "wgmma64": (64,)}.get(atom.name, ())
        for (side, stride), block_n in ((shape, width) for shape in STEM_FILTERS for width in widths):
            for blocks in (3, 6) if side > 3 else (4, 8):
                yield Patch(
                    target=target,
                    spec=spec,
                    block_m=128,
                    block_n=block_n,
                    block_k=side * round_up(_CHANNELS * side, atom.k),
                    stages=1,
                    warps=8 if atom.name == "wmma16" else 4,
                    atom=atom.name,
                    filter=side,
                    stride=stride,
                    blocks=blocks,
                )
