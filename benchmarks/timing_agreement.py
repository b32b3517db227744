"""Our times beside the PyTorch profiler's, which reads the GPU's own timestamps. Target: within 5% over 20 us.

python benchmarks/timing_agreement.py [KEY...] [--limit N]

The profiler's side shares no timing code with ours: plain launches on torch tensors, with the cache flushed by torch.
"""

import argparse
import time
from statistics import median

import torch
from torch.profiler import ProfilerActivity, profile

from tilepick.dispatcher.selection import VENDOR_LIBRARY
from tilepick.kernels.cache import CodeCache
from tilepick.kernels.dtypes import DTYPES
from tilepick.kernels.instance import OWN_LIBRARY
from tilepick.kernels.problem import parse_key
from tilepick.kernels.runtimes import local_devices
from tilepick.profiler.bench import contest
from tilepick.profiler.providers import installed_providers
from tilepick.profiler.providers.own import KernelCandidate
from tilepick.profiler.tuner import Tuner

SHAPES = [
    (16, 4096, 4096),
    (16, 6144, 4096),
    (64, 4096, 14336),
    (1, 28672, 4096),
    (1024, 4096, 4096),
    (4096, 4096, 4096),
]
ROUNDS = 15


def random_tensor(tensor):
    dtype = getattr(torch, DTYPES[tensor.dtype].numpy)
    if tensor.contents:
        return torch.tensor(tensor.contents(0), dtype=dtype, device="cuda").view(tensor.shape)
    return (2 * torch.rand(tensor.span, device="cuda") - 1).to(dtype).as_strided(tensor.shape, tensor.strides)


def profiled_us(work, ballast):
    """The median time from a run's first kernel's start to its last kernel's end."""
    work()
    torch.cuda.synchronize()
    with profile(activities=[ProfilerActivity.CUDA]) as trace:
        for _ in range(ROUNDS):
            ballast.amax(dim=1)  # long enough for the host to queue the run behind it
            work()
            torch.cuda.synchronize()
    events = sorted((e for e in trace.events() if e.device_type.name == "CUDA"), key=lambda e: e.time_range.start)
    runs = []
    for event in events:
        if event.name == events[0].name:
            runs.append([])
        else:
            runs[-1].append(event.time_range)
    return median(max(span.end for span in run) - run[0].start for run in runs)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("keys", nargs="*", default=[f"gemm:m={m},n={n},k={k},dtype=bf16" for m, n, k in SHAPES])
    parser.add_argument("--limit", type=int, help="instances a problem")
    options = parser.parse_args()
    local, cache, contests = local_devices("gpu")[0], CodeCache(), []
    providers = installed_providers([OWN_LIBRARY, VENDOR_LIBRARY])
    with Tuner(local, cache, providers, limit=options.limit, probe_all=False) as tuner:
        for key in options.keys:
            start = time.monotonic()
            contests.append(contest(tuner, parse_key(key)))
            print(f"{key} tuned in {time.monotonic() - start:.2f} s", flush=True)
    runtime = local.open(cache)
    torch.cuda.set_stream(torch.cuda.ExternalStream(runtime.stream))
    ballast = torch.ones(16384, 8192, device="cuda")
    worst = 0
    for each in contests:
        problem = each.problem
        kernel = next(kernel for kernel in problem.kernels(runtime.target) if kernel.id == each.ours.instance.id)
        tensors = {tensor.name: random_tensor(tensor) for tensor in problem.tensors()}
        tensors["workspace"] = torch.empty(kernel.workspace(problem), dtype=torch.uint8, device="cuda")
        ours = KernelCandidate(kernel).bind(runtime, problem, {name: t.data_ptr() for name, t in tensors.items()})
        for name, work, time_us in (
            ("ours", ours, each.ours_us),
            ("vendor", problem.vendor(torch, tensors), each.vendor_us),
        ):
            if time_us:
                other_us = profiled_us(work, ballast)
                difference = time_us / other_us - 1
                worst = max(worst, abs(difference) if other_us > 20 else 0)
                print(
                    f"{problem} {name:6} tilepick {time_us:8.2f} us, profiler {other_us:8.2f} us, {difference:+.1%}",
                    flush=True,
                )
    print(f"worst over 20 us: {worst:.1%} (target 5%)")


if __name__ == "__main__":
    main()
