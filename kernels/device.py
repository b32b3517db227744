"""Device names, ARCH-UNITS[-MODEL], and the name of this host."""

import os
import platform
import re
import sys
from contextlib import suppress
from dataclasses import dataclass
from functools import cache, lru_cache
from pathlib import Path

from .errors import FieldError, MissingDevice
from .launch import ceil_div
from .targets import TARGETS, Target, find_target

_NAME = re.compile(r"([a-z0-9]{1,16})-([1-9][0-9]{0,3})(?:-([a-z0-9][a-z0-9-]{0,39}))?")

# How a product's name becomes a MODEL. Generated C++ does the same with these.
BRAND_MARKS = ("(r)", "(tm)")
BRAND_WORDS = (
    "nvidia", "geforce", "tesla", "amd", "instinct", "radeon", "intel", "graphics", "oam", "vf", "cpu", "processor"
)  # fmt: skip
MODEL_ALIASES = {"h100-80gb-hbm3": "h100"}  # the driver's name for the SXM board, which is the plain H100
LONGEST_MODEL = 40
_BRAND = re.compile("|".join([*map(re.escape, BRAND_MARKS), *(rf"\b{word}\b" for word in BRAND_WORDS)]))

_X86_LEVELS = {
    "x86v4": {"avx512f", "avx512bw", "avx512cd", "avx512dq", "avx512vl"},
    "x86v3": {"avx2", "bmi2", "f16c", "fma", "movbe"},
}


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
        return host_device()
    match = _NAME.fullmatch(lowered)
    if match is None:
        raise FieldError("device", f"{name[:80]!r} is not ARCH-UNITS[-MODEL], such as gfx942-304-mi300x, or cpu")
    return Device(find_target(match[1], "device").arch, int(match[2]), match[3] or "")


def model_name(product: str) -> str:
    """The MODEL of a device's name, from what the driver calls the product."""
    model = "-".join(re.findall(r"[a-z0-9]+", _BRAND.sub(" ", product.lower())))
    for spelled, meant in MODEL_ALIASES.items():
        model = model.replace(spelled, meant)
    return model[:LONGEST_MODEL].rstrip("-")


def usable_cores() -> int:
    """The cores that this process may use, within a container's quota."""
    cores = len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1
    with suppress(OSError, ValueError):
        quota, period = Path("/sys/fs/cgroup/cpu.max").read_text().split()
        cores = min(cores, ceil_div(int(quota), int(period)))
    return cores


@cache
def host_device() -> Device:
    if sys.platform != "linux":
        raise MissingDevice("the cpu device needs Linux")
    with Path("/proc/cpuinfo").open() as file:
        facts = dict(re.findall(r"^(.+?)\s*: (.*)$", file.read(8192), re.MULTILINE))
    flags = set(facts.get("flags", "").split())
    levels = [level for level, needed in _X86_LEVELS.items() if needed <= flags]
    if not levels and platform.machine() != "aarch64":
        raise MissingDevice("the cpu device needs x86-64 with AVX2, or 64-bit Arm")
    product = re.sub(r"@.*|\d+-Core.*|with .*", "", facts.get("model name", ""))
    return Device(levels[0] if levels else "arm64", usable_cores(), model_name(product))
