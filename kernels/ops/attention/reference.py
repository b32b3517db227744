"""Attention's reference; see reference.hpp."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import ClassVar

from ...device import Device
from ...families.reference import Reference
from ...instance import Trait
from ...kernel import Kernel
from ...launch import Step, ceil_div
from ...targets import Target
from .problem import Attention
from .tile import operand_members, size_arguments


@dataclass(frozen=True, kw_only=True)
class AttentionReference(Reference):
    CHUNK: ClassVar[int] = 64
    MAX_SHARED_BYTES: ClassVar[int] = 60_000

    @property
    def _row_bytes(self) -> int:
        return int(8 * (self.spec.head_dim + 2 * self.spec.width("v") + self.CHUNK + 4))

    @property
    def rows(self) -> int:
        """Of a block; none if a head is too large."""
        return min(8, self.MAX_SHARED_BYTES // self._row_bytes)

    @property
    def shared_bytes(self) -> int:
        return self.rows * self._row_bytes + 8 * self.CHUNK

    def headers(self) -> Sequence[str]:
        return ["ops/attention/reference.hpp"]

    def members(self) -> Mapping[str, Trait]:
        shape = {"rows": self.rows, "chunk": self.CHUNK, "shared_bytes": self.shared_bytes}
        return {**super().members(), **operand_members(self.spec), **shape}

    def steps(self, problem: Attention, device: Device) -> Sequence[Step]:
        blocks = ceil_div(problem.seq_q * problem.group, self.rows)
        sizes = {**size_arguments(problem, ("q", "k", "v")), "scale": problem.softmax_scale, "blocks": blocks}
        threads = problem.batch * problem.key_heads * blocks * self.threads
        return [replace(self.step("attention_reference", problem, threads, sizes), shared_bytes=self.shared_bytes)]


def reference(spec: Attention, target: Target) -> Kernel:
    kernel = AttentionReference(target=target, spec=spec)
    if not (spec.plain and spec.dtype in ("fp16", "bf16", "fp32") and kernel.rows):
        raise NotImplementedError
    return kernel
