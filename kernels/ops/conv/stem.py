"""The pre-pass for layers of a few channels: pads x so that a filter row is one wide tap; see repack.hpp."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from ...arithmetic import maximum
from ...families.tiled import MAX_WORKSPACE_BYTES
from ...kernel import trait
from ...launch import WORKSPACE, Argument, Pointer, Step, ceil_div, round_up
from .geometry import CHUNK, Geometry, divisor
from .prepass import REPACK_CHUNKS, ConvPrepass, chained, copy_step
from .problem import Conv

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
class Stem(ConvPrepass):
    stem: bool = trait("stem", default=True)

    def geometry(self, kernel: Any, problem: Conv) -> Geometry:
        return Geometry.of(problem).folded(*kernel.stem_layout(problem))

    def _copies(self, kernel: Any, problem: Conv) -> tuple[Rows, Rows, int]:
        """Where it keeps x and w, after the family's own workspace, and where they end."""
        geometry, (channels, granule) = self.geometry(kernel, problem), kernel.stem_layout(problem)
        x = Rows(Pointer(WORKSPACE, kernel.workspace(problem)), geometry.sweeps[0].size * geometry.x_pitch, channels)
        end = x.pointer.offset_bytes + round_up(2 * problem.in_pixels // problem.w * x.length, 256)
        if granule == 1:
            return x, Rows(Pointer("w"), geometry.c, channels), end
        return x, Rows(Pointer(WORKSPACE, end), geometry.c, channels), end + 2 * problem.k * geometry.taps * geometry.c

    def pointers(self, kernel: Any, problem: Conv) -> dict[str, Pointer]:
        x, w, _ = self._copies(kernel, problem)
        return super().pointers(kernel, problem) | {"x": x.pointer, "w": w.pointer}

    def workspace(self, kernel: Any, problem: Conv) -> int:
        return self._copies(kernel, problem)[2]

    def limit(self, kernel: Any, problem: Conv) -> str | None:
        if problem.c > STEM_CHANNELS or problem.groups > 1 or problem.dilation_w > 1:
            return f"it is for at most {STEM_CHANNELS} channels, one group and no dilation along the width"
        if maximum(self.workspace(kernel, problem), 2 * problem.in_pixels * problem.c) > MAX_WORKSPACE_BYTES:
            return "the padded copy of x would take over 1 GiB of workspace"
        return None

    def rules(self, kernel: Any) -> Mapping[str, bool]:
        return {"it copies x, which backward-data writes": kernel.direction != "backward_data", **super().rules(kernel)}

    def headers(self) -> Sequence[str]:
        return ["ops/conv/repack.hpp"]

    def steps(self, kernel: Any, problem: Conv, own: Sequence[Step]) -> Sequence[Step]:
        x, w, _ = self._copies(kernel, problem)
        x_rows, w_rows = problem.in_pixels // problem.w, problem.k * problem.taps // problem.filter_w
        given_x = Rows(Pointer("x"), problem.w * problem.c, problem.c)
        given_w = Rows(Pointer("w"), problem.filter_w * problem.c, problem.c)
        x_blocks, w_blocks = repack_blocks(x_rows, given_x, x), repack_blocks(w_rows, given_w, w)
        forward = kernel.direction == "forward"
        packing = repack("x", x_rows, given_x, x, problem.pad_w) | repack("w", w_rows, given_w, w)
        pack = copy_step(kernel.target, "conv_pack", x_blocks + forward * w_blocks, packing | {"x_blocks": x_blocks})
        steps = [pack, *own]
        if not forward and w_blocks:
            steps.append(copy_step(kernel.target, "conv_unpack", w_blocks, repack("w", w_rows, w, given_w)))
        return chained(kernel.target, *steps)
