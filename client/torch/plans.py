"""Which of the dispatcher's answers are launched, and which calls stay with PyTorch."""

import threading
import warnings
from collections import Counter
from collections.abc import Callable, Hashable, Sequence
from contextlib import nullcontext
from functools import cache
from pathlib import Path

import torch

from ...dispatcher.selection import NoInstance, Selection, is_vendor
from ...dispatcher.snapshot import Snapshot
from ...kernels.cache import CodeCache
from ...kernels.errors import TilepickError
from ...kernels.kernel import Kernel
from ...kernels.problem import Problem
from ...kernels.runtimes import LocalDevice, platform_devices
from ...kernels.runtimes.base import Runtime
from ...kernels.targets import Platform
from ..dispatcher import Dispatcher
from .launching import Form, Launcher

TorchCall = Callable[..., torch.Tensor]


class Thread(threading.local):
    """A launch's arguments are rewritten at each call, so every thread has its own plans."""

    def __init__(self) -> None:
        self.plans: dict[Hashable, Plan | None] = {}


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

    def __init__(self, form: Form, vendor: Callable[[str], TorchCall]) -> None:
        self.problem = form.problem
        self.fallback = vendor("")
        self._form = form
        self._vendor = vendor
        self._local = _local_device(form.device) if STATE.dispatchers else None
        self._dispatcher = _dispatcher_for(self._local) if self._local else None
        self._selection: Selection | None = None
        self._unanswered: Snapshot | None = None
        self._launcher: Launcher | None = None

    def launcher(self) -> Launcher | None:
        """For one call, which the dispatcher counts. None if it is PyTorch's."""
        dispatcher = self._dispatcher
        if dispatcher is None or (self._unanswered is not None and self._unanswered is dispatcher.snapshot):
            return None
        try:
            selection = dispatcher.select(self.problem)
        except NoInstance:
            self._unanswered = dispatcher.snapshot
            return None
        if selection is not self._selection:
            self._follow(dispatcher, selection)
        launcher = self._launcher
        if launcher is not None and not launcher.kernel.deterministic and torch.are_deterministic_algorithms_enabled():
            return None
        return launcher

    def _follow(self, dispatcher: Dispatcher, selection: Selection) -> None:
        vendor_won = is_vendor(selection.instance) and selection.source == "measured"
        self.fallback = self._vendor(selection.instance.name if vendor_won else "")
        kernel = selection.kernel if _trusted(selection) else None
        if self._launcher is None or self._launcher.kernel is not kernel:
            self._launcher = None
            try:
                self._launcher = self._bind(dispatcher, kernel) if kernel else None
            except TilepickError as error:
                warnings.warn(f"tilepick leaves a call to PyTorch: {error}", stacklevel=1)
        self._selection, self._unanswered = selection, None

    def _bind(self, dispatcher: Dispatcher, kernel: Kernel) -> Launcher:
        device = self._form.device
        with torch.cuda.device(device) if device.type == "cuda" else nullcontext():
            runtime = _runtime(self._local, dispatcher.bundles)
            built = runtime.cache.get(kernel.program).toolchain
            verified = dispatcher.constraints.toolchain or dispatcher.snapshot.toolchain(dispatcher.device.name)
            if built not in (verified or "").split("+"):
                raise TilepickError(f"its instance was verified with {verified}, but is built with {built} here")
            runtime.activate()  # PyTorch leaves a new thread without a context until it needs one
            return Launcher(self._form, kernel, runtime)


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
