"""What the kernel benchmarks share: the fastest of each side, verified and timed against each other."""

from statistics import median

import numpy as np

FINALISTS = 3


def compile_all(cache, kernels):
    for _, code in cache.build(kernel.program for kernel in kernels):
        if isinstance(code, Exception):
            raise code


def shortlist(bench, problem, candidates):
    """By one unchecked sample each, which is far cheaper than screening hundreds."""
    if len(candidates) <= 2 * FINALISTS:
        return candidates
    graphs, launches = bench.record(problem.key, candidates)
    samples_us = bench.stopwatch.sample(graphs, launches, 1)
    return [candidates[index] for index in np.argsort(np.ravel(samples_us))[: 2 * FINALISTS]]


def best_times(bench, problem, entrants):
    """For each named list of candidates, the time and candidate of its fastest. Wrong results end the run.

    The figure is a fresh, interleaved timing of each side's finalists, not the samples that chose them.
    """
    bench.prepare(problem)
    shortlists = {name: shortlist(bench, problem, candidates) for name, candidates in entrants.items()}
    bench.reset(problem.key)
    finalists = []
    for name, candidates in shortlists.items():
        times_us = {}
        for candidate in candidates:
            timing = bench.screen(problem.key, candidate, False, None)
            if timing.samples_us:
                times_us[candidate] = median(timing.samples_us)
            elif timing.verdict.outcome != "unsupported":
                raise SystemExit(f"{candidate.instance.name} on {problem}: {timing.verdict.detail}")
        finalists += [(name, candidate) for candidate in sorted(times_us, key=times_us.get)[:FINALISTS]]
    timings = bench.final(problem.key, [candidate for _, candidate in finalists])
    bench.release([problem.key])
    results = [(median(timing.samples_us), *finalist) for finalist, timing in zip(finalists, timings, strict=True)]
    return {name: (time_us, candidate) for time_us, name, candidate in sorted(results, key=lambda r: -r[0])}
