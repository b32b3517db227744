"""Stand-ins for vLLM and SGLang: the functions that the providers call, under their real names and signatures.

A layer is computed by PyTorch, and takes longer the further its configuration is from BEST.
"""

import json
import sys
import time
from contextlib import contextmanager
from math import log2
from pathlib import Path
from types import SimpleNamespace

BEST = {"BLOCK_SIZE_M": 32, "BLOCK_SIZE_N": 64, "BLOCK_SIZE_K": 48, "GROUP_SIZE_M": 1, "num_warps": 4, "num_stages": 2}
DEFAULT = BEST | {"BLOCK_SIZE_M": 128, "BLOCK_SIZE_K": 64}
WRONG_M = 16  # fast, and drops an expert

MODULES = {
    "vllm": ["model_executor/layers/fused_moe/__init__", "model_executor/layers/fused_moe/fused_moe"],
    "sglang": [
        *(
            f"srt/layers/moe/moe_runner/triton_utils/{name}"
            for name in ("__init__", "fused_moe", "fused_moe_triton_config")
        ),
        "srt/runtime_context",
        "srt/server_args",
    ],
}
SGLANG_FILES = [
    "configs/triton_3_6_0/E=8,N=256,device_name=X.json",
    "configs/triton_3_6_0/E=8,N=256,device_name=X_down.json",
    "configs/triton_3_6_0/E=8,N=512,device_name=X.json",
    "configs/triton_3_1_0/E=64,N=256,device_name=X.json",
]

triton = SimpleNamespace(__version__="3.6.0")
ServerArgs = SimpleNamespace
_state = SimpleNamespace(config=None, role=None)


def install(folder: Path, monkeypatch):
    for package, modules in MODULES.items():
        (info := folder / f"{package}-1.dist-info").mkdir()
        (info / "METADATA").write_text(f"Name: {package}\nVersion: 1\n")
        for module in ["__init__", *modules]:
            (path := folder / package / f"{module}.py").parent.mkdir(parents=True, exist_ok=True)
            path.write_text(f"from {__name__} import *\n")
    for name in SGLANG_FILES:
        (path := folder / "sglang/srt/layers/moe/moe_runner/triton_utils" / name).parent.mkdir(
            parents=True, exist_ok=True
        )
        path.write_text(json.dumps({"1": DEFAULT}))
    monkeypatch.syspath_prepend(folder)


def forget():
    for name in [name for name in sys.modules if name.partition(".")[0] in MODULES]:
        del sys.modules[name]


def publish_role():
    return _state.role


def publish(server_args, *, role):
    _state.role = role


def get_parallel():
    return SimpleNamespace(override_permanently=lambda tp_group: None)


@contextmanager
def override_config(config):
    _state.config = config
    yield
    _state.config = None


def get_default_config(M, E, N, K, topk, dtype, *rest):
    return DEFAULT


def try_get_optimal_moe_config(w1_shape, w2_shape, top_k, dtype, M, block_shape=None, per_channel_quant=False):
    return DEFAULT | {"num_stages": 7}


def get_config_file_name(E, N, dtype, block_shape=None, per_channel_quant=False):
    return f"E={E},N={N},device_name=Some_GPU.json"


def fused_experts_impl(hidden_states, w1, w2, topk_weights, topk_ids, **options):
    import torch

    config = _state.config
    gate, up = torch.einsum("th,tknh->tkn", hidden_states.float(), w1[topk_ids].float()).chunk(2, -1)
    outputs = torch.einsum("tkn,tkhn,tk->tkh", torch.nn.functional.silu(gate) * up, w2[topk_ids].float(), topk_weights)
    if config["BLOCK_SIZE_M"] == WRONG_M:
        return outputs[:, 0].to(hidden_states.dtype)
    time.sleep(0.001 * (config != BEST) * (2 + sum(abs(log2(config[key] / BEST[key])) for key in BEST) / 4))
    return outputs.sum(1).to(hidden_states.dtype)
