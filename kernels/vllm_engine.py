"""vLLM as a baseline: which installation this is, and enough of an engine to build its layers in."""

import hashlib
import os
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache
from importlib.metadata import distributions
from pathlib import Path
from tempfile import TemporaryDirectory
from types import SimpleNamespace
from typing import Any

from .instance import VENDOR_LIBRARY, Instance
from .quantisation import Quantisation
from .scalings import SCALE_BLOCK
from .torch_weights import in_plain_order, nibbles, whole_bytes

# Its layers' insides change from one release to the next, and both the baselines and the plug-in reach into them.
TESTED_RELEASE = "0.36"
# With more tokens a step may be padded, and only vLLM's own router knows which rows to skip.
MAX_ROUTED_TOKENS = 2
PAGE_SIZE = 16
MAX_DECODED = 256  # sequences
CONTEXT = 4096  # the most keys that attention is timed with, but for one whole prompt

_KERNEL_PACKAGES = ("flashinfer-python", "deep-gemm", "amd-aiter")
_KERNEL_SETTINGS = re.compile(
    r"VLLM_(DISABLED_KERNELS|TUNED_CONFIG_FOLDER|(MOE_)?USE_DEEP_GEMM.*|BLOCKSCALE_.*|ROCM_USE_.*|.*SKINNY_GEMM.*)"
)


def _version(package: str) -> str | None:
    return next((each.version for each in distributions(name=package)), None)


@cache
def release() -> str | None:
    """Of the installed vLLM. Read without importing it, which takes seconds."""
    return _version("vllm")


def is_tested() -> bool:
    return (release() or "").startswith(f"{TESTED_RELEASE}.")


@cache
def installation() -> str:
    """The release, with a hash of the packages and variables from which it chooses its kernels."""
    settings = sorted(item for item in os.environ.items() if _KERNEL_SETTINGS.fullmatch(item[0]))
    digest = hashlib.sha256(repr((settings, [*map(_version, _KERNEL_PACKAGES)])).encode()).hexdigest()
    return f"vllm-{release()}-{digest[:8]}"


def baseline_name(op: str) -> str:
    return f"vllm_{op}"


def is_baseline(instance: Instance) -> bool:
    return instance.library == VENDOR_LIBRARY and instance.name == baseline_name(instance.op)


def _cache_strides(kv_heads: int, head_dim: int) -> tuple[int, int, int]:
    """Between the pages, the tokens and the heads of vLLM's cache, where each key lies beside its value."""
    token = 2 * kv_heads * head_dim
    return PAGE_SIZE * token, token, 2 * head_dim


def _attention_fields(heads: int, kv_heads: int, head_dim: int) -> dict[str, Any]:
    strides = list(zip(("batch", "token", "head"), _cache_strides(kv_heads, head_dim), strict=True))
    fields = {f"{name}_{axis}_stride": stride for name in "kv" for axis, stride in strides}
    return fields | {"heads": heads, "kv_heads": kv_heads, "head_dim": head_dim, "page_size": PAGE_SIZE, "causal": True}


def decode_fields(heads: int, kv_heads: int, head_dim: int) -> list[dict[str, Any]]:
    """Of attention at any `batch`: with a full context, and with an eighth."""
    fields = _attention_fields(heads, kv_heads, head_dim)
    return [fields | {"seq_q": 1, "seq_kv": CONTEXT, "load": load} for load in (100, 12)]


def prefill_fields(heads: int, kv_heads: int, head_dim: int) -> list[dict[str, Any]]:
    """Of attention at any `seq_q`: one prompt; and a long one's end, beside as many tokens of 31 other sequences."""
    fields = _attention_fields(heads, kv_heads, head_dim) | {"varlen": True}
    mixed = {"batch": 32, "q_tokens": "2*seq_q", "seq_kv": CONTEXT, "load": 50}
    return [fields | {"seq_kv": "seq_q"}, fields | mixed]


def write_fields(heads: int, kv_heads: int, head_dim: int) -> dict[str, Any]:
    """Of a `kv_write` from one projection into vLLM's cache."""
    strides = zip(("page", "token", "head"), _cache_strides(kv_heads, head_dim), strict=True)
    fields = {f"cache_{axis}_stride": stride for axis, stride in strides}
    fields |= {f"{name}_token_stride": (heads + 2 * kv_heads) * head_dim for name in "qkv"}
    return fields | {"heads": heads, "kv_heads": kv_heads, "head_dim": head_dim, "page_size": PAGE_SIZE}


