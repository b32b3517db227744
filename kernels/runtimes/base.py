"""What a device offers: memory, launches, graphs and a clock. Addresses and streams are plain integers."""

import ctypes
import struct
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from functools import cached_property, partial
from typing import Any

from ..cache import CodeCache
from ..device import Device
from ..errors import TilepickError
from ..launch import Pointer, Step, TensorMap
from ..toolchain.code import Code

# Puts work on the runtime's stream, and need not wait for it.
Work = Callable[[], Any]

_write_address = struct.Struct("<Q").pack_into


class DeviceError(TilepickError):
    """A driver call failed. After a kernel's fault, every later call in the process fails too."""


class OutOfMemory(DeviceError):
    """An allocation failed, which leaves the device usable."""


class Launch:
    """A step with its arguments packed. Calling it enqueues the kernel. One thread at a time may use it."""

    def __init__(self, runtime: "Runtime", code: Code, step: Step, addresses: Mapping[str, int]) -> None:
        self._runtime = runtime
        self._step = step
        packed = step.pack(addresses, runtime.encode_tensor_map)
        storage = (ctypes.c_char * (len(packed) + 64))()
        self.arguments = (ctypes.c_char * len(packed)).from_buffer(storage, -ctypes.addressof(storage) % 64)
        self.arguments.raw = packed
        # submit(stream) enqueues on any stream of the device, which has to be the thread's current one.
        self.submit = runtime.launcher(code, step, ctypes.addressof(self.arguments))

    def __call__(self) -> None:
        self.submit(self._runtime.stream)

    def point(self, addresses: Mapping[str, int]) -> None:
        """Aim later launches at other tensors of the same problem."""
        for write, tensor, offset_bytes in self._writers:
            write(addresses[tensor] + offset_bytes)

    @cached_property
    def _writers(self) -> list[tuple[Callable[[int], None], str, int]]:
        writers: list[tuple[Callable[[int], None], str, int]] = []
        for slot in self._step.slots():
            value = self._step.arguments[slot.name]
            if isinstance(value, Pointer):
                write: Callable[[int], None] = partial(_write_address, self.arguments, slot.offset)
                writers.append((write, value.tensor, value.offset_bytes))
            elif isinstance(value, TensorMap):
                write = self._runtime.tensor_map_writer(ctypes.addressof(self.arguments) + slot.offset)
                writers.append((write, value.pointer.tensor, value.pointer.offset_bytes))
        return writers


class Runtime(ABC):
    """One open device. Work is ordered on `stream`; `read`, `write`, `time` and `synchronize` wait for it."""

    def __init__(self, ordinal: int, cache: CodeCache) -> None:
        self.ordinal = ordinal
        self.cache = cache
        self.device = self.devices()[ordinal]
        self.target = self.device.target
        self.cache_bytes = self.target.cache_bytes  # of the last-level cache
        self.stream = 0

    @classmethod
    @abstractmethod
    def devices(cls) -> list[Device]:
        """The visible devices by ordinal, found without taking memory on them. Raises MissingDevice if none."""

    @classmethod
    def driver(cls) -> str:
        """Its name and version, once `devices` has found one."""
        return ""

    @classmethod
    def bus_id(cls, ordinal: int) -> str:
        """Where the device is in the machine, which unlike its ordinal is the same for every process."""
        return str(ordinal)

    @abstractmethod
    def free_bytes(self) -> int: ...

    @abstractmethod
    def allocate(self, size_bytes: int) -> int:
        """Memory aligned to 256 bytes. Raises OutOfMemory."""

    @abstractmethod
    def free(self, address: int) -> None: ...

    @abstractmethod
    def write(self, address: int, data: bytes) -> None: ...

    @abstractmethod
    def read(self, address: int, size_bytes: int) -> bytes: ...

    @abstractmethod
    def copy(self, destination: int, source: int, size_bytes: int) -> None: ...

    @abstractmethod
    def synchronize(self) -> None:
        """Wait for every stream."""

    @abstractmethod
    def launcher(self, code: Code, step: Step, arguments: int) -> Callable[[int], None]:
        """A function of a stream that enqueues the step, reading its packed arguments at a host address.

        Code is loaded once and never unloaded, since a captured graph may use it.
        """

    @abstractmethod
    def capture(self, works: Sequence[Work]) -> Work:
        """Record the works without running them. Calling the result replays them."""

    @abstractmethod
    def time(self, works: Sequence[Work], before: Work) -> list[float]:
        """Run each work in turn after an untimed `before`, and return their microseconds on the device's clock."""

    def activate(self) -> None:  # noqa: B027
        """Make this the calling thread's current device. The host always is."""

    def create_stream(self) -> int:
        """A stream that runs beside the others. The host has only one."""
        return 0

    def throttled(self) -> str | None:
        """Why the device is running below its normal clocks, if it says so."""
        return None

    def has_neighbour(self) -> bool:
        """Whether the driver shows another process at work. It may take seconds to say so."""
        return False

    def libraries(self) -> list[str]:
        """The copies of the runtime's library in this process, where a second one would do harm."""
        return []

    def encode_tensor_map(self, tensor_map: TensorMap, address: int) -> bytes:
        raise DeviceError(f"{self.device.name} has no tensor maps")

    def tensor_map_writer(self, at: int) -> Callable[[int], None]:
        """A function that changes the tensor's address in the encoded map at a host address."""
        raise DeviceError(f"{self.device.name} has no tensor maps")

    def bind(self, code: Code, steps: Sequence[Step], addresses: Mapping[str, int]) -> list[Launch]:
        """Pack the steps for the tensors, and the workspace, at these addresses."""
        return [Launch(self, code, step, addresses) for step in steps]


def in_order(works: Sequence[Work]) -> Work:
    recorded = tuple(works)
    return lambda: [work() for work in recorded]
