"""The standard suite of `tilepick bench`: the layers of open models, in decode, in a batch and in prefill."""

from ..kernels.problem import Problem, parse_key
from ..kernels.targets import Target

# Llama 3.1 8B's projections and attention, DeepSeek V3's dense fp8 layers, and Qwen3 30B's experts.
_GPU = (
    "gemm:m=1,n=6144,k=4096,dtype=bf16",
    "gemm:m=32,n=4096,k=14336,dtype=bf16",
    "gemm:m=256,n=28672,k=4096,dtype=bf16",
    "gemm:m=4096,n=4096,k=4096,dtype=bf16",
    "gemm:m=8192,n=4096,k=14336,dtype=bf16",
    "gemm:m=32,n=6144,k=4096,dtype={fp8},scale_a=tensor,scale_b=tensor",
    "gemm:m=4096,n=4096,k=4096,dtype={fp8},scale_a=tensor,scale_b=tensor",
    "gemm:m=32,n=7168,k=2048,dtype={fp8},scale_a=block128,scale_b=block128",
    "gemm:m=4096,n=4096,k=7168,dtype={fp8},scale_a=block128,scale_b=block128",
    "gemm:m=16,n=14336,k=4096,dtype=bf16,b_dtype=uint4,scale_b=group128",
    "attention:seq_q=4096,seq_kv=4096,heads=32,kv_heads=8,head_dim=128,dtype=bf16,causal=true",
    "attention:batch=32,seq_q=1,seq_kv=4096,heads=32,kv_heads=8,head_dim=128,dtype=bf16,page_size=16",
    "moe:tokens=32,experts=128,top_k=8,hidden=2048,intermediate=768,dtype=bf16",
    "moe:tokens=2048,experts=128,top_k=8,hidden=2048,intermediate=768,dtype=bf16",
)

# The same operations, at sizes that a few cores finish.
_HOST = (
    "gemm:m=1,n=1024,k=1024,dtype=bf16",
    "gemm:m=512,n=512,k=512,dtype=bf16",
    "attention:seq_q=256,seq_kv=256,heads=4,kv_heads=2,head_dim=64,dtype=bf16,causal=true",
    "moe:tokens=32,experts=8,top_k=2,hidden=256,intermediate=128,dtype=bf16",
)

# The 8-bit float that a target's matrix cores take, by one of its features.
_FP8 = {"cdna3": "fp8_fnuz", "cdna4": "fp8", "rdna4": "fp8", "mma_fp8": "fp8", "wgmma": "fp8"}


def standard_suite(target: Target) -> list[Problem]:
    fp8 = next((dtype for feature, dtype in _FP8.items() if feature in target.features), None)
    keys = _HOST if target.platform == "host" else _GPU
    return [parse_key(key.format(fp8=fp8)) for key in keys if fp8 or "{fp8}" not in key]
