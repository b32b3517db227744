"""Files as people save them, and as accidents leave them."""

import bz2
import gzip
import lzma
import os
import re
from contextlib import suppress

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from rigs import samples
from rigs.samples import results, workload
from tilepick.dispatcher.records import Result
from tilepick.formats.report import FormatError
from tilepick.kernels.errors import TilepickError


def rows(text, change):
    return "".join(change(line.split(",")) + "\n" for line in text.splitlines())


def continental(text):
    return re.sub(r"(\d)\.(\d)", r"\1,\2", text.replace(",", ";"))


ANY_FILE = {
    "bom": lambda text: "\ufeff" + text,
    "crlf": lambda text: text.replace("\n", "\r\n"),
    "blank lines": lambda text: "\n" + text.replace("\n", "\n\n"),
    "no last newline": str.rstrip,
    "gzip": lambda text: gzip.compress(text.encode()),
    "bzip2": lambda text: bz2.compress(text.encode()),
    "xz": lambda text: lzma.compress(text.encode()),
}
TABLE = {
    "semicolons": continental,
    "tabs": lambda text: text.replace(",", "\t"),
    "padded": lambda text: text.replace(",", " ,  "),
    "quoted": lambda text: rows(text, lambda cells: ",".join(f'"{cell}"' for cell in cells)),
    "title": lambda text: "Results, from Tuesday\n,,\n" + text,
    "empty rows": lambda text: text.replace("\n", "\n,,,\n"),
    "empty column": lambda text: text.replace("\n", ",\n"),
    "upper case": lambda text: text.partition("\n")[0].upper() + "\n" + text.partition("\n")[2],
    "reordered": lambda text: rows(text, lambda cells: ",".join(reversed(cells))),
    "joined": lambda text: text.partition("\n")[0] + "\n" + text,
}


@pytest.mark.parametrize("change", ANY_FILE)
def test_any_file_reads_like_the_clean_one(change):
    for text in samples.RESULTS.values():
        assert results(ANY_FILE[change](text))[0] == results(text)[0]
    for text in samples.WORKLOADS.values():
        assert workload(ANY_FILE[change](text))[0] == workload(text)[0]


@pytest.mark.parametrize("change", TABLE)
def test_a_table_reads_like_the_clean_one(change):
    for text in (samples.AITER, samples.AITER_BF16, samples.TIMINGS):
        found, report = results(TABLE[change](text))
        assert (found, report.left) == (results(text)[0], [])
    assert workload(TABLE[change](samples.SHAPES))[0] == workload(samples.SHAPES)[0]


def test_tunableop_and_hipblaslt_from_a_spreadsheet():
    validators, rest = samples.TUNABLEOP.split("Gemm", 1)
    assert results(validators.replace(",", ";") + continental("Gemm" + rest))[0] == results(samples.TUNABLEOP)[0]
    assert results(continental(samples.HIPBLASLT))[0] == results(samples.HIPBLASLT)[0]


def test_an_aiter_header_in_words():
    spaced = samples.AITER.replace("kernelName", "Kernel Name").replace("splitK", "Split K").replace("errR", "Err R")
    assert results(spaced)[0] == results(samples.AITER)[0]


def test_thousands_separators_are_read_where_they_can_mean_nothing_else():
    expected = {"gemm:m=1,n=4096,k=1048576,dtype=bf16": 1}
    assert workload('M,N,K\n1.0,"4,096","1,048,576"')[0] == expected
    assert workload("M;N;K\n1;4.096;1 048 576")[0] == expected
    assert results("m;n;k;dtype;instance;time_us\n1;2;3;fp16;a;1.234\n1;2;3;fp16;b;0,5")[0][0].time_us == 1234


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("m;n;k;dtype;instance;time_us\n1;2;3;fp16;a;1.234", "line 2: time_us '1.234' could be 1.234 or 1234"),
        ("M;N;K\n1.000;2;3", "could be 1.000 or 1000"),
        ("M,N,K,m\n1,2,3,4", "'m' appears twice"),
        ("M,N\n1,2", "columns M, N and K"),
        (samples.SHAPES.encode("utf-16"), "not UTF-8"),
        (gzip.compress(samples.SHAPES.encode())[:-9], "cut short"),
        ("M,N,K\n" + "1" * (1 << 20), "line 2 is longer"),
        (" \n", "is empty"),
    ],
    ids=range(8),
)
def test_a_file_that_cannot_be_read_names_the_cause(content, message):
    with pytest.raises(FormatError, match=message):
        workload(content)


def test_a_compressed_file_is_bounded_by_its_unpacked_size():
    with pytest.raises(FormatError, match="larger than the limit"):
        workload(gzip.compress(b"\n" * 100_000), max_bytes=1000)


def test_bad_rows_are_left_by_line_and_reason():
    calls, report = workload("M,N,K\n1,2,3\n1,2\n1,2,x\n1,2,3,5\n1,2.5,3\n# a comment\n#N/A,2,3\n")
    assert calls == {"gemm:m=1,n=2,k=3,dtype=bf16": 1}
    assert report.lines()[2:] == [
        "  left line 3: has 2 cells, but the header has 3",
        "  left line 4: k: 'x' is not a number",
        "  left line 5: has 4 cells, but the header has 3",
        "  left line 6: n: '2.5' is not a whole number in range",
        "  left line 8: m: '#N/A' is not a number",
    ]


ODD = [
    "",
    "0",
    "-1",
    "nan",
    "inf",
    "1e999",
    "9" * 5000,
    "9" * 18,
    "\0",
    '"',
    "\n",
    "\r",
    "²",
    "٣",
    "x",
    "{",
    "null",
    "[]",
]


@st.composite
def damaged(draw):
    text = draw(st.sampled_from([*samples.RESULTS.values(), *samples.WORKLOADS.values()]))
    pieces = re.findall(r"[A-Za-z]+|\d+|.", text, re.DOTALL)
    replacements = st.sampled_from(ODD) | st.sampled_from(pieces) | st.text(max_size=3)
    for _ in range(draw(st.integers(1, 4))):
        start = draw(st.integers(0, len(pieces)))
        pieces[start : start + draw(st.sampled_from([0, 1, 1, 1, 5, 1000]))] = [draw(replacements)]
    return "".join(pieces).encode(errors="replace")


@settings(max_examples=int(os.environ.get("TILEPICK_EXAMPLES", 400)), derandomize=True, deadline=None, database=None)
@given(damaged() | st.binary(max_size=50))
def test_no_input_gives_a_traceback_or_a_result_that_cannot_be_stored(content):
    with suppress(TilepickError):
        found, report = results(content)
        assert report.taken == len(found)
        assert all((m.outcome == "ok") == bool(Result.of(m).time_us) for m in found)
    with suppress(TilepickError):
        assert all(calls > 0 for calls in workload(content, tokens=(1, 512))[0].values())
