"""Small operations that between them use every kind of operand, each with a right kernel and planted wrong ones.

None of them poses as M x N x K. An operation's instances share a program, so each compiles once.
"""

from dataclasses import dataclass
from pathlib import Path
from random import Random
from typing import ClassVar, Literal

import numpy as np

from tilepick.kernels.dtypes import DTYPES
from tilepick.kernels.families.reference import Reference, format_source
from tilepick.kernels.function_reference import FunctionReference, Within
from tilepick.kernels.kernel import Kernel, trait
from tilepick.kernels.launch import Pointer, Step, ceil_div
from tilepick.kernels.problem import Problem, Size
from tilepick.kernels.quantisation import WHOLE, Packing, Quantisation
from tilepick.kernels.tensor import Tensor

FAULTS = (
    "none", "keeps_last_residual", "halves_range", "transposes_scales", "skips_a_scale", "truncates", "overflows",
    "ignores_zeros", "ignores_packing", "swaps_nibbles", "narrows_scales", "divides_scales",
    "ignores_mask", "multiplies_by_mask", "signs_bytes", "miscounts", "nudges_another_slot",
)  # fmt: skip
SOURCE = f"enum Fault {{ {', '.join(FAULTS)} }};\n" + Path(__file__).with_suffix(".hpp").read_text()


class Small(Problem):
    """`judge` chooses the reference, so that one kernel can be put before each kind."""

    judge: Literal["numpy", "torch", "kernel"] = "numpy"

    @property
    def flops(self):
        return 2 * self.tensors()[0].elements

    @property
    def lines(self):
        return self.rows

    @property
    def sizes(self):
        return {name: value for name, value in self if type(value) is int}

    def members(self):
        return {}

    def planted(self, target, *faults):
        return [Planted(target=target, spec=self.specialisation, fault=fault) for fault in faults]

    def space(self, target):
        return self.planted(target, "none")

    def reference(self, target):
        if self.judge == "kernel":
            return SmallReference(target=target, spec=self.specialisation)
        return FunctionReference(getattr(self, f"in_{self.judge}"), self.judge)

    def formats(self):
        return ""


class AddAndQuantise(Small):
    """residual += x, in place, and y is the sum in 8 bits: with a scale for each 32 columns, or under a given one."""

    op: ClassVar[str] = "add_and_quantise"
    compiled: ClassVar[tuple[str, ...]] = ("dtype", "scales")

    rows: Size
    columns: Size
    dtype: Literal["fp8", "fp8_fnuz", "int8"] = "fp8"
    scales: Literal["by_row", "by_column", "static"] = "by_row"

    @classmethod
    def examples(cls):
        return [cls(rows=5, columns=70)]

    def probes(self):
        return [self.replace(rows=5, columns=70)]

    @property
    def highest(self):
        return {"fp8": 448, "fp8_fnuz": 240, "int8": 127}[self.dtype]

    def tensors(self):
        shape, static = (self.rows, self.columns), self.scales == "static"
        quantisation = Quantisation(self.dtype, (WHOLE, WHOLE) if static else (1, 32))
        order = (1, 0) if self.scales == "by_column" else None
        return [
            Tensor.packed("x", "bf16", shape),
            Tensor.packed("residual", "bf16", shape, "updated"),
            *Tensor.packed("y", self.dtype, shape, "output").quantised(quantisation, static=static, order=order),
        ]

    def members(self):
        flags = {"static_scale": self.scales == "static", "scales_by_column": self.scales == "by_column"}
        return {"Out": DTYPES[self.dtype].cpp, "highest": self.highest, **flags}

    def in_numpy(self, x, residual):
        residual += x
        groups = np.pad(abs(residual), ((0, 0), (0, -self.columns % 32))).reshape(self.rows, -1, 32)
        scales = np.maximum(groups.max(-1), 2.0**-20) / self.highest
        return {"residual": residual, "y": residual, "y_scale": scales.T if self.scales == "by_column" else scales}

    def in_torch(self, x, residual):
        import torch

        residual += x
        groups = [group.abs().amax(-1, keepdim=True) for group in residual.split(32, dim=-1)]
        return residual, residual, torch.cat(groups, -1).clamp(min=2.0**-20) / self.highest


