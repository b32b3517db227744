"""What the operations' reference kernels have in common; see reference.hpp."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, ClassVar

from ..dtypes import DTYPES
from ..instance import Trait
from ..kernel import Kernel
from ..launch import Argument, Pointer, Step, ceil_div
from ..quantisation import Quantisation

PATCH_SIDE = 8

# The range of random values, where it is not -1 to 1.
_DRAWN = {"int8": (-128, 127), "uint8": (0, 255), "int4": (-8, 7), "uint4": (0, 15), "fp4": (-6, 6)}


def patches(rows: int, columns: int) -> int:
    """How many calls of `reference_patch` cover a matrix."""
    return ceil_div(rows, PATCH_SIDE) * ceil_div(columns, PATCH_SIDE)


def format_source(name: str, quantisation: Quantisation, values: str, scale: str, zero: str) -> str:
    """C++ for the Format of an operand of [batch, rows, depth], whose tensors are the arguments with these names."""
    zero_point, packing = quantisation.zero_point, quantisation.packing
    zero_dtype = zero_point if isinstance(zero_point, str) else None
    batches, rows, depth = quantisation.group_shape(3)
    constants = {
        "scaled": quantisation.group is not None,
        "has_zeros": zero_dtype is not None,
        "packed": packing is not None,
        "scales_transposed": quantisation.scales_transposed,
        "zero_point": 0 if zero_dtype else zero_point,
        "group_batches": batches,
        "group_rows": rows,
        "group_depth": depth,
        "largest": _largest_drawn(quantisation),
        "largest_scale": 2 if quantisation.scale_dtype == "e8m0" else 1.5,
    }
    types = {"T": quantisation.dtype, "Scale": quantisation.scale_dtype, "Zero": zero_dtype or "fp32"}
    pointers = [
        f"g.{values}",
        f"g.{scale}" if constants["scaled"] else "nullptr",
        f"g.{zero}" if zero_dtype else "nullptr",
    ]
    offset = packing.offset_source() if packing else "line * ld + along"
    return "\n".join(
        [
            f"struct {name} {{",
            *(f"  using {alias} = {DTYPES[dtype].cpp};" for alias, dtype in types.items()),
            *(f"  static constexpr auto {member} = {str(value).lower()};" for member, value in constants.items()),
            f"  static TP_DEVICE i64 offset(i64 line, i64 along, i64 ld) {{ return {offset}; }}",
            "  template <class G> static TP_DEVICE auto matrices(const G& g, i64 rows, i64 depth) {",
            f"    return QuantisedMatrices<{name}>{{{', '.join(pointers)}, rows, depth}};",
            "  }",
            "};",
        ]
    )


def operand_formats(a: Quantisation, b: Quantisation) -> str:
    """FormatA and FormatB, for tensors that are named as a GEMM's."""
    formats = {"a": a, "b": b}.items()
    return "".join(
        format_source(f"Format{x.upper()}", each, x, f"scale_{x}", f"zero_{x}") + "\n" for x, each in formats
    )


def _largest_drawn(quantisation: Quantisation) -> int:
    """The largest magnitude of a random element less its zero point."""
    zero = quantisation.zero_point
    low, high = _DRAWN.get(quantisation.dtype, (-1, 1))
    zero_low, zero_high = _DRAWN.get(zero, (-1, 1)) if isinstance(zero, str) else (zero, zero)
    return max(high - zero_low, zero_high - low)


@dataclass(frozen=True, kw_only=True)
class Reference(Kernel):
    family: ClassVar[str] = "reference"

    @property
    def threads(self) -> int:
        return 1 if self.target.platform == "host" else 64

    def members(self) -> Mapping[str, Trait]:
        return {"threads": self.threads}

    def step(self, entry: str, problem: Any, work_items: int, sizes: Mapping[str, Argument]) -> Step:
        """One thread a work item. Its arguments: the sizes, the tensors read, each `X_expected`, and `exact`."""
        names = [tensor.name for tensor in problem.tensors() if tensor.role != "output"]
        names += [f"{tensor.name}_expected" for tensor in problem.tensors() if tensor.written]
        pointers = {name: Pointer(name) for name in [*names, "exact"]}
        return Step(entry, (ceil_div(work_items, self.threads), 1, 1), self.threads, {**sizes, **pointers})
