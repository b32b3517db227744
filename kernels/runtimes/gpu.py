"""What CUDA and HIP share. A back end adds only the driver calls."""

import weakref
from abc import abstractmethod
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from typing import Any

from ..cache import CodeCache
from ..launch import Step
from ..toolchain.code import Code
from .base import DeviceError, Runtime, Work


class GpuRuntime(Runtime):
    def __init__(self, ordinal: int, cache: CodeCache) -> None:
        super().__init__(ordinal, cache)
        self._modules: dict[str, Any] = {}
        self._functions: dict[tuple[str, str], Any] = {}
        self._events: list[Any] = []
        self.activate()
        self.stream = self.create_stream()

    def launcher(self, code: Code, step: Step, arguments: int) -> Callable[[int], None]:
        if code.hash not in self._modules:
            self._modules[code.hash] = self._load_module(code.path.read_bytes())
        key = (code.hash, step.symbol)
        if key not in self._functions:
            self._functions[key] = self._find_function(self._modules[code.hash], step)
        return self._launcher(self._functions[key], step, arguments)

    def capture(self, works: Sequence[Work]) -> Work:
        self._begin_capture()
        try:
            for work in works:
                work()
        except BaseException:
            with suppress(DeviceError):
                self._destroy_graph(self._end_capture())
            raise
        graph = self._end_capture()
        replay = partial(self._launch_graph, graph)
        weakref.finalize(replay, self._destroy_graph, graph).atexit = False
        return replay

    def time(self, works: Sequence[Work], before: Work) -> list[float]:
        self._events += [self._create_event() for _ in range(2 * len(works) - len(self._events))]
        spans = list(zip(self._events[::2], self._events[1::2], works, strict=False))
        for start, end, work in spans:
            before()
            self._record(start)
            work()
            self._record(end)
        self.synchronize()
        return [1000 * self._elapsed_ms(start, end) for start, end, _ in spans]

    @abstractmethod
    def activate(self) -> None:
        """Make this the calling thread's current device, in the context that PyTorch uses too."""

    @abstractmethod
    def create_stream(self) -> int:
        """One that does not wait for the default stream."""

    @abstractmethod
    def _load_module(self, image: bytes) -> Any: ...

    @abstractmethod
    def _find_function(self, module: Any, step: Step) -> Any: ...

    @abstractmethod
    def _launcher(self, function: Any, step: Step, arguments: int) -> Callable[[int], None]: ...

    @abstractmethod
    def _begin_capture(self) -> None: ...

    @abstractmethod
    def _end_capture(self) -> Any:
        """The instantiated graph."""

    @abstractmethod
    def _launch_graph(self, graph: Any) -> None: ...

    @abstractmethod
    def _destroy_graph(self, graph: Any) -> None:
        """Runs as a finaliser, so it ignores the driver's status."""

    @abstractmethod
    def _create_event(self) -> Any: ...

    @abstractmethod
    def _record(self, event: Any) -> None: ...

    @abstractmethod
    def _elapsed_ms(self, start: Any, end: Any) -> float: ...
