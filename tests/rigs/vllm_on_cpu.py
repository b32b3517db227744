"""Lets vLLM's CUDA wheel run on the CPU, choosing the classes that it would on an H100.

Its engine, models, layers, kernel classes and compiler are real. Only its compiled kernels are written in PyTorch here.
Importing this changes vLLM and PyTorch for good, so it is for a process of its own.
"""

# ruff: noqa: E402 (vLLM reads the variables and the platform as it is imported)

import gc
import os
from collections import Counter

os.environ |= {
    "VLLM_TARGET_DEVICE": "cpu", "VLLM_ENABLE_V1_MULTIPROCESSING": "0", "VLLM_NO_USAGE_STATS": "1",
    "VLLM_HOST_IP": "127.0.0.1", "GLOO_SOCKET_IFNAME": "lo", "VLLM_CPU_OMP_THREADS_BIND": "nobind",
    "VLLM_USE_AOT_COMPILE": "1", "HF_HUB_OFFLINE": "1",
}  # fmt: skip

import torch
import torch.nn.functional as F
from vllm.platforms.cpu import CpuPlatform

from tilepick.kernels.ops.gemm.baselines import block_scaled_mm
from tilepick.kernels.ops.norm.baselines import quantise, quantise_dynamically

gc.collect = lambda *_: 0  # vLLM calls it often, and it takes most of a small engine's start

FP8 = torch.float8_e4m3fn
CALLS = Counter()  # of vLLM's own kernels
LIBRARY = torch.library.Library("_C", "FRAGMENT")


def replaces(owner, name=None):
    def patch(function):
        setattr(owner, name or function.__name__, function)
        return function

    return patch


def always(value):
    return staticmethod(lambda *arguments, **keywords: value)


# The platform.

_check_config = CpuPlatform.check_and_update_config


@replaces(CpuPlatform)
def check_and_update_config(*arguments):
    """The CPU's would turn vLLM's own compiler off."""
    from vllm import triton_utils

    compilation = arguments[-1].compilation_config
    mode, has_triton = compilation.mode, triton_utils.HAS_TRITON
    compilation.mode, triton_utils.HAS_TRITON = type(mode).NONE, True
    _check_config(arguments[-1])
    compilation.mode, triton_utils.HAS_TRITON = mode, has_triton
    compilation.backend, compilation.compile_sizes = "inductor", []


CpuPlatform.uses_standalone_cpu_model_runner = CpuPlatform.opaque_attention_op = CpuPlatform.supports_fp8 = always(True)
LIBRARY.define("init_cpu_memory_env(int[] nodes) -> ()")
LIBRARY.impl("init_cpu_memory_env", lambda nodes: None, "CompositeExplicitAutograd")

from vllm import _cpu_ops, _custom_ops
from vllm.compilation.passes import pass_manager
from vllm.compilation.passes.fusion import add_rms_fusion
from vllm.model_executor.kernels import linear as kernels
from vllm.model_executor.kernels.linear.fp8 import deep_gemm, flashinfer
from vllm.model_executor.layers import linear, utils, vocab_parallel_embedding
from vllm.model_executor.layers.fused_moe import unquantized_fused_moe_method
from vllm.model_executor.layers.fused_moe import utils as moe_utils
from vllm.model_executor.layers.fused_moe.experts.int4_emulation_moe import Int4EmulationTritonExperts
from vllm.model_executor.layers.fused_moe.experts.triton_moe import TritonExperts
from vllm.model_executor.layers.fused_moe.oracle.fp8 import Fp8MoeBackend
from vllm.model_executor.layers.fused_moe.oracle.int_wna16 import WNA16MoEBackend
from vllm.model_executor.layers.fused_moe.oracle.unquantized import UnquantizedMoeBackend
from vllm.model_executor.layers.fused_moe.router import router_factory
from vllm.model_executor.layers.fused_moe.runner import moe_runner
from vllm.model_executor.layers.quantization import auto_awq, auto_gptq, fp8
from vllm.model_executor.layers.quantization.compressed_tensors.compressed_tensors_moe import (
    compressed_tensors_moe_wna16,
)
from vllm.model_executor.layers.quantization.input_quant_fp8 import QuantFP8
from vllm.model_executor.layers.quantization.utils import fp8_utils, quant_utils
from vllm.model_executor.layers.rotary_embedding import RotaryEmbedding
from vllm.model_executor.models import registry
from vllm.platforms import PlatformEnum, current_platform
from vllm.utils import flashinfer as flashinfer_utils
from vllm.v1.attention.backends import flash_attn


