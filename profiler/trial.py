"""One set of operands on the device, with its expected results, and the check of a run against it."""

from collections.abc import Sequence
from dataclasses import dataclass
from math import inf

from ..kernels.arrays import to_bytes
from ..kernels.dtypes import DTYPES
from ..kernels.errors import TilepickError
from ..kernels.function_reference import FunctionReference
from ..kernels.kernel import Kernel
from ..kernels.launch import WORKSPACE, round_up
from ..kernels.problem import Problem
from ..kernels.runtimes.base import Launch, Work, in_order
from ..kernels.support import LINE_BYTES, REPORT, Draw, Report
from ..kernels.tensor import Tensor
from .expectations import expectations
from .memory import Memory
from .recipes import Recipe, infinite_offsets, may_be_zero, scale_factors

GUARD_BYTES = 16384
EXPECTED_BYTES = 8  # an element: value and tolerance

# A NaN for outputs of 16 and 32 bits, which no arithmetic on the NaN around the inputs produces.
POISON = 0x7FA57FA5

_NONZERO_SCALES = 7 / 8  # their share, where some are zero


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
        dtype = DTYPES[self.tensor.dtype]
        if self.tensor.role != "output":
            return dtype.padding_byte * 0x01010101
        return POISON if dtype.bits > 8 else dtype.poison_byte * 0x01010101


def trial_bytes(regions: Sequence[Region]) -> int:
    tensors = [region.tensor for region in regions]
    expected_bytes = sum(_expected_bytes(tensor) for tensor in tensors if tensor.written)
    original_bytes = sum(tensor.span_bytes for tensor in tensors if tensor.role == "updated")
    return sum(region.size_bytes for region in regions) + expected_bytes + original_bytes


def _expected_bytes(tensor: Tensor) -> int:
    return round_up(EXPECTED_BYTES * tensor.elements, LINE_BYTES)


@dataclass(frozen=True, slots=True)
class Finding:
    error: float  # the worst element's, as a share of its tolerance
    fault: str = ""
    damaged: bool = False  # the operands have to be filled again


