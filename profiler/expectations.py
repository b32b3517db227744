"""Runs a reference that is a function, and works out how far a right kernel may stray from its results."""

from collections.abc import Mapping, Sequence
from importlib import import_module
from math import sqrt
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ..kernels.arrays import dequantised, from_bytes
from ..kernels.dtypes import DTYPES
from ..kernels.errors import TilepickError
from ..kernels.function_reference import FunctionReference, Within
from ..kernels.problem import Problem
from ..kernels.runtimes.base import Runtime
from ..kernels.tensor import Tensor
from .recipes import terms_per_result

Floats = NDArray[np.float64]

ROUNDINGS = 4  # of intermediate values, which may add up
_NUDGE = 2.0**-24
_SAMPLE = 16  # values, whose largest is unlikely to be small by chance


def expectations(
    runtime: Runtime, problem: Problem, reference: FunctionReference, addresses: Mapping[str, int], *, strict: bool
) -> dict[str, bytes]:
    """What a reference kernel would write for each result: a value and a tolerance an element.

    With `strict`, a NaN is the function's fault, since no kernel could match it.
    """
    call = _Call(runtime, problem, reference)
    inputs = _inputs(runtime, problem.tensors(), addresses)
    found = {}
    with np.errstate(all="ignore"):
        results = call(inputs)
        magnitudes = _magnitudes(call, inputs, results)
        for tensor in call.written:
            value, tolerance = results[tensor.name]
            if tolerance is None:
                tolerance = _share(problem, reference) * magnitudes.get(tensor.name, 0.0)
                tolerance = _with_rounding(tensor, value, tolerance)
            if strict and (np.isnan(value) & (tolerance >= 0)).any():
                raise TilepickError(
                    f"the reference of {problem} gives NaN in {tensor.name}. Inputs are drawn from [-1, 1]; "
                    "give `contents` to a tensor that needs other values"
                )
            found[tensor.name] = _pairs(tensor, value, tolerance)
    return found


class _Call:
    """The function, over NumPy arrays. Each result has its tensor's shape, and a tolerance or None."""

    def __init__(self, runtime: Runtime, problem: Problem, reference: FunctionReference) -> None:
        self.written = [tensor for tensor in problem.tensors() if tensor.written]
        self._problem = problem
        self._function = reference.function
        self._torch = import_module("torch") if reference.library == "torch" else None
        on_gpu = self._torch and runtime.target.platform != "host" and self._torch.cuda.is_available()
        self._device = f"cuda:{runtime.ordinal}" if on_gpu else "cpu"

    def __call__(self, inputs: Mapping[str, NDArray[Any]]) -> dict[str, Within]:
        try:
            results = self._function(**{name: self._copy_in(values) for name, values in inputs.items()})
            if not isinstance(results, Mapping):
                listed = results if isinstance(results, tuple | list) and not isinstance(results, Within) else [results]
                if len(listed) != len(self.written):
                    raise ValueError(f"it returned {len(listed)} results")
                results = {tensor.name: result for tensor, result in zip(self.written, listed, strict=True)}
            return {tensor.name: self._shaped(tensor, results[tensor.name]) for tensor in self.written}
        except Exception as error:
            wanted = ", ".join(f"{tensor.name}{list(tensor.shape)}" for tensor in self.written)
            raise TilepickError(
                f"the reference of {self._problem}, which takes {', '.join(inputs)} and returns {wanted}, "
                f"failed: {type(error).__name__}: {error}"
            ) from error

    def _copy_in(self, values: NDArray[Any]) -> Any:
        """A copy, since the function may work in place."""
        return self._torch.tensor(values, device=self._device) if self._torch else values.copy()

    def _copy_out(self, values: Any) -> Floats:
        if self._torch and self._torch.is_tensor(values):
            values = values.detach().double().cpu().numpy()
        return np.asarray(values, np.float64)

    def _shaped(self, tensor: Tensor, result: Any) -> Within:
        given, tolerance = result if isinstance(result, Within) else (result, None)
        value = self._copy_out(given)
        # Only axes of one element may differ: reshaping a transposed result would condemn every right kernel.
        if value.squeeze().shape != tuple(size for size in tensor.shape if size != 1):
            raise ValueError(f"{tensor.name} has the shape {list(value.shape)}")
        if tolerance is not None:
            tolerance = np.broadcast_to(self._copy_out(tolerance), value.shape).reshape(tensor.shape)
        return Within(value.reshape(tensor.shape), tolerance)


