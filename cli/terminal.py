"""Where tables are printed."""

from rich.console import Console

PIPE_WIDTH = 1000


def plain_console(*, stderr: bool = False) -> Console:
    """Takes text as text, never as markup, and wraps no line that goes to a file or a pipe."""
    console = Console(stderr=stderr, markup=False, highlight=False, emoji=False)
    if not console.is_terminal:
        console.width = PIPE_WIDTH
    return console
