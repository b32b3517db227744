"""Measurements in columns: the form in which they enter a snapshot."""

import struct
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from math import nan, sqrt
from statistics import median
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ..kernels.instance import Instance
from ..kernels.measurement import Measurement, Outcome, Stage
from .builds import Build, code_tag, launch_tag

# What a snapshot keeps of one measurement. `sequence` is its id in the database, which orders and deduplicates.
RECORD = np.dtype(
    [
        ("sequence", "<i8"),
        ("instance", "<u4"),
        ("origin", "<u4"),
        ("time_us", "<f4"),  # nan: none
        ("noise", "<f4"),
        ("workspace_bytes", "<i8"),  # -1: not known
        ("date", "<u4"),  # Unix seconds; 0: not known
        ("code", "<u4"),  # the evidence key, as two tags; see builds.py
        ("launch", "<u4"),
    ]
)
UNPACK_RECORDS = struct.Struct("<qIIffqIII").iter_unpack
ROW = np.dtype([("problem", "<i8"), *RECORD.descr])

Records = NDArray[np.void]

_WITH = " with "


class Origin(NamedTuple):
    """The part of a measurement that many share."""

    outcome: Outcome
    stage: Stage
    protocol: str
    toolchain: str = ""
    node: str = ""
    reproduced: bool = False

    @property
    def node_toolchain(self) -> str:
        """Without another library's part: what was timed side by side shares this."""
        return self.toolchain if self.stage == "import" else split_toolchain(self.toolchain)[0]

    @property
    def library_version(self) -> str:
        return split_toolchain(self.toolchain)[1]


class Run(NamedTuple):
    """One check of an instance on a problem, whether or not it was timed."""

    instance: Instance
    device: str
    problem: str  # its key
    origin: Origin
    code: int
    launch: int
    sequence: int
    date: int


def build_of(measurement: Measurement) -> Build:
    """What a result that has a source hash says of its source."""
    toolchain, _ = split_toolchain(measurement.toolchain)
    hashes = measurement.source_hash, toolchain, measurement.code_hash
    return Build(measurement.instance.id, *hashes, measurement.node, measurement.launch_hash.partition(":")[2])


def split_toolchain(joint: str) -> tuple[str, str]:
    node_toolchain, _, library_toolchain = joint.partition(_WITH)
    return node_toolchain, library_toolchain


def joint_toolchain(node_toolchain: str, library_toolchain: str) -> str:
    """What to store with another library's result, which goes stale when either part changes."""
    return f"{node_toolchain}{_WITH}{library_toolchain}" if library_toolchain else node_toolchain


@dataclass(frozen=True, slots=True)
class Results:
    """Rows of dtype ROW, whose `problem`, `instance` and `origin` are keys of the three mappings."""

    rows: Records
    problems: Mapping[int, tuple[str, str]]  # device name and problem key
    instances: Mapping[int, Instance]
    origins: Mapping[int, Origin]
    builds: Collection[Build] = ()
    ranges: Collection[tuple[str, int, str]] = ()  # tuned ones: the device, the id in the database, and the key

    @classmethod
    def of(cls, numbered: Iterable[tuple[int, Measurement]]) -> "Results":
        problems: dict[tuple[str, str], int] = {}
        instances: dict[Instance, int] = {}
        origins: dict[Origin, int] = {}
        measurements = list(numbered)
        builds = {build_of(m) for _, m in measurements if m.source_hash}
        rows = (
            (
                problems.setdefault((m.device, m.problem.key), len(problems)),
                sequence,
                instances.setdefault(m.instance, len(instances)),
                origins.setdefault(
                    Origin(m.outcome, m.stage, m.protocol, m.toolchain, m.node, m.reproduced), len(origins)
                ),
                nan if m.time_us is None else m.time_us,
                noise_of(m.samples_us),
                -1 if m.workspace_bytes is None else m.workspace_bytes,
                int(m.date.timestamp()) if m.date else 0,
                code_tag(m.code_hash, m.launch_hash, m.source_hash),
                launch_tag(m.launch_hash),
            )
            for sequence, m in measurements
        )
        table = np.fromiter(rows, ROW)
        return cls(table, dict(enumerate(problems)), dict(enumerate(instances)), dict(enumerate(origins)), builds)


def stripped(rows: Records) -> Records:
    """ROWs as RECORDs."""
    records = np.empty(len(rows), RECORD)
    for name in RECORD.names or ():
        records[name] = rows[name]
    return records


def merged(batches: Sequence[Results], instances: Sequence[Instance] = (), origins: Sequence[Origin] = ()) -> Results:
    """One batch, numbered densely from 0. The instances and origins given keep their places."""
    problem_index: dict[tuple[str, str], int] = {}
    instance_index = {instance: index for index, instance in enumerate(instances)}
    origin_index = {origin: index for index, origin in enumerate(origins)}
    rows = np.concatenate([batch.rows for batch in batches]) if batches else np.empty(0, ROW)
    start = 0
    for batch in batches:
        part = rows[start : start + len(batch.rows)]
        start += len(part)
        part["problem"] = _renumbered(part["problem"], batch.problems, problem_index)
        part["instance"] = _renumbered(part["instance"], batch.instances, instance_index)
        part["origin"] = _renumbered(part["origin"], batch.origins, origin_index)
    return Results(rows, dict(enumerate(problem_index)), dict(enumerate(instance_index)), dict(enumerate(origin_index)))


def _renumbered(column: NDArray[Any], values: Mapping[int, Any], index: dict[Any, int]) -> NDArray[np.int64]:
    used, places = np.unique(column, return_inverse=True)
    return np.array([index.setdefault(values[old], len(index)) for old in used.tolist()], np.int64)[places]


def rounded(value: float) -> float:
    """Without the digits that single precision made up."""
    return float(f"{value:.6g}")


def noise_of(samples_us: Sequence[float]) -> float:
    """The standard error of the samples' median, as a share of it; 0 where there are too few to tell."""
    if len(samples_us) < 3 or (middle := median(samples_us)) <= 0:
        return 0.0
    # The mean deviation is steadier than the median one on a handful of samples; capping it ignores a stray one.
    deviations = sorted(abs(sample - middle) for sample in samples_us)[1:]
    cap = 4 * median(deviations)
    mean_deviation = sum(min(deviation, cap) for deviation in deviations) / len(deviations)
    return 1.57 * mean_deviation / middle / sqrt(len(samples_us))
