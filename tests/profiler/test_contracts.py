"""What an operation may say of its operands: each is checked with a right kernel and with wrong ones."""

from contextlib import closing

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from rigs.checking import DEVICES, runtime
from rigs.contracts import WEIGHTS, AddAndQuantise, MaskedScatter, WeightOnly
from tilepick.kernels.arrays import from_bytes
from tilepick.kernels.cache import CodeCache
from tilepick.kernels.support import checking_programs
from tilepick.kernels.targets import TARGETS
from tilepick.profiler.providers.own import KernelCandidate
from tilepick.profiler.sharing import sharing_faults
from tilepick.profiler.verify import check
from tilepick.profiler.workbench import Workbench

on_each_device = pytest.mark.parametrize("device", DEVICES)
QUANTISE = AddAndQuantise(rows=5, columns=70)
SCATTER = MaskedScatter(rows=9, columns=37)


def assert_verdicts(device, problem, **faults):
    """The right kernel passes, and each fault is found with these words."""
    on = runtime(device)
    right, *wrong = check(on, problem, problem.planted(on.target, "none", *faults)).values()
    assert right.outcome == "ok", right.detail
    for (fault, words), verdict in zip(faults.items(), wrong, strict=True):
        assert verdict.outcome == "wrong" and words in verdict.detail, (fault, verdict)


@on_each_device
@pytest.mark.parametrize("judge", ["numpy", "kernel"])
@pytest.mark.parametrize("weights", WEIGHTS)
def test_four_bit_weights(device, judge, weights):
    faults = {"swaps_nibbles": "random data", "narrows_scales": "extreme scales"}
    if weights == "zeros":
        faults |= {"ignores_zeros": "random data", "ignores_packing": "random data"}
    if weights != "mxfp4":  # whose scales cannot be zero
        faults["divides_scales"] = "extreme scales: y["
    # With no packing, K may be odd, so that lines begin in the middle of a byte.
    problem = WeightOnly(m=3, n=22, k=104 if weights == "zeros" else 103, weights=weights, judge=judge)
    assert_verdicts(device, problem, **faults)


@on_each_device
@pytest.mark.parametrize(
    "problem",
    [
        QUANTISE,
        QUANTISE.replace(judge="kernel"),
        QUANTISE.replace(dtype="int8"),
        QUANTISE.replace(dtype="fp8_fnuz", scales="by_column"),
    ],
    ids=str,
)
def test_an_eight_bit_output_with_its_scales_beside_a_tensor_that_is_updated(device, problem):
    assert_verdicts(
        device,
        problem,
        keeps_last_residual=", 69] is",  # a GPU shows any one of the wrong rows
        truncates="once scaled",
        halves_range="y_scale[0, 0]",
        transposes_scales="y_scale[",
        skips_a_scale="is nan",
    )


@on_each_device
@pytest.mark.parametrize("dtype", ["fp8", "int8"])
def test_an_output_under_a_given_scale_saturates(device, dtype):
    problem = QUANTISE.replace(dtype=dtype, scales="static")
    assert_verdicts(device, problem, truncates="random data", overflows="extreme scales")


@on_each_device
def test_masks_bytes_indices_and_elements_that_must_stay_untouched(device):
    assert_verdicts(
        device,
        SCATTER,
        ignores_mask="cache[",
        multiplies_by_mask="with infinities in x",
        signs_bytes="flags[",
        miscounts="1 of 9 elements wrong on random data: counts[1]",
        nudges_another_slot="not left untouched",
    )


@on_each_device
def test_a_reference_in_pytorch(device):
    pytest.importorskip("torch")
    assert_verdicts(device, QUANTISE.replace(judge="torch"), truncates="once scaled")
    assert_verdicts(device, WeightOnly(m=3, n=22, k=104, weights="zeros", judge="torch"), ignores_zeros="data: y[")


@settings(max_examples=40, deadline=None, derandomize=True, database=None)
@given(st.integers(1, 4), st.integers(1, 40), st.integers(1, 3000), st.sampled_from(["numpy", "kernel"]))
def test_right_kernels_pass_at_any_size(rows, columns, k, judge):
    assert_verdicts("cpu", WeightOnly(m=rows, n=columns, k=k, weights="symmetric", judge=judge))
    assert_verdicts("cpu", QUANTISE.replace(rows=rows, columns=columns, judge=judge))


@on_each_device
def test_a_tensor_that_is_updated_is_timed_without_drifting(device):
    on = runtime(device)
    right, wrong = map(KernelCandidate, QUANTISE.planted(on.target, "none", "keeps_last_residual"))
    bench = Workbench(on)
    bench.prepare(QUANTISE)
    with closing(bench.stopwatch.memory):
        # Each of these checks the results of its timed runs, which a second addition would spoil.
        screened = bench.screen(QUANTISE.key, right, True, None)
        assert screened.verdict.outcome == "ok" and len(screened.samples_us) == 3
        finals = bench.final(QUANTISE.key, [right, wrong, right])
        assert [timing.verdict.outcome for timing in finals] == ["ok", "wrong", "ok"]

        graphs, launches = bench.record(QUANTISE.key, [right])
        bench.stopwatch.sample(graphs, launches, rounds=5)
        residual = QUANTISE.tensors()[1]
        copies = [on.read(each["residual"], residual.span_bytes) for each in bench._rotations[QUANTISE.key]]
        assert len(copies) == 16 and len(set(copies)) == 1
        assert 1 < abs(from_bytes(residual, copies[0]).astype(np.float32)).max() <= 2
    bench.release([QUANTISE.key])


@on_each_device
def test_a_kernel_that_updates_in_place_can_share_the_device(device):
    on = runtime(device)
    assert sharing_faults(on, QUANTISE, *QUANTISE.planted(on.target, "none")) == []


@pytest.mark.slow
@pytest.mark.parametrize("arch", ["sm90", "gfx942", "gfx1201"])
def test_the_checks_and_references_compile(arch):
    target = TARGETS[arch]
    if target.platform == "cuda":
        pytest.importorskip("cuda.bindings.nvrtc")
    problems = [
        QUANTISE.replace(judge="kernel"),
        WeightOnly(m=3, n=22, k=104, weights="zeros", judge="kernel"),
        SCATTER,
    ]
    programs = [program for problem in problems for program in checking_programs(problem, target)]
    programs += [kernel.program for problem in problems for kernel in problem.kernels(target)]
    assert [str(code) for _, code in CodeCache().build(programs) if isinstance(code, Exception)] == []
