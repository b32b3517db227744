"""Quantised weights in our layouts, and the way to them from a checkpoint's tensors."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, cast

import torch

from ...kernels.errors import FieldError
from ...kernels.launch import ceil_div
from ...kernels.quantisation import Packing
from ...kernels.scalings import GROUPS, SCALE_BLOCK, Scaling, WeightFormat, batched_weights, packing
from ...kernels.torch_weights import dequantised, nibbles, whole_bytes
from .launching import dtype_name

Tensors = Mapping[str, torch.Tensor]

_SYMMETRIC = 8  # the zero point of uint4 weights that have no others
_AWQ_PLACES = [0, 4, 1, 5, 2, 6, 3, 7]  # of a word's eight columns, among its nibbles


@dataclass(frozen=True)
class QuantisedWeight:
    """A matrix [N, K], or one for each expert. `pack` makes one. 4-bit elements are held two to a byte."""

    values: torch.Tensor
    scales: torch.Tensor
    dtype: str  # fp8, fp8_fnuz, uint4 or fp4
    scaling: Scaling
    zeros: torch.Tensor | None = None  # in the order of the scales, with one axis for all of a matrix's
    layout: WeightFormat = "plain"
    columns: torch.Tensor | None = None  # the input that each column multiplies, where they were reordered

    def dequantised(self, dtype: torch.dtype) -> torch.Tensor:
        form = batched_weights(self.dtype, self.scaling, dtype_name(dtype), self.zeros is not None, self.layout)
        matrix: torch.Tensor = dequantised(torch, form, dtype, self.values, self.scales, self.zeros)
        return matrix if self.columns is None else matrix[..., self.columns.argsort()]

    def is_scaled_by(self, scaling: Scaling) -> bool:
        """Several names may fit a small matrix: with 128 columns, `group128` is `channel`."""
        rows, depth = self.values.shape[-2:]
        known = _groups(self.dtype, rows, depth if self.dtype.startswith("fp8") else 2 * depth)
        return scaling == self.scaling or (scaling in known and known[scaling] == known.get(self.scaling))

    def in_fragments(self) -> "QuantisedWeight":
        """The same 4-bit weights, in the order that NVIDIA's tensor cores read them."""
        if self.dtype not in ("uint4", "fp4"):
            raise FieldError("layout", "fragments takes 4-bit weights")
        return self._in_order("fragments")

    def in_strips(self) -> "QuantisedWeight":
        """The same weights, in the order that the matrix cores of AMD's Instinct GPUs read them."""
        return self._in_order("strips")

    def _in_order(self, layout: WeightFormat) -> "QuantisedWeight":
        if self.layout == layout:
            return self
        if self.layout != "plain":
            raise FieldError("layout", f"{layout} is made from plain weights, and these are in {self.layout}")
        four_bits, order = not self.dtype.startswith("fp8"), cast(Packing, packing(self.dtype, layout))
        elements = nibbles(torch, self.values) if four_bits else self.values
        (rows, depth), (tile_rows, tile_depth) = elements.shape[-2:], order.tile
        if rows % tile_rows or depth % tile_depth:
            raise FieldError("layout", f"{layout} takes whole tiles of {tile_rows} rows by {tile_depth} columns")
        shape, axes = order.rearrangement(elements.shape[:-1].numel(), depth)
        values = elements.reshape(shape).permute(axes).reshape(elements.shape)
        if not four_bits:
            return replace(self, values=values.contiguous(), layout=layout)
        zeros = self.zeros
        if zeros is not None:
            zeros = _bytes(nibbles(torch, zeros).view(self.scales.shape).mT.flatten(-2))
        return replace(self, values=_bytes(values), scales=self.scales.mT.contiguous(), zeros=zeros, layout=layout)


