"""Tables as people save them: any common separator, decimal commas, title lines, padding and blank rows."""

import csv
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import islice
from typing import TextIO

from . import values
from .report import RowError
from .source import Source

SEPARATORS = ",;\t|"
_TITLE_LINES = 50
_GROUPED = {mark: re.compile(rf"[-+]?[1-9]\d{{0,2}}([{mark} '’]\d{{3}})+") for mark in ".,"}  # noqa: RUF001
_FRACTION = re.compile(r"[-+]?[\d.,]*\d([.,])(\d+)(e[-+]?\d+)?%?", re.IGNORECASE)
_COMMENT = re.compile(r"\s*#(?![A-Z]+[!?/])")  # but not a spreadsheet's #N/A or #REF!
_FORMULA = ("=", "+", "-", "@")


def split(line: str, separator: str) -> list[str]:
    """One line's cells. No table of these tools has a cell of several lines, so a stray quote spoils only its row."""
    if separator == " ":  # columns that are lined up
        return line.split()
    if '"' not in line:
        return [cell.strip() for cell in line.split(separator)]
    try:
        return [cell.strip() for cell in next(csv.reader([line], delimiter=separator, skipinitialspace=True))]
    except csv.Error as error:
        raise RowError(str(error)) from None


def column_name(cell: str) -> str:
    return re.sub(r"\s+", "_", cell.lstrip("\ufeff#").strip().lower())


@dataclass(frozen=True, slots=True)
class Header:
    line: int
    separator: str
    columns: tuple[str, ...]


def find_header(source: Source, *required: str) -> Header | None:
    """The first line near the top that has all these columns."""
    filled = ((number, line) for number, line in enumerate(source.head, 1) if line.strip(SEPARATORS + " "))
    for number, line in islice(filled, _TITLE_LINES):
        for separator in SEPARATORS:
            if separator in line and len(line) < csv.field_size_limit():
                columns = tuple(map(column_name, split(line, separator)))
                if set(required) <= set(columns):
                    return Header(number, separator, columns)
        # Prose can name the columns too, so the next row has to fit.
        columns = tuple(map(column_name, line.removeprefix("#").split()))
        if set(required) <= set(columns):
            rows = (row.split() for row in source.head[number : number + 4] if row.strip("-= "))
            if len(cells := next(rows, [])) == len(columns) and cells[columns.index(required[0])].isdigit():
                return Header(number, " ", columns)
    return None


class Numbers:
    """Reads a table's numbers by the decimal mark that its cells show, and stops where they do not show one."""

    def __init__(self, source: Source, separator: str, lines: Iterable[str]) -> None:
        self._source = source
        marks = set()
        for line in lines:
            if len(line) >= csv.field_size_limit():
                continue
            for cell in split(line, separator):
                match = _FRACTION.fullmatch(cell)
                if match and not _GROUPED[match[1]].fullmatch(cell) and cell.count(match[1]) == 1:
                    marks.add(match[1])
        self._mark = marks.pop() if len(marks) == 1 else "." if separator == "," else ""

    def plain(self, line: int, name: str, text: str, *, whole: bool = False) -> str:
        """The cell as Python would write it."""
        if text.isdigit() or (self._mark == "." and not whole and values.is_number(text)):
            return text
        readings = {mark: reading for mark in ".," if (reading := _reading(text, mark, whole)) is not None}
        if len({float(reading) for reading in readings.values()}) < 2:
            # 4.096 is no size under a decimal point, but to call it 4096 would be a guess.
            if self._mark and self._mark not in readings and re.fullmatch(r"\d+\.\d{3}", text) and whole:
                return text
            return next(iter(readings.values()), text)
        if not self._mark:
            raise self._source.error(
                f"line {line}: {name} {text!r} could be {' or '.join(readings.values())}: "
                "save the table with commas between cells, decimal points and no thousands separators"
            )
        return readings[self._mark]


