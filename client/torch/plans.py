"""Which calls our kernels take, and their launches, packed once for each kind of call."""

import threading
import warnings
import weakref
from collections import Counter
from collections.abc import Callable, Hashable, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, replace
from functools import cache, partial
from pathlib import Path
from typing import Any

import torch

from ...dispatcher.selection import NoInstance, Selection, is_vendor
from ...dispatcher.snapshot import Snapshot
from ...kernels.cache import CodeCache
from ...kernels.errors import TilepickError
from ...kernels.kernel import Kernel
from ...kernels.launch import WORKSPACE
from ...kernels.problem import Problem
from ...kernels.runtimes import LocalDevice, platform_devices
from ...kernels.runtimes.base import Launch, Runtime
from ...kernels.targets import Platform
from ..dispatcher import Dispatcher

POINTER_ALIGNMENT = 16
WORKSPACE_ALIGNMENT = 256


@dataclass(frozen=True, slots=True)
class Call:
    """A call seen as a problem."""

    problem: Problem
    # The arguments and the output, indexed as the problem's tensors are.
    views: Mapping[str, torch.Tensor]
    # The positions of two arguments, and the bytes from one to the other, where together they are one operand.
    adjoining: Sequence[tuple[int, int, int]] = ()

    def fits(self) -> bool:
        """Whether every operand lies in memory as the problem says."""
        for tensor in self.problem.tensors():
            view = self.views[tensor.name]
            if dtype_name(view.dtype) != tensor.dtype or tuple(view.shape) != tensor.shape:
                return False
            if any(
                size > 1 and given != wanted
                for size, given, wanted in zip(tensor.shape, view.stride(), tensor.strides, strict=True)
            ):
                return False
        return True


def dtype_name(dtype: torch.dtype) -> str | None:
    return {torch.float32: "fp32", torch.float16: "fp16", torch.bfloat16: "bf16", torch.int32: "int32"}.get(dtype)


class Thread(threading.local):
    """A launch's arguments are rewritten at each call, so every thread packs its own."""

    def __init__(self) -> None:
        self.plans: dict[Hashable, Plan | None] = {}
        self.last_output: Callable[[], Any] = lambda: None


class State:
    """An operator's arguments cannot carry a dispatcher, so the process has one setting."""

    def __init__(self) -> None:
        self.dispatchers: Sequence[Dispatcher] = ()
        self.predicted = False
        self.thread = Thread()
        self.recordings: list[Counter[Problem]] = []


STATE = State()


def use(*dispatchers: Dispatcher, predicted: bool = False) -> None:
    """Let these answer for all operators, each for the devices of its name. With none, PyTorch runs everything.

    Only measured winners are launched, unless `predicted` also admits verified instances that were not timed
    against PyTorch on that very problem.
    """
    STATE.dispatchers, STATE.predicted = dispatchers, predicted
    STATE.thread = Thread()


