"""Device memory with an owner, and the support kernels that work on it."""

from typing import Self

from ..kernels.launch import Step
from ..kernels.runtimes.base import Launch, Runtime
from ..kernels.support import REPORT, Report, support


class Memory:
    """Allocations that are freed together."""

    def __init__(self, runtime: Runtime) -> None:
        self.runtime = runtime
        self.support = support(runtime.target)
        self._code = runtime.cache.get(self.support.program)
        self._addresses: list[int] = []

    def allocate(self, size_bytes: int) -> int:
        self._addresses.append(self.runtime.allocate(size_bytes))
        return self._addresses[-1]

    def bind(self, step: Step, **addresses: int) -> Launch:
        return Launch(self.runtime, self._code, step, addresses)

    def paint(self, address: int, size_bytes: int, word: int) -> None:
        self.bind(self.support.paint(size_bytes, word), data=address)()

    def read_reports(self, address: int, count: int) -> list[Report]:
        return [Report(*values) for values in REPORT.iter_unpack(self.runtime.read(address, count * REPORT.size))]

    def close(self) -> None:
        if self._addresses:
            self.runtime.synchronize()
        while self._addresses:
            self.runtime.free(self._addresses.pop())

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()
