"""PyTorch's own calls, which are the baseline that other kernels have to beat."""

from collections.abc import Callable, Mapping, Sequence
from functools import cache
from importlib.util import find_spec
from pathlib import Path
from runpy import run_path
from typing import Any

from ...dispatcher.selection import VENDOR_LIBRARY
from ...kernels.instance import foreign_instance
from ...kernels.problem import Problem
from ...kernels.provider import Candidate, Provider, Site
from ...kernels.targets import Platform
from ...kernels.torch_candidate import TorchCandidate


class VendorCandidate(TorchCandidate):
    composite = True

    def __init__(self, op: str, toolchain: str, variant: str = "") -> None:
        self.suffix = variant and f"_{variant}"
        self.instance = foreign_instance(VENDOR_LIBRARY, op, f"pytorch_{op}{self.suffix}", multiples={})
        self.toolchain = toolchain

    def call(self, torch: Any, problem: Any, tensors: Mapping[str, Any]) -> Callable[[], Any] | None:
        work: Callable[[], Any] | None = getattr(problem, f"vendor{self.suffix}")(torch, tensors)
        return work


class VendorProvider(Provider):
    library = VENDOR_LIBRARY

    def version(self, site: Site) -> str | None:
        return torch_toolchain(site.local.device.target.platform)

    def candidates(self, problem: Problem, site: Site) -> Sequence[Candidate]:
        toolchain = torch_toolchain(site.local.device.target.platform)
        variants = ("", *problem.vendor_variants)
        return [VendorCandidate(problem.op, toolchain, variant) for variant in variants] if toolchain else []


@cache
def torch_toolchain(platform: Platform) -> str | None:
    """The installed PyTorch, if it is built for the platform. Read without importing it, which takes seconds."""
    package = find_spec("torch")
    if package is None or package.origin is None:
        return None
    build = run_path(str(Path(package.origin).with_name("version.py")))
    return f"torch-{build['__version__']}" if platform == "host" or build.get(platform) else None
