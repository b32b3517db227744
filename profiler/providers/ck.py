"""CK's precompiled instances. Those that the shim does not cover are verified and timed by ckProfiler."""

from collections.abc import Iterator
from functools import partial

from ...formats import values
from ...formats.ck_commands import commands
from ...formats.ckprofiler import FAILED, PROTOCOL, runs
from ...formats.format import measured
from ...kernels.libraries.ck import shim
from ...kernels.libraries.ck.provider import CkShimProvider, runs_ck
from ...kernels.measurement import Measurement
from ...kernels.problem import Problem
from ...kernels.provider import Site
from .programs import find_program, rotating_mib, run_program, warn_unfinished

PROGRAM = "ckProfiler"


class CkProvider(CkShimProvider):
    def version(self, site: Site) -> str | None:
        """Empty, since each of its libraries and the program has a version of its own."""
        return "" if find_program(PROGRAM, site) or (runs_ck(site) and shim.find_rocm()) else None

    def measures(self, problem: Problem, site: Site) -> bool:
        if find_program(PROGRAM, site) is None or not _commands(problem, site):
            return False
        return not any(candidate.supports(problem) for candidate in self.candidates(problem, site))

    def measure(self, problem: Problem, site: Site) -> Iterator[Measurement]:
        program = find_program(PROGRAM, site)
        if program is None:
            return
        device, toolchain = site.local.device.name, shim.release(program.resolve().parent.parent, program)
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
