"""Kernels written in register tiles, for work that is no matrix product; see schedulers/rows.hpp."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import ClassVar

from ..dtypes import DTYPES
from ..instance import Trait
from ..kernel import Kernel, trait
from ..launch import Argument, Step, ceil_div, reciprocal

MAX_RUNS = (1 << 31) - (1 << 16)  # that `each_run` can count


@dataclass(frozen=True, kw_only=True)
class Rowwise(Kernel):
    family: ClassVar[str] = "rowwise"

    warps: int = trait("w{}")
    width: int = trait("v{}")  # adjacent elements that a thread takes at once

    @property
    def threads(self) -> int:
        return self.warps * self.target.wave_size

    @property
    def _block_items(self) -> int:
        return 4096 if self.target.platform == "host" else self.threads

    def rules(self) -> Mapping[str, bool]:
        return {"a block on the host is one thread": self.target.platform != "host" or self.warps == 1}

    def headers(self) -> Sequence[str]:
        return ["schedulers/rows.hpp"]

    def members(self) -> Mapping[str, Trait]:
        sizes = {"lanes": self.target.wave_size, "threads": self.threads, "block_items": self._block_items}
        return {"T": str(DTYPES[self.spec.dtype].cpp), **sizes}

    def elementwise_step(self, entry: str, rows: int, columns: int, arguments: Mapping[str, Argument]) -> Step:
        """The launch of a kernel that uses `each_run`. `width` must divide the columns."""
        runs = columns // self.width
        counts = {"items": rows * runs, "runs": runs, "by_runs": reciprocal(runs)}
        return Step(entry, (ceil_div(rows * runs, self._block_items), 1, 1), self.threads, {**counts, **arguments})

    def row_step(self, entry: str, blocks: int, arguments: Mapping[str, Argument], across_waves: bool = True) -> Step:
        """The launch of a kernel that uses `BlockRow`. Only a reduction across waves needs shared memory."""
        return Step(entry, (blocks, 1, 1), self.threads, arguments, shared_bytes=8 * self.warps * across_waves)
