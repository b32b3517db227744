"""From a model to a faster model on this machine's own device, with no service and no files to manage."""

import subprocess
import sys
import warnings
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import torch

from ...kernels.errors import TilepickError
from ...kernels.problem import Problem
from ..dispatcher import Dispatcher
from .choices import local_device
from .recording import record, save_workload
from .reporting import all_tallies
from .state import STATE, use
from .switching import switch


@contextmanager
def tuning(model: torch.nn.Module | None = None, *, ranges: bool = True) -> Iterator[None]:
    """Tune what the block runs, and `use` the results. An eager model is given here, and is left switched.

    The results are kept in the default database, so a second run tunes nothing.
    """
    with surveying(), record(model) as calls:
        yield
    if model is not None:
        switch(model)
    devices = {tally.device for tally in all_tallies() if isinstance(tally.what, Problem)}
    gpus = {device for device in devices if device.type != "cpu"}
    names = sorted({local.device.name for device in gpus or devices if (local := local_device(device))})
    if names:
        tune_in_rounds(calls, lambda wanted: [_tune(wanted, name, ranges) for name in names])


def tune_in_rounds(calls: Counter[Problem], tune: Callable[[Counter[Problem]], Sequence[Dispatcher]]) -> None:
    """Tune the problems and `use` the results. Where a fusion of a graph loses, its parts are tuned next.

    `tune` gets the earlier rounds' problems again, since those may be the ones that show that sizes vary.
    """
    runs = [(graph, list(graph.runs)) for graph in STATE.graphs_run]
    wanted: Counter[Problem] = Counter()
    while calls.keys() - wanted.keys():
        wanted |= calls
        use(*tune(wanted))
        calls = sum((graph.wanted(sizes) for graph, seen in runs for sizes in seen), Counter())


@contextmanager
def surveying() -> Iterator[None]:
    """Graphs that are traced meanwhile run with no generated code, and are compiled at their first call afterwards."""
    graphs: list[Any] = []
    outer, STATE.surveyed = STATE.surveyed, graphs
    try:
        yield
    finally:
        STATE.surveyed = outer
        for graph in graphs:
            graph.recompile()


def _tune(calls: Counter[Problem], device: str, ranges: bool) -> Dispatcher:
    """By the command, which shows the progress, and whose crashes and memory are not the model's."""
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()
        torch.cuda.empty_cache()
    with TemporaryDirectory() as folder:
        workload, snapshot = Path(folder, "workload.txt"), Path(folder, "snapshot")
        save_workload(calls, workload, ranges)
        tuned = _tilepick("tune", workload, "--device", device, "--here")
        if not _tilepick("snapshots", "save", snapshot, "--device", device, "--name", "live"):
            raise TilepickError("nothing could be tuned; the reason is printed above")
        if not tuned:
            warnings.warn("tilepick could not tune every problem, and leaves the rest to PyTorch", stacklevel=4)
        return Dispatcher.load(snapshot, device)


def _tilepick(*arguments: Path | str) -> bool:
    command = [sys.executable, "-m", "tilepick.cli.main", *map(str, arguments)]
    return subprocess.run(command, stdout=subprocess.DEVNULL, check=False).returncode == 0
