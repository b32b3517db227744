"""One variant in C++: the struct that describes its problems, and the table that checks and plans them."""

import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import chain

from ...kernels.device import Device
from ...kernels.kernel import Kernel, field_label
from ...kernels.launch import WORKSPACE
from ...kernels.problem import Problem
from ...kernels.ranges import ProblemRange
from .choices import Row
from .recipes import Statements, Variant, explore, sizes_of, trace_checks, trace_defaults, trace_launch

# How many paths through the Python to look for, beyond those that the rows take.
_MORE_CHECKS, _MORE_OF_A_WINNER, _MORE_OF_THE_LAST_RESORT = 48, 5, 24
_MEMBER = re.compile(r"\bp\.(\w+)")

Places = Mapping[tuple[Device, Kernel], int]  # in the header's list of instances


def literal(text: str) -> str:
    """Safe inside a string or a comment."""
    return re.sub(r"[^\w+.-]", "_", text, flags=re.ASCII)


def struct_names(variants: Iterable[Variant]) -> dict[Variant, str]:
    plain = {variant: _plain_name(variant) for variant in variants}
    names = {}
    for variant, name in plain.items():
        # Where the values alone are ambiguous, the fields' names and the optional sizes tell the variants apart.
        rivals = [other for other in plain if plain[other] == name]
        own = [field for field, value in variant.fixed if any((field, value) not in rival.fixed for rival in rivals)]
        own += [size for size in variant.sizes if any(size not in rival.sizes for rival in rivals)]
        names[variant] = "_".join([name, *own])
    return names


def _plain_name(variant: Variant) -> str:
    words = [variant.op, *(field_label(name, value) for name, value in variant.fixed)]
    return re.sub(r"\W+", "_", "_".join(words), flags=re.ASCII)


