"""RMS norm: y = x / sqrt(mean(x^2) + 1e-6) * weight, along each row."""

from dataclasses import dataclass
from itertools import product
from pathlib import Path
from typing import Annotated, ClassVar, Literal

from pydantic import Field

from tilepick.kernels.families.rowwise import Rowwise
from tilepick.kernels.function_reference import FunctionReference
from tilepick.kernels.launch import Pointer
from tilepick.kernels.problem import Problem
from tilepick.kernels.tensor import Tensor

SOURCE = Path(__file__).with_name("kernel.hpp").read_text()


class RmsNorm(Problem):
    op: ClassVar[str] = "rms_norm"
    compiled: ClassVar[tuple[str, ...]] = ("dtype",)

    rows: Annotated[int, Field(ge=1, le=1 << 22)]
    columns: Annotated[int, Field(ge=1, le=1 << 16)]
    dtype: Literal["fp16", "bf16", "fp32"]

    @property
    def flops(self):
        return 4 * self.rows * self.columns

    def tensors(self):
        shape = (self.rows, self.columns)
        return [
            Tensor.packed("x", self.dtype, shape),
            Tensor.packed("weight", self.dtype, (self.columns,)),
            Tensor.packed("y", self.dtype, shape, "output"),
        ]

    @classmethod
    def examples(cls):
        return [cls(rows=8, columns=256, dtype=dtype) for dtype in ("bf16", "fp16", "fp32")]

    def probes(self):
        return [self.replace(rows=3, columns=67), self.replace(rows=70, columns=8 * 515)]

    def space(self, target):
        sizes = product((1, 2, 4, 8), (1, 4, 8))
        return [RmsNormKernel(target=target, spec=self, warps=warps, width=width) for warps, width in sizes]

    def reference(self, target):
        return FunctionReference(lambda x, weight: x / ((x * x).mean(axis=1, keepdims=True) + 1e-6) ** 0.5 * weight)

    def vendor(self, torch, tensors):
        return lambda: torch.nn.functional.rms_norm(tensors["x"], (self.columns,), tensors["weight"], eps=1e-6)


@dataclass(frozen=True, kw_only=True)
class RmsNormKernel(Rowwise):
    def preamble(self):
        return SOURCE

    def limit(self, problem):
        return f"columns must be a multiple of {self.width}" if problem.columns % self.width else None

    def steps(self, problem, device):
        arguments = {"columns": problem.columns} | {name: Pointer(name) for name in ("x", "weight", "y")}
        return [self.row_step("rms_norm", problem.rows, arguments)]
