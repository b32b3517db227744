"""What the operations' reference kernels have in common; see reference.hpp."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, ClassVar

from ..instance import Trait
from ..kernel import Kernel
from ..launch import Argument, Pointer, Step, ceil_div

PATCH_SIDE = 8


def patches(rows: int, columns: int) -> int:
    """How many calls of `reference_patch` cover a matrix."""
    return ceil_div(rows, PATCH_SIDE) * ceil_div(columns, PATCH_SIDE)


@dataclass(frozen=True, kw_only=True)
class Reference(Kernel):
    family: ClassVar[str] = "reference"

    @property
    def threads(self) -> int:
        return 1 if self.target.platform == "host" else 64

    def members(self) -> Mapping[str, Trait]:
        return {"threads": self.threads}

    def step(self, entry: str, problem: Any, work_items: int, sizes: Mapping[str, Argument]) -> Step:
        """One thread a work item. The arguments are the sizes, each input, each `X_expected`, and `exact`."""
        names = [f"{t.name}_expected" if t.role == "output" else t.name for t in problem.tensors()]
        pointers = {name: Pointer(name) for name in [*names, "exact"]}
        return Step(entry, (ceil_div(work_items, self.threads), 1, 1), self.threads, {**sizes, **pointers})
