"""Grouped GEMM: its key, its reference against NumPy, and its kernels against the reference."""

from itertools import accumulate, pairwise

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from ml_dtypes import bfloat16

from rigs.checking import DEVICES, assert_right, runtime
from rigs.references import reference_and_operands
from rigs.simulator import AMD_TARGETS, assert_simulated, simulator
from tilepick.kernels.errors import FieldError
from tilepick.kernels.ops.grouped_gemm import GroupedGemm
from tilepick.kernels.problem import make_problem, parse_key
from tilepick.kernels.targets import TARGETS
from tilepick.profiler.checkup import cover
from tilepick.profiler.memory import Memory
from tilepick.profiler.providers.own import KernelCandidate

BASE = {"groups": 6, "m": 100, "n": 24, "k": 40, "dtype": "bf16"}


def grouped(**fields):
    return make_problem("grouped_gemm", BASE | fields)


def test_defaults_stay_out_of_the_key():
    long = grouped(layout="rcr", b_dtype="bf16", out_dtype="bf16", load="even", epilogue="none")
    assert long.key == "grouped_gemm:groups=6,m=100,n=24,k=40,dtype=bf16"
    assert parse_key(grouped(load="skewed").key) != long


@pytest.mark.parametrize(
    ("fields", "culprit"),
    [({"groups": 4097}, "groups"), ({"m": 1 << 31}, "m"), ({"n": 7, "epilogue": "swiglu"}, "n"), ({"k": 1 << 36}, "k")],
)
def test_a_bad_field_is_named(fields, culprit):
    with pytest.raises(FieldError) as error:
        grouped(**fields)
    assert error.value.field == culprit


def test_other_quantised_experts_have_a_key_and_no_kernel():
    problem = grouped(dtype="fp4", scale_a="block32", scale_b="block32")
    assert not problem.kernels(TARGETS["sm90"])
    with pytest.raises(NotImplementedError):
        problem.reference(TARGETS["sm90"])


def test_the_loads_that_are_timed_and_checked():
    def rows(seed, **fields):
        return np.diff([0, *grouped(groups=64, m=6400, **fields).offsets(seed)])

    assert set(rows(0)) == {100}
    assert rows(0, load="skewed").sum() == 6400 and rows(0, load="skewed").max() > 1300
    assert rows(1).min() == 0 and rows(1).sum() == 6400 > rows(2).sum()


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("layout", ["rcr", "rrr"])
def test_the_reference_agrees_with_numpy(layout, seed):
    problem = grouped(layout=layout, dtype="fp16", epilogue="bias+swiglu")
    expected, operands = reference_and_operands(problem, seed)
    wanted = np.full((100, 12), np.nan)
    for group, (first, end) in enumerate(pairwise([0, *problem.offsets(seed)])):
        gate, up = np.split(operands["a"][first:end] @ operands["b"][group] + operands["bias"][group], 2, axis=1)
        wanted[first:end] = gate / (1 + np.exp(-gate)) * up
    np.testing.assert_allclose(expected, wanted, rtol=1e-6, atol=1e-8)


