"""Which probes a candidate has to pass before it is timed, or trusted with sizes that it has not run.

An operation's own probes are where its author expects trouble. To those come probes that are drawn for the candidate:
long sizes that are as ragged as it accepts, and one wide enough that its blocks have to take several tiles each.
Candidates with the same limits draw the same probes, so they share the operands and the reference's results.
"""

from collections.abc import Iterator, Sequence
from functools import cache, partial
from math import prod
from typing import NamedTuple

from ..kernels.device import Device
from ..kernels.instance import OWN_LIBRARY
from ..kernels.kernel import Kernel
from ..kernels.launch import grain
from ..kernels.problem import Problem
from ..kernels.provider import Candidate
from .errors import NotEnoughMemory
from .probe_sizes import Accepts, bulk, fitted, more_ragged, ragged, sizes, widened, without_strides
from .providers.own import KernelCandidate
from .recipes import Rigour
from .supervisor import Supervisor
from .verify import Verdict

# Three tiles of 128 x 256 for each compute unit, so that each of two consumers that take turns has a second.
_RESULTS_PER_UNIT = 3 * 128 * 256
_SEVERAL_TILES = 6 * _RESULTS_PER_UNIT  # more than one of 256 x 256 each way, in each of three batches
_STARTS = 3  # of the operation's probes, from which a wide one is tried
_KEPT_WIDE = 6  # on a large GPU each takes over 100 MiB
_LONG = 16  # sizes from here on have to be probed ragged
_TRIVIAL_ELEMENTS = 1024


class Probe(NamedTuple):
    problem: Problem
    rigour: Rigour


class Probed(NamedTuple):
    probe: Problem
    verdict: Verdict

    @property
    def failed(self) -> bool:
        return self.verdict.outcome not in ("ok", "unsupported")


def draw_probes(problem: Problem, device: Device, candidate: Candidate, accepts: Accepts | None = None) -> list[Probe]:
    """For a candidate of this problem's specialisation. The small ones come first, as their faults are easy to read."""
    accepts = cache(accepts or partial(supports, candidate))
    small = _given(problem, accepts, own=candidate.instance.library == OWN_LIBRARY)
    if not small:
        return []
    wide = _widest(small, accepts)
    if (results := device.units * _RESULTS_PER_UNIT) > _SEVERAL_TILES:
        wider = widened(wide, results, accepts)
        if not (isinstance(candidate, KernelCandidate) and _grid_follows(candidate.kernel, device, wide, wider)):
            wide = wider
    rigours = dict.fromkeys(small, Rigour.EXTREME)
    rigours |= {probe: Rigour.EXACT for probe in _long_and_ragged(small, wide, accepts) if probe not in rigours}
    rigours.setdefault(wide, Rigour.RANDOM)
    return [Probe(*each) for each in rigours.items()]


def _given(problem: Problem, accepts: Accepts, *, own: bool) -> list[Problem]:
    """The operation's probes. They were written for its own kernels; another's gets the nearest that it accepts."""
    # Providers often leave strides to `Provider.candidates`, and so never meet them unless the problem has them.
    strided = own or without_strides(problem) != problem
    given = [probe if strided else without_strides(probe) for probe in problem.probes()]
    accepted = list(filter(accepts, given))
    if own and not all(map(_is_trivial, accepted)):
        return accepted
    start = next(filter(accepts, [problem, *accepted]), None)
    return [probe if accepts(probe) else fitted(probe, start, accepts) for probe in given] if start else []


def _is_trivial(probe: Problem) -> bool:
    return bulk(probe).read < _TRIVIAL_ELEMENTS


def _widest(probes: Sequence[Problem], accepts: Accepts) -> Problem:
    widths = []
    for probe in [probe for probe in probes if not _is_trivial(probe)][:_STARTS] or probes[:1]:
        widths.append(widened(probe, _SEVERAL_TILES, accepts))
        if bulk(widths[-1]).written >= 0.9 * _SEVERAL_TILES:
            break
    return max(widths, key=lambda probe: bulk(probe).written)


