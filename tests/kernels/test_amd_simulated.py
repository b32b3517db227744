"""AMD's GEMM instances, and sm80's, against the reference in the simulator."""

import pytest

from rigs.covers import choices, gemm_kernels
from rigs.sampling import sampled
from rigs.simulator import AMD_TARGETS, assert_simulated, simulator
from tilepick.kernels.ops.gemm import Gemm
from tilepick.kernels.reflection import filter_kernels
from tilepick.kernels.targets import TARGETS
from tilepick.profiler.checkup import cover


def ragged(kernel):
    """Part of a second tile each way and of a fourth step, as odd as the instance allows."""
    aligned = kernel.traits.get("aligned", True)
    odd = 16 if aligned else 3
    sizes = {"m": kernel.block_m + odd, "n": kernel.block_n + 2 * odd, "k": 3 * kernel.block_k + odd}
    return kernel.spec.replace(**sizes, align=16 if aligned else 4)


def smallest_first(arch):
    return sorted(gemm_kernels(arch), key=lambda kernel: kernel.block_m * kernel.block_n * kernel.block_k)


@pytest.mark.slow
@pytest.mark.parametrize("arch", [*AMD_TARGETS, "sm80"])
def test_each_atom_and_pipeline(arch):
    def parts(kernel):
        size = kernel.stage_bytes // (kernel.block_m + kernel.block_n) // kernel.block_k
        return {
            (kernel.atom, size),
            (kernel.traits.get("pipeline"), kernel.traits.get("aligned")),
            kernel.spec.layout == "rcr",
            str(kernel.split_k),
        }

    kernels = [kernel for kernel in smallest_first(arch) if kernel.atom != "fma" and kernel.split_k <= 2]
    for kernel in cover(kernels, parts):
        assert_simulated(arch, ragged(kernel), [kernel])


@pytest.mark.slow
@pytest.mark.sampled(3)
@pytest.mark.parametrize("arch", [*AMD_TARGETS, "sm80"])
def test_each_tiling_and_each_atom_under_every_dtype_layout_and_epilogue(arch):
    def parts(kernel):
        own = choices(kernel)
        return own | {(kernel.atom, choice) for choice in own} | {(kernel.spec.dtype, kernel.spec.layout)}

    kernels = cover([kernel for kernel in smallest_first(arch) if kernel.split_k in (1, 4)], parts)
    for kernel in sampled(kernels, 10):
        assert_simulated(arch, ragged(kernel), [kernel])


@pytest.mark.parametrize("tiles", [(1, 1), (3, 3), (10, 2)])
def test_the_chiplet_order_visits_every_tile_of_every_batch(tiles):
    problem = Gemm(batch=2, m=16 * tiles[0], n=32 * tiles[1], k=8, dtype="bf16")
    kernels = filter_kernels(
        problem.kernels(TARGETS["gfx942"]), ["block_m=16", "block_n=32", "split_k=1", "family=tiled"]
    )
    assert [kernel.chiplets for kernel in kernels] == [8]
    assert_simulated("gfx942", problem, kernels)


def conflicts_in_the_k_loop(kernel):
    """What one more K step adds, which leaves out the epilogue's regrouping."""
    counters, counts = simulator(kernel.target.arch).counters, []
    for steps in (1, 2):
        counters.clear()
        assert_simulated(kernel.target.arch, kernel.spec.replace(m=16, n=16, k=steps * kernel.block_k), [kernel])
        counts.append((counters.shared_cycles, counters.conflict_cycles))
    assert counts[1][0] > counts[0][0]
    return counts[1][1] - counts[0][1]


@pytest.mark.parametrize("layout", ["rcr", pytest.param("crr", marks=pytest.mark.slow)])
@pytest.mark.parametrize("arch", AMD_TARGETS)
def test_the_k_loop_has_no_bank_conflicts(arch, layout):
    kernels = Gemm(m=1, n=1, k=1, dtype="bf16", layout=layout).kernels(TARGETS[arch])
    where = ["block_m=128", "block_n=128", "block_k=64", "pipeline=interleaved", "split_k=1", "chiplets=1"]
    assert {conflicts_in_the_k_loop(kernel) for kernel in filter_kernels(kernels, where)} == {0}
