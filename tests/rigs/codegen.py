"""Results and code for generating C++ from, with no tuning and no GPU's compiler."""

import random
from dataclasses import replace
from pathlib import Path

from tilepick.dispatcher.results import Results
from tilepick.dispatcher.snapshot import Snapshot
from tilepick.kernels.cache import CodeCache
from tilepick.kernels.instance import foreign_instance
from tilepick.kernels.measurement import Measurement
from tilepick.kernels.toolchain.code import Code
from tilepick.kernels.toolchain.compiler import Compiler

EXAMPLE = Path(__file__).parents[2] / "examples/generated_gemm.cpp"
TOOLCHAIN = "some-compiler"


class NoCode(CodeCache):
    """Selection needs no code objects, and so no GPU's compiler."""

    def compiler(self, target):
        return Compiler(TOOLCHAIN)

    def find(self, program):
        return Code(EXAMPLE, TOOLCHAIN)


def made_up_results(device, problems, toolchain=TOOLCHAIN, seed=0):
    """Every instance passes its probes, and chance picks each problem's winner."""
    chance = random.Random(seed)

    def result(problem, kernel, stage, time_us=None):
        return Measurement(device.name, problem, kernel.instance, "ok", stage, "made-up", time_us, toolchain=toolchain)

    for spec in dict.fromkeys(problem.specialisation for problem in problems):
        probes = spec.probes()
        for kernel in spec.kernels(device.target):
            yield result(next(filter(kernel.supports, probes)), kernel, "probe")
    for problem in problems:
        able = [kernel for kernel in problem.kernels(device.target) if kernel.supports(problem)]
        for kernel in chance.sample(able, min(3, len(able))):
            yield result(problem, kernel, "final", chance.uniform(10, 100))


def made_up_range(device, tuned):
    """A few instances and the vendor's default, whose times at the listed sizes cross by chance."""
    chance = random.Random(0)
    yield from (result for result in made_up_results(device, [tuned.largest]) if result.stage == "probe")
    able = [kernel for kernel in tuned.largest.kernels(device.target) if kernel.supports(tuned.largest)]
    contenders, vendor = chance.sample(able, min(8, len(able))), foreign_instance("vendor", tuned.op, "default")
    for problem in map(tuned.at, tuned.points()):
        for instance in [vendor, *(kernel.instance for kernel in contenders if kernel.supports(problem))]:
            time_us = (5 + problem.flops / 1e8) * chance.uniform(1, 1.5)
            yield Measurement(device.name, problem, instance, "ok", "final", "made-up", time_us, toolchain=TOOLCHAIN)


def snapshot_of(results, ranges=()):
    results = Results.of(enumerate(results, 1))
    ((device, _), *_) = results.problems.values()
    listed = [(device, number, tuned.key) for number, tuned in enumerate(ranges, 1)]
    return Snapshot().with_results(replace(results, ranges=listed))
