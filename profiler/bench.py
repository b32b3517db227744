"""Our winner beside the vendor's default and the floor, all from one run."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from statistics import geometric_mean, median

from ..dispatcher.selection import VENDOR_LIBRARY
from ..kernels.instance import OWN_LIBRARY
from ..kernels.measurement import Measurement
from ..kernels.problem import Problem, make_problem
from .memory import Memory
from .timing import flush_bytes
from .tuner import Tuner
from .workbench import Workbench

# Bands of rows, the M of a problem's matrix products: decoding, batches, and prefill.
_BANDS = (("M <= 64", 64), ("64 < M <= 512", 512), ("M > 512", float("inf")))


@dataclass(frozen=True, slots=True)
class Contest:
    problem: Problem
    ours: Measurement | None
    vendor: Measurement | None
    results: list[Measurement]  # all that the search measured

    @property
    def failures(self) -> list[Measurement]:
        return [result for result in self.results if result.outcome not in ("ok", "unsupported")]

    @property
    def ours_us(self) -> float | None:
        return self.ours.time_us if self.ours else None

    @property
    def vendor_us(self) -> float | None:
        return self.vendor.time_us if self.vendor else None

    @property
    def speedup(self) -> float | None:
        return self.vendor_us / self.ours_us if self.ours_us and self.vendor_us else None

    @property
    def best_flops_per_us(self) -> float:
        return max((self.problem.flops / time_us for time_us in (self.ours_us, self.vendor_us) if time_us), default=0)


@dataclass(frozen=True, slots=True)
class Ceilings:
    bytes_per_us: float
    flops_per_us: dict[str, float]  # by the operands' dtype

    def floor_us(self, problem: Problem) -> float:
        rate = self.flops_per_us[_dtype(problem)]
        return max(problem.traffic_bytes / self.bytes_per_us, problem.flops / rate if rate else 0)


def contest(tuner: Tuner, problem: Problem, exhaustive: bool = False) -> Contest:
    results = [result for group in tuner.tune(problem, exhaustive=exhaustive) for result in group]
    finals = sorted((r for r in results if r.stage == "final" and r.time_us), key=lambda result: result.time_us or 0)

    def best(library: str) -> Measurement | None:
        return next((result for result in finals if result.instance.library == library), None)

    return Contest(problem, best(OWN_LIBRARY), best(VENDOR_LIBRARY), results)


def measure_ceilings(tuner: Tuner, contests: Sequence[Contest]) -> Ceilings:
    """The best rates seen: of a long read or copy, and of a large GEMM or any of the problems themselves."""
    target = tuner.local.device.target
    side = 512 if target.platform == "host" else 4096
    rates = {}
    for dtype in dict.fromkeys(_dtype(each.problem) for each in contests):
        rivals = [each for each in contests if _dtype(each.problem) == dtype]
        scaling = "tensor" if dtype.startswith("fp8") else "none"  # the vendor has no unscaled fp8
        fields = {"m": side, "n": side, "k": side, "dtype": dtype, "scale_a": scaling, "scale_b": scaling}
        yardstick = make_problem("gemm", fields)
        offered = any(tuner.cache.offers(kernel.program) for kernel in yardstick.kernels(target))
        if offered and all(each.problem != yardstick for each in rivals):
            rivals.append(contest(tuner, yardstick))
        rates[dtype] = max(each.best_flops_per_us for each in rivals)
    return Ceilings(tuner.supervisor.trusted(_bandwidth), rates)


@dataclass(frozen=True, slots=True)
class Summary:
    group: str
    count: int
    speedup: float | None  # the geometric mean, over the problems that the vendor ran too
    worst_speedup: float | None
    over_floor: float


def summarise(contests: Sequence[Contest], ceilings: Ceilings) -> Iterator[Summary]:
    groups: dict[str, list[Contest]] = {}
    timed = [each for each in contests if each.ours_us]
    for each in sorted(timed, key=lambda each: (each.problem.op, each.problem.extents.m)):
        band = next(name for name, most in _BANDS if each.problem.extents.m <= most)
        groups.setdefault(f"{each.problem.op}, {band}", []).append(each)
    if len(groups) > 1:
        groups["all"] = timed
    for name, members in groups.items():
        speedups = [each.speedup for each in members if each.speedup]
        over_floor = geometric_mean(each.ours_us / ceilings.floor_us(each.problem) for each in members if each.ours_us)
        mean = geometric_mean(speedups) if speedups else None
        yield Summary(name, len(members), mean, min(speedups, default=None), over_floor)


def _dtype(problem: Problem) -> str:
    return problem.tensors()[0].dtype


def _bandwidth(workbench: Workbench) -> float:
    runtime = workbench.runtime
    size_bytes = flush_bytes(runtime) * (2 if runtime.target.platform == "host" else 8)
    half = size_bytes // 2
    with Memory(runtime) as memory:
        data = memory.allocate(size_bytes)
        memory.paint(data, size_bytes, 0x3C5A96F1)
        read = memory.bind(memory.support.flush(size_bytes), data=data)
        works = (read, lambda: runtime.copy(data + half, data, half))
        return size_bytes / min(median(runtime.time([work] * 5, workbench.stopwatch.flush)) for work in works)
