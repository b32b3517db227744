"""Convolution's kernels against its reference, and the reference against NumPy."""

import ctypes
import mmap

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from ml_dtypes import bfloat16

from rigs.checking import DEVICES, assert_right, runtime
from rigs.references import reference_and_operands
from rigs.simulator import AMD_TARGETS, assert_simulated, simulator
from tilepick.kernels.ops.conv.problem import STEM_FILTERS, Conv
from tilepick.kernels.targets import TARGETS
from tilepick.profiler.checkup import cover
from tilepick.profiler.providers.own import KernelCandidate

DIRECTIONS = ("forward", "backward_data", "backward_weight")
MAP_NORESERVE = 0x4000


def seeded(examples):
    return settings(derandomize=True, deadline=None, max_examples=examples, database=None)


@st.composite
def geometries(draw, dims):
    """Strides beyond the filter, padding beyond its reach, and sizes that the stride does not divide."""
    fields = {"n": draw(st.integers(1, 3)), "dims": dims}
    for axis in "dhw"[-dims:]:
        taps, dilation, pad = draw(st.integers(1, 4)), draw(st.sampled_from([1, 1, 2, 3])), draw(st.integers(0, 3))
        least = max(1, dilation * (taps - 1) + 1 - 2 * pad)
        fields |= {
            axis: least + draw(st.integers(0, 8 if dims < 3 else 3)),
            f"filter_{axis}": taps,
            f"dilation_{axis}": dilation,
            f"pad_{axis}": pad,
            f"stride_{axis}": draw(st.sampled_from([1, 1, 2, 2, 3, 4])),
        }
    groups, c, k = draw(
        st.sampled_from([(1, 3, 8), (1, 8, 24), (1, 72, 5), (3, 2, 5), (2, 64, 64), (16, 8, 8), (8, 1, 1), (5, 1, 1)])
    )
    return fields | {"groups": groups, "c": groups * c, "k": groups * k}


def by_numpy(problem, operands):
    """Tap by tap, over slices of a padded x."""
    axes, groups = problem.axes[-problem.dims :], problem.groups
    x = np.pad(operands["x"], [(0, 0), *[(axis.pad, axis.pad) for axis in axes], (0, 0)])
    x, y = x.reshape(*x.shape[:-1], groups, -1), operands["y"].reshape(*operands["y"].shape[:-1], groups, -1)
    w = operands["w"].reshape(groups, -1, *operands["w"].shape[1:])
    results = {"forward": np.zeros(y.shape), "backward_data": np.zeros(x.shape), "backward_weight": np.zeros(w.shape)}
    for tap in np.ndindex(w.shape[2:-1]):
        starts = [index * axis.dilation for index, axis in zip(tap, axes, strict=True)]
        seen = (slice(None), *(slice(s, s + a.out * a.stride, a.stride) for s, a in zip(starts, axes, strict=True)))
        results["forward"] += np.einsum("...gc,gkc->...gk", x[seen], w[:, :, *tap])
        results["backward_data"][seen] += np.einsum("...gk,gkc->...gc", y, w[:, :, *tap])
        flat = [each.reshape(-1, *each.shape[-2:]) for each in (y, x[seen])]
        results["backward_weight"][:, :, *tap] = np.einsum("pgk,pgc->gkc", *flat)
    results["backward_data"] = results["backward_data"][:, *(slice(a.pad, a.pad + a.size) for a in axes)]
    return results[problem.direction].reshape(problem.tensors()[-1].shape)


@pytest.mark.parametrize("direction", DIRECTIONS)
@seeded(25)
@given(st.integers(1, 3).flatmap(geometries))
def test_the_reference_agrees_with_numpy(direction, fields):
    problem = Conv(**fields, dtype="bf16", direction=direction)
    expected, operands = reference_and_operands(problem)
    np.testing.assert_allclose(expected, by_numpy(problem, operands), rtol=1e-6, atol=1e-8)


