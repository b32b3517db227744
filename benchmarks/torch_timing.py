"""Tuning in this process, and timing PyTorch's calls side by side."""

import time
from statistics import median

import torch

from tilepick.dispatcher.results import Results
from tilepick.dispatcher.snapshot import Snapshot
from tilepick.kernels.cache import CodeCache
from tilepick.kernels.errors import TilepickError
from tilepick.profiler.providers.own import OwnProvider
from tilepick.profiler.providers.pytorch import VendorProvider
from tilepick.profiler.tuner import Tuner

ROUNDS = 7


def tune(local, problems, snapshot=None, own=None):
    """The snapshot with their results added. It needs no database, so none of the server's packages."""
    snapshot = snapshot or Snapshot()
    with Tuner(local, CodeCache(), [own or OwnProvider(), VendorProvider()], probe_all=False) as tuner:
        for problem in problems:
            try:
                results = [result for group in tuner.tune(problem, snapshot) for result in group]
            except TilepickError as error:
                print(f"NOT TUNED {problem}: {error}", flush=True)
                continue
            for result in results:
                if result.outcome not in ("ok", "unsupported"):
                    print(f"{result.outcome.upper()} {result.instance.name} on {result.problem}: {result.detail[:200]}")
            snapshot = snapshot.with_results(Results.of(enumerate(results, snapshot.count + 1)))
    return snapshot


def seconds(work, repeats, wait=True):
    """A call's wall time. Without `wait` it is the host's share, as long as the GPU's queue has room."""
    synchronize = torch.cuda.synchronize if torch.cuda.is_initialized() else lambda: None
    synchronize()
    start = time.perf_counter()
    for _ in range(repeats):
        work()
    if wait:
        synchronize()
    return (time.perf_counter() - start) / repeats


def race(works, repeats=None, wait=True):
    """Median microseconds, the rounds interleaved. By default a round of each lasts about 20 ms."""
    warm_s = min(seconds(work, 2) for work in works)
    repeats = repeats or max(1, int(0.02 / warm_s))
    rounds = [[seconds(work, repeats, wait) for work in works] for _ in range(ROUNDS)]
    return [1e6 * median(times) for times in zip(*rounds, strict=True)]


def captured(work):
    """Its replay, and the tensor that a replay fills. The CPU has no graphs."""
    if not torch.cuda.is_initialized():
        return work, work()
    # A backward pass can be captured only if it has run on a stream other than the default.
    stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    torch.cuda.synchronize()
    with torch.cuda.stream(stream):
        for _ in range(2):
            work()
    with torch.cuda.graph(graph, stream=stream):
        output = work()
    output.fill_(float("nan"))
    graph.replay()
    return graph.replay, output