class Struct:
    """Making one traces the variant's checks and its instances' launches, which is most of the generator's time."""

    def __init__(self, name: str, variant: Variant, rows: Sequence[Row]) -> None:
        self._name, self._variant, self._rows = name, variant, rows
        self._example = example = rows[0].problem
        self._checks = list(explore([row.problem for row in rows], trace_checks, _MORE_CHECKS))
        self._paths = {held: _paths(*held, rows) for held in dict.fromkeys((row.device, row.kernel) for row in rows)}
        distinct = dict.fromkeys(chain.from_iterable(self._paths.values()))
        self._recipes = {recipe: at for at, recipe in enumerate(distinct)}

        # A field that nothing reads gets no member, so that setting it cannot be ignored silently.
        read = set(_MEMBER.findall(" ".join(chain.from_iterable(self._recipes))))
        read.update(example.implied, *(row.problem.fields for row in rows))
        self._members = [size for size in variant.sizes if size in read]
        fields = type(example).model_fields
        self._defaults = {
            size: "unset" if fields[size].is_required() else fields[size].default for size in variant.sizes
        }
        self._tensors = {tensor.name: tensor.written for row in rows for tensor in row.problem.tensors()}
        self._tensors[WORKSPACE] = True

    def lines(self, places: Places) -> Iterator[str]:
        yield from self._declaration()
        yield f"template <> struct Table<{self._name}> {{"
        yield f"  enum {{ {', '.join(f'tensor_{tensor}' for tensor in self._tensors)} }};"
        yield f"  static constexpr int sizes = {len(self._members)}, instance_count = {len(places)};"
        weights = ", ".join("1e-3" if size in self._example.implied else "1" for size in self._members)
        yield f"  static constexpr double weights[] = {{{weights}}};"
        yield from self._completion()
        yield from self._planning(places)
        yield from self._table(places)
        yield from self._intervals(places)
        yield "};"

    def _declaration(self) -> Iterator[str]:
        fixed = (f"{field}={literal(str(value))}" for field, value in self._variant.fixed)
        yield f"\n// {', '.join([self._variant.op, *fixed])}"
        yield f"struct {self._name} {{"
        for size in self._members:
            yield f"  i64 {size} = {'unset' if self._defaults[size] is None else self._defaults[size]};"
        yield "\n  struct Tensors {"
        for tensor, written in self._tensors.items():
            yield f"    {'' if written else 'const '}void* {tensor} = nullptr;"
        yield "  };\n};\n"

    def _completion(self) -> Iterator[str]:
        implied = self._example.implied
        statements = [
            *self._bounds(size for size in self._members if size not in implied),
            *self._spelled(chain.from_iterable(trace_defaults(self._example))),
            *self._bounds(size for size in self._members if size in implied),
        ]
        valid = " || ".join(f"check_{at}(p)" for at in range(len(self._checks)))
        yield from _function(f"complete({self._name}& p)", [*statements, f"if (!({valid})) return false;"])
        for at, check in enumerate(self._checks):
            yield from _function(f"check_{at}([[maybe_unused]] const {self._name}& p)", self._spelled(check))

    def _planning(self, places: Places) -> Iterator[str]:
        parameters = f"const {self._name}& p, Plan<{self._name}>& plan"
        for recipe, at in self._recipes.items():
            yield from _function(f"recipe_{at}({parameters})", self._spelled(recipe), "TILEPICK_RECIPE ")
        yield f"  static bool fill(int instance, {parameters}) {{\n    switch (instance) {{"
        for held, recipes in self._paths.items():
            tries = " || ".join(f"recipe_{self._recipes[recipe]}(p, plan)" for recipe in recipes)
            yield f"      case {places[held]}: return {tries};"
        yield "    }\n    return false;\n  }"

    def _table(self, places: Places) -> Iterator[str]:
        yield f"  static constexpr Row<{self._name}> rows[] = {{"
        for row in (row for row in self._rows if row.span is None):
            values = sizes_of(row.problem)
            sizes = ", ".join(str(values[size]) for size in self._members)
            flags = ", ".join(str(flag).lower() for flag in (row.tuned, row.from_range, row.verified))
            yield f"    {{{{{sizes}}}, {places[row.device, row.kernel]}, {flags}, {row.gain_over_vendor}}},"
        yield "  };"

    def _intervals(self, places: Places) -> Iterator[str]:
        ranges: dict[ProblemRange, int] = {}
        lines: dict[str, None] = {}  # the samples of an interval repeat its winner
        for row in self._rows:
            if row.span is not None:
                first, last = (f"{{{', '.join(map(str, sizes))}}}" for sizes in (row.span.first, row.span.last))
                number = ranges.setdefault(row.span.range.bounds, len(ranges))
                winner = f"{places[row.device, row.kernel]}, {str(row.verified).lower()}, {row.gain_over_vendor}"
                lines[f"    {{{number}, {first}, {last}, {winner}}},"] = None
        yield f"  static constexpr std::array<Interval, {len(lines)}> intervals = {{{{"
        yield from lines
        yield "  }};"
        yield from self._layers(list(ranges))

    def _layers(self, ranges: Sequence[ProblemRange]) -> Iterator[str]:
        fixed = [name for name in self._members if all(type(each.values.get(name)) is int for each in ranges)]
        yield f"  using Layer = std::array<i64, {len(fixed)}>;"
        yield f"  static constexpr std::array<Layer, {len(ranges)}> layers = {{{{"
        yield from (f"    {{{', '.join(str(each.values[name]) for name in fixed)}}}," for each in ranges)
        yield "  }};"
        members = ", ".join(f"p.{name}" for name in fixed)
        yield f"  static Layer layer_of([[maybe_unused]] const {self._name}& p) {{ return {{{members}}}; }}"
        yield f"  static Sizes sizes_in(int range, const {self._name}& p) {{"
        yield f"    {self._name} q;\n    Sizes sizes{{}};\n    switch (range) {{"
        for number, tuned in enumerate(ranges):
            yield f"      case {number}:  // {literal(tuned.key)}"
            yield from (f"        {line}" for line in (*self._spelled(self._in_layer(tuned)), "break;"))
        yield "    }\n    return complete(q) && !std::memcmp(&p, &q, sizeof p) ? sizes : Sizes{-1};\n  }"

    def _in_layer(self, tuned: ProblemRange) -> Iterator[str]:
        """Makes `q` the layer's problem at the sizes of `p`, or returns at the first size that is another layer's."""
        yield f"sizes = {{{', '.join(f'p.{axis}' for axis in tuned.axes)}}};"
        for name in self._members:
            if name in tuned.axes:
                yield f"q.{name} = p.{name};"
            elif multiple := tuned.multiples.get(name):
                yield f"q.{name} = Checked().mul({multiple.factor}, p.{multiple.axis});"
            elif name in tuned.values:
                yield f"if (p.{name} != (q.{name} = {int(tuned.values[name])})) return {{-1}};"

    def _bounds(self, sizes: Iterable[str]) -> Iterator[str]:
        schemas = type(self._example).model_json_schema()["properties"]
        for size in sizes:
            limits = schemas[size].get("anyOf", [schemas[size]])[0]
            for key, relation in (("minimum", "<"), ("maximum", ">")):
                if key in limits:
                    yield f"if (p.{size} {relation} {limits[key]}) return false;"

    def _spelled(self, statements: Iterable[str]) -> Iterator[str]:
        """With its default in place of each size that is no member."""
        for line in statements:
            yield _MEMBER.sub(lambda use: use[0] if use[1] in self._members else str(self._defaults[use[1]]), line)


def _function(signature: str, statements: Iterable[str], attribute: str = "") -> Iterator[str]:
    yield f"  {attribute}static bool {signature} {{"
    yield from (f"    {line}" for line in ("Checked math;", *statements, "return math.ok;"))
    yield "  }"


def _paths(device: Device, kernel: Kernel, rows: Sequence[Row]) -> list[Statements]:
    rows = [row for row in rows if row.device == device]

    def path(problem: Problem) -> Statements | None:
        return trace_launch(kernel, problem, device) if kernel.supports(problem) else None

    if kernel.id == rows[-1].kernel.id:
        return list(explore([row.problem for row in rows], path, _MORE_OF_THE_LAST_RESORT))
    return list(explore([row.problem for row in rows if row.kernel.id == kernel.id], path, _MORE_OF_A_WINNER))
