"""Grouped GEMM with fixed N and K: rows offsets[g-1] to offsets[g] of C are epilogue(those of A times B[g])."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import accumulate
from random import Random
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import Field

from ...arithmetic import maximum, minimum
from ...dtypes import DTYPES, DtypeName
from ...epilogue import Epilogue, parse_epilogue
from ...errors import FieldError
from ...launch import ceil_div
from ...problem import Extents, Size, check_bytes
from ...quantisation import Quantisation
from ...scalings import Scaling, batched_weights, check_weights, is_weight_only, quantisation
from ...tensor import Tensor
from ..built_in import BuiltIn

MAX_GROUPS = 4096
MAX_ROWS = (1 << 31) - 1  # the offsets are int32, as PyTorch's are


class GroupedGemm(BuiltIn):
    op: ClassVar[str] = "grouped_gemm"
    ranging: ClassVar[tuple[str, ...]] = ("m",)
    compiled: ClassVar[tuple[str, ...]] = (
        "dtype", "layout", "b_dtype", "out_dtype", "scale_a", "scale_b", "epilogue", "b_format", "zero_b",
    )  # fmt: skip

    groups: Annotated[int, Field(ge=1, le=MAX_GROUPS)]
    m: Annotated[int, Field(ge=1, le=MAX_ROWS, description="Rows of A and C, which bounds the sum of the groups' rows")]
    n: Size
    k: Size
    dtype: DtypeName
    layout: Annotated[Literal["rcr", "rrr"], Field(description="Each B is stored [N,K] (rcr) or [K,N] (rrr)")] = "rcr"
    b_dtype: DtypeName | None = None
    out_dtype: Annotated[DtypeName | None, Field(description="Default: dtype, or bf16 for types under 16 bits")] = None
    scale_a: Scaling = "none"
    scale_b: Scaling = "none"
    epilogue: Annotated[str, Field(max_length=200, description="Stages such as bias+swiglu; a bias is per group")] = ""
    load: Annotated[
        Literal["even", "skewed"], Field(description="The spread of rows to tune for; results are right for any")
    ] = "even"
    b_format: Literal["plain", "fragments"] = "plain"
    zero_b: Annotated[bool, Field(description="uint4 weights have a zero point beside each scale")] = False

    def canonical(self) -> dict[str, Any]:
        if self.epilogue and self.fused.gated and self.n % 2:
            raise FieldError("n", "must be even under a gated epilogue")
        check_weights(*self.dtypes[:2], self.scale_b, self.zero_b, self.b_format, self.n, self.k)
        check_bytes(self, maximum(self.m * self.k, self.groups * self.n * self.k, self.m * self.columns), self.dtype)
        return {
            "b_dtype": None if self.b_dtype == self.dtype else self.b_dtype,
            "out_dtype": None if self.out_dtype == self._default_out else self.out_dtype,
            "epilogue": self.fused.name,
            "load": self.load if self.groups > 1 else "even",
        }

    @property
    def _default_out(self) -> str:
        return "bf16" if DTYPES[self.dtype].bits < 16 else self.dtype

    @property
    def dtypes(self) -> tuple[str, str, str]:
        """Of A, B and C."""
        return self.dtype, self.b_dtype or self.dtype, self.out_dtype or self._default_out

    @property
    def quantisations(self) -> tuple[Quantisation, Quantisation]:
        """Of A as [1, M, K], and of B as [groups, N, K]."""
        a, b, _ = self.dtypes
        return quantisation(a, self.scale_a, 1), batched_weights(b, self.scale_b, a, self.zero_b, self.b_format)

    @property
    def fused(self) -> Epilogue:
        return parse_epilogue(self.epilogue)

    @property
    def fusible(self) -> bool:
        return self.fused.eager_kernels() > 1

    @property
    def columns(self) -> int:
        """Of C."""
        return self.n // 2 if self.fused.gated else self.n

    @property
    def extents(self) -> Extents:
        busy = minimum(self.groups, self.m)
        return Extents(busy, ceil_div(self.m, busy), self.n, self.k)

    @property
    def flops(self) -> int:
        return 2 * self.m * self.n * self.k

    def offsets(self, seed: int) -> list[int]:
        """Where each group ends. Seed 0 is the load that is timed; the others leave groups empty, or rows over."""
        random = Random(seed)
        if seed == 0:
            # Zipf's law, under which the busiest of 64 experts gets a fifth of the tokens.
            shares = [1 / rank if self.load == "skewed" else 1 for rank in range(1, self.groups + 1)]
        else:
            shares = [1.0] + [random.choice((0, 0, 0.01, random.random())) for _ in range(self.groups - 1)]
        random.shuffle(shares)
        ends = list(accumulate(shares))
        rows = self.m if seed == 0 or seed % 2 else random.randint(0, self.m)
        return [round(rows * end / ends[-1]) for end in ends]

    def tensors(self) -> Sequence[Tensor]:
        groups, m, n, k = self.groups, self.m, self.n, self.k
        c = Tensor.packed("c", self.dtypes[2], (m, self.columns), "output")
        by_group = {stage.name for stage in self.fused.stages if stage.by_column}
        a = Tensor.packed("a", self.dtype, (m, k))
        b = Tensor("b", self.dtypes[1], (groups, k, n), (n * k, 1, k) if self.layout == "rcr" else (n * k, n, 1))
        scales: list[Tensor] = []
        if self.eight_bits:
            of_a = self.quantisations[0]
            a, *scales = a.quantised(replace(of_a, group=of_a.group_shape(3)[1:]), "scale_a")
        if self.eight_bits or self.weight_only:
            by_rows, *scales_b = b.transposed().quantised(self.quantisations[1], "scale_b", "zero_b")
            b, scales = by_rows.transposed(), scales + scales_b
        return [
            a,
            b,
            *scales,
            Tensor.packed("offsets", "int32", (groups,), "index", self.offsets),
            *(
                Tensor.packed(operand.name, operand.dtype, (groups, *operand.shape))
                if operand.name in by_group
                else operand
                for operand in self.fused.tensors(c)
            ),
            c,
        ]

    @classmethod
    def examples(cls) -> Sequence[Self]:
        shape: dict[str, Any] = {"groups": 4, "m": 192, "n": 256, "k": 128}
        return [
            cls(**shape, dtype="bf16"),
            cls(**shape, dtype="fp16", layout="rrr", epilogue="bias+swiglu", load="skewed"),
            cls(**shape, dtype="fp8", scale_a="block128", scale_b="block128"),
            cls(**shape, dtype="fp16", b_dtype="uint4", scale_b="group64", zero_b=True, epilogue="swiglu"),
        ]

    def probes(self) -> Sequence[Self]:
        compiled = {name: getattr(self, name) for name in self.compiled}
        width = 2 if self.fused.gated else 1
        # Odd everything; the raggedest sizes that 16-byte loads allow; more groups than rows or threads of a wave.
        shapes = [(3, 150, 67, 43), (5, 331, 136, 328), (71, 41, 8, 8)]
        if self.weight_only:
            shapes = [(5, 331, 160, 320), (71, 41, 32, 64)]
        elif self.eight_bits:
            shapes = [shapes[0], (5, 331, 256, 336), (71, 41, 8, 16)]
        return [
            type(self)(groups=groups, m=m, n=n * width, k=k, load="skewed", **compiled) for groups, m, n, k in shapes
        ]

    @property
    def plain(self) -> bool:
        return not (self.b_dtype or self.out_dtype) and self.scale_a == self.scale_b == "none"

    @property
    def eight_bits(self) -> bool:
        """Whether A and B are in one 8-bit type, each with fp32 scales."""
        scaled = {self.scale_a, self.scale_b} <= {"tensor", "row", "block128"}
        return scaled and self.dtype in ("fp8", "fp8_fnuz", "int8") and not self.b_dtype

    @property
    def weight_only(self) -> bool:
        return self.scale_a == "none" and is_weight_only(*self.dtypes[:2], self.scale_b)

    @property
    def has_kernels(self) -> bool:
        """Whether we have kernels and a reference for it."""
        quantised = self.layout == "rcr" and (self.eight_bits or (self.weight_only and not self.out_dtype))
        plain = self.plain and self.dtype == self.dtypes[2]
        return (plain or quantised) and self.dtypes[2] in ("fp16", "bf16") and self.fused.compilable
