"""GEMM's reference; see reference.hpp."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from ...device import Device
from ...dtypes import DTYPES
from ...families.reference import Reference, operand_formats, patches
from ...instance import Trait
from ...kernel import Kernel
from ...launch import Pointer, Step
from ...scalings import SCALE_BLOCK
from ...targets import Target
from .problem import SUFFIXES, Gemm
from .tile import size_arguments

_FLOATS = {"fp32", "fp16", "bf16", "fp8", "fp8_fnuz", "fp4"}
_INTEGERS = {"int8", "int4", "uint4"}


@dataclass(frozen=True, kw_only=True)
class GemmReference(Reference):
    def headers(self) -> Sequence[str]:
        return ["ops/gemm/reference.hpp"]

    def preamble(self) -> str:
        return operand_formats(*self.spec.quantisations) + str(self.spec.fused.source(exact=True))

    def members(self) -> Mapping[str, Trait]:
        types = {"A": "FormatA", "B": "FormatB", "C": str(DTYPES[self.spec.result_dtype].cpp), "Fused": "tile::Fused"}
        if self.spec.scale_c != "none":
            types["Quantised"] = str(DTYPES[self.spec.out_dtype].cpp)
        return {**super().members(), **types, "a_k_major": self.spec.k_major[0], "b_k_major": self.spec.k_major[1]}

    def steps(self, problem: Gemm, device: Device) -> Sequence[Step]:
        if problem.joined > 1 and not problem.fused.gated:
            return [self._weight_step(problem, *each) for each in zip(SUFFIXES, problem.widths, strict=False)]
        each = patches(problem.m, problem.columns)
        sizes = {**size_arguments(problem), "batch": problem.batch, "patches": each}
        steps = [self.step("gemm_reference", problem, problem.batch * each, sizes)]
        if problem.scale_c != "none":
            blocks = problem.columns // SCALE_BLOCK
            places = {"m": problem.m, "blocks": blocks, "transposed": int(problem.scale_c != "block128")}
            steps.append(self.step("gemm_scales_reference", problem, problem.m * blocks, places))
        return steps

    def _weight_step(self, problem: Gemm, suffix: str, width: int) -> Step:
        """One weight of a joined GEMM, as the plain GEMM that it is."""
        each = patches(problem.m, width)
        sizes = {**size_arguments(problem), "n": width, "ldc": width, "batch": 1, "patches": each}
        step = self.step("gemm_reference", problem, each, sizes)
        own = {name: Pointer(name + suffix) for name in ("b", *problem.fused.operands)}
        return replace(step, arguments={**step.arguments, **own, "c_expected": Pointer(f"c{suffix}_expected")})


def reference(spec: Gemm, target: Target) -> Kernel:
    (a, b, _), c = spec.dtypes, spec.result_dtype
    raw_sums = c == "int32" and {a, b} <= _INTEGERS and spec.scale_a == spec.scale_b == "none" and not spec.epilogue
    known_types = {a, b} <= _FLOATS | _INTEGERS and (raw_sums or c in ("fp32", "fp16", "bf16"))
    # Each library that preshuffles has an order of its own, which the key does not name.
    if not (known_types and spec.b_format != "preshuffled" and spec.fused.compilable):
        raise NotImplementedError
    return GemmReference(target=target, spec=spec)
