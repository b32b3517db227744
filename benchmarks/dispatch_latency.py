"""What a question to the in-process dispatcher costs, and what a million measurements cost it.

    python benchmarks/dispatch_latency.py TIMINGS.csv.gz --device sm90-132-h100 [--peer PYTHON]

--peer is a Python with nvidia-matmul-heuristics installed, which is then timed on the same shapes.
Each figure is the median of several rounds, in the thread's CPU time.
"""

import argparse
import json
import random
import subprocess
import time
import tracemalloc
from pathlib import Path
from statistics import median

import numpy as np

from tilepick.client import Dispatcher
from tilepick.dispatcher.predictor.fitting import refit
from tilepick.dispatcher.results import ROW, Origin, Results
from tilepick.dispatcher.snapshot import Snapshot
from tilepick.dispatcher.storage import dump_snapshot, load_snapshot
from tilepick.formats.options import Options
from tilepick.formats.reading import read_results
from tilepick.kernels.device import parse_device
from tilepick.kernels.problem import make_problem

ROUNDS = 15

# It crashes in its destructor, hence the child and the hard exit.
PEER = """
import json, os, sys, time
import nvMatmulHeuristics as h
peer = h.NvMatmulHeuristicsInterface(h.NvMatmulHeuristicsTarget.CUTLASS3, precision="TST")
gpu = peer.createHardwareDescriptor()
peer.setHardwarePredefinedGpu(gpu, h.NvMatmulHeuristicsNvidiaGpu.H100_SXM)
layout = h.NvMatmulHeuristicsMatmulLayout.TN_ROW_MAJOR
peer.loadInternalDiscoverySet(layout, gpu)
for line in sys.stdin:
    shapes = json.loads(line)
    start = time.thread_time()
    for m, n, k in shapes:
        assert peer.get_with_mnk(m, n, k, layout, 1, gpu)
    print((time.thread_time() - start) / len(shapes) * 1e6, flush=True)
os._exit(0)
"""


def each_us(dispatcher, shapes):
    start = time.thread_time()
    for m, n, k in shapes:
        dispatcher.gemm(m, n, k, dtype="bf16").instance.name  # noqa: B018
    return (time.thread_time() - start) / len(shapes) * 1e6


def new_shapes(chance, count=500):
    return [
        (round(8192 ** chance.random()), 256 * chance.randint(1, 64), 256 * chance.randint(1, 64)) for _ in range(count)
    ]


def scale(device, instances, problems, each):
    keys = {
        i: (device.name, make_problem("gemm", {"m": i + 1, "n": 64, "k": 64, "dtype": "bf16"}).key)
        for i in range(problems)
    }
    rows = np.zeros(problems * each, ROW)
    rows["sequence"] = np.arange(len(rows))
    rows["problem"], rows["instance"] = np.divmod(rows["sequence"], each)
    rows["time_us"] = np.random.default_rng(0).uniform(5, 50, len(rows))
    results = Results(rows, keys, dict(enumerate(instances)), {0: Origin("ok", "import", "timings")})
    stored = dump_snapshot(Snapshot().with_results(results))
    start = time.thread_time()
    snapshot = load_snapshot(stored)
    load_s = time.thread_time() - start
    tracemalloc.start()
    snapshot = load_snapshot(stored)
    megabytes = tracemalloc.get_traced_memory()[0] / 1e6
    tracemalloc.stop()
    late = rows[:1].copy()
    late["sequence"] = len(rows)
    start = time.thread_time()
    snapshot.with_results(Results(late, keys, results.instances, results.origins))
    update_ms = (time.thread_time() - start) * 1e3
    shapes = [(m + 1, 64, 64) for m in range(0, problems, max(problems // 200, 1))]
    first = median(each_us(Dispatcher(snapshot, device), shapes) for _ in range(ROUNDS))
    dispatcher = Dispatcher(snapshot, device)
    again = median(each_us(dispatcher, shapes * 20) for _ in range(ROUNDS))
    print(
        f"{len(rows):>9,} measurements of {problems:>7,} problems: loads in {load_s:.2f} s, {megabytes:5.1f} MB, "
        f"a new result {update_ms:5.1f} ms, a problem's first answer {first:4.0f} us, then {again:.2f} us"
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("timings", type=Path)
    parser.add_argument("--device", type=parse_device, required=True)
    parser.add_argument("--peer")
    parser.add_argument("--no-scale", action="store_true", help="leave out the million measurements")
    arguments = parser.parse_args()
    device, chance = arguments.device, random.Random(0)
    measurements = list(read_results(arguments.timings, Options(device=device.name)))
    snapshot = Snapshot().with_results(Results.of(enumerate(measurements)))
    dispatcher = Dispatcher(snapshot.with_models({(device.name, "gemm"): refit(snapshot, device, "gemm")}), device)
    known = sorted({(m.problem.m, m.problem.n, m.problem.k) for m in measurements})
    del measurements
    print(f"known shape: {median(each_us(dispatcher, known * 20) for _ in range(ROUNDS)):.2f} us (target 1)")
    answer = dispatcher.gemm(77, 4352, 4352)
    peer = arguments.peer and subprocess.Popen(
        [arguments.peer, "-c", PEER], stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True
    )
    ours, theirs = [], []
    for _ in range(ROUNDS):
        shapes = new_shapes(chance)
        ours.append(each_us(dispatcher, shapes))
        if peer:
            print(json.dumps(shapes), file=peer.stdin, flush=True)
            theirs.append(float(peer.stdout.readline()))
    print(f"new shape, {answer.source} from {answer.evidence['candidates']} candidates: {median(ours):.1f} us")
    if peer:
        peer.communicate()
        print(f"the peer: {median(theirs):.1f} us; ours {median(ours) / median(theirs):.2f}x (target 0.5x)")
    for problems, each in () if arguments.no_scale else ((5, 200), (5_000, 200), (100, 10), (100_000, 10)):
        scale(device, snapshot.instances, problems, each)


if __name__ == "__main__":
    main()
