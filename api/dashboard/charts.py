"""Charts as SVG, drawn by pygal. The style sheet gives them their colours, so they follow the page's theme."""

from collections.abc import Callable, Sequence
from math import ceil, floor, log
from typing import Any, NamedTuple
from xml.etree.ElementTree import tostring

from markupsafe import Markup

WIDTH, HEIGHT = 600, 290
NARROW = 360  # each chart is drawn again for a phone, since scaling it down would shrink its text


class Dot(NamedTuple):
    x: float
    y: float
    tip: str = ""
    link: str = ""


class Series(NamedTuple):
    look: str  # its classes in the style sheet
    dots: Sequence[Dot]
    line: bool = False
    radius: float = 3.5


class Axis(NamedTuple):
    """A logarithmic one."""

    title: str
    base: int = 10

    def span(self, values: Sequence[float]) -> tuple[float, float]:
        low, high = log(min(values), self.base), log(max(values), self.base)
        room = max(0.03 * (high - low), (0.7 - (high - low)) / 2)
        return low - room, high + room

    def ticks(self, low: float, high: float, most: int = 10) -> list[dict[str, Any]]:
        steps: Sequence[int] = (1,)
        if self.base == 10 and high - low < 3:
            steps = (1, 2, 5) if high - low > 1.3 else (1, 2, 3, 5, 7)
        values = [step * self.base**power for power in range(floor(low), ceil(high) + 1) for step in steps]
        inside = [value for value in values if low <= log(value, self.base) <= high]
        return [
            {"label": f"{value:,}" if value >= 1 else f"{value:g}", "value": log(value, self.base)}
            for value in inside[:: len(inside) // most + 1]
        ]


def scatter(title: str, x: Axis, y: Axis, series: Sequence[Series], width: int = WIDTH) -> Markup:
    return Markup().join(_scatter(title, x, y, series, each) for each in (width, NARROW))


def _scatter(title: str, x: Axis, y: Axis, series: Sequence[Series], width: int) -> Markup:
    series = [each for each in series if each.dots]
    dots = [dot for each in series for dot in each.dots]
    # The logarithms are taken here, since pygal has only base 10, and no ticks for a range under two decades.
    across, up = x.span([dot.x for dot in dots]), y.span([dot.y for dot in dots])
    chart = _chart("XY", x.title, y.title, width, xrange=across, range=up, show_x_guides=True)
    chart.x_labels, chart.y_labels = x.ticks(*across, 6 if width == NARROW else 10), y.ticks(*up)
    for each in series:
        values = [{"value": (log(dot.x, x.base), log(dot.y, y.base)), **_notes(dot)} for dot in each.dots]
        chart.add("", values, stroke=each.line, show_dots=each.radius > 0, dots_size=each.radius)
    return _svg(chart, title, [each.look for each in series])


def bars(title: str, x: str, y: str, counts: dict[str, int], look: Callable[[int], str], width: int = WIDTH) -> Markup:
    """`look` gives the class of the bar at each place."""
    return Markup().join(_bars(title, x, y, counts, look, each) for each in (width, NARROW))


def _bars(title: str, x: str, y: str, counts: dict[str, int], look: Callable[[int], str], width: int) -> Markup:
    kind, *titles = ("HorizontalStackedBar", y, x) if width == NARROW else ("StackedBar", x, y)
    chart = _chart(kind, titles[0], titles[1], width, order_min=0, max_scale=6, value_formatter="{:,.0f}".format)
    chart.x_labels = list(counts)
    for place, (label, count) in enumerate(counts.items()):
        chart.add("", [*[None] * place, {"value": count, "tooltip": f"{label}: {count:,}"}])
    return _svg(chart, title, [look(place) for place in range(len(counts))])


def _notes(dot: Dot) -> dict[str, Any]:
    notes = {"tooltip": dot.tip, "xlink": dot.link and {"href": dot.link, "target": "_self"}}
    return {name: note for name, note in notes.items() if note}


def _chart(kind: str, x_title: str, y_title: str, width: int, **options: Any) -> Any:
    import pygal  # a tenth of a second that a service with no visitors is spared
    from pygal.etree import etree
    from pygal.style import Style

    etree.to_etree()  # not lxml, which refuses the control characters that an imported name may hold
    style = Style(label_font_size=11, major_label_font_size=11, title_font_size=12)
    plain = {"css": [], "js": [], "show_legend": False, "truncate_label": -1, "margin": 8, "margin_right": 16}
    return getattr(pygal, kind)(
        width=width, height=HEIGHT, x_title=x_title, y_title=y_title, style=style, **plain, **options
    )


def _svg(chart: Any, title: str, looks: Sequence[str]) -> Markup:
    root, size = chart.render_tree(), "narrow" if chart.config.width == NARROW else "broad"
    root.attrib = {"viewBox": root.get("viewBox"), "class": f"chart {size}", "role": "group", "aria-label": title}
    root[:] = root.findall("g")  # without pygal's own script and styles
    for parent in list(root.iter()):
        classes = parent.get("class", "").split()
        # What is left of its tooltips serves that script, and the ticks' would show logarithms.
        unused = ("desc", "title") if "guides" in classes else ("desc",)
        parent[:] = [child for child in parent if child.tag not in unused and child.get("class") != "tooltip"]
        if parent.tag == "a":  # the tables have the same links, and hundreds of dots would bar the way to them
            parent.set("tabindex", "-1")
        if "series" in classes:
            parent.set("class", looks[int(classes[1].removeprefix("serie-"))])
    return Markup(tostring(root, encoding="unicode"))
