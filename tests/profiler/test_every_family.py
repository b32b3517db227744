"""What every kernel family of every operation must withstand: a shared GPU, and offsets past 32 bits."""

import ctypes
import mmap

import numpy as np
import pytest
from ml_dtypes import bfloat16

from rigs.checking import assert_right, runtime
from rigs.planted import planted
from tilepick.kernels.ops.gemm import Gemm
from tilepick.kernels.problem import operations
from tilepick.profiler.providers.own import KernelCandidate
from tilepick.profiler.sharing import sharing_faults
from tilepick.profiler.trial import POISON

MAP_NORESERVE = 0x4000


def way(kernel):
    """How an instance works, whatever its sizes: its family, named traits and flags, and how blocks cooperate."""
    choices = [value for value in kernel.traits.values() if isinstance(value, str | bool)]
    return *choices, *(kernel.traits.get(name, 1) > 1 for name in ("split_k", "cluster_m", "cluster_n"))


def kinds(problem, target):
    supported = [kernel for kernel in problem.kernels(target) if kernel.supports(problem)]
    return list({way(kernel): kernel for kernel in reversed(supported)}.values())


def shared_cases(op, target):
    problems = list(operations()[op].examples())
    if op == "gemm" and target.platform != "host":  # more tiles than compute units
        problems.insert(0, Gemm(m=2048, n=4096, k=1024, dtype="bf16"))
    return new_kinds(problems, target)


def new_kinds(problems, target):
    """Problems with the kinds of instance that no earlier one has covered."""
    seen = set()
    for problem in problems:
        fresh = [kernel for kernel in kinds(problem, target) if way(kernel) not in seen]
        seen.update(map(way, fresh))
        if fresh:
            yield problem, fresh


@pytest.mark.parametrize(
    "device", [pytest.param("cpu", marks=pytest.mark.slow), pytest.param("gpu", marks=pytest.mark.gpu)]
)
@pytest.mark.parametrize("op", operations())
def test_shared_device(op, device):
    on, faults = runtime(device), []
    cases = list(shared_cases(op, on.target))
    list(on.cache.build(kernel.program for _, kernels in cases for kernel in kernels))
    for problem, kernels in cases:
        for kernel in kernels:
            faults += [f"{kernel.name} on {problem} {fault}" for fault in sharing_faults(on, problem, kernel)]
    assert cases and not faults, "\n".join(faults)


@pytest.mark.gpu
@pytest.mark.parametrize("op", operations())
def test_with_no_guard_bands(op):
    """For compute-sanitizer, which then sees any access past a tensor's ends; see docs/profiling.md."""
    on = runtime("gpu")
    cases = list(new_kinds([probe for example in operations()[op].examples() for probe in example.probes()], on.target))
    assert cases
    for problem, kernels in cases:
        assert_right(problem, kernels, on, guard_bytes=0)


def test_the_check_notices_a_kernel_that_needs_a_clean_workspace():
    problem = Gemm(m=4, n=8, k=8, dtype="bf16")
    right, fussy = planted(problem, "none", "needs_clean_workspace")
    assert sharing_faults(runtime(), problem, right) == []
    assert "dirty workspace" in sharing_faults(runtime(), problem, fussy)[0]


# Three rows this far apart put the last one on each side of 2^31 and 2^32, counted in bytes and in elements.
STRIDES = [(1 << bits) + offset for bits in (29, 30, 31) for offset in (-64, 64)]


def far_apart(operand, stride):
    return Gemm(**{"m": 3, "n": 3 if operand == "ldb" else 16, "k": 1024, operand: stride}, dtype="bf16")


@pytest.mark.gpu
@pytest.mark.parametrize("stride", STRIDES)
@pytest.mark.parametrize("operand", ["lda", "ldb", "ldc"])
def test_offsets_past_32_bits_on_the_gpu(operand, stride):
    on = runtime("gpu")
    if on.free_bytes() < 10 * stride:
        pytest.skip("needs more memory")
    problem = far_apart(operand, stride)
    assert_right(problem, kinds(problem, on.target), on)


@pytest.mark.parametrize("stride", STRIDES)
def test_offsets_past_32_bits_on_the_cpu(stride):
    """In address space of which only the rows are ever touched. The verifier's guard fills would touch all of it."""
    on = runtime()
    problem = Gemm(m=3, n=3, k=32, dtype="bf16", lda=stride, ldb=stride, ldc=stride)
    space = mmap.mmap(-1, 6 * stride + (1 << 20), mmap.MAP_PRIVATE | MAP_NORESERVE)
    rows = np.frombuffer(space, bfloat16, 3 * stride).reshape(3, stride)
    base = ctypes.addressof(ctypes.c_char.from_buffer(space))
    rows[:, :64] = np.random.default_rng(0).integers(-2, 3, (3, 64))
    expected = rows[:, :32].astype(float) @ rows[:, 32:64].astype(float).T
    addresses = {"a": base, "b": base + 64, "c": base + 128, "workspace": base + 6 * stride}
    for kernel in kinds(problem, on.target):
        rows[:, 64:67].view(np.uint16)[:] = POISON & 0xFFFF
        KernelCandidate(kernel).run(on, problem, addresses)
        assert (rows[:, 64:67].astype(float) == expected).all(), kernel.name
