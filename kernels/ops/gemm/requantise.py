"""An fp8 C and its scales from any kernel, whose results pass through the workspace to a second launch."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, ClassVar

from ...families.quantise_rows import HEADER, quantise_members, quantise_step, scale_arguments
from ...families.rowwise import MAX_RUNS
from ...instance import Trait
from ...kernel import trait
from ...launch import WORKSPACE, Argument, Pointer, Step, TensorMap, round_up
from ...prepass import Prepass
from .problem import Gemm


def output_scale_arguments(problem: Gemm) -> dict[str, Argument]:
    return scale_arguments(Pointer("scale_c"), problem.m, problem.columns, problem.scale_c != "block128")


@dataclass(frozen=True, kw_only=True)
class Requantise(Prepass):
    extra_launches: ClassVar[int] = 1

    requantise: bool = trait("requantise", compiled=False, default=True)

    def headers(self) -> Sequence[str]:
        return [HEADER]

    def members(self, kernel: Any) -> Mapping[str, Trait]:
        return quantise_members(kernel.target, kernel.out_dtype, kernel.spec.out_dtype)

    def limit(self, kernel: Any, problem: Gemm) -> str | None:
        if problem.align % 16:
            return "it needs the pointers to be multiples of 16 bytes"
        return "it counts its threads in 31 bits" if problem.m * problem.columns // 8 > MAX_RUNS else None

    def _results(self, kernel: Any, problem: Gemm) -> Pointer:
        return Pointer(WORKSPACE, round_up(kernel.workspace(problem), 256))

    def workspace(self, kernel: Any, problem: Gemm) -> int:
        return self._results(kernel, problem).offset_bytes + 2 * problem.m * problem.columns

    def steps(self, kernel: Any, problem: Gemm, own: Sequence[Step]) -> Sequence[Step]:
        results = self._results(kernel, problem)

        def redirected(arguments: Mapping[str, Argument]) -> dict[str, Argument]:
            changed = {**arguments, "c": results}
            if isinstance(c_map := arguments.get("c_map"), TensorMap):
                changed["c_map"] = replace(c_map, pointer=results)
            return changed

        scales = output_scale_arguments(problem)
        last = quantise_step(kernel.target, results, problem.m, problem.columns, Pointer("c"), scales)
        return [*(replace(step, arguments=redirected(step.arguments)) for step in own), last]
