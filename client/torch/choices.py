"""Whether a dispatcher's answer may take the place of PyTorch's call, and if not, why."""

import sys
import warnings
from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import dataclass, replace
from functools import cache, lru_cache
from pathlib import Path

import torch

from ...dispatcher.intervals import tables_for
from ...dispatcher.selection import TIMED_HERE, Alternative, NoInstance, Selection, is_vendor, select
from ...kernels import vllm_engine
from ...kernels.cache import CodeCache
from ...kernels.errors import TilepickError
from ...kernels.instance import Instance
from ...kernels.kernel import Kernel
from ...kernels.libraries.installed import launching_providers
from ...kernels.problem import Problem
from ...kernels.provider import Candidate, Site
from ...kernels.runtimes import LocalDevice, platform_devices
from ...kernels.runtimes.base import Runtime
from ...kernels.targets import Platform
from ...kernels.torch_candidate import INDUCTOR, TorchCandidate
from ..dispatcher import Dispatcher
from .launching import CandidateLauncher, Form, KernelLauncher, Launcher, TorchLauncher

UNTUNED = "not tuned"
UNCOMPARED = "not yet timed beside PyTorch's own kernel"
PYTORCH_WON = "PyTorch's own kernel is faster"
AWAITS_TUNING = (UNTUNED, UNCOMPARED)
NOT_BESIDE_INDUCTOR = "not yet timed beside the kernel of torch.compile; tune it with --retune"


@dataclass(frozen=True, slots=True)
class Choice:
    """What runs a problem: a `winner`, or PyTorch for a `reason`."""

    selection: Selection | None = None
    winner: Kernel | Candidate | None = None
    reason: str = ""


