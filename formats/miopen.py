"""MIOpen's find-dbs, and MIOpenDriver commands."""

import re
from collections.abc import Iterator
from functools import lru_cache
from pathlib import PurePath
from typing import Any

from ..kernels.instance import Instance, foreign_instance
from ..kernels.measurement import Measurement
from ..kernels.problem import Problem, make_problem
from . import values
from .commands import command_options
from .format import Call, Format, LogLine, imported
from .report import RowError
from .source import Source

LIBRARY = "miopen"
_RECORD = re.compile(r"^ *\d[\dx-]{20,200}-[A-Z][A-Za-z\d_-]{5,80}=", re.MULTILINE)
# Above 64 the unit count is in hexadecimal, with no separator.
_FILE_NAME = re.compile(r"(gfx(?:9[0-9a-f]{2}|1\d{3}))(?:_(\d{1,2})|([0-9a-f]{2,3}))(?![0-9a-z])")
_DIRECTIONS = {"F": "forward", "B": "backward_data", "W": "backward_weight"}
_LAYOUTS = {"NCHW": "nchw", "NCDHW": "nchw", "NHWC": "nhwc", "NDHWC": "nhwc"}
_TYPES = re.compile(r"FP64|FP32|TF32|FP16|BF16|FP8|BF8|INT8|INT32")
_WINDOW = ("filter", "pad", "stride", "dilation")


def _layout(name: str) -> str:
    if name.upper() not in _LAYOUTS:
        raise RowError(f"the layout {name[:20]!r} has no problem key")
    return _LAYOUTS[name.upper()]


@lru_cache(maxsize=1024)
def _kind(words: tuple[str, ...], arch: str) -> dict[str, Any]:
    """The end of a key: bias, layouts, types, and the direction with its suffixes."""
    if len(words) not in (4, 6):
        raise RowError("the key does not have the fields of a convolution")
    bias, *layouts, types, last = words
    direction, *suffixes = last.split("_")
    names = [values.native(values.dtype("dtype", name), arch) for name in _TYPES.findall(types)]
    if direction not in _DIRECTIONS or _TYPES.sub("", types) or len(names) not in (1, 3) or len(set(names[:2])) > 1:
        raise RowError(f"the type and direction {types[:30]}-{direction[:10]} have no problem key")
    # Going backwards, "in" is the gradient of the output.
    order = 1 if direction == "F" else -1
    x_layout, filter_layout, y_layout = [_layout(name) for name in (layouts * 3)[:3]][::order]
    x_type, _, y_type = (names * 3)[:3][::order]
    x_cast, filter_cast, y_cast = ("ci", "cw", "co")[::order]
    casts = {x_cast: "cast_in", filter_cast: "cast_filter", y_cast: "cast_out"}
    fields: dict[str, Any] = {
        "direction": _DIRECTIONS[direction],
        "epilogue": "bias" if values.flag("bias", bias) else "",
        "dtype": x_type,
        "out_dtype": y_type,
        "layout": x_layout,
        "filter_layout": filter_layout,
        "out_layout": y_layout,
    }
    for suffix in suffixes:
        if suffix.startswith("g"):
            fields["groups"] = values.integer("groups", suffix[1:])
        elif suffix == "cxTF32":
            fields["dtype"] = fields["out_dtype"] = "tf32"
        elif suffix[:2] in casts:
            fields[casts[suffix[:2]]] = values.native(values.dtype("cast type", suffix[2:]), arch)
        else:
            raise RowError(f"unknown suffix {suffix[:20]!r} on the key")
    return fields


@lru_cache(maxsize=1 << 14)
def _window(*words: str) -> dict[str, str]:
    parts = [word.split("x") for word in words]
    if len({len(part) for part in parts}) > 1:
        raise RowError("the key's filter, padding, stride and dilation differ in their dimensions")
    axes = "dhw"[-len(parts[0]) :]
    return {
        f"{name}_{axis}": size
        for name, part in zip(_WINDOW, parts, strict=True)
        for axis, size in zip(axes, part, strict=False)
    }


def parse_key(key: str, arch: str = "") -> Problem:
    words = key.split("-")
    axes = "hw" if len(words) > 3 and "x" in words[3] else "dhw"
    rank = len(axes)
    # Channels and sizes in, the filter, channels and sizes out, then the batch.
    batch = 2 * rank + 3
    kind = _kind(tuple(words[batch + 4 :]), arch)
    x, y = words[: rank + 1], words[rank + 2 : batch]
    if kind["direction"] != "forward":
        x, y = y, x
    fields: dict[str, Any] = {
        **kind,
        **_window(words[rank + 1], *words[batch + 1 : batch + 4]),
        "n": words[batch],
        "k": y[0],
    }
    fields.update(zip("c" + axes, x, strict=True), dims=rank, overhang=True)
    return make_problem("conv", fields)


@lru_cache(maxsize=4096)
def _solver(name: str, algorithm: str) -> Instance:
    family = re.sub(r"^miopenConvolution\w*Algo", "", values.label("algorithm", algorithm, 100))
    return foreign_instance(LIBRARY, "conv", values.label("solver", name, 200), {"algorithm": family})


def _device(source: Source) -> str:
    match = _FILE_NAME.match(PurePath(source.name).name.lower())
    if match is None:
        return source.device()
    return source.device(match[1], int(match[2]) if match[2] else int(match[3], 16))


