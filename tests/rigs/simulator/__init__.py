"""A wave-level simulator: GPU kernels, compiled for the host from the same source, with one fiber a thread.

It checks logic and lane layouts, races in shared memory and the bounds of every access, and counts bank conflicts.
It says nothing about machine code or speed. It knows AMD's targets and NVIDIA's up to sm90,
without clusters and TMA's stores.
"""

import ctypes
import struct
from functools import cache

import pytest

from rigs.checking import assert_right
from rigs.simulator.build import SimulatorCache, machine_library
from tilepick.kernels.device import Device, host_device
from tilepick.kernels.runtimes.base import DeviceError, Runtime
from tilepick.profiler.recipes import Rigour

AMD_TARGETS = ("gfx90a", "gfx942", "gfx950", "gfx1100", "gfx1201")


class Counters(ctypes.Structure):
    """Totals since `clear`. Conflict cycles come on top of the shared cycles."""

    _fields_ = tuple((name, ctypes.c_uint64) for name in ("shared_cycles", "conflict_cycles", "matrix_instructions"))

    def clear(self):
        ctypes.memset(ctypes.addressof(self), 0, ctypes.sizeof(self))


class Simulator(Runtime):
    """A race, an access out of bounds or a divergent wave raises DeviceError at launch."""

    def __init__(self, device):
        self.devices = lambda: [device]
        super().__init__(0, SimulatorCache())
        self._machine = machine = ctypes.CDLL(machine_library())
        machine.sim_allocate.restype = ctypes.c_void_p
        machine.sim_launch.restype = ctypes.c_char_p
        machine.sim_counters.restype = ctypes.POINTER(Counters)
        self.counters = machine.sim_counters().contents

    @classmethod
    def devices(cls):
        return []

    def free_bytes(self):
        return 4 << 30

    def allocate(self, size_bytes):
        return self._machine.sim_allocate(ctypes.c_size_t(size_bytes))

    def free(self, address):
        self._machine.sim_free(ctypes.c_void_p(address))

    def write(self, address, data):
        ctypes.memmove(address, data, len(data))

    def read(self, address, size_bytes):
        return ctypes.string_at(address, size_bytes)

    def copy(self, destination, source, size_bytes):
        ctypes.memmove(destination, source, size_bytes)

    def synchronize(self):
        pass

    def encode_tensor_map(self, tensor_map, address):
        """Refuses what the driver would."""
        shape, box, size = tensor_map.shape, tensor_map.box, tensor_map.element_bytes
        assert all(each % 16 == 0 for each in (address, box[0] * size, *tensor_map.strides_bytes)), tensor_map
        assert max(box) <= 256 and min(*box, *shape) > 0 and max(tensor_map.strides_bytes) < 1 << 40, tensor_map
        assert tensor_map.swizzle_bytes <= 16 or box[0] * size == tensor_map.swizzle_bytes, tensor_map
        axes = [each for sizes in ((size, *tensor_map.strides_bytes), shape, box) for each in (*sizes, 0, 0, 0, 0)[:5]]
        return struct.pack("6Q12I32x", address, *axes, len(shape), tensor_map.swizzle_bytes)

    def launcher(self, code, step, arguments):
        module = ctypes.CDLL(code.path)
        entry, shape = module[step.symbol], module[f"{step.symbol}_shape"]
        grid = (ctypes.c_uint * 3)(*step.grid)

        def submit(stream):
            if fault := self._machine.sim_launch(entry, shape, grid, ctypes.c_void_p(arguments)):
                raise DeviceError(f"{step.symbol}: {fault.decode()}")

        return submit

    def capture(self, works):
        return lambda: [work() for work in works]

    def time(self, works, before):
        raise NotImplementedError("the simulator has no clock")


def require_simulator():
    if host_device().arch not in ("x86v3", "x86v4"):
        pytest.skip("the simulator needs an x86-64 host with AVX2")


@cache
def simulator(arch, units=8):
    require_simulator()
    return Simulator(Device(arch, units, "simulated"))


def assert_simulated(arch, problem, kernels=None):
    """`assert_right` in the simulator. With no guard bands, it sees reads outside a tensor too."""
    return assert_right(problem, kernels, simulator(arch), guard_bytes=0, rigour=Rigour.EXACT)
