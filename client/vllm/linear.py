"""vLLM's linear layers as problems. Unquantised and fp8 weights stay as vLLM has them, so either kernel can run."""

from collections.abc import Callable
from typing import Any

import torch
from vllm.model_executor.kernels.linear import MPLinearKernel
from vllm.model_executor.layers.linear import MergedColumnParallelLinear, RowParallelLinear, UnquantizedLinearMethod
from vllm.model_executor.layers.vocab_parallel_embedding import ParallelLMHead, UnquantizedEmbeddingMethod
from vllm.platforms import current_platform

from ...kernels.errors import FieldError
from ...kernels.ops.norm.problem import DEFAULT_EPS
from ...kernels.scalings import SCALE_BLOCK
from ...kernels.vllm_engine import unquantised_gemm
from ..torch.launching import dtype_name
from ..torch.linear import LINEAR
from ..torch.norm import SCALING_NORM
from ..torch.operators import HALF_DTYPES
from ..torch.quantised import SCALED_MM
from .engine import Engine
from .four_bit import attach_four_bit
from .projection import Projection
from .sites import Operands, Site

# The kernels that leave fp8 weights as the checkpoint has them. Others pack or shuffle them.
_BY_TENSOR_OR_ROW = (
    "CutlassFp8LinearKernel", "PerTensorTorchFp8LinearKernel", "RowWiseTorchFp8LinearKernel",
    "ChannelWiseTorchFp8LinearKernel", "ROCmFp8LinearKernel", "TritonFp8LinearKernel",
)  # fmt: skip
_BY_BLOCK = (
    "FlashInferFp8DeepGemmDynamicBlockLinearKernel", "DeepGemmFp8BlockLinearKernel", "CutlassFp8BlockLinearKernel",
    "TritonFp8BlockLinearKernel", "AiterFp8BlockLinearKernel",
)  # fmt: skip
_SCALINGS = {
    (-1, -1): "tensor",
    (1, -1): "row",
    (-1, 1): "row",
    (1, SCALE_BLOCK): "block128",
    (SCALE_BLOCK,) * 2: "block128",
}
_CUTLASS_MULTIPLE = 16  # it pads other weights


def attach_linear(engine: Engine, layer: Any) -> None:
    # A rank but the first leaves a row-parallel layer's bias out, since their results are summed.
    summed = isinstance(layer, RowParallelLinear) and layer.tp_rank > 0
    has_bias = layer.bias is not None and not layer.skip_bias_add and not summed
    halves = isinstance(layer, MergedColumnParallelLinear) and layer.output_sizes == layer.output_sizes[:1] * 2
    in_graph = "shared_expert" not in layer.prefix  # vLLM runs those inside its MoE operator
    gate = engine.gate if halves and in_graph and layer.bias is None else ""
    _attach(Projection(engine, layer.prefix.rpartition(".")[2], layer.params_dtype, has_bias, gate), layer)


def attach_vocabulary(engine: Engine, layer: Any) -> None:
    if isinstance(layer, ParallelLMHead) or engine.ties_embeddings:
        has_bias = getattr(layer, "bias", None) is not None
        name = "lm_head" if isinstance(layer, ParallelLMHead) else "tied embedding"
        _attach(Projection(engine, name, layer.params_dtype, has_bias, most=engine.most_sequences), layer)


def _attach(projection: Projection, layer: Any) -> None:
    try:
        _attach_by_format(projection, layer)
    except FieldError as error:  # such as a layer with no columns
        projection.leave(str(error))


def _attach_by_format(projection: Projection, layer: Any) -> None:
    method = layer.quant_method
    owner = getattr(layer, "scheme", None) or method
    kernel = getattr(owner, "fp8_linear", None) or getattr(owner, "kernel", None)
    kind = type(kernel).__name__
    if projection.dtype not in HALF_DTYPES:
        projection.leave(f"it is in {projection.dtype}")
    elif type(method) in (UnquantizedLinearMethod, UnquantizedEmbeddingMethod):
        _attach_unquantised(projection, method, layer.weight)
    elif kind in _BY_TENSOR_OR_ROW or (kind in _BY_BLOCK and not getattr(kernel, "use_bpreshuffle", False)):
        _attach_fp8(projection, kernel)
    elif isinstance(kernel, MPLinearKernel):
        attach_four_bit(projection, owner)
    else:
        projection.leave(f"we do not know {type(kernel or owner).__name__}")


def _attach_unquantised(projection: Projection, method: Any, weight: torch.Tensor) -> None:
    if coverages := projection.wanted(*weight.shape):
        gemm = unquantised_gemm(method, weight, projection.has_bias)
        method.apply = Unquantised(projection, coverages, gemm).apply


