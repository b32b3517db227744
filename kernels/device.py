"""Device names: ARCH-UNITS[-MODEL]."""

import re
from dataclasses import dataclass
from functools import lru_cache

from .errors import FieldError
from .targets import TARGETS, Target, find_target

_NAME = re.compile(r"([a-z0-9]{1,16})-([1-9][0-9]{0,3})(?:-([a-z0-9][a-z0-9-]{0,39}))?")


@dataclass(frozen=True, slots=True)
class Device:
    arch: str
    units: int
    model: str = ""

    @property
    def name(self) -> str:
        return f"{self.arch}-{self.units}-{self.model}" if self.model else f"{self.arch}-{self.units}"

    @property
    def target(self) -> Target:
        return TARGETS[self.arch]

    @property
    def family(self) -> "Device":
        """The device with no model, under which most imports are stored."""
        return Device(self.arch, self.units)


@lru_cache(maxsize=1024)
def parse_device(name: str) -> Device:
    """Read a device name. `cpu` stands for this host's."""
    lowered = name.lower()
    if lowered == "cpu":
        from .runtimes.host import host_device

        return host_device()
    match = _NAME.fullmatch(lowered)
    if match is None:
        raise FieldError("device", f"{name[:80]!r} is not ARCH-UNITS[-MODEL], such as gfx942-304-mi300x, or cpu")
    return Device(find_target(match[1], "device").arch, int(match[2]), match[3] or "")
