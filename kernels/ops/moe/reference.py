"""The reference of a mixture-of-experts layer; see reference.hpp."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from ...device import Device
from ...families.reference import Reference, format_source
from ...instance import Trait
from ...kernel import Kernel
from ...launch import Argument, Pointer, Step, ceil_div
from ...targets import Target
from .problem import Moe
from .routing import routing_arguments, routing_members, weight_arguments
from .workspace import lay_out, workspace_bytes

_TILE_ROWS, _TILE_COLUMNS = 32, 128
_SHARED_BYTES = 25088
_ESTIMATE_BYTES = 8


@dataclass(frozen=True, kw_only=True)
class MoeReference(Reference):
    @property
    def threads(self) -> int:
        return 1 if self.target.platform == "host" else _TILE_COLUMNS

    def headers(self) -> Sequence[str]:
        return ["ops/moe/reference.hpp"]

    def preamble(self) -> str:
        weights = format_source("FormatW", self.spec.weight_format, "b", "scale_b", "zero_b")
        return f"{weights}\n{self.spec.fused.source(exact=True)}"

    def members(self) -> Mapping[str, Trait]:
        types = {"Weights": "FormatW", "Gate": f"{self.spec.activation}_stage"}
        return {**super().members(), **routing_members(self.spec, self.target), **types}

    def _arrays(self, problem: Moe) -> dict[str, int]:
        pairs, hidden, intermediate = problem.pairs, problem.hidden, problem.intermediate
        return {
            "ranks": 8 * problem.tokens * problem.experts,
            "undecided": 4 * problem.tokens,
            "pair_experts": 4 * pairs,
            "pair_weights": 8 * pairs,
            "sorted_pairs": 4 * pairs,
            "expert_starts": 4 * (problem.local + 1),
            "activations": _ESTIMATE_BYTES * pairs * intermediate,
            "products": _ESTIMATE_BYTES * pairs * max(2 * intermediate, hidden),
        }

    def workspace(self, problem: Moe) -> int:
        return workspace_bytes(self._arrays(problem))

    def steps(self, problem: Moe, device: Device) -> Sequence[Step]:
        hidden, intermediate = problem.hidden, problem.intermediate
        common = routing_arguments(problem) | lay_out(self._arrays(problem))
        common |= {name: Pointer(name) for name in ("x", "y_expected", "exact")}
        common |= {"hidden": hidden, "intermediate": intermediate}

        def over(entry: str, items: int) -> Step:
            return Step(f"moe_reference_{entry}", (ceil_div(items, self.threads), 1, 1), self.threads, common)

        def product(name: str, columns: int, depth: int) -> Step:
            sizes = {"columns": columns, "depth": depth, "second": int(name == "w2")}
            arguments: dict[str, Argument] = {**common, **weight_arguments(problem, name), **sizes}
            grid = (problem.pairs // _TILE_ROWS + problem.local, ceil_div(columns, _TILE_COLUMNS), 1)
            return Step("moe_reference_product", grid, self.threads, arguments, _SHARED_BYTES)

        return [
            over("route", problem.tokens),
            over("sort", problem.local + 1),
            product("w1", 2 * intermediate, hidden),
            over("gate", problem.pairs * intermediate // 8),
            product("w2", hidden, intermediate),
            over("sum", problem.tokens * hidden // 8),
        ]


def reference(spec: Moe, target: Target) -> Kernel:
    if spec.imported_only:
        raise NotImplementedError
    return MoeReference(target=target, spec=spec)
