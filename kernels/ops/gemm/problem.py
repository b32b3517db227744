"""GEMM: C[M,N] = epilogue(A[M,K] B[K,N]), with C row-major."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Annotated, Any, ClassVar, Literal, NamedTuple, Self

from pydantic import Field

from ...arithmetic import maximum, minimum
from ...cached import cached
from ...dtypes import DTYPES, DtypeName
from ...epilogue import Epilogue, parse_epilogue
from ...errors import FieldError
from ...launch import round_up
from ...problem import MAX_SIZE, Extents, Size, Stride, check_bytes
from ...quantisation import Quantisation
from ...scalings import (
    GROUPS,
    SCALE_BLOCK,
    STRIP_ROWS,
    Scaling,
    WeightFormat,
    check_weights,
    is_weight_only,
    quantisation,
)
from ...tensor import Tensor
from ..built_in import BuiltIn

SUFFIXES = ("", "2", "3")  # of the tensors of a joined GEMM's weights

_PLAIN = frozenset({"m", "n", "k", "dtype", "layout"})
_ONE_WEIGHT = "is for one dense weight [N, K]"
_PACKED = ("fragments", "strips")
_PLAIN_LAYERS = "takes unscaled linear layers, in one batch, with packed weights and outputs"
_ONE_OUTPUT = f"takes one packed C, whose rows are whole blocks of {SCALE_BLOCK}"
_NEVER_TOO_LARGE = 1 << 18  # its square in the widest dtype is MAX_TENSOR_BYTES


class Matrix(NamedTuple):
    """A, B or C as it lies in memory, with the packed strides spelled out."""

    name: str
    lines: int
    length: int  # of a line
    ld: int
    stride: int  # between batches


class Gemm(BuiltIn):
    op: ClassVar[str] = "gemm"
    ranging: ClassVar[tuple[str, ...]] = ("m",)
    compiled: ClassVar[tuple[str, ...]] = (
        "dtype", "layout", "b_dtype", "out_dtype", "scale_a", "scale_b", "epilogue", "b_format", "joined", "zero_b",
        "scale_a_transposed", "scale_c",
    )  # fmt: skip

    m: Size
    n: Size
    k: Size
    dtype: Annotated[DtypeName, Field(description="Of A, and by default of B and C")]
    layout: Annotated[
        Literal["rcr", "rrr", "crr", "ccr"], Field(description="Row- or column-major A, B and C; rcr is a Linear")
    ] = "rcr"
    batch: Size = 1
    b_dtype: DtypeName | None = None
    out_dtype: Annotated[DtypeName | None, Field(description="Default: dtype, or bf16 for types under 16 bits")] = None
    scale_a: Scaling = "none"
    scale_b: Scaling = "none"
    epilogue: Annotated[str, Field(max_length=200, description="Stages such as bias+gelu+residual")] = ""
    b_format: WeightFormat = "plain"
    lda: Annotated[Size | None, Field(description="Leading dimensions, in elements; default packed")] = None
    ldb: Size | None = None
    ldc: Size | None = None
    stride_a: Annotated[Stride | None, Field(description="Between batches, in elements; default packed")] = None
    stride_b: Stride | None = None
    stride_c: Stride | None = None
    align: Annotated[int, Field(ge=1, le=1 << 30, description="Bytes that every pointer is a multiple of")] = 16
    joined: Annotated[int, Field(ge=1, le=3, description="Weights that share A, each with its own B, bias and C")] = 1
    n2: Annotated[int, Field(ge=0, le=MAX_SIZE, description="The second weight's share of n")] = 0
    n3: Annotated[int, Field(ge=0, le=MAX_SIZE, description="The third's; the first has the rest")] = 0
    zero_b: Annotated[
        bool, Field(description="uint4 weights have a zero point beside each scale; otherwise it is 8")
    ] = False
    scale_a_transposed: Annotated[bool, Field(description="A's block128 scales are [K / 128, M]")] = False
    scale_c: Annotated[
        Literal["none", "block128", "block128_transposed"],
        Field(description="An fp8 C gets a scale for each row's 128 columns: [M, blocks], or [blocks, M]"),
    ] = "none"

    def canonical(self) -> dict[str, Any]:
        short: dict[str, Any] = {}
        # The commonest call has nothing to check, and is on the in-process dispatcher's path.
        if self.__pydantic_fields_set__ <= _PLAIN and maximum(self.m, self.n, self.k) <= _NEVER_TOO_LARGE:
            return short
        if self.epilogue:
            short["epilogue"] = self.fused.name
            if self.fused.gated and self.n % 2:
                raise FieldError("n", "must be even under a gated epilogue")
        if self.joined > 1 or self.n2 or self.n3:
            short |= self._check_joined()
        check_weights(*self.dtypes[:2], self.scale_b, self.zero_b, self.b_format, self.n, self.k)
        if self.scale_a in GROUPS or self.dtype == "uint4":
            raise FieldError("scale_a", "only weights can be uint4, or scaled by group")
        if self.scale_a_transposed and self.scale_a != "block128":
            raise FieldError("scale_a_transposed", "needs scale_a=block128")
        if self.scale_c != "none":
            self._check_quantised_output()
        if self.b_format in _PACKED and (self.layout[1] != "c" or self.batch > 1):
            raise FieldError("b_format", f"{self.b_format} {_ONE_WEIGHT}")
        if self.b_dtype == self.dtype:
            short["b_dtype"] = None
        if self.out_dtype == self._default_out:
            short["out_dtype"] = None
        if self.align != 16:
            short["align"] = minimum(self.align & -self.align, 16)
            # Scales are fp32, and have to be aligned as such whatever this says.
            widest = max(self.dtypes, key=lambda dtype: DTYPES[dtype].bytes)
            if short["align"] < DTYPES[widest].bytes:
                raise FieldError("align", f"must be a multiple of the size of one {widest}")
        matrices = []
        for name, (lines, length) in zip("abc", self._shapes, strict=True):
            ld, stride = self.__dict__["ld" + name], self.__dict__["stride_" + name]
            if ld is None or ld == length or lines == 1:
                short["ld" + name], ld = None, length
            if stride is None or stride == lines * ld or self.batch == 1:
                short["stride_" + name], stride = None, lines * ld
            matrices.append(Matrix(name, lines, length, ld, stride))
        self._check_matrices(matrices)
        return short

    def check_implied(self) -> None:
        self._check_matrices(self.matrices)

    def _check_matrices(self, matrices: Sequence[Matrix]) -> None:
        for (name, lines, length, ld, stride), dtype in zip(matrices, self.dtypes, strict=True):
            if minimum(length - ld, lines - 1) > 0:
                raise FieldError("ld" + name, f"must be at least {length}")
            check_bytes(self, (self.batch - 1) * stride + lines * ld, dtype)
        _, b, c = matrices
        if _overlap(c, self.batch):
            raise FieldError("stride_c", "makes the batches of C overlap")
        if self.b_format in _PACKED and b.ld != b.length:
            raise FieldError("b_format", f"{self.b_format} {_ONE_WEIGHT}")
        if self.scale_c != "none" and (c.ld != c.length or c.length % SCALE_BLOCK):
            raise FieldError("scale_c", _ONE_OUTPUT)
        if self.joined > 1 and (b.ld != b.length or c.ld != c.length):
            raise FieldError("joined", _PLAIN_LAYERS)

    def _check_quantised_output(self) -> None:
        if self.out_dtype not in ("fp8", "fp8_fnuz") or self._default_out != "bf16":
            raise FieldError("scale_c", "needs an fp8 out_dtype, and an A in bf16 or in 8 bits")
        if self.batch > 1 or self.joined > 1:
            raise FieldError("scale_c", _ONE_OUTPUT)

    def _check_joined(self) -> dict[str, Any]:
        if self.joined < 3 and self.n3:
            raise FieldError("n3", "needs joined=3")
        if self.joined == 1:
            raise FieldError("n2", "needs joined=2 or 3")
        plain = self.scale_a == self.scale_b == "none" and self.b_format == "plain" and self.layout == "rcr"
        if not plain or self.batch > 1:
            raise FieldError("joined", _PLAIN_LAYERS)
        if set(self.fused.operands) - {"bias"}:
            raise FieldError("epilogue", "of a joined GEMM takes no operand but a bias")
        if self.fused.gated:
            if self.joined != 2 or self.n2 not in (0, self.n // 2) or "bias" in self.epilogue.split("+")[1:]:
                raise FieldError("joined", "under a gate takes two weights of one shape, and a bias only before it")
            return {"n2": 0}
        if minimum(*self.widths) < 1:
            raise FieldError("n2", "and n3 must leave each weight at least one column of n")
        return {}

    @property
    def fused(self) -> Epilogue:
        return parse_epilogue(self.epilogue)

    @property
    def fusible(self) -> bool:
        return self.fused.eager_kernels(fused_bias=True) > 1

    @property
    def _default_out(self) -> str:
        return "bf16" if DTYPES[self.dtype].bits < 16 else self.dtype

    @property
    def dtypes(self) -> tuple[str, str, str]:
        return self.dtype, self.b_dtype or self.dtype, self.out_dtype or self._default_out

    @property
    def microscaled(self) -> bool:
        """Whether both operands are MXFP4."""
        return self.dtypes[:2] == ("fp4", "fp4") and self.scale_a == self.scale_b == "block32"

    @property
    def result_dtype(self) -> str:
        """What the epilogue rounds to, and its operands are in. `scale_c` then quantises that."""
        return self.dtypes[2] if self.scale_c == "none" else "bf16"

    @property
    def quantisations(self) -> tuple[Quantisation, Quantisation]:
        """Of A as [batch, M, K], and of B as [batch, N, K]."""
        a, b, _ = self.dtypes
        of_a = quantisation(a, self.scale_a, 1)
        of_b = quantisation(b, self.scale_b, SCALE_BLOCK, a, self.zero_b, self.b_format)
        return replace(of_a, scales_transposed=True) if self.scale_a_transposed else of_a, of_b

    @property
    def columns(self) -> int:
        """Of C, or of the first C of a joined GEMM."""
        if self.epilogue and self.fused.gated:
            return self.n // 2
        return self.n - self.n2 - self.n3 if self.joined > 1 else self.n

    @cached
    def widths(self) -> tuple[int, ...]:
        """The columns of each output."""
        return (self.columns, self.n2, self.n3)[: 1 if self.fused.gated else self.joined]

    @property
    def k_major(self) -> tuple[bool, bool]:
        """Whether the lines of A and of B run along K."""
        return self.layout[0] == "r", self.layout[1] == "c"

    @property
    def _shapes(self) -> tuple[tuple[int, int], ...]:
        """How many lines A, B and C have, and how long."""
        a = (self.m, self.k) if self.layout[0] == "r" else (self.k, self.m)
        n = self.columns if self.joined > 1 else self.n
        b = (self.k, n) if self.layout[1] == "r" else (n, self.k)
        return a, b, (self.m, self.columns)

    # A selection asks each candidate for its limits, so what those read is kept.

    @cached
    def matrices(self) -> tuple[Matrix, Matrix, Matrix]:
        a, b, c = self._shapes
        return (
            _matrix("a", a, self.lda, self.stride_a),
            _matrix("b", b, self.ldb, self.stride_b),
            _matrix("c", c, self.ldc, self.stride_c),
        )

    @cached
    def addressable(self) -> tuple[bool, bool]:
        """Whether every line of A, and of B, starts at a multiple of 16 bytes."""
        a, b, _ = self.matrices
        return self._addressable(a), self._addressable(b)

    def _addressable(self, matrix: Matrix) -> bool:
        offsets = (matrix.ld if matrix.lines > 1 else 0) | (matrix.stride if self.batch > 1 else 0)
        return (offsets * DTYPES[self.dtype].bytes | self.align) % 16 == 0

    def batches(self, matrix: Matrix) -> int:
        """How many of it there are. With a stride of zero, the batches share one."""
        return self.batch if matrix.stride else 1

    @property
    def strides(self) -> dict[str, int]:
        a, b, c = self.matrices
        return {"lda": a.ld, "stride_a": a.stride, "ldb": b.ld, "stride_b": b.stride, "ldc": c.ld, "stride_c": c.stride}

    @property
    def implied(self) -> Mapping[str, int]:
        return self.strides

    @property
    def extents(self) -> Extents:
        return Extents(self.batch, self.m, self.n, self.k)

    @property
    def alignment_bytes(self) -> int:
        return self.align

    def tensors(self) -> Sequence[Tensor]:
        if self.joined > 1:
            return self._joined_tensors()
        batch, m, n, k = self.extents

        def matrix(index: int, rows: int, columns: int) -> Tensor:
            name, _, _, ld, stride = self.matrices[index]
            steps = (stride, ld, 1) if self.layout[index] == "r" else (stride, 1, ld)
            return Tensor(name, self.dtypes[index], (batch, rows, columns), steps, "output" if name == "c" else "input")

        a, b, c = matrix(0, m, k), matrix(1, k, n), matrix(2, m, self.columns)
        scales: list[Tensor] = []
        if self.scale_a != "none":
            a, *scales = a.quantised(self.quantisations[0], "scale_a", "zero_a")
        if self.scale_b != "none" or self.b_format in _PACKED:
            by_rows, *scales_b = b.transposed().quantised(self.quantisations[1], "scale_b", "zero_b")
            b, scales = by_rows.transposed(), scales + scales_b
        outputs = [c]
        if self.scale_c != "none":
            by_block = Quantisation(c.dtype, (1, SCALE_BLOCK), scales_transposed=self.scale_c != "block128")
            outputs = c.quantised(by_block, "scale_c")
        return [a, b, *scales, *self.fused.tensors(replace(c, dtype=self.result_dtype)), *outputs]

    def _joined_tensors(self) -> Sequence[Tensor]:
        (a, _, _), m, k = self.matrices, self.m, self.k
        inputs, outputs = [Tensor("a", self.dtype, (1, m, k), (a.stride, a.ld, 1))], []
        for suffix, n in zip(SUFFIXES, self.widths * 2 if self.fused.gated else self.widths, strict=False):
            inputs.append(Tensor(f"b{suffix}", self.dtypes[1], (1, k, n), (n * k, 1, k)))
            if self.fused.operands:
                inputs.append(Tensor.packed(f"bias{suffix}", self.dtypes[2], (n,)))
            outputs.append(Tensor.packed(f"c{suffix}", self.dtypes[2], (1, m, n), "output"))
        return [*inputs, *outputs[: len(self.widths)]]

    @classmethod
    def examples(cls) -> Sequence[Self]:
        shape: dict[str, Any] = {"m": 128, "n": 256, "k": 256}
        return [
            cls(**shape, dtype="bf16"),
            cls(**shape, dtype="fp16", layout="crr", epilogue="bias+gelu+residual"),
            cls(**shape, dtype="fp32", layout="rrr"),
            cls(**shape, dtype="int8", scale_a="row", scale_b="row"),
            cls(**shape, dtype="fp8", scale_a="block128", scale_b="block128"),
            cls(**shape, dtype="fp8_fnuz", scale_a="tensor", scale_b="tensor", epilogue="swiglu"),
            cls(**shape, dtype="bf16", epilogue="bias", joined=3, n2=64, n3=64),
            cls(**shape, dtype="fp16", b_dtype="uint4", scale_b="group128", zero_b=True),
            cls(**shape, dtype="bf16", epilogue="swiglu", out_dtype="fp8", scale_c="block128_transposed"),
        ]

    def probes(self) -> Sequence[Self]:
        compiled = {name: getattr(self, name) for name in self.compiled}
        width = 2 if self.fused.gated else 1
        ragged_k = 1088 + 128 // min(DTYPES[dtype].bits for dtype in self.dtypes[:2])
        # Odd everything; the raggedest K that 16-byte loads allow, in padded lines; K in cache lines; the smallest.
        shapes = [(2, 67, 131, 203), (2, 144, 272, ragged_k), (2, 80, 176, 1152), (1, 1, 1, 1)]
        if self.fused.gated and self.scale_b == "block128":
            shapes += [(2, 83, 3 * SCALE_BLOCK, 1152), (2, 67, SCALE_BLOCK, 203)]
        if self.microscaled:  # whose scales our kernels load in words
            shapes = [(batch, m, n, round_up(k, SCALE_BLOCK)) for batch, m, n, k in shapes]
        if self.scale_c != "none":
            return [type(self)(m=m, n=n * width, k=k, **compiled) for m, n, k in ((144, 384, 1152), (1, 128, 192))]
        if self.b_format == "fragments":
            sizes = ((67, 144, 192), (144, 288, 1088), (5, 160, 1152), (1, 32, 64))
            return [type(self)(m=m, n=n * width, k=k, **compiled) for m, n, k in sizes]
        if self.b_format == "strips":
            sizes_in_strips = ((m, round_up(n * width, STRIP_ROWS), round_up(k, 32)) for _, m, n, k in shapes)
            return [type(self)(m=m, n=n, k=k, **compiled) for m, n, k in sizes_in_strips]
        if is_weight_only(*self.dtypes[:2], self.scale_b):  # whose rows our kernels load in chunks of 16 bytes
            shapes = [(batch, m, n, round_up(k, 32)) for batch, m, n, k in shapes]
        if self.joined > 1:
            return [self._joined_probe(m, n, k) for _, m, n, k in shapes]
        probes = [type(self)(batch=batch, m=m, n=n * width, k=k, **compiled) for batch, m, n, k in shapes]
        probes[1] = probes[1].replace(**{f"ld{matrix.name}": matrix.length + 32 for matrix in probes[1].matrices})
        return probes

    def _joined_probe(self, m: int, n: int, k: int) -> Self:
        compiled = {name: getattr(self, name) for name in self.compiled}
        if self.fused.gated:
            return type(self)(m=m, n=2 * n, k=k, **compiled)
        n2, n3 = n + 24, n + 8 if self.joined == 3 else 0
        return type(self)(m=m, n=n + n2 + n3, n2=n2, n3=n3, k=k, **compiled)


def _matrix(name: str, shape: tuple[int, int], ld: int | None, stride: int | None) -> Matrix:
    lines, length = shape
    ld = length if ld is None else ld
    return Matrix(name, lines, length, ld, lines * ld if stride is None else stride)


def _overlap(c: Matrix, batch: int) -> bool:
    """Batches of C may follow or interleave with each other, but two blocks must never write one element."""
    # Each of these is by how much the batches fail to lie that way.
    follow = (c.lines - 1) * c.ld + c.length - c.stride
    interleave = maximum(c.length - c.stride, (batch - 1) * c.stride + c.length - c.ld)
    return minimum(batch - 1, follow, interleave) > 0
