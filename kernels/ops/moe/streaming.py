"""A mixture-of-experts layer for a few tokens, in two launches with no sort; see streaming.hpp."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import ClassVar, NamedTuple

from ...cost_hints import CostHints
from ...device import Device
from ...dtypes import DTYPES
from ...families.weights import format_type, weights_limit
from ...instance import Trait
from ...kernel import Kernel, trait
from ...launch import WORKSPACE, Argument, Pointer, Step, ceil_div, reciprocal, round_up
from ...targets import Target
from .problem import Moe
from .routing import routing_arguments, routing_members, weight_arguments

MAX_TOKENS = 64

_SHARED_BYTES = 6788
_MOST_TOTALS = 16 * 32

# Gate and up rows, and threads; rows and threads of the second launch; chunks of 16 bytes that a lane has in flight.
_SHAPES = ((8, 128, 8, 128, 8), (8, 256, 32, 256, 8), (8, 128, 8, 256, 4), (16, 256, 16, 128, 8), (16, 128, 16, 128, 4))
_FRAGMENT_SHAPES = ((32, 256, 16, 256, 4), (32, 128, 16, 128, 4), (32, 512, 16, 512, 2), (32, 256, 16, 128, 2))
_HOST_SHAPES = ((32, 1, 16, 1, 1),)


class _Strip(NamedTuple):
    """A kind of strip in compute/matvec.hpp."""

    name: str
    header: str
    step: int
    row_run: int


def _strip(spec: Moe, target: Target) -> _Strip:
    if spec.w_format == "plain":
        sharers, row_run = (1, 1) if target.platform == "host" else (8, 4)
        return _Strip("PlainStrip", "compute/matvec.hpp", sharers * spec.width_multiple, row_run)
    if "mma_sync" in target.features:
        return _Strip("MmaStrip", "compute/matvec_mma.hpp", 128, 16)
    return _Strip("FragmentStrip", "compute/matvec.hpp", 64, 16)


def _team(target: Target) -> int:
    return min(target.wave_size, 32)


def _depth(spec: Moe, target: Target, rows: int, loads: int) -> int:
    """The steps that make so many loads a lane."""
    step_bits = rows * _strip(spec, target).step * DTYPES[spec.weight_dtype].bits
    return max(loads * 128 * _team(target) // step_bits, 1)


@dataclass(frozen=True, kw_only=True)
class StreamingMoe(Kernel):
    family: ClassVar[str] = "streaming"

    block_m: int = trait("{}")
    block_n: int = trait("x{}")
    block_k: int = trait("x{}")
    warps: int = trait("w{}")
    down_rows: int = trait("down{}")
    down_warps: int = trait("w{}")
    loads: int = trait("l{}")

    @classmethod
    def shaped(
        cls, spec: Moe, target: Target, rows: int, threads: int, down_rows: int, down_threads: int, loads: int
    ) -> "StreamingMoe":
        steps = threads // _team(target) * _depth(spec, target, rows, loads)
        return cls(
            target=target,
            spec=spec,
            block_m=1,
            block_n=rows,
            block_k=steps * _strip(spec, target).step,
            warps=threads // target.wave_size,
            down_rows=down_rows,
            down_warps=down_threads // target.wave_size,
            loads=loads,
        )

    def rules(self) -> Mapping[str, bool]:
        run, teams = _strip(self.spec, self.target).row_run, self.target.wave_size // _team(self.target)
        totals = teams * max(self.warps * self.block_n, self.down_warps * self.down_rows)
        return {
            "a strip is whole runs of rows": self.block_n // 2 % run == self.down_rows % run == 0,
            "the teams' sums fit in shared memory": totals <= _MOST_TOTALS,
        }

    @property
    def cost_hints(self) -> CostHints:
        # The model takes tiles of under 64 rows to starve the matrix cores, which this does not need.
        return CostHints(extra_launches=1, atom_speed=8)

    def headers(self) -> Sequence[str]:
        return [_strip(self.spec, self.target).header, "ops/moe/streaming.hpp"]

    def preamble(self) -> str:
        return str(self.spec.fused.source())

    def members(self) -> Mapping[str, Trait]:
        spec, target = self.spec, self.target
        strip, team = _strip(spec, target).name, _team(target)
        return routing_members(spec, target) | {
            "Weights": format_type(spec.weight_format),
            "Gate": f"{spec.activation}_stage",
            "UpStrip": f"{strip}<Weights, X, block_n, {team}>",
            "DownStrip": f"{strip}<Weights, X, down_rows, {team}>",
            "team": team,
            "up_depth": _depth(spec, target, self.block_n, self.loads),
            "down_depth": _depth(spec, target, self.down_rows, self.loads),
        }

    def limit(self, problem: Moe) -> str | None:
        if problem.tokens > MAX_TOKENS:
            return f"it reads an expert again for each token, and takes {MAX_TOKENS} at most"
        return weights_limit(problem.weight_format, 2 * problem.intermediate, problem.hidden)

    def workspace(self, problem: Moe) -> int:
        return round_up(2 * problem.pairs * problem.intermediate, 256)

    @property
    def _resident_threads(self) -> int:
        """That a multiprocessor has the registers for. A chunk of plain 4-bit weights meets the most values of x."""
        crowded = self.spec.w_format == "plain" and DTYPES[self.spec.weight_dtype].bits == 4
        return (1024 if self.loads <= 4 else 512) // (2 if crowded else 1)

    def steps(self, problem: Moe, device: Device) -> Sequence[Step]:
        down_steps = ceil_div(problem.intermediate, _strip(self.spec, self.target).step)
        common = routing_arguments(problem) | {"x": Pointer("x"), "y": Pointer("y"), "gated": Pointer(WORKSPACE)}
        common |= {"hidden": problem.hidden, "intermediate": problem.intermediate}
        common |= {"down_steps": down_steps, "by_down_steps": reciprocal(down_steps)}

        def step(entry: str, grid: tuple[int, int, int], warps: int, own: Mapping[str, Argument]) -> Step:
            threads, overlap = warps * self.target.wave_size, "wgmma" in self.target.features
            resident = max(self._resident_threads // threads, 1)
            return Step(entry, grid, threads, {**common, **own}, _SHARED_BYTES, overlap=overlap, resident=resident)

        strips = ceil_div(2 * problem.intermediate, self.block_n)
        up = weight_arguments(problem, "w1")
        down_grid = (problem.tokens, ceil_div(problem.hidden, self.down_rows), 1)
        return [
            step("moe_stream_up", (problem.top_k, problem.tokens, strips), self.warps, up),
            step("moe_stream_down", down_grid, self.down_warps, weight_arguments(problem, "w2")),
        ]


def streaming_space(spec: Moe, target: Target) -> Iterator[StreamingMoe]:
    shapes = _FRAGMENT_SHAPES if spec.w_format == "fragments" else _SHAPES
    for shape in _HOST_SHAPES if target.platform == "host" else shapes:
        yield StreamingMoe.shaped(spec, target, *shape)