def _reading(text: str, mark: str, whole: bool) -> str | None:
    before, found, after = text.partition(mark)
    if _GROUPED["," if mark == "." else "."].fullmatch(before):
        before = re.sub(r"[^-\d]", "", before)
    elif "." in before:
        return None
    reading = f"{before}.{after}" if found else before
    return reading if values.is_number(reading) and (not whole or float(reading).is_integer()) else None


class Row:
    """Cells by lower-case column name. Each getter takes the names that a column has had, and reads the first."""

    __slots__ = ("_numbers", "cells", "line")

    def __init__(self, line: int, cells: dict[str, str], numbers: Numbers) -> None:
        self.line = line
        self.cells = cells
        self._numbers = numbers

    def text(self, *names: str) -> str:
        for name in names:
            if cell := self.cells.get(name):
                return cell[1:] if cell[0] == "'" and cell.lstrip("'").startswith(_FORMULA) else cell
        return ""

    def plain(self, *names: str, whole: bool = False) -> str:
        return self._numbers.plain(self.line, names[0], self.text(*names), whole=whole)

    def integer(self, *names: str, default: int | None = None) -> int:
        text = self.plain(*names, whole=True)
        return default if not text and default is not None else values.integer(names[0], text)

    def number(self, *names: str, default: float | None = None) -> float:
        text = self.text(*names)
        if not text and default is not None:
            return default
        value = values.number(names[0], self._numbers.plain(self.line, names[0], text.removesuffix("%").strip()))
        return value / 100 if text.endswith("%") else value

    def flag(self, *names: str) -> bool:
        return values.flag(names[0], self.text(*names))


def read_rows(source: Source, *required: str) -> Iterator[Row]:
    """The rows under a header that has these columns. Joined files may repeat it, or change it."""
    header = find_header(source, *required)
    assert header is not None
    numbers = Numbers(source, header.separator, source.head[header.line : header.line + 2000])
    columns: Sequence[str] = ()
    blank = header.separator + " "
    for number, line in source.lines():
        if not line.strip(blank) or number < header.line or (number > header.line and _COMMENT.match(line)):
            continue
        with source.row(number):
            cells = split(line.removeprefix("#") if number == header.line else line, header.separator)
            if not any(cell.strip("-=: ") for cell in cells):
                continue
            # Looking for one name first spares nearly every row the slower test.
            if number == header.line or (required[0] in line.lower() and _names_all(cells, required)):
                columns = _columns(source, number, cells)
                continue
            # aiter's own tables leave out their optional last column, `_tag`.
            if any(cells[len(columns) :]) or any(name[:1] not in "_" for name in columns[len(cells) :]):
                raise RowError(f"has {len(cells)} cells, but the header has {len(columns)}")
            yield Row(number, dict(zip(columns, cells, strict=False)), numbers)


def _names_all(cells: Sequence[str], required: Sequence[str]) -> bool:
    return {cell.lstrip("\ufeff# ").lower() for cell in cells}.issuperset(required)


def _columns(source: Source, line: int, cells: Sequence[str]) -> list[str]:
    columns = list(map(column_name, cells))
    if twice := [name for name, count in Counter(columns).items() if name and count > 1]:
        raise source.error(f"line {line}: the column {twice[0][:40]!r} appears twice")
    return columns


def write_rows(columns: Sequence[str], rows: Iterable[Mapping[str, object]], out: TextIO) -> None:
    writer = csv.writer(out, lineterminator="\n")
    writer.writerow(map(_as_text, columns))
    writer.writerows([_as_text(row.get(column, "")) for column in columns] for row in rows)


def _as_text(cell: object) -> object:
    """A cell that a spreadsheet will not run as a formula. `Row.text` undoes it."""
    if isinstance(cell, str) and cell.lstrip("'").startswith(_FORMULA) and not values.is_number(cell):
        return "'" + cell
    return cell
