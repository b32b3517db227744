"""Results and code for generating C++ from, with no tuning and no GPU's compiler."""

import random
from pathlib import Path

from tilepick.dispatcher.results import Results
from tilepick.dispatcher.snapshot import Snapshot
from tilepick.kernels.cache import CodeCache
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


def snapshot_of(results):
    return Snapshot().with_results(Results.of(enumerate(results, 1)))
