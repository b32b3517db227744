"""Selection inside the caller's process. The launch path is a dictionary look-up; the network is another thread's."""

import atexit
import os
import sys
import threading
import weakref
from collections import Counter
from collections.abc import Callable, Hashable, Iterable, Mapping
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from itertools import islice
from math import ceil
from pathlib import Path
from typing import Any, Self, TypedDict, Unpack

from ..dispatcher.selection import Constraints, NoInstance, Selection, select
from ..dispatcher.snapshot import Snapshot
from ..dispatcher.storage import dump_snapshot, read_snapshot
from ..kernels.cache import CodeCache
from ..kernels.device import Device, parse_device
from ..kernels.errors import FieldError
from ..kernels.files import write_whole
from ..kernels.ops.gemm import Gemm
from ..kernels.problem import Problem, make_problem, operations
from ..kernels.runtimes import local_devices
from .layers import Layer, layer_spelling
from .subscription import Subscription

MAX_ANSWERS = 1 << 14
REUSED = 4  # calls that earn the oldest answer another round
_REPORTED_US = 1e6  # the calls of a size in a tuned range are reported once they have taken this long
MAX_UNREPORTED = 10_000

# Held while an answer is worked out, and across a fork, so that a child inherits no half-built cache or held lock.
_SELECTING = threading.RLock()
_DISPATCHERS: "weakref.WeakSet[Dispatcher]" = weakref.WeakSet()
_FORKING = threading.Lock()
_HELD = ExitStack()  # the locks that the forking thread has taken


class Options(TypedDict, total=False):
    library: str | Iterable[str] | None  # default: all
    toolchain: str | None  # default: the bundle's, or else the device's current one
    deterministic: bool
    max_workspace: int | None
    bundles: Iterable[Path | str]  # with no compiler here, our instances are limited to these
    top: int  # the winner and its alternatives, in all; default 1


class _Slot:
    """An answer and its calls. Only callers write `calls` and only the reporter `reported`, so neither locks."""

    __slots__ = ("aged", "calls", "due_at", "key", "reported", "selection")

    def __init__(self, selection: Selection, key: str) -> None:
        self.selection = selection
        self.key = key  # the problem's
        self.calls = self.reported = self.aged = 0
        self.due_at = _worth_reporting(selection)  # kept, since every refresh asks it of every slot


def _worth_reporting(selection: Selection) -> int:
    """The calls of an answer that are worth a report."""
    if selection.source == "range":
        return ceil(_REPORTED_US / selection.time_us)
    return 1 if selection.is_miss else sys.maxsize


