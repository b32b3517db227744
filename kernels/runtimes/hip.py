"""AMD GPUs, through hip-python 7 or later."""

import ctypes
import os
from collections.abc import Callable
from functools import cache
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from ..device import Device, model_name
from ..errors import MissingDevice
from ..launch import Step
from ..targets import TARGETS
from .amdgpu import Card
from .base import DeviceError, OutOfMemory
from .gpu import GpuRuntime

try:
    from hip import hip
except ImportError:
    raise MissingDevice("AMD GPUs need hip-python: pip install 'tilepick[hip]'") from None

# From hip_runtime_api.h; the bindings lack it.
_EVENT_DISABLE_SYSTEM_FENCE = 0x20000000

# A loaded module may go on pointing into its image.
_images: list[bytes] = []


@cache
def _share_pytorchs_runtime() -> None:
    """PyTorch's ROCm wheels bundle a HIP runtime. A second one in the process would share neither its streams nor its
    memory, and may take the GPU from it, so the bindings are led to that one.
    """
    package = find_spec("torch")
    folder = Path(package.origin).parent if package and package.origin else None
    if folder is None or not (folder / "lib/libamdhip64.so").exists():
        return
    # hip-python 7 opens the bare name, which finds a loaded library only once another has asked for it so.
    ctypes.CDLL(str(folder / "lib/libc10_hip.so"))
    before = os.environ.get("ROCM_PATH")
    os.environ["ROCM_PATH"] = str(folder)  # under which hip-python 10 looks, at its first call
    try:
        hip.hipGetErrorName(hip.hipError_t.hipSuccess)  # which does not start the runtime
    finally:
        os.environ.pop("ROCM_PATH", None)
        os.environ.update({} if before is None else {"ROCM_PATH": before})


def _call(function: Any, *arguments: Any) -> Any:
    status, *values = function(*arguments)
    if status:
        raise _error(function.__name__, status)
    return values[0] if values else None


def _error(call: str, status: Any) -> DeviceError:
    # HIP keeps the error for the next hipGetLastError, where PyTorch would take it for its own.
    hip.hipGetLastError()
    kind = OutOfMemory if status == hip.hipError_t.hipErrorOutOfMemory else DeviceError
    return kind(f"{call}: {status.name}")


def _text(value: Any) -> str:
    """hip-python 10 gives str where 7 gives bytes."""
    return value if isinstance(value, str) else bytes(value).partition(b"\0")[0].decode()


def _properties(ordinal: int) -> Any:
    try:
        return _call(hip.hipGetDeviceProperties, ordinal)
    except TypeError:  # hip-python 7 fills in an argument instead
        properties = hip.hipDeviceProp_t()
        _call(hip.hipGetDeviceProperties, properties, ordinal)
        return properties


def _describe(ordinal: int) -> Device:
    properties = _properties(ordinal)
    # As in gfx942:sramecc+:xnack-. Our code objects run with either setting of both.
    arch = _text(properties.gcnArchName).partition(":")[0]
    if arch not in TARGETS:
        raise DeviceError(
            f"AMD GPU {ordinal} is a {arch}, which tilepick does not know: hide it with HIP_VISIBLE_DEVICES"
        )
    model = Card.at(HipRuntime.bus_id(ordinal)).model or model_name(_text(properties.name))
    return Device(arch, properties.multiProcessorCount, model)


