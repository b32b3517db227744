"""The pre-pass that pads the channels to a cache line in the workspace, since TMA reads partial lines slowly."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

from ...arithmetic import maximum
from ...families.hopper import ASYNC, PINGPONG, Row
from ...families.tiled import MAX_WORKSPACE_BYTES
from ...kernel import Kernel, trait
from ...launch import WORKSPACE, Argument, Pointer, Step, round_up
from ...targets import Target
from .geometry import Geometry
from .halo import ROWS, HaloConv
from .hopper import HopperConv
from .hopper_space import INTERLEAVED, SCATTER
from .prepass import ConvPrepass, chained, copy_step
from .problem import Conv
from .stem import Rows, repack, repack_blocks

_LINE = 64  # elements in 128 bytes
_INPUTS = {"forward": "xw", "backward_data": "yw", "backward_weight": "xy"}
_PIXEL_ROWS: list[Row] = [
    *(((m, n, 128, 2, 200), PINGPONG) for m, n in ((256, 64), (128, 96), (128, 160))),
    *(((m, n, 128, 2, 192), ASYNC) for m, n in ((128, 192), (256, 128))),
    ((128, 256, 128, 2, 192), ASYNC | {"cluster_m": 2}),
]
_ROWS: dict[str, list[Row]] = {
    "forward": [*_PIXEL_ROWS, ((128, 128, 128, 2, 160), PINGPONG)],
    "backward_data": [*_PIXEL_ROWS, ((128, 128, 128, 2, 200), SCATTER)],
    "backward_weight": [((m, n, 128, 2, 224), INTERLEAVED) for m, n in ((128, 192), (128, 256), (256, 128))],
}


@dataclass(frozen=True, kw_only=True)
class Lined(ConvPrepass):
    lined: bool = trait("lined", default=True)

    def pitch(self, channels: int) -> int:
        return round_up(channels, _LINE)

    def geometry(self, kernel: Any, problem: Conv) -> Geometry:
        geometry, c = super().geometry(kernel, problem), self.pitch(problem.c)
        return geometry if kernel.direction == "backward_data" else replace(geometry, c=c, x_channels=c, x_pitch=c)

    def _copies(self, kernel: Any, problem: Conv) -> tuple[dict[str, tuple[int, Rows, Rows]], int]:
        """Of x, w and y: the pixels or taps, where they are given, and where used. Then the end of the copies."""
        sizes = {"x": (problem.in_pixels, problem.c), "w": (problem.k * problem.taps, problem.c)}
        sizes |= {"y": (problem.out_pixels, problem.k)}
        copies, end = {}, kernel.workspace(problem)
        for name, (count, channels) in sizes.items():
            given = used = Rows(Pointer(name), channels, channels)
            if channels % _LINE and name in f"w{_INPUTS[kernel.direction]}":
                used = Rows(Pointer(WORKSPACE, end), self.pitch(channels), self.pitch(channels))
                end += 2 * count * used.length
            copies[name] = count, given, used
        return copies, end

    def pointers(self, kernel: Any, problem: Conv) -> dict[str, Pointer]:
        return {name: used.pointer for name, (_, _, used) in self._copies(kernel, problem)[0].items()}

    def workspace(self, kernel: Any, problem: Conv) -> int:
        return self._copies(kernel, problem)[1]

    def limit(self, kernel: Any, problem: Conv) -> str | None:
        ragged = problem.c % _LINE or (problem.k % _LINE and kernel.direction != "forward")
        if problem.groups > 1 or not ragged:
            return f"it is for one group, with channels that are no multiple of {_LINE}"
        if self.workspace(kernel, problem) > MAX_WORKSPACE_BYTES:
            return "the padded copies would take over 1 GiB of workspace"
        return None

    def headers(self) -> Sequence[str]:
        return ["ops/conv/repack.hpp"]

    def steps(self, kernel: Any, problem: Conv, own: Sequence[Step]) -> Sequence[Step]:
        copies = self._copies(kernel, problem)[0]
        first, second = (copies[name] for name in _INPUTS[kernel.direction])
        x_blocks, w_blocks = repack_blocks(*first), repack_blocks(*second)
        packing: dict[str, Argument] = repack("x", *first) | repack("w", *second) | {"x_blocks": x_blocks}
        steps = [copy_step(kernel.target, "conv_pack", x_blocks + w_blocks, packing), *own]
        if kernel.direction == "backward_weight":
            count, given, used = copies["w"]
            # Every launch has the same steps, so with nothing to copy one block leaves at once.
            unpacking = repack("w", count if given != used else 0, used, given)
            steps.append(
                copy_step(kernel.target, "conv_unpack", maximum(repack_blocks(count, used, given), 1), unpacking)
            )
        return chained(kernel.target, *steps)


def lined_convs(spec: Conv, target: Target) -> Iterator[Kernel]:
    if "wgmma" not in target.features:
        return
    kernels = [HopperConv.configure(spec, target, *shape, **traits) for shape, traits in _ROWS[spec.direction]]
    if spec.direction == "backward_weight":
        kernels += [HaloConv.of(spec, target, *row) for row in ROWS]
    yield from map(Lined().wrap, kernels)