def test_the_reference_applies_the_epilogue_by_channel_across_groups():
    problem = Conv(n=2, c=6, h=5, w=4, k=9, groups=3, filter=2, dtype="fp16", epilogue="bias+residual+relu")
    expected, operands = reference_and_operands(problem)
    fused = np.maximum(by_numpy(problem, operands) + operands["bias"] + operands["residual"], 0)
    np.testing.assert_allclose(expected, fused, rtol=1e-6, atol=1e-8)


@pytest.mark.parametrize("layout", ["nhwc", "nchw"])
@pytest.mark.parametrize("direction", DIRECTIONS)
def test_the_vendor_call_computes_the_same(direction, layout):
    torch = pytest.importorskip("torch")
    sizes = {"n": 2, "c": 6, "d": 3, "h": 5, "w": 8, "k": 4, "groups": 2, "filter": 2, "stride_w": 3, "pad_h": 1}
    problem = Conv(**sizes, dtype="fp32", direction=direction, layout=layout)
    tensors = {t.name: torch.randn(t.span).as_strided(t.shape, t.strides) for t in problem.tensors()}
    expected = by_numpy(problem, {name: tensor.numpy() for name, tensor in tensors.items()})
    np.testing.assert_allclose(problem.vendor(torch, tensors)(), expected, atol=1e-4)


def ways(kernel):
    """The code paths that an instance takes, whatever its tile."""
    traits = kernel.traits
    if kernel.family == "patch":
        return {("patch", kernel.filter)}
    if kernel.family == "depthwise":
        return {("depthwise", kernel.filter > 0), ("vector", kernel.vector == 1)}
    named = {
        (name, traits.get(name))
        for name in ("atom", "pipeline", "aligned", "stem", "cells", "merged", "scheduler", "store")
    }
    return named | {(kernel.family, kernel.split_k > 1)}


def sample(kernels):
    kernels = [kernel for kernel in kernels if kernel.traits.get("split_k", 1) <= 4]
    return cover(sorted(kernels, key=lambda kernel: kernel.block_m * kernel.block_n), ways)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("dims", [2, pytest.param(3, marks=pytest.mark.slow)])
@pytest.mark.parametrize("direction", DIRECTIONS)
@seeded(30)
@given(data=st.data())
def test_any_geometry(device, dims, direction, data):
    problem, on = Conv(**data.draw(geometries(dims)), dtype="bf16", direction=direction), runtime(device)
    kernels = [kernel for kernel in problem.kernels(on.target) if kernel.supports(problem)]
    assert_right(problem, sample(kernels) if device == "cpu" else kernels, on)


@pytest.mark.parametrize(
    "device", [pytest.param("cpu", marks=pytest.mark.slow), pytest.param("gpu", marks=pytest.mark.gpu)]
)
@pytest.mark.parametrize("example", Conv.examples(), ids=str)
@pytest.mark.sampled(2)
def test_every_instance_passes_its_probes(device, example):
    for probe in example.probes():
        assert_right(probe, on=runtime(device))


@pytest.mark.gpu
@pytest.mark.parametrize("dims", [2, 3])
@pytest.mark.parametrize("direction", DIRECTIONS)
def test_hopper_passes_the_probes_of_each_direction(direction, dims):
    on, problem = runtime("gpu"), Conv(n=1, c=8, w=8, k=8, dims=dims, dtype="bf16", direction=direction)
    if not (kernels := [kernel for kernel in problem.kernels(on.target) if kernel.family == "hopper"]):
        pytest.skip("needs Hopper")
    for probe in problem.probes():
        if any(kernel.supports(probe) for kernel in kernels):
            assert_right(probe, kernels, on)


@pytest.mark.gpu
@pytest.mark.parametrize("direction", DIRECTIONS)
@pytest.mark.parametrize(
    "fields",
    [{"c": 8, "k": 8}, {"c": 24, "k": 24}, {"c": 32, "k": 32, "groups": 8}, {"c": 64, "k": 64, "filter": 3, "pad": 1}],
    ids=str,
)
def test_many_tiles_a_worker(direction, fields):
    """Enough for the filter to stay in the ring, and for each part of a weight gradient to take several steps."""
    assert_right(Conv(n=160, h=55, w=57, dtype="bf16", direction=direction, **fields), on=runtime("gpu"))


