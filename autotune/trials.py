"""The search of one key: it compiles, checks and times configurations on copies of the call's tensors."""

import warnings
from collections.abc import Callable, Mapping, Sequence, Set
from dataclasses import dataclass
from functools import partial
from random import Random
from statistics import median
from typing import Any

import torch
import triton

from ..kernels.errors import TilepickError
from ..kernels.instance import Instance
from ..kernels.libraries.triton_jit import compile_ahead, describe, run_forked
from ..profiler.exploring import BATCH, explore
from ..profiler.search import CUTOFF, FINAL_MARGIN
from .checking import Checker, Reference
from .operands import Operands
from .store import Finding
from .timing import Launch, callers_clock, device_clock, host_clock

SCREEN_ROUNDS = 5
FINALISTS = 6
FINAL_ROUNDS = (7, 41)  # the fewest and the most
_FINAL_BUDGET_US = 100_000
MORE_VOTERS = 48  # who are asked when the first ones disagree


class DeviceFault(TilepickError):
    """A configuration has left the device unusable for this process."""


@dataclass(frozen=True)
class Checks:
    """The arguments that `autotune` has beyond Triton's."""

    reference: Reference | None = None
    tolerance: float | None = None
    scratch: Sequence[str] = ()
    read_only: Sequence[str] = ()


