"""Quantised weights in PyTorch's operators, for the baselines and for callers that fall back to PyTorch."""

from typing import Any

from .dtypes import DTYPES
from .quantisation import WHOLE, Quantisation


def nibbles(torch: Any, packed: Any) -> Any:
    """The 4-bit elements of bytes, along the last axis, the low half first."""
    return torch.stack((packed & 15, packed >> 4), dim=-1).flatten(-2)


def whole_bytes(elements: Any) -> Any:
    """Undoes `nibbles`."""
    return (elements[..., ::2] | elements[..., 1::2] << 4).contiguous()


def in_plain_order(weights: Quantisation, elements: Any) -> Any:
    if weights.packing is None:
        return elements
    shape, order = weights.packing.rearrangement(elements.shape[:-1].numel(), elements.shape[-1])
    undone = sorted(range(len(order)), key=order.__getitem__)
    return elements.reshape([shape[axis] for axis in order]).permute(undone).reshape(elements.shape)


def dequantised(
    torch: Any, weights: Quantisation, dtype: Any, values: Any, scales: Any = None, zeros: Any = None
) -> Any:
    """What weights [..., N, K] stand for. The tensors are those of `Tensor.quantised`; 4-bit ones are bytes."""
    if weights.group is None:
        return in_plain_order(weights, values)
    if DTYPES[weights.dtype].bits == 4:
        values = nibbles(torch, values)
    *batch, rows, depth = values.shape
    values = in_plain_order(weights, values)
    values = _from_fp4(torch, values) if weights.dtype == "fp4" else values.to(dtype)

    group = [size if side == WHOLE else side for side, size in zip(weights.group[-2:], (rows, depth), strict=True)]
    down, along = -(-rows // group[0]), -(-depth // group[1])

    def spread(by_group: Any) -> Any:
        """To a value for each row and each group along K."""
        if weights.scales_transposed:
            return by_group.reshape(*batch, along, down).mT
        by_group = by_group.reshape(*batch, down, 1, along).expand(*batch, down, group[0], along)
        return by_group.flatten(-3, -2)[..., :rows, :]

    if weights.scale_dtype == "e8m0":
        scales = torch.exp2(scales.view(torch.uint8).float() - 127)
    if depth % group[1]:
        values = torch.nn.functional.pad(values, (0, -depth % group[1]))
    values = values.unflatten(-1, (along, group[1]))
    if weights.zero_point:
        values = values - (weights.zero_point if zeros is None else spread(nibbles(torch, zeros))[..., None])
    return (values * spread(scales)[..., None]).to(dtype).flatten(-2)[..., :depth]


def _from_fp4(torch: Any, codes: Any) -> Any:
    """In fp16's lowest exponents, e2m1's bits mean 2^-14 times its value."""
    codes = codes.to(torch.int16)
    return ((codes & 7) << 9 | (codes & 8) << 12).view(torch.float16).to(torch.bfloat16) * 2.0**14
