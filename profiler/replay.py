"""A runner that answers from recorded timings, so that the search runs in tests and benchmarks with no device."""

import random
from collections.abc import Iterator, Mapping, Sequence
from statistics import median

from ..kernels.instance import Instance
from ..kernels.measurement import Measurement, Stage
from ..kernels.problem import Problem

PROTOCOL = "replay"
SCREEN_SAMPLES = 3
FINAL_SAMPLES = 15


class ReplayRunner:
    """`noise` is the standard deviation of a sample's logarithm. An instance with no recorded time is unsupported."""

    def __init__(self, times_us: Mapping[str, float], noise: float = 0.0, seed: int = 0) -> None:
        self._times_us = times_us
        self._noise = noise
        self._random = random.Random(seed)
        self._runs: list[tuple[Instance, Stage, tuple[float, ...]]] = []

    def screen(self, instances: Sequence[Instance], cutoff_us: float | None) -> Sequence[float | None]:
        return [self._run(instance, "screen", SCREEN_SAMPLES, cutoff_us) for instance in instances]

    def final(self, instances: Sequence[Instance]) -> Sequence[float | None]:
        return [self._run(instance, "final", FINAL_SAMPLES, None) for instance in instances]

    def measurements(self, device: str, problem: Problem, toolchain: str = "", node: str = "") -> Iterator[Measurement]:
        """What has been run, in order."""
        for instance, stage, samples_us in self._runs:
            yield Measurement(
                device,
                problem,
                instance,
                "ok" if samples_us else "unsupported",
                stage,
                PROTOCOL,
                time_us=median(samples_us) if samples_us else None,
                samples_us=samples_us,
                toolchain=toolchain,
                node=node,
            )

    def _run(self, instance: Instance, stage: Stage, count: int, cutoff_us: float | None) -> float | None:
        samples_us = []
        if (time_us := self._times_us.get(instance.id)) is not None:
            for _ in range(count):
                samples_us.append(time_us * self._random.lognormvariate(0, self._noise))
                if cutoff_us is not None and min(samples_us) > cutoff_us:
                    break
        self._runs.append((instance, stage, tuple(samples_us)))
        return median(samples_us) if samples_us else None