class Trials:
    def __init__(
        self,
        tuner: triton.runtime.Autotuner,
        configs: Mapping[Instance, triton.Config],
        arguments: Mapping[str, Any],
        device: torch.device,
        checks: Checks,
        *,
        has_product: bool,
    ) -> None:
        """`arguments` are the call's, by name, with its grid. Raises NoRoom."""
        self._tuner = tuner
        self._instances, self._configs = list(configs), list(configs.values())
        self._on_gpu = device.type != "cpu"
        self._synchronize()  # a fault from before is no configuration's
        self._operands = Operands(arguments, device, checks.read_only)
        self._checker = Checker(
            self._operands, checks.reference, checks.tolerance, checks.scratch, has_product=has_product
        )
        own_clock = device_clock if self._on_gpu else host_clock
        self._clock = callers_clock(tuner._do_bench) if tuner._do_bench else own_clock
        self._repeats = self._clock is device_clock  # the others give a time that is as good as it gets
        self._times_us: dict[int, float] = {}
        self._failures: dict[int, Finding] = {}

    @property
    def findings(self) -> dict[Instance, Finding]:
        return self.failures | {self._instances[at]: Finding("ok", time_us) for at, time_us in self._times_us.items()}

    @property
    def failures(self) -> dict[Instance, Finding]:
        return {self._instances[at]: finding for at, finding in self._failures.items()}

    def search(self, gaps: Mapping[int, float], compiled: Set[Instance]) -> None:
        """Afterwards the least time is the winner's. Raises Disagreement or DeviceFault.

        Those that are `compiled` cost so little that all of them are timed.
        """
        first = [at for at, instance in enumerate(self._instances) if instance in compiled]
        explore([instance.traits for instance in self._instances], self._screen, gaps, first)
        times_us = self._times_us
        finalists: list[int] = []
        # Under long work the clocks drop, and a brief timing may then lead. It has to prove itself beside the rest.
        while self._repeats and times_us and (order := sorted(times_us, key=times_us.__getitem__))[0] not in finalists:
            close = [at for at in order if times_us[at] <= FINAL_MARGIN * times_us[order[0]]][:FINALISTS]
            finalists = [at for at in dict.fromkeys([*finalists, *close]) if at in times_us]
            fewest, most = FINAL_ROUNDS
            times_us |= self._time(
                finalists, min(max(int(_FINAL_BUDGET_US / sum(map(times_us.__getitem__, finalists))), fewest), most)
            )
            self._passing(finalists, self._check)  # a race may show only now
        if self._checker.blind:
            warnings.warn(
                f"{self._tuner.base_fn.__name__} writes none of the tensors that it is given, so nothing was checked",
                stacklevel=1,
            )

    def _screen(self, indices: Sequence[int]) -> list[float | None]:
        compiled = self._compile(indices)
        if not self._checker.settled:
            self._hold_vote(compiled)
        right = self._passing(compiled, self._check)
        self._times_us |= self._time(right, 1)
        if self._repeats and right:
            cutoff_us = CUTOFF * min(self._times_us.values())
            self._times_us |= self._time([at for at in right if self._times_us[at] <= cutoff_us], SCREEN_ROUNDS)
        return [self._times_us.get(at) for at in indices]

    def _hold_vote(self, compiled: Sequence[int]) -> None:
        voters = Random(0).sample(compiled, min(len(compiled), BATCH))
        if not self._passing(voters, self._vote):
            self._passing(voters := list(compiled), self._vote)
        if self._checker.disputed:
            others = [at for at in range(len(self._configs)) if at not in voters]
            self._passing(self._compile(Random(0).sample(others, min(len(others), MORE_VOTERS))), self._vote)
        self._checker.settle()

    def _compile(self, indices: Sequence[int]) -> list[int]:
        indices = [at for at in indices if at not in self._failures]
        if self._on_gpu:
            errors = compile_ahead([partial(self._launch, at, warmup=True) for at in indices])
        else:
            ended = run_forked({str(at): partial(self._rehearse, at) for at in indices})
            errors = [ended[str(at)] for at in indices]
        self._failures |= {at: Finding("unsupported", None, e) for at, e in zip(indices, errors, strict=True) if e}
        return [at for at in indices if at not in self._failures]

    def _rehearse(self, at: int) -> None:
        """In a fork, since under the interpreter a wild address ends the process."""
        torch.set_num_threads(1)  # the parent's pool of threads is not there
        self._operands.reset()
        self._run(at)

    def _vote(self, at: int) -> str:
        return self._checker.vote(self._instances[at].name, partial(self._run, at))

    def _check(self, at: int) -> str:
        return self._checker.check(partial(self._run, at))

    def _passing(self, indices: Sequence[int], test: Callable[[int], str]) -> list[int]:
        for at in indices:
            if at in self._failures:
                continue
            try:
                if fault := test(at):
                    self._failures[at] = Finding("wrong", None, fault)
            except torch.OutOfMemoryError:
                raise
            except Exception as error:
                self._failures[at] = Finding("unsupported", None, describe(error))
                self._blame_if_faulted(at)
            if at in self._failures:
                self._times_us.pop(at, None)
        return [at for at in indices if at not in self._failures]

    def _blame_if_faulted(self, at: int) -> None:
        try:
            self._synchronize()
        except RuntimeError as error:
            cause = str(error).partition("\n")[0]
            self._failures[at] = Finding("crashed", None, cause)
            raise DeviceFault(
                f"{self._instances[at].name} faulted the GPU, which ends this process's use of it: {cause}. "
                "It is left out from now on, so start the program again"
            ) from error

    def _time(self, indices: Sequence[int], rounds: int) -> dict[int, float]:
        # Each round starts one later, so that none always follows the same rival.
        order = [indices[(turn + at) % len(indices)] for turn in range(rounds) for at in range(len(indices))]
        samples_us: dict[int, list[float]] = {at: [] for at in indices}
        self._operands.reset()
        launches = [Launch(partial(self._restore, at), partial(self._finish, at)) for at in order]
        for at, time_us in zip(order, self._clock(launches), strict=True):
            samples_us[at].append(time_us)
        return {at: median(samples) for at, samples in samples_us.items()}

    def _restore(self, at: int) -> None:
        for buffer in self._checker.updated:
            buffer.working.copy_(buffer.original)
        self._prepare(at)

    def _run(self, at: int) -> None:
        """With no `post_hook`, whose job is to undo the results."""
        self._prepare(at)
        self._launch(at)

    def _prepare(self, at: int) -> None:
        if self._tuner.user_defined_pre_hook:
            self._tuner.pre_hook(self._arguments(at))
        else:
            for name in self._tuner.reset_to_zero:
                self._operands.arguments[name].zero_()

    def _finish(self, at: int) -> None:
        self._launch(at)
        if self._tuner.user_defined_post_hook:
            self._tuner.post_hook(self._arguments(at), exception=None)

    def _launch(self, at: int, *, warmup: bool = False) -> None:
        arguments = self._arguments(at)
        if hook := self._configs[at].pre_hook:
            hook(arguments)
        self._tuner.fn.run(**arguments | {"warmup": warmup})

    def _arguments(self, at: int) -> dict[str, Any]:
        return {**self._operands.arguments, **self._configs[at].all_kwargs()}

    def _synchronize(self) -> None:
        if self._on_gpu:
            torch.cuda.synchronize()