@pytest.mark.parametrize("device", DEVICES)
@seeded(20)
@given(geometries(2), st.sampled_from([1, 3, 4, 13]), st.sampled_from([5, 40]))
def test_a_transposed_convolution_into_a_few_channels(device, fields, c, k):
    fields |= {"groups": 1, "c": c, "k": k, "dtype": "fp16", "direction": "backward_data"}
    problem, on = Conv(**fields, epilogue="bias+residual+relu"), runtime(device)
    assert_right(problem, [kernel for kernel in problem.kernels(on.target) if "cells" in kernel.traits], on)


def test_a_transposed_convolution_with_an_epilogue():
    fields = {"filter": 4, "stride": 2, "pad": 1, "transposed": True, "epilogue": "bias+residual+relu"}
    problem = Conv(n=2, c=16, h=5, w=6, k=8, dtype="fp16", **fields)
    assert problem.tensors()[-1].shape == (2, 10, 12, 8)
    assert_right(problem, problem.kernels(runtime().target)[:1])


@pytest.mark.parametrize("arch", ["gfx942", "gfx1201"])
def test_one_instance_in_the_simulator(arch):
    example = Conv.examples()[2]
    assert_simulated(arch, example.probes()[1], example.kernels(TARGETS[arch])[:1])


@pytest.mark.slow
@pytest.mark.sampled(6)
@pytest.mark.parametrize("arch", [*AMD_TARGETS, "sm80"])
@pytest.mark.parametrize("example", Conv.examples()[1:], ids=str)
def test_each_code_path_in_the_simulator(arch, example):
    for kernel in sample(kernel for kernel in example.kernels(TARGETS[arch]) if kernel.traits.get("atom") != "fma"):
        assert_simulated(arch, next(filter(kernel.supports, example.probes())), [kernel])


@pytest.mark.parametrize(
    "device", [pytest.param("sm80", marks=pytest.mark.slow), pytest.param("gpu", marks=pytest.mark.gpu)]
)
@seeded(12)
@given(
    shape=st.sampled_from(STEM_FILTERS),
    fields=st.fixed_dictionaries(
        {
            "c": st.integers(1, 3),
            "h": st.integers(7, 40),
            "w": st.integers(7, 30),
            "k": st.sampled_from([5, 32, 72]),
            "filter_w": st.integers(1, 3),
            "stride_w": st.integers(1, 3),
            "pad_h": st.integers(0, 8),
            "pad_w": st.integers(0, 8),
        }
    ),
)
def test_any_stem_that_a_patch_takes(device, shape, fields):
    problem = Conv(n=2, filter_h=shape[0], stride_h=shape[1], dtype="fp16", epilogue="bias+residual+relu", **fields)
    on = runtime("gpu") if device == "gpu" else simulator(device)
    patches = [kernel for kernel in problem.kernels(on.target) if kernel.family == "patch" and kernel.blocks <= 4]
    assert_right(problem, patches, on)


def test_offsets_past_32_bits():
    """A stride so long that the few pixels read lie 2^31 elements apart, in address space that is never filled."""
    on, stride = runtime(), 1 << 23
    problem = Conv(n=1, c=256, w=2 * stride + 1, k=8, stride=stride, dtype="bf16")
    space = mmap.mmap(-1, problem.tensors()[0].span_bytes, mmap.MAP_PRIVATE | MAP_NORESERVE)
    x, random = np.frombuffer(space, bfloat16).reshape(-1, 256)[::stride], np.random.default_rng(0)
    x[:] = random.integers(-1, 2, x.shape)
    w, y = random.integers(-1, 2, (8, 256)).astype(bfloat16), np.zeros((3, 8), bfloat16)
    addresses = {"x": ctypes.addressof(ctypes.c_char.from_buffer(space)), "w": w.ctypes.data, "y": y.ctypes.data}
    KernelCandidate(problem.kernels(on.target)[0]).run(on, problem, addresses)
    assert (y.astype(float) == x.astype(float) @ w.astype(float).T).all()