PAIRS = Packing("pairs", lines=(2,), along=(4, 2), order=(2, 1, 0))
WEIGHTS = {
    "symmetric": Quantisation("int4", (1, 32), "bf16"),
    "biased": Quantisation("uint4", (1, 32), zero_point=8),
    "zeros": Quantisation("uint4", (1, 32), zero_point="uint4", packing=PAIRS),
    "mxfp4": Quantisation("fp4", (1, 32), "e8m0"),
}


class WeightOnly(Small):
    """y = x w^T, with 4-bit weights."""

    op: ClassVar[str] = "weight_only"
    compiled: ClassVar[tuple[str, ...]] = ("weights",)

    m: Size
    n: Size
    k: Size
    weights: str

    @classmethod
    def examples(cls):
        return [cls(m=3, n=22, k=104, weights="zeros")]

    def probes(self):
        return [self.replace(m=3, n=22, k=104)]

    def canonical(self):
        self.tensors()  # which refuses sizes that are not whole tiles of the packing
        return {}

    @property
    def flops(self):
        return 2 * self.m * self.n * self.k

    @property
    def lines(self):
        return self.n

    def tensors(self):
        return [
            Tensor.packed("x", "bf16", (self.m, self.k)),
            *Tensor.packed("w", "int4", (self.n, self.k)).quantised(WEIGHTS[self.weights]),
            Tensor.packed("y", "bf16", (self.m, self.n), "output"),
        ]

    def members(self):
        weights = WEIGHTS[self.weights]
        has_zeros = isinstance(weights.zero_point, str)
        types = {"W": DTYPES[weights.dtype].cpp, "Scale": DTYPES[weights.scale_dtype].cpp}
        zeros = {"has_zeros": has_zeros, "zero_point": 0 if has_zeros else weights.zero_point}
        return {**types, **zeros, "packed": bool(weights.packing), "X": "FormatX", "Weights": "FormatW"}

    def formats(self):
        weights = format_source("FormatW", WEIGHTS[self.weights], "w", "w_scale", "w_zero")
        return format_source("FormatX", Quantisation("bf16"), "x", "", "") + weights

    def in_numpy(self, x, w):
        return x @ w.T

    in_torch = in_numpy


class MaskedScatter(Small):
    """cache[slots] += x where the mask is set. Also how many are set in each row, and which bytes are over 100."""

    op: ClassVar[str] = "masked_scatter"
    compiled: ClassVar[tuple[str, ...]] = ()

    rows: Size
    columns: Size

    @classmethod
    def examples(cls):
        return [cls(rows=9, columns=37)]

    def probes(self):
        return self.examples()

    def tensors(self):
        rows, columns = shape = self.rows, self.columns
        return [
            Tensor.packed("x", "fp32", shape),
            Tensor.packed("mask", "bool", shape),
            Tensor.packed("codes", "uint8", shape),
            Tensor.packed("slots", "int64", (rows,), "index", lambda seed: Random(seed).sample(range(2 * rows), rows)),
            Tensor("cache", "fp32", (2 * rows + 1, columns), (columns + 3, 1), "updated"),
            Tensor.packed("counts", "int64", (rows,), "output"),
            Tensor.packed("flags", "bool", shape, "output"),
        ]

    def in_numpy(self, x, mask, codes, slots, cache):
        cache[slots] += np.where(mask, x, 0)
        tolerance = np.full(cache.shape, -1.0)
        tolerance[slots] = 2.0**-23
        return Within(cache, tolerance), mask.sum(-1), codes > 100


@dataclass(frozen=True, kw_only=True)
class SmallReference(Reference):
    def headers(self):
        return ["reference.hpp"]

    def preamble(self):
        return SOURCE + self.spec.formats()

    def members(self):
        return {**super().members(), **self.spec.members()}

    def steps(self, problem, device):
        return [self.step(f"{problem.op}_reference", problem, problem.lines, problem.sizes)]


@dataclass(frozen=True, kw_only=True)
class Planted(Kernel):
    family: ClassVar[str] = "planted"

    fault: str = trait("{}", compiled=False)

    headers, preamble = SmallReference.headers, SmallReference.preamble

    def members(self):
        return {"threads": self.target.wave_size, **self.spec.members()}

    def steps(self, problem, device):
        pointers = {tensor.name: Pointer(tensor.name) for tensor in problem.tensors()}
        arguments = {**problem.sizes, **pointers, "fault": FAULTS.index(self.fault)}
        threads = self.target.wave_size
        return [Step(problem.op, (ceil_div(problem.lines, threads), 1, 1), threads, arguments)]
