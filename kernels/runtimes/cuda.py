"""NVIDIA GPUs, through cuda-bindings."""

import ctypes
from collections.abc import Callable
from functools import cached_property, partial
from importlib.util import find_spec
from typing import Any

from ..device import Device, model_name
from ..errors import MissingDevice
from ..launch import Step, TensorMap
from ..targets import find_target
from .base import DeviceError, OutOfMemory
from .gpu import GpuRuntime

try:
    from cuda.bindings import driver as cu
except ImportError:
    raise MissingDevice("NVIDIA GPUs need cuda-bindings: pip install 'tilepick[cuda]'") from None

_OLDEST_DRIVER = 13000

# NVML's reasons that mean a fault. The software power cap is left out: any large GEMM reaches it.
_SLOWDOWNS = {0x08: "a hardware slowdown", 0x20: "heat", 0x40: "heat", 0x80: "the power brake"}


def _call(function: Any, *arguments: Any) -> Any:
    status, *values = function(*arguments)
    if status:
        raise _error(function.__name__, status)
    return values[0] if values else None


def _error(call: str, status: Any) -> DeviceError:
    kind = OutOfMemory if status == cu.CUresult.CUDA_ERROR_OUT_OF_MEMORY else DeviceError
    return kind(f"{call}: {status.name}")


def _text(buffer: bytes) -> str:
    return buffer.partition(b"\0")[0].decode()


def _describe(handle: Any) -> Device:
    major, minor, units = (
        _call(cu.cuDeviceGetAttribute, getattr(cu.CUdevice_attribute, f"CU_DEVICE_ATTRIBUTE_{name}"), handle)
        for name in ("COMPUTE_CAPABILITY_MAJOR", "COMPUTE_CAPABILITY_MINOR", "MULTIPROCESSOR_COUNT")
    )
    product = _text(_call(cu.cuDeviceGetName, 256, handle))
    return Device(find_target(f"sm{major}{minor}", "device").arch, units, model_name(product))


