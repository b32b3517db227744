"""tilepick doctor"""

import platform
import time
from collections import defaultdict
from contextlib import closing
from importlib.metadata import PackageNotFoundError, version
from typing import Annotated

import typer

from ..kernels.bundle import choose_kernels
from ..kernels.cache import CodeCache
from ..kernels.errors import TilepickError
from ..kernels.kernel import Kernel
from ..kernels.problem import Problem, operations, parse_key
from ..kernels.provider import Site
from ..kernels.runtimes import GPU_PLATFORMS, local_devices, platform_devices, runtime_class
from ..kernels.support import checking_programs
from ..kernels.targets import Platform
from ..kernels.toolchain.compiler import MissingCompiler, find_compiler
from ..profiler.checkup import check_kernels, cover, parts
from ..profiler.errors import DeviceBusy
from ..profiler.providers.own import KernelCandidate
from ..profiler.providers.pytorch import VendorProvider
from ..profiler.supervisor import Supervisor
from ..profiler.workbench import Workbench
from .options import Bundles, DeviceName
from .workload import Workload, takes_workload

_VENDORS: dict[Platform, str] = {"hip": "AMD", "cuda": "NVIDIA", "host": "cpu"}
_PACKAGES = ("tilepick", "hip-python", "cuda-bindings", "torch")
_BASELINE = "gemm:m=16,n=64,k=64,dtype=fp16"


@takes_workload
def doctor(
    workload: Workload,
    device: DeviceName = None,
    bundles: Bundles = None,
    every: Annotated[bool, typer.Option("--all", help="Verify every instance, not a sample.")] = False,
) -> None:
    """Show this machine's drivers, devices and compilers, and run each kernel family and PyTorch on its GPUs.

    With problems, verify the instances for their dtypes, layouts and epilogues. Exits with 1 if anything fails.
    """
    cache = CodeCache(bundles or ())
    _line("software", ", ".join([f"Python {platform.python_version()}", *filter(None, map(_installed, _PACKAGES))]))
    for name in (*GPU_PLATFORMS, "host"):
        _show_platform(name)
    _line("compilers", "; ".join(f"{_VENDORS[name]}: {_compiler(name)}" for name in _VENDORS))
    for bundle in cache.bundles:
        manifest = bundle.manifest
        _line("bundle", f"{bundle.folder}: {len(manifest.instances)} instances for {manifest.target}")
    problems = list(workload) or [example for kind in operations().values() for example in kind.examples()]
    failures, seen = 0, set()
    for local in local_devices(device):
        with closing(Supervisor(local, cache)) as supervisor:
            print(f"\n{local.device.name}, number {local.ordinal}", flush=True)
            try:
                # The kernels are the same on equal devices, so the others need only show that they work.
                failures += _check_device(supervisor, [] if local.device in seen else problems, every)
            except TilepickError as error:
                _line("FAILED", str(error))
                failures += 1
            seen.add(local.device)
    if failures:
        raise TilepickError(f"{failures} of the checks failed")
    print("\nAll is well.")


def _line(label: str, text: str) -> None:
    print(f"  {label:<12}{text}", flush=True)


def _installed(package: str) -> str:
    try:
        return f"{package} {version(package)}"
    except PackageNotFoundError:
        return ""


def _compiler(name: Platform) -> str:
    try:
        return find_compiler(name).toolchain
    except MissingCompiler:
        return "none"


def _show_platform(name: Platform) -> None:
    try:
        found = platform_devices(name)
    except TilepickError as error:
        _line(_VENDORS[name], str(error))
        return
    driver = runtime_class(name).driver()
    for local in found:
        _line(_VENDORS[name], local.device.name + (f" at {local.bus_id}, {driver}" if driver else ""))


def _check_device(supervisor: Supervisor, problems: list[Problem], every: bool) -> int:
    """How many instances failed."""
    cache, target, start_s = supervisor.cache, supervisor.local.device.target, time.monotonic()
    _line("toolchain", cache.toolchain(target) + ("" if cache.can_compile(target) else ", from the bundle alone"))
    supervisor.trusted(Workbench.check_health)
    _line("memory", "ok")
    if not problems:
        return 0
    kernels = [kernel for kernel in choose_kernels(problems, target) if cache.offers(kernel.program)]
    if not kernels:
        raise TilepickError("no instance to verify: name a problem that the bundle was built for")
    totals: dict[tuple[str, str], list[Kernel]] = defaultdict(list)
    failed = set()
    for checked in check_kernels(supervisor, kernels if every else cover(kernels, parts)):
        totals[checked.kernel.spec.op, checked.kernel.family].append(checked.kernel)
        if checked.failure:
            failed.add(checked.kernel)
            _line("FAILED", f"{checked.kernel.name}: {checked.failure[:1000]}")
    for (op, family), tried in totals.items():
        right = sum(kernel not in failed for kernel in tried)
        verdict = "verified" if right == len(tried) else "FAILED"
        _line(verdict, f"{op}, {family} family: {right} of {len(tried)} instances")
    if sound := [kernel for tried in totals.values() for kernel in tried if kernel not in failed]:
        _check_timing(supervisor, sound)
    _check_baseline(supervisor)
    _line("took", f"{time.monotonic() - start_s:.0f} s")
    return len(failed)


def _check_baseline(supervisor: Supervisor) -> None:
    """Winners replace PyTorch's kernels only where they were timed beside them, in the same process."""
    problem, target = parse_key(_BASELINE), supervisor.local.device.target
    candidates = VendorProvider().candidates(problem, Site(supervisor.local, supervisor.cache))
    if not candidates:
        return _line("baseline", "none: it needs a PyTorch that is built for this device")
    if not all(map(supervisor.cache.offers, checking_programs(problem, target))):
        return _line("baseline", f"not checked, since the bundle has no reference for {problem}")
    try:
        timing = supervisor.screen(problem, candidates[0])
    except DeviceBusy as error:
        return _line("baseline", f"not checked, since {error}")
    if len(libraries := supervisor.trusted(_libraries)) > 1:
        raise TilepickError(f"PyTorch and tilepick have loaded different runtimes: {' and '.join(libraries)}")
    if timing is None or not timing.samples_us:
        raise TilepickError(f"PyTorch's GEMM does not run here: {timing.verdict.detail if timing else 'out of memory'}")
    _line("baseline", ", ".join([f"ok: {min(timing.samples_us):.1f} us with {candidates[0].toolchain}", *libraries]))


def _libraries(workbench: Workbench) -> list[str]:
    return workbench.runtime.libraries()


def _check_timing(supervisor: Supervisor, kernels: list[Kernel]) -> None:
    runs = [(kernel, probe) for kernel in kernels for probe in filter(kernel.supports, kernel.spec.probes())]
    kernel, problem = min(runs, key=lambda run: run[1].flops)
    try:
        timing = supervisor.screen(problem, KernelCandidate(kernel))
    except DeviceBusy as error:
        _line("timing", f"not checked, since {error}")
        return
    if timing is None or not timing.samples_us:
        raise TilepickError(f"timing {kernel.name} failed: {timing.verdict.detail if timing else 'out of memory'}")
    _line("timing", f"ok: {min(timing.samples_us):.1f} us for {problem}")
