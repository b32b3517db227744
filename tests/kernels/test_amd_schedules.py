"""GEMM's persistent and stream-K schedules on CDNA. The simulator runs one block at a time, so a block that waited for
another would fail."""

import pytest

from rigs.checking import assert_right
from rigs.sampling import sampled
from rigs.simulator import simulator
from tilepick.kernels.cache import CodeCache
from tilepick.kernels.device import Device
from tilepick.kernels.ops.gemm.persistent import SCHEDULERS
from tilepick.kernels.problem import parse_key
from tilepick.kernels.reflection import filter_kernels
from tilepick.kernels.targets import TARGETS
from tilepick.kernels.toolchain.resources import read_resources
from tilepick.profiler.recipes import Rigour

UNITS = 2
# In tiles of 128x128 or more, each has a whole round of tiles for so few units, and most have some left over.
PROBLEMS = {
    "ragged": "gemm:batch=5,m=21,n=70,k=216,dtype=bf16,lda=224,epilogue=bias+relu",
    "rows and columns": "gemm:m=261,n=520,k=136,dtype=fp16",
    "one step": "gemm:batch=7,m=3,n=16,k=16,dtype=int8,out_dtype=int32",
    "gated": "gemm:batch=5,m=20,n=80,k=192,dtype=fp16,epilogue=swiglu",
    "joined": "gemm:m=270,n=288,k=136,dtype=bf16,joined=3,n2=16,n3=8",
    "block scales": "gemm:batch=5,m=19,n=48,k=400,dtype={fp8},scale_a=block128,scale_b=block128",
    "transposed": "gemm:batch=5,m=24,n=40,k=203,dtype=bf16,layout=crr",
}


def scheduled(arch, key, *where):
    problem = parse_key(key.format(fp8={"gfx90a": "int8", "gfx942": "fp8_fnuz", "gfx950": "fp8"}[arch]))
    kernels = filter_kernels(problem.kernels(TARGETS[arch]), [f"scheduler={','.join(SCHEDULERS)}", *where])
    assert kernels and all(kernel.supports(problem) for kernel in kernels)
    return problem, kernels


def assert_sound(arch, problem, kernels):
    assert_right(problem, kernels, simulator(arch, UNITS), guard_bytes=0, rigour=Rigour.EXACT)
    for kernel in kernels:
        resources = read_resources(kernel, CodeCache().get(kernel.program))
        assert not any(each.scratch_bytes for each in resources), kernel.name
        assert resources[0].blocks_per_unit >= kernel.resident, kernel.name


def test_stream_k_takes_whole_tiles_and_then_shares_the_last():
    problem, (kernel,) = scheduled("gfx942", PROBLEMS["ragged"], "scheduler=streamk", "block_m=128")
    assert [step.grid[0] for step in kernel.steps(problem, Device("gfx942", UNITS))] == [4, 1]
    assert_sound("gfx942", problem, [kernel])


@pytest.mark.slow
@pytest.mark.sampled(3)
@pytest.mark.parametrize("name", PROBLEMS)
@pytest.mark.parametrize("scheduler", SCHEDULERS)
@pytest.mark.parametrize("arch", ["gfx90a", "gfx942", "gfx950"])
def test_each_kind_of_operand(arch, scheduler, name):
    problem, kernels = scheduled(arch, PROBLEMS[name], f"scheduler={scheduler}")
    assert_sound(arch, problem, sampled(kernels, 1))


@pytest.mark.parametrize("units", [1, 38, 304, 999])
@pytest.mark.parametrize("sizes", ["m=1,n=8,k=8", "m=128,n=256,k=65536", "m=4000,n=4000,k=128", "m=9999,n=9999,k=4096"])
def test_the_workspace_holds_the_last_slot(sizes, units):
    problem, kernels = scheduled("gfx942", f"gemm:{sizes},dtype=bf16", "scheduler=streamk")
    for kernel in kernels:
        workers = kernel.steps(problem, Device("gfx942", units))[0].grid[0]
        shared_tiles = kernel.tiles(problem) % workers
        sharers = min(workers, shared_tiles * -(-problem.k // kernel.block_k))
        assert (sharers + shared_tiles - 1) * kernel.block_m * kernel.block_n * 4 <= kernel.workspace(problem)
