"""RMS norm: y = x / sqrt(mean(x^2) + 1e-6) * weight, along each row."""

from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, ClassVar, Literal

from pydantic import Field

from tilepick.kernels.dtypes import DTYPES
from tilepick.kernels.families.reference import Reference
from tilepick.kernels.kernel import Kernel, trait
from tilepick.kernels.launch import Pointer, Step
from tilepick.kernels.problem import Extents, Problem
from tilepick.kernels.tensor import Tensor

SOURCE = Path(__file__).with_name("kernel.hpp").read_text()


class RmsNorm(Problem):
    op: ClassVar[str] = "rms_norm"
    compiled: ClassVar[tuple[str, ...]] = ("dtype",)

    rows: Annotated[int, Field(ge=1, le=1 << 22)]
    columns: Annotated[int, Field(ge=1, le=1 << 16)]
    dtype: Literal["fp16", "bf16", "fp32"]

    @property
    def extents(self):
        return Extents(batch=self.rows, m=1, n=1, k=self.columns)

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
        counts = (1,) if target.platform == "host" else (1, 2, 4, 8)
        return [Rowwise(target=target, spec=self, warps=warps, width=width) for warps in counts for width in (1, 4, 8)]

    def reference(self, target):
        return RmsNormReference(target=target, spec=self.specialisation)

    def vendor(self, torch, tensors):
        return lambda: torch.nn.functional.rms_norm(tensors["x"], (self.columns,), tensors["weight"], eps=1e-6)


@dataclass(frozen=True, kw_only=True)
class Rowwise(Kernel):
    family: ClassVar[str] = "rowwise"

    warps: int = trait("w{}")
    width: int = trait("v{}")

    def headers(self):
        return ["reference.hpp"]

    def preamble(self):
        return SOURCE

    def members(self):
        return {"T": DTYPES[self.spec.dtype].cpp, "lanes": self.target.wave_size}

    def limit(self, problem):
        return f"columns must be a multiple of {self.width}" if problem.columns % self.width else None

    def steps(self, problem, device):
        arguments = {"columns": problem.columns} | {name: Pointer(name) for name in ("x", "weight", "y")}
        threads = self.warps * self.target.wave_size
        return [Step("rms_norm", (problem.rows, 1, 1), threads, arguments, shared_bytes=4 * self.warps)]


@dataclass(frozen=True, kw_only=True)
class RmsNormReference(Reference):
    def headers(self):
        return ["reference.hpp"]

    def preamble(self):
        return SOURCE

    def members(self):
        return {**super().members(), "T": DTYPES[self.spec.dtype].cpp}

    def steps(self, problem, device):
        sizes = {"rows": problem.rows, "columns": problem.columns}
        return [self.step("rms_norm_reference", problem, problem.rows, sizes)]
