"""The search beside an exhaustive sweep on a real device, with everything compiled and probed beforehand.

    python benchmarks/search_live.py --device gpu

It searches some shapes, fits the predictor, then tunes shapes of other N and K both ways. The two winners are timed
again, interleaved, so that neither is judged by the sample that chose it. Times are those the device was held for.
"""

import argparse
import random
import time
from itertools import count
from pathlib import Path
from statistics import mean

from tilepick.dispatcher.predictor.fitting import refit
from tilepick.dispatcher.results import Results
from tilepick.dispatcher.selection import select
from tilepick.dispatcher.snapshot import Snapshot
from tilepick.dispatcher.storage import dump_snapshot
from tilepick.kernels.cache import CodeCache
from tilepick.kernels.problem import make_problem
from tilepick.kernels.runtimes import local_devices
from tilepick.kernels.support import support
from tilepick.kernels.targets import find_target
from tilepick.profiler.live_runner import LiveRunner, Offer
from tilepick.profiler.providers import installed_providers
from tilepick.profiler.providers.own import KernelCandidate, OwnProvider
from tilepick.profiler.tuner import Tuner

SEEN = (512, 1024, 2048, 3072, 4096, 6144, 8192, 14336)
UNSEEN = (768, 1536, 2560, 3584, 5120, 7168, 11008)
IDS = count(1)


def shapes(sizes, number, shrink):
    chance = random.Random(number)
    rows = [round(4096 ** ((index + 0.5) / number)) for index in range(number)]
    chance.shuffle(rows)
    sizes = [size // shrink for size in sizes]
    return [gemm(max(m // shrink, 1), chance.choice(sizes), chance.choice(sizes)) for m in rows]


def gemm(m, n, k):
    return make_problem("gemm", {"m": m, "n": n, "k": k, "dtype": "bf16"})


def tune(tuner, problem, snapshot, exhaustive=False):
    """The snapshot with the results, the seconds that they took, and how many instances were screened."""
    start = time.perf_counter()
    results = [result for group in tuner.tune(problem, snapshot, exhaustive) for result in group]
    seconds = time.perf_counter() - start
    screened = sum(result.stage == "screen" for result in results)
    return snapshot.with_results(Results.of(zip(IDS, results, strict=False))), seconds, screened


def shares(tuner, problem, snapshot, selections):
    """Of the first one's speed, for the others."""
    candidates = list({selection.instance.id: KernelCandidate(selection.kernel) for selection in selections}.values())
    instances = [candidate.instance for candidate in candidates]
    runner = LiveRunner(tuner, problem, [Offer(OwnProvider(), candidates, candidates)], snapshot, lambda results: None)
    times_us = dict(zip(instances, runner.final(instances), strict=True))
    return [times_us[selections[0].instance] / times_us[selection.instance] for selection in selections[1:]]


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--device")
    parser.add_argument("--build-only", metavar="TARGET", help="fill the cache, with no device")
    parser.add_argument("--seen", type=int, default=130, help="shapes to search before fitting")
    parser.add_argument("--unseen", type=int, default=12)
    parser.add_argument("--shrink", type=int, default=1, help="divides the sizes, for a CPU")
    parser.add_argument("--budget", type=float, default=100, help="seconds after which no more shapes are compared")
    parser.add_argument("--save", type=Path, help="a folder for the snapshot after each sweep")
    options, cache = parser.parse_args(), CodeCache()
    end = time.monotonic() + options.budget
    local = None if options.build_only else local_devices(options.device)[0]
    target = local.device.target if local else find_target(options.build_only)
    first = gemm(64, 256, 256)
    programs = [kernel.program for kernel in (support(target), first.reference(target), *first.kernels(target))]
    list(cache.build(programs))
    if local is None:
        return
    device = local.device
    with Tuner(local, cache, installed_providers(["tilepick"])) as tuner:
        snapshot, seconds, _ = tune(tuner, first, Snapshot())
        print(f"{device.name}: {len(first.kernels(target))} instances loaded and probed in {seconds:.1f} s", flush=True)
        learning = []
        for done, problem in enumerate(shapes(SEEN, options.seen, options.shrink), 1):
            snapshot, seconds, screened = tune(tuner, problem, snapshot)
            learning.append(seconds)
            if done in (options.seen // 3, options.seen):
                snapshot = snapshot.with_models({(device.name, "gemm"): refit(snapshot, device, "gemm")})
        print(f"{options.seen} first shapes: {mean(learning):.2f} s a shape, at most {max(learning):.2f}", flush=True)
        figures = []
        for problem in shapes(UNSEEN, options.unseen, options.shrink):
            searched, search_s, screened = tune(tuner, problem, snapshot)
            swept, sweep_s, total = tune(tuner, problem, snapshot, exhaustive=True)
            picks = [select(each, device, problem) for each in (swept, searched, snapshot)]
            share, predicted = shares(tuner, problem, snapshot, picks)
            figures.append((share, predicted, search_s, sweep_s))
            print(
                f"{problem.key:44} {share:7.2%} from {screened:3} of {total} in {search_s:.2f} s of {sweep_s:.2f}; "
                f"the prediction alone {predicted:.1%}",
                flush=True,
            )
            if options.save:
                options.save.mkdir(exist_ok=True)
                (options.save / f"{len(figures)}.snapshot").write_bytes(dump_snapshot(swept))
            if time.monotonic() > end:
                break
    share, predicted, search_s, sweep_s = zip(*figures, strict=True)
    print(f"search: {mean(share):.2%} of exhaustive (target 99.5%), worst {min(share):.1%}")
    print(f"device time: {sum(sweep_s) / sum(search_s):.1f}x less (target 10x)")
    print(f"a shape: {mean(search_s):.2f} s, at most {max(search_s):.2f} (target 1 s)")
    print(f"the prediction alone: {mean(predicted):.2%}")


if __name__ == "__main__":
    main()
