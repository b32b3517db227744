"""A mixture-of-experts layer on Hopper's main loop; see hopper.hpp."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import ClassVar

from ...arithmetic import maximum, minimum
from ...cached import cached
from ...cost_hints import CostHints
from ...device import Device
from ...dtypes import DTYPES
from ...epilogue import Epilogue, parse_epilogue
from ...families.hopper import Hopper
from ...families.packed_weights import PackedWeights
from ...families.quantise_rows import scale_arguments
from ...families.wgmma import wgmma_source
from ...instance import Trait
from ...kernel import trait
from ...launch import Argument, Pointer, Step, ceil_div
from ...scalings import SCALE_BLOCK, scaling_members
from ..grouped_gemm.hopper import ragged_store_map
from .problem import Moe
from .routing import weight_arguments
from .shared_steps import HEADERS, Arrays, SharedSteps
from .workspace import lay_out, workspace_bytes


@dataclass(frozen=True, kw_only=True)
class ExpertProduct(Hopper):
    """The product with w2, which is no instance by itself. That with w1 extends it."""

    entry: ClassVar[str] = "moe_hopper_down"
    weights: ClassVar[str] = "w2"

    stream: bool = trait("stream", compiled=False, default=False)  # L2 drops the weights first

    @cached
    def dtype(self) -> str:
        return str(self.spec.weight_dtype if self.by_block else self.spec.dtype)

    @property
    def out_dtype(self) -> str:
        return str(self.spec.dtype)

    @cached
    def fused(self) -> Epilogue:
        return parse_epilogue("bias" if self.spec.bias else "")

    @property
    def by_block(self) -> bool:
        """Under fp8 weights, the rows are quantised with a scale for each 128 columns."""
        return bool(self.spec.weight_dtype == "fp8")

    @cached
    def packed(self) -> PackedWeights | None:
        packed = self.spec.w_format == "fragments"
        return PackedWeights(self.spec.weight_format, self.columns, self.block_k) if packed else None

    @property
    def resident(self) -> int:
        """Blocks that fit a multiprocessor at once."""
        by_registers = 1 if self.registers else (1 << 16) // (self.threads * (self.sum_registers + 64))
        return max(1, min(by_registers, (self.target.shared_bytes + 1024) // (self.shared_bytes + 1024)))

    def members(self) -> Mapping[str, Trait]:
        scalings = ("block128", self.spec.scale_w) if self.by_block else ("none", "none")
        return {
            **super().members(),
            **scaling_members(*scalings),
            "Fused": "Stages<bias_stage>" if self.spec.bias else "Stages<>",
            "gathers": False,
        }

    def sizes(self, problem: Moe) -> tuple[int, int]:
        """N and K."""
        return problem.hidden, problem.intermediate

    def tiles(self, problem: Moe) -> int:
        """The most that any routing gives."""
        row_tiles = SharedSteps(self.spec, self.target, self.block_m, False).row_tiles(problem)
        return row_tiles * ceil_div(self.sizes(problem)[0], self.block_n)

    def arguments(self, problem: Moe) -> Mapping[str, Argument]:
        (n, k), name = self.sizes(problem), self.weights
        arguments = {"m": problem.pairs, "n": n, "k": k, "groups": problem.local, **weight_arguments(problem, name)}
        arguments |= {"tiles_n": ceil_div(n, self.block_n), "band": self.band, "stream": int(self.stream)}
        if self.packed:
            return arguments | self.packed.maps(name, f"{name}_scale", f"{name}_zero", n, k, problem.local)
        return arguments | {"b_map": self.operand_map(1, Pointer(name), (k, n, problem.local), k, n * k)}

    def step(self, problem: Moe, device: Device, at: Arrays, a: Pointer, c: Pointer) -> Step:
        n, k = self.sizes(problem)
        tiles = self.tiles(problem)
        workers = tiles if self.scheduler == "single" else minimum(device.units * self.resident, tiles)
        arguments = {**self.arguments(problem), "a": a, "c": c, "offsets": at["expert_rows"], "workers": workers}
        arguments |= {name: at[name] for name in ("row_tiles", "row_tile_count", "row_tokens")}
        if self.by_block:
            arguments["scale_a"] = at[f"{self.weights}_row_scales"]
        if self.store == "quantising":
            arguments |= scale_arguments(at["w2_row_scales"], problem.pairs, problem.intermediate)
        if not self.fused.gated:
            arguments["a_map"] = self.operand_map(0, a, (k, problem.pairs, 1), k, 0)
        if self.store == "async":
            columns = n // 2 if self.fused.gated else n
            arguments["c_map"] = ragged_store_map(c, self.out_dtype, problem.pairs, columns, self.strip)
        grid = (workers, 1, 1)
        return Step(self.entry, grid, self.threads, arguments, self.shared_bytes, overlap=True, resident=self.resident)


@dataclass(frozen=True, kw_only=True)
class HopperMoe(ExpertProduct):
    """Its own traits are those of the product with w1, whose tiles are half gate and half up.

    That with w2 has the same rows, but wider tiles and a shorter K.
    """

    entry: ClassVar[str] = "moe_hopper_up"
    weights: ClassVar[str] = "w1"

    down_n: int = trait("down{}")
    down_k: int = trait("x{}")
    down_stages: int = trait("s{}")
    down_warps: int = trait("w{}")
    down_scheduler: str = trait("{}")
    down_store: str = trait("{}")
    one_block_sort: bool = trait("onesort", default=False)

    @cached
    def down(self) -> ExpertProduct:
        same = {name: getattr(self, name) for name in ("target", "spec", "block_m", "swap", "stream", "band")}
        own = {name: getattr(self, f"down_{name}") for name in ("stages", "warps", "scheduler", "store")}
        return ExpertProduct(**same, **own, block_n=self.down_n, block_k=self.down_k)

    @cached
    def shared(self) -> SharedSteps:
        return SharedSteps(self.spec, self.target, self.block_m, self.one_block_sort)

    @cached
    def fused(self) -> Epilogue:
        fused: Epilogue = self.spec.fused
        return fused

    @property
    def copiers(self) -> int:
        few = self.block_m <= 32 and not self.registers
        return 32 if few else 128

    def rules(self) -> Mapping[str, bool]:
        down = {f"for w2, {rule}": holds for rule, holds in self.down.rules().items()}
        return {
            **super().rules(),
            **down,
            "the experts give enough blocks without clusters": self.cluster == 1,
            "rows are gathered 128 bytes at a time": self.block_k * DTYPES[self.dtype].bytes % 128 == 0,
        }

    @property
    def cost_hints(self) -> CostHints:
        quantising = self.by_block and self.store != "quantising"
        return super().cost_hints._replace(extra_launches=4 - self.one_block_sort + quantising)

    def headers(self) -> Sequence[str]:
        return list(dict.fromkeys([*super().headers(), *self.down.headers(), *HEADERS]))

    def preamble(self) -> str:
        atom = "" if self.down.atom_n == self.atom_n else wgmma_source(self.dtype, self.down.atom_n)
        return f"{super().preamble()}\n{atom}\nnamespace down {{\n{self.down.traits_source()}\n}}"

    def members(self) -> Mapping[str, Trait]:
        own: dict[str, Trait] = {"Fused": "tile::Fused", "gathers": True, "Down": "down::Traits"}
        return {**super().members(), **self.shared.members(), **own}

    def sizes(self, problem: Moe) -> tuple[int, int]:
        return 2 * problem.intermediate, problem.hidden

    def limit(self, problem: Moe) -> str | None:
        if maximum(self.tiles(problem), self.down.tiles(problem)) >= 1 << 31:
            return "the grid would be too large"
        whole_blocks = problem.scale_w == "block128" or self.store == "quantising"
        if whole_blocks and problem.intermediate % SCALE_BLOCK:
            return f"it needs intermediate to be a multiple of {SCALE_BLOCK}"
        return self.shared.limit(problem)

    def _arrays(self, problem: Moe) -> dict[str, int]:
        pairs, hidden, intermediate = problem.pairs, problem.hidden, problem.intermediate
        arrays = self.shared.arrays(problem) | {"outputs": 2 * pairs * hidden}
        if self.store != "quantising":
            arrays["gated"] = 2 * pairs * intermediate
        # Each product's A in fp8.
        for name, rows, columns in (("w1", problem.tokens, hidden), ("w2", pairs, intermediate)) * self.by_block:
            arrays |= {f"{name}_rows": rows * columns, f"{name}_row_scales": 4 * rows * ceil_div(columns, SCALE_BLOCK)}
        return arrays

    def workspace(self, problem: Moe) -> int:
        return workspace_bytes(self._arrays(problem))

    def steps(self, problem: Moe, device: Device) -> Sequence[Step]:
        at, shared = lay_out(self._arrays(problem)), self.shared

        def up(a: Pointer, c: Pointer) -> Step:
            return self.step(problem, device, at, a, c)

        if not self.by_block:
            steps = [*shared.sort(problem, at), up(Pointer("x"), at["gated"])]
        else:
            x, gated = (at["w1_rows"], at["w1_row_scales"]), (at["w2_rows"], at["w2_row_scales"])
            steps = shared.sort(problem, at, beside=shared.quantise(Pointer("x"), problem.tokens, problem.hidden, *x))
            if self.store == "quantising":
                steps.append(up(x[0], gated[0]))
            else:
                steps += [
                    up(x[0], at["gated"]),
                    shared.quantise(at["gated"], problem.pairs, problem.intermediate, *gated),
                ]
        down = self.down.step(problem, device, at, at["w2_rows" if self.by_block else "gated"], at["outputs"])
        return [*steps, down, shared.sum(problem, at, at["outputs"])]
