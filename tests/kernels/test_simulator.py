"""The simulator is evidence only if it notices what it should, and places elements where AMD says they are."""

import csv
import hashlib
import os
import subprocess
from dataclasses import dataclass, fields
from functools import cached_property
from pathlib import Path

import ml_dtypes  # noqa: F401
import numpy as np
import pytest

from rigs.simulator import assert_simulated, simulator
from tilepick.kernels.dtypes import DTYPES
from tilepick.kernels.kernel import Kernel
from tilepick.kernels.launch import Pointer, Step
from tilepick.kernels.ops.gemm import Gemm
from tilepick.kernels.ops.gemm.tiled import TiledGemm
from tilepick.kernels.reflection import filter_kernels
from tilepick.kernels.runtimes.base import DeviceError
from tilepick.kernels.toolchain.compiler import find_compiler
from tilepick.kernels.toolchain.program import Program, find_header, include_options


@dataclass(frozen=True, kw_only=True)
class Snippet(Kernel):
    body: str
    waves: int = 1
    header: str = "core.hpp"

    def headers(self):
        return [self.header]

    def preamble(self):
        return f"template <class> TP_DEVICE void snippet(const auto& g, char* shared) {{ {self.body} }}"

    def steps(self, problem, device):
        arguments = {"data": Pointer("data"), "which": problem or 0}
        return [Step("snippet", (1, 1, 1), self.waves * self.target.wave_size, arguments, 16384)]


def snippet(arch, body, **options):
    return Snippet(target=simulator(arch).target, spec=None, body=body, **options)


def run(kernel, which=0, data=bytes(1024)):
    on = simulator(kernel.target.arch)
    address = on.allocate(len(data))
    try:
        on.write(address, data)
        on.counters.clear()
        on.bind(on.cache.get(kernel.program), kernel.steps(which, on.device), {"data": address})[0]()
        return on.read(address, len(data))
    finally:
        on.free(address)


MISTAKES = {
    "read after write": ("lds[t] = t; out[t] = lds[127 - t];", "race"),
    "write after read": ("lds[t] = t; barrier(); out[t] = lds[t / 64 * 64 ^ 64]; lds[t] = 0;", "race"),
    "between lanes": ("lds[t] = t; out[t] = lds[t ^ 1];", "race"),
    "read past the end": ("out[t] = out[t + 129];", "out of bounds: read of 4 bytes"),
    "write before the start": ("out[t - 1] = 0;", "out of bounds: write"),
    "past the shared memory": ("lds[4000 + t] = 0;", "out of bounds: 4 bytes at 16384"),
    "absent lane": ("if (t % 2) out[t] = shuffle_xor(t, 1);", "divergence"),
    "half a wave": ("if (t < 32) out[t] = Instruction<f32, 16>::issue(1, 1, Native<f32, 4>{})[0];", "divergence"),
    "none": ("lds[t] = t; barrier(); out[t + 128] = lds[127 - t];", None),
}


@pytest.mark.parametrize("mistake", MISTAKES)
def test_mistakes_are_caught(mistake):
    cases = " ".join(f"if (g.which == {at}) {{ {code} }}" for at, (code, _) in enumerate(MISTAKES.values()))
    body = f"int t = thread_id(); volatile int *lds = (int*)shared, *out = (int*)g.data; {cases}"
    kernel = snippet("gfx942", body, waves=2, header="arch/atoms/amd_instructions.hpp")
    which, complaint = list(MISTAKES).index(mistake), MISTAKES[mistake][1]
    if complaint is None:
        assert np.frombuffer(run(kernel, which), np.int32)[128:].tolist() == list(range(127, -1, -1))
    else:
        with pytest.raises(DeviceError, match=complaint):
            run(kernel, which)


# Each wave loads two halves into LDS, and reads what the other wave loaded first.
WAITS = {
    "no wait": ("barrier_among_loads(); read(); await_loads<0>();", "race"),
    "too lax a wait": ("await_loads<2>(); barrier_among_loads(); read(); await_loads<0>();", "race"),
    "a wait after the barrier": ("barrier_among_loads(); await_loads<0>(); read();", "race"),
    "a load left in flight": ("await_loads<1>(); barrier_among_loads(); read();", "never waited for"),
    "none": ("await_loads<1>(); barrier_among_loads(); read(); await_loads<0>();", None),
}


