"""The models of the vLLM benchmark, as checkpoints of well-scaled random weights.

vLLM's own dummy weights are too small for a wrong kernel to show in the logits.
"""

import json
from pathlib import Path

import torch
from safetensors.torch import save_file
from transformers import AutoConfig, AutoModelForCausalLM

from tilepick.kernels.torch_weights import whole_bytes

COMMON = {"num_attention_heads": 32, "head_dim": 128, "max_position_embeddings": 8192, "dtype": "bfloat16"}
LLAMA = COMMON | {
    "architectures": ["LlamaForCausalLM"], "model_type": "llama", "hidden_size": 4096, "intermediate_size": 14336,
    "num_key_value_heads": 8, "vocab_size": 128256,
}  # fmt: skip
QWEN = COMMON | {
    "architectures": ["Qwen3MoeForCausalLM"], "model_type": "qwen3_moe", "hidden_size": 2048, "intermediate_size": 6144,
    "moe_intermediate_size": 768, "num_experts": 128, "num_experts_per_tok": 8, "norm_topk_prob": True,
    "num_key_value_heads": 4, "vocab_size": 151936,
}  # fmt: skip
DEEPSEEK = COMMON | {
    "architectures": ["DeepseekV3ForCausalLM"], "model_type": "deepseek_v3", "hidden_size": 2048,
    "intermediate_size": 8192, "moe_intermediate_size": 512, "n_routed_experts": 64, "n_shared_experts": 1,
    "num_experts_per_tok": 8, "n_group": 8, "topk_group": 4, "first_k_dense_replace": 1, "topk_method": "noaux_tc",
    "scoring_func": "sigmoid", "routed_scaling_factor": 2.5, "num_attention_heads": 16, "num_key_value_heads": 16,
    "q_lora_rank": 1536, "kv_lora_rank": 512, "qk_nope_head_dim": 128, "qk_rope_head_dim": 64, "v_head_dim": 128,
    "head_dim": 64, "vocab_size": 129280,
}  # fmt: skip
TOY = {
    "hidden_size": 256, "intermediate_size": 384, "num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 64,
    "vocab_size": 320, "moe_intermediate_size": 128, "num_experts": 4, "num_experts_per_tok": 2,
}  # fmt: skip

FP8 = {"quant_method": "fp8", "activation_scheme": "dynamic"}
BLOCK_FP8 = FP8 | {"weight_block_size": [128, 128]}
GPTQ = {"quant_method": "gptq", "bits": 4, "group_size": 128, "sym": True, "desc_act": False}
AWQ = {"quant_method": "awq", "bits": 4, "group_size": 128, "zero_point": True, "version": "gemm"}
W4A16 = {"num_bits": 4, "type": "int", "symmetric": True, "strategy": "group", "group_size": 128}
COMPRESSED = {
    "quant_method": "compressed-tensors", "format": "pack-quantized", "ignore": ["lm_head"],
    "config_groups": {"all": {"targets": ["Linear"], "weights": W4A16}},
}  # fmt: skip

MODELS = {
    "llama": LLAMA,
    "llama-fp8": LLAMA | {"quantization_config": BLOCK_FP8},
    "llama-fp8-tensor": LLAMA | {"quantization_config": FP8},
    "llama-int4": LLAMA | {"quantization_config": GPTQ},
    "llama-awq": LLAMA | {"quantization_config": AWQ},
    "qwen-moe": QWEN,
    "qwen-moe-fp8": QWEN | {"quantization_config": BLOCK_FP8},
    "qwen-moe-int4": QWEN | {"quantization_config": GPTQ},
    "qwen-moe-awq": QWEN | {"quantization_config": AWQ},
    "qwen-moe-compressed": QWEN | {"quantization_config": COMPRESSED},
    "deepseek-fp8": DEEPSEEK | {"quantization_config": BLOCK_FP8},
}


def config_of(name, layers, toy=False):
    config = MODELS[name] | {"num_hidden_layers": layers}
    if name.startswith("qwen-moe-"):
        routers = [f"model.layers.{layer}.mlp.gate" for layer in range(layers)]
        scheme = config["quantization_config"]
        left = {"ignore": scheme["ignore"] + routers} if scheme == COMPRESSED else {"modules_to_not_convert": routers}
        config["quantization_config"] = scheme | left
    return config | {field: size for field, size in TOY.items() if toy and field in config}


