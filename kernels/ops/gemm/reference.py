"""GEMM's reference; see reference.hpp."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from ...device import Device
from ...dtypes import DTYPES
from ...families.reference import Reference, patches
from ...instance import Trait
from ...kernel import Kernel
from ...launch import Step
from ...targets import Target
from .problem import Gemm
from .tile import layout_members, size_arguments


@dataclass(frozen=True, kw_only=True)
class GemmReference(Reference):
    def headers(self) -> Sequence[str]:
        return ["ops/gemm/reference.hpp"]

    def preamble(self) -> str:
        return str(self.spec.fused.source(exact=True))

    def members(self) -> Mapping[str, Trait]:
        a, _, c = (str(DTYPES[dtype].cpp) for dtype in self.spec.dtypes)
        return {**super().members(), **layout_members(self.spec), "T": a, "C": c, "Fused": "tile::Fused"}

    def steps(self, problem: Gemm, device: Device) -> Sequence[Step]:
        each = patches(problem.m, problem.columns)
        sizes = {**size_arguments(problem), "batch": problem.batch, "patches": each}
        return [self.step("gemm_reference", problem, problem.batch * each, sizes)]


def reference(spec: Gemm, target: Target) -> Kernel:
    return GemmReference(target=target, spec=spec)
