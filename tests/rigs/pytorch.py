"""Dispatchers under which one of our kernels has won, for the tests of the PyTorch operators."""

import pytest

from tilepick.client import Dispatcher
from tilepick.dispatcher.results import Results, joint_toolchain
from tilepick.dispatcher.snapshot import Snapshot
from tilepick.kernels.cache import CodeCache
from tilepick.kernels.instance import foreign_instance
from tilepick.kernels.measurement import Measurement
from tilepick.kernels.runtimes import local_devices

torch = pytest.importorskip("torch")

import tilepick.client.torch as tp  # noqa: E402
from tilepick.client.torch.tuning import surveying  # noqa: E402

needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
DEVICES = ["cpu", pytest.param("cuda", marks=[pytest.mark.gpu, needs_gpu])]


def device_of(name):
    return local_devices("cpu" if name == "cpu" else "gpu")[0].device


def kernel_for(problem, device):
    """One with a workspace if any has, since that takes the most care."""
    kernels = [kernel for kernel in problem.kernels(device.target) if kernel.supports(problem)]
    return min(kernels, key=lambda kernel: (kernel.family != "hopper", not kernel.workspace(problem)))


def snapshot_for(
    problems, device, vendor_us=2.0, stage="final", toolchain=None, vendor_suffix="", winner=None, inductor_us=None
):
    """Our kernel, or the provider's candidate `winner`, takes a microsecond. Inductor's 0 is untimed."""
    toolchain = toolchain or CodeCache().toolchain(device.target)
    results = []
    for problem in problems:
        vendor = foreign_instance("vendor", problem.op, f"pytorch_{problem.op}{vendor_suffix}", multiples={})
        ours = (winner or kernel_for(problem, device)).instance
        common = {
            "device": device.name,
            "problem": problem,
            "outcome": "ok",
            "protocol": "test",
            "toolchain": joint_toolchain(toolchain, winner.toolchain if winner else ""),
        }
        results += [Measurement(instance=ours, stage=stage, time_us=1.0, **common)]
        if stage == "final":
            results += [Measurement(instance=vendor, stage=stage, time_us=vendor_us, **common)]
        if stage == "final" and problem.fusible and inductor_us != 0:
            inductor = foreign_instance("vendor", problem.op, f"pytorch_{problem.op}_inductor", multiples={})
            results += [Measurement(instance=inductor, stage=stage, time_us=inductor_us or vendor_us + 0.1, **common)]
    return Snapshot().with_results(Results.of(enumerate(results, 1)))


def tuned(work, device="cpu", **options):
    """Make our kernels the winners of whatever the work calls."""
    with torch.no_grad(), surveying(), tp.record() as calls:
        work()
    dispatcher = Dispatcher(snapshot_for(calls, device_of(device), **options), device_of(device))
    tp.use(dispatcher)
    return dispatcher


def draw(*shape, device="cpu", dtype=torch.bfloat16):
    return torch.randn(*shape).to(device, dtype)


def assert_close(got, exact):
    """Within a few roundings of bf16, by the norm and at the worst element."""
    assert got.shape == exact.shape
    difference = (got.double().cpu() - exact.double().cpu()).abs()
    assert difference.norm() <= 0.01 * exact.double().norm().item()
    assert difference.max() <= 0.02 * exact.abs().max().item()
