"""PyTorch's call for a GEMM."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

from ...scalings import SCALE_BLOCK, is_weight_only
from ...torch_weights import dequantised, in_plain_order
from ..norm.baselines import quantise_dynamically
from .problem import SUFFIXES, Gemm


def default(problem: Gemm, torch: Any, tensors: Mapping[str, Any]) -> Callable[[], Any] | None:
    if problem.scale_c != "none":
        return _then_quantised(problem, torch, tensors)
    fused = problem.fused
    if any(stage.torch is None for stage in fused.stages) or problem.b_format == "preshuffled":
        return None
    if is_weight_only(*problem.dtypes[:2], problem.scale_b):
        return _after_dequantising(problem, torch, tensors)
    if problem.microscaled:
        return _microscaled(problem, torch, tensors)
    if problem.b_format == "strips":
        return _after_reordering(problem, torch, tensors)
    if problem.joined > 1:
        return _separately(problem, torch, tensors) if len(set(problem.dtypes)) == 1 else None
    a, b = tensors["a"], tensors["b"]
    if problem.batch == 1:
        a, b = a[0], b[0]
    unscaled = problem.scale_a == problem.scale_b == "none"
    if unscaled and len(set(problem.dtypes)) == 1 and problem.dtype != "int8":
        if problem.batch == 1 and problem.epilogue.startswith("bias"):
            return lambda: fused.on_torch(torch, torch.addmm(tensors["bias"], a, b), tensors, skip=1)
        return lambda: fused.on_torch(torch, torch.matmul(a, b), tensors)
    if problem.batch > 1:
        return None
    if unscaled and problem.dtypes == ("int8", "int8", "int32"):
        return lambda: fused.on_torch(torch, torch._int_mm(a, b), tensors)
    eight_bits = problem.b_dtype is None and problem.dtype.startswith(("fp8", "int8"))
    if eight_bits and problem.scale_a == problem.scale_b in ("tensor", "row"):
        by_row = problem.scale_a == "row"
        scale_a = tensors["scale_a"].view((-1, 1) if by_row else ())
        scale_b = tensors["scale_b"].view((1, -1) if by_row else ())
        out = tensors["c"].dtype
        if problem.dtype == "int8":
            return lambda: fused.on_torch(torch, (int8_mm(torch, a, b) * scale_a * scale_b).to(out), tensors)
        biased = problem.epilogue.startswith("bias") and out != torch.float32
        operands = (a, b, scale_a, scale_b, tensors["bias"] if biased else None)
        return lambda: fused.on_torch(torch, torch._scaled_mm(*operands, out_dtype=out), tensors, skip=biased)
    if problem.dtype.startswith("fp8") and problem.scale_a == problem.scale_b == "block128":
        scale_a = tensors["scale_a"][0].t() if problem.scale_a_transposed else tensors["scale_a"][0]
        by_block = (a, b, scale_a, tensors["scale_b"][0].t(), tensors["c"].dtype)
        return lambda: fused.on_torch(torch, block_scaled_mm(torch, *by_block), tensors)
    return None


def _after_dequantising(problem: Gemm, torch: Any, tensors: Mapping[str, Any]) -> Callable[[], Any] | None:
    """PyTorch's own 4-bit kernel needs its weights in another order, so this is what a caller falls back to."""
    if (problem.layout, problem.scale_a, problem.dtypes[2]) != ("rcr", "none", problem.dtype):
        return None
    a, weights = tensors["a"], (tensors["b"].mT, tensors["scale_b"], tensors.get("zero_b"))
    widened = partial(dequantised, torch, problem.quantisations[1], a.dtype, *weights)
    return lambda: problem.fused.on_torch(torch, a @ widened().mT, tensors)


def _microscaled(problem: Gemm, torch: Any, tensors: Mapping[str, Any]) -> Callable[[], Any] | None:
    """bf16 holds MXFP4's values exactly."""
    if problem.layout != "rcr" or problem.dtypes[2] != "bf16":
        return None
    of_a, of_b = problem.quantisations
    a = partial(dequantised, torch, of_a, torch.bfloat16, tensors["a"], tensors["scale_a"])
    b = partial(dequantised, torch, of_b, torch.bfloat16, tensors["b"].mT, tensors["scale_b"])
    return lambda: problem.fused.on_torch(torch, a() @ b().mT, tensors)


