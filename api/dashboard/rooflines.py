"""Problems' speeds under what the device's arithmetic and memory allow."""

from collections.abc import Collection, Sequence
from typing import NamedTuple

from markupsafe import Markup

from ...dispatcher import physics
from ...kernels.device import Device
from . import charts
from .charts import Axis, Dot, Series
from .problems import Answered
from .rendering import Links, figure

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


class Roofline(NamedTuple):
    chart: Markup
    roof: Roof
    has_vendor: bool


def roof_of(device: Device, operand_bytes: Collection[float]) -> Roof:
    if device.name in PUBLISHED and set(operand_bytes) <= {1, 2}:
        tflops, terabytes_per_s = PUBLISHED[device.name]
        return Roof(sorted(tflops * 2 / width for width in operand_bytes), terabytes_per_s, True)
    units = [physics.rates(device.target, width) for width in operand_bytes]
    peaks = sorted({unit.flops_per_us * device.units / 1e6 for unit in units})
    return Roof(peaks, units[0].memory_bytes_per_us * device.units / 1e6, False)


def roofline(device: Device, others: Sequence[Answered], link: Links, focus: Answered | None = None) -> Roofline | None:
    timed = [each for each in (*others, focus) if each and each.timed and each.problem.flops]
    if not timed:
        return None
    roof = roof_of(device, {physics.element_bytes(each.problem.specialisation) for each in timed})
    peaks, bandwidth, _ = roof
    # Wide enough to show the ridge, wherever the problems lie.
    reach = [each.intensity for each in timed] + [peaks[0] / bandwidth / 8, peaks[-1] / bandwidth * 4]
    lines = [[Dot(x, min(peak, x * bandwidth)) for x in (min(reach), peak / bandwidth, max(reach))] for peak in peaks]
    vendor = [
        Dot(each.intensity, each.problem.flops / time_us / 1e6, f"{each.problem}\nvendor default, {figure(time_us)} µs")
        for each in timed
        if (time_us := each.vendor_time_us)
    ]
    winners = [(each is focus, each.dot(each.intensity, each.tflops, link)) for each in timed]
    series = [
        *[Series("roof", line, line=True, radius=0) for line in lines],
        Series("vendor", vendor),
        Series("winner", [dot for focused, dot in winners if not focused]),
        Series("focus", [dot for focused, dot in winners if focused], radius=5),
    ]
    return Roofline(charts.scatter("Roofline", Axis("FLOP per byte"), Axis("TFLOP/s"), series), roof, bool(vendor))
