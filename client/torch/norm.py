"""RMS norm and layer norm with a residual, and the quantising of activations."""

from typing import Any

import torch

from ...kernels.ops.norm.baselines import normalise, quantise, quantise_dynamically
from ...kernels.ops.norm.problem import DEFAULT_EPS
from ...kernels.problem import make_problem
from ...kernels.scalings import SCALE_BLOCK
from .launching import Call, dtype_name
from .matrices import as_matrix
from .operators import HALF_DTYPES, Operator

_KINDS = ("rms", "layer", "none")
_SCALINGS = ("row", "block128", "block128_transposed")
_QUANTISED_DTYPES = (torch.float8_e4m3fn, torch.float8_e4m3fnuz, torch.int8)


def norm(
    x: torch.Tensor,
    weight: torch.Tensor | None = None,
    bias: torch.Tensor | None = None,
    residual: torch.Tensor | None = None,
    *,
    kind: str = "rms",
    eps: float = DEFAULT_EPS,
    plus_one: bool = False,
) -> torch.Tensor:
    """Normalise the last axis. With a residual, x is added to that in place, and the sum is normalised."""
    if kind not in _KINDS[:2]:
        raise ValueError(f"kind must be 'rms' or 'layer', not {kind!r}")
    options = (kind, eps, plus_one, x.dtype, "none")
    result: torch.Tensor = norm_for(residual).call((x, weight, bias, residual, None), options)
    _mark_changed(residual)
    return result


def quantised_norm(
    x: torch.Tensor,
    weight: torch.Tensor | None = None,
    bias: torch.Tensor | None = None,
    residual: torch.Tensor | None = None,
    *,
    dtype: torch.dtype = torch.float8_e4m3fn,
    scale: str | torch.Tensor = "row",
    kind: str = "rms",
    eps: float = DEFAULT_EPS,
    plus_one: bool = False,
) -> tuple[torch.Tensor, torch.Tensor]:
    """`norm` in 8 bits, and its scales: one a `row`, one for each `block128`, or the one that is given.

    `block128_transposed` gives the same scales with the rows adjacent in memory, as `scaled_mm` reads them fastest.
    With `kind="none"` it only quantises.
    """
    if kind not in _KINDS:
        raise ValueError(f"kind must be one of {_KINDS}, not {kind!r}")
    if dtype not in _QUANTISED_DTYPES:
        raise ValueError(f"dtype must be one of {_QUANTISED_DTYPES}, not {dtype}")
    if isinstance(scale, torch.Tensor):
        options = (kind, eps, plus_one, dtype, "static")
        y, scales = norm_for(residual).call((x, weight, bias, residual, scale), options), scale
    elif scale in _SCALINGS:
        y, scales = SCALING_NORM.call((x, weight, bias, residual, None), (kind, eps, plus_one, dtype, scale))
    else:
        raise ValueError(f"scale must be a tensor or one of {_SCALINGS}, not {scale!r}")
    _mark_changed(residual)
    return y, scales


def norm_for(residual: Any) -> "Norm":
    """One operator cannot serve both cases, as Inductor fails on a lone result where nothing is changed."""
    return NORM if residual is None else ADDING_NORM


def _mark_changed(residual: torch.Tensor | None) -> None:
    # So that a backward pass that had saved the old values raises, as it does after `add_`.
    if residual is not None and not torch.compiler.is_compiling():
        torch.autograd.graph.increment_version(residual)


