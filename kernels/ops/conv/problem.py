"""Convolution in one to three dimensions, y = x * w, and its two gradients."""

from collections.abc import Mapping, Sequence
from functools import cached_property
from math import prod
from typing import Annotated, Any, ClassVar, Literal, NamedTuple, Self

from pydantic import Field

from ...arithmetic import maximum
from ...dtypes import DtypeName
from ...epilogue import Epilogue, parse_epilogue
from ...errors import FieldError
from ...problem import Extents, Size, check_bytes
from ...tensor import Tensor
from ..built_in import BuiltIn

MAX_REACH = 1 << 24

Reach = Annotated[int, Field(ge=1, le=MAX_REACH)]
Padding = Annotated[int, Field(ge=0, le=MAX_REACH)]
# Channels last or first, in any number of dimensions.
Layout = Literal["nhwc", "nchw"]
Direction = Literal["forward", "backward_data", "backward_weight"]

# The sides and strides that have instances compiled for them.
STEM_FILTERS = ((7, 2), (3, 2), (3, 1))
DEPTHWISE_FILTERS = ((3, 1), (3, 2), (5, 1), (5, 2), (7, 1), (7, 2))

_OUTPUT = {"forward": "y", "backward_data": "x", "backward_weight": "w"}
_SHORTHANDS = ("filter", "stride", "pad", "dilation", "out_pad")
_AXIS_FIELDS = tuple((axis, *(f"{name}_{axis}" for name in _SHORTHANDS[:4])) for axis in "dhw")


class Axis(NamedTuple):
    """One spatial dimension. Output `o` and tap `t` meet input `o * stride + t * dilation - pad`."""

    size: int
    filter: int
    stride: int
    pad: int
    dilation: int

    @property
    def reach(self) -> int:
        return self.dilation * (self.filter - 1) + 1

    @property
    def out(self) -> int:
        return maximum(self.size + 2 * self.pad - self.reach, 0) // self.stride + 1


UNUSED_AXIS = Axis(1, 1, 1, 0, 1)


