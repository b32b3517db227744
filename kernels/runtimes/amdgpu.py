"""What Linux's amdgpu driver says of a GPU in sysfs. A virtual machine or a container may hide any of its files."""

import time
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

PCI_DEVICES = Path("/sys/bus/pci/devices")

# By PCI device id, as libdrm's amdgpu.ids names them. Where that file is old or missing, HIP has no name for these.
# A Radeon's id is shared by several products, and an MI250's by two.
_MODELS = {
    0x738C: "mi100",
    0x740F: "mi210",
    0x74A0: "mi300a",
    **dict.fromkeys((0x74A1, 0x74B5), "mi300x"),
    **dict.fromkeys((0x74A9, 0x74BD), "mi300x-hf"),
    **dict.fromkeys((0x74A2, 0x74B6), "mi308x"),
    0x74A8: "mi308x-hf",
    **dict.fromkeys((0x74A5, 0x74B9), "mi325x"),
    **dict.fromkeys((0x75A0, 0x75B0), "mi350x"),
    **dict.fromkeys((0x75A3, 0x75B3), "mi355x"),
}

_IDLE_PERCENT = 20
_SETTLE_S = 2.0  # the load is a moving average, which has to forget our own work
_HEAT_MARGIN = 1000  # in millidegrees: the firmware holds a hot GPU just under its limit


def _read(path: Path) -> str:
    with suppress(OSError):
        return path.read_text().strip()
    return ""


@dataclass(frozen=True, slots=True)
class Card:
    folder: Path

    @classmethod
    def at(cls, bus_id: str) -> "Card":
        """HIP numbers the partitions of a GPU as PCI functions, which the bus does not have."""
        return cls(PCI_DEVICES / f"{bus_id.lower().partition('.')[0]}.0")

    @property
    def model(self) -> str | None:
        return _MODELS.get(int(_read(self.folder / "device") or "0", 16))

    def overheated(self) -> bool:
        for sensor in self.folder.glob("hwmon/hwmon*/temp*_input"):
            now, limit = _read(sensor), _read(sensor.with_name(sensor.name.replace("input", "crit")))
            if now and limit and 0 < int(limit) <= int(now) + _HEAT_MARGIN:
                return True
        return False

    def stays_busy(self) -> bool:
        """Call it while this process runs nothing. The load is that of all partitions, so it tells nothing of one."""
        if _read(self.folder / "current_compute_partition") not in ("", "SPX"):
            return False
        end_s = time.monotonic() + _SETTLE_S
        while int(_read(self.folder / "gpu_busy_percent") or 0) > _IDLE_PERCENT:
            if time.monotonic() > end_s:
                return True
            time.sleep(0.05)
        return False
