"""What to do with the calls of one signature."""

import warnings
from collections.abc import Callable
from typing import Any

import torch

from ...dispatcher.selection import NoInstance, Selection
from ...dispatcher.snapshot import Snapshot
from ...kernels.errors import TilepickError
from ...kernels.problem import Problem
from .choices import PYTORCH_WON, UNTUNED, Choice
from .launching import Form, Launcher
from .state import STATE

TorchCall = Callable[..., Any]


class Plan:
    """PyTorch makes these calls, for a reason that no tuning can change."""

    problem: Problem | None = None
    launcher: Launcher | None = None

    def __init__(self, what: Problem | str, device: torch.device, flops: int, reason: str, fallback: TorchCall) -> None:
        self.fallback = fallback
        self.is_idle = True  # its calls are PyTorch's, just as the caller would have made them
        self.tally = STATE.tally(what, device, flops, Choice(reason=reason))

    def follow(self) -> None:
        """Catch up with the dispatcher, which counts that as a call."""

    def still_idle(self) -> bool:
        """Whether an idle plan is so for one more call, which is then counted."""
        self.tally.calls += 1
        return True


class ProblemPlan(Plan):
    """It follows the dispatcher's answer as that changes."""

    problem: Problem

    def __init__(self, form: Form, vendor: Callable[[str], TorchCall]) -> None:
        super().__init__(form.problem, form.device, form.problem.flops, UNTUNED, vendor(""))
        self.problem = form.problem
        self._form = form
        self._vendor = vendor
        self._chooser = STATE.chooser(form.device)
        self._dispatcher = self._chooser.dispatcher if self._chooser else None
        self._selection: Selection | None = None
        self._unanswered: Snapshot | None = None  # one under which the dispatcher knew no instance

    def follow(self) -> None:
        dispatcher = self._dispatcher
        if dispatcher is None or (self._unanswered is not None and self._unanswered is dispatcher.snapshot):
            return
        try:
            selection = dispatcher.select(self.problem)
        except NoInstance:
            selection, self._unanswered = None, dispatcher.snapshot
        if selection is not self._selection:
            self._adopt(selection)

    def still_idle(self) -> bool:
        dispatcher = self._dispatcher
        if dispatcher is not None:
            try:
                if self._selection is None:
                    same = self._unanswered is dispatcher.snapshot
                else:
                    same = self._selection is dispatcher.select(self.problem)
            except NoInstance:
                return False
            if not (same and self.is_idle):
                return False
        self.tally.calls += 1
        return True

    def _adopt(self, selection: Selection | None) -> None:
        assert self._chooser is not None
        choice, self.launcher = self._chooser.for_eager_call(selection), None
        if choice.winner is not None:
            try:
                self.launcher = self._chooser.launcher(self._form, choice.winner)
            except TilepickError as error:
                warnings.warn(f"tilepick leaves a call to PyTorch: {error}", stacklevel=1)
                choice = Choice(selection, reason=str(error))
        vendor_won = choice.reason == PYTORCH_WON and choice.selection is not None and choice.selection.instance.name
        self.fallback = self._vendor(vendor_won or "")
        self.is_idle = self.launcher is None and self.fallback == self._vendor("")
        self.tally = STATE.tally(self.problem, self._form.device, self.problem.flops, choice)
        self._selection = selection
