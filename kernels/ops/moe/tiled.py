"""A mixture-of-experts layer on the tiled main loop, for any target; see tiled.hpp."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import ClassVar

from ...arithmetic import maximum
from ...cached import cached
from ...cost_hints import CostHints
from ...device import Device
from ...families.atoms import find_atoms
from ...families.tiled import Tiled
from ...families.weights import weights_limit
from ...instance import Trait
from ...kernel import trait
from ...launch import Argument, Pointer, Step, ceil_div
from ...quantisation import Quantisation
from ...scalings import SCALE_BLOCK, scaling_members
from ...targets import Target
from .problem import Moe
from .routing import weight_arguments
from .shared_steps import HEADERS, SharedSteps
from .workspace import lay_out, workspace_bytes

_FEW_ROWS = 32  # of the tiles that suit the few tokens that one block sorts quickly


@dataclass(frozen=True, kw_only=True)
class TiledMoe(Tiled):
    """Both products have the same tile. That of the first is half gate and half up."""

    entry: ClassVar[str] = "moe_up"

    one_block_sort: bool = trait("onesort", default=False)
    # x and the gate's results become fp8, for matrix cores that take the weights as they are.
    quantises: bool = trait("w8a8", default=False)

    @cached
    def dtype(self) -> str:
        return str(self.spec.weight_dtype if self.quantises else self.spec.dtype)

    @property
    def out_dtype(self) -> str:
        return str(self.spec.dtype)

    @property
    def dequantised(self) -> Quantisation | None:
        return self.spec.weight_format if self.spec.w_dtype and not self.quantises else None

    @cached
    def shared(self) -> SharedSteps:
        return SharedSteps(self.spec, self.target, self.block_m, self.one_block_sort)

    def rules(self) -> Mapping[str, bool]:
        atoms = find_atoms(self.target, self.dtype)
        return {
            "the experts give enough blocks without splitting K": self.split_k == 1,
            "the operands are aligned": self.aligned or self.target.platform == "host",
            "it uses the matrix cores, where there are any": self.atom != "fma" or len(atoms) == 1,
            "on Hopper, mma.sync is for few rows": "wgmma128" not in atoms or self.atom != "mma" or self.block_m == 16,
            "one block sorts only for tiles of few rows": not self.one_block_sort or self.block_m <= _FEW_ROWS,
            **(self.block_scale_rules(self.spec.scale_w) if self.quantises else {}),
            **super().rules(),
        }

    @property
    def cost_hints(self) -> CostHints:
        hints = super().cost_hints
        launches = 4 - self.one_block_sort + 2 * self.quantises
        return hints._replace(extra_launches=launches, atom_speed=hints.atom_speed * (2 if self.quantises else 1))

    def headers(self) -> Sequence[str]:
        return [*super().headers(), *HEADERS]

    def members(self) -> Mapping[str, Trait]:
        scalings = ("block128", self.spec.scale_w) if self.quantises else ("none", "none")
        return {
            **super().members(),
            **self.shared.members(),
            **scaling_members(*scalings),
            "b_k_major": True,
            **({"b_strips": True} if self.spec.w_format == "strips" else {}),
            "DownFused": "Stages<bias_stage>" if self.spec.bias else "Stages<>",
        }

    def tiles(self, problem: Moe) -> int:
        across = maximum(ceil_div(problem.intermediate, self.columns), ceil_div(problem.hidden, self.block_n))
        return self.shared.row_tiles(problem) * across

    def limit(self, problem: Moe) -> str | None:
        if self.tiles(problem) * max(self.threads, 2) >= 1 << 32:
            return "the grid would be too large"
        reason = self.dequantised and weights_limit(self.dequantised, 2 * problem.intermediate, problem.hidden)
        # The first product gathers its rows from all of x, unless they have been quantised.
        rows = maximum(self.block_m, self.block_n, 0 if self.quantises else problem.tokens)
        elements = maximum(rows * problem.hidden, max(self.block_m, self.block_n) * problem.intermediate)
        depths = problem.hidden | problem.intermediate
        reason = reason or self.buffer_limit(elements, problem.intermediate, depths, self.quantises)
        return reason or self.shared.limit(problem)

    def _arrays(self, problem: Moe) -> dict[str, int]:
        pairs, hidden, intermediate = problem.pairs, problem.hidden, problem.intermediate
        arrays = self.shared.arrays(problem) | {"gated": 2 * pairs * intermediate, "outputs": 2 * pairs * hidden}
        if self.quantises:
            # Each product's A in turn.
            width = maximum(hidden, intermediate)
            arrays |= {"quantised": pairs * width, "scales": 4 * pairs * ceil_div(width, SCALE_BLOCK)}
        return arrays

    def workspace(self, problem: Moe) -> int:
        return workspace_bytes(self._arrays(problem))

    def arguments(self, problem: Moe) -> Mapping[str, Argument]:
        """Those that both products have."""
        at = lay_out(self._arrays(problem))
        arguments: dict[str, Argument] = {name: at[name] for name in ("row_tiles", "row_tile_count", "row_tokens")}
        arguments |= {"m": problem.pairs, "groups": problem.local, "offsets": at["expert_rows"]}
        if "chiplets" in self.target.features:
            arguments["chiplets"] = self.chiplets
        return arguments | ({"a": at["quantised"], "scale_a": at["scales"]} if self.quantises else {})

    def steps(self, problem: Moe, device: Device) -> Sequence[Step]:
        at, shared, common = lay_out(self._arrays(problem)), self.shared, self.arguments(problem)
        hidden, intermediate = problem.hidden, problem.intermediate

        def product(entry: str, a: Pointer, weights: str, c: Pointer, n: int, k: int) -> Step:
            tiles_n = ceil_div(n, self.block_n)
            arguments = {"a": a, **weight_arguments(problem, weights), "c": c, "n": n, "k": k, "tiles_n": tiles_n}
            grid, overlap = (shared.row_tiles(problem) * tiles_n, 1, 1), "wgmma" in self.target.features
            return Step(entry, grid, self.threads, {**arguments, **common}, self.shared_bytes, overlap=overlap)

        up = [product("moe_up", Pointer("x"), "w1", at["gated"], 2 * intermediate, hidden)]
        down = [product("moe_down", at["gated"], "w2", at["outputs"], hidden, intermediate)]
        if self.quantises:
            up.insert(0, shared.gather(problem, at, at["quantised"], at["scales"]))
            down.insert(0, shared.quantise(at["gated"], problem.pairs, intermediate, at["quantised"], at["scales"]))
        return [*shared.sort(problem, at), *up, *down, shared.sum(problem, at, at["outputs"])]


def tiled_space(spec: Moe, target: Target) -> Iterator[TiledMoe]:
    # Hopper's mma.sync only emulates fp8.
    native = {"mfma16", "wmma16"} | ({"mma"} if "mma_fp8" in target.features else set())
    quantises = spec.weight_dtype.startswith("fp8") and bool(native & find_atoms(target, spec.weight_dtype).keys())
    for one_block_sort in (False, True):
        yield from TiledMoe.space(spec, target, one_block_sort=one_block_sort)
        if quantises:
            yield from TiledMoe.space_in(spec.weight_dtype, spec, target, one_block_sort=one_block_sort, quantises=True)
