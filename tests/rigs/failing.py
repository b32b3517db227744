"""A cpu device that breaks, in every process, once a file exists."""

from dataclasses import dataclass
from pathlib import Path

from rigs.planted import PlantedProvider, planted
from tilepick.kernels.runtimes import LocalDevice
from tilepick.kernels.runtimes.base import DeviceError
from tilepick.kernels.runtimes.host import HostRuntime
from tilepick.profiler.providers.own import KernelCandidate


class FailingRuntime(HostRuntime):
    def read(self, address, size_bytes):
        data = super().read(address, size_bytes)
        if not self.local.flag.exists():
            return data
        if self.local.how == "errors":
            raise DeviceError("the device has fallen off the bus")
        return bytes([data[0] ^ 1]) + data[1:]


@dataclass(frozen=True, kw_only=True)
class FailingDevice(LocalDevice):
    flag: Path
    how: str  # errors or garbage

    def open(self, cache):
        runtime = FailingRuntime(self.ordinal, cache)
        runtime.local = self
        return runtime


class BreakingCandidate(KernelCandidate):
    """A right kernel, during whose run on the tests' timed problem the device happens to break."""

    def run(self, runtime, problem, addresses):
        super().run(runtime, problem, addresses)
        if problem.k == 64:
            runtime.local.flag.touch()


class BreakingProvider(PlantedProvider):
    def candidates(self, problem, site):
        return [BreakingCandidate(kernel) for kernel in planted(problem, *self.faults)]
