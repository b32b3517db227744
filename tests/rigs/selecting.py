"""Made-up results, for the tests of selection and of the search."""

from itertools import count, product
from math import ceil

from tilepick.dispatcher.results import Results
from tilepick.dispatcher.snapshot import Snapshot
from tilepick.kernels.device import parse_device
from tilepick.kernels.instance import foreign_instance
from tilepick.kernels.measurement import Measurement
from tilepick.kernels.problem import make_problem

DEVICE = parse_device("gfx942-304-mi300x")
_IDS = count(1)


def gemm(m=16, n=512, k=256, dtype="bf16", **fields):
    return make_problem("gemm", {"m": m, "n": n, "k": k, "dtype": dtype, **fields})


def other(name, library="ck", traits=None, **fields):
    return foreign_instance(library, "gemm", name, traits, **fields)


def result(instance, time_us=None, problem=None, **fields):
    defaults = {"device": DEVICE.name, "outcome": "ok", "stage": "final", "protocol": "p", "toolchain": "one"}
    instance = other(instance) if isinstance(instance, str) else instance
    return Measurement(problem=problem or gemm(), instance=instance, time_us=time_us, **defaults | fields)


def added(snapshot, *measurements):
    return snapshot.with_results(Results.of(zip(_IDS, measurements, strict=False)))


def snapshot_of(*measurements):
    return added(Snapshot(), *measurements)


TILES = [
    other(f"{m}x{n}/{split}/{stages}", traits={"block_m": m, "block_n": n, "split_k": split, "stages": stages})
    for m, n, split, stages in product((16, 32, 64, 128, 256), (32, 64, 128, 256), (1, 2, 8), (2, 4))
]


def true_time_us(instance, problem):
    """A device that differs from the analytical cost: splits are cheap, and four stages and wide tiles are slow."""
    m, n, split, stages = instance.traits.values()
    waves = ceil(ceil(problem.m / m) * ceil(problem.n / n) * split / DEVICE.units)
    return 2 + waves * (0.2 + problem.k / split * (m * n / 2e6 + (m + 4 * n) / 3e4)) * (1.3 if stages == 4 else 1)


def times_of(problem, instances=TILES):
    return {instance.id: true_time_us(instance, problem) for instance in instances}


def shapes(chance, number):
    return [
        gemm(round(4096 ** chance.random()), 128 * chance.randint(2, 64), 128 * chance.randint(2, 64), "fp64")
        for _ in range(number)
    ]


def imported(problems, keep=None, **fields):
    """Each problem's timings; with `keep`, only so many of the fastest."""
    return [
        result(instance, true_time_us(instance, problem), problem, **{"stage": "import", **fields})
        for problem in problems
        for instance in sorted(TILES, key=lambda instance: true_time_us(instance, problem))[:keep]
    ]
