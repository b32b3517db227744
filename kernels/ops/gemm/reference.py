"""GEMM's reference; see reference.hpp."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from ...device import Device
from ...dtypes import DTYPES
from ...families.reference import Reference, format_source, patches
from ...instance import Trait
from ...kernel import Kernel
from ...launch import Step
from ...targets import Target
from .problem import Gemm
from .tile import size_arguments

_FLOATS = {"fp32", "fp16", "bf16", "fp8", "fp8_fnuz", "fp4"}
_INTEGERS = {"int8", "int4"}


@dataclass(frozen=True, kw_only=True)
class GemmReference(Reference):
    def headers(self) -> Sequence[str]:
        return ["ops/gemm/reference.hpp"]

    def preamble(self) -> str:
        formats = (
            format_source(f"Format{name.upper()}", quantisation, name, f"scale_{name}", f"zero_{name}")
            for name, quantisation in zip("ab", self.spec.quantisations, strict=True)
        )
        return "\n".join([*formats, self.spec.fused.source(exact=True)])

    def members(self) -> Mapping[str, Trait]:
        types = {"A": "FormatA", "B": "FormatB", "C": str(DTYPES[self.spec.dtypes[2]].cpp), "Fused": "tile::Fused"}
        return {**super().members(), **types, "a_k_major": self.spec.k_major[0], "b_k_major": self.spec.k_major[1]}

    def steps(self, problem: Gemm, device: Device) -> Sequence[Step]:
        each = patches(problem.m, problem.columns)
        sizes = {**size_arguments(problem), "batch": problem.batch, "patches": each}
        return [self.step("gemm_reference", problem, problem.batch * each, sizes)]


def reference(spec: Gemm, target: Target) -> Kernel:
    a, b, c = spec.dtypes
    raw_sums = c == "int32" and {a, b} <= _INTEGERS and spec.scale_a == spec.scale_b == "none" and not spec.epilogue
    known_types = {a, b} <= _FLOATS | _INTEGERS and (raw_sums or c in ("fp32", "fp16", "bf16"))
    # Each library that preshuffles has an order of its own, which the key does not name.
    if not (known_types and spec.b_format == "plain" and spec.fused.compilable):
        raise NotImplementedError
    return GemmReference(target=target, spec=spec)
