"""Real code objects for AMD's targets, judged by their metadata."""

import re
import shutil
import subprocess

import pytest

from rigs.covers import LAYOUTS, gemm_kernels, pairwise
from rigs.sampling import FULL, sampled
from rigs.simulator import AMD_TARGETS
from tilepick.kernels.cache import CodeCache
from tilepick.kernels.ops.conv import Conv
from tilepick.kernels.ops.gemm import Gemm
from tilepick.kernels.problem import operations, parse_key
from tilepick.kernels.reflection import filter_kernels
from tilepick.kernels.support import support
from tilepick.kernels.targets import TARGETS
from tilepick.kernels.toolchain.compiler import HIP_ASSEMBLY, find_compiler
from tilepick.kernels.toolchain.program import include_options
from tilepick.kernels.toolchain.resources import amd_metadata, read_resources
from tilepick.profiler.checkup import cover, parts


def complaints(kernel, code):
    target = kernel.target
    for step in kernel.entries.values():
        facts = amd_metadata(code.path)[step.symbol]
        arguments = [each for each in facts[".args"] if not each[".value_kind"].startswith("hidden")]
        layout = [(each[".value_kind"], each[".offset"], each[".size"]) for each in arguments]
        wanted = {
            # A move to one of CDNA's accumulation registers is counted as a spill, but touches no memory.
            "no spills": facts[".private_segment_fixed_size"] == 0
            and (facts[".vgpr_spill_count"] == 0 or facts.get(".agpr_count")),
            "the LDS that Python reckons": facts[".group_segment_fixed_size"] == step.shared_bytes,
            "LDS within the limit": step.shared_bytes <= target.shared_bytes,
            "the arguments that Python packs": layout == [("by_value", 0, step.argument_bytes)],
            "the target's wave size": facts[".wavefront_size"] == target.wave_size,
            "the step's threads": facts[".max_flat_workgroup_size"] == step.threads,
        }
        yield from (f"{kernel.name}, {step.entry}: expected {what}" for what, holds in wanted.items() if not holds)


def assert_sound(kernels):
    cache = CodeCache()
    list(cache.build(kernel.program for kernel in kernels))
    found = [complaint for kernel in kernels for complaint in complaints(kernel, cache.get(kernel.program))]
    assert kernels and not found, "\n".join(found)


def gemms(arch, **fields):
    return Gemm(m=1, n=16, k=128, **{"dtype": "bf16", **fields}).kernels(TARGETS[arch])


@pytest.mark.parametrize("arch", AMD_TARGETS)
def test_at_least_100_configurations_on_the_matrix_cores(arch):
    fp8 = {"gfx942": ["fp8_fnuz"], "gfx950": ["fp8"], "gfx1201": ["fp8"]}.get(arch, [])
    for dtype in ("fp16", "bf16", "int8", *fp8):
        assert len({kernel.configuration for kernel in gemms(arch, dtype=dtype) if kernel.atom != "fma"}) >= 100
    for dtype in {"fp8", "fp8_fnuz"} - set(fp8):
        assert {kernel.atom for kernel in gemms(arch, dtype=dtype)} == {"fma"}


@pytest.mark.parametrize("arch", AMD_TARGETS)
def test_a_sample(arch):
    largest = max(gemms(arch), key=lambda kernel: kernel.block_m * kernel.block_n)
    split = next(kernel for kernel in gemms(arch, dtype="int8", layout="rrr") if kernel.split_k > 1)
    assert_sound([largest, split])


@pytest.mark.slow
@pytest.mark.parametrize("arch", AMD_TARGETS)
@pytest.mark.sampled(2)
def test_a_pairwise_cover_of_gemm(arch):
    assert_sound(pairwise(arch) if FULL else sampled(gemm_kernels(arch), 12))


@pytest.mark.slow
@pytest.mark.sampled(2)
@pytest.mark.parametrize("arch", AMD_TARGETS)
def test_each_part_of_the_other_operations(arch):
    examples = [example for kind in operations().values() if kind is not Gemm for example in kind.examples()]
    assert_sound(cover([kernel for example in examples for kernel in example.kernels(TARGETS[arch])], parts))


@pytest.mark.slow
@pytest.mark.sampled(1)
@pytest.mark.parametrize("dims", [2, 3])
@pytest.mark.parametrize("direction", ["backward_data", "backward_weight"])
def test_rdna3_has_the_registers_for_unaligned_gradients(direction, dims):
    kernels = Conv(n=1, c=8, k=8, w=8, dims=dims, dtype="bf16", direction=direction).kernels(TARGETS["gfx1100"])
    assert_sound([kernel for kernel in kernels if kernel.traits.get("aligned") is False])