class Norm(Operator):
    """Into x's dtype, or into 8 bits under a given scale."""

    name = "norm"
    schema = (
        "Tensor x, Tensor? weight, Tensor? bias, Tensor? residual, Tensor? scale, "
        "str kind, float eps, bool plus_one, ScalarType dtype, str scaling"
    )
    operands = ("x", "weight", "bias", "residual", "y_scale")

    def pytorch(self, *arguments: Any) -> Any:
        x, weight, bias, residual, scale, kind, eps, plus_one, dtype, _ = arguments
        if misuse := _misuse(weight, bias, kind, plus_one):
            raise ValueError(misuse)
        y = normalise(torch, x if residual is None else residual.add_(x), weight, bias, kind, eps, plus_one)
        return y if scale is None else quantise(torch, y, dtype, scale)

    def limit(self, *arguments: Any) -> str | None:
        x, weight, bias, residual, scale, kind, _, plus_one, _, scaling = arguments
        vectors = [vector for vector in (weight, bias) if vector is not None]
        if x.dtype not in HALF_DTYPES or any(vector.dtype != x.dtype for vector in vectors):
            return "we have norms only where all operands are fp16, or all bf16"
        if x.dim() == 0 or x.numel() == 0 or any(vector.shape != x.shape[-1:] for vector in vectors):
            return "x is empty, or its weight or bias is broadcast"
        if residual is not None and (residual.shape, residual.dtype) != (x.shape, x.dtype):
            return "the residual is not like x"
        if scale is not None and (scale.dtype != torch.float32 or scale.dim() > 1 or scale.numel() != 1):
            return "a given scale must be one fp32"
        if scaling.startswith("block128") and x.shape[-1] % SCALE_BLOCK:
            return f"its rows are not whole blocks of {SCALE_BLOCK}"
        return _misuse(weight, bias, kind, plus_one)

    def output(self, *arguments: Any) -> Any:
        x, *_, dtype, _ = arguments
        return x.new_empty(x.shape, dtype=dtype)

    def describe(self, output: Any, *arguments: Any) -> Call:
        x, weight, bias, residual, scale, kind, eps, plus_one, dtype, scaling = arguments
        y, scales = (output, scale) if self._single else output
        matrices = {"x": x, "residual": residual, "y": y}
        views = {name: as_matrix(tensor)[0] for name, tensor in matrices.items() if tensor is not None}
        views |= {name: vector for name, vector in (("weight", weight), ("bias", bias)) if vector is not None}
        rows, columns = views["x"].shape
        fields = {"rows": rows, "columns": columns, "dtype": dtype_name(x.dtype), "kind": kind, "eps": eps}
        fields |= {"weight": "none" if weight is None else "plus_one" if plus_one else "plain"}
        fields |= {"bias": bias is not None, "residual": residual is not None}
        # One row has any stride, and should be the same problem as its neighbours in a range.
        fields["ldx"] = views["x"].stride(0) if rows > 1 else None
        if scales is not None:
            by_block, transposed = scaling.startswith("block128"), scaling.endswith("_transposed")
            matrix = scales.view(rows, -1) if by_block else scales.view(-1)
            views["y_scale"] = matrix.t() if transposed else matrix
            fields |= {"out_dtype": dtype_name(dtype), "scale_transposed": transposed}
            fields["scale"] = scaling.removesuffix("_transposed")
        return Call(make_problem("norm", fields), views)


class AddingNorm(Norm):
    """With a residual, which it changes."""

    name = "adding_norm"
    schema = Norm.schema.replace("Tensor? residual", "Tensor(a!)? residual")


class ScalingNorm(AddingNorm):
    """Into 8 bits, with the scales that it chooses."""

    name = "scaling_norm"
    returns = "(Tensor, Tensor)"

    def pytorch(self, *arguments: Any) -> Any:
        *_, dtype, scaling = arguments
        y, scales = quantise_dynamically(torch, super().pytorch(*arguments), dtype, scaling != "row")
        return y, scales.movedim(-1, 0).contiguous().movedim(0, -1) if scaling.endswith("_transposed") else scales

    def output(self, *arguments: Any) -> Any:
        x, *_, scaling = arguments
        rows, groups = x.shape[:-1], 1 if scaling == "row" else x.shape[-1] // SCALE_BLOCK
        if scaling.endswith("_transposed"):
            return super().output(*arguments), x.new_empty(groups, *rows, dtype=torch.float32).movedim(0, -1)
        return super().output(*arguments), x.new_empty(*rows, groups, dtype=torch.float32)


def _misuse(weight: torch.Tensor | None, bias: torch.Tensor | None, kind: str, plus_one: bool) -> str | None:
    if bias is not None and kind != "layer":
        return "only a layer norm takes a bias"
    if weight is not None and kind == "none":
        return "kind='none' takes no weight"
    return "plus_one needs a weight" if plus_one and weight is None else None


NORM, ADDING_NORM, SCALING_NORM = Norm(), AddingNorm(), ScalingNorm()