class HipRuntime(GpuRuntime):
    @classmethod
    def devices(cls) -> list[Device]:
        try:
            _share_pytorchs_runtime()
            count = _call(hip.hipGetDeviceCount)
        except (RuntimeError, OSError) as error:
            raise MissingDevice(
                f"no HIP runtime ({error}): install ROCm, or name it in ROCM_PATH and its lib folder in LD_LIBRARY_PATH"
            ) from None
        except DeviceError as error:
            raise MissingDevice(
                f"no usable AMD GPU ({error}): see rocminfo, HIP_VISIBLE_DEVICES and the rights to /dev/kfd"
            ) from None
        return [_describe(ordinal) for ordinal in range(count)]

    @classmethod
    def driver(cls) -> str:
        version = _call(hip.hipRuntimeGetVersion)
        return f"HIP {version // 10_000_000}.{version // 100_000 % 100}"

    @classmethod
    def bus_id(cls, ordinal: int) -> str:
        return _text(_call(hip.hipDeviceGetPCIBusId, 32, ordinal))

    def activate(self) -> None:
        _call(hip.hipSetDevice, self.ordinal)

    def create_stream(self) -> int:
        return int(_call(hip.hipStreamCreateWithFlags, hip.hipStreamNonBlocking))

    def free_bytes(self) -> int:
        return int(_call(hip.hipMemGetInfo))

    def allocate(self, size_bytes: int) -> int:
        return int(_call(hip.hipMalloc, size_bytes))

    def free(self, address: int) -> None:
        _call(hip.hipFree, address)

    def write(self, address: int, data: bytes) -> None:
        _call(hip.hipMemcpyHtoDAsync, address, data, len(data), self.stream)
        _call(hip.hipStreamSynchronize, self.stream)

    def read(self, address: int, size_bytes: int) -> bytes:
        data = bytearray(size_bytes)
        _call(hip.hipMemcpyDtoHAsync, data, address, size_bytes, self.stream)
        _call(hip.hipStreamSynchronize, self.stream)
        return bytes(data)

    def copy(self, destination: int, source: int, size_bytes: int) -> None:
        _call(hip.hipMemcpyDtoDAsync, destination, source, size_bytes, self.stream)

    def synchronize(self) -> None:
        _call(hip.hipDeviceSynchronize)

    def throttled(self) -> str | None:
        return "throttled by heat" if Card.at(self.bus_id(self.ordinal)).overheated() else None

    def has_neighbour(self) -> bool:
        self.synchronize()
        # RDNA's firmware may report a full load for as long as a queue is open.
        return self.target.wave_size == 64 and Card.at(self.bus_id(self.ordinal)).stays_busy()

    def libraries(self) -> list[str]:
        mapped = (line.split(maxsplit=5)[-1] for line in Path("/proc/self/maps").read_text().splitlines())
        return sorted({path for path in mapped if Path(path).name.startswith("libamdhip64.so")})

    def _load_module(self, image: bytes) -> Any:
        _images.append(image)
        return _call(hip.hipModuleLoadData, image)

    def _find_function(self, module: Any, step: Step) -> Any:
        return _call(hip.hipModuleGetFunction, module, step.symbol.encode())

    def _launcher(self, function: Any, step: Step, arguments: int) -> Callable[[int], None]:
        parameters = ctypes.c_void_p(arguments)
        shape = (*step.grid, step.threads, 1, 1, step.dynamic_shared_bytes(self.target))
        launch = hip.hipModuleLaunchKernel

        def submit(stream: int) -> None:
            (status,) = launch(function, *shape, stream, ctypes.addressof(parameters), None)
            if status:
                raise _error(f"launching {step.symbol}", status)

        return submit

    def _begin_capture(self) -> None:
        _call(hip.hipStreamBeginCapture, self.stream, hip.hipStreamCaptureMode.hipStreamCaptureModeRelaxed)

    def _end_capture(self) -> Any:
        graph = _call(hip.hipStreamEndCapture, self.stream)
        try:
            return _call(hip.hipGraphInstantiateWithFlags, graph, 0)
        finally:
            hip.hipGraphDestroy(graph)

    def _launch_graph(self, graph: Any) -> None:
        _call(hip.hipGraphLaunch, graph, self.stream)

    def _destroy_graph(self, graph: Any) -> None:
        hip.hipGraphExecDestroy(graph)

    def _create_event(self) -> Any:
        # By default recording writes the caches back, which would count towards the kernel's time.
        return _call(hip.hipEventCreateWithFlags, _EVENT_DISABLE_SYSTEM_FENCE)

    def _record(self, event: Any) -> None:
        _call(hip.hipEventRecord, event, self.stream)

    def _elapsed_ms(self, start: Any, end: Any) -> float:
        return float(_call(hip.hipEventElapsedTime, start, end))