def block_scaled(arch, layout, epilogue):
    dtype = {"gfx942": "fp8_fnuz", "gfx950": "fp8", "gfx1201": "fp8"}.get(arch, "int8")
    kernels = gemms(arch, dtype=dtype, scale_a="block128", scale_b="block128", layout=layout, epilogue=epilogue)
    return [kernel for kernel in kernels if kernel.atom != "fma" and kernel.split_k == 1]


def test_block_scales_keep_their_largest_tiles_only_where_the_registers_hold_them():
    def pipelines(layout, epilogue=""):
        where = ["block_m=256", "block_n=128"]
        return {kernel.pipeline for kernel in filter_kernels(block_scaled("gfx950", layout, epilogue), where)}

    assert pipelines("rcr") == {"phased", "interleaved", "prefetch"}
    assert pipelines("rcr", "swiglu") == {"phased"}
    assert pipelines("rrr") == {"prefetch"}
    assert not pipelines("crr")


@pytest.mark.slow
@pytest.mark.sampled(3)
@pytest.mark.parametrize("epilogue", ["", "swiglu"])
@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("arch", AMD_TARGETS)
def test_the_most_scaled_sums_a_lane_do_not_spill(arch, layout, epilogue):
    """A pairwise cover would miss these, since it takes a tile, a layout and the scales together to spill."""
    kernels = [kernel for kernel in block_scaled(arch, layout, epilogue) if kernel.warps >= 8]
    kernels.sort(key=lambda kernel: -kernel.block_m * kernel.block_n // kernel.threads)
    assert_sound(kernels[: 12 if FULL else 4])


@pytest.mark.slow
@pytest.mark.parametrize("arch", [arch for arch in TARGETS if arch.startswith("gfx") and arch not in AMD_TARGETS])
def test_the_other_amd_targets_compile(arch):
    assert_sound([gemms(arch)[0], gemms(arch)[-1]])
    CodeCache().get(support(TARGETS[arch]).program)


def assembly(kernel, clang=None):
    options = [*HIP_ASSEMBLY, *include_options(), "-", "-o", "-"]
    command = [*(clang or find_compiler("hip").clang), *kernel.program.flags, *options]
    run = subprocess.run(command, input=kernel.program.source, text=True, capture_output=True)
    assert run.returncode == 0, f"{kernel.name}: {run.stderr}"
    return run.stdout


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("clang-19"), reason="needs clang-19")
def test_each_main_loop_compiles_with_the_older_clang_that_rocm_has():
    kernels = [*gemms("gfx942"), *gemms("gfx942", b_dtype="uint4", scale_b="group128", b_format="strips")]
    kernels += parse_key("attention:seq_q=1,seq_kv=1,heads=1,head_dim=64,dtype=bf16").kernels(TARGETS["gfx942"])
    loops = {(type(kernel), kernel.traits.get("pipeline")): kernel for kernel in reversed(kernels)}
    for kernel in loops.values():
        assert "s_endpgm" in assembly(kernel, ["clang-19"])


@pytest.mark.slow
@pytest.mark.parametrize("arch", AMD_TARGETS)
def test_the_hot_loop_is_wide_loads_between_matrix_instructions(arch):
    where = ["block_m=128", "block_n=128", "block_k=64", "pipeline=interleaved", "split_k=1"]
    kernel = filter_kernels(gemms(arch), where)[0]
    text = assembly(kernel)
    loop = max(re.split(r"\n\.LBB|s_cbranch", text), key=lambda block: len(re.findall("v_mfma|v_wmma", block)))
    accesses = set(re.findall(r"\b(?:ds|global|flat|scratch)_\w+", loop))
    assert len(accesses) == 3 and all(name.endswith(("b128", "dwordx4")) for name in accesses)
    stretches = loop.split("global_load")[1:-1]
    assert stretches and all(re.search("v_mfma|v_wmma", stretch) for stretch in stretches)
    (resources,) = read_resources(kernel, CodeCache().get(kernel.program))
    assert resources.waves_per_simd == int(re.search(r"; Occupancy: (\d+)", text)[1])


@pytest.mark.slow
def test_rdna4_requests_a_steps_keys_without_waiting_for_their_pages():
    problem = parse_key("attention:seq_q=1,seq_kv=512,heads=8,head_dim=128,dtype=bf16,page_size=16")
    text = assembly(filter_kernels(problem.kernels(TARGETS["gfx1201"]), ["block_m=16", "split_k=1"])[0])
    # The last page look-ups are those of the main loop, which come after its barrier.
    requests = [part for part in text.split("s_barrier_wait") if "global_load_b32" in part and "v_wmma" in part][-1]
    requests = requests[requests.index("global_load_b32") : requests.rindex("global_load_b128")]
    assert requests.count("global_load_b128") == 15 and "s_wait_loadcnt" not in requests
