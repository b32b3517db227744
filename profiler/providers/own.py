"""tilepick's own instances."""

from collections.abc import Mapping, Sequence
from functools import lru_cache

from ...kernels.device import Device
from ...kernels.instance import OWN_LIBRARY
from ...kernels.kernel import Kernel
from ...kernels.launch import Step
from ...kernels.problem import Problem
from ...kernels.provider import Candidate, Provider, Site
from ...kernels.runtimes.base import Runtime, Work, in_order


class KernelCandidate(Candidate):
    def __init__(self, kernel: Kernel) -> None:
        self.kernel = kernel
        self.instance = kernel.instance
        self.program = kernel.program

    def supports(self, problem: Problem) -> bool:
        return self.kernel.supports(problem)

    def workspace(self, problem: Problem) -> int:
        return self.kernel.workspace(problem)

    def bind(self, runtime: Runtime, problem: Problem, addresses: Mapping[str, int]) -> Work:
        code = runtime.cache.get(self.kernel.program)
        return in_order(runtime.bind(code, _steps(self.kernel, problem, runtime.device), addresses))


@lru_cache(maxsize=64)
def _steps(kernel: Kernel, problem: Problem, device: Device) -> Sequence[Step]:
    """A candidate is bound for each check, and for each launch of each graph."""
    return kernel.steps(problem, device)


class OwnProvider(Provider):
    library = OWN_LIBRARY

    def candidates(self, problem: Problem, site: Site) -> Sequence[Candidate]:
        kernels = problem.kernels(site.local.device.target)
        return [KernelCandidate(kernel) for kernel in kernels if site.cache.offers(kernel.program)]
