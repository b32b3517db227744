"""Checks that a kernel stays right on a GPU that it shares with other work."""

from collections.abc import Iterator
from contextlib import closing
from functools import cache, partial

from ..kernels.kernel import Kernel
from ..kernels.launch import WORKSPACE
from ..kernels.problem import Problem
from ..kernels.runtimes.base import Launch, Runtime
from .trial import GUARD_BYTES, Trial
from .verify import DIRT, Verifier, Workspace

_OCCUPY_ROUNDS = 2_000_000  # about a second
_REPEATS = 3


def sharing_faults(runtime: Runtime, problem: Problem, kernel: Kernel) -> list[str]:
    """What went wrong, in this process. The problem should have enough tiles to fill the device."""
    with closing(Verifier(runtime, problem, problem.reference(runtime.target))) as verifier:
        check = _Check(verifier, kernel)
        faults = [*check.dirty_replays(), *check.late_producers()]
        return faults if runtime.target.platform == "host" else [*faults, *check.crowded_streams()]


@cache
def _streams(runtime: Runtime) -> list[int]:
    return [runtime.create_stream() for _ in range(3)]


class _Check:
    def __init__(self, verifier: Verifier, kernel: Kernel) -> None:
        self.verifier = verifier
        self.runtime = verifier.runtime
        self.memory = verifier.memory
        self.kernel = kernel
        self.trial = verifier.trials[0]
        self.launches = self.bind(self.trial, verifier.workspace)

    def bind(self, trial: Trial, workspace: Workspace) -> list[Launch]:
        problem = self.verifier.problem
        addresses = trial.addresses | {WORKSPACE: workspace.reserve(self.kernel.workspace(problem))}
        code = self.runtime.cache.get(self.kernel.program)
        return self.runtime.bind(code, self.kernel.steps(problem, self.runtime.device), addresses)

    def faults(self, trial: Trial, situation: str) -> Iterator[str]:
        if fault := trial.inspect().fault:
            yield f"{situation}: {fault}"

    def dirty_replays(self) -> Iterator[str]:
        graph = self.runtime.capture(self.launches)
        for turn in range(len(DIRT) + 1):
            if turn < len(DIRT):  # the last replay finds what the one before it left
                self.verifier.workspace.dirty(turn)
            graph()
            yield from self.faults(self.trial, "replayed with a dirty workspace")

    def late_producers(self) -> Iterator[str]:
        """Each operand in turn is written by a previous kernel that lets ours start early."""
        support = self.memory.support
        stash = self.memory.allocate(max(region.size_bytes for region in self.trial.regions))
        for region, base in zip(self.trial.regions, self.trial.bases, strict=True):
            self.runtime.copy(stash, base, region.size_bytes)
            spoil = partial(self.memory.paint, base, region.size_bytes, 0)
            produce = self.memory.bind(support.copy_late(region.size_bytes), data=base, source=stash)
            self.runtime.capture([spoil, produce, *self.launches])()
            yield from self.faults(self.trial, f"after a kernel that writes {region.tensor.name}")

    def crowded_streams(self) -> Iterator[str]:
        """Two copies run at once while a third kernel holds compute units until both have finished."""
        runtime, support = self.runtime, self.memory.support
        *streams, other = _streams(runtime)
        flags = self.memory.allocate(16)
        with closing(Workspace(runtime, GUARD_BYTES)) as workspace:
            copies = [self.launches, self.bind(self.verifier.trials[1], workspace)]
            releases = [self.memory.bind(support.spacer(), data=flags + 4 * at) for at in range(2)]
            occupy = self.memory.bind(support.occupy(max(runtime.device.units // 16, 1), _OCCUPY_ROUNDS), data=flags)
            # A kernel's first launch may wait for the whole device.
            for launch in (*releases, occupy):
                launch()
            self.memory.paint(flags, 16, 0)
            runtime.synchronize()
            occupy.submit(other)
            # What is updated in place is right after one run only.
            repeats = 1 if self.trial.originals else _REPEATS
            for repeat in range(repeats):
                for launches, release, stream in zip(copies, releases, streams, strict=True):
                    for launch in launches if repeat + 1 < repeats else [*launches, release]:
                        launch.submit(stream)
            runtime.synchronize()
        if any(runtime.read(flags + 8, 4)):
            yield "it cannot finish while another kernel holds some compute units"
        for trial in self.verifier.trials[:2]:
            yield from self.faults(trial, "on two streams at once")
