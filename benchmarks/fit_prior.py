"""Fit the prior that ships for an architecture's GEMMs to the tables of `survey_gemm.py`, and score it.

python benchmarks/fit_prior.py times.csv --out dispatcher/predictor/priors/sm90-gemm.model
"""

import argparse
import csv
from collections import Counter, defaultdict
from dataclasses import replace
from math import exp
from pathlib import Path
from statistics import geometric_mean

from tilepick.dispatcher.predictor.examples import Example, Field, Judge, place
from tilepick.dispatcher.predictor.fitting import fit
from tilepick.dispatcher.predictor.model import Model
from tilepick.dispatcher.predictor.scoring import Scorer
from tilepick.dispatcher.ranking import Entry
from tilepick.dispatcher.results import Origin
from tilepick.kernels.device import parse_device
from tilepick.kernels.problem import make_problem
from tilepick.profiler.timing import PROTOCOL

SIZES_PER_LAYER = 40  # so that the layers that were timed densely do not outweigh the rest
DISTURBED = 1.6  # a lone sample this far over the analytical cost's usual error is left out
UNTIMED = 1.4  # times the best, at least, is what an instance that was not timed is taken to need
FOLDS = 4


def read_examples(paths, device):
    times = defaultdict(dict)
    for path in paths:
        with path.open(newline="") as file:
            for row in csv.DictReader(file):
                problem = make_problem("gemm", {name: row[name] for name in "mnk"} | {"dtype": "bf16"})
                times[problem][row["instance"]] = float(row["time_us"]), int(row["samples"])
    spec = next(iter(times)).specialisation
    kernels = spec.kernels(device.target)
    scorer, origin, examples = (
        Scorer([each.instance for each in kernels], spec, device),
        Origin("ok", "final", PROTOCOL),
        [],
    )
    for problem, timed in times.items():
        costs = dict(zip((each.id for each in kernels), map(exp, scorer(problem)), strict=True))
        found = [(kernel, *timed[kernel.configuration]) for kernel in kernels if kernel.configuration in timed]
        usual = sorted(us / costs[kernel.id] for kernel, us, _ in found)[len(found) // 2]
        times_us = {
            kernel: us for kernel, us, samples in found if samples > 1 or us / costs[kernel.id] < DISTURBED * usual
        }
        # The survey passes over the implausible, and a network that never sees them lose goes on to pick them.
        least_us = UNTIMED * min(times_us.values())
        untimed = (each for each in kernels if each not in times_us and each.supports(problem))
        times_us |= {kernel: max(usual * costs[kernel.id], least_us) for kernel in untimed}
        entries = [Entry(kernel.instance, us, 0, 0, 0, origin, 0, 0) for kernel, us in times_us.items()]
        examples.append(Example(problem, PROTOCOL, sorted(entries, key=lambda entry: entry.time_us), 1))
    return examples


def thinned(examples):
    sizes = Counter(example.kin for example in examples)
    return [each for each in examples if place(each.problem, "thin") * sizes[each.kin] < SIZES_PER_LAYER]


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("tables", type=Path, nargs="+")
    parser.add_argument("--device", type=parse_device, default="sm90-132-h100")
    parser.add_argument("--out", type=Path)
    options = parser.parse_args()
    examples = thinned(read_examples(options.tables, options.device))
    field, shares = Field(examples), defaultdict(list)
    for fold in range(FOLDS):
        held = {each.kin for each in examples if int(FOLDS * place(each.kin, "fold")) == fold}
        network = fit([each for each in examples if each.kin not in held], options.device).network
        for name, judge in (("analytical", None), ("prior", network)):
            scores = Judge(field, options.device, judge)
            shares[name] += [field.share(each, scores(each)) for each in examples if each.kin in held]
    print(
        f"{len(examples)} problems of {len({each.kin for each in examples})} layers; share of the best on unseen ones:"
    )
    for name, found in shares.items():
        print(f"  {name}: geomean {geometric_mean(found):.3f}, 10th percentile {sorted(found)[len(found) // 10]:.3f}")
    if options.out:
        network = replace(fit(examples, options.device).network, contenders={})
        options.out.write_bytes(Model(network, own_protocols=[PROTOCOL]).to_bytes())


if __name__ == "__main__":
    main()