def _inputs(runtime: Runtime, tensors: Sequence[Tensor], addresses: Mapping[str, int]) -> dict[str, NDArray[Any]]:
    read = [tensor for tensor in tensors if tensor.role != "output"]
    stored = {t.name: from_bytes(t, runtime.read(addresses[t.name], t.span_bytes)) for t in read}
    applied = {name for t in tensors if t.scales for name in (t.scales.name, t.scales.zero_name)}
    return {
        t.name: dequantised(t, stored)
        if _is_real(t)
        else stored[t.name].astype(bool if t.dtype == "bool" else np.int64)
        for t in read
        if t.name not in applied or t.written
    }


def _is_real(tensor: Tensor) -> bool:
    return tensor.quantisation is not None or not DTYPES[tensor.dtype].is_integer


def _share(problem: Problem, reference: FunctionReference) -> float:
    """The error of a right kernel, as a share of the magnitude that it works at."""
    terms = terms_per_result(problem)
    # Fast exponentials and roots; sums in fp32, in any order; matrix cores, whose truncations add up.
    in_fp32 = 2.0**-19 + 2.0**-20 * sqrt(terms) + 2.0**-25 * terms
    return in_fp32 + ROUNDINGS * DTYPES[reference.precision].rounding


def _magnitudes(call: _Call, inputs: Mapping[str, NDArray[Any]], results: Mapping[str, Within]) -> dict[str, Floats]:
    """The magnitude that a kernel's errors are in proportion to, for each result that needs a tolerance.

    A result that is small by cancellation has errors as large as its neighbours', and so has one that amplifies
    its inputs' errors. Nudging the inputs shows both.
    """
    tensors = [tensor for tensor in call.written if _is_real(tensor) and results[tensor.name].tolerance is None]
    magnitudes = {tensor.name: _largest_nearby(results[tensor.name].value) for tensor in tensors}
    random = np.random.default_rng(0)
    for _ in range(max((-(-_SAMPLE // tensor.elements) for tensor in tensors), default=0)):
        nudged = call(
            {
                name: values * (1 + _NUDGE * random.uniform(-1, 1, values.shape)) if values.dtype == float else values
                for name, values in inputs.items()
            }
        )
        for name, magnitude in magnitudes.items():
            response = (nudged[name].value - results[name].value) / _NUDGE
            magnitudes[name] = np.maximum(magnitude, _largest_nearby(response))
    return magnitudes


def _largest_nearby(values: Floats) -> Floats:
    """The largest finite magnitude in each row, or in all of them where rows are short."""
    sizes = np.where(np.isfinite(values), abs(values), 0)
    largest: Floats = sizes.max(axis=-1 if values.shape[-1] >= _SAMPLE else None, keepdims=True)
    return largest


def _with_rounding(tensor: Tensor, value: Floats, error: Floats | float) -> Floats:
    """The error after rounding to the tensor's type. That of a quantised one is added once its scale is known."""
    dtype = DTYPES[tensor.dtype]
    if tensor.quantisation is not None or dtype.is_integer:
        return np.broadcast_to(error, value.shape)
    top = np.maximum(abs(np.nan_to_num(value, posinf=0, neginf=0)) + error, dtype.smallest_normal)
    return np.asarray(error + dtype.rounding * np.ldexp(0.5, np.frexp(top)[1]))


def _pairs(tensor: Tensor, value: Floats, tolerance: Floats) -> bytes:
    dtype = DTYPES[tensor.dtype]
    if tensor.quantisation is None and dtype.bits > 8 and dtype.largest < np.inf:
        # Past the type's range the result is infinite; at its edge either answer is right. 8-bit types saturate.
        beyond = (abs(value) + tolerance > dtype.largest) & (tolerance >= 0)
        surely = beyond & np.isinf((abs(value) - tolerance).astype(dtype.numpy))
        value = np.where(surely, value * np.inf, value)
        tolerance = np.where(surely, 0, np.where(beyond, np.inf, tolerance))
    # The value itself is kept as an fp32.
    stored = value.astype(np.float32)
    lost = np.where(np.isfinite(stored) & (tolerance >= 0), abs(value - stored), 0)
    return np.stack((stored, np.maximum(tolerance + lost, -1).astype(np.float32)), axis=-1).tobytes()