@pytest.mark.parametrize("mistake", WAITS)
def test_mistakes_with_loads_into_lds_are_caught(mistake):
    cases = " ".join(f"if (g.which == {at}) {{ {code} }}" for at, (code, _) in enumerate(WAITS.values()))
    body = f"""int t = thread_id(); auto read = [&] {{ ((int*)g.data)[1024 + t] = ((int*)shared)[4 * (t ^ 64)]; }};
    for (int half = 0; half < 2; ++half)
      Buffer{{g.data}}.load_into_shared(shared + half * 2048 + t / 64 * 1024,
                                        t == 5 ? Buffer::NOWHERE : 16 * t, half * 2048);
    {cases}"""
    kernel = snippet("gfx950", body, waves=2, header="arch/buffer.hpp")
    which, complaint = list(WAITS).index(mistake), WAITS[mistake][1]
    data = np.arange(2048, dtype=np.int32).tobytes()
    if complaint is None:
        wanted = [0 if t ^ 64 == 5 else 4 * (t ^ 64) for t in range(128)]
        assert np.frombuffer(run(kernel, which, data), np.int32)[1024:1152].tolist() == wanted
    else:
        with pytest.raises(DeviceError, match=complaint):
            run(kernel, which, data)


def test_a_transposing_read_needs_the_whole_wave_and_aligned_addresses():
    body = """
    int t = thread_id();
    for (int i = t; i < 512; i += 64) ((u16*)shared)[i] = i;
    barrier();
    if (t == 0 && g.which == 1) return;
    using Read = TransposingRead;
    char* at = shared + Read::line(t) * 128 + 2 * (t / 16 * 16 + Read::column(t));
    ((Words*)g.data)[t] = Read::eight(at + 2 * (g.which == 2), 128);"""
    kernel = snippet("gfx950", body, header="arch/transposing_read.hpp")
    assert (np.frombuffer(run(kernel), np.uint16).reshape(64, 8) == np.arange(512).reshape(8, 64).T).all()
    for which, complaint in ((1, "divergence"), (2, "misaligned")):
        with pytest.raises(DeviceError, match=complaint):
            run(kernel, which)


# The first wave hands a word to the second.
HANDOVERS = {
    "no wait": ("if (t == 0) { *word = 7; ready.arrive(); } if (t == 32) *out = *word;", "race"),
    "early arrival": (
        "if (t == 0) { ready.arrive(); *word = 7; } if (t == 32) { ready.wait(0); *out = *word; }",
        "race",
    ),
    "no arrival": ("if (t == 32) ready.wait(0);", "deadlock"),
    "missing bytes": ("if (t == 0) ready.arrive_expecting(16); if (t == 32) ready.wait(0);", "deadlock"),
    "none": ("if (t == 0) { *word = 7; ready.arrive(); } if (t == 32) { ready.wait(0); *out = *word; }", None),
}


@pytest.mark.parametrize("mistake", HANDOVERS)
def test_mistakes_with_hoppers_barriers_are_caught(mistake):
    cases = " ".join(f"if (g.which == {at}) {{ {code} }}" for at, (code, _) in enumerate(HANDOVERS.values()))
    body = "int t = thread_id(); volatile int *word = (int*)shared, *out = (int*)g.data; Mbarrier ready{8};"
    kernel = snippet("sm90", f"{body} if (t == 0) ready.init(1); barrier(); {cases}", waves=2, header="arch/tma.hpp")
    which, complaint = list(HANDOVERS).index(mistake), HANDOVERS[mistake][1]
    if complaint is None:
        assert run(kernel, which)[0] == 7
    else:
        with pytest.raises(DeviceError, match=complaint):
            run(kernel, which)


@dataclass(frozen=True, kw_only=True)
class Mutant(TiledGemm):
    """A GEMM with one of the tile library's lines changed."""

    mutation: tuple

    @cached_property
    def program(self):
        header, old, new = self.mutation
        text, source = find_header(header).read_text(), TiledGemm.program.func(self).source
        assert text.count(old) == 1 and f'#include "{header}"' in source
        return Program(self.target, source.replace(f'#include "{header}"', text.replace(old, new)))