class NotTheCpu:
    """For the modules that would choose the CPU's own layers."""

    is_cpu = always(False)

    def __getattr__(self, name):
        return getattr(current_platform, name)


for module in (linear, vocab_parallel_embedding, router_factory, moe_runner):
    module.current_platform = NotTheCpu()
registry._run_in_subprocess = lambda work: work()  # which would import vLLM again for each architecture
RotaryEmbedding.forward_cpu = RotaryEmbedding.forward_native
QuantFP8.forward_cpu = QuantFP8.forward_native

# The compiler's passes. Those that match compiled kernels would find none.

pass_manager.AddRMSNormFusionPass = add_rms_fusion.AddRMSNormFusionPass
pass_manager.RMSNormReshapeFusionPass = add_rms_fusion.RMSNormReshapeFusionPass
for name in ("RMSNormQuantFusionPass", "ActivationQuantFusionPass"):
    setattr(pass_manager, name, pass_manager.NoOpEliminationPass)
pass_manager.FixFunctionalizationPass.__call__ = lambda self, graph: None

# The model runner's bookkeeping.


def _requests(idx_mapping, starts):
    return [(state, slice(*starts[at : at + 2].tolist())) for at, state in enumerate(idx_mapping.tolist())]


@replaces(_cpu_ops)
def gather_block_table_cpu(table, out, idx_mapping, num_blocks, rows):
    out[: len(idx_mapping)] = table[idx_mapping.long()]


