"""One interface to any library's kernels: the profiler times a Candidate, and a client launches the winner."""

import hashlib
import sys
import threading
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cache
from importlib.metadata import entry_points
from pathlib import Path
from typing import ClassVar

from .cache import CodeCache
from .instance import Instance
from .measurement import Measurement
from .problem import Problem
from .runtimes import LocalDevice
from .runtimes.base import Runtime, Work
from .toolchain.program import Program

_SOURCE_SUFFIXES = {".py", ".c", ".cc", ".cpp", ".cu", ".cuh", ".h", ".hip", ".hpp", ".so", ".cubin", ".hsaco"}


class Unsupported(Exception):
    """Raised by a candidate that finds out only on the device that it cannot run a problem."""


@dataclass(frozen=True)
class Site:
    """Where a problem is tuned or run."""

    local: LocalDevice  # .device, and .ordinal among the visible ones
    cache: CodeCache
    stop: threading.Event = field(default_factory=threading.Event)  # set when long work should be given up


class Candidate(ABC):
    """An instance that can be run. The profiler pickles it to a child process, where `bind` runs."""

    instance: Instance
    toolchain: str = ""  # of a candidate with no `program`: whatever its speed depends on
    cells: str = ""  # what an export needs back from its results, as JSON
    program: Program | None = None  # compiled ahead, in parallel with others
    # A stand-in for many kernels, which may round between steps: checked more loosely, and never probed or barred.
    composite: ClassVar[bool] = False
    in_place: ClassVar[bool] = True  # what `bind` returns writes the output tensors, so timed runs can be checked too
    startup_s: ClassVar[float] = 0  # added to the deadline, for imports and compiling at the first call

    def supports(self, problem: Problem) -> bool:
        return True

    def workspace(self, problem: Problem) -> int:
        return 0

    @abstractmethod
    def bind(self, runtime: Runtime, problem: Problem, addresses: Mapping[str, int]) -> Work:
        """A call that enqueues one run on `runtime.stream`, given the addresses of the tensors and of "workspace"."""

    def run(self, runtime: Runtime, problem: Problem, addresses: Mapping[str, int]) -> None:
        """Enqueue one run that leaves its results in the output tensors."""
        self.bind(runtime, problem, addresses)()

    def capture(self, runtime: Runtime, works: Sequence[Work]) -> Work:
        return runtime.capture(works)


class Provider:
    """Override either method. Entry points of the group `tilepick.providers` name subclasses."""

    library: ClassVar[str]
    on_request: ClassVar[bool] = False  # so slow to search that it is used only where `--library` names it

    def candidates(self, problem: Problem, site: Site) -> Sequence[Candidate]:
        """Instances for the problem's dtypes and layout, which compete under tilepick's own protocol."""
        return ()

    def find(self, instance: Instance, problem: Problem, site: Site) -> Candidate | None:
        """The candidate of a winner, for a client to launch."""
        return next((each for each in self.candidates(problem, site) if each.instance.id == instance.id), None)

    def measure(self, problem: Problem, site: Site) -> Iterator[Measurement]:
        """Results of a tool that verifies and times by itself. tilepick holds no device memory meanwhile."""
        return iter(())

    def measures(self, problem: Problem, site: Site) -> bool:
        """Whether `measure` has anything to run: the tool is installed, and knows this device and problem."""
        return False

    def source_hash(self) -> str:
        """Of all that its kernels are made from; by default, of the package or lone module that defines this class.

        When it changes, their results go stale, and what was found wrong is tried again.
        """
        return _hash_package(type(self).__module__)

    def version(self, site: Site) -> str | None:
        """What a worker announces of it, or None if it has nothing to offer there."""
        return self.source_hash()

    def version_of(self, made: Candidate | Measurement) -> str:
        """What is stored with a result, and what a client compares before it launches the candidate."""
        return " ".join(filter(None, (made.toolchain, self.source_hash())))


@cache
def _hash_package(module: str) -> str:
    if module.startswith("tilepick."):
        return ""  # these only call another library, which has a version of its own
    # The outermost one that has a file: a namespace package is shared with others.
    names = [module.rsplit(".", depth)[0] for depth in range(module.count("."), -1, -1)]
    file = next(filter(None, (getattr(sys.modules.get(name), "__file__", None) for name in names)), None)
    if file is None:
        return ""
    path = Path(file)
    files = sorted(path.parent.rglob("*")) if path.stem == "__init__" else [path]
    digest = hashlib.sha256()
    for each in files:
        if each.suffix in _SOURCE_SUFFIXES and each.is_file():
            with each.open("rb") as content:
                digest.update(hashlib.file_digest(content, "sha256").digest())
    return f"source-{digest.hexdigest()[:12]}"


def added_providers() -> list[type[Provider]]:
    """Those that installed packages offer."""
    return [point.load() for point in entry_points(group="tilepick.providers")]