def pack(source: str, *layers: Tensors, dtype: torch.dtype | None = None) -> QuantisedWeight:
    """A layer's tensors, by their last names in a checkpoint. They may have a first axis of experts.

    Several layers on one input, such as a gate and an up projection, are joined by their rows. `dtype` is that of
    the activations, where the scales of integer weights were saved in another.
    """
    if source not in _READERS:
        raise FieldError("source", f"must be one of {', '.join(_READERS)}")
    if not layers:
        raise FieldError("layers", "give at least one layer's tensors")
    try:
        parts = [_READERS[source](layer) for layer in layers]
    except KeyError as error:
        raise FieldError("layers", f"a layer in {source} needs the tensor {error}") from None
    return _Unpacked.joined(parts).packed(dtype)


@dataclass(frozen=True)
class _Unpacked:
    """Elements [..., N, K], with scales and zero points as [..., groups down, groups along]."""

    dtype: str
    values: torch.Tensor
    scales: torch.Tensor
    zeros: torch.Tensor | None = None
    groups: torch.Tensor | None = None  # of each column

    @classmethod
    def joined(cls, parts: Sequence["_Unpacked"]) -> "_Unpacked":
        first = parts[0]
        if len(parts) == 1:
            return first
        if any(part.scaling != first.scaling or not _equal(part.groups, first.groups) for part in parts):
            raise FieldError("layers", "can be joined only if their columns are grouped alike")
        if first.scaling == "block128" and any(part.values.shape[-2] % SCALE_BLOCK for part in parts[:-1]):
            raise FieldError("layers", f"can be joined only in whole blocks of {SCALE_BLOCK} rows")
        if first.scaling == "tensor":  # each keeps its own scale, as one for each of its rows
            parts = [replace(part, scales=part.scales.expand(*part.values.shape[:-1], 1)) for part in parts]
        values, scales = (torch.cat([getattr(part, name) for part in parts], -2) for name in ("values", "scales"))
        zeros = None if first.zeros is None else torch.cat([part.zeros for part in parts], -2)
        return replace(first, values=values, scales=scales, zeros=zeros)

    @property
    def scaling(self) -> Scaling:
        known, groups = _groups(self.dtype, *self.values.shape[-2:]), tuple(self.scales.shape[-2:])
        for name, shape in known.items():
            if shape == groups and self.scales.shape[:-2] == self.values.shape[:-2]:
                return cast(Scaling, name)
        shapes = f"{list(self.scales.shape)} scales for {list(self.values.shape)} weights in {self.dtype}"
        raise FieldError("layers", f"have {shapes}, which is none of {', '.join(known)}")

    def packed(self, dtype: torch.dtype | None) -> QuantisedWeight:
        scaling = self.scaling
        if self.dtype.startswith("fp8"):
            return QuantisedWeight(self.values.contiguous(), self.scales.float().contiguous(), self.dtype, scaling)
        if self.dtype == "fp4":
            return QuantisedWeight(_bytes(self.values), self.scales.contiguous(), "fp4", scaling)
        columns = self._columns(GROUPS[scaling] or self.values.shape[-1])
        values = _bytes(self.values if columns is None else self.values[..., columns])
        zeros = None if self.zeros is None or (self.zeros == _SYMMETRIC).all() else _bytes(self.zeros.flatten(-2))
        scales = self.scales.to(dtype or self.scales.dtype).contiguous()
        return QuantisedWeight(values, scales, "uint4", scaling, zeros, columns=columns)

    def _columns(self, group: int) -> torch.Tensor | None:
        """The order in which each group's columns adjoin, unless they already do."""
        if self.groups is None:
            return None
        in_order = torch.arange(self.values.shape[-1], device=self.groups.device) // group
        if (self.groups == in_order).all():
            return None
        if self.groups.dim() > 1 or not (self.groups.sort().values == in_order).all():
            raise FieldError("g_idx", "may reorder the columns only of one whole matrix, not of experts or of a shard")
        return self.groups.argsort(stable=True)


