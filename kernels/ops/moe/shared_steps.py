"""The launches around the two products, for every family that sorts; see sort.hpp and sum.hpp."""

from collections.abc import Mapping
from dataclasses import dataclass

from ...arithmetic import maximum, minimum
from ...families.quantise_rows import HEADER as QUANTISE_HEADER
from ...families.quantise_rows import quantise_members, quantise_step, row_threads, scale_arguments
from ...families.rowwise import MAX_RUNS
from ...instance import Trait
from ...launch import Argument, Pointer, Step, ceil_div, reciprocal
from ...targets import Target
from .problem import Moe
from .routing import routing_arguments, routing_members

HEADERS = ("ops/moe/sort.hpp", QUANTISE_HEADER, "ops/moe/sum.hpp")

ONE_BLOCK_TOKENS = 256

_SORT_SHARED_BYTES = 41216
_MOST_CHUNKS = 128  # every block of the second launch reads the counts of all
_LEAST_CHUNK_TOKENS = 8
_RUN = 8  # columns that a thread sums

Arrays = Mapping[str, Pointer]


@dataclass(frozen=True)
class SharedSteps:
    """A kernel adds `HEADERS`, `members` and `arrays` to its own, and gives the steps the arrays' places."""

    spec: Moe
    target: Target
    tile_rows: int
    one_block: bool  # routes and sorts in one launch of one block, and not in two of many

    @property
    def _on_host(self) -> bool:
        return self.target.platform == "host"

    @property
    def _sort_threads(self) -> int:
        return 1 if self._on_host else 1024

    @property
    def _row_runs(self) -> int:
        return 4096 if self._on_host else row_threads(self.target)

    def members(self) -> dict[str, Trait]:
        own = {"tile_rows": self.tile_rows, "sort_threads": self._sort_threads, "row_runs": self._row_runs}
        quantising = quantise_members(self.target, self.spec.dtype, self.spec.weight_dtype)
        return {**routing_members(self.spec, self.target), **quantising, **own}

    def limit(self, problem: Moe) -> str | None:
        if self.one_block and problem.tokens > ONE_BLOCK_TOKENS:
            return f"it sorts in one block, which takes {ONE_BLOCK_TOKENS} tokens at most"
        if maximum(problem.tokens * problem.hidden, problem.pairs * problem.intermediate) // _RUN > MAX_RUNS:
            return "it counts its threads in 31 bits"
        return None

    def row_tiles(self, problem: Moe) -> int:
        """The most that any routing gives."""
        return minimum(problem.pairs, (problem.pairs + problem.local * (self.tile_rows - 1)) // self.tile_rows)

    def _chunk_tokens(self, problem: Moe) -> int:
        return (
            problem.tokens if self.one_block else maximum(ceil_div(problem.tokens, _MOST_CHUNKS), _LEAST_CHUNK_TOKENS)
        )

    def arrays(self, problem: Moe) -> dict[str, int]:
        """The bytes of what the sort writes; see SortInputs."""
        by_pair = dict.fromkeys(("pair_experts", "pair_weights", "pair_rows", "row_tokens"), 4 * problem.pairs)
        return by_pair | {
            "expert_rows": 4 * (problem.local + 1),
            "row_tiles": 16 * self.row_tiles(problem),
            "row_tile_count": 4,
            "chunk_counts": 0 if self.one_block else 4 * _MOST_CHUNKS * problem.local,
        }

    def sort(self, problem: Moe, at: Arrays, beside: Step | None = None) -> list[Step]:
        """`beside` is a launch that needs nothing of the sort, and overlaps it."""
        chunk_tokens = self._chunk_tokens(problem)
        chunks = 1 if self.one_block else ceil_div(problem.tokens, chunk_tokens)
        arguments = routing_arguments(problem) | {name: at[name] for name in self.arrays(problem)}
        arguments |= {"chunk_tokens": chunk_tokens, "chunks": chunks}
        entries = ["moe_sort"] if self.one_block else ["moe_count", "moe_place"]
        steps = [beside] if beside else []
        for entry in entries:
            own = arguments | {"runs_beside": int(steps == [beside])}
            steps.append(self._step(entry, chunks, self._sort_threads, own, _SORT_SHARED_BYTES))
        return steps

    def quantise(self, source: Pointer, rows: int, columns: int, values: Pointer, scales: Pointer) -> Step:
        """Rows of x's type to fp8."""
        return quantise_step(self.target, source, rows, columns, values, scale_arguments(scales, rows, columns))

    def gather(self, problem: Moe, at: Arrays, values: Pointer, scales: Pointer) -> Step:
        """The same from each token of x to the rows of its pairs, for a product that cannot gather."""
        more = scale_arguments(scales, problem.pairs, problem.hidden)
        more |= {"places": at["pair_rows"], "copies": problem.top_k}
        return quantise_step(self.target, Pointer("x"), problem.tokens, problem.hidden, values, more)

    def sum(self, problem: Moe, at: Arrays, expert_outputs: Pointer) -> Step:
        runs = problem.hidden // _RUN
        arguments: dict[str, Argument] = {name: at[name] for name in ("pair_rows", "pair_weights")}
        arguments |= {"expert_outputs": expert_outputs, "y": Pointer("y"), "tokens": problem.tokens}
        arguments |= {"top_k": problem.top_k, "runs": runs, "by_runs": reciprocal(runs)}
        return self._step(
            "moe_sum", ceil_div(problem.tokens * runs, self._row_runs), row_threads(self.target), arguments
        )

    def _step(
        self, entry: str, blocks: int, threads: int, arguments: Mapping[str, Argument], shared_bytes: int = 0
    ) -> Step:
        return Step(entry, (blocks, 1, 1), threads, arguments, shared_bytes, overlap="wgmma" in self.target.features)
