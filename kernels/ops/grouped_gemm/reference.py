"""Grouped GEMM's reference; see reference.hpp."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from ...device import Device
from ...dtypes import DTYPES
from ...families.reference import PATCH_SIDE, Reference, operand_formats, patches
from ...instance import Trait
from ...kernel import Kernel
from ...launch import Step
from ...targets import Target
from .problem import GroupedGemm
from .tile import size_arguments


@dataclass(frozen=True, kw_only=True)
class GroupedReference(Reference):
    def headers(self) -> Sequence[str]:
        return ["ops/grouped_gemm/reference.hpp"]

    def preamble(self) -> str:
        return operand_formats(*self.spec.quantisations) + str(self.spec.fused.source(exact=True))

    def members(self) -> Mapping[str, Trait]:
        types = {"A": "FormatA", "B": "FormatB", "C": str(DTYPES[self.spec.dtypes[2]].cpp), "Fused": "tile::Fused"}
        return {**super().members(), **types, "b_k_major": self.spec.layout == "rcr"}

    def steps(self, problem: GroupedGemm, device: Device) -> Sequence[Step]:
        most = patches(problem.m + problem.groups * PATCH_SIDE, problem.columns)
        return [self.step("grouped_gemm_reference", problem, most, size_arguments(problem))]


def reference(spec: GroupedGemm, target: Target) -> Kernel:
    if not spec.has_kernels:
        raise NotImplementedError
    return GroupedReference(target=target, spec=spec)