def write_checkpoint(config, folder, device="cpu", seed=0):
    """Returns Transformers' model in fp32, with the very values that the checkpoint stands for."""
    torch.manual_seed(seed)
    Path(folder).mkdir(parents=True, exist_ok=True)
    Path(folder, "config.json").write_text(json.dumps(config))
    plain = {name: value for name, value in config.items() if name not in ("quantization_config", "dtype")}
    with torch.device(device):
        model = AutoModelForCausalLM.from_config(AutoConfig.for_model(**plain), dtype=torch.float32).eval()
    tensors = {}
    for name, weight in _as_saved(model.state_dict()):
        if weight.dim() == 1:
            weight.normal_(0 if "bias" in name else 1, 0.1)
        else:
            weight.normal_(0, 1 if "embed" in name else weight.shape[1] ** -0.5)
        scheme = config.get("quantization_config") if "_proj" in name else None
        saved, exact = _quantised(weight, scheme) if scheme else ({"weight": weight.bfloat16()}, weight.bfloat16())
        weight.copy_(exact)
        for suffix, tensor in saved.items():
            tensors[name.removesuffix("weight") + suffix if scheme else name] = tensor.cpu().contiguous()
    save_file(tensors, Path(folder, "model.safetensors"))
    return model


def _as_saved(state):
    """Checkpoints have a tensor for each projection of each expert."""
    for name, tensor in state.items():
        stem, _, last = name.rpartition(".")
        if tensor.dim() < 3:
            yield name, tensor
            continue
        parts = ("gate_proj", "up_proj") if last == "gate_up_proj" else (last,)
        for expert, matrix in enumerate(tensor):
            yield from zip((f"{stem}.{expert}.{part}.weight" for part in parts), matrix.chunk(len(parts)), strict=True)


def _quantised(weight, scheme):
    """A layer's tensors, and the matrix that they stand for."""
    (n, k), method = weight.shape, scheme["quant_method"]
    if scheme == FP8:  # the same for every layer, since vLLM would round those that it merges again
        scale = torch.tensor(6 * k**-0.5 / 448, device=weight.device)
        values = (weight / scale).clamp(-448, 448).to(torch.float8_e4m3fn)
        return {"weight": values, "weight_scale": scale}, values.float() * scale
    if method == "fp8":
        blocks = torch.nn.functional.pad(weight, (0, 0, 0, -n % 128)).unflatten(1, (-1, 128)).unflatten(0, (-1, 128))
        scales = blocks.abs().amax((1, 3), keepdim=True) / 448
        values = (blocks / scales).to(torch.float8_e4m3fn)
        saved = {"weight": values.view(-1, k)[:n], "weight_scale_inv": scales[:, 0, :, 0]}
        return saved, (values.float() * scales).view(-1, k)[:n]
    groups = weight.view(n, -1, 128)
    scales = (groups.abs().amax(-1, keepdim=True) / 6).bfloat16()
    zeros = torch.randint_like(scales, *((6, 10) if method == "awq" else (8, 9)), dtype=torch.uint8)
    values = ((groups / scales).round() + zeros).clamp(0, 15)
    exact, values, zeros = ((values - zeros) * scales).view(n, k), values.view(n, k).byte(), zeros[..., 0].t()
    if method == "compressed-tensors":
        return {
            "weight_packed": _words(values),
            "weight_scale": scales[..., 0],
            "weight_shape": torch.tensor([n, k]),
        }, exact
    saved = {"scales": scales[..., 0].t()}
    if method == "gptq":
        return saved | {"qweight": _words(values).t(), "qzeros": _words(zeros - 1)}, exact
    awq = (0, 2, 4, 6, 1, 3, 5, 7)
    return saved | {"qweight": _words(values.t(), awq), "qzeros": _words(zeros, awq)}, exact


def _words(elements, order=range(8)):
    return whole_bytes(elements.unflatten(-1, (-1, 8))[..., list(order)].flatten(-2)).view(torch.int32)
