"""The reference for writing a KV cache; see reference.hpp."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from ...device import Device
from ...families.reference import Reference
from ...instance import Trait
from ...kernel import Kernel
from ...launch import Step
from ...targets import Target
from .problem import KvWrite
from .rowwise import write_members, write_sizes


@dataclass(frozen=True, kw_only=True)
class KvWriteReference(Reference):
    def headers(self) -> Sequence[str]:
        return ["ops/kv_write/reference.hpp"]

    def members(self) -> Mapping[str, Trait]:
        return {**super().members(), **write_members(self.spec)}

    def steps(self, problem: KvWrite, device: Device) -> Sequence[Step]:
        return [self.step("kv_write_reference", problem, problem.rows, write_sizes(problem))]


def reference(spec: KvWrite, target: Target) -> Kernel:
    return KvWriteReference(target=target, spec=spec)