class Chooser:
    """Reads one dispatcher's answers for one of PyTorch's devices."""

    def __init__(self, dispatcher: Dispatcher, device: torch.device, local: LocalDevice, predicted: bool) -> None:
        self.dispatcher = dispatcher
        self._device = device
        self._local = local
        self._predicted = predicted
        self._for_graph = lru_cache(maxsize=4096)(self._choose_for_graph)

    def select(self, problem: Problem) -> Selection | None:
        try:
            return self.dispatcher.select(problem)
        except NoInstance:
            return None

    def for_graph(self, problem: Problem) -> Choice:
        """In the place of Inductor's code. The problem may never run, so this counts as no miss."""
        return self._for_graph(self.dispatcher.version, problem)

    def _choose_for_graph(self, version: str, problem: Problem) -> Choice:
        choice = self.choose(self._best(problem, self.dispatcher.constraints.libraries))
        if choice.winner is None or not problem.fusible or self._predicted:
            return choice
        compared = any(_is_inductor(each.instance) for each in self.ranking(problem))
        return choice if compared else Choice(choice.selection, reason=NOT_BESIDE_INDUCTOR)

    def for_eager_call(self, selection: Selection | None) -> Choice:
        """It cannot run Inductor's kernel or vLLM's, so where one won the runner-up stands against PyTorch's own."""
        if selection is None or selection.source not in TIMED_HERE or _is_eager(selection.instance):
            return self.choose(selection)
        eager = [each for each in self.ranking(selection.problem) if _is_eager(each.instance)]
        vendor = next((each for each in eager if is_vendor(each.instance)), None)
        if vendor is None:
            return self.choose(selection)
        admitted = next(each for each in eager if each is vendor or self.dispatcher.constraints.admits(each.instance))
        if admitted is vendor or not (best := self._best(selection.problem, frozenset([admitted.instance.library]))):
            return self.choose(replace(selection, instance=vendor.instance, time_us=vendor.time_us))
        beside = {"vendor_time_us": vendor.time_us, "gain_over_vendor": vendor.time_us / best.time_us}
        return self.choose(replace(best, _basis=best.evidence | beside))  # a range's sizes share their evidence

    def is_in_range(self, problem: Problem) -> bool:
        dispatcher = self.dispatcher
        tables = tables_for(dispatcher.snapshot, dispatcher.device, problem, dispatcher.constraints)
        return any(problem in table.range for table in tables)

    def _best(self, problem: Problem, libraries: frozenset[str] | None, top: int = 1) -> Selection | None:
        dispatcher = self.dispatcher
        constraints = replace(dispatcher.constraints, libraries=libraries)
        try:
            return select(dispatcher.snapshot, dispatcher.device, problem, constraints, top)
        except NoInstance:
            return None

    def ranking(self, problem: Problem) -> list[Alternative]:
        """Every library's instances that were timed side by side, fastest first."""
        best = self._best(problem, None, top=sys.maxsize)
        return [Alternative(best.instance, best.time_us), *best.alternatives] if best else []

    def choose(self, selection: Selection | None) -> Choice:
        if selection is None or not selection.verified or not (selection.source in TIMED_HERE or self._predicted):
            return Choice(selection, reason=UNTUNED)
        # A dispatcher that is limited to one library answers with its best, even where PyTorch beat it.
        if is_vendor(selection.instance) or selection.evidence.get("gain_over_vendor", 1) < 1:
            return Choice(selection, reason=PYTORCH_WON if selection.source in TIMED_HERE else UNTUNED)
        if not (selection.beats_baseline or self._predicted):
            return Choice(selection, reason=UNCOMPARED)
        try:
            winner = self._checked(selection, selection.kernel) if selection.kernel else self._candidate(selection)
        except TilepickError as error:
            warnings.warn(f"tilepick leaves a call to PyTorch: {error}", stacklevel=1)
            return Choice(selection, reason=str(error))
        return Choice(selection, winner)

    def launcher(self, form: Form, winner: Kernel | Candidate) -> Launcher:
        if isinstance(winner, TorchCandidate):
            return TorchLauncher(form, winner)
        with torch.cuda.device(self._device) if self._device.type == "cuda" else nullcontext():
            runtime = _runtime(self._local, self.dispatcher.bundles)
            runtime.activate()  # PyTorch leaves a new thread without a context until it needs one
            if isinstance(winner, Kernel):
                return KernelLauncher(form, winner, runtime)
            return CandidateLauncher(form, winner, runtime)

    def _checked(self, selection: Selection, kernel: Kernel) -> Kernel:
        dispatcher = self.dispatcher
        code = _code_cache(dispatcher.bundles).get(kernel.program)
        verified = dispatcher.constraints.toolchain or dispatcher.snapshot.toolchain(dispatcher.device.name)
        if code.toolchain not in (verified or "").split("+"):
            raise TilepickError(f"its instance was verified with {verified}, but is built with {code.toolchain} here")
        selection.check_code(code)
        return kernel

    def _candidate(self, selection: Selection) -> Candidate:
        instance, problem = selection.instance, selection.problem
        site = Site(self._local, _code_cache(self.dispatcher.bundles))
        for provider in [kind() for kind in launching_providers() if kind.library == instance.library]:
            if (candidate := provider.find(instance, problem, site)) and candidate.supports(problem):
                selection.check_version(provider.version_of(candidate))
                return candidate
        raise TilepickError(f"no provider that is installed here can launch {instance.name} of {instance.library}")


def _is_inductor(instance: Instance) -> bool:
    return is_vendor(instance) and instance.name.endswith(f"_{INDUCTOR}")


def _is_eager(instance: Instance) -> bool:
    return not (_is_inductor(instance) or vllm_engine.is_baseline(instance))


def find_chooser(dispatchers: Sequence[Dispatcher], device: torch.device, predicted: bool) -> Chooser | None:
    if not dispatchers or (local := local_device(device)) is None:
        return None
    for dispatcher in dispatchers:
        if dispatcher.device == local.device:
            return Chooser(dispatcher, device, local, predicted)
    names = ", ".join(dispatcher.device.name for dispatcher in dispatchers)
    warnings.warn(f"tilepick leaves {local.device.name} to PyTorch: the dispatcher is for {names}", stacklevel=1)
    return None


@cache
def local_device(device: torch.device) -> LocalDevice | None:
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
def _code_cache(bundles: tuple[Path, ...]) -> CodeCache:
    return CodeCache(bundles)


@cache
def _runtime(local: LocalDevice, bundles: tuple[Path, ...]) -> Runtime:
    """Kept for good, since captured graphs use the code that it has loaded."""
    return local.open(_code_cache(bundles))
