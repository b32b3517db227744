"""The timing protocol.

A sample flushes the last-level cache, then times one replay of a graph in which each launch has operands of its own
and a spacer kernel on both sides. The time of a graph of spacers alone is subtracted. Operands that are updated in
place are put back before the flush, so that every sample runs on the same values.
"""

import time
from collections.abc import Callable, Mapping, Sequence
from functools import cached_property, partial
from statistics import fmean, median
from typing import NamedTuple

from ..kernels.launch import round_up
from ..kernels.problem import Problem
from ..kernels.runtimes.base import Runtime, Work, in_order
from ..kernels.targets import MIB, Target
from .errors import DeviceBusy
from .memory import Memory
from .trial import Trial

PROTOCOL = "cold-graph-1"

MAX_LAUNCHES = 16
SHORTEST_US = 0.01

# Beside another process, a GPU's time slices stretch the mean of a few milliseconds' work by far more than this.
_BUSY_RATIO = 1.3
_TIME_SLICE_US = 1000
_CANARY_FLUSHES = 4
_CANARY_SAMPLES = 32
CANARY_PERIOD_S = 0.25
_INTERRUPTED_RATIO = 2  # on the host, of a sample to the same graph's fastest
_RETAKES = 3


def launches_per_sample(problem: Problem, target: Target) -> int:
    """Enough to make a sample long beside the clock's resolution: about 150 us on a large GPU."""
    budget_bytes, flops_per_byte = (MIB, 8) if target.platform == "host" else (512 * MIB, 200)
    cost_bytes = max(problem.traffic_bytes, problem.flops // flops_per_byte, 1)
    return min(max(budget_bytes // cost_bytes, 1), MAX_LAUNCHES)


def flush_bytes(runtime: Runtime) -> int:
    # Twice the cache, since replacement is not strictly oldest-first. On a GPU the flush also has to last until the
    # host has queued the graph behind it, or the host's launch cost would be timed.
    least_bytes = 0 if runtime.target.platform == "host" else 120 * MIB
    return max(2 * runtime.cache_bytes, least_bytes)


def rotate(memory: Memory, trial: Trial, launches: int) -> list[dict[str, int]]:
    """The addresses of the trial's operands and of copies of them, one set a launch, as far as memory allows."""
    sizes = [round_up(region.size_bytes, 256) for region in trial.regions]
    copies = min(launches - 1, memory.runtime.free_bytes() // (4 * sum(sizes)))
    sets = [trial.addresses]
    at = memory.allocate(copies * sum(sizes)) if copies else 0
    for _ in range(copies):
        sets.append({})
        for region, base, size_bytes in zip(trial.regions, trial.bases, sizes, strict=True):
            memory.runtime.copy(at, base, region.size_bytes)
            sets[-1][region.tensor.name] = at + region.lead_bytes
            at += size_bytes
    return sets


def restorer(runtime: Runtime, trial: Trial, sets: Sequence[Mapping[str, int]]) -> Work | None:
    """What gives the updated tensors of every set their first values again, if there are any."""
    updated = [region.tensor for region in trial.regions if region.tensor.role == "updated"]
    copies = [
        partial(runtime.copy, addresses[tensor.name], trial.originals[tensor.name], tensor.span_bytes)
        for addresses in sets
        for tensor in updated
    ]
    return in_order(copies) if copies else None


class Graph(NamedTuple):
    replay: Work
    restore: Work | None = None  # undoes what a replay does to its inputs


class Stopwatch:
    def __init__(self, runtime: Runtime) -> None:
        self.runtime = runtime
        self.memory = memory = Memory(runtime)
        size_bytes = flush_bytes(runtime)
        ballast = memory.allocate(size_bytes)
        memory.paint(ballast, size_bytes, 0x5A5A5A5A)
        self.flush = memory.bind(memory.support.flush(size_bytes), data=ballast)
        self._spacer = memory.bind(memory.support.spacer(), data=memory.allocate(16))
        self.on_host = runtime.target.platform == "host"
        self._overhead_us: dict[int, float] = {}
        self._calm_us = float("inf")
        self._checked_s = float("-inf")

    def record(
        self, works: Sequence[Work], capture: Callable[[Sequence[Work]], Work], restore: Work | None = None
    ) -> Graph:
        graph = self.graph(works, capture, restore)
        if not self.on_host:
            graph.replay()  # the first replay also uploads it
        return graph

    def graph(
        self, works: Sequence[Work], capture: Callable[[Sequence[Work]], Work], restore: Work | None = None
    ) -> Graph:
        return Graph(capture([self._spacer, *(each for work in works for each in (work, self._spacer))]), restore)

    def sample(self, graphs: Sequence[Graph], launches: int, rounds: int) -> list[list[float]]:
        """Microseconds a launch, `rounds` for each graph. Raises DeviceBusy rather than return disturbed samples."""
        self.check_calm(CANARY_PERIOD_S)
        overhead_us = self._overhead(launches)
        # Each round starts one graph later, so that none always follows the same rival.
        order = [(turn + at) % len(graphs) for turn in range(rounds) for at in range(len(graphs))]
        spans_us: list[list[float]] = [[] for _ in graphs]
        restores = dict.fromkeys(graph.restore for graph in graphs if graph.restore)
        before = in_order([*restores, self.flush])
        for at, span_us in zip(order, self.runtime.time([graphs[at].replay for at in order], before), strict=True):
            spans_us[at].append(span_us)
        if self.on_host:
            for graph, spans in zip(graphs, spans_us, strict=True):
                self._retake_interrupted(graph, spans, before)
        # An interruption makes short samples uneven, but may stretch long ones alike.
        steady = all(max(spans) < _BUSY_RATIO * min(spans) for spans in spans_us)
        long_s = sum(span_us for spans in spans_us for span_us in spans if span_us > _TIME_SLICE_US) / 1e6
        self.check_calm(CANARY_PERIOD_S - 10 * long_s if steady else 0)
        return [[max((span_us - overhead_us) / launches, SHORTEST_US) for span_us in spans] for spans in spans_us]

    def _retake_interrupted(self, graph: Graph, spans_us: list[float], before: Work) -> None:
        """A host is always shared, and a sample that waited for a core can take ten times as long."""
        for _ in range(_RETAKES):
            slow = [at for at, span_us in enumerate(spans_us) if span_us > _INTERRUPTED_RATIO * min(spans_us)]
            for at, span_us in zip(slow, self.runtime.time([graph.replay] * len(slow), before), strict=True):
                spans_us[at] = min(spans_us[at], span_us)

    def check_calm(self, max_age_s: float = 0) -> None:
        """Time a fixed load to find out about other users of the GPU, whom a container cannot see by their ids."""
        if self.on_host or time.monotonic() - self._checked_s < max_age_s:
            return
        self._checked_s = float("-inf")
        # Twice, since the host pausing between two calls looks the same.
        if reason := self.runtime.throttled() or (self._crowded() and self._crowded() and "in use by another process"):
            raise DeviceBusy(f"{self.runtime.device.name} is {reason}")
        self._checked_s = time.monotonic()

    @cached_property
    def _canary(self) -> Work:
        return self.record([self.flush] * _CANARY_FLUSHES, self.runtime.capture).replay

    def _crowded(self) -> bool:
        # AMD GPUs run processes side by side, so one that is there from the start slows every sample alike.
        if self._calm_us == float("inf") and self.runtime.has_neighbour():
            return True
        spans_us = self.runtime.time([self._canary] * _CANARY_SAMPLES, self.flush)
        self._calm_us = min(self._calm_us, *spans_us)
        return fmean(spans_us) > _BUSY_RATIO * self._calm_us

    def _overhead(self, launches: int) -> float:
        if launches not in self._overhead_us:
            spacers = self.record([lambda: None] * launches, self.runtime.capture).replay
            before: Work = self._spacer if self.on_host else self.flush
            self._overhead_us[launches] = median(self.runtime.time([spacers] * 15, before))
        return self._overhead_us[launches]
