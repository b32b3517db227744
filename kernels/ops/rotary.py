"""The rotary position embedding of attention's queries and keys: out = x cos + (-second half, first half) sin."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import Field

from ..device import Device
from ..dtypes import DTYPES
from ..errors import FieldError
from ..families.reference import Reference
from ..instance import Trait
from ..kernel import Kernel, trait
from ..launch import Argument, Pointer, Step, ceil_div, reciprocal
from ..problem import Extents, Problem, Size, Stride, check_bytes
from ..targets import Target
from ..tensor import Tensor

_STRIDES = ("x_batch_stride", "x_head_stride", "x_token_stride")
_MAX_ITEMS = (1 << 31) - (1 << 16)


class Rotary(Problem):
    op: ClassVar[str] = "rotary"
    compiled: ClassVar[tuple[str, ...]] = ("dtype",)

    batch: Size = 1
    heads: Size
    tokens: Size
    head_dim: Size
    dtype: Literal["fp16", "bf16"]
    own_tables: Annotated[bool, Field(description="Each sequence has its own cos and sin")] = False
    layout: Annotated[Literal["bshd", "bhsd"], Field(description="Of the output, and by default of x")] = "bshd"
    x_batch_stride: Annotated[Stride | None, Field(description="Strides, in elements; default from layout")] = None
    x_head_stride: Stride | None = None
    x_token_stride: Stride | None = None

    def canonical(self) -> dict[str, Any]:
        if self.head_dim % 2:
            raise FieldError("head_dim", "must be even")
        x, *_, out = self.tensors()
        check_bytes(self, max(x.span, out.elements), self.dtype)
        axes = zip(_STRIDES, out.shape, x.strides, out.strides, strict=False)
        short: dict[str, Any] = {name: None for name, size, given, packed in axes if size == 1 or given == packed}
        short["own_tables"] = self.own_tables and self.batch > 1
        return short | ({"layout": "bshd"} if 1 in (self.heads, self.tokens) else {})

    @property
    def extents(self) -> Extents:
        return Extents(1, self.batch * self.heads * self.tokens, self.head_dim, 1)

    def tensors(self) -> Sequence[Tensor]:
        """Indexed by batch, head, token and dimension."""
        shape, line = (self.batch, self.heads, self.tokens, self.head_dim), self.head_dim
        inner = (line, self.heads * line) if self.layout == "bshd" else (self.tokens * line, line)
        packed = (self.heads * self.tokens * line, *inner)
        given = (getattr(self, name) for name in _STRIDES)
        strides = (default if stride is None else stride for stride, default in zip(given, packed, strict=True))
        table = (self.batch if self.own_tables else 1, 1, self.tokens, line)
        return [
            Tensor("x", self.dtype, shape, (*strides, 1)),
            *(Tensor.packed(name, self.dtype, table) for name in ("cos", "sin")),
            Tensor("out", self.dtype, shape, (*packed, 1), "output"),
        ]

    @classmethod
    def examples(cls) -> Sequence[Self]:
        return [
            cls(batch=2, heads=4, tokens=24, head_dim=64, dtype="bf16"),
            cls(batch=2, heads=4, tokens=24, head_dim=128, dtype="fp16", own_tables=True, layout="bhsd"),
        ]

    def probes(self) -> Sequence[Self]:
        sizes: dict[str, Any] = {"batch": 3, "heads": 5, "tokens": 37, "dtype": self.dtype}
        return [
            type(self)(**sizes, head_dim=6, layout="bhsd"),
            type(self)(**sizes, head_dim=48, own_tables=True, x_batch_stride=9480, x_token_stride=256),
        ]

    def space(self, target: Target) -> Iterable[Kernel]:
        warps = (1,) if target.platform == "host" else (1, 4)
        return [Pairwise(target=target, spec=self, warps=count, width=width) for count in warps for width in (1, 4, 8)]

    def reference(self, target: Target) -> Kernel:
        return RotaryReference(target=target, spec=self.specialisation)

    def vendor(self, torch: Any, tensors: Mapping[str, Any]) -> Callable[[], Any] | None:
        return lambda: rotate(torch, tensors["x"], tensors["cos"], tensors["sin"])


def rotate(torch: Any, x: Any, cos: Any, sin: Any) -> Any:
    """As models write it with PyTorch's operators."""
    first, second = x.chunk(2, dim=-1)
    return x * cos + torch.cat((-second, first), dim=-1) * sin


def _axes(problem: Rotary) -> dict[str, Argument]:
    """Of the output, from the outermost in memory: their sizes, and the strides of x and of the tables along them."""
    x, table, *_ = problem.tensors()
    arguments: dict[str, Argument] = {"half": problem.head_dim // 2}
    for name, axis in zip(
        ("outer", "middle", "inner"), (0, 2, 1) if problem.layout == "bshd" else (0, 1, 2), strict=True
    ):
        arguments |= {name: x.shape[axis], f"by_{name}": reciprocal(x.shape[axis]), f"x_{name}": x.strides[axis]}
        arguments[f"table_{name}"] = table.strides[axis] if table.shape[axis] > 1 else 0
    return arguments


@dataclass(frozen=True, kw_only=True)
class Pairwise(Kernel):
    """A thread takes `width` elements of each half of a head."""

    family: ClassVar[str] = "pairwise"

    warps: int = trait("w{}")
    width: int = trait("v{}")

    @property
    def _threads(self) -> int:
        return self.warps * self.target.wave_size

    @property
    def _block_items(self) -> int:
        return 4096 if self.target.platform == "host" else self._threads

    def headers(self) -> Sequence[str]:
        return ["rotary.hpp"]

    def members(self) -> Mapping[str, Trait]:
        return {"T": str(DTYPES[self.spec.dtype].cpp), "threads": self._threads, "block_items": self._block_items}

    def _items(self, problem: Rotary) -> int:
        return problem.extents.m * (problem.head_dim // 2 // self.width)

    def limit(self, problem: Rotary) -> str | None:
        if any(size % self.width for size in (problem.head_dim // 2, *problem.tensors()[0].strides[:3])):
            return f"it needs half a head and the strides of x to be multiples of {self.width}"
        if max(self._items(problem), problem.head_dim // 2) > _MAX_ITEMS:
            return "it counts its threads, and the places in half a head, in 31 bits"
        return None

    def steps(self, problem: Rotary, device: Device) -> Sequence[Step]:
        items, runs = self._items(problem), problem.head_dim // 2 // self.width
        arguments = _axes(problem) | {"items": items, "runs": runs, "by_runs": reciprocal(runs)}
        arguments |= {tensor.name: Pointer(tensor.name) for tensor in problem.tensors()}
        return [Step("rotary", (ceil_div(items, self._block_items), 1, 1), self._threads, arguments)]


@dataclass(frozen=True, kw_only=True)
class RotaryReference(Reference):
    def headers(self) -> Sequence[str]:
        return ["rotary.hpp"]

    def members(self) -> Mapping[str, Trait]:
        return {**super().members(), "T": str(DTYPES[self.spec.dtype].cpp)}

    def steps(self, problem: Rotary, device: Device) -> Sequence[Step]:
        sizes = {name: int(getattr(problem, name)) for name in ("batch", "heads", "tokens", "head_dim", "own_tables")}
        sizes |= dict(zip(_STRIDES, problem.tensors()[0].strides, strict=False))
        return [self.step("rotary_reference", problem, problem.extents.m * problem.head_dim, sizes)]
