"""The kernel that writes a KV cache; see rowwise.hpp."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from ...arithmetic import maximum
from ...device import Device
from ...dtypes import DTYPES
from ...families.rowwise import Rowwise
from ...instance import Trait
from ...kernel import trait
from ...launch import Argument, Pointer, Step, ceil_div, reciprocal
from .problem import KvWrite


def write_members(spec: KvWrite) -> dict[str, Trait]:
    types = {"T": spec.dtype, "Stored": spec.kv_dtype or spec.dtype}
    flags = {"normalises": spec.norm != "none", "plus_one": spec.norm == "plus_one"}
    flags |= {"rotates": spec.rotary != "none", "pairs": spec.rotary == "pairs"}
    return {**{name: str(DTYPES[dtype].cpp) for name, dtype in types.items()}, **flags}


def write_strides(problem: KvWrite) -> dict[str, int]:
    cache = zip(("cache_page", "cache_token", "cache_head"), problem.cache("k").strides, strict=False)
    return {f"{name}_token": problem.operand(name).strides[0] for name in "qkv"} | dict(cache)


def write_sizes(problem: KvWrite) -> dict[str, Argument]:
    names = ("rows", "heads", "key_heads", "head_dim", "turned", "page_size")
    return {**{name: getattr(problem, name) for name in names}, **write_strides(problem), "eps": float(problem.eps)}


@dataclass(frozen=True, kw_only=True)
class RowwiseWrite(Rowwise):
    sharers: int = trait("t{}")  # threads that share a head

    def headers(self) -> Sequence[str]:
        return ["ops/kv_write/rowwise.hpp"]

    def members(self) -> Mapping[str, Trait]:
        return {**super().members(), **write_members(self.spec)}

    def limit(self, problem: KvWrite) -> str | None:
        together = problem.turned // 2 if self.spec.rotary == "halves" else problem.turned
        if any(size % self.width for size in (problem.head_dim, together, *write_strides(problem).values())):
            return (
                f"it needs a head, the parts of it that turn together, and the strides to be multiples of {self.width}"
            )
        if maximum(problem.rows * self.sharers, problem.head_dim, problem.page_size) >= 1 << 30:
            return "it counts its threads and a head's elements in 30 bits"
        return None

    def steps(self, problem: KvWrite, device: Device) -> Sequence[Step]:
        arguments = write_sizes(problem) | {tensor.name: Pointer(tensor.name) for tensor in problem.tensors()}
        arguments["by_token_rows"] = reciprocal(problem.heads + 2 * problem.key_heads)
        return [
            self.row_step(
                "kv_write", ceil_div(problem.rows, self.threads // self.sharers), arguments, across_waves=False
            )
        ]
