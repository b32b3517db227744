"""Stronger baselines than PyTorch's default: cuBLASLt's heuristic candidates, and torch.compile."""

import ctypes
from ctypes import byref, c_float, c_int, c_int64, c_size_t, c_uint64, c_void_p
from functools import cache

from tilepick.kernels.instance import foreign_instance
from tilepick.kernels.provider import Candidate
from tilepick.profiler.providers.pytorch import VendorCandidate

WORKSPACE_BYTES = 64 << 20
HEURISTICS = 8

# From library_types.h, cublas_api.h and cublasLt.h.
TYPES = {"fp32": 0, "fp16": 2, "bf16": 14}
COMPUTE_32F, TRANSPOSE_A, TRANSPOSE_B, MAX_WORKSPACE = 68, 3, 4, 1


class Heuristic(ctypes.Structure):
    _fields_ = (("algorithm", c_uint64 * 8), ("workspace_bytes", c_size_t), ("rest", c_int * 6))


@cache
def library():
    import torch

    return ctypes.CDLL(f"libcublasLt.so.{torch.version.cuda.split('.')[0]}")  # the copy that PyTorch has loaded


def call(name, *arguments):
    if status := getattr(library(), f"cublasLt{name}")(*arguments):
        raise RuntimeError(f"cublasLt{name}: status {status}")


def create(kind, *arguments):
    made = c_void_p()
    call(f"{kind}Create", byref(made), *arguments)
    return made


@cache
def handle():
    return create("")


class Heuristical(Candidate):
    composite = True
    in_place = False  # it may round its partial sums, which the check after timed runs has no allowance for
    startup_s = 10

    def __init__(self, rank, operation, layouts, heuristic):
        self.instance = foreign_instance("cublaslt", "gemm", f"heuristic_{rank}")
        self.operation, self.layouts, self.heuristic = operation, layouts, heuristic

    def workspace(self, problem):
        return self.heuristic.workspace_bytes

    def bind(self, runtime, problem, addresses):
        b, a, c = ((c_void_p(addresses[name]), layout) for name, layout in zip("bac", self.layouts, strict=True))
        scratch = c_void_p(addresses["workspace"]), c_size_t(self.heuristic.workspace_bytes)
        operands = (byref(c_float(1)), *b, *a, byref(c_float(0)), *c, *c)
        stream = c_void_p(runtime.stream)
        return lambda: call("Matmul", handle(), self.operation, *operands, byref(self.heuristic), *scratch, stream)


def cublaslt_candidates(problem):
    """The library is column-major, so it computes the transpose, with B as its first operand."""
    operation = create("MatmulDesc", COMPUTE_32F, TYPES["fp32"])
    for attribute, layout in ((TRANSPOSE_A, problem.layout[1]), (TRANSPOSE_B, problem.layout[0])):
        call("MatmulDescSetAttribute", operation, attribute, byref(c_int(layout == "c")), c_size_t(4))
    a, b, c = (
        create("MatrixLayout", TYPES[problem.dtype], c_uint64(length), c_uint64(lines), c_int64(length))
        for _, lines, length, _, _ in problem.matrices
    )
    preference = create("MatmulPreference")
    call("MatmulPreferenceSetAttribute", preference, MAX_WORKSPACE, byref(c_uint64(WORKSPACE_BYTES)), c_size_t(8))
    found, count = (Heuristic * HEURISTICS)(), c_int()
    call("MatmulAlgoGetHeuristic", handle(), operation, b, a, c, c, preference, HEURISTICS, found, byref(count))
    return [Heuristical(rank, operation, (b, a, c), found[rank]) for rank in range(count.value)]


def swiglu(a, b):
    import torch

    gate, up = (a @ b).chunk(2, dim=-1)
    return torch.nn.functional.silu(gate) * up


def bias_gelu_residual(a, b, bias, residual):
    import torch

    return torch.nn.functional.gelu(torch.addmm(bias, a, b)) + residual


@cache
def compiled(epilogue):
    import torch

    torch._dynamo.config.recompile_limit = 64
    functions = {"swiglu": swiglu, "bias+gelu+residual": bias_gelu_residual}
    return torch.compile(functions[epilogue], dynamic=False, fullgraph=True)


class Compiled(VendorCandidate):
    """torch.compile in its default mode, specialised to the shape."""

    def call(self, torch, problem, tensors):
        operands = [tensors[name] for name in ("a", "b", *problem.fused.operands)]
        operands = [operand[0] if operand.dim() == 3 else operand for operand in operands]
        return lambda: compiled(problem.epilogue)(*operands)
