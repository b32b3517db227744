"""Epilogues: element-wise stages that compose, written `bias+gelu+residual` and applied left to right."""

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cache, lru_cache
from typing import Any, Literal

from .cached import cached
from .errors import FieldError
from .tensor import Tensor

MAX_STAGES = 6

# scalar: one fp32 on the device. column: one value an output column, of its dtype. matrix: laid out as the output.
Operand = Literal["none", "scalar", "column", "fp32_column", "matrix"]


@dataclass(frozen=True, slots=True)
class Fusion:
    """One stage. Its C++ sees the value `x` and the operand `y`; its operand tensor has the stage's name."""

    name: str
    code: str | None  # None: known from imports only, with no kernels of ours
    torch: Callable[[Any, Any, Any], Any] | None = None  # (torch, x, y), for the vendor's candidate
    operand: Operand = "none"
    reference: str | None = None  # in double precision, where `code` approximates
    # The left half of the columns is x and the right half y, so the output is half as wide.
    gated: bool = False

    @property
    def by_column(self) -> bool:
        return self.operand in ("column", "fp32_column")


def _swiglu_clamped(torch: Any, x: Any, y: Any) -> Any:
    """gpt-oss's gate."""
    x = x.clamp(max=7)
    return x * torch.sigmoid(1.702 * x) * (y.clamp(-7, 7) + 1)


_BUILT_IN = (
    Fusion("scale", "x * y", lambda t, x, y: x * y.to(x.dtype), "scalar"),
    Fusion("bias", "x + y", lambda t, x, y: x + y, "column"),
    Fusion("residual", "x + y", lambda t, x, y: x + y, "matrix"),
    # A batch norm's. Rounding them would put the same error into every pixel of a channel, so that pooling kept it.
    Fusion("column_scale", "x * y", lambda t, x, y: (x * y).to(x.dtype), "fp32_column"),
    Fusion("column_shift", "x + y", lambda t, x, y: (x + y).to(x.dtype), "fp32_column"),
    Fusion("relu", "x < 0 ? 0 : x", lambda t, x, y: t.relu(x)),
    Fusion("gelu", "gelu(x)", lambda t, x, y: t.nn.functional.gelu(x), reference="exact::gelu(x)"),
    Fusion(
        "gelu_tanh",
        "gelu_tanh(x)",
        lambda t, x, y: t.nn.functional.gelu(x, approximate="tanh"),
        reference="exact::gelu_tanh(x)",
    ),
    Fusion("silu", "silu(x)", lambda t, x, y: t.nn.functional.silu(x), reference="exact::silu(x)"),
    Fusion(
        "swiglu", "silu(x) * y", lambda t, x, y: t.nn.functional.silu(x) * y, reference="exact::silu(x) * y", gated=True
    ),
    Fusion(
        "geglu", "gelu(x) * y", lambda t, x, y: t.nn.functional.gelu(x) * y, reference="exact::gelu(x) * y", gated=True
    ),
    Fusion(
        "geglu_tanh",
        "gelu_tanh(x) * y",
        lambda t, x, y: t.nn.functional.gelu(x, approximate="tanh") * y,
        reference="exact::gelu_tanh(x) * y",
        gated=True,
    ),
    Fusion(
        "swiglu_clamped", "swiglu_clamped(x, y)", _swiglu_clamped, reference="exact::swiglu_clamped(x, y)", gated=True
    ),
    # hipBLASLt's: two more activations, their backward pass, a second output, the output's maximum, and scales of
    # each column, of the residual and of the result.
    *(Fusion(name, None) for name in ("sigmoid", "clamp", "gradient", "aux", "amax", "scale_n", "scale_c", "scale_d")),
)


@cache
def fusions() -> dict[str, Fusion]:
    """The built-in stages, and those that installed packages offer in the entry point group `tilepick.epilogues`."""
    from importlib.metadata import entry_points

    added = [point.load() for point in entry_points(group="tilepick.epilogues")]
    return {fusion.name: fusion for fusion in (*_BUILT_IN, *added)}