def _after_reordering(problem: Gemm, torch: Any, tensors: Mapping[str, Any]) -> Callable[[], Any] | None:
    """A caller that holds its weights once has to put them back in order for each call."""
    strips = tensors["b"].mT
    plain = torch.empty_like(strips)
    product = default(problem.replace(b_format="plain"), torch, {**tensors, "b": plain.mT})

    def call(product: Callable[[], Any]) -> Any:
        plain.copy_(in_plain_order(problem.quantisations[1], strips))
        return product()

    return None if product is None else partial(call, product)


def _then_quantised(problem: Gemm, torch: Any, tensors: Mapping[str, Any]) -> Callable[[], Any] | None:
    c = tensors["c"]
    wide = {**tensors, "c": c.new_empty(0, dtype=torch.bfloat16)}
    product = default(problem.replace(out_dtype=None, scale_c="none"), torch, wide)

    def call(product: Callable[[], Any]) -> Any:
        values, scales = quantise_dynamically(torch, product().view(c.shape), c.dtype, by_block=True)
        return values, scales if problem.scale_c == "block128" else scales.mT.contiguous()

    return None if product is None else partial(call, product)


def int8_mm(torch: Any, a: Any, b: Any) -> Any:
    """On a GPU `_int_mm` takes only more than 16 rows."""
    m = a.shape[0]
    return torch._int_mm(torch.nn.functional.pad(a, (0, 0, 0, 32 - m)) if a.is_cuda and m <= 16 else a, b)[:m]


def block_scaled_mm(torch: Any, a: Any, b: Any, scale_a: Any, scale_b: Any, dtype: Any) -> Any:
    """With scales of [M, K / 128] and [K / 128, N / 128].

    `_scaled_mm` has these only on Hopper, for some sizes and for rows in fours. Elsewhere PyTorch has to dequantise.
    """
    (m, k), n, pad = a.shape, b.shape[1], torch.nn.functional.pad
    on_hopper = a.is_cuda and not torch.version.hip and torch.cuda.get_device_capability(a.device)[0] == 9
    if on_hopper and k % (4 * SCALE_BLOCK) == 0 and n % SCALE_BLOCK == 0 and a.stride(1) == b.stride(0) == 1:
        if m % 4:
            a, scale_a = pad(a.view(torch.uint8), (0, 0, 0, -m % 4)).view(a.dtype), pad(scale_a, (0, 0, 0, -m % 4))
        by_columns = (scales.t().contiguous().t() for scales in (scale_a, scale_b))
        return torch._scaled_mm(a, b, *by_columns, out_dtype=dtype)[:m]
    of_a = scale_a.repeat_interleave(SCALE_BLOCK, 1)[:, :k]
    of_b = scale_b.repeat_interleave(SCALE_BLOCK, 0).repeat_interleave(SCALE_BLOCK, 1)[:k, :n]
    return ((a.float() * of_a) @ (b.float() * of_b)).to(dtype)


def _separately(problem: Gemm, torch: Any, tensors: Mapping[str, Any]) -> Callable[[], Any] | None:
    """A joined GEMM as the linear layers that it stands for."""
    fused, x = problem.fused, tensors["a"][0]
    has_bias = problem.epilogue.startswith("bias")
    if (fused.operands and not has_bias) or any(stage.gated for stage in fused.stages[has_bias + 1 :]):
        return None
    layers = [(tensors[f"b{each}"][0].t(), tensors.get(f"bias{each}")) for each in SUFFIXES[: problem.joined]]

    def call() -> Any:
        results = [torch.nn.functional.linear(x, *layer) for layer in layers]
        if fused.gated:
            gate: Any = fused.stages[has_bias].torch
            return fused.on_torch(torch, gate(torch, *results), {}, skip=has_bias + 1)
        return [fused.on_torch(torch, result, {}, skip=has_bias) for result in results]

    return call