def _groups(dtype: str, rows: int, depth: int) -> dict[Any, tuple[int, int]]:
    """How many there are down a matrix and along it, under each scaling that it can have."""
    if dtype == "uint4":
        return {name: (rows, depth // (size or depth)) for name, size in GROUPS.items() if depth % (size or 1) == 0}
    if dtype == "fp4":
        return {"block32": (rows, ceil_div(depth, 32))}
    return {"block128": (ceil_div(rows, SCALE_BLOCK), ceil_div(depth, SCALE_BLOCK)), "tensor": (1, 1), "row": (rows, 1)}


def _equal(first: torch.Tensor | None, second: torch.Tensor | None) -> bool:
    return first is second if first is None or second is None else bool(torch.equal(first, second))


def _bytes(elements: torch.Tensor) -> torch.Tensor:
    if elements.shape[-1] % 2:
        raise FieldError("layers", "have an odd number of 4-bit elements, which fills no whole bytes")
    return whole_bytes(elements)


def _elements(words: torch.Tensor) -> torch.Tensor:
    """The nibbles along the last axis, the lowest first."""
    if words.dtype not in (torch.int32, torch.uint8):
        raise FieldError("layers", f"must hold 4-bit elements in int32 or uint8, not in {words.dtype}")
    return nibbles(torch, words.contiguous().flatten().view(torch.uint8)).view(*words.shape[:-1], -1)


def _four_bits(found: _Unpacked, depth: int | None = None) -> _Unpacked:
    """Other widths are packed into the same int32, and show only in the sizes."""
    zeros_fit = found.zeros is None or found.zeros.shape == found.scales.shape
    if not zeros_fit or depth not in (None, found.values.shape[-1]):
        raise FieldError("layers", "do not have the sizes of 4-bit weights")
    return found


def _gptq(layer: Tensors, lowered_by: int = 1) -> _Unpacked:
    """The first version of the format stores each zero point less one."""
    zeros = (_elements(layer["qzeros"]).mT + lowered_by) & 15
    return _four_bits(_Unpacked("uint4", _elements(layer["qweight"].mT), layer["scales"].mT, zeros, layer.get("g_idx")))


def _awq(layer: Tensors) -> _Unpacked:
    values, zeros = (
        _elements(layer[name]).unflatten(-1, (-1, 8))[..., _AWQ_PLACES].flatten(-2).mT for name in ("qweight", "qzeros")
    )
    return _four_bits(_Unpacked("uint4", values, layer["scales"].mT, zeros))


def _compressed_tensors(layer: Tensors) -> _Unpacked:
    if "weight_packed" not in layer:
        return _fp8(layer)
    words, scales = layer["weight_packed"], layer["weight_scale"]
    if words.dtype == torch.uint8:
        return _mxfp4({"blocks": words.unsqueeze(-2), "scales": scales})
    zeros = _elements(layer["weight_zero_point"].mT).mT if "weight_zero_point" in layer else None
    found = _Unpacked("uint4", _elements(words), scales, zeros, layer.get("weight_g_idx"))
    return _four_bits(found, int(layer["weight_shape"].flatten()[-1]))


def _mxfp4(layer: Tensors) -> _Unpacked:
    if layer["scales"].dtype not in (torch.uint8, torch.float8_e8m0fnu):
        raise FieldError("layers", "must have MXFP4's scales, which are exponents of 8 bits")
    return _Unpacked("fp4", _elements(layer["blocks"].flatten(-2)), layer["scales"].view(torch.float8_e8m0fnu))


def _fp8(layer: Tensors) -> _Unpacked:
    values = layer["weight"]
    scales = layer["weight_scale_inv"] if "weight_scale_inv" in layer else layer["weight_scale"]
    if (dtype := dtype_name(values.dtype)) not in ("fp8", "fp8_fnuz"):
        raise FieldError("layers", f"must have weights in fp8 e4m3, not in {values.dtype}")
    if scales.dim() < values.dim():
        scales = scales.reshape(*values.shape[:-2], -1, 1)
    return _Unpacked(dtype, values, scales)


_READERS: dict[str, Callable[[Tensors], _Unpacked]] = {
    "gptq": _gptq,
    "gptq_v2": lambda layer: _gptq(layer, lowered_by=0),
    "awq": _awq,
    "compressed-tensors": _compressed_tensors,
    "mxfp4": _mxfp4,
    "fp8": _fp8,
}
