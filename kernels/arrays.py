"""Operands' bytes as NumPy arrays."""

from collections.abc import Mapping
from typing import Any

import ml_dtypes  # noqa: F401  (gives NumPy the types' names)
import numpy as np
from numpy.typing import ArrayLike, NDArray

from .dtypes import DTYPES
from .quantisation import WHOLE
from .tensor import Tensor


def to_bytes(values: ArrayLike, dtype: str) -> bytes:
    """The values one after another, rounded to the type."""
    flat = np.asarray(values).astype(DTYPES[dtype].numpy).ravel()
    if DTYPES[dtype].bits == 4:
        nibbles = np.append(flat.view(np.uint8) & 15, np.zeros(flat.size % 2, np.uint8))
        flat = nibbles[::2] | nibbles[1::2] << 4
    return flat.tobytes()


def from_bytes(tensor: Tensor, data: bytes) -> NDArray[Any]:
    """A read-only array of the stored elements in the tensor's shape, with any packing undone."""
    flat = np.frombuffer(data, np.uint8, tensor.span_bytes)
    if DTYPES[tensor.dtype].bits == 4:
        flat = np.stack((flat & 15, flat >> 4), axis=-1).ravel()  # ml_dtypes gives each element a byte
    flat = flat.view(DTYPES[tensor.dtype].numpy)
    if tensor.quantisation and (packing := tensor.quantisation.packing):
        length = tensor.shape[tensor.line_axis]
        shape, order = packing.rearrangement(tensor.elements // length, length)
        flat = flat[: tensor.elements].reshape([shape[axis] for axis in order]).transpose(np.argsort(order)).ravel()
    strides = [stride * flat.itemsize for stride in tensor.strides]
    return np.ndarray(tensor.shape, flat.dtype, flat.view(np.uint8).data.toreadonly(), strides=strides)


def dequantised(tensor: Tensor, stored: Mapping[str, NDArray[Any]]) -> NDArray[np.float64]:
    """What a tensor's elements stand for, given the stored elements of it, its scales and its zero points."""
    values = stored[tensor.name].astype(np.float64)
    quantisation, scales = tensor.quantisation, tensor.scales
    if quantisation is None:
        return values
    if isinstance(quantisation.zero_point, int):
        values -= quantisation.zero_point
    if scales is not None:
        if scales.zero_name is not None:
            values -= _for_each_element(tensor, stored[scales.zero_name])
        values *= _for_each_element(tensor, stored[scales.name])
    return values


def _for_each_element(tensor: Tensor, by_group: NDArray[Any]) -> NDArray[np.float64]:
    assert tensor.quantisation and tensor.scales
    groups = tensor.quantisation.group_shape(len(tensor.shape))
    places = [
        np.arange(1) if group == WHOLE else np.arange(size) // group * stride
        for size, group, stride in zip(tensor.shape, groups, tensor.scales.strides, strict=True)
    ]
    return np.asarray(by_group.astype(np.float64).ravel()[sum(np.ix_(*places))])