@pytest.mark.parametrize(
    ("arch", "pipeline", "mutation", "complaint"),
    [
        ("gfx942", "interleaved", ("pipelines/interleaved.hpp", "      shared_barrier();\n    }", "}"), "race"),
        ("gfx942", "interleaved", ("ops/gemm/tiled.hpp", "place.batch, place.down", "-1, place.down"), "out of bounds"),
        ("sm80", "async", ("pipelines/async.hpp", "await_copies<AHEAD - 1>", "await_copies<AHEAD>"), "nan|race"),
    ],
)
def test_a_damaged_gemm_fails(arch, pipeline, mutation, complaint):
    problem = Gemm(m=20, n=24, k=520, dtype="bf16")
    kernel = filter_kernels(problem.kernels(simulator(arch).target), [f"pipeline={pipeline}", "block_m=64"])[0]
    mutant = Mutant(**{field.name: getattr(kernel, field.name) for field in fields(kernel)}, mutation=mutation)
    with pytest.raises((DeviceError, AssertionError), match=complaint):
        assert_simulated(arch, problem, [mutant])


@pytest.mark.parametrize(
    ("arch", "stride_bytes", "cycles", "conflicts"),
    [("gfx942", 16, 8, 0), ("gfx942", 0, 8, 0), ("gfx942", 128, 8, 56), ("gfx950", 16, 4, 0), ("gfx950", 128, 4, 28)],
)
def test_bank_conflicts_are_counted(arch, stride_bytes, cycles, conflicts):
    run(snippet(arch, "((Words*)g.data)[thread_id()] = *(Words*)(shared + thread_id() * g.which);"), stride_bytes)
    counters = simulator(arch).counters
    assert (counters.shared_cycles, counters.conflict_cycles) == (cycles, conflicts)


# By target, the instructions in use: dtype, side, K, and a digest of what AMD's table makes of the test's registers.
GENERATIONS = {"gfx90a": "cdna2", "gfx942": "cdna3", "gfx1100": "rdna3", "gfx1201": "rdna4"}
INSTRUCTIONS = {
    "gfx90a": {
        "v_mfma_f32_16x16x16f16": ("fp16", 16, 16, "367d7f2d7d10"),
        "v_mfma_f32_32x32x8f16": ("fp16", 32, 8, "943c031c2965"),
        "v_mfma_f32_16x16x16bf16_1k": ("bf16", 16, 16, "367d7f2d7d10"),
        "v_mfma_f32_32x32x8bf16_1k": ("bf16", 32, 8, "943c031c2965"),
        "v_mfma_i32_16x16x16i8": ("int8", 16, 16, "367d7f2d7d10"),
        "v_mfma_i32_32x32x8i8": ("int8", 32, 8, "943c031c2965"),
    },
    "gfx942": {
        "v_mfma_f32_16x16x16_f16": ("fp16", 16, 16, "367d7f2d7d10"),
        "v_mfma_f32_32x32x8_f16": ("fp16", 32, 8, "943c031c2965"),
        "v_mfma_f32_16x16x16_bf16": ("bf16", 16, 16, "367d7f2d7d10"),
        "v_mfma_f32_32x32x8_bf16": ("bf16", 32, 8, "943c031c2965"),
        "v_mfma_i32_16x16x32_i8": ("int8", 16, 32, "29158b338cf0"),
        "v_mfma_i32_32x32x16_i8": ("int8", 32, 16, "e74c15828aa0"),
        "v_mfma_f32_16x16x32_fp8_fp8": ("fp8_fnuz", 16, 32, "29158b338cf0"),
        "v_mfma_f32_32x32x16_fp8_fp8": ("fp8_fnuz", 32, 16, "e74c15828aa0"),
    },
    "gfx1100": {
        "v_wmma_f32_16x16x16_f16": ("fp16", 16, 16, "901289df6e01"),
        "v_wmma_f32_16x16x16_bf16": ("bf16", 16, 16, "901289df6e01"),
        "v_wmma_i32_16x16x16_iu8": ("int8", 16, 16, "901289df6e01"),
    },
    "gfx1201": {
        "v_wmma_f32_16x16x16_f16": ("fp16", 16, 16, "786e5d789df0"),
        "v_wmma_f32_16x16x16_bf16": ("bf16", 16, 16, "786e5d789df0"),
        "v_wmma_i32_16x16x16_iu8": ("int8", 16, 16, "786e5d789df0"),
        "v_wmma_f32_16x16x16_fp8_fp8": ("fp8", 16, 16, "786e5d789df0"),
    },
}
EACH_INSTRUCTION = [(arch, name) for arch, names in INSTRUCTIONS.items() for name in names]


