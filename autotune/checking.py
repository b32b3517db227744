"""What a right configuration leaves in the buffers, and the check of a run against that."""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import product
from typing import Any

import torch

from ..kernels.errors import FieldError, TilepickError
from .operands import Buffer, Operands, tensor_of

Reference = Callable[[dict[str, Any]], Mapping[str, Any]]
State = dict[Buffer, torch.Tensor]  # the buffers that differ from the caller's
Run = Callable[[], None]

_WITNESSES = 3  # right configurations, which show what is written
_NEARBY = 64  # elements
_CHUNK = 1 << 24  # elements that are widened at a time
# The least rounding that is allowed for: that of TF32 where a kernel has a product, and of long sums in fp32 elsewhere.
_PRODUCT_ROUNDING, _SUM_ROUNDING, _DOUBLE_ROUNDING = 2.0**-10, 2.0**-16, 2.0**-40
_BF16_ROUNDING = 2.0**-8


class Disagreement(TilepickError):
    """No result has more configurations behind it than every other."""


@dataclass
class _Party:
    state: State
    members: dict[str, Run] = field(default_factory=dict)


class Checker:
    """Configurations vote, and `settle` fixes the expected results. Only then can `check` be called."""

    def __init__(
        self,
        operands: Operands,
        reference: Reference | None,
        tolerance: float | None,
        scratch: Collection[str],
        *,
        has_product: bool,
    ) -> None:
        self._operands = operands
        self._tolerance = tolerance
        self._checked = [buffer for buffer in operands.buffers if not set(buffer.names) <= set(scratch)]
        # A kernel may round to the type of any of its operands on the way, but widens 8-bit ones.
        floats = [_rounding(buffer.dtype) for buffer in operands.buffers if buffer.is_float]
        self._inner_rounding = min(max(floats, default=0), _BF16_ROUNDING)
        self._least_rounding = _PRODUCT_ROUNDING if has_product else _SUM_ROUNDING
        self._given = self._run_reference(reference) if reference else {}
        self._parties: list[_Party] = []
        self._expected: State = {}
        self._poisoned: State = {}  # masks of the elements that are written and not read
        self.updated: list[Buffer] = []  # those that a run both reads and writes
        self.settled = False

    @property
    def disputed(self) -> bool:
        return len(self._parties) > 1

    @property
    def blind(self) -> bool:
        """Whether the kernel writes none of the tensors that it is given."""
        return self.settled and not (self._expected or self._poisoned or self.updated)

    def vote(self, name: str, run: Run) -> str:
        """Why the configuration has no vote, if the reference or the guard bands show it wrong."""
        self._operands.reset()
        run()
        if fault := self._overrun() or self._fault(self._given, self._given.keys()):
            return fault
        party = next((party for party in self._parties if not self._fault(party.state, self._checked)), None)
        if party is None:
            changed = [buffer for buffer in self._checked if not torch.equal(buffer.working, buffer.original)]
            self._parties.append(party := _Party({buffer: buffer.working.clone() for buffer in changed} | self._given))
        party.members[name] = run
        return ""

    def settle(self) -> None:
        """Does nothing while no configuration has voted. Raises Disagreement."""
        if not self._parties:
            return
        winner, *others = sorted(self._parties, key=lambda party: -len(party.members))
        if others and len(others[0].members) == len(winner.members):
            (one, run), other = next(iter(others[0].members.items())), next(iter(winner.members))
            self._operands.reset()
            run()
            raise Disagreement(
                f"its configurations disagree, and no result has most of them. Under {one}, "
                f"{self._fault(winner.state, self._checked)}, as under {other}. "
                "Give reference=, or name in scratch= a tensor that may differ, or raise tolerance="
            )
        self._expected, self._parties = winner.state, []
        runs = list(winner.members.values())
        for buffer, written in self._written(runs).items():
            self._poisoned[buffer] = written
            # An integer may be an index or a lock, and a float that is read before it is written spoils the results.
            if not buffer.is_float or all(map(self.check, runs)):
                del self._poisoned[buffer]
                self.updated.append(buffer)
        self.updated += [buffer for buffer in self._operands.buffers if buffer not in self._checked]
        self.settled = True

    def check(self, run: Run) -> str:
        """What is wrong with a run, or nothing."""
        self._operands.reset()
        for buffer, written in self._poisoned.items():
            buffer.working.masked_fill_(written, _poison(buffer))
        run()
        return self._overrun() or self._fault(self._expected, self._checked)

    def _written(self, runs: Sequence[Run]) -> State:
        """The elements that any of these runs writes.

        The caller's output may hold the right results already, from an earlier call. So each buffer of floats in turn
        starts with its last bits flipped.
        """
        masks = {buffer: state != buffer.original for buffer, state in self._expected.items()}
        for buffer, run in product([each for each in self._checked if each.is_float], runs[:_WITNESSES]):
            self._operands.reset()
            buffer.working ^= 1
            run()
            if (changed := (buffer.working ^ 1) != buffer.original).any():
                masks[buffer] = masks[buffer] | changed if buffer in masks else changed
        return masks

    def _run_reference(self, reference: Reference) -> State:
        operands = self._operands
        operands.reset()
        results = reference(dict(operands.arguments))
        owners = {name: buffer for buffer in operands.buffers for name in buffer.names}
        if not isinstance(results, Mapping) or not results or not results.keys() <= owners.keys():
            raise FieldError("reference", f"must return a dictionary of results by name, out of {', '.join(owners)}")
        values = {name: torch.as_tensor(value).detach().clone() for name, value in results.items()}
        operands.reset()
        for name, value in values.items():
            output = tensor_of(operands.arguments[name])
            if value.squeeze().shape != output.squeeze().shape:
                raise FieldError("reference", f"gives {name} the shape {[*value.shape]}, not {[*output.shape]}")
            output.copy_(value.reshape(output.shape))
        return {owners[name]: owners[name].working.clone() for name in values}

    def _overrun(self) -> str:
        return next((f"wrote outside {buffer.names[0]}" for buffer in self._operands.buffers if buffer.overrun()), "")

    def _fault(self, state: State, buffers: Collection[Buffer]) -> str:
        for buffer in buffers:
            expected = state.get(buffer, buffer.original)
            if torch.equal(buffer.working, expected):
                continue
            for start in range(0, len(expected), _CHUNK):
                got, wanted = (each[start : start + _CHUNK].view(buffer.dtype) for each in (buffer.working, expected))
                if (wrong := ~self._close(buffer, got, wanted)).any():
                    at = int(wrong.byte().argmax())
                    place = f"element {start + at} of {buffer.names[0]}"
                    return f"{place} is {got[at].item():.7g}, not {wanted[at].item():.7g}"
        return ""

    def _close(self, buffer: Buffer, got: torch.Tensor, wanted: torch.Tensor) -> torch.Tensor:
        if not buffer.is_float:
            # Floats that are quantised may round either way.
            slack = buffer.dtype == torch.int8 and self._inner_rounding > 0
            return (got.short() - wanted.short()).abs() <= 1 if slack else got == wanted
        double = buffer.dtype == torch.float64
        got, wanted = (each if double else each.float() for each in (got, wanted))
        inner = max(self._inner_rounding, _DOUBLE_ROUNDING if double else self._least_rounding)
        share = 2 * inner if self._tolerance is None else self._tolerance
        # A result that is small by cancellation has errors as large as its neighbours'.
        sizes = wanted.abs().nan_to_num(0, 0)
        rows = torch.nn.functional.pad(sizes, (0, -len(sizes) % _NEARBY)).view(-1, _NEARBY)
        nearby = rows.amax(1).repeat_interleave(_NEARBY)[: len(sizes)]
        last_place = 2 * _rounding(buffer.dtype) * sizes.clamp(min=torch.finfo(buffer.dtype).smallest_normal)
        return ((got - wanted).abs() <= last_place + share * nearby) | (got == wanted) | (got.isnan() & wanted.isnan())


def _rounding(dtype: torch.dtype) -> float:
    return float(torch.finfo(dtype).eps) / 2


def _poison(buffer: Buffer) -> int:
    """NaN, as the integer that the buffer holds."""
    return int(torch.tensor(torch.nan).to(buffer.dtype).view(buffer.working.dtype))
