"""tilepick's own instances."""

from collections.abc import Mapping, Sequence

from ...kernels.instance import OWN_LIBRARY
from ...kernels.kernel import Kernel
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
        return in_order(runtime.bind(code, self.kernel.steps(problem, runtime.device), addresses))


class OwnProvider(Provider):
    library = OWN_LIBRARY

    def candidates(self, problem: Problem, site: Site) -> Sequence[Candidate]:
        kernels = problem.kernels(site.local.device.target)
        return [KernelCandidate(kernel) for kernel in kernels if site.cache.offers(kernel.program)]
