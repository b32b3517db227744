"""Layers of a few channels, over a padded copy of x in which a filter row is one tap; see repack.hpp."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from ...device import Device
from ...families.tiled import MAX_WORKSPACE_BYTES
from ...launch import WORKSPACE, Argument, Pointer, Step, ceil_div, round_up
from .geometry import CHUNK, Geometry, divisor
from .problem import Conv
from .tile import REPACK_CHUNKS, CopyingConv

# Wider pixels are read well enough where they lie.
STEM_CHANNELS = 24


class Rows(NamedTuple):
    """Rows of pixels, on one side of a Repack."""

    pointer: Pointer
    length: int
    channels: int


def repack(name: str, rows: int, source: Rows, destination: Rows, shift: int = 0) -> dict[str, Argument]:
    return {
        f"{name}_from": source.pointer,
        f"{name}_from_length": source.length,
        f"{name}_from_pixels": source.length // source.channels,
        f"{name}_from_channels": source.channels,
        f"{name}_to": destination.pointer,
        f"{name}_elements": rows * destination.length,
        f"{name}_shift": shift,
        **divisor(f"{name}_length", destination.length),
        **divisor(f"{name}_channels", destination.channels),
    }


def repack_blocks(rows: int, source: Rows, destination: Rows) -> int:
    """Zero for rows that are used where they lie."""
    return ceil_div(rows * destination.length, CHUNK * REPACK_CHUNKS) if source != destination else 0


@dataclass(frozen=True, kw_only=True)
class StemConv(CopyingConv):
    def stem_layout(self, problem: Conv) -> tuple[int, int]:
        """The channels of a pixel in the copy of x, and what a filter row is padded to a multiple of."""
        return problem.c, 1

    def geometry(self, problem: Conv) -> Geometry:
        return Geometry.of(problem).folded(*self.stem_layout(problem))

    def _copies(self, problem: Conv) -> tuple[Rows, Rows, int]:
        """Where it keeps x and w, after the family's own workspace, and where they end."""
        geometry, (channels, granule) = self.geometry(problem), self.stem_layout(problem)
        x = Rows(Pointer(WORKSPACE, super().workspace(problem)), geometry.sweeps[0].size * geometry.x_pitch, channels)
        end = x.pointer.offset_bytes + round_up(2 * problem.in_pixels // problem.w * x.length, 256)
        if granule == 1:
            return x, Rows(Pointer("w"), geometry.c, channels), end
        return x, Rows(Pointer(WORKSPACE, end), geometry.c, channels), end + 2 * problem.k * geometry.taps * geometry.c

    def pointers(self, problem: Conv) -> dict[str, Pointer]:
        x, w, _ = self._copies(problem)
        return super().pointers(problem) | {"x": x.pointer, "w": w.pointer}

    def workspace(self, problem: Conv) -> int:
        return self._copies(problem)[2]

    def limit(self, problem: Conv) -> str | None:
        if problem.c > STEM_CHANNELS or problem.groups > 1 or problem.dilation_w > 1:
            return f"it is for at most {STEM_CHANNELS} channels, one group and no dilation along the width"
        if max(self.workspace(problem), 2 * problem.in_pixels * problem.c) > MAX_WORKSPACE_BYTES:
            return "the padded copy of x would take over 1 GiB of workspace"
        return super().limit(problem)

    def legal(self) -> bool:
        return self.direction != "backward_data" and super().legal()

    def headers(self) -> Sequence[str]:
        return [*super().headers(), "ops/conv/repack.hpp"]  # type: ignore[safe-super]

    def steps(self, problem: Conv, device: Device) -> Sequence[Step]:
        x, w, _ = self._copies(problem)
        x_rows, w_rows = problem.in_pixels // problem.w, problem.k * problem.taps // problem.filter_w
        given_x = Rows(Pointer("x"), problem.w * problem.c, problem.c)
        given_w = Rows(Pointer("w"), problem.filter_w * problem.c, problem.c)
        x_blocks, w_blocks = repack_blocks(x_rows, given_x, x), repack_blocks(w_rows, given_w, w)
        forward = self.direction == "forward"
        packing = repack("x", x_rows, given_x, x, problem.pad_w) | repack("w", w_rows, given_w, w)
        pack = self.copy("conv_pack", x_blocks + forward * w_blocks, packing | {"x_blocks": x_blocks})
        steps = [pack, *super().steps(problem, device)]
        if not forward and w_blocks:
            steps.append(self.copy("conv_unpack", w_blocks, repack("w", w_rows, w, given_w)))
        return self.chained(*steps)