def issuer(arch, names):
    """Issues one instruction on A's and then B's registers from `data`, and writes D's in their place."""
    lanes, cases = simulator(arch).target.wave_size, []
    for which, name in enumerate(names):
        dtype, side, _, _ = INSTRUCTIONS[arch][name]
        cases.append(f"""if (g.which == {which}) {{
          using I = Instruction<{DTYPES[dtype].cpp}, {side}>;
          using D = Native<{"i32" if dtype == "int8" else "f32"}, {side * side // lanes}>;
          auto operands = (I::Operand*)g.data + thread_id();
          ((D*)g.data)[thread_id()] = I::issue(operands[0], operands[{lanes}], D{{}});
        }}""")
    return snippet(arch, "".join(cases), header="arch/atoms/amd_instructions.hpp")


def registers(arch, name):
    """A's and B's elements by lane. RDNA3 wants the halves of a wave alike."""
    _, side, k, _ = INSTRUCTIONS[arch][name]
    lanes = 16 if arch == "gfx1100" else simulator(arch).target.wave_size
    values = np.random.RandomState(0).randint(-8, 9, (2, lanes, side * k // lanes))
    return np.tile(values, (1, 2, 1)) if arch == "gfx1100" else values


def digest(results):
    return hashlib.sha256(np.asarray(results, "<i4").tobytes()).hexdigest()[:12]


@pytest.mark.parametrize(("arch", "name"), EACH_INSTRUCTION)
def test_instructions_give_what_the_tables_gave(arch, name):
    dtype, side, _, expected = INSTRUCTIONS[arch][name]
    data = registers(arch, name).astype(np.float32).astype(DTYPES[dtype].numpy).tobytes().ljust(4096, b"\0")
    output = run(issuer(arch, INSTRUCTIONS[arch]), list(INSTRUCTIONS[arch]).index(name), data)
    assert digest(np.frombuffer(output, np.int32 if dtype == "int8" else np.float32, side * side)) == expected


def digest_from_table(arch, name):
    dtype, side, k, _ = INSTRUCTIONS[arch][name]
    lanes, bits = simulator(arch).target.wave_size, DTYPES[dtype].bits
    with Path(os.environ["AMD_MATRIX_LAYOUTS"], GENERATIONS[arch], f"{name}.w{lanes}.csv").open() as file:
        cells = [(row.pop("matrix"), *map(int, row.values())) for row in csv.DictReader(file)]
    held = dict(zip("AB", registers(arch, name), strict=True))
    operands, results = {"A": np.zeros((side, k)), "B": np.zeros((k, side))}, np.zeros((lanes, side * side // lanes))
    for matrix, lane, vgpr, low_bit, _, row, column in cells:
        if matrix in operands:
            operands[matrix][row, column] = held[matrix][lane, (32 * vgpr + low_bit) // bits]
    product = operands["A"] @ operands["B"]
    for matrix, lane, vgpr, _, _, row, column in cells:
        if matrix == "D":
            results[lane, vgpr] = product[row, column]
    return digest(results)


@pytest.mark.skipif("AMD_MATRIX_LAYOUTS" not in os.environ, reason="needs AMD's tables; see docs/amd.md")
@pytest.mark.parametrize(("arch", "name"), EACH_INSTRUCTION)
def test_the_digests_are_those_of_amds_tables(arch, name):
    assert digest_from_table(arch, name) == INSTRUCTIONS[arch][name][-1]


@pytest.mark.slow
@pytest.mark.parametrize(("arch", "name"), EACH_INSTRUCTION)
def test_the_real_compiler_emits_the_instruction_of_that_table(arch, name):
    program = issuer(arch, [name]).program
    options = ["-x", "hip", "-nogpuinc", "-nogpulib", "--cuda-device-only", "-S", *include_options(), "-", "-o", "-"]
    command = [*find_compiler("hip").clang, *program.flags, *options]
    assert f"{name} " in subprocess.run(command, input=program.source, text=True, capture_output=True).stdout
