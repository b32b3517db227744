"""aiter's fused mixture-of-experts tables, as the two grouped GEMMs of each row."""

from collections.abc import Iterator

from ..kernels.problem import make_problem
from . import values
from .format import Call, Format
from .report import RowError
from .source import Source
from .table import find_header, read_rows

_REQUIRED = ("token", "model_dim", "inter_dim", "expert", "topk")
_SCALINGS = {
    "no": "none",
    "per_tensor": "tensor",
    "per_token": "row",
    "per_1x32": "block32",
    "per_1x128": "block128",
    "per_128x128": "block128",
}


def _read(source: Source) -> Iterator[Call]:
    for row in read_rows(source, *_REQUIRED):
        with source.row(row.line):
            tokens, width, inner, experts, chosen = (row.integer(name) for name in _REQUIRED)
            quantisation = row.text("q_type").lower().removeprefix("quanttype.") or "no"
            if quantisation not in _SCALINGS:
                raise RowError(f"q_type: {quantisation[:40]!r} has no problem key")
            output = values.dtype("dtype", row.text("dtype") or "bf16")
            a, b = (values.dtype(name, row.text(name) or output) for name in ("q_dtype_a", "q_dtype_w"))
            fields = {"groups": experts, "m": tokens * chosen, "dtype": a, "b_dtype": b, "out_dtype": output}
            fields |= {name: _SCALINGS[quantisation] for name, of in (("scale_a", a), ("scale_b", b)) if of != output}
            gates = 2 if not row.text("use_g1u1") or row.flag("use_g1u1") else 1
            shapes = ((gates * inner, width), (width, inner))
            yield from [(make_problem("grouped_gemm", {**fields, "n": n, "k": k}), 1) for n, k in shapes]


FORMAT = Format("aiter fused MoE table", lambda source: find_header(source, *_REQUIRED), workload=_read)
