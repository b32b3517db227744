"""GEMM's key, its checks, and the instances that it offers."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tilepick.kernels.device import parse_device
from tilepick.kernels.errors import FieldError
from tilepick.kernels.launch import Step
from tilepick.kernels.ops.gemm import Gemm
from tilepick.kernels.problem import make_problem, parse_key
from tilepick.kernels.targets import TARGETS

LINEAR = {"m": 16, "n": 4096, "k": 1024, "dtype": "bf16"}
quick = settings(derandomize=True, deadline=None, max_examples=60, database=None)
sizes = st.integers(1, 20000)
layouts = st.sampled_from(["rcr", "rrr", "crr", "ccr"])


def test_the_key_is_stable():
    assert make_problem("gemm", LINEAR).key == "gemm:m=16,n=4096,k=1024,dtype=bf16"


@pytest.mark.parametrize(
    "spelling",
    [
        {"m": "16"},
        {"layout": "rcr", "batch": 1},
        {"lda": 1024, "ldb": 1024, "ldc": 4096},
        {"stride_a": 5, "stride_b": 0},
        {"b_dtype": "bf16", "out_dtype": "bf16"},
        {"align": 256},
        {"epilogue": "none"},
    ],
    ids=str,
)
def test_every_spelling_has_one_key(spelling):
    assert make_problem("gemm", LINEAR | spelling).key == make_problem("gemm", LINEAR).key


def test_a_plus_may_arrive_as_a_space():
    assert Gemm(**LINEAR, epilogue="bias gelu") == Gemm(**LINEAR, epilogue="bias+gelu")
    assert Gemm(**LINEAR, epilogue="gelu+bias") != Gemm(**LINEAR, epilogue="bias+gelu")


@pytest.mark.parametrize(
    ("change", "field"),
    [
        ({"m": 0}, "m"),
        ({"n": -4}, "n"),
        ({"k": 10**15}, "k"),
        ({"m": 1 << 35}, "m"),
        ({"dtype": "fp17"}, "dtype"),
        ({"layout": "rcc"}, "layout"),
        ({"lda": 1023}, "lda"),
        ({"align": 1}, "align"),
        ({"align": 2, "out_dtype": "fp32"}, "align"),
        ({"epilogue": "bias+bias"}, "epilogue"),
        ({"epilogue": "}; evil"}, "epilogue"),
        ({"epilogue": "residual+swiglu"}, "epilogue"),
        ({"epilogue": "swiglu", "n": 7}, "n"),
        ({"batch": 2, "stride_c": 0}, "stride_c"),
        ({"batch": 2, "stride_c": 4096}, "stride_c"),
        ({"rows": 3}, "rows"),
    ],
    ids=str,
)
def test_bad_values_name_their_field(change, field):
    with pytest.raises(FieldError) as caught:
        make_problem("gemm", LINEAR | change)
    assert caught.value.field == field


def test_batches_of_c_may_interleave():
    assert Gemm(**LINEAR, batch=2, ldc=8192, stride_c=4096).strides["stride_c"] == 4096


@quick
@given(m=sizes, n=sizes, k=sizes, layout=layouts, batch=st.integers(1, 3), pad=st.integers(0, 9))
def test_a_key_reads_back(pad, **fields):
    packed = Gemm(**fields, dtype="fp16")
    problem = packed.replace(lda=packed.strides["lda"] + pad, epilogue="scale+relu")
    assert parse_key(problem.key) == problem
    assert parse_key(problem.key).tensors() == problem.tensors()


@pytest.mark.parametrize("device", ["sm90-132-h100", "sm80-108", "sm75-40", "gfx942-304", "gfx1030-80", "x86v3-8"])
@settings(quick, max_examples=15)
@given(m=sizes, n=sizes, k=sizes, layout=layouts, align=st.sampled_from([2, 4, 16]))
def test_any_shape_has_an_instance_that_needs_no_workspace(device, **fields):
    problem, device = Gemm(**fields, dtype="bf16"), parse_device(device)
    kernel = next(k for k in problem.kernels(device.target) if k.supports(problem) and not k.workspace(problem))
    for step in kernel.launch(problem, device)["steps"]:
        assert min(step["grid"]) >= 1 and max(step["grid"][1:]) <= 65535
        assert step["dynamic_shared_bytes"] <= device.target.shared_bytes


@pytest.mark.parametrize("arch", ["sm90", "sm89", "x86v4"])
@pytest.mark.parametrize("example", Gemm.examples(), ids=str)
def test_names_are_unique_and_a_probe_reaches_each_instance(arch, example):
    kernels = example.kernels(TARGETS[arch])
    assert len({kernel.name for kernel in kernels}) == len(kernels) > 0
    assert all(any(map(kernel.supports, example.probes())) for kernel in kernels)


def test_the_launch_has_the_layout_that_was_compiled():
    def compiled(step: Step):
        return step.entry, step.threads, step.shared_bytes, list(step.slots())

    device, example = parse_device("sm90-132-h100"), Gemm.examples()[0]
    for kernel in example.kernels(device.target):
        for probe in filter(kernel.supports, example.probes()):
            assert list(map(compiled, kernel.steps(probe, device))) == list(map(compiled, kernel.entries.values()))


def test_another_specialisation_is_refused():
    kernel = Gemm(**LINEAR).kernels(TARGETS["x86v3"])[0]
    assert "compiled for another" in kernel.rejects(Gemm(**LINEAR, layout="rrr"))


def test_types_that_are_only_keyed_have_no_instances():
    for change in ({"dtype": "fp4"}, {"b_dtype": "fp16"}, {"b_format": "preshuffled"}, {"epilogue": "amax"}):
        assert not make_problem("gemm", LINEAR | change).kernels(TARGETS["gfx942"])
