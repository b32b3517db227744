"""Replays the search on recorded timings, as a daemon would meet the shapes: in turn, refitting as results arrive.

    python benchmarks/search_replay.py TIMINGS.csv.gz --device sm90-132-h100 --library triton --share 0.997 --cost 0.05

With --sparse it also scores a predictor that has seen only what the search measured, on unseen N and K.
"""

import argparse
import random
from itertools import count
from pathlib import Path

import numpy as np

from tilepick.dispatcher.predictor.evaluation import evaluate
from tilepick.dispatcher.predictor.examples import examples
from tilepick.dispatcher.predictor.fitting import refit
from tilepick.dispatcher.results import Results
from tilepick.dispatcher.selection import select
from tilepick.dispatcher.snapshot import Snapshot
from tilepick.formats.options import Options
from tilepick.formats.reading import read_results
from tilepick.kernels.device import parse_device
from tilepick.profiler.replay import ReplayRunner
from tilepick.profiler.search import search


def tune(table, device, noise, seed, growth):
    """The snapshot at the end, and for each shape the served instance's true share and the share screened."""
    table = random.Random(seed).sample(table, len(table))
    snapshot, ids, figures, next_fit = Snapshot(), count(1), [], 2
    for done, example in enumerate(table, 1):
        times_us = {entry.instance.id: entry.time_us for entry in example.entries}
        # The table's order is the answer, so the search must not see it.
        candidates = sorted((entry.instance for entry in example.entries), key=lambda instance: instance.id)
        runner = ReplayRunner(times_us, noise, seed + done)
        result = search(example.problem, device, candidates, runner, snapshot)
        measured = runner.measurements(device.name, example.problem)
        snapshot = snapshot.with_results(Results.of(zip(ids, measured, strict=False)))
        served = select(snapshot, device, example.problem).instance
        figures.append((example.entries[0].time_us / times_us[served.id], result.screened / len(candidates)))
        if growth and (done >= next_fit or done == len(table)):
            op = example.problem.op
            snapshot = snapshot.with_models({(device.name, op): refit(snapshot, device, op)})
            next_fit = done * growth
    return snapshot, np.array(figures)


def show(label, figures):
    shares, costs = figures.T
    print(
        f"{label:34} {shares.mean():.2%} of the best (worst {shares.min():.1%}) "
        f"from {costs.mean():.2%} of the instances (most {costs.max():.2%})"
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("timings", type=Path)
    parser.add_argument("--device", type=parse_device, required=True)
    parser.add_argument("--library", action="append")
    parser.add_argument("--noise", type=float, default=0.005, help="added to each sample, on top of the table's own")
    parser.add_argument("--seed", type=int, default=0, help="of the order of the shapes")
    parser.add_argument("--growth", type=float, default=1.5, help="of the shapes between fits; the service uses 1.1")
    parser.add_argument("--share", type=float, default=0.997, help="the target")
    parser.add_argument("--cost", type=float, default=0.05, help="the target")
    parser.add_argument("--sparse", action="store_true")
    arguments = parser.parse_args()
    device = arguments.device
    full = Snapshot().with_results(Results.of(enumerate(read_results(arguments.timings, Options(device=device.name)))))
    table = list(examples(full, device, "gemm", arguments.library))
    print(f"{len(table)} shapes, {len(table[0].entries)} instances")
    print(f"target: {arguments.share:.1%} of the best from at most {arguments.cost:.0%} of the instances")
    show("every shape with no model", tune(table, device, arguments.noise, arguments.seed, None)[1])
    _, figures = tune(table, device, arguments.noise, arguments.seed, arguments.growth)
    show("from nothing, refitting on the way", figures)
    show("  of that, the second half", figures[len(figures) // 2 :])
    if arguments.sparse:

        def learn(train, _):
            # The search runs again over the training shapes alone, so the held-out ones cannot have steered it.
            snapshot = tune(train, device, arguments.noise, arguments.seed, 3)[0]
            return snapshot.models[device.name, "gemm"]

        quality = evaluate(table, device, "sizes", 4, learn)[0]
        print(
            f"trained on searches only, {quality.compared} shapes of unseen N and K: mean {quality.mean:.2%} "
            f"(target 98.5%), 10th percentile {quality.tenth_percentile:.2%}, worst {quality.worst:.1%}"
        )


if __name__ == "__main__":
    main()