@contextmanager
def building(torch: Any, dtype: Any, device: Any) -> Iterator[None]:
    """Layers that are made in this block choose their kernels as in an engine's first rank, with default settings."""
    from vllm.config import set_current_vllm_config
    from vllm.utils.torch_utils import set_default_torch_dtype

    config = _engine(torch, device)
    config.model_config.dtype = dtype
    config.compilation_config.static_forward_context.clear()  # which would keep earlier layers and their weights
    with set_current_vllm_config(config), set_default_torch_dtype(dtype), torch.device(device):
        yield


@cache
def _engine(torch: Any, device: Any) -> Any:
    from vllm import distributed
    from vllm.config import VllmConfig, set_current_vllm_config
    from vllm.v1.worker.workspace import init_workspace_manager

    if device.type == "cuda":  # vLLM moves to a stream of its own unless it has seen one set since its import
        torch.cuda.set_stream(torch.cuda.current_stream())
    config = VllmConfig()
    config.parallel_config.enable_expert_parallel = True  # for a layer that is told of other ranks
    if not distributed.model_parallel_is_initialized():
        os.environ["GLOO_SOCKET_IFNAME"] = "lo"  # a group of one needs no network
        with TemporaryDirectory() as folder, set_current_vllm_config(config):
            distributed.init_distributed_environment(1, 0, Path(folder, "store").as_uri(), device.index or 0, "gloo")
            distributed.initialize_model_parallel()
        init_workspace_manager(device)
    # A real one needs a model. This is all that layers read of it.
    unknown = SimpleNamespace(model_type=None)
    config.model_config = SimpleNamespace(hf_config=unknown, hf_text_config=unknown)
    return config


def unquantised_gemm(method: Any, weight: Any, has_bias: bool) -> Callable[..., Any]:
    """What a layer with this method runs, as a function of x, a weight like this one and a bias. It holds no layer."""
    from vllm.model_executor.layers import utils

    gemm = getattr(method, "_gemm_impl", None) or utils.dispatch_unquantized_gemm()
    layer = SimpleNamespace(weight=weight.data.to("meta"), bias=has_bias or None)
    if gemm is utils.cuda_unquantized_gemm:
        utils.maybe_use_skinny_gemm(layer)
    return lambda x, weight, bias: gemm(layer, x, weight, bias)


def as_checkpoint(torch: Any, form: Quantisation, values: Any, scales: Any, zeros: Any) -> dict[str, Any]:
    """Our 4-bit weights [..., N, K] as compressed-tensors saves them, by vLLM's names."""
    *experts, rows, _ = values.shape

    def by_rows(by_group: Any) -> Any:
        transposed = form.scales_transposed
        return by_group.reshape(*experts, -1, rows).mT if transposed else by_group.reshape(*experts, rows, -1)

    words = whole_bytes(in_plain_order(form, nibbles(torch, values))).view(torch.int32)
    saved = {"weight_packed": words, "weight_scale": by_rows(scales)}
    if zeros is not None:
        saved["weight_zero_point"] = whole_bytes(by_rows(nibbles(torch, zeros)).mT).view(torch.int32).mT
    return saved


def quantised_by_block(x: Any, *, transposed: bool) -> tuple[Any, Any]:
    """By vLLM's kernel. The scales are indexed as they lie in memory."""
    from vllm.model_executor.layers.quantization.utils import fp8_utils

    values, scales = fp8_utils.per_token_group_quant_fp8(
        x, SCALE_BLOCK, column_major_scales=transposed, use_ue8m0=False
    )
    return values, scales.t() if transposed else scales


@cache
def compiled(function: Callable[..., Any]) -> Callable[..., Any]:
    """As the engine has Inductor compile it: once, for any number of tokens."""
    import torch

    # On a GPU it joins the kernels of Q and K. No pool of compiling processes, which would disturb the timing.
    options = dict.fromkeys(("combo_kernels", "benchmark_combo_kernel"), torch.cuda.is_available())
    result: Callable[..., Any] = torch.compile(function, dynamic=True, options=options | {"compile_threads": 1})
    return result
