"""Tables and progress bars. Rich is slow to import and to lay out, so only a terminal that needs it gets it."""

import shutil
import sys
from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Protocol

GAP = "  "


def printable(text: str) -> str:
    """Names come from imported files, and must not drive the terminal."""
    if text.isprintable():
        return text
    return "".join(letter if letter.isprintable() else ascii(letter)[1:-1] for letter in text)


def tell(text: str) -> None:
    """A line for the person who watches, beside the command's output."""
    print(printable(text), file=sys.stderr)


def print_table(headers: Sequence[str], rows: Iterable[Sequence[str]], numbers: Collection[str] = ()) -> None:
    """The columns named in `numbers` are aligned right. A short row ends in empty cells."""
    lines = [[*map(printable, row), *[""] * (len(headers) - len(row))] for row in (headers, *rows)]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    if sys.stdout.isatty() and sum(widths) + len(GAP) * (len(widths) - 1) > shutil.get_terminal_size().columns:
        _print_folded(headers, lines[1:], numbers)
        return
    aligns = [str.rjust if header in numbers else str.ljust for header in headers]
    for cells in lines:
        print(GAP.join(align(cell, width) for align, cell, width in zip(aligns, cells, widths, strict=True)).rstrip())


def _print_folded(headers: Sequence[str], rows: Sequence[Sequence[str]], numbers: Collection[str]) -> None:
    from rich.console import Console
    from rich.table import Table

    table = Table(box=None, pad_edge=False, header_style=None)
    for header in headers:
        table.add_column(
            header, justify="right" if header in numbers else "left", no_wrap=header in numbers, overflow="fold"
        )
    for row in rows:
        table.add_row(*row)
    Console(markup=False, highlight=False, emoji=False).print(table)


class Advance(Protocol):
    def __call__(self, done: int, total: int | None = None, doing: str | None = None) -> None: ...


@contextmanager
def progress_bar(doing: str, total: int | None = None, *, counted: bool = True) -> Iterator[Advance]:
    """On standard error, if that is a terminal. It shows how many are done, or if not `counted`, what share."""
    if not sys.stderr.isatty():
        yield lambda done, total=None, doing=None: None
        return
    from rich import progress
    from rich.console import Console
    from rich.table import Column

    columns = (
        progress.BarColumn(20),
        progress.MofNCompleteColumn() if counted else progress.TaskProgressColumn(),
        progress.TimeElapsedColumn(),
        progress.TextColumn("{task.description}", markup=False, table_column=Column(no_wrap=True, ratio=1)),
    )
    # The bar shares the cores with what is being timed, so it is drawn seldom.
    bar = progress.Progress(*columns, console=Console(stderr=True), transient=True, refresh_per_second=2, expand=True)
    task = bar.add_task(printable(doing), total=total)

    def advance(done: int, total: int | None = None, doing: str | None = None) -> None:
        bar.update(task, completed=done, total=total, description=doing)

    with bar:
        yield advance
