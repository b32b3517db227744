"""The kernel that vLLM chooses for a linear layer, found by building that layer."""

from collections.abc import Callable, Mapping
from typing import Any

from ...launch import round_up
from ...scalings import GROUPS, SCALE_BLOCK
from ...vllm_engine import as_checkpoint, building, compiled, quantised_by_block, unquantised_gemm
from .problem import Gemm

Work = Callable[[], Any]

FLASHINFER_ROWS = 32  # below this, vLLM's dynamic block kernel calls FlashInfer and not DeepGEMM
_EPILOGUES = {"", "bias", "swiglu", "geglu", "geglu_tanh"}


def call(problem: Gemm, torch: Any, tensors: Mapping[str, Any]) -> Work | None:
    if (problem.layout, problem.batch, problem.joined) != ("rcr", 1, 1) or problem.epilogue not in _EPILOGUES:
        return None
    if problem.scale_c != "none":
        return _then_quantised(problem, torch, tensors)
    a, b, c = problem.dtypes
    scalings = {problem.scale_a, problem.scale_b}
    build: Callable[..., Work | None]
    if b == "uint4" and a == c:
        build = _four_bit
    elif problem.b_format != "plain":
        return None
    elif a == b == c and scalings == {"none"}:
        build = _unquantised
    elif a == b and a.startswith("fp8") and scalings <= {"tensor", "row"}:
        build = _fp8
    elif a == b and a.startswith("fp8") and scalings == {"block128"} and "bias" not in tensors:
        build = _block_fp8
    else:
        return None
    with building(torch, tensors["c"].dtype, tensors["c"].device):
        product = build(problem, torch, tensors)
    if product is None or not problem.fused.gated:
        return product
    gate = compiled(problem.fused.stages[0].torch)
    return lambda: gate(torch, *product().chunk(2, -1))


def _then_quantised(problem: Gemm, torch: Any, tensors: Mapping[str, Any]) -> Work | None:
    wide = {**tensors, "c": tensors["c"].new_empty(0, dtype=torch.bfloat16)}
    product = call(problem.replace(out_dtype=None, scale_c="none"), torch, wide)
    return product and (lambda: quantised_by_block(product(), transposed=problem.scale_c != "block128"))


def _unquantised(problem: Gemm, torch: Any, tensors: Mapping[str, Any]) -> Work:
    from vllm.model_executor.layers.linear import UnquantizedLinearMethod

    x, weight, bias = tensors["a"][0], tensors["b"][0].t(), tensors.get("bias")
    gemm = unquantised_gemm(UnquantizedLinearMethod(), weight, bias is not None)
    return lambda: gemm(x, weight, bias)


def _fp8_kernel(problem: Gemm, dtype: Any) -> Any:
    from vllm.model_executor.kernels.linear import init_fp8_linear_kernel
    from vllm.model_executor.layers.quantization.utils import quant_utils as keys

    of_a = {"tensor": keys.kFp8StaticTensorSym, "row": keys.kFp8DynamicTokenSym, "block128": keys.kFp8Dynamic128Sym}
    of_b = {"tensor": keys.kFp8StaticTensorSym, "row": keys.kFp8StaticChannelSym}
    weights = of_b.get(problem.scale_b, keys.kFp8Static128BlockSym)
    return init_fp8_linear_kernel(of_a[problem.scale_a], weights, dtype, dtype, (problem.n, problem.k))


def _fp8(problem: Gemm, torch: Any, tensors: Mapping[str, Any]) -> Work:
    dtype = tensors["c"].dtype
    kernel = _fp8_kernel(problem, dtype)
    scale_a, scale_b = (
        tensors[name].view((-1, 1) if getattr(problem, name) == "row" else (1,)) for name in ("scale_a", "scale_b")
    )
    operands = {"A": tensors["a"][0], "B": tensors["b"][0], "As": scale_a, "Bs": scale_b, "bias": tensors.get("bias")}
    return lambda: kernel.apply_scaled_mm(**operands, out_dtype=dtype, output_shape=[problem.m, problem.n])


def _block_fp8(problem: Gemm, torch: Any, tensors: Mapping[str, Any]) -> Work | None:
    """Only the product, with x's scales laid out as the kernel's own quantising would have left them."""
    from vllm.utils import flashinfer

    a, weight, scale_b, dtype = tensors["a"][0], tensors["b"][0].t(), tensors["scale_b"][0], tensors["c"].dtype
    scale_a = tensors["scale_a"][0].t() if problem.scale_a_transposed else tensors["scale_a"][0]
    kernel = _fp8_kernel(problem, dtype)
    by_flashinfer = not kernel.apply_input_quant and problem.m < FLASHINFER_ROWS
    kernel = kernel if kernel.apply_input_quant else kernel.fallback
    if kernel.quant_fp8.column_major_scales != problem.scale_a_transposed or problem.k % SCALE_BLOCK:
        return None
    if by_flashinfer or kernel.quant_fp8.tma_aligned_scales:
        # A copy, which is not timed. The scales never change between a candidate's binding and its runs.
        scale_a = scale_a.new_zeros(scale_a.shape[1], round_up(problem.m, 4))[:, : problem.m].t().copy_(scale_a)
    if by_flashinfer:
        return lambda: flashinfer.flashinfer_fp8_blockscale_gemm(a, weight, scale_a.t(), scale_b, out_dtype=dtype)
    return lambda: kernel.apply_block_scaled_mm(A=a, B=weight, As=scale_a, Bs=scale_b)


def _four_bit(problem: Gemm, torch: Any, tensors: Mapping[str, Any]) -> Work:
    """The weights are loaded as a checkpoint's, and vLLM repacks them for the kernel that it has chosen."""
    from vllm.model_executor.layers.quantization.compressed_tensors.schemes import CompressedTensorsWNA16

    n, k, x, group = problem.n, problem.k, tensors["a"][0], GROUPS[problem.scale_b]
    scheme = CompressedTensorsWNA16("group" if group else "channel", 4, group or None, not problem.zero_b)
    layer = torch.nn.Module()
    layer.bias = torch.nn.Parameter(tensors["bias"].clone(), False) if "bias" in tensors else None
    sizes = {"output_size": n, "input_size": k, "output_partition_sizes": [n], "input_size_per_partition": k}
    scheme.create_weights(layer, **sizes, params_dtype=x.dtype, weight_loader=None)
    operands = (tensors["b"][0].t(), tensors["scale_b"], tensors.get("zero_b"))
    for name, loaded in as_checkpoint(torch, problem.quantisations[1], *operands).items():
        getattr(layer, name).data.copy_(loaded)
    scheme.process_weights_after_loading(layer)
    return lambda: scheme.apply_weights(layer, x, layer.bias)