class Dispatcher:
    """Answers from a snapshot with the service's own selection code. Safe across threads and fork."""

    def __init__(self, snapshot: Snapshot, device: Device | str | None = None, **options: Unpack[Options]) -> None:
        self.device = _device(device)
        bundles = options.get("bundles") or ()
        self.bundles = options["bundles"] = tuple(map(Path, [bundles] if isinstance(bundles, str | Path) else bundles))
        self._given = _constraints(self.device, options)
        self._by_bundle = not options.get("toolchain")
        self.constraints = self._constraints_for(snapshot)
        self._top = options.get("top", 1)
        self._snapshot = snapshot
        self._slots: dict[Hashable, _Slot] = {}
        self._layers: dict[Hashable, Layer] = {}  # by the spelling of all but M
        self._unreported: Counter[Problem] = Counter()
        self._subscription: Subscription | None = None
        self._pinned = False
        _DISPATCHERS.add(self)

    @classmethod
    def connect(
        cls,
        url: str | None = None,
        device: Device | str | None = None,
        *,
        token: str | None = None,
        snapshot: str | None = None,
        refresh_s: float = 10,
        cache: Path | str | None = None,
        **options: Unpack[Options],
    ) -> Self:
        """Follow a service, or the named `snapshot` of it. While it is away, the copy in `cache` serves."""
        known = _device(device)
        if not (url := url or os.environ.get("TILEPICK_URL")):
            raise FieldError("url", "give the service's address, or set TILEPICK_URL")
        subscription = Subscription(url, token or os.environ.get("TILEPICK_TOKEN"), known, snapshot, refresh_s, cache)
        dispatcher = cls(subscription.first(), known, **options)
        dispatcher._subscription = subscription
        subscription.follow(dispatcher.refresh)
        return dispatcher

    @classmethod
    def load(cls, path: Path | str, device: Device | str | None = None, **options: Unpack[Options]) -> Self:
        """Answer from a saved snapshot, for good. The device defaults to the one that it was saved for."""
        snapshot = read_snapshot(Path(path))
        named = snapshot.saved_for
        return cls(snapshot, device or (named[0] if len(named) == 1 else None), **options)

    def gemm(self, m: int, n: int, k: int, dtype: str = "bf16", layout: str = "rcr", **fields: Any) -> Selection:
        key = (m, n, k, dtype, layout, *fields.items()) if fields else (m, n, k, dtype, layout)
        slot = self._slots.get(key) or (self._layers and self._from_layer(key, key[1:], m))
        if not slot:
            fields.update(m=m, n=n, k=k, dtype=dtype)
            if layout != "rcr":  # a fifth field given triples the set in which pydantic lists them
                fields["layout"] = layout
            slot = self._answer(key, make_problem("gemm", fields), key[1:])
        slot.calls += 1
        return slot.selection

    def select(self, problem: Problem) -> Selection:
        slot = self._slots.get(problem.key)
        if slot is None and isinstance(problem, Gemm):
            layer = layer_spelling(problem)
            slot = self._from_layer(problem.key, layer, problem.m) or self._answer(problem.key, problem, layer)
        elif slot is None:
            slot = self._answer(problem.key, problem)
        slot.calls += 1
        return slot.selection

    def operation(self, op: str, /, **fields: Any) -> Selection:
        """Any operation by name; `dispatcher.conv(...)` is short for `dispatcher.operation("conv", ...)`."""
        key = (op, *fields.items())
        slot = self._slots.get(key) or self._answer(key, make_problem(op, fields))
        slot.calls += 1
        return slot.selection

    def __getattr__(self, op: str) -> Callable[..., Selection]:
        if op not in operations():
            raise AttributeError(f"a Dispatcher has no attribute or operation {op!r}")
        return partial(self.operation, op)

    @property
    def snapshot(self) -> Snapshot:
        return self._snapshot

    @property
    def reports_misses(self) -> bool:
        return self._subscription is not None

    @property
    def version(self) -> str:
        """Dispatchers with one version and the same options give the same answers."""
        return self._snapshot.version

    def pin(self) -> str:
        """Keep the present answers, and return their version. Bars and revocations still come and go."""
        with _SELECTING:
            self._pinned = True
            return self.version

    def save(self, path: Path | str) -> None:
        write_whole(Path(path), dump_snapshot(self._snapshot.subset(self.device)))

    def refresh(self) -> bool:
        """Report the misses and fetch what is new, now. Returns whether the snapshot changed."""
        if (subscription := self._subscription) is None:
            return False
        with subscription.lock:
            latest = subscription.fetch()
            changed = latest is not None and self._adopt(latest)
            self._report(subscription)
        return changed

    def close(self) -> None:
        """Report the last misses and stop following the service. The answers remain."""
        if (subscription := self._subscription) is not None:
            with subscription.lock:
                self._report(subscription)
                self._subscription = None
                subscription.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _constraints_for(self, snapshot: Snapshot) -> Constraints:
        """Daemons that have the bundle and another compiler name both, and their results are of the bundle's code."""
        current = snapshot.toolchain(self.device.name)
        joined = self._by_bundle and self._given.toolchain in current.split("+")
        return replace(self._given, toolchain=current) if joined else self._given

    def _from_layer(self, key: Hashable, spelling: Hashable, m: int) -> _Slot | None:
        with _SELECTING:
            layer = self._layers.get(spelling)
            if layer is None or type(m) is not int or (selection := layer.answer(self._snapshot, m)) is None:
                return None
            if len(self._slots) >= MAX_ANSWERS:
                self._forget_oldest()
            return self._slots.setdefault(key, _Slot(selection, selection.key))

    def _answer(self, key: Hashable, problem: Problem, layer: Hashable = None) -> _Slot:
        with _SELECTING:
            if self._subscription is not None and not self._subscription.following:
                self._subscription.follow(self.refresh)
            try:
                selection = select(self._snapshot, self.device, problem, self.constraints, self._top)
            except NoInstance:
                self._note(problem, 1)
                raise
            if layer and selection.source == "range":
                self._layers.setdefault(layer, Layer()).learn(self._snapshot, selection, self.constraints)
            self._forget_oldest()
            return self._slots.setdefault(key, _Slot(selection, problem.key))

    def _forget_oldest(self) -> None:
        slots = self._slots
        while len(slots) >= MAX_ANSWERS:
            for oldest in list(islice(slots, 128)):
                old = slots.pop(oldest)
                if old.calls - old.aged >= REUSED:
                    slots[oldest], old.aged = old, old.calls
                elif old.calls >= old.due_at:
                    self._collect(old)

    def _adopt(self, latest: Snapshot) -> bool:
        with _SELECTING:
            earlier = self._snapshot
            snapshot = earlier.under(latest) if self._pinned else latest
            if snapshot.version == earlier.version:
                return False
            self._snapshot, self.constraints = snapshot, self._constraints_for(snapshot)
            if snapshot.derived is earlier.derived:  # only some problems' own results are new
                changed = snapshot.changed_since(earlier)
                slots = [slot for slot in self._slots.values() if slot.key in changed]
            else:
                slots, self._layers = list(self._slots.values()), {}
        # The known problems are answered again here, one at a time, so that no caller pays for the change.
        unanswered = set()
        for slot in slots:
            problem = slot.selection.problem
            with _SELECTING:
                self._collect(slot)
                try:
                    slot.selection = select(snapshot, self.device, problem, self.constraints, self._top)
                    slot.due_at = slot.reported + _worth_reporting(slot.selection)
                except NoInstance:
                    unanswered.add(slot)
        if unanswered:
            with _SELECTING:
                self._slots = {key: slot for key, slot in self._slots.items() if slot not in unanswered}
        return True

    def _collect(self, slot: _Slot) -> None:
        calls = slot.calls
        if calls >= slot.due_at:
            self._note(slot.selection.problem, calls - slot.reported)
        slot.reported, slot.due_at = calls, calls + _worth_reporting(slot.selection)

    def _note(self, problem: Problem, calls: int) -> None:
        if self._subscription is not None and (len(self._unreported) < MAX_UNREPORTED or problem in self._unreported):
            self._unreported[problem] += calls

    def _report(self, subscription: Subscription) -> None:
        with _SELECTING:
            busy = [slot for slot in self._slots.values() if slot.calls >= slot.due_at]
        busy.sort(key=lambda slot: (slot.reported - slot.calls) * slot.selection.time_us)
        for slot in busy:
            with _SELECTING:
                self._collect(slot)
        with _SELECTING:
            calls, self._unreported = self._unreported, Counter()
        if calls and not subscription.report(calls, self.constraints.toolchain):
            with _SELECTING:
                for problem, count in calls.items():
                    self._note(problem, count)

    def _forked(self) -> None:
        # The parent reports the calls so far. With no answers cached, the child's first call starts its own thread.
        self._slots, self._layers, self._unreported = {}, {}, Counter()
        if self._subscription is not None:
            self._subscription.forked()