class Plan:
    """What to do with calls of one signature. It follows the dispatcher's answer as that changes."""

    def __init__(self, call: Call, operands: Sequence[str], output: torch.Tensor) -> None:
        self.problem = call.problem
        self.selection: Selection | None = None
        self.vendor_instance = ""  # the name of the PyTorch call that won, if one did
        self._adjoining = call.adjoining
        (output_name,) = [tensor.name for tensor in call.problem.tensors() if tensor.role == "output"]
        self._output_name: str = output_name
        self._operands = [(name, position) for position, name in enumerate(operands) if name in call.views]
        self._layout = (output.shape, output.stride())
        self._device = output.device
        self._index = output.device.index
        self._among_others = output.is_cuda and torch.cuda.device_count() > 1
        self._stream = partial(torch._C._cuda_getCurrentRawStream, self._index) if output.is_cuda else int
        self._local = _local_device(output.device) if STATE.dispatchers else None
        self._dispatcher = self._local and _dispatcher_for(self._local)
        self._unanswered: Snapshot | None = None
        self._launches: Sequence[Launch] = ()
        self._overlapping: Sequence[Launch] = ()
        self._workspace_elements = 0
        self._element_bytes: int = output.element_size()
        self._deterministic = True

    def run(self, tensors: Sequence[Any], thread: Thread) -> torch.Tensor | None:
        """The output, or None if this call is PyTorch's. Every line here costs each eager call."""
        dispatcher = self._dispatcher
        if dispatcher is None or dispatcher.snapshot is self._unanswered:
            return None
        try:
            selection = dispatcher.select(self.problem)
        except NoInstance:
            self._unanswered = dispatcher.snapshot
            return None
        if selection is not self.selection:
            self._follow(dispatcher, selection)
        if not self._launches or (not self._deterministic and torch.are_deterministic_algorithms_enabled()):
            return None
        if self._among_others and torch._C._cuda_getDevice() != self._index:
            with torch.cuda.device(self._index):
                return self._launch(tensors, thread)
        return self._launch(tensors, thread)

    def _launch(self, tensors: Sequence[Any], thread: Thread) -> torch.Tensor | None:
        addresses = {}
        for name, position in self._operands:
            addresses[name] = address = tensors[position].data_ptr()
            if address % POINTER_ALIGNMENT:
                return None
        for first, second, distance_bytes in self._adjoining:
            if tensors[second].data_ptr() - tensors[first].data_ptr() != distance_bytes:
                return None
        x = tensors[0]
        output = x.new_empty_strided(*self._layout)
        addresses[self._output_name] = output.data_ptr()
        if self._workspace_elements:
            # Freed on return: the allocator hands it only to later work on this stream.
            workspace = x.new_empty(self._workspace_elements)
            addresses[WORKSPACE] = -(-workspace.data_ptr() // WORKSPACE_ALIGNMENT) * WORKSPACE_ALIGNMENT
        stream = self._stream()
        # An overlapping launch gains straight after a kernel of ours, and loses a little after any other.
        for launch in self._overlapping if thread.last_output() is x else self._launches:
            launch.point(addresses)
            launch.submit(stream)
        thread.last_output = weakref.ref(output)
        return output

    def _follow(self, dispatcher: Dispatcher, selection: Selection) -> None:
        unchanged = self._launches and self.selection is not None and self.selection.kernel is selection.kernel
        self.vendor_instance = selection.instance.name if is_vendor(selection.instance) else ""
        if selection.kernel is None or not _trusted(selection):
            self._launches = ()
        elif not unchanged:
            self._launches = ()
            try:
                with torch.cuda.device(self._index) if self._device.type == "cuda" else nullcontext():
                    self._bind(dispatcher, selection.kernel)
            except TilepickError as error:
                warnings.warn(f"tilepick leaves a call to PyTorch: {error}", stacklevel=1)
        self.selection = selection

    def _bind(self, dispatcher: Dispatcher, kernel: Kernel) -> None:
        assert self._local is not None
        runtime = _runtime(self._local, dispatcher.bundles)
        code = runtime.cache.get(kernel.program)
        verified = dispatcher.constraints.toolchain or dispatcher.snapshot.toolchain(dispatcher.device.name) or ""
        if code.toolchain not in verified.split("+"):
            raise TilepickError(f"its instance was verified with {verified}, but is built with {code.toolchain} here")
        runtime.activate()
        # Tensor maps want an aligned address to begin with. Each launch puts the real ones in.
        addresses = dict.fromkeys([*(tensor.name for tensor in self.problem.tensors()), WORKSPACE], 1 << 40)
        launches = overlapping = runtime.bind(code, kernel.steps(self.problem, runtime.device), addresses)
        if kernel.traits.get("overlap") is False:  # a launch attribute: the code is the same
            changes: dict[str, Any] = {"overlap": True}
            overlapping = runtime.bind(code, replace(kernel, **changes).steps(self.problem, runtime.device), addresses)
        workspace_bytes = kernel.workspace(self.problem)
        self._workspace_elements = workspace_bytes and (workspace_bytes + WORKSPACE_ALIGNMENT) // self._element_bytes
        self._deterministic = kernel.deterministic
        self._launches, self._overlapping = launches, overlapping


def _trusted(selection: Selection) -> bool:
    if not selection.verified or not (selection.source == "measured" or STATE.predicted):
        return False
    # A dispatcher that is limited to our library answers with our best, even where PyTorch beat it.
    return bool(selection.evidence.get("gain_over_vendor", 1) >= 1)


def _dispatcher_for(local: LocalDevice) -> Dispatcher | None:
    for dispatcher in STATE.dispatchers:
        if dispatcher.device == local.device:
            return dispatcher
    names = ", ".join(dispatcher.device.name for dispatcher in STATE.dispatchers)
    warnings.warn(f"tilepick leaves {local.device.name} to PyTorch: the dispatcher is for {names}", stacklevel=1)
    return None


@cache
def _local_device(device: torch.device) -> LocalDevice | None:
    # A ROCm build calls its GPUs cuda too.
    platforms: dict[str, Platform] = {"cpu": "host", "cuda": "hip" if torch.version.hip else "cuda"}
    if device.type not in platforms:
        return None
    try:
        local: LocalDevice = platform_devices(platforms[device.type])[device.index or 0]
    except TilepickError as error:
        warnings.warn(f"tilepick leaves {device} to PyTorch: {error}", stacklevel=1)
        return None
    return local


@cache
def _runtime(local: LocalDevice, bundles: tuple[Path, ...]) -> Runtime:
    """Kept for good, since captured graphs use the code that it has loaded."""
    return local.open(CodeCache(bundles))
