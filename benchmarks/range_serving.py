"""What ranges cost a service and its clients. The daemon's times are modelled; the service and clients are real.

PYTHONPATH=tests python benchmarks/range_serving.py lookup refresh traffic

lookup:  a size's first look-up in a tuned range, as more and more sizes have been asked.
refresh: a client's bytes and CPU for one new result among 20,000 problems that 500 nodes have reported.
traffic: 20 layers at M in 1..8192 and attention over growing lengths, until the queue is empty after each round.
"""

import argparse
import gc
import random
import sys
import time
from contextlib import closing
from pathlib import Path
from statistics import fmean, median
from tempfile import TemporaryDirectory
from types import FunctionType, ModuleType

from rigs.modelled import ModelledStation, drain
from rigs.service import serving
from tilepick.api.service import Service
from tilepick.api.settings import Settings
from tilepick.client import Dispatcher
from tilepick.client.http import Client
from tilepick.dispatcher.storage import load_snapshot
from tilepick.kernels.device import parse_device
from tilepick.kernels.measurement import Measurement
from tilepick.kernels.problem import make_problem
from tilepick.kernels.ranges import parse_tunable

DEVICE = parse_device("sm90-132-h100")
LAYERS = [(n, k) for n in (1024, 4096, 6144, 14336, 28672) for k in (1024, 4096, 8192, 14336)]
HOUR_S = 3600
SHARED = type, ModuleType, FunctionType


def gemm(m, n, k):
    return make_problem("gemm", {"m": m, "n": n, "k": k, "dtype": "bf16"})


def shuffled_shapes():
    shapes = [(m, n, k) for m in range(1, 8193) for n, k in LAYERS]
    random.Random(0).shuffle(shapes)
    return shapes


def lookup(service, _):
    service.submit(DEVICE.name, {parse_tunable(f"gemm:m=1..8192,n={n},k={k},dtype=bf16"): 1 for n, k in LAYERS})
    drain(service, ModelledStation(device=DEVICE, thinning=2))
    snapshot, shapes = load_snapshot(service.snapshot(DEVICE.name).content), shuffled_shapes()
    ask, part = Dispatcher(snapshot, DEVICE).gemm, len(shapes) // 8
    for start in range(0, len(shapes), part):
        times_us = []
        for at in range(start, start + part, 64):
            began = time.thread_time()
            for m, n, k in shapes[at : at + 64]:
                ask(m, n, k)
            times_us.append(1e6 * (time.thread_time() - began) / 64)
        print(f"gemm(), after {start:,} sizes: median {median(times_us):.1f} us, mean {fmean(times_us):.1f} us")
    ask, problems = Dispatcher(snapshot, DEVICE).select, [gemm(*shape) for shape in shapes[:10_000]]
    began = time.thread_time()
    for problem in problems:
        ask(problem)
    print(f"select(problem): mean {1e6 * (time.thread_time() - began) / len(problems):.1f} us")


def refresh(service, folder):
    chance, shapes = random.Random(0), shuffled_shapes()
    kernels = [kernel.instance for kernel in gemm(1, 1, 1).kernels(DEVICE.target)][:150]

    def job(shape, node):
        problem, tried = gemm(*shape), chance.sample(kernels, 13)
        for stage, instances in (("screen", tried), ("final", tried[:3])):
            for each in instances:
                time_us = 5 + problem.flops / 6e8 * chance.uniform(1, 1.5)
                yield Measurement(
                    DEVICE.name, problem, each, "ok", stage, "cold-graph-1", time_us, toolchain="t", node=node
                )

    service.add_checked((each for at in range(20_000) for each in job(shapes[at], f"node{at % 499}")), "")
    sizes, fetch = [], Client.snapshot

    def counted(*arguments, **options):
        served = fetch(*arguments, **options)
        sizes.append(len(served.content) if served else 0)
        return served

    Client.snapshot = counted
    with serving(service) as url, Dispatcher.connect(url, DEVICE, refresh_s=HOUR_S, cache=folder) as client:
        print(f"the whole snapshot: {sizes[0] / 1e6:.1f} MB")
        for shape in shapes[:20_000]:
            client.gemm(*shape)
        for name, nodes in (("a known node", ["node0"] * 9), ("a new node", [f"node{at}" for at in range(499, 508)])):
            costs = []
            for node in nodes:
                service.add(job(shape := shapes.pop(), node))
                sizes.clear()
                began = time.thread_time()
                client.refresh()
                costs.append((1e3 * (time.thread_time() - began), sum(sizes) / 1e3))
                assert client.snapshot.records(DEVICE.name, gemm(*shape).key)
            times_ms, sizes_kb = zip(*costs, strict=True)
            print(f"from {name}: {max(sizes_kb):.1f} kB; median {median(times_ms):.1f} ms, most {max(times_ms):.1f} ms")


def traffic(service, folder):
    chance, station = random.Random(0), ModelledStation(device=DEVICE, thinning=2)
    token = service.create_token("client", "read").secret
    with (
        serving(service) as url,
        Dispatcher.connect(url, DEVICE, token=token, refresh_s=HOUR_S, cache=folder) as client,
    ):
        for turn in range(16):
            for step in range(500):
                m = chance.randint(1, 8192) if step % 2 else round(256 ** chance.random())
                for n, k in LAYERS:
                    client.gemm(m, n, k)
                lengths = {"batch": chance.randint(1, 32), "seq_q": 1, "seq_kv": 100 + 500 * turn + step}
                client.attention(**lengths, heads=32, kv_heads=8, head_dim=128, dtype="bf16")
            client.refresh()
            service.flush_misses()
            jobs = len(station.tuned)
            drain(service, station)
            client.refresh()
            queued = sum(status.queued for status in service.queue())
            gc.collect()
            print(
                f"{(turn + 1) * 10_500:,} calls: {len(station.tuned) - jobs} jobs run, {queued} left; "
                f"{service.replica.live.count:,} measurements; the client holds {held_bytes(client) / 1e6:.1f} MB",
                flush=True,
            )


def held_bytes(root):
    """Of all that it reaches, but for code and classes."""
    seen, reached, total = set(), [root], 0
    while reached:
        fresh = {id(each): each for each in reached if id(each) not in seen and not isinstance(each, SHARED)}
        seen |= fresh.keys()
        total += sum(map(sys.getsizeof, fresh.values()))
        reached = gc.get_referents(*fresh.values())
    return total


def main():
    parts = {part.__name__: part for part in (lookup, refresh, traffic)}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("parts", nargs="+", choices=parts)
    for name in parser.parse_args().parts:
        with TemporaryDirectory() as folder:
            service = Service.open(f"sqlite:///{folder}/tuning.db", settings=Settings(refit=False))
            with closing(service):
                parts[name](service, Path(folder))


if __name__ == "__main__":
    main()
