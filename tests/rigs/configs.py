"""Small model configs, and the sizes of a few real models."""

import json

from rigs.samples import workload

SMALL = {
    "hidden_size": 512, "intermediate_size": 1536, "num_hidden_layers": 4, "num_attention_heads": 8,
    "num_key_value_heads": 2, "vocab_size": 1000, "dtype": "bfloat16",
}  # fmt: skip
BLOCK_FP8 = {"quant_method": "fp8", "weight_block_size": [128, 128]}
_EXPERTS = {"num_experts_per_tok": 2, "moe_intermediate_size": 256}

# One of each architecture that is read without Transformers.
KNOWN = {
    kind: {"model_type": kind, **SMALL, **own}
    for kind, own in {
        "llama": {},
        "mistral": {},
        "qwen2": {},
        "qwen3": {},
        "mixtral": {"num_local_experts": 8, "num_experts_per_tok": 2},
        "gpt_oss": {"num_local_experts": 8, "num_experts_per_tok": 2},
        "qwen3_moe": {"num_experts": 16, **_EXPERTS},
        "deepseek_v3": {
            "n_routed_experts": 16, "n_group": 4, "topk_group": 2, "first_k_dense_replace": 1, **_EXPERTS,
            "q_lora_rank": 128, "kv_lora_rank": 64, "qk_nope_head_dim": 32, "qk_rope_head_dim": 16, "v_head_dim": 32,
            "num_key_value_heads": 8,
        },
    }.items()
}  # fmt: skip

REAL = {
    "deepseek-v3": KNOWN["deepseek_v3"] | {
        "hidden_size": 7168, "intermediate_size": 18432, "num_attention_heads": 128, "num_key_value_heads": 128,
        "n_routed_experts": 256, "n_group": 8, "topk_group": 4, "num_experts_per_tok": 8, "moe_intermediate_size": 2048,
        "q_lora_rank": 1536, "kv_lora_rank": 512, "qk_nope_head_dim": 128, "qk_rope_head_dim": 64, "v_head_dim": 128,
        "vocab_size": 129280, "quantization_config": BLOCK_FP8,
    },
    "gpt-oss": KNOWN["gpt_oss"] | {
        "hidden_size": 2880, "intermediate_size": 2880, "num_attention_heads": 64, "num_key_value_heads": 8,
        "num_local_experts": 128, "num_experts_per_tok": 4, "vocab_size": 201088,
        "quantization_config": {"quant_method": "mxfp4", "modules_to_not_convert": ["model.layers.*.self_attn"]},
    },
    "qwen3-moe": KNOWN["qwen3_moe"] | {
        "hidden_size": 4096, "num_attention_heads": 64, "num_key_value_heads": 4, "head_dim": 128, "num_experts": 128,
        "num_experts_per_tok": 8, "moe_intermediate_size": 1536, "norm_topk_prob": True, "vocab_size": 151936,
    },
    "awq-llama": KNOWN["llama"] | {
        "hidden_size": 4096, "intermediate_size": 14336, "num_attention_heads": 32, "num_key_value_heads": 8,
        "vocab_size": 128256, "dtype": "float16",
        "quantization_config": {"quant_method": "awq", "bits": 4, "group_size": 128, "zero_point": True},
    },
}  # fmt: skip
REAL["qwen3-moe-fp8"] = REAL["qwen3-moe"] | {"quantization_config": BLOCK_FP8}


def calls(config, tokens=4, device="gfx942-304", **options):
    return workload(json.dumps(config), tokens=(tokens,), device=device, **options)[0]


def only(op, keys):
    return {key.removeprefix(f"{op}:"): count for key, count in keys.items() if key.startswith(f"{op}:")}
