"""The norm's reference; see reference.hpp."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from ...device import Device
from ...families.reference import Reference
from ...instance import Trait
from ...kernel import Kernel
from ...launch import Step
from ...targets import Target
from .problem import Norm
from .rowwise import norm_members, norm_sizes


@dataclass(frozen=True, kw_only=True)
class NormReference(Reference):
    def headers(self) -> Sequence[str]:
        return ["ops/norm/reference.hpp"]

    def members(self) -> Mapping[str, Trait]:
        return {**super().members(), **norm_members(self.spec)}

    def steps(self, problem: Norm, device: Device) -> Sequence[Step]:
        return [self.step("norm_reference", problem, problem.rows, norm_sizes(problem))]


def reference(spec: Norm, target: Target) -> Kernel:
    return NormReference(target=target, spec=spec)
