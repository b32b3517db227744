"""The records of a comparison between two snapshots, or two toolchains."""

from typing import Annotated

from pydantic import Field

from ..kernels.instance import Trait
from .records import Record


class Winner(Record):
    id: str
    name: str
    source: str
    protocol: str
    time_us: float
    traits: dict[str, Trait] = Field(default_factory=dict)


class Change(Record):
    device: str
    problem: str
    before: Winner | None
    after: Winner | None
    speedup: Annotated[float | None, Field(description="Under 1: slower. Only between times of one protocol")]


class Comparison(Record):
    """The best known result of each problem, in two snapshots or under two toolchains."""

    problems: int
    faster: int
    slower: int
    switched: Annotated[int, Field(description="To another instance")]
    only_before: int
    only_after: int
    speedup: Annotated[float | None, Field(description="The geometric mean")]
    changes: Annotated[list[Change], Field(description="The worst first")]