def _find_db(source: Source) -> Iterator[Measurement]:
    device = _device(source)
    arch = device.partition("-")[0]
    for number, line in source.lines():
        key, _, record = line.strip().partition("=")
        if not key or key.startswith("#"):
            continue
        problem = None
        for entry in record.rstrip(";").split(";"):
            with source.row(number):
                problem = problem or parse_key(key, arch)
                name, _, rest = entry.partition(":")
                cells = rest.split(",")
                if name.startswith("miopenConvolution") and len(cells) > 3:  # until 2022, keyed by algorithm
                    name, cells = cells[0], [*cells[1:3], name]
                if len(cells) != 3 or not cells[2].startswith("miopen"):
                    raise RowError("is not SOLVER:TIME,WORKSPACE,ALGORITHM; a perf-db has no timings to import")
                workspace_bytes = values.integer("workspace", cells[1])
                time_us = 1000 * values.number("time", cells[0])
                instance = _solver(name, cells[2])
                yield imported(device, problem, instance, LIBRARY, time_us, workspace_bytes=max(workspace_bytes, 0))


# By field of ours: the driver's long option, its short one and its default.
_SIZES = {
    "n": ("batchsize", "n", 100), "c": ("in_channels", "c", 3), "k": ("out_channels", "k", 32),
    "groups": ("group_count", "g", 1),
    "d": ("in_d", "!", 32), "h": ("in_h", "H", 32), "w": ("in_w", "W", 32),
    "filter_d": ("fil_d", "@", 3), "filter_h": ("fil_h", "y", 3), "filter_w": ("fil_w", "x", 3),
    "stride_d": ("conv_stride_d", "#", 1), "stride_h": ("conv_stride_h", "u", 1), "stride_w": ("conv_stride_w", "v", 1),
    "pad_d": ("pad_d", "$", 0), "pad_h": ("pad_h", "p", 0), "pad_w": ("pad_w", "q", 0),
    "dilation_d": ("dilation_d", "^", 1), "dilation_h": ("dilation_h", "l", 1), "dilation_w": ("dilation_w", "j", 1),
    "out_pad_d": ("trans_output_pad_d", "%", 0),
    "out_pad_h": ("trans_output_pad_h", "Y", 0),
    "out_pad_w": ("trans_output_pad_w", "X", 0),
}  # fmt: skip
_SHORT = {short: long for long, short, _ in _SIZES.values()} | {
    "I": "in_layout", "f": "fil_layout", "O": "out_layout", "U": "in_cast_type", "R": "wei_cast_type",
    "T": "out_cast_type", "_": "spatial_dim", "F": "forw", "m": "mode", "z": "pad_mode", "b": "bias",
}  # fmt: skip
_OPERANDS = (("in_layout", "layout"), ("fil_layout", "filter_layout"), ("out_layout", "out_layout"))
_CASTS = (("in_cast_type", "cast_in"), ("wei_cast_type", "cast_filter"), ("out_cast_type", "cast_out"))


def _command(source: Source, match: re.Match[str]) -> Iterator[Call]:
    if not match[1].startswith("conv"):
        raise RowError(f"{match[1]} is not a convolution")
    options = dict(command_options(match.string[match.end() :], _SHORT))
    if not {"batchsize", "in_channels", "out_channels"} & set(options):
        raise RowError("gives no sizes")
    volume = options.get("spatial_dim", "2") == "3"
    transposed = options.get("mode", "conv") in ("trans", "transpose")
    fields: dict[str, Any] = {
        name: values.integer(long, options.get(long, str(default)))
        for name, (long, _, default) in _SIZES.items()
        if (volume or name.rpartition("_")[2] != "d") and (transposed or not name.startswith("out_pad"))
    }
    fields["groups"] = max(fields["groups"], 1)
    if not transposed:
        _apply_pad_mode(fields, options.get("pad_mode", "default"), "dhw" if volume else "hw")
    fields |= {name: _layout(options.get(option, "NCHW")) for option, name in _OPERANDS}
    for option, name in _CASTS:
        if options.get(option, "-1") != "-1":
            fields[name] = source.native(values.dtype(option, options[option]))
    fields |= {
        "dtype": source.native(values.dtype("dtype", match[1].removeprefix("conv").replace("bfp", "bf") or "fp32")),
        "epilogue": "bias" if values.flag("bias", options.get("bias", "")) else "",
        "transposed": transposed,
        "overhang": not transposed,
        "dims": 3 if volume else 2,
    }
    directions = values.integer("forw", options.get("forw", "0")) or 7
    if not 1 <= directions <= 7:
        raise RowError("forw: must be from 0 to 7")
    for bit, direction in enumerate(_DIRECTIONS.values()):
        if directions >> bit & 1:
            yield make_problem("conv", {**fields, "direction": direction}), 1


def _apply_pad_mode(fields: dict[str, Any], mode: str, axes: str) -> None:
    """The driver replaces the given padding, unless the filter is dilated."""
    undilated = any(all(fields[f"{name}_{axis}"] == 1 for axis in axes) for name in ("dilation", "filter"))
    if mode in ("same", "valid") and undilated:
        for axis in axes:
            stride = max(fields[f"stride_{axis}"], 1)
            overhang = fields[f"filter_{axis}"] - (fields[axis] % stride or stride)
            fields[f"pad_{axis}"] = max(overhang, 0) // 2 if mode == "same" else 0


FIND_DB = Format("MIOpen find-db", lambda source: _RECORD.search(source.head_text), results=_find_db)
COMMAND = LogLine("MIOpenDriver commands", re.compile(r"MIOpenDriver(?:\.exe)?\s+(\w{1,40})(?=\s+-)"), _command)