def has_added_stages() -> bool:
    """Whether another package's C++ may be compiled into the built-in kernels."""
    return tuple(fusions().values()) != _BUILT_IN


@dataclass(frozen=True)
class Epilogue:
    stages: tuple[Fusion, ...]

    @property
    def name(self) -> str:
        return "+".join(stage.name for stage in self.stages)

    def __reduce__(self) -> tuple[Any, ...]:
        # Instances go to the profiler's child, and a stage's PyTorch function cannot be pickled.
        return parse_epilogue, (self.name,)

    @cached
    def gated(self) -> bool:
        return any(stage.gated for stage in self.stages)

    @property
    def compilable(self) -> bool:
        return all(stage.code is not None for stage in self.stages)

    def eager_kernels(self, *, fused_bias: bool = False) -> int:
        """Those that `on_torch` launches. PyTorch's GEMM takes a first bias in, and a gate is two."""
        return len(self.stages) + self.gated - (fused_bias and self.name.startswith("bias"))

    def tensors(self, output: Tensor) -> list[Tensor]:
        """The stages' operands, for an output whose last axis is the columns."""
        tensors = []
        columns = output.shape[-1] * (2 if self.gated else 1)
        for stage in self.stages:
            if stage.gated:
                columns = output.shape[-1]
            elif stage.operand == "scalar":
                tensors.append(Tensor.packed(stage.name, "fp32", (1,), "scale"))
            elif stage.by_column:
                dtype = output.dtype if stage.operand == "column" else "fp32"
                tensors.append(Tensor.packed(stage.name, dtype, (columns,)))
            elif stage.operand == "matrix":
                tensors.append(Tensor(stage.name, output.dtype, output.shape, output.strides))
        return tensors

    @cached
    def operands(self) -> tuple[str, ...]:
        return tuple(stage.name for stage in self.stages if stage.operand != "none")

    def source(self, *, exact: bool = False) -> str:
        """C++ for one functor a stage, and their composition `Fused`; see epilogues/output.hpp."""
        lines = []
        for stage in self.stages:
            code = (exact and stage.reference) or stage.code
            address = "nullptr" if stage.operand == "none" else f"arguments.{stage.name}"
            lines.append(
                f"struct {stage.name}_stage {{\n"
                f"  static constexpr Operand operand = Operand::{'gate' if stage.gated else stage.operand};\n"
                f"  template <class A> static TP_DEVICE pointer address(const A& arguments) {{ return {address}; }}\n"
                f"  template <class T> static TP_DEVICE T apply(T x, T y) {{ return {code}; }}\n"
                "};"
            )
        return "\n".join([*lines, f"using Fused = Stages<{', '.join(f'{s.name}_stage' for s in self.stages)}>;"])

    def on_torch(self, torch: Any, x: Any, tensors: Mapping[str, Any], skip: int = 0) -> Any:
        """Apply the stages eagerly, less the first `skip`, which the caller's library call has fused."""
        for stage in self.stages[skip:]:
            assert stage.torch is not None
            x, y = x.chunk(2, dim=-1) if stage.gated else (x, tensors.get(stage.name))
            x = stage.torch(torch, x, y)
        return x


@lru_cache(maxsize=1024)
def parse_epilogue(text: str) -> Epilogue:
    # A `+` in a query string arrives as a space.
    names = [name for name in re.split(r"[+ ]", text) if name not in ("", "none")]
    for name in names:
        if name not in fusions():
            raise FieldError("epilogue", f"unknown stage {name[:40]!r}; known: {', '.join(fusions())}")
    if len(names) > MAX_STAGES or len(set(names)) < len(names):
        raise FieldError("epilogue", f"takes at most {MAX_STAGES} stages, each once")
    stages = tuple(fusions()[name] for name in names)
    gates = [index for index, stage in enumerate(stages) if stage.gated]
    if len(gates) > 1 or (gates and any(stage.operand == "matrix" for stage in stages[: gates[0]])):
        raise FieldError("epilogue", "takes one gated stage at most, and no residual before it")
    return Epilogue(stages)