def _device(device: Device | str | None) -> Device:
    if device is None:
        return local_devices()[0].device
    return parse_device(device) if isinstance(device, str) else device


def _constraints(device: Device, options: Mapping[str, Any]) -> Constraints:
    for name in options.keys() - Options.__annotations__.keys():
        raise FieldError(name, f"is not an option; known: {', '.join(Options.__annotations__)}")
    library, toolchain, launchable = options.get("library"), options.get("toolchain"), None
    if bundles := options.get("bundles"):
        code = CodeCache(bundles)
        manifests = [bundle.manifest for bundle in code.bundles if bundle.manifest.target == device.arch]
        if not manifests:
            raise FieldError("bundles", f"none is built for {device.arch}")
        toolchain = toolchain or manifests[0].toolchain
        launchable = code.launchable(device.target)
    libraries = frozenset([library] if isinstance(library, str) else library) if library else None
    return Constraints(
        libraries, toolchain, options.get("deterministic", False), options.get("max_workspace"), launchable
    )


@atexit.register
def _report_last_misses() -> None:
    for dispatcher in list(_DISPATCHERS):
        dispatcher.close()


def _before_fork() -> None:
    # A refresh in mid-exchange holds locks of the importer, the resolver and others, which a child would never get.
    _FORKING.acquire()
    for dispatcher in list(_DISPATCHERS):
        if (subscription := dispatcher._subscription) is not None:
            _HELD.enter_context(subscription.lock)
    _HELD.enter_context(_SELECTING)


def _after_fork() -> None:
    _HELD.close()
    _FORKING.release()


def _after_fork_in_child() -> None:
    _after_fork()
    for dispatcher in _DISPATCHERS:
        dispatcher._forked()


os.register_at_fork(before=_before_fork, after_in_parent=_after_fork, after_in_child=_after_fork_in_child)
