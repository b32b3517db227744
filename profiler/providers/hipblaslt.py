"""hipBLASLt's solutions, searched through hipblaslt-bench."""

import logging
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from pathlib import Path
from statistics import median

from ...formats import values
from ...formats.blas import from_arguments, to_arguments
from ...formats.format import measured
from ...formats.hipblaslt import LIBRARY, Entry, entries
from ...formats.report import RowError
from ...formats.tunableop import MAX_WORKSPACE_BYTES
from ...kernels.errors import FieldError
from ...kernels.instance import Instance
from ...kernels.measurement import Measurement, Stage
from ...kernels.problem import Problem
from ...kernels.provider import Provider, Site
from .programs import find_program, rotating_mib, run_program, warn_unfinished

log = logging.getLogger(__name__)

PROGRAM = PROTOCOL = "hipblaslt-bench"
FINALISTS = 4  # besides the library's own choice
MOST_VERIFIED = 16
ROUNDS = 7
_SCREEN = ("--iters", "20", "--cold_iters", "3")
_FINAL = ("--iters", "200", "--cold_iters", "20")


@dataclass(frozen=True)
class _Timed:
    entry: Entry
    instance: Instance
    time_us: float
    wrong: str


class HipblasltProvider(Provider):
    library = LIBRARY

    def version(self, site: Site) -> str | None:
        return None if find_program(PROGRAM, site) is None else ""

    def measures(self, problem: Problem, site: Site) -> bool:
        return find_program(PROGRAM, site) is not None and _arguments(problem, site) is not None

    def measure(self, problem: Problem, site: Site) -> Iterator[Measurement]:
        """Times every solution, then verifies the fastest and re-times them in turns. Only verified ones are kept."""
        program, arguments = find_program(PROGRAM, site), _arguments(problem, site)
        if program is None or arguments is None:
            return
        bench = _Bench(program, arguments, problem, site)
        default = bench.run("--algo_method", "heuristic", "--requested_solution", "1", *_SCREEN)[:1]
        screened = sorted(bench.run("--algo_method", "all", *_SCREEN), key=lambda timed: timed.time_us)
        contenders = {timed.instance.id: timed for timed in [*default, *screened]}
        finalists: list[_Timed] = []
        for contender in list(contenders.values())[:MOST_VERIFIED]:
            if len(finalists) == FINALISTS + len(default):
                break
            for checked in bench.again(contender, "--verify"):
                if checked.wrong:
                    yield bench.measurement("screen", checked, [checked.time_us])
                elif "norm_error" in checked.entry.cells:
                    finalists.append(checked)
        rounds = [[bench.again(finalist) for finalist in finalists] for _ in range(ROUNDS)]
        for finalist, results in zip(finalists, zip(*rounds, strict=True), strict=True):
            if all(results):
                yield bench.measurement("final", finalist, [result[0].time_us for result in results])


def _arguments(problem: Problem, site: Site) -> list[str] | None:
    arguments = to_arguments(problem, partial(values.native, arch=site.local.device.arch))
    if arguments is None:
        return None
    words = []
    for name, value in arguments.items():
        words += [f"--{name}"] if value == "true" else [f"-{name}" if len(name) == 1 else f"--{name}", value]
    words += ["--workspace", str(MAX_WORKSPACE_BYTES)]  # so that PyTorch can run the winner
    return [*words, "--any_stride", "--print_kernel_info", "--use_gpu_timer", "--rotating", str(rotating_mib(site))]


@dataclass(frozen=True)
class _Bench:
    program: Path
    arguments: list[str]
    problem: Problem
    site: Site

    def run(self, *options: str) -> list[_Timed]:
        arguments, arch = [*self.arguments, *options], self.site.local.device.arch
        output = run_program(self.program, arguments, self.site)
        results = []
        for entry in entries(output.lines):
            try:
                # The program adjusts some arguments in silence, so the row that it prints has the last word.
                if from_arguments(entry.cells, partial(values.native, arch=arch), "") == self.problem:
                    time_us = values.number("us", entry.cells.get("us", ""))
                    results.append(_Timed(entry, entry.instance(arch), time_us, entry.wrong()))
            except (RowError, FieldError) as error:
                log.debug("%s, line %d: %s", PROGRAM, entry.line, error)
        if not results:
            warn_unfinished(self.program, arguments, output)
        return [timed for timed in results if timed.time_us > 0]

    def again(self, timed: _Timed, *options: str) -> list[_Timed]:
        """One result, or none if the solution did not run."""
        index = str(timed.instance.traits["solution_index"])
        results = self.run("--algo_method", "index", "--solution_index", index, *_FINAL, *options)
        return [result for result in results if result.instance.id == timed.instance.id][:1]

    @cached_property
    def workspace_bytes(self) -> int | None:
        """The most that a solution can have used. Older releases ignore --workspace, and give its default as 0."""
        usage = "\n".join(line for _, line in run_program(self.program, ["--help"], self.site).lines)
        return MAX_WORKSPACE_BYTES if re.search(r"--workspace .*Default value is: [1-9]", usage) else None

    def measurement(self, stage: Stage, timed: _Timed, samples_us: Sequence[float]) -> Measurement:
        device, time_us = self.site.local.device.name, median(samples_us)
        result = measured(
            stage,
            device,
            self.problem,
            timed.instance,
            PROTOCOL,
            time_us,
            wrong=timed.wrong,
            toolchain=f"hipblaslt-{timed.entry.release}",
            workspace_bytes=self.workspace_bytes,
            cells=timed.entry.override_cells(device) | {"us": f"{time_us:g}"},
        )
        return result if timed.wrong else replace(result, samples_us=tuple(samples_us))
