"""The rotary embedding's reference; see reference.hpp."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from ...device import Device
from ...dtypes import DTYPES
from ...families.reference import Reference
from ...instance import Trait
from ...kernel import Kernel
from ...launch import Step
from ...targets import Target
from .problem import STRIDES, Rotary


@dataclass(frozen=True, kw_only=True)
class RotaryReference(Reference):
    def headers(self) -> Sequence[str]:
        return ["ops/rotary/reference.hpp"]

    def members(self) -> Mapping[str, Trait]:
        return {**super().members(), "T": str(DTYPES[self.spec.dtype].cpp)}

    def steps(self, problem: Rotary, device: Device) -> Sequence[Step]:
        sizes = {name: int(getattr(problem, name)) for name in ("batch", "heads", "tokens", "head_dim", "own_tables")}
        sizes |= dict(zip(STRIDES, problem.tensors()[0].strides, strict=False))
        return [self.step("rotary_reference", problem, problem.rows * problem.head_dim, sizes)]


def reference(spec: Rotary, target: Target) -> Kernel:
    return RotaryReference(target=target, spec=spec)
