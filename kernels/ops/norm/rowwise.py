"""The norm's kernel; see rowwise.hpp."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from ...device import Device
from ...dtypes import DTYPES
from ...families.rowwise import Rowwise
from ...instance import Trait
from ...kernel import trait
from ...launch import Argument, Pointer, Step, ceil_div
from ...scalings import SCALE_BLOCK
from .problem import Norm


def norm_members(spec: Norm) -> dict[str, Trait]:
    """What is compiled in, for the kernel and for the reference."""
    return {
        "T": str(DTYPES[spec.dtype].cpp),
        "Out": str(DTYPES[spec.out_dtype or spec.dtype].cpp),
        "normalises": spec.kind != "none",
        "centres": spec.kind == "layer",
        "weighted": spec.weighted,
        "plus_one": spec.weight == "plus_one",
        "biased": spec.bias,
        "adds": spec.residual,
        "by_row": spec.scaling == "row",
        "by_block": spec.scaling == "block128",
        "given_scale": spec.scaling == "static",
    }


def norm_sizes(problem: Norm) -> dict[str, Argument]:
    sizes = {"rows": problem.rows, "columns": problem.columns, "ldx": problem.x_stride, "eps": problem.eps}
    if problem.scaling == "block128":
        strides = (1, problem.rows) if problem.scale_transposed else (problem.columns // SCALE_BLOCK, 1)
        sizes["scale_row_stride"], sizes["scale_block_stride"] = strides
    return {**sizes}


@dataclass(frozen=True, kw_only=True)
class RowwiseNorm(Rowwise):
    sharers: int = trait("t{}")  # threads that take one row
    runs: int = trait("r{}")  # of `width` elements, that a thread has at once
    held: bool = trait("held", default=False)  # the row stays in registers, and so is read once
    overlap: bool = trait("overlap", compiled=False, default=False)  # starts while the previous kernel ends

    def rules(self) -> Mapping[str, bool]:
        several_rows, block_lanes = self.sharers < self.threads, SCALE_BLOCK // self.width
        return {
            **super().rules(),
            "rows that share a block are held by part of a wave": not several_rows
            or (self.held and self.target.wave_size % self.sharers == 0),
            "a block of scales lies in one wave": self.spec.scaling != "block128"
            or min(self.sharers, self.target.wave_size) % block_lanes == 0,
        }

    def headers(self) -> Sequence[str]:
        return ["ops/norm/rowwise.hpp"]

    def members(self) -> Mapping[str, Trait]:
        return {**super().members(), **norm_members(self.spec)}

    def limit(self, problem: Norm) -> str | None:
        if (problem.columns | problem.x_stride) % self.width:
            return f"it needs the columns and ldx to be multiples of {self.width}"
        if self.held and problem.columns > (most := self.sharers * self.runs * self.width):
            return f"it holds at most {most} columns"
        if problem.rows * self.sharers >= 1 << 31:
            return "the grid would be too large"
        return None

    def steps(self, problem: Norm, device: Device) -> Sequence[Step]:
        arguments = norm_sizes(problem) | {tensor.name: Pointer(tensor.name) for tensor in problem.tensors()}
        across_waves = self.sharers > self.target.wave_size and (problem.kind != "none" or problem.scaling == "row")
        step = self.row_step("norm", ceil_div(problem.rows, self.threads // self.sharers), arguments, across_waves)
        return [replace(step, overlap=self.overlap)]