@pytest.mark.parametrize(("scaling", "block"), [("tensor", (999, 999)), ("row", (1, 999)), ("block128", (128, 128))])
def test_the_reference_gives_each_group_its_own_scales(scaling, block):
    problem = grouped(n=136, k=144, dtype="fp8", scale_a="row", scale_b=scaling)
    expected, operands = reference_and_operands(problem)
    scales = operands["scale_b"].reshape(6, -(-136 // block[0]), -1).repeat(block[0], 1)[:, :136].repeat(block[1], 2)
    a, b = operands["a"] * operands["scale_a"].reshape(-1, 1), operands["b"] * scales[..., :144].swapaxes(1, 2)
    wanted = [a[first:end] @ b[group] for group, (first, end) in enumerate(pairwise([0, *problem.offsets(0)]))]
    np.testing.assert_allclose(expected, np.concatenate(wanted), rtol=1e-6, atol=1e-6)


@pytest.mark.slow
@pytest.mark.parametrize("fields", [{"b_format": "fragments"}, {}], ids=["4 bits", "fp8"])
def test_quantised_groups_on_hopper_in_the_simulator(fields):
    problem = GroupedGemm.examples()[3 if fields else 2].replace(**fields, m=70)
    kernels = [k for k in problem.kernels(TARGETS["sm90"]) if k.family == "hopper" and k.swap]
    assert_simulated("sm90", problem, cover(kernels, lambda kernel: {kernel.store}))


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("example", GroupedGemm.examples(), ids=str)
def test_every_instance_passes_its_probes(device, example):
    on = runtime(device)
    passed = {name for probe in example.probes() for name in assert_right(probe, on=on)}
    assert passed == {kernel.name for kernel in example.kernels(on.target)}


def replayer(on, memory, problem, kernel):
    """One captured launch over small integers, as a function from offsets to C; and the product for each group."""
    random = np.random.default_rng(0)
    a, b = (random.integers(-1, 2, shape) for shape in ((problem.m, problem.k), (problem.groups, problem.n, problem.k)))
    addresses = {tensor.name: memory.allocate(tensor.span_bytes) for tensor in problem.tensors()}
    on.write(addresses["a"], a.astype(bfloat16).tobytes())
    on.write(addresses["b"], b.astype(bfloat16).tobytes())
    replay = on.capture([KernelCandidate(kernel).bind(on, problem, addresses)])

    def run(offsets):
        on.write(addresses["offsets"], np.array(offsets, np.int32).tobytes())
        on.write(addresses["c"], b"\xff" * (2 * problem.m * problem.n))
        replay()
        on.synchronize()
        return np.frombuffer(on.read(addresses["c"], 2 * problem.m * problem.n), bfloat16).reshape(problem.m, -1)

    return run, a @ b.swapaxes(1, 2)


@pytest.mark.parametrize("device", DEVICES)
@settings(derandomize=True, deadline=None, max_examples=10, database=None)
@given(
    st.lists(st.lists(st.sampled_from([0, 0, 1, 15, 16, 17, 64, 129]), min_size=6, max_size=6), min_size=2, max_size=3)
)
def test_one_captured_launch_follows_the_offsets(device, loads):
    on, problem = runtime(device), grouped(m=6 * 129)
    for kernel in problem.kernels(on.target):
        with Memory(on) as memory:
            run, products = replayer(on, memory, problem, kernel)
            for load in loads:
                wanted = np.full(products[0].shape, np.nan)
                for group, (first, end) in enumerate(pairwise([0, *accumulate(load)])):
                    wanted[first:end] = products[group, first:end]
                np.testing.assert_array_equal(run(list(accumulate(load))).astype(float), wanted, kernel.name)


def test_wrong_offsets_stay_inside_the_tensors():
    """The simulator raises at any access out of bounds."""
    on, problem = simulator("gfx942"), grouped()
    with Memory(on) as memory:
        run, products = replayer(on, memory, problem, problem.kernels(on.target)[0])
        run([90, -5, 2**31 - 1, 7, -(2**31), 50])
        np.testing.assert_array_equal(run([-3, 0, 0, 0, 0, 5000]).astype(float), products[5])


@pytest.mark.parametrize(("arch", "atom"), [("gfx942", "mfma16"), ("gfx1201", "wmma16")])
def test_the_matrix_cores_of_cdna_and_rdna4(arch, atom):
    problem, counters = GroupedGemm.examples()[1].probes()[2], simulator(arch).counters
    counters.clear()
    assert_simulated(arch, problem, [k for k in problem.kernels(TARGETS[arch]) if k.atom == atom][:1])
    assert counters.matrix_instructions > 0


@pytest.mark.slow
@pytest.mark.sampled(3)
@pytest.mark.parametrize("arch", [*AMD_TARGETS, "sm80"])
@pytest.mark.parametrize("example", GroupedGemm.examples(), ids=str)
def test_each_atom_and_pipeline_in_the_simulator(arch, example):
    kernels = sorted(example.kernels(TARGETS[arch]), key=lambda kernel: kernel.block_m * kernel.block_n)
    for kernel in cover([k for k in kernels if k.atom != "fma"], lambda k: {k.atom, k.pipeline, k.aligned}):
        assert_simulated(arch, next(filter(kernel.supports, example.probes())), [kernel])
