"""Real cubins of every operation's families, Hopper's among them, judged by their metadata. NVRTC needs no GPU."""

import struct
from dataclasses import replace
from functools import cache

import pytest
from elftools.elf.elffile import ELFFile

from rigs.covers import code_paths, family_kernels, full_cover
from rigs.sampling import FULL
from tilepick.kernels.cache import CodeCache
from tilepick.kernels.problem import operations
from tilepick.kernels.support import checking_programs, support
from tilepick.kernels.targets import KIB, TARGETS
from tilepick.kernels.toolchain.elf import nv_records
from tilepick.kernels.toolchain.resources import read_resources
from tilepick.profiler.checkup import cover

pytest.importorskip("cuda.bindings")

MAX_THREADS, PARAMETER = 0x05, 0x17  # EIATTR_MAX_THREADS and EIATTR_KPARAM_INFO, as cuobjdump names them
MORE_OF_A_FAMILY = 2


@cache
def metadata(path, symbol):
    """The sizes of a kernel's parameters, its most threads, and its static shared memory."""
    with path.open("rb") as file:
        cubin = ELFFile(file)
        records = list(nv_records(cubin.get_section_by_name(f".nv.info.{symbol}").data()))
        shared = cubin.get_section_by_name(f".nv.shared.{symbol}")
    sizes = [struct.unpack_from("<I", payload, 8)[0] >> 18 for kind, payload in records if kind == PARAMETER]
    return sizes, struct.unpack_from("<I", dict(records)[MAX_THREADS])[0], shared["sh_size"] if shared else 0


def spill_allowance_bytes(kernel):
    """0, but for some kinds of instance whose rules for tiles do not count all the registers that they take."""
    op, fields = kernel.spec.op, kernel.spec.fields
    if kernel.family == "hopper" and op in ("grouped_gemm", "moe"):
        return 128 if fields.keys() & {"scale_b", "scale_w"} else 0
    if kernel.family == "hopper" and op in ("gemm", "conv"):
        crowded = fields.keys() & {"epilogue", "scale_a", "scale_b"} or kernel.traits.get("scheduler") == "streamk"
        return 512 if crowded else 0
    return 160 if (op, kernel.family) == ("gemm", "tiled") and fields["dtype"] in ("fp32", "fp8") else 0


def step_complaints(step, kernel, code, used):
    target, allowance = kernel.target, spill_allowance_bytes(kernel)
    parameter_sizes, threads, static_bytes = metadata(code.path, step.symbol)
    wanted = {
        f"at most {allowance} bytes of spills, not {used.scratch_bytes}": used.scratch_bytes <= allowance,
        "the arguments that Python packs": parameter_sizes == [step.argument_bytes],
        "the step's threads": threads == step.threads,
        # The hardware reserves 1 KiB a block, which the target's limit leaves out.
        "shared memory within the limit": max(static_bytes - KIB, 0) + step.shared_bytes <= target.shared_bytes,
        "room for a block": used.blocks_per_unit >= 1,
    }
    return [what for what, holds in wanted.items() if not holds]


def assert_sound(kernels):
    codes, found = CodeCache().get_all(kernel.program for kernel in kernels), []
    for kernel in kernels:
        code = codes[kernel.program.id]
        for step, used in zip(kernel.entries.values(), read_resources(kernel, code), strict=True):
            complaints = step_complaints(step, kernel, code, used)
            found += [f"{kernel.name}, {step.entry}: expected {what}" for what in complaints]
    assert kernels and not found, "\n".join(found)


def tile_area(kernel):
    return kernel.traits.get("block_m", 1) * kernel.traits.get("block_n", 1)


@pytest.mark.slow
@pytest.mark.parametrize("op", operations())
def test_a_cover_of_each_family_on_hopper(op):
    """Each code path, the tile that needs the most registers, and a few others."""
    chosen = []
    for kernels in family_kernels(op, "sm90").values():
        chosen += [*cover(kernels, code_paths), max(kernels, key=tile_area), *kernels[:MORE_OF_A_FAMILY]]
        chosen += full_cover(kernels) if FULL else []
    assert_sound(chosen)


@pytest.mark.slow
@pytest.mark.sampled(2)
@pytest.mark.parametrize("arch", [arch for arch, target in TARGETS.items() if target.platform == "cuda"])
def test_every_nvidia_target_compiles(arch):
    assert_sound([kernels[0] for kernels in family_kernels("gemm", arch).values()])
    CodeCache().get(support(TARGETS[arch]).program)


@pytest.mark.slow
@pytest.mark.parametrize("op", operations())
def test_the_references_compile(op):
    """NVRTC's front end is not clang's, and without its reference nothing can be tuned."""
    programs = [each for example in operations()[op].examples() for each in checking_programs(example, TARGETS["sm90"])]
    assert len(CodeCache().get_all(programs)) > 1


def test_a_step_that_differs_from_its_code_is_noticed():
    kernel = next(
        kernel for kernel in operations()["gemm"].examples()[0].kernels(TARGETS["sm90"]) if kernel.family == "hopper"
    )
    code, step = CodeCache().get(kernel.program), next(iter(kernel.entries.values()))
    used = read_resources(kernel, code)[0]
    assert step_complaints(step, kernel, code, used) == []
    more = {f"extra{index}": 0 for index in range(8)}
    other = replace(step, arguments={**step.arguments, **more}, threads=2 * step.threads, shared_bytes=228 * KIB)
    assert len(step_complaints(other, kernel, code, replace(used, scratch_bytes=8))) == 4
