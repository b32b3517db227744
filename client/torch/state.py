"""What the process has been told to use, and the count of what it has run."""

import threading
from collections import Counter
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from typing import Any
from weakref import WeakSet

import torch

from ...kernels.problem import Problem
from ..dispatcher import Dispatcher
from .choices import Choice, Chooser, find_chooser

MAX_TALLIES = MAX_IDLE = 1 << 16


@dataclass(slots=True, eq=False)
class Tally:
    """The calls of one kind that went one way. Threads add to it without a lock, so it may miss a few."""

    what: Problem | str  # a name, for a call that is no problem of ours
    device: torch.device
    flops: int  # of one call
    choice: Choice
    calls: int = 0


class Thread(threading.local):
    """A launch's arguments are rewritten at each call, so every thread has its own plans."""

    def __init__(self) -> None:
        self.plans: dict[Hashable, Any] = {}
        # Plans that send their calls to PyTorch, under keys that are quicker to build than a whole signature.
        self.idle: dict[Hashable, Any] = {}

    def note_idle(self, key: Hashable, value: Any) -> None:
        if STATE.recordings:  # they have to see every call
            return
        if len(self.idle) >= MAX_IDLE:
            self.idle.clear()
        self.idle[key] = value


class State:
    """An operator's arguments cannot carry a dispatcher, so the process has one setting."""

    def __init__(self) -> None:
        self.dispatchers: Sequence[Dispatcher] = ()
        self.predicted = False
        self.thread = Thread()
        self.recordings: list[Counter[Problem]] = []
        self.tallies: dict[Hashable, Tally] = {}
        self.choosers: dict[torch.device, Chooser | None] = {}
        # The back end's graphs: all that are alive, those that have run since `use`, and those that await tuning.
        self.graphs: WeakSet[Any] = WeakSet()
        self.graphs_run: list[Any] = []
        self.surveyed: list[Any] | None = None

    def chooser(self, device: torch.device) -> Chooser | None:
        if device not in self.choosers:
            self.choosers[device] = find_chooser(self.dispatchers, device, self.predicted)
        return self.choosers[device]

    def tally(self, what: Problem | str, device: torch.device, flops: int, choice: Choice) -> Tally:
        key = (what, device, flops, choice.reason, choice.winner and choice.winner.instance.id)
        new = Tally(what, device, flops, choice)
        return self.tallies.setdefault(key, new) if len(self.tallies) < MAX_TALLIES else self.tallies.get(key, new)


STATE = State()


def use(*dispatchers: Dispatcher, predicted: bool = False) -> None:
    """Let these answer for all operators, each for the devices of its name. With none, PyTorch runs everything.

    Only measured winners are launched, unless `predicted` also admits verified instances that were not timed
    against PyTorch on that very problem. A compiled graph whose choice of kernels changes is compiled again.
    """
    STATE.dispatchers, STATE.predicted = dispatchers, predicted
    STATE.thread, STATE.tallies, STATE.choosers, STATE.graphs_run = Thread(), {}, {}, []
    for graph in list(STATE.graphs):
        graph.follow()
