"""A quick proof that our kernels work on a device: a few instances that between them use every part of the library."""

from collections.abc import Callable, Collection, Hashable, Iterator, Sequence
from dataclasses import dataclass
from typing import TypeVar

from ..kernels.kernel import Kernel
from ..kernels.support import checking_programs
from ..kernels.toolchain.compiler import CompileError
from .probing import Prober
from .providers.own import KernelCandidate
from .supervisor import Supervisor

T = TypeVar("T")


@dataclass(frozen=True, slots=True)
class Checked:
    kernel: Kernel
    failure: str = ""


def cover(items: Sequence[T], features: Callable[[T], Collection[Hashable]]) -> list[T]:
    """Few of the items that between them have every feature. Of equals, the earliest is taken."""
    missing = [set(features(item)) for item in items]
    chosen = []
    while any(missing):
        best = max(range(len(items)), key=lambda at: len(missing[at]))
        chosen.append(items[best])
        gained = missing[best]
        missing = [each - gained for each in missing]
    return chosen


def parts(kernel: Kernel) -> set[Hashable]:
    """What selects code rather than sizes it: each choice and flag within a family, and each atom for each type."""
    traits = kernel.traits
    choices = {name: value if isinstance(value, str | bool) else value > 1 for name, value in traits.items()}
    return {(kernel.spec.op, kernel.family, *choice) for choice in choices.items()} | {
        (kernel.spec.key, kernel.family),
        (kernel.spec.op, kernel.spec.fields.get("dtype"), traits.get("atom")),
    }


def check_kernels(supervisor: Supervisor, kernels: Sequence[Kernel]) -> Iterator[Checked]:
    """Verify each on its operation's ragged probes. Raises NodeFault if the device itself fails."""
    cache, target = supervisor.cache, supervisor.local.device.target
    specs = list(dict.fromkeys(kernel.spec for kernel in kernels))
    programs = [program for spec in specs for program in checking_programs(spec, target)]
    supervisor.start()
    built = {program.id: code for program, code in cache.build([*programs, *(kernel.program for kernel in kernels)])}
    for spec in specs:
        prober = Prober(supervisor, spec)
        prober.keep()
        for kernel in (kernel for kernel in kernels if kernel.spec == spec):
            code = built[kernel.program.id]
            yield Checked(kernel, str(code) if isinstance(code, CompileError) else _failure(prober, kernel))


def _failure(prober: Prober, kernel: Kernel) -> str:
    results = prober.run(KernelCandidate(kernel))
    if results is None:
        return "not enough device memory for its probes"
    return next(
        (f"{verdict.outcome} on {probe}: {verdict.detail}" for probe, verdict in results if verdict.outcome != "ok"), ""
    )
