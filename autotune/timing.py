"""Times launches as Triton's `do_bench` does, with a cold cache, but in turns and only as often as it takes."""

from collections.abc import Callable, Sequence
from time import perf_counter
from typing import Any, NamedTuple

import torch
import triton


class Launch(NamedTuple):
    prepare: Callable[[], None]  # puts back what the last run changed; not timed
    run: Callable[[], None]


Clock = Callable[[Sequence[Launch]], list[float]]  # microseconds of each, in order


def host_clock(launches: Sequence[Launch]) -> list[float]:
    """For the interpreter."""
    times_us = []
    for prepare, run in launches:
        prepare()
        start_s = perf_counter()
        run()
        times_us.append(1e6 * (perf_counter() - start_s))
    return times_us


def device_clock(launches: Sequence[Launch]) -> list[float]:
    driver = triton.runtime.driver.active
    ballast = driver.get_empty_cache_for_benchmark()
    spans = [[torch.cuda.Event(enable_timing=True) for _ in range(2)] for _ in launches]
    for _ in range(8):  # a lead for the host, whose own time would otherwise fall between the events
        driver.clear_cache(ballast)
    for (prepare, run), (start, end) in zip(launches, spans, strict=True):
        prepare()
        driver.clear_cache(ballast)
        driver.clear_cache(ballast)
        start.record()
        run()
        end.record()
    torch.cuda.synchronize()
    return [max(1000 * start.elapsed_time(end), 1e-3) for start, end in spans]


def callers_clock(do_bench: Callable[..., Any]) -> Clock:
    def time_one(launch: Launch) -> float:
        def both() -> None:
            launch.prepare()
            launch.run()

        result = do_bench(both, quantiles=(0.5, 0.2, 0.8))
        return min(max(1000 * float(result[0] if isinstance(result, Sequence) else result), 1e-3), 1e12)

    return lambda launches: [time_one(launch) for launch in launches]
