"""What a device's arithmetic and memory allow, to show a result against. Selection does not use it."""

from collections.abc import Collection
from typing import NamedTuple

from ..kernels.device import Device
from ..kernels.targets import PUBLISHED
from .predictor import cost_model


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
