"""Tables of M, N and K."""

from collections.abc import Iterator

from ..kernels.problem import make_problem
from . import values
from .format import Call, Format, call
from .source import Source
from .table import find_header, read_rows


def _read(source: Source) -> Iterator[Call]:
    for row in read_rows(source, *"mnk"):
        with source.row(row.line):
            fields = {
                **{name: row.integer(name) for name in "mnk"},
                "batch": row.integer("batch", "b", default=1),
                "dtype": values.dtype("dtype", row.text("dtype") or source.options.dtype or "bf16"),
                "layout": (row.text("layout") or source.options.layout or "rcr").lower(),
            }
            yield call(make_problem("gemm", fields), row.integer("calls", default=1))


FORMAT = Format("M,N,K table", lambda source: find_header(source, *"mnk"), workload=_read)
