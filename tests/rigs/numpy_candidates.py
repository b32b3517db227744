"""Another library's kernels for the cpu, written in NumPy."""

import ctypes

import numpy as np

from tilepick.kernels.arrays import from_bytes
from tilepick.kernels.dtypes import DTYPES
from tilepick.kernels.instance import foreign_instance
from tilepick.kernels.provider import Unsupported
from tilepick.profiler.providers import Candidate, Provider


class NumpyCandidate(Candidate):
    """Subclasses define `compute(problem, **operands)`, which returns the last tensor. Operands are float64."""

    toolchain = "numpy"
    op = "gemm"

    def __init__(self, **traits):
        self.__dict__.update(traits)
        self.instance = foreign_instance("numpy", self.op, type(self).__name__, traits, multiples={})

    def bind(self, runtime, problem, addresses):
        *inputs, output = problem.tensors()
        memory = (ctypes.c_char * output.span_bytes).from_address(addresses[output.name])
        kind = np.dtype(DTYPES[output.dtype].numpy)
        result = np.ndarray(output.shape, kind, memory, strides=[kind.itemsize * stride for stride in output.strides])

        def run():
            stored = {t.name: from_bytes(t, runtime.read(addresses[t.name], t.span_bytes)) for t in inputs}
            with np.errstate(all="ignore"):
                result[:] = self.compute(problem, **{name: values.astype(float) for name, values in stored.items()})

        return run


class Offering(Provider):
    library = "numpy"

    def __init__(self, *candidates):
        self.offered = candidates

    def candidates(self, problem, site):
        return self.offered


def scaled(values, scales, scaling, block_rows):
    """An operand [batch, rows, K] of GEMM, with its scales applied as docs/gemm.md describes them."""
    if scaling in ("none", "tensor", "row"):
        return values if scaling == "none" else values * scales.reshape(len(scales), -1, 1)
    rows, depth = (block_rows, 128) if scaling == "block128" else (1, 32)
    return values * scales.repeat(rows, 1).repeat(depth, 2)[:, : values.shape[1], : values.shape[2]]


class RightGemm(NumpyCandidate):
    def compute(self, problem, a, b, scale_a=None, scale_b=None):
        b = scaled(b.swapaxes(1, 2), scale_b, problem.scale_b, 128).swapaxes(1, 2)
        return scaled(a, scale_a, problem.scale_a, 1) @ b


class Fussy(RightGemm):
    """Takes the problems for which the Python expression `takes` holds. With `late`, it refuses only once it runs.

    `fault` names what it gets wrong, always in a way that the tests' timed problems do not show.
    """

    takes, late, fault = "True", False, ""

    def accepts(self, problem):
        return eval(self.takes, dict(problem))

    def supports(self, problem):
        return self.late or self.accepts(problem)

    def bind(self, runtime, problem, addresses):
        if not self.accepts(problem):
            raise Unsupported("not these sizes")
        self.units = runtime.device.units
        return super().bind(runtime, problem, addresses)

    def compute(self, problem, a, b, **scales):
        if self.fault == "end_of_k":
            a[..., problem.k // 128 * 128 or problem.k :] = 0
        if self.fault == "end_of_long_odd_k" and problem.k > 512 and problem.k % 8:
            a[..., -1] = 0
        if self.fault == "scales_in_fp16":
            scales = {name: np.where(values > 65504, np.inf, values) for name, values in scales.items()}
        c = super().compute(problem, a, b, **scales)
        if self.fault == "end_of_m" and problem.m > 128 and problem.m % 2:
            c[:, -1] = 0
        if self.fault == "end_of_n" and problem.n > 256 and problem.n % 2:
            c[..., -1] = 0
        tiles = problem.batch * -(-problem.m // 128) * -(-problem.n // 256)
        if self.fault == "second_tile" and tiles > max(self.units, 12):
            c[-1, -1, -1] += 1
        if self.fault == "reads_the_next_row" and problem.k % 8:
            c[:, :-1] += 0 * a[:, 1:, :1]
        return c