def _grid_follows(kernel: Kernel, device: Device, narrow: Problem, wide: Problem) -> bool:
    """Whether a wider problem just gets more blocks. If so, none takes a second tile, and the narrow one will do."""
    growth = bulk(wide).written / bulk(narrow).written
    blocks = [[prod(step.grid) for step in kernel.steps(problem, device)] for problem in (narrow, wide)]
    return all(after > 0.5 * growth * before and after > before for before, after in zip(*blocks, strict=False))


def _long_and_ragged(probes: Sequence[Problem], wide: Problem, accepts: Accepts) -> list[Problem]:
    """What has to be added, so that each size is met both long and as ragged as is accepted."""
    added: list[Problem] = []
    names = [name for probe in probes for name in sizes(probe) if name in probe.fields and name not in probe.implied]
    for name in dict.fromkeys(names):
        longest = max(probes, key=lambda probe: getattr(probe, name) or 0)
        if (length := getattr(longest, name)) >= _LONG and (finest := more_ragged(longest, name, accepts)):
            met = [size for probe in (*probes, wide, *added) if 2 * (size := getattr(probe, name) or 0) >= length]
            if min(map(grain, met)) > grain(getattr(finest, name)):
                added.append(ragged(finest, accepts))
    return added


class Prober:
    """Probes the candidates of one problem."""

    def __init__(self, supervisor: Supervisor, problem: Problem) -> None:
        self._supervisor = supervisor
        self._problem = problem
        self._drawn: dict[Problem, None] = {}  # the probes on the device, the last used last

    def keep(self) -> None:
        """Free the operands of everything but the operation's probes, which the next problem is likely to share."""
        self._drawn.clear()
        self._supervisor.keep(self._problem.probes())

    def run(self, candidate: Candidate) -> Sequence[Probed] | None:
        """The candidate's verdicts, up to the first failure. None if memory ran out, which is no verdict."""
        results: dict[Problem, Probed] = {}
        for accepts in self._guesses(candidate):
            probes = draw_probes(self._problem, self._supervisor.local.device, candidate, accepts)
            for probe, rigour in probes:
                if probe not in results:
                    if (verdict := self._verify(probe, candidate, rigour)) is None:
                        return None
                    results[probe] = Probed(probe, verdict)
                    if results[probe].failed:
                        return list(results.values())
            if all(results[probe].verdict.outcome == "ok" for probe, _ in probes):
                break
        return list(results.values())

    def _verify(self, probe: Problem, candidate: Candidate, rigour: Rigour) -> Verdict | None:
        self._drawn.pop(probe, None)
        self._drawn[probe] = None
        wide = [each for each in self._drawn if bulk(each).written > 2 * _SEVERAL_TILES]
        if len(wide) > _KEPT_WIDE:
            del self._drawn[wide[0]]
            self._supervisor.keep([self._problem, *self._problem.probes(), *self._drawn])
        try:
            return self._supervisor.verify(probe, candidate, rigour)
        except NotEnoughMemory:
            return None

    def _guesses(self, candidate: Candidate) -> Iterator[Accepts]:
        """What the candidate accepts. One that refuses only once it runs gets sizes ever more like the problem's."""
        yield partial(supports, candidate)
        for coarsest in (1, 16, 128):
            yield partial(_supports_alike, candidate, self._problem, coarsest)


def supports(candidate: Candidate, probe: Problem) -> bool:
    try:
        return candidate.supports(probe)
    except Exception:  # a provider's code, on sizes that its author did not foresee
        return False


def _supports_alike(candidate: Candidate, problem: Problem, coarsest: int, probe: Problem) -> bool:
    """Also: it sets no field that the problem leaves out, and its sizes are as aligned, up to `coarsest`."""
    aligned = all(
        (getattr(probe, name) or 0) % min(grain(size), coarsest) == 0
        for name, size in sizes(problem).items()
        if size and name in problem.fields
    )
    return aligned and probe.fields.keys() <= problem.fields.keys() and supports(candidate, probe)