class CudaRuntime(GpuRuntime):
    @classmethod
    def devices(cls) -> list[Device]:
        try:
            _call(cu.cuInit, 0)
        except RuntimeError:
            raise MissingDevice("no NVIDIA driver (libcuda.so.1): install release 580 or later") from None
        except DeviceError as error:
            raise MissingDevice(f"no usable NVIDIA GPU ({error}): see nvidia-smi and CUDA_VISIBLE_DEVICES") from None
        if _call(cu.cuDriverGetVersion) < _OLDEST_DRIVER:
            raise MissingDevice("the NVIDIA driver is too old for CUDA 13: install release 580 or later")
        return [_describe(_call(cu.cuDeviceGet, ordinal)) for ordinal in range(_call(cu.cuDeviceGetCount))]

    @classmethod
    def driver(cls) -> str:
        version = _call(cu.cuDriverGetVersion)
        return f"CUDA {version // 1000}.{version % 1000 // 10}"

    @classmethod
    def bus_id(cls, ordinal: int) -> str:
        return _text(_call(cu.cuDeviceGetPCIBusId, 32, _call(cu.cuDeviceGet, ordinal)))

    @cached_property
    def _context(self) -> Any:
        return _call(cu.cuDevicePrimaryCtxRetain, _call(cu.cuDeviceGet, self.ordinal))

    def activate(self) -> None:
        _call(cu.cuCtxSetCurrent, self._context)

    def create_stream(self) -> int:
        return int(_call(cu.cuStreamCreate, cu.CUstream_flags.CU_STREAM_NON_BLOCKING.value))

    def free_bytes(self) -> int:
        return int(_call(cu.cuMemGetInfo))

    def allocate(self, size_bytes: int) -> int:
        return int(_call(cu.cuMemAlloc, size_bytes))

    def free(self, address: int) -> None:
        _call(cu.cuMemFree, address)

    def write(self, address: int, data: bytes) -> None:
        _call(cu.cuMemcpyHtoDAsync, address, data, len(data), self.stream)
        _call(cu.cuStreamSynchronize, self.stream)

    def read(self, address: int, size_bytes: int) -> bytes:
        data = bytearray(size_bytes)
        _call(cu.cuMemcpyDtoHAsync, data, address, size_bytes, self.stream)
        _call(cu.cuStreamSynchronize, self.stream)
        return bytes(data)

    def copy(self, destination: int, source: int, size_bytes: int) -> None:
        _call(cu.cuMemcpyDtoDAsync, destination, source, size_bytes, self.stream)

    def synchronize(self) -> None:
        _call(cu.cuCtxSynchronize)

    def throttled(self) -> str | None:
        if find_spec("pynvml") is None:  # cuda-bindings came with PyTorch, and not with our extra
            return None
        import pynvml

        try:
            reasons = pynvml.nvmlDeviceGetCurrentClocksThrottleReasons(self._monitor)
        except pynvml.NVMLError:  # as in a MIG slice
            return None
        return next((f"throttled by {cause}" for bit, cause in _SLOWDOWNS.items() if reasons & bit), None)

    @cached_property
    def _monitor(self) -> Any:
        import pynvml

        pynvml.nvmlInit()
        return pynvml.nvmlDeviceGetHandleByPciBusId(self.bus_id(self.ordinal))

    def encode_tensor_map(self, tensor_map: TensorMap, address: int) -> bytes:
        element = {1: "UINT8", 2: "UINT16", 4: "UINT32", 8: "UINT64"}[tensor_map.element_bytes]
        swizzle = f"{tensor_map.swizzle_bytes}B" if tensor_map.swizzle_bytes > 16 else "NONE"
        if tensor_map.lower_corner:
            encode = cu.cuTensorMapEncodeIm2col
            box = [list(tensor_map.lower_corner), list(tensor_map.upper_corner), *tensor_map.box]
        else:
            encode, box = cu.cuTensorMapEncodeTiled, [[cu.cuuint32_t(size) for size in tensor_map.box]]
        encoded = _call(
            encode,
            getattr(cu.CUtensorMapDataType, f"CU_TENSOR_MAP_DATA_TYPE_{element}"),
            len(tensor_map.shape),
            address,
            [cu.cuuint64_t(size) for size in tensor_map.shape],
            [cu.cuuint64_t(stride) for stride in tensor_map.strides_bytes or (0,)],
            *box,
            [cu.cuuint32_t(stride) for stride in tensor_map.element_strides or [1] * len(tensor_map.shape)],
            cu.CUtensorMapInterleave.CU_TENSOR_MAP_INTERLEAVE_NONE,
            getattr(cu.CUtensorMapSwizzle, f"CU_TENSOR_MAP_SWIZZLE_{swizzle}"),
            cu.CUtensorMapL2promotion.CU_TENSOR_MAP_L2_PROMOTION_L2_256B,
            cu.CUtensorMapFloatOOBfill.CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE,
        )
        return ctypes.string_at(encoded.getPtr(), 128)

    def tensor_map_writer(self, at: int) -> Callable[[int], None]:
        return partial(_call, cu.cuTensorMapReplaceAddress, cu.CUtensorMap(_ptr=at))

    def _load_module(self, image: bytes) -> Any:
        return _call(cu.cuModuleLoadData, image)

    def _find_function(self, module: Any, step: Step) -> Any:
        function = _call(cu.cuModuleGetFunction, module, step.symbol.encode())
        attribute = cu.CUfunction_attribute
        _call(
            cu.cuFuncSetAttribute,
            function,
            attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES,
            step.shared_bytes,
        )
        if "wgmma" in self.target.features:
            _call(cu.cuFuncSetAttribute, function, attribute.CU_FUNC_ATTRIBUTE_NON_PORTABLE_CLUSTER_SIZE_ALLOWED, 1)
        return function

    def _launcher(self, function: Any, step: Step, arguments: int) -> Callable[[int], None]:
        config = cu.CUlaunchConfig()
        config.gridDimX, config.gridDimY, config.gridDimZ = step.grid
        config.blockDimX, config.blockDimY, config.blockDimZ = step.threads, 1, 1
        config.sharedMemBytes = step.shared_bytes
        if attributes := self._attributes(step):
            config.attrs, config.numAttrs = attributes, len(attributes)
        parameters = ctypes.c_void_p(arguments)
        launch = cu.cuLaunchKernelEx
        configured = None

        def submit(stream: int) -> None:
            nonlocal configured
            if stream != configured:
                config.hStream = configured = stream
            (status,) = launch(config, function, ctypes.addressof(parameters), 0)
            if status:
                raise _error(f"launching {step.symbol}", status)

        return submit

    def _attributes(self, step: Step) -> list[Any]:
        attributes = []
        if step.cluster > 1:
            cluster = cu.CUlaunchAttribute()
            cluster.id = cu.CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION
            cluster.value.clusterDim.x, cluster.value.clusterDim.y, cluster.value.clusterDim.z = step.cluster, 1, 1
            attributes.append(cluster)
        # Before sm90 a kernel has no way to wait for the one before it.
        if step.overlap and int(self.target.arch[2:]) >= 90:
            overlap = cu.CUlaunchAttribute()
            overlap.id = cu.CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION
            overlap.value.programmaticStreamSerializationAllowed = 1
            attributes.append(overlap)
        return attributes

    def _begin_capture(self) -> None:
        _call(cu.cuStreamBeginCapture, self.stream, cu.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_RELAXED)

    def _end_capture(self) -> Any:
        graph = _call(cu.cuStreamEndCapture, self.stream)
        try:
            return _call(cu.cuGraphInstantiate, graph, 0)
        finally:
            cu.cuGraphDestroy(graph)

    def _launch_graph(self, graph: Any) -> None:
        _call(cu.cuGraphLaunch, graph, self.stream)

    def _destroy_graph(self, graph: Any) -> None:
        cu.cuGraphExecDestroy(graph)

    def _create_event(self) -> Any:
        return _call(cu.cuEventCreate, 0)

    def _record(self, event: Any) -> None:
        _call(cu.cuEventRecord, event, self.stream)

    def _elapsed_ms(self, start: Any, end: Any) -> float:
        return float(_call(cu.cuEventElapsedTime, start, end))
