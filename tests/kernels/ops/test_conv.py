"""A convolution's key, its refusals, and the ranges that its instances declare."""

import pytest

from tilepick.kernels.errors import FieldError
from tilepick.kernels.ops.conv import Conv
from tilepick.kernels.problem import make_problem, parse_key
from tilepick.kernels.targets import TARGETS

BASE = {"n": 2, "c": 8, "h": 9, "w": 10, "k": 16, "dtype": "fp16"}


def conv(**fields):
    return make_problem("conv", BASE | fields)


@pytest.mark.parametrize(
    ("long", "short"),
    [
        ({"filter_h": 3, "filter_w": 3, "pad_h": 1, "pad_w": 1}, {"filter": "3", "pad": 1}),
        ({"filter_h": 1, "filter_w": 3}, {"filter": 3, "filter_h": 1}),
        ({"d": 4, "dims": 3, "filter_d": 2, "filter_h": 2, "filter_w": 2}, {"d": 4, "filter": 2}),
        ({"dims": 1, "out_dtype": "fp16", "filter_layout": "nhwc", "out_layout": "nhwc", "overhang": True}, {}),
        ({"epilogue": "bias relu"}, {"epilogue": "bias+relu"}),
        (
            {"transposed": True, "filter": 3, "stride": 2, "pad": 1, "out_pad": 1},
            {"direction": "backward_data", "c": 16, "k": 8, "h": 18, "w": 20, "filter": 3, "stride": 2, "pad": 1},
        ),
    ],
)
def test_spellings_of_one_problem_share_a_key(long, short):
    assert conv(**long).key == conv(**short).key
    assert parse_key(conv(**long).key) == conv(**short)


def test_a_shorthand_leaves_out_the_axes_that_are_not_given():
    line = make_problem("conv", {"n": 1, "c": 8, "w": 100, "k": 8, "filter": 5, "stride": 2, "dtype": "bf16"})
    assert [tensor.shape for tensor in line.tensors()] == [(1, 1, 100, 8), (8, 1, 5, 8), (1, 1, 48, 8)]


@pytest.mark.parametrize(
    ("fields", "culprit"),
    [
        ({"groups": 3}, "c"),
        ({"groups": 8, "k": 12}, "k"),
        ({"filter": 4, "dilation": 3}, "filter_h"),
        ({"stride": 0}, "stride"),
        ({"pad_w": -1}, "pad_w"),
        ({"out_pad": 1}, "out_pad"),
        ({"transposed": True, "out_pad_w": 1}, "out_pad_w"),
        ({"transposed": True, "pad": 5}, "pad_h"),
        ({"epilogue": "swiglu"}, "epilogue"),
        ({"n": 1 << 35}, "n"),
    ],
)
def test_a_bad_field_is_named(fields, culprit):
    with pytest.raises(FieldError) as error:
        conv(**fields)
    assert error.value.field == culprit


@pytest.mark.parametrize(
    "fields",
    [
        {"layout": "nchw"},
        {"out_layout": "nchw"},
        {"dtype": "int8", "out_dtype": "int32"},
        {"cast_in": "fp8"},
        {"filter": 11, "overhang": True},
        {"direction": "backward_weight", "epilogue": "bias"},
    ],
    ids=str,
)
def test_what_only_other_libraries_run_has_a_key_and_no_kernel(fields):
    problem = conv(**fields)
    assert parse_key(problem.key) == problem != conv()
    assert not problem.kernels(TARGETS["gfx942"])
    with pytest.raises(NotImplementedError):
        problem.reference(TARGETS["gfx942"])


@pytest.mark.parametrize("arch", ["gfx90a", "gfx1201", "sm80", "sm90", "x86v3"])
@pytest.mark.parametrize("depth", [1, 4])
@pytest.mark.parametrize("direction", ["forward", "backward_data", "backward_weight"])
def test_every_instance_has_a_probe_and_a_name_of_its_own(arch, depth, direction):
    problem = conv(d=depth, direction=direction)
    kernels, probes = problem.kernels(TARGETS[arch]), problem.probes()
    assert len({kernel.name for kernel in kernels}) == len(kernels) > 0
    assert [kernel.name for kernel in kernels if not any(map(kernel.supports, probes))] == []


@pytest.mark.parametrize("depth", [1, 4])
@pytest.mark.parametrize("direction", ["forward", "backward_data", "backward_weight"])
def test_probes_reach_each_way_in_which_tma_reads_and_writes(depth, direction):
    problem = conv(d=depth, direction=direction)
    probes = problem.probes()
    for kernel in problem.kernels(TARGETS["sm90"]):
        if kernel.family != "hopper":
            continue
        geometries = [kernel.geometry(probe) for probe in probes if kernel.supports(probe)]
        if not {"merged", "cells"} & kernel.traits.keys():
            assert {geometry.pointwise for geometry in geometries} == {False, True}, kernel.name
        if kernel.direction == "backward_data" and kernel.store != "rows":
            assert {geometry.phases > 1 for geometry in geometries} == {False, True}, kernel.name


@pytest.mark.parametrize("arch", ["gfx942", "sm90"])
@pytest.mark.parametrize("example", Conv.examples(), ids=str)
def test_pixels_count_in_31_bits_and_elements_in_64(arch, example):
    def supported(n):
        problem = example.replace(n=n, h=1024, w=1024)
        return [kernel for kernel in problem.kernels(TARGETS[arch]) if kernel.supports(problem)]

    assert supported(128)  # 2^33 elements
    assert not supported(2048)


def test_tma_refuses_what_its_descriptor_cannot_hold():
    def families(**fields):
        problem = conv(c=64, h=300, w=300, **fields)
        return {kernel.family for kernel in problem.kernels(TARGETS["sm90"]) if kernel.supports(problem)}

    assert families(filter=3, dilation=100, pad=100) == families(stride=8) == {"hopper", "tiled"}
    assert families(filter=3, dilation=130, pad=130) == families(stride=9) == families(groups=2, k=64) - {"hopper"}
    assert families(d=40, filter=3, dilation=17, pad=17) == {"tiled"}


def test_a_filter_too_large_to_merge_is_refused():
    problem = conv(n=1, h=3, w=3, c=1 << 30, k=1 << 30, groups=1 << 28, filter=3)
    merged = [kernel for kernel in problem.kernels(TARGETS["sm90"]) if "merged" in kernel.traits]
    assert {kernel.rejects(problem) for kernel in merged} == {"the merged filter would take over 64 MiB"}