@replaces(_cpu_ops)
def compute_slot_mapping_cpu(table, slots, idx_mapping, starts, positions, size, enabled, padding):
    slots.fill_(padding)
    for state, rows in _requests(idx_mapping, starts):
        slots[rows] = table[state, positions[rows] // size] * size + positions[rows] % size


@replaces(_cpu_ops)
def prepare_prefill_inputs_cpu(ids, next_tokens, idx_mapping, starts, all_ids, prompt_lengths, computed):
    for state, rows in _requests(idx_mapping, starts):
        if computed[state] < prompt_lengths[state]:
            ids[rows] = all_ids[state, computed[state] :][: rows.stop - rows.start]


@replaces(_cpu_ops)
def prepare_pos_seq_lens_cpu(idx_mapping, starts, computed, positions, lengths):
    lengths.zero_()
    for at, (state, rows) in enumerate(_requests(idx_mapping, starts)):
        lengths[at] = computed[state] + rows.stop - rows.start
        positions[rows] = torch.arange(computed[state], lengths[at])


@replaces(_cpu_ops)
def combine_sampled_and_draft_tokens_cpu(ids, idx_mapping, sampled, starts, lengths, prompt_lengths, *_):
    for at, (state, rows) in enumerate(_requests(idx_mapping, starts)):
        if lengths[at] > prompt_lengths[state]:
            ids[rows.stop - 1] = sampled[state]
    return starts[1 : len(idx_mapping) + 1].long() - 1


@replaces(_cpu_ops)
def post_update_cpu(idx_mapping, computed, last, counts, sampled, num_sampled, rejected, starts, all_ids, total):
    for at, (state, rows) in enumerate(_requests(idx_mapping, starts)):
        if num_sampled[at]:
            last[state] = all_ids[state, total[state]] = sampled[at, 0]
            total[state] += 1
        computed[state] += rows.stop - rows.start


_cpu_ops.gumbel_sample_cpu = lambda logits, *_: logits.argmax(-1)

# Attention.

CpuPlatform.get_attn_backend_cls = always("vllm.v1.attention.backends.flash_attn.FlashAttentionBackend")
flash_attn.get_flash_attn_version = lambda fp8_kv_cache=False, **_: 4 if fp8_kv_cache else 3
flash_attn.flash_attn_supports_kv_cache_dtype = lambda *_, **__: True
flash_attn.get_scheduler_metadata = lambda **_: None


@replaces(flash_attn)
def reshape_and_cache_flash(key, value, key_cache, value_cache, slots, kind, *scales):
    CALLS["cache write"] += 1
    size, kept = key_cache.shape[1], slots >= 0
    for new, cache, scale in zip((key, value), (key_cache, value_cache), scales, strict=True):
        stored = quantise(torch, new, FP8, scale).view(cache.dtype) if kind.startswith("fp8") else new
        cache[slots[kept] // size, slots[kept] % size] = stored[: len(slots)][kept]


@replaces(flash_attn, "_FA4_DENSE_ATTENTION_KERNEL")
def _flash_attention(q, k, v, out, cu_seqlens_q, seqused_k, softmax_scale, block_table, max_seqlen_q, **more):
    def widened(name, values):
        scale = more.get(f"{name}_descale")
        return values.float() * (1 if scale is None or values.itemsize > 1 else scale[0, 0])

    CALLS["decode" if max_seqlen_q == 1 else "prefill"] += 1
    for at, rows in _requests(torch.arange(len(seqused_k)), cu_seqlens_q):
        keys, values = (
            widened(name, cache.view(torch.uint8)[block_table[at]].view(cache.dtype)).flatten(0, 1)[: seqused_k[at]]
            for name, cache in (("k", k), ("v", v))
        )
        mask = torch.ones(len(q[rows]), len(keys), dtype=torch.bool).tril(len(keys) - len(q[rows]))
        by_head = (each.transpose(0, 1) for each in (widened("q", q[rows]), keys, values))
        out[rows] = F.scaled_dot_product_attention(*by_head, mask, scale=softmax_scale, enable_gqa=True).transpose(0, 1)


# Linear layers.


def _unquantised(layer, x, weight, bias=None):
    if not torch.compiler.is_compiling():
        CALLS["unquantised"] += 1
    return F.linear(x, weight, bias)


for module in (linear, utils, vocab_parallel_embedding):
    module.dispatch_unquantized_gemm = lambda *_: _unquantised

for chosen, kind in [
    (kernels._POSSIBLE_FP8_KERNELS, kernels.CutlassFp8LinearKernel),
    (kernels._POSSIBLE_FP8_BLOCK_KERNELS, kernels.FlashInferFp8DeepGemmDynamicBlockLinearKernel),
    (kernels._POSSIBLE_KERNELS, kernels.MacheteLinearKernel),
    ({}, flashinfer.FlashInferFp8BlockLinearKernel),
    ({}, kernels.DeepGemmFp8BlockLinearKernel),
]:
    chosen[PlatformEnum.CPU] = [kind]
    kind.is_supported = kind.can_implement = always((True, None))
fp8.cutlass_fp8_supported = lambda: True


@replaces(_custom_ops)
def scaled_fp8_quant(x, scale):
    return quantise(torch, x, FP8, scale), scale


@replaces(_custom_ops)
def cutlass_scaled_mm(a, b, scale_a, scale_b, out_dtype, bias=None):
    CALLS["cutlass"] += 1
    product = (a.float() * scale_a.view(-1, 1)) @ (b.float() * scale_b.view(1, -1))
    return (product if bias is None else product + bias).to(out_dtype)


@replaces(flashinfer)
@replaces(fp8_utils)
@replaces(moe_utils)
def per_token_group_quant_fp8(x, group_size, *_, column_major_scales=False, **__):
    values, scales = quantise_dynamically(torch, x, FP8, by_block=True)
    return values, scales.t().contiguous().t() if column_major_scales else scales


@replaces(deep_gemm)
def fp8_gemm_nt(x, weight, out, **_):
    CALLS["deep_gemm"] += 1
    out.copy_(block_scaled_mm(torch, x[0], weight[0].t(), x[1], weight[1].t(), out.dtype))


@replaces(flashinfer_utils)
def flashinfer_fp8_blockscale_gemm(x, weight, scales, weight_scales, out_dtype):
    assert scales.stride() == (-(-len(x) // 4) * 4, 1), "FlashInfer reads them by columns, padded to four rows"
    return block_scaled_mm(torch, x, weight.t(), scales.t(), weight_scales.t(), out_dtype)


@torch.library.custom_op("stand_in::block_gemm", mutates_args=())
def _block_gemm(x: torch.Tensor, weight: torch.Tensor, scales: torch.Tensor, group: int, e8m0: bool) -> torch.Tensor:
    out = x.new_empty(len(x), len(weight))
    fp8_gemm_nt(per_token_group_quant_fp8(x, group), (weight, scales), out)
    return out


_block_gemm.register_fake(lambda x, weight, *_: x.new_empty(x.shape[0], weight.shape[0]))
flashinfer._dynamic_flashinfer_deepgemm_blockscale_gemm_op = _block_gemm
_custom_ops.machete_prepack_B = lambda packed, **_: packed.flip(0)  # an order that our kernels cannot read


@replaces(_custom_ops)
def machete_mm(a, b_q, b_type, b_group_zeros, b_group_scales, b_group_size):
    CALLS["machete"] += 1
    values = quant_utils.unpack_quantized_values_into_int32(b_q.flip(0), b_type) - b_type.bias
    weight = values.unflatten(0, (len(b_group_scales), -1)) * b_group_scales.float()[:, None]
    weight = weight if b_group_zeros is None else weight + b_group_zeros[:, None]
    return a @ weight.flatten(0, 1).to(a.dtype)


# Experts.

unquantized_fused_moe_method.select_unquantized_moe_backend = lambda **_: (UnquantizedMoeBackend.TRITON, TritonExperts)
fp8.select_fp8_moe_backend = lambda **_: (Fp8MoeBackend.TRITON, TritonExperts)
for module in (auto_awq, auto_gptq, compressed_tensors_moe_wna16):  # in Marlin's place, vLLM's own dequantising
    module.select_wna16_moe_backend = lambda *_, **__: (WNA16MoEBackend.EMULATION, Int4EmulationTritonExperts)
_convert = auto_gptq.convert_to_wna16_moe_kernel_format


@replaces(auto_gptq)
def convert_to_wna16_moe_kernel_format(**loaded):
    """Marlin reads no zero points of symmetric weights."""
    return _convert(**loaded | {"w13_qzeros": None, "w2_qzeros": None})


@replaces(_custom_ops)
def topk_softmax(weights, ids, _, logits, renormalise, **__):
    CALLS["router"] += 1
    chosen = logits.float().softmax(-1).sort(descending=True, stable=True)
    weights[:], ids[:] = chosen.values[:, : ids.shape[1]], chosen.indices[:, : ids.shape[1]]
    weights /= weights.sum(-1, keepdim=True) if renormalise else 1


@replaces(TritonExperts)
def apply(self, output, hidden_states, w1, w2, topk_weights, topk_ids, a1q_scale, expert_map, **_):
    def widened(values, scales, *sides):
        for axis, side in enumerate(sides if scales is not None else (), -len(sides)):
            scales = scales.repeat_interleave(side, axis)
        return values.float() if scales is None else values.float() * scales

    CALLS["experts"] += 1
    x, w1, w2 = (
        widened(hidden_states, a1q_scale, 128),
        widened(w1, self.w1_scale, 128, 128),
        widened(w2, self.w2_scale, 128, 128),
    )
    gate, up = torch.einsum("th,eih->tei", x, w1).chunk(2, -1)
    topk_ids = topk_ids if expert_map is None else expert_map[topk_ids].where(topk_ids >= 0, -1)
    weights = (F.one_hot(topk_ids.long() + 1, len(w1) + 1)[..., 1:] * topk_weights[..., None]).sum(1)
    output.copy_(torch.einsum("tei,ehi->th", F.silu(gate) * up * weights[..., None], w2))
