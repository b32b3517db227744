"""A device's problems with their answers. A page selects only for those that it shows, however many there are."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from random import Random
from statistics import geometric_mean
from weakref import WeakKeyDictionary

from ...dispatcher.predictor import cost_model
from ...dispatcher.selection import NoInstance, Selection, select
from ...dispatcher.snapshot import Snapshot, Table
from ...kernels.device import Device
from ...kernels.problem import Problem
from ..tuned import tuned_keys
from .charts import Dot
from .rendering import Links, figure

_sorted_keys: WeakKeyDictionary[Table, list[str]] = WeakKeyDictionary()


@dataclass(frozen=True)
class Answered:
    problem: Problem
    selection: Selection | None  # None: no known instance can run it
    estimate_us: float  # its time, or else the least that the device could take

    @property
    def source(self) -> str:
        return self.selection.source if self.selection else "none"

    @property
    def timed(self) -> bool:
        """Here, or at the sizes on either side. Otherwise no speed is worked out from its time, or plotted."""
        return self.source in ("measured", "range", "imported", "stale")

    @property
    def time_us(self) -> float:
        assert self.selection is not None
        return self.selection.time_us

    @property
    def vendor_time_us(self) -> float | None:
        return self.selection.evidence.get("vendor_time_us") if self.selection and self.timed else None

    @property
    def gain(self) -> float | None:
        return self.selection.evidence.get("gain_over_vendor") if self.selection and self.timed else None

    @property
    def tflops(self) -> float:
        return self.problem.flops / self.time_us / 1e6

    @property
    def gigabytes_per_s(self) -> float:
        return self.problem.traffic_bytes / self.time_us / 1e3

    @property
    def intensity(self) -> float:
        return self.problem.flops / max(self.problem.traffic_bytes, 1)

    def dot(self, x: float, y: float, link: Links) -> Dot:
        assert self.selection is not None
        tip = f"{self.problem}\n{self.selection.instance.name}\n{figure(self.time_us, 4)} µs"
        return Dot(x, y, tip, link("problem", device=self.selection.device.name, key=self.problem.key))


def answer(snapshot: Snapshot, device: Device, problem: Problem, top: int = 1) -> Answered:
    """What the service would say. Looking counts no miss."""
    try:
        selection = select(snapshot, device, problem, top=top)
    except NoInstance:
        return Answered(problem, None, cost_model.floor_us(problem, device))
    return Answered(problem, selection, selection.time_us)


def mean_gain(answers: Iterable[Answered]) -> tuple[float, int] | None:
    """Over the vendor default, with the number of problems on which that was timed too."""
    gains = [each.gain for each in answers if each.gain]
    return (geometric_mean(gains), len(gains)) if gains else None


def keys_of(snapshot: Snapshot, device: str) -> Sequence[str]:
    """The tuned ones, in the order of their sizes."""
    if (table := snapshot.tables.get(device)) is None:
        return []
    if (keys := _sorted_keys.get(table)) is None:
        keys = _sorted_keys[table] = sorted(tuned_keys(snapshot, device), key=_order)
    return keys


def served_keys(snapshot: Snapshot, device: Device) -> Sequence[str]:
    """With those of its family, whose results serve it too."""
    lists = [keys for name in snapshot.tables_of(device) if (keys := keys_of(snapshot, name))]
    return lists[0] if len(lists) == 1 else sorted(set().union(*lists), key=_order)


def _order(key: str) -> str:
    """The first size varies fastest. Padding on the left puts the numbers in order."""
    op, _, fields = key.partition(":")
    return op + "".join([field.rjust(24) for field in reversed(fields.split(","))])


def sample(keys: Sequence[str], most: int) -> Sequence[str]:
    """The same on every visit. A fixed step could fall in with a grid of sizes, and take one M only."""
    return keys if len(keys) <= most else Random(0).sample(keys, most)