class Trial:
    def __init__(
        self,
        memory: Memory,
        problem: Problem,
        reference: Kernel | FunctionReference,
        regions: Sequence[Region],
        recipe: Recipe,
        finite: "Trial | None" = None,
    ) -> None:
        """A recipe with infinities needs `finite`, the trial of the same data without them."""
        self.recipe = recipe
        self.regions = regions
        self.bases = [memory.allocate(region.size_bytes) for region in regions]
        self.addresses = {r.tensor.name: base + r.lead_bytes for r, base in zip(regions, self.bases, strict=True)}
        self.excused = 0.0  # the share of the results that are not held against a kernel
        self._memory = memory
        self._problem = problem
        self._tensors = [region.tensor for region in regions]
        self._finite = finite or self
        # Checking a tensor wipes it, so quantised values come before the scales that they are read by.
        self._written = sorted((t for t in self._tensors if t.written), key=lambda tensor: tensor.scales is None)
        self._expected = {tensor.name: memory.allocate(_expected_bytes(tensor)) for tensor in self._written}
        # What updated tensors hold before a run.
        self.originals = {t.name: memory.allocate(t.span_bytes) for t in self._written if t.role == "updated"}

        # A report a tensor, one an expected buffer, and the reference's flags.
        self._slot = {tensor.name: slot for slot, tensor in enumerate(self._tensors)}
        self._slots = len(regions) + len(self._written)
        self._reports = memory.allocate((self._slots + 1) * REPORT.size)
        self._clear = memory.bind(memory.support.paint(self._slots * REPORT.size, 0), data=self._reports)
        self._compares = [self._bind_compare(tensor) for tensor in self._written]
        buffers = [(base, region.size_bytes) for base, region in zip(self.bases, regions, strict=True)]
        buffers += [(self._expected[tensor.name], _expected_bytes(tensor)) for tensor in self._written]
        self._checksums = [
            memory.bind(memory.support.checksum(size_bytes), data=address, report=self._report(slot))
            for slot, (address, size_bytes) in enumerate(buffers)
        ]
        self._reference = (
            self._bind_kernel(reference) if isinstance(reference, Kernel) else self._bind_function(reference)
        )
        self._pristine = self._build()

    def rebuild(self) -> bool:
        """Fill the operands and run the reference again. False if the device now computes something else."""
        return self._build() == self._pristine

    def inspect(self, slack: float = 0.0) -> Finding:
        """Check the results of a run and what lies around them, and put all back as it was for the next.

        `slack` is a share of the largest expected value, which is added to every tolerance.
        """
        self._clear()
        compares = self._compares
        if slack:
            compares = [self._bind_compare(t, slack * self._peaks[self._slot[t.name]] or 1e-30) for t in self._written]
        for launch in (*compares, *self._checksums[: len(self.regions)]):
            launch()
        reports = self._memory.read_reports(self._reports, len(self.regions))
        faults = [
            self._describe(tensor, report)
            for tensor, report in zip(self._tensors, reports, strict=True)
            if report.wrong
        ]
        damage = [
            f"wrote outside {tensor.name}" if tensor.written else f"changed the input {tensor.name}"
            for tensor, report, pristine in zip(self._tensors, reports, self._pristine, strict=False)
            if report.checksum != pristine
        ]
        return Finding(max(report.worst for report in reports), "; ".join(damage + faults), bool(damage))

    def _bind_kernel(self, reference: Kernel) -> Work:
        runtime = self._memory.runtime
        named = {f"{name}_expected": address for name, address in self._expected.items()}
        named["exact"] = self._report(self._slots)
        code, steps = runtime.cache.get(reference.program), reference.steps(self._problem, runtime.device)

        def run() -> None:
            # Its workspace can be larger than the operands, so no trial keeps one.
            with Memory(runtime) as scratch:
                if scratch_bytes := reference.workspace(self._problem):
                    named[WORKSPACE] = scratch.allocate(scratch_bytes)
                in_order(runtime.bind(code, steps, self.addresses | named))()

        return run

    def _bind_function(self, reference: FunctionReference) -> Work:
        runtime = self._memory.runtime
        results: dict[str, bytes] = {}

        def write() -> None:
            # Worked out once: a library need not give the same bits twice, and that would be blamed on the device.
            if not results:
                results.update(
                    expectations(runtime, self._problem, reference, self.addresses, strict=not self._lenient)
                )
            for name, data in results.items():
                runtime.write(self._expected[name], data)

        return write

    @property
    def _lenient(self) -> bool:
        """Whether the data may take results out of range."""
        return bool(self.recipe.infinite or self.recipe.extreme)

    def _build(self) -> list[int]:
        memory, recipe = self._memory, self.recipe
        for at, (region, base) in enumerate(zip(self.regions, self.bases, strict=True)):
            memory.paint(base, region.size_bytes, region.word)
            self._fill(region.tensor, seed=at + 64 * (recipe.index_seed + 64 * recipe.variant))
        for tensor in self._written:
            memory.paint(self._expected[tensor.name], _expected_bytes(tensor), POISON)
            if tensor.role == "updated":
                memory.runtime.copy(self.originals[tensor.name], self.addresses[tensor.name], tensor.span_bytes)
        for line, flag in enumerate((recipe.exact, bool(recipe.infinite))):
            memory.paint(self._report(self._slots) + line * LINE_BYTES, LINE_BYTES, int(flag))
        self._reference()
        if self._lenient:
            self._excuse()
        # Comparing the poison finds the largest expected values.
        for launch in (self._clear, *self._compares, *self._checksums):
            launch()
        reports = memory.read_reports(self._reports, self._slots)
        self._peaks = [report.peak for report in reports]
        return [report.checksum for report in reports]

    def _fill(self, tensor: Tensor, seed: int) -> None:
        memory, recipe, address = self._memory, self.recipe, self.addresses[tensor.name]
        if tensor.role == "output":
            return
        if tensor.contents is not None:
            data = to_bytes(tensor.contents(recipe.index_seed), tensor.dtype)
            if len(data) > tensor.span_bytes:
                raise TilepickError(f"the contents of {tensor.name} are longer than its {tensor.span} elements")
            memory.runtime.write(address, data)
        elif tensor.role == "scale":
            density = _NONZERO_SCALES if recipe.extreme < 0 and may_be_zero(self._tensors, tensor) else 1.0
            factor = scale_factors(self._tensors, recipe.extreme)[tensor.name] * tensor.magnitude
            draw = Draw.POWERS_OF_TWO if recipe.exact else Draw.NEAR_ONE
            memory.bind(memory.support.fill(tensor, draw, seed, density, factor), data=address)()
        else:
            draw = Draw.SIGNS if recipe.exact else Draw.UNIFORM
            memory.bind(memory.support.fill(tensor, draw, seed, recipe.density, tensor.magnitude), data=address)()
        if tensor.name in recipe.infinite:
            infinity = to_bytes([inf], tensor.dtype)
            for offset in infinite_offsets(tensor):
                memory.runtime.write(address + offset * len(infinity), infinity)

    def _excuse(self) -> None:
        """Hold no result against a kernel that is out of its type's range, or that an infinity has a part in."""
        memory = self._memory
        self._clear()
        for tensor in self._written:
            data, source = self._expected[tensor.name], self._finite._expected[tensor.name]
            memory.bind(memory.support.excuse(tensor), data=data, source=source, report=self._reports)()
        self.excused = memory.read_reports(self._reports, 1)[0].wrong / sum(t.elements for t in self._written)

    def _report(self, slot: int) -> int:
        return self._reports + slot * REPORT.size

    def _bind_compare(self, tensor: Tensor, slack: float = 0.0) -> Launch:
        slot = self._slot[tensor.name]
        scales = self._tensors[self._slot[tensor.scales.name]] if tensor.scales else None
        step = self._memory.support.compare(tensor, self.regions[slot].word, slack, scales.dtype if scales else "fp32")
        return self._memory.bind(
            step,
            data=self.addresses[tensor.name],
            expected=self._expected[tensor.name],
            report=self._report(slot),
            source=self.originals.get(tensor.name, 0),
            scales=self.addresses[scales.name] if scales else 0,
            scales_expected=self._expected.get(scales.name, 0) if scales else 0,
        )

    def _describe(self, tensor: Tensor, report: Report) -> str:
        index, rest = [], report.example
        for size in reversed(tensor.shape):
            rest, position = divmod(rest, size)
            index.append(position)
        wanted = "left untouched" if report.tolerance < 0 else f"{report.value:.7g} +- {report.tolerance:.2g}"
        return (
            f"{report.wrong} of {tensor.elements} elements wrong on {self.recipe.description}: "
            f"{tensor.name}{index[::-1]} is {report.got:.7g}{' once scaled' if tensor.scales else ''}, not {wanted}"
        )