def _attach_fp8(projection: Projection, kernel: Any) -> None:
    config, by_block = kernel.config, type(kernel).__name__ in _BY_BLOCK
    (n, k), fp8 = config.weight_shape, dtype_name(current_platform.fp8_dtype())
    of_x, of_weight = (
        _SCALINGS.get(key.scale.group_shape) for key in (config.activation_quant_key, config.weight_quant_key)
    )
    if not (of_x and of_weight) or n % _CUTLASS_MULTIPLE or k % (SCALE_BLOCK if by_block else _CUTLASS_MULTIPLE):
        return projection.leave("we have no kernel for its scales or its sizes")
    if kernel.get_output_padding() or config.out_dtype not in (None, projection.dtype):
        return projection.leave("vLLM pads its rows, or gives its result another type")
    fields: dict[str, Any] = {
        "dtype": fp8,
        "out_dtype": dtype_name(projection.dtype),
        "scale_a": of_x,
        "scale_b": of_weight,
    }
    if not by_block:  # Inductor makes one kernel of the gate and the next layer's quantising, so that is not fused
        if coverages := projection._replace(gate="").wanted(n, k, **fields):
            kernel.apply_scaled_mm = Fp8(projection, coverages, kernel).apply_scaled_mm
        return None
    quantises = not kernel.apply_input_quant
    fields["scale_a_transposed"] = quantises or kernel.quant_fp8.column_major_scales
    projection = projection._replace(has_bias=False, gate=projection.gate if quantises else "")  # vLLM adds the bias
    if coverages := projection.wanted(n, k, quantises=quantises, **fields):
        kernel.apply_block_scaled_mm = BlockFp8(projection, coverages, kernel).apply_block_scaled_mm
        # Ours take no padded scales. DeepGEMM is slower without them, which costs nothing if it never runs.
        if coverages[""].covers(1, coverages[""].most):
            kernel.quant_fp8.tma_aligned_scales = False
    return None


class Unquantised(Site):
    def __init__(self, projection: Projection, coverages: Any, gemm: Callable[..., torch.Tensor]) -> None:
        super().__init__(projection.engine.verdicts, projection.dtype, coverages)
        self._gemm = gemm

    def apply(self, layer: Any, x: torch.Tensor, bias: torch.Tensor | None = None) -> torch.Tensor:
        return self(x, layer.weight, None, None, None, bias)

    def ours(self, operands: Operands, gate: str) -> Any:
        return LINEAR.launch_if(self.wins, (operands.x, operands.weight, operands.bias, None, None), (gate,))

    def theirs(self, operands: Operands) -> torch.Tensor:
        return self._gemm(operands.x, operands.weight, operands.bias)


class Fp8(Site):
    """Only the product is ours, so that vLLM still fuses the quantising with what comes before it."""

    def __init__(self, projection: Projection, coverages: Any, kernel: Any) -> None:
        super().__init__(projection.engine.verdicts, projection.dtype, coverages)
        self._product = kernel.apply_scaled_mm
        problem: Any = coverages[""].shapes[-1].at(1)
        self._scale_shapes = (-1, 1) if problem.scale_a == "row" else -1, (1, -1) if problem.scale_b == "row" else -1

    def apply_scaled_mm(self, *, A: Any, B: Any, out_dtype: Any, As: Any, Bs: Any, bias: Any, output_shape: Any) -> Any:
        return self(A, B.t(), As, Bs, None, bias).view(*output_shape)

    def ours(self, operands: Operands, gate: str) -> Any:
        x, weight, *scales, _, bias = operands
        scales = [each.view(shape) for each, shape in zip(scales, self._scale_shapes, strict=True)]  # type: ignore[union-attr]
        return SCALED_MM.launch_if(self.wins, (x, weight.t(), *scales, bias), (self.dtype, gate))

    def theirs(self, operands: Operands) -> Any:
        x, weight, x_scales, scales, _, bias = operands
        given = {"A": x, "B": weight.t(), "As": x_scales, "Bs": scales, "bias": bias}
        return self._product(**given, out_dtype=self.dtype, output_shape=[len(x), len(weight)])


class BlockFp8(Site):
    """vLLM's kernel on Hopper quantises x itself, and then so does this. Its others are given x in fp8."""

    def __init__(self, projection: Projection, coverages: Any, kernel: Any) -> None:
        self.quantises = not kernel.apply_input_quant
        super().__init__(projection.engine.verdicts, projection.dtype, coverages)
        self._product = kernel.apply_block_scaled_mm
        self._product_of_fp8 = kernel.fallback.apply_block_scaled_mm if self.quantises else self._product

    def apply_block_scaled_mm(self, A: Any, B: Any, As: Any, Bs: Any) -> torch.Tensor:
        return self(A, B, None if self.quantises else As, Bs)

    def ours(self, operands: Operands, gate: str) -> Any:
        x, weight, x_scales, scales, *_ = operands
        if scales is None or scales.dim() != 2:
            return None
        if x_scales is None:
            options = ("none", DEFAULT_EPS, False, weight.dtype, "block128_transposed")
            if (quantised := SCALING_NORM.launch_if(self.wins, (x, None, None, None, None), options)) is None:
                return None
            x, x_scales = quantised
        return SCALED_MM.launch_if(self.wins, (x, weight.t(), x_scales, scales.t(), None), (self.dtype, gate))

    def theirs(self, operands: Operands) -> Any:
        x, weight, x_scales, scales, *_ = operands
        return (self._product if x_scales is None else self._product_of_fp8)(x, weight, x_scales, scales)
