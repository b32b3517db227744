"""One set of operands on the device, with its expected results, and the check of a run against it."""

from array import array
from collections.abc import Sequence
from dataclasses import dataclass
from math import sqrt

from ..kernels.dtypes import DTYPES
from ..kernels.kernel import Kernel
from ..kernels.launch import WORKSPACE, round_up
from ..kernels.problem import Problem
from ..kernels.runtimes.base import Launch
from ..kernels.support import LINE_BYTES, REPORT, Draw, Report
from ..kernels.tensor import Tensor
from .memory import Memory

GUARD_BYTES = 16384
EXPECTED_BYTES = 8  # an element: value and tolerance

# NaN in each float type, so an over-read that is used spoils the result. Outputs get a NaN of their own,
# which no arithmetic on the others produces.
_PADDING = {"fp8_fnuz": 0x80808080, "int8": 0x7F7F7F7F}
_NAN = 0xFFFFFFFF
POISON = 0x7FA57FA5

_INDEX_SEEDS = 4
# bf16 holds every integer up to 256, so sums of this spread mostly show an error of one.
_VISIBLE_SPREAD = 128


@dataclass(frozen=True, slots=True)
class Recipe:
    exact: bool  # inputs are -1, 0 or 1, and only the output's rounding is allowed
    index_seed: int = 0
    density: float = 1.0
    variant: int = 0


def recipes(problem: Problem) -> list[Recipe]:
    """The first is random data at the typical load, which is also what gets timed."""
    # Dense signs, because a zero hides the term that it multiplies.
    found = [Recipe(exact=False), Recipe(exact=True)]
    tensors = problem.tensors()
    if any(tensor.role == "index" for tensor in tensors):
        found += [Recipe(exact=seed % 2 == 1, index_seed=seed) for seed in range(1, _INDEX_SEEDS + 1)]
    # With few outputs and a long sum, every one of them may be too large to show a dropped term.
    density = min(1.0, _VISIBLE_SPREAD / sqrt(problem.extents.k))
    if density * sum(tensor.elements for tensor in tensors if tensor.role == "output") < 16:
        found += [Recipe(exact=True, variant=1), Recipe(exact=True, variant=2)]
        found += [Recipe(exact=True, density=density, variant=3)]
    return found


@dataclass(frozen=True, slots=True)
class Region:
    """A tensor between its guard bands."""

    tensor: Tensor
    lead_bytes: int
    size_bytes: int

    @classmethod
    def around(cls, tensor: Tensor, alignment_bytes: int, guard_bytes: int) -> "Region":
        # Below 16 the pointer is a multiple of the alignment and of nothing larger.
        lead_bytes = guard_bytes + max(alignment_bytes, DTYPES[tensor.dtype].bytes) % LINE_BYTES
        return cls(tensor, lead_bytes, round_up(lead_bytes + tensor.span_bytes + guard_bytes, LINE_BYTES))

    @property
    def word(self) -> int:
        if self.tensor.role != "output":
            return _PADDING.get(self.tensor.dtype, _NAN)
        return POISON if DTYPES[self.tensor.dtype].bits > 8 else _PADDING.get(self.tensor.dtype, _NAN)


def trial_bytes(regions: Sequence[Region]) -> int:
    outputs = sum(region.tensor.elements for region in regions if region.tensor.role == "output")
    return sum(region.size_bytes for region in regions) + EXPECTED_BYTES * outputs


@dataclass(frozen=True, slots=True)
class Finding:
    error: float  # the worst element's, as a share of its tolerance
    fault: str = ""
    damaged: bool = False  # the operands have to be filled again


