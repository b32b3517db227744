"""Problems' speeds under what the device's arithmetic and memory allow."""

from collections.abc import Sequence
from typing import NamedTuple

from markupsafe import Markup

from ...dispatcher.predictor import cost_model
from ...dispatcher.roofs import Roof, roof_of
from ...kernels.device import Device
from . import charts
from .charts import Axis, Dot, Series
from .problems import Answered
from .rendering import Links, figure


class Roofline(NamedTuple):
    chart: Markup
    roof: Roof
    has_vendor: bool


def roofline(device: Device, others: Sequence[Answered], link: Links, focus: Answered | None = None) -> Roofline | None:
    timed = [each for each in (*others, focus) if each and each.timed and each.problem.flops]
    if not timed:
        return None
    roof = roof_of(device, {cost_model.element_bytes(each.problem.specialisation) for each in timed})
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
