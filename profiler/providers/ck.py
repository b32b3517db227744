"""CK's precompiled instances, verified and timed by ckProfiler."""

from collections.abc import Iterator
from functools import partial
from pathlib import Path

from ...formats import values
from ...formats.ck_commands import commands
from ...formats.ck_instances import LIBRARY
from ...formats.ckprofiler import FAILED, PROTOCOL, runs
from ...formats.format import measured
from ...kernels.measurement import Measurement
from ...kernels.problem import Problem
from ...kernels.provider import Provider, Site
from .programs import find_program, rotating_mib, run_program, warn_unfinished

PROGRAM = "ckProfiler"


class CkProvider(Provider):
    library = LIBRARY

    def version(self, site: Site) -> str | None:
        return None if find_program(PROGRAM, site) is None else ""

    def measures(self, problem: Problem, site: Site) -> bool:
        return find_program(PROGRAM, site) is not None and bool(_commands(problem, site))

    def measure(self, problem: Problem, site: Site) -> Iterator[Measurement]:
        program = find_program(PROGRAM, site)
        if program is None:
            return
        device, toolchain = site.local.device.name, _toolchain(program)
        for arguments in _commands(problem, site):
            output = run_program(program, arguments, site)
            run = next(runs(output.lines))
            if not run.best:
                warn_unfinished(program, arguments, output)
            for timing, instance in run.instances(problem.op):
                if run.checked(timing) and values.is_number(timing.time_ms):
                    time_us, wrong = 1000 * float(timing.time_ms), FAILED if timing.failed else ""
                    yield measured(
                        "screen", device, problem, instance, PROTOCOL, time_us, wrong=wrong, toolchain=toolchain
                    )


def _commands(problem: Problem, site: Site) -> list[list[str]]:
    return commands(problem, partial(values.native, arch=site.local.device.arch), rotating_mib(site))


def _toolchain(program: Path) -> str:
    """ckProfiler prints no version. Its size tells builds apart, and is the same on every node that has one build."""
    version = program.resolve().parent.parent / ".info" / "version"
    rocm = f"rocm-{version.read_text().strip()[:40]}-" if version.is_file() else ""
    return f"ck-{rocm}{program.stat().st_size}"
