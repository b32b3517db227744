"""A model's problems and call counts, as a workload to tune."""

import io
import warnings
from collections import Counter
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

import torch

from ...formats.workload import write_workload
from ...kernels.errors import FieldError
from ...kernels.files import write_whole
from ...kernels.folding import fold_calls
from ...kernels.problem import Problem
from .state import STATE, Thread
from .switching import switched_for_now


@contextmanager
def record(
    model: torch.nn.Module | None = None, path: Path | str | None = None, *, ranges: bool = True
) -> Iterator[Counter[Problem]]:
    """Count the problems that reach our operators, from all threads, and write them to `path` at the end.

    The model is switched meanwhile, so the problems are those that `switch` will ask for. A model that is compiled
    with our back end need not be given: its graphs count their own problems. Where the sizes varied, the file has
    `ranges` in place of them.
    """
    if model is not None and not isinstance(model, torch.nn.Module):
        raise FieldError("model", "must be a torch.nn.Module; to record without one, use record(path=...)")
    if path is not None and not Path(path).parent.is_dir():
        raise FieldError("path", f"there is no folder {Path(path).parent}")
    calls: Counter[Problem] = Counter()
    with ExitStack() as stack:
        if model is not None:
            stack.enter_context(switched_for_now(model))
        STATE.recordings = [*STATE.recordings, calls]
        STATE.thread = Thread()  # no thread may take a short way round the count
        try:
            yield calls
        finally:
            STATE.recordings = [other for other in STATE.recordings if other is not calls]
    if not calls:
        warnings.warn("tilepick recorded no call: tilepick.client.torch.report() says why", stacklevel=3)
    elif path is not None:
        save_workload(calls, Path(path), ranges)


def save_workload(calls: Counter[Problem], path: Path, ranges: bool) -> None:
    text = io.StringIO()
    write_workload(fold_calls(calls) if ranges else calls, text)
    write_whole(path, text.getvalue().encode())
