"""The `cpu` device: the same templates compiled for this machine, and run on a pool of native threads."""

import ctypes
import mmap
import re
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path

from ..cache import CodeCache
from ..device import Device, host_device
from ..launch import Step, round_up
from ..targets import Target
from ..toolchain.code import Code
from ..toolchain.program import Program
from .base import DeviceError, OutOfMemory, Runtime, Work, in_order

# Inaccessible pages around each allocation make a wild access a crash, not damage to the interpreter.
_MOAT_BYTES = 1 << 20


def pool_program(target: Target) -> Program:
    return Program(target, '#include "arch/pool.hpp"\n')


class HostRuntime(Runtime):
    def __init__(self, ordinal: int, cache: CodeCache) -> None:
        super().__init__(ordinal, cache)
        sizes = Path("/sys/devices/system/cpu/cpu0/cache").glob("index*/size")
        self.cache_bytes = max((1024 * int(size.read_text().strip("K\n")) for size in sizes), default=self.cache_bytes)
        self._mappings: dict[int, mmap.mmap] = {}
        self._libraries: dict[Path, ctypes.CDLL] = {}
        self._protect = ctypes.CDLL(None).mprotect
        self._protect.argtypes = (ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int)
        self._pool = self._load(cache.get(pool_program(self.target)))
        self._pool.tilepick_start_pool(self.device.units)

    @classmethod
    def devices(cls) -> list[Device]:
        return [host_device()]

    def free_bytes(self) -> int:
        free = 1024 * int(re.findall(r"MemAvailable: *(\d+)", Path("/proc/meminfo").read_text())[0])
        with suppress(OSError, ValueError):
            free = min(free, int(Path("/sys/fs/cgroup/memory.max").read_text()))
        return free

    def allocate(self, size_bytes: int) -> int:
        size_bytes = round_up(size_bytes, mmap.PAGESIZE)
        try:
            mapping = mmap.mmap(-1, size_bytes + 2 * _MOAT_BYTES, mmap.MAP_PRIVATE)
        except OSError as error:
            raise OutOfMemory(f"allocating {size_bytes} bytes: {error.strerror}") from None
        with suppress(OSError):
            mapping.madvise(mmap.MADV_HUGEPAGE)
        address = ctypes.addressof(ctypes.c_char.from_buffer(mapping)) + _MOAT_BYTES
        self._protect(address - _MOAT_BYTES, _MOAT_BYTES, 0)
        self._protect(address + size_bytes, _MOAT_BYTES, 0)
        self._mappings[address] = mapping
        return address

    def free(self, address: int) -> None:
        self._mappings.pop(address).close()

    def write(self, address: int, data: bytes) -> None:
        ctypes.memmove(address, data, len(data))

    def read(self, address: int, size_bytes: int) -> bytes:
        return bytes((ctypes.c_char * size_bytes).from_address(address))

    def copy(self, destination: int, source: int, size_bytes: int) -> None:
        ctypes.memmove(destination, source, size_bytes)

    def synchronize(self) -> None:
        pass  # a launch returns when its grid is done

    def launcher(self, code: Code, step: Step, arguments: int) -> Callable[[int], None]:
        kernel = getattr(self._load(code), step.symbol, None)
        if kernel is None:
            raise DeviceError(f"{code.path} has no {step.symbol}")
        grid = (ctypes.c_void_p * 5)(ctypes.cast(kernel, ctypes.c_void_p).value, arguments, *step.grid)
        run = self._pool.tilepick_run_grid

        def submit(stream: int) -> None:
            run(grid)

        return submit

    def capture(self, works: Sequence[Work]) -> Work:
        return in_order(works)

    def time(self, works: Sequence[Work], before: Work) -> list[float]:
        times_us = []
        for work in works:
            before()
            start_ns = time.perf_counter_ns()
            work()
            times_us.append((time.perf_counter_ns() - start_ns) / 1000)
        return times_us

    def _load(self, code: Code) -> ctypes.CDLL:
        if code.path not in self._libraries:
            try:
                self._libraries[code.path] = ctypes.CDLL(str(code.path))
            except OSError as error:
                raise DeviceError(str(error)) from None
        return self._libraries[code.path]
