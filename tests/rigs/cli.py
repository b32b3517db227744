"""Run the tilepick command inside the test's process."""

import io
from contextlib import redirect_stderr, redirect_stdout
from typing import NamedTuple

from tilepick.cli.main import main


class Finished(NamedTuple):
    code: int
    out: str
    err: str


def tilepick(*arguments, check=True):
    out, err = io.StringIO(), io.StringIO()
    code = 0
    with redirect_stdout(out), redirect_stderr(err):
        try:
            main([str(argument) for argument in arguments])
        except SystemExit as stop:
            code = stop.code or 0
    assert code == 0 or not check, err.getvalue()
    return Finished(code, out.getvalue(), err.getvalue())
