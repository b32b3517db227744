"""Attention's references; see reference.hpp and backward_reference.hpp."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import ClassVar

from ...device import Device
from ...families.reference import Reference
from ...instance import Trait
from ...kernel import Kernel
from ...launch import Argument, Step, ceil_div
from ...targets import Target
from .operands import has_known_types, operand_members, size_arguments, strided
from .problem import Attention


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

    def _step(self, entry: str, problem: Attention, blocks: int, more: Mapping[str, Argument]) -> Step:
        sizes = {**size_arguments(problem), **strided(problem, "qkv"), "scale": problem.softmax_scale, **more}
        return replace(self.step(entry, problem, blocks * self.threads, sizes), shared_bytes=self.shared_bytes)

    def steps(self, problem: Attention, device: Device) -> Sequence[Step]:
        blocks = ceil_div(problem.seq_q * problem.group, self.rows)
        more = {"blocks": blocks, "softcap": float(problem.softcap)}
        return [self._step("attention_reference", problem, problem.batch * problem.key_heads * blocks, more)]


@dataclass(frozen=True, kw_only=True)
class BackwardReference(AttentionReference):
    @property
    def _row_bytes(self) -> int:
        return int(16 * (self.spec.head_dim + self.spec.width("v") + self.CHUNK) + 8)

    def headers(self) -> Sequence[str]:
        return ["ops/attention/backward_reference.hpp"]

    def steps(self, problem: Attention, device: Device) -> Sequence[Step]:
        blocks, key_blocks = ceil_div(problem.seq_q, self.rows), ceil_div(problem.seq_kv, self.rows)
        more = {"blocks": blocks, "key_blocks": key_blocks, "key_tokens": problem.sizes("k").token}
        count = problem.batch * (problem.heads * blocks + problem.key_heads * key_blocks)
        return [self._step("attention_backward_reference", problem, count, strided(problem, ["out"]) | more)]


def reference(spec: Attention, target: Target) -> Kernel:
    backward = spec.direction == "backward"
    kernel = (BackwardReference if backward else AttentionReference)(target=target, spec=spec)
    known = has_known_types(spec) or (spec.plain and spec.dtype == "fp32")
    if not (known and kernel.rows and (spec.plain or not backward)):
        raise NotImplementedError
    return kernel
