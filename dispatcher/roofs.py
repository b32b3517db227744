"""What a device's arithmetic and memory allow, to show a result against. Selection does not use it."""

from collections.abc import Collection
from typing import NamedTuple

from ..kernels.device import Device
from .predictor import cost_model

# The vendors' dense 16-bit TFLOP/s, which 8-bit operands double, and memory TB/s.
PUBLISHED = {
    "gfx942-304-mi300x": (1307, 5.3),
    "gfx942-304-mi325x": (1307, 6.0),
    "gfx950-256-mi355x": (2500, 8.0),
    "sm90-132-h100": (989, 3.35),
    "sm90-132-h200": (989, 4.8),
}


class Roof(NamedTuple):
    peaks_tflops: list[float]  # one for each width of operand, the lowest first
    terabytes_per_s: float
    published: bool  # otherwise the predictor's rough rates, which a result can exceed


def roof_of(device: Device, operand_bytes: Collection[float]) -> Roof:
    if device.name in PUBLISHED and set(operand_bytes) <= {1, 2}:
        tflops, terabytes_per_s = PUBLISHED[device.name]
        return Roof(sorted(tflops * 2 / width for width in operand_bytes), terabytes_per_s, True)
    units = [cost_model.rates(device.target, width) for width in operand_bytes]
    peaks = sorted({unit.flops_per_us * device.units / 1e6 for unit in units})
    return Roof(peaks, units[0].memory_bytes_per_us * device.units / 1e6, False)
