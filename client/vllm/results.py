"""The results that this process runs on. They never change, since compiled code and captured graphs rest on them."""

import hashlib
import os
from contextlib import suppress
from functools import cache
from pathlib import Path

import torch
from vllm.distributed import get_tp_group
from vllm.platforms import current_platform

from ...dispatcher.selection import NoInstance
from ...dispatcher.storage import dump_snapshot, load_snapshot
from ...kernels import vllm_engine
from ...kernels.errors import TilepickError
from ...kernels.problem import Problem
from ..dispatcher import Dispatcher
from ..torch.choices import local_device
from ..torch.state import STATE, use
from . import VARIABLE
from .verdicts import Verdicts

_REFRESH_S = 24 * 3600  # what the service learns is for the next start, and a refresh would hold up a step


class Results:
    """Only the first rank reads the file or asks the service, so that all ranks pick alike."""

    def __init__(self, source: str) -> None:
        self._service: Dispatcher | None = None
        kind = current_platform.device_type
        place = torch.device(kind, torch.cuda.current_device() if kind == "cuda" else None)
        self.verdicts: Verdicts | None = None
        self.reason = f"it cannot launch kernels on {place}"
        if (local := local_device(place)) is None:
            return
        self.device = local.device
        group = get_tp_group()
        snapshot = load_snapshot(group.broadcast_object(self._read(source) if group.is_first_rank else None))
        self.digest = _digest(snapshot.version)
        self.reason = f"{source} has no results for {self.device.name}"
        if self.device.name in snapshot.devices or _is_url(source):
            use(Dispatcher(snapshot, self.device))
            chooser = STATE.chooser(place)
            self.verdicts = Verdicts(chooser, self._note_miss) if chooser else None

    @property
    def judge(self) -> Verdicts:
        """For code that runs only while the plug-in is on."""
        assert self.verdicts is not None, self.reason
        return self.verdicts

    def _read(self, source: str) -> bytes:
        try:
            if _is_url(source):
                self._service = Dispatcher.connect(source, self.device, refresh_s=_REFRESH_S)
            dispatcher = self._service or Dispatcher.load(source, self.device)
        except (OSError, TilepickError) as error:
            raise TilepickError(f"{VARIABLE} must name a snapshot or a service: {error}") from None
        return dump_snapshot(dispatcher.snapshot.subset(self.device))

    def _note_miss(self, problem: Problem) -> None:
        if self._service is not None:
            with suppress(NoInstance):
                self._service.select(problem)

    def report_misses(self) -> None:
        if self._service is not None:
            self._service.refresh()


def _digest(version: str) -> str:
    """Of all that decides what a compiled graph calls."""
    files = sorted(file for name in ("vllm", "torch") for file in Path(__file__).parents[1].glob(f"{name}/*.py"))
    parts = [f"{version} {vllm_engine.installation()}".encode(), *(file.read_bytes() for file in files)]
    return hashlib.sha256(b"".join(parts)).hexdigest()


def _is_url(source: str) -> bool:
    return source.startswith(("http://", "https://"))


@cache
def results() -> Results:
    return Results(os.environ[VARIABLE])