class Trial:
    def __init__(
        self, memory: Memory, problem: Problem, reference: Kernel, regions: Sequence[Region], recipe: Recipe
    ) -> None:
        self.recipe = recipe
        self.regions = regions
        self.bases = [memory.allocate(region.size_bytes) for region in regions]
        self.addresses = {r.tensor.name: base + r.lead_bytes for r, base in zip(regions, self.bases, strict=True)}
        self._memory = memory
        self._outputs = [at for at, region in enumerate(regions) if region.tensor.role == "output"]
        sizes = {at: round_up(EXPECTED_BYTES * regions[at].tensor.elements, LINE_BYTES) for at in self._outputs}
        self._expected = {at: (memory.allocate(size_bytes), size_bytes) for at, size_bytes in sizes.items()}
        # A report a tensor, one an expected buffer, and the reference's flag.
        self._slots = len(regions) + len(self._outputs)
        self._reports = memory.allocate((self._slots + 1) * REPORT.size)
        self._clear = memory.bind(memory.support.paint(self._slots * REPORT.size, 0), data=self._reports)
        self._compares = [self._bind_compare(at) for at in self._outputs]
        buffers = [*zip(self.bases, (region.size_bytes for region in regions), strict=True), *self._expected.values()]
        self._checksums = [
            memory.bind(memory.support.checksum(size_bytes), data=address, report=self._report(slot))
            for slot, (address, size_bytes) in enumerate(buffers)
        ]
        named = {f"{regions[at].tensor.name}_expected": address for at, (address, _) in self._expected.items()}
        named["exact"] = self._report(self._slots)
        if scratch_bytes := reference.workspace(problem):
            named[WORKSPACE] = memory.allocate(scratch_bytes)
        runtime = memory.runtime
        steps = reference.steps(problem, runtime.device)
        self._reference = runtime.bind(runtime.cache.get(reference.program), steps, self.addresses | named)
        self._pristine = self._build()

    def rebuild(self) -> bool:
        """Fill the operands and run the reference again. False if the device now computes something else."""
        return self._build() == self._pristine

    def inspect(self, slack: float = 0.0) -> Finding:
        """Check the outputs of a run and what lies around them, and poison them for the next.

        `slack` is a share of the largest expected value, which is added to every tolerance.
        """
        self._clear()
        compares = self._compares
        if slack:
            compares = [self._bind_compare(at, slack * self._peaks[at] or 1e-30) for at in self._outputs]
        for launch in (*compares, *self._checksums[: len(self.regions)]):
            launch()
        reports = self._memory.read_reports(self._reports, len(self.regions))
        faults = [self._describe(self.regions[at].tensor, reports[at]) for at in self._outputs if reports[at].wrong]
        damage = [
            f"wrote outside {r.tensor.name}" if r.tensor.role == "output" else f"changed the input {r.tensor.name}"
            for r, report, pristine in zip(self.regions, reports, self._pristine, strict=False)
            if report.checksum != pristine
        ]
        return Finding(max(report.worst for report in reports), "; ".join(damage + faults), bool(damage))

    def _build(self) -> list[int]:
        memory, recipe = self._memory, self.recipe
        for at, (region, base) in enumerate(zip(self.regions, self.bases, strict=True)):
            memory.paint(base, region.size_bytes, region.word)
            self._fill(region.tensor, seed=at + 64 * (recipe.index_seed + 64 * recipe.variant))
        for address, size_bytes in self._expected.values():
            memory.paint(address, size_bytes, POISON)
        memory.paint(self._report(self._slots), LINE_BYTES, int(recipe.exact))
        # Comparing the poison finds the largest expected values.
        for launch in (*self._reference, self._clear, *self._compares, *self._checksums):
            launch()
        reports = memory.read_reports(self._reports, self._slots)
        self._peaks = [report.peak for report in reports]
        return [report.checksum for report in reports]

    def _fill(self, tensor: Tensor, seed: int) -> None:
        memory, recipe, address = self._memory, self.recipe, self.addresses[tensor.name]
        if tensor.contents is not None:
            memory.runtime.write(address, array("i", tensor.contents(recipe.index_seed)).tobytes())
        elif tensor.role != "output":
            draws = (Draw.NEAR_ONE, Draw.POWERS_OF_TWO) if tensor.role == "scale" else (Draw.UNIFORM, Draw.SIGNS)
            memory.bind(memory.support.fill(tensor, draws[recipe.exact], seed, recipe.density), data=address)()

    def _report(self, slot: int) -> int:
        return self._reports + slot * REPORT.size

    def _bind_compare(self, at: int, slack: float = 0.0) -> Launch:
        region = self.regions[at]
        step = self._memory.support.compare(region.tensor, region.word, slack)
        address = self.addresses[region.tensor.name]
        return self._memory.bind(step, data=address, expected=self._expected[at][0], report=self._report(at))

    def _describe(self, tensor: Tensor, report: Report) -> str:
        index, rest = [], report.example
        for size in reversed(tensor.shape):
            rest, position = divmod(rest, size)
            index.append(position)
        wanted = "left untouched" if report.tolerance < 0 else f"{report.value:.7g} +- {report.tolerance:.2g}"
        data = "exact" if self.recipe.exact else "random"
        seed = f", index seed {self.recipe.index_seed}" if self.recipe.index_seed else ""
        return (
            f"{report.wrong} of {tensor.elements} elements wrong on {data} data{seed}: "
            f"{tensor.name}{index[::-1]} is {report.got:.7g}, not {wanted}"
        )