class Conv(BuiltIn):
    op: ClassVar[str] = "conv"
    ranging: ClassVar[tuple[str, ...]] = ("n",)
    unaligned: ClassVar[tuple[str, ...]] = ("d", "h", "w")
    compiled: ClassVar[tuple[str, ...]] = (
        "direction", "dims", "dtype", "out_dtype", "layout", "filter_layout", "out_layout", "epilogue",
        "cast_in", "cast_filter", "cast_out", "overhang",
    )  # fmt: skip

    n: Annotated[Size, Field(description="Batch")]
    c: Annotated[Size, Field(description="Channels of x, over all groups")]
    d: Annotated[Size, Field(description="Depth, height and width of x")] = 1
    h: Size = 1
    w: Size
    k: Annotated[Size, Field(description="Channels of y, over all groups")]
    filter_d: Reach = 1
    filter_h: Reach = 1
    filter_w: Reach = 1
    stride_d: Reach = 1
    stride_h: Reach = 1
    stride_w: Reach = 1
    pad_d: Annotated[Padding, Field(description="Zeros on each side")] = 0
    pad_h: Padding = 0
    pad_w: Padding = 0
    dilation_d: Reach = 1
    dilation_h: Reach = 1
    dilation_w: Reach = 1
    groups: Size = 1
    dtype: DtypeName
    direction: Direction = "forward"
    epilogue: Annotated[str, Field(max_length=200, description="Stages such as bias+residual+relu")] = ""
    layout: Annotated[Layout, Field(description="Of x, and by default of w and y")] = "nhwc"
    filter_layout: Layout | None = None
    out_layout: Layout | None = None
    out_dtype: Annotated[DtypeName | None, Field(description="Of y; default dtype")] = None
    cast_in: Annotated[DtypeName | None, Field(description="MIOpen's cast types of x, w and y")] = None
    cast_filter: DtypeName | None = None
    cast_out: DtypeName | None = None
    dims: Annotated[int, Field(ge=1, le=3, description="Spatial; 3 if a depth is used, and 1 counts as 2")] = 2
    overhang: Annotated[bool, Field(description="As in MIOpen, a filter that does not fit gives one output")] = False

    # Other spellings, which no key holds.
    filter: Annotated[Reach | None, Field(description="Short for filter_*, on each of d, h and w that is given")] = None
    stride: Reach | None = None
    pad: Padding | None = None
    dilation: Reach | None = None
    transposed: Annotated[bool, Field(description="Sizes are a transposed convolution's; keyed as its adjoint")] = False
    out_pad: Annotated[Padding | None, Field(description="Output padding of a transposed convolution")] = None
    out_pad_d: Padding = 0
    out_pad_h: Padding = 0
    out_pad_w: Padding = 0

    def canonical(self) -> dict[str, Any]:
        values = self.__dict__.copy()
        self._expand(values)
        if self.transposed:
            _take_adjoint(values)
        elif values["out_pad_d"] or values["out_pad_h"] or values["out_pad_w"]:
            raise FieldError("out_pad", "needs transposed=true")
        for name in ("c", "k"):
            if self.__dict__[name] % self.groups:
                raise FieldError(name, f"must be a multiple of groups ({self.groups})")
        inputs = taps = outputs = 1
        values["overhang"] = False
        for size, filter_, stride, pad, dilation in _AXIS_FIELDS:
            slack = values[size] + 2 * values[pad] - values[dilation] * (values[filter_] - 1) - 1
            if slack < 0:
                if not self.overhang:
                    raise FieldError(filter_, f"reaches further than the padded {size}")
                values["overhang"], slack = True, 0
            inputs *= values[size]
            taps *= values[filter_]
            outputs *= slack // values[stride] + 1
        c, k = values["c"], values["k"]
        check_bytes(self, maximum(self.n * inputs * c, k * taps * c // self.groups, self.n * outputs * k), self.dtype)
        if self.epilogue:
            values["epilogue"] = self.fused.name
            if self.fused.gated:
                raise FieldError("epilogue", "a convolution takes no gated stage")
        for name, default in (("filter_layout", "layout"), ("out_layout", "layout"), ("out_dtype", "dtype")):
            if values[name] == values[default]:
                values[name] = None
        # A 3D call with no depth stays apart, since MIOpen has other solvers for it.
        deep = self.dims == 3 or tuple([values[name] for name in _AXIS_FIELDS[0]]) != UNUSED_AXIS
        values["dims"] = 3 if deep else 2
        return values

    def _expand(self, values: dict[str, Any]) -> None:
        """Spread the shorthands over the axes that the caller named."""
        for name in _SHORTHANDS:
            if values[name] is not None:
                given = self.model_fields_set
                for axis in "dhw" if "d" in given else "hw" if "h" in given else "w":
                    if f"{name}_{axis}" not in given:
                        values[f"{name}_{axis}"] = values[name]
                values[name] = None

    @property
    def fused(self) -> Epilogue:
        return parse_epilogue(self.epilogue)

    @property
    def fusible(self) -> bool:
        return self.fused.eager_kernels() > 1

    @cached_property
    def axes(self) -> tuple[Axis, ...]:
        """Depth, height and width."""
        return tuple(Axis(*(self.__dict__[name] for name in names)) for names in _AXIS_FIELDS)

    @property
    def layouts(self) -> tuple[Layout, Layout, Layout]:
        """Of x, w and y."""
        return self.layout, self.filter_layout or self.layout, self.out_layout or self.layout

    @property
    def taps(self) -> int:
        return self.filter_d * self.filter_h * self.filter_w

    @property
    def in_pixels(self) -> int:
        return self.n * self.d * self.h * self.w

    @property
    def out_pixels(self) -> int:
        return self.n * prod(axis.out for axis in self.axes)

    @property
    def extents(self) -> Extents:
        c, k = self.c // self.groups, self.k // self.groups
        if self.direction == "forward":
            return Extents(self.groups, self.out_pixels, k, self.taps * c)
        if self.direction == "backward_weight":
            return Extents(self.groups, k, self.taps * c, self.out_pixels)
        # An input pixel meets only one tap in every `stride`.
        return Extents(self.groups, self.in_pixels, c, k * prod(-(-axis.filter // axis.stride) for axis in self.axes))

    @property
    def flops(self) -> int:
        return 2 * self.out_pixels * self.k * self.taps * self.c // self.groups

    def tensors(self) -> Sequence[Tensor]:
        """x, w and y (or the gradients in their places), always indexed with the channels last."""
        axes = self.axes[-self.dims :]
        shapes = (
            (self.n, *(axis.size for axis in axes), self.c),
            (self.k, *(axis.filter for axis in axes), self.c // self.groups),
            (self.n, *(axis.out for axis in axes), self.k),
        )
        tensors = {}
        for name, shape, layout in zip("xwy", shapes, self.layouts, strict=True):
            dtype = (name == "y" and self.out_dtype) or self.dtype
            tensor = Tensor.packed(name, dtype, shape, "output" if name == _OUTPUT[self.direction] else "input")
            if layout == "nchw":
                first, channel, *spatial = Tensor.packed(name, dtype, (shape[0], shape[-1], *shape[1:-1])).strides
                tensor = Tensor(name, dtype, shape, (first, *spatial, channel), tensor.role)
            tensors[name] = tensor
        output = tensors.pop(_OUTPUT[self.direction])
        return [*tensors.values(), *self.fused.tensors(output), output]

    @classmethod
    def examples(cls) -> Sequence[Self]:
        shape: dict[str, Any] = {"n": 2, "c": 64, "h": 12, "w": 12, "k": 64, "filter": 3, "pad": 1}
        return [
            cls(**shape, dtype="bf16"),
            cls(**shape, dtype="fp16", epilogue="bias+residual+relu", groups=64),
            cls(**shape, dtype="fp16", direction="backward_data", stride=2),
            cls(**shape, dtype="bf16", direction="backward_weight"),
        ]

    def probes(self) -> Sequence[Self]:
        compiled = {name: getattr(self, name) for name in self.compiled}
        shapes = [*_PROBES, *_GRADIENT_PROBES.get(self.direction, ())]
        return [type(self)(**shape, **compiled, **(_depth(shape) if self.dims == 3 else {})) for shape in shapes]

    @property
    def plain(self) -> bool:
        return not (self.out_dtype or self.cast_in or self.cast_filter or self.cast_out or self.overhang)

    @property
    def has_kernels(self) -> bool:
        """Whether we have kernels and a reference for it."""
        channels_last = self.layouts == ("nhwc",) * 3
        # MIOpen's bias flag on a weight gradient means a second output, which we do not compute.
        biased_weights = self.direction == "backward_weight" and any(s.by_column for s in self.fused.stages)
        known = self.dtype in ("fp16", "bf16") and self.fused.compilable
        return self.plain and channels_last and known and not biased_weights

    @property
    def vendor_variants(self) -> tuple[str, ...]:
        fusable = self.plain and self.direction == "forward" and self.epilogue in ("bias+relu", "bias+residual+relu")
        return ("fused",) if fusable else ()

    def vendor_fused(self, torch: Any, tensors: Mapping[str, Any]) -> Any:
        return self.part("baselines").fused(self, torch, tensors)


def _take_adjoint(values: dict[str, Any]) -> None:
    """Respell a transposed convolution as the ordinary one whose x is its output and whose y is its input."""
    for size, filter_, stride, pad, dilation in _AXIS_FIELDS:
        extra = values[f"out_pad_{size}"]
        if extra >= values[stride]:
            raise FieldError(f"out_pad_{size}", f"must be less than {stride}")
        reach = values[dilation] * (values[filter_] - 1) + 1
        values[size] = (values[size] - 1) * values[stride] - 2 * values[pad] + reach + extra
        values[f"out_pad_{size}"] = 0
        if values[size] < 1:
            raise FieldError(pad, "leaves no output")
    if values["out_dtype"] not in (None, values["dtype"]):
        raise FieldError("out_dtype", "must be dtype in a transposed convolution")
    layout = values["layout"]
    values.update(
        transposed=False,
        direction={"forward": "backward_data", "backward_data": "forward"}.get(values["direction"], "backward_weight"),
        c=values["k"],
        k=values["c"],
        layout=values["out_layout"] or layout,
        filter_layout=values["filter_layout"] or layout,
        out_layout=layout,
        cast_in=values["cast_out"],
        cast_out=values["cast_in"],
    )


def _depth(shape: Mapping[str, int]) -> dict[str, Any]:
    """A third axis that keeps a probe on its path: as odd as its height, and with a window or stride if it has one."""
    depth = {"d": 4 - shape["h"] % 2}
    if "filter" in shape:
        depth |= {"filter_d": 2, "pad_d": 1, "stride_d": 2 if "stride" in shape else 1}
    return depth


_PROBES: tuple[dict[str, Any], ...] = (
    # Odd everything.
    {"n": 2, "c": 10, "h": 7, "w": 9, "k": 14, "groups": 2, "filter": 3, "pad": 1, "stride_h": 2, "dilation_w": 2},
    # The raggedest that 16-byte loads allow, then whole blocks of channels.
    {"n": 3, "c": 40, "h": 13, "w": 11, "k": 72, "filter": 3, "pad": 1, "stride_w": 2},
    {"n": 3, "c": 128, "h": 9, "w": 7, "k": 192, "filter": 3, "pad": 1},
    # Whole strides, and no window at all.
    {"n": 3, "c": 64, "h": 10, "w": 14, "k": 72, "filter": 3, "pad": 1, "stride": 2},
    {"n": 3, "c": 72, "h": 9, "w": 7, "k": 136},
    # Narrow pixels, without a window and with one.
    {"n": 3, "c": 24, "h": 9, "w": 11, "k": 24},
    {"n": 3, "c": 24, "h": 9, "w": 11, "k": 24, "filter": 3, "pad": 1},
    # Groups that merge.
    {"n": 2, "c": 128, "h": 5, "w": 7, "k": 128, "groups": 32, "filter": 3, "pad": 1},
    # Stems and depthwise layers.
    *({"n": 2, "c": c, "h": 7, "w": 13, "k": c, "groups": c, "filter": 2, "pad": 1, "stride": 3} for c in (35, 72)),
    *(
        {"n": 2, "c": 3, "h": 35, "w": 22, "k": 40, "filter": side, "pad": side // 2, "stride": stride}
        for side, stride in STEM_FILTERS
    ),
    *(
        {"n": 2, "c": 40, "h": 6, "w": 17, "k": 40, "groups": 40, "filter": side, "pad": side // 2, "stride": stride}
        for side, stride in DEPTHWISE_FILTERS
    ),
)  # fmt: skip

_GRADIENT_PROBES: dict[str, tuple[dict[str, Any], ...]] = {
    # Whole strides, into channels that are whole tiles of every width, and into groups that merge.
    "backward_data": (
        {"n": 3, "c": 3840, "h": 4, "w": 6, "k": 8, "filter": 3, "pad": 1, "stride": 2},
        {"n": 2, "c": 128, "h": 6, "w": 10, "k": 128, "groups": 32, "filter": 3, "pad": 1, "stride": 2},
    ),
    # One row of taps and no padding, under which `halo` reads x as a plain matrix.
    "backward_weight": ({"n": 3, "c": 64, "h": 7, "w": 11, "k": 40, "filter_w": 3},),
}
