import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from rigs.configs import BLOCK_FP8, KNOWN, SMALL, calls, only
from rigs.samples import workload
from tilepick.formats.models.config import Config
from tilepick.formats.models.known import ARCHITECTURES, known_layers
from tilepick.formats.report import FormatError
from tilepick.kernels.problem import parse_key

pytestmark = pytest.mark.slow

# Each may be left out, so that the defaults are compared too.
_OPTIONS = st.fixed_dictionaries(
    {},
    optional={
        "num_key_value_heads": st.sampled_from([1, 4, 32]),
        "head_dim": st.sampled_from([32, 128]),
        "attention_bias": st.booleans(),
        "mlp_bias": st.booleans(),
        "rms_norm_eps": st.just(1e-4),
        "tie_word_embeddings": st.booleans(),
        "sliding_window": st.sampled_from([None, 96]),
        "use_sliding_window": st.booleans(),
        "max_window_layers": st.integers(0, 3),
        "norm_topk_prob": st.booleans(),
        "decoder_sparse_step": st.integers(1, 2),
        "mlp_only_layers": st.just([1]),
        "q_lora_rank": st.sampled_from([None, 64]),
        "n_shared_experts": st.integers(1, 2),
        "routed_scaling_factor": st.just(1.5),
        "rope_scaling": st.just({"rope_type": "yarn", "factor": 40.0, "mscale": 1.0, "mscale_all_dim": 1.0}),
    },
)


@pytest.fixture(autouse=True, scope="module")
def with_transformers():
    pytest.importorskip("torch")
    pytest.importorskip("transformers")


@pytest.mark.parametrize("kind", ARCHITECTURES)
@settings(max_examples=20, deadline=None)
@given(options=_OPTIONS, dtype=st.sampled_from(["bf16", "fp16"]))
def test_what_is_read_without_transformers_is_what_it_runs(kind, options, dtype):
    from tilepick.formats.models.tracing import traced_layers

    stated = {key: value for key, value in KNOWN[kind].items() if key != "num_key_value_heads"}
    stated |= {"num_attention_heads": 32, "num_hidden_layers": 3, **options}
    if kind == "gpt_oss":  # its class needs a window
        stated["sliding_window"] = stated.get("sliding_window") or 128
    if kind == "mixtral" and "head_dim" not in stated:  # and this one's YaRN needs a head_dim
        stated.pop("rope_scaling", None)
    if kind == "deepseek_v3":
        stated = {key: value for key, value in stated.items() if key != "head_dim"} | {"num_key_value_heads": 32}
    # Names take no part in equality, but ignore lists go by them.
    traced, known = traced_layers(Config(stated), dtype)[0], known_layers(Config(stated), dtype)
    assert list(map(repr, known)) == list(map(repr, traced))


def shapes(config, **options):
    problems = {parse_key(key): count for key, count in calls(config, **options).items()}
    return {(each.n, each.k): count for each, count in problems.items() if each.op == "gemm"}


def notes(config, **options):
    return " ".join(workload(json.dumps(config), tokens=(1,), **options)[1].notes)


def test_gpt2_has_a_bias_on_every_layer_and_one_weight_for_q_k_and_v():
    config = {"model_type": "gpt2", "n_embd": 256, "n_head": 4, "n_layer": 2, "vocab_size": 1024}
    keys = calls(config, tensor_parallel=2)
    biased = {key for key in only("gemm", keys) if key.endswith("bias")}
    sizes = ((384, 256), (256, 128), (512, 256), (256, 512))
    assert biased == {f"m=4,n={n},k={k},dtype=bf16,epilogue=bias" for n, k in sizes}
    assert all("kind=layer,bias=True" in key for key in only("norm", keys))


def test_a_nested_config_takes_its_classs_defaults():
    text = {"model_type": "gemma3_text", **SMALL, "num_hidden_layers": 6, "sliding_window": 64}
    del text["vocab_size"]
    keys = calls({"model_type": "gemma3", "text_config": text}, tokens=512)
    assert sorted(only("attention", keys).values()) == [1, 5]
    assert "gemm:m=1,n=262208,k=512,dtype=bf16" in keys
    assert all("weight=plus_one" in key for key in only("norm", keys))
    assert calls(text | {"model_type": "gemma3"}, tokens=512) == keys


def test_soft_capping_and_a_scale_of_its_own():
    keys = only("attention", calls({"model_type": "gemma2", **SMALL, "query_pre_attn_scalar": 64}))
    assert keys and all("scale=0.125" in key and "softcap=50" in key for key in keys)


def test_a_hybrid_has_only_the_layers_of_its_pattern():
    config = {"model_type": "nemotron_h", **SMALL, "hybrid_override_pattern": "ME*M", "n_routed_experts": 8}
    config |= {"num_experts_per_tok": 2, "moe_intermediate_size": 256, "moe_shared_expert_intermediate_size": 2048}
    keys = calls(config)
    assert list(only("attention", keys).values()) == [1] and shapes(config)[2048, 512] == 1
    # Its experts have no gate, which `moe` needs.
    assert only("grouped_gemm", keys) == {
        f"groups=8,m=8,{each},dtype=bf16": 1 for each in ("n=256,k=512", "n=512,k=256")
    }
    assert "2 NemotronHMamba2Mixer layers" in notes(config)


def test_a_gate_is_known_by_its_values():
    config = {"model_type": "minimax_m3", **SMALL, "hidden_act": "swigluoai", "dense_intermediate_size": 4096}
    config |= {"num_local_experts": 8, "num_experts_per_tok": 2, "moe_layer_freq": [0, 1, 1, 1]}
    assert shapes(config)[8192, 512] == 1
    assert [("activation=swiglu_clamped" in key, count) for key, count in only("moe", calls(config)).items()] == [
        (True, 3)
    ]


def test_low_rank_queries_are_whole_on_every_rank_and_experts_have_their_own_type():
    config = {"model_type": "deepseek_v4", **SMALL, "num_key_value_heads": 1, "head_dim": 512, "q_lora_rank": 256}
    config |= {"o_lora_rank": 128, "o_groups": 2, "n_routed_experts": 8, "num_experts_per_tok": 2}
    config |= {"expert_dtype": "fp4", "quantization_config": BLOCK_FP8}
    assert shapes(config, tensor_parallel=2).items() >= {((768, 512), 4), ((2048, 256), 4)}
    experts = only("grouped_gemm", calls(config))
    assert experts and all("b_dtype=fp4" in key for key in experts)


def test_values_narrower_than_keys_and_a_note_on_sizes_that_are_not_read():
    config = {"model_type": "mimo_v2_flash", **SMALL, "head_dim": 192, "v_head_dim": 128, "novel_head_dim": 64}
    assert shapes(config).items() >= {((2176, 512), 1), ((512, 1024), 4)}
    assert "does not read novel_head_dim" in notes(config)


def test_an_encoder_never_decodes():
    keys = calls({"model_type": "bert", "architectures": ["BertModel"], "num_hidden_layers": 2})
    assert only("attention", keys) == {"seq_q=4,seq_kv=4,heads=12,head_dim=64,dtype=bf16": 2}


def test_the_residual_stream_may_begin_after_a_projection():
    config = {"model_type": "electra", "architectures": ["ElectraModel"], "embedding_size": 64, "hidden_size": 256}
    assert shapes(config | {"num_hidden_layers": 32}, tensor_parallel=2) == {
        (256, 64): 1,
        **dict.fromkeys([(384, 256), (256, 128), (512, 256), (256, 512)], 32),
    }


def test_an_embedding_of_positions_is_not_the_residual_stream():
    layer = dict.fromkeys([(256, 128), (512, 256), (256, 512)], 2)
    relative = {"model_type": "mpnet", "architectures": ["MPNetModel"], "intermediate_size": 1024}
    projected = {"model_type": "opt", "word_embed_proj_dim": 64, "ffn_dim": 1024}
    sizes = {"hidden_size": 256, "num_attention_heads": 4, "num_hidden_layers": 2}
    assert shapes(relative | sizes, tensor_parallel=2).items() >= (layer | {(128, 256): 6}).items()
    assert shapes(projected | sizes, tensor_parallel=2).items() >= (layer | {(384, 256): 2}).items()


def test_experts_whose_matrices_are_flat():
    config = {"model_type": "dbrx", "d_model": 512, "n_heads": 8, "n_layers": 2, "max_seq_len": 64}
    config["attn_config"] = {"clip_qkv": 8, "kv_n_heads": 2, "rope_theta": 500000, "model_type": ""}
    config["ffn_config"] = {"ffn_hidden_size": 768, "moe_num_experts": 16, "moe_top_k": 4, "model_type": ""}
    ((key, count),) = only("moe", calls(config, tensor_parallel=2)).items()
    moe = parse_key(f"moe:{key}")
    assert (count, moe.experts, moe.top_k, moe.hidden, moe.intermediate) == (2, 16, 4, 512, 384)
    assert (moe.activation, moe.routing, moe.renormalise) == ("swiglu", "softmax", True)
    assert shapes(config, tensor_parallel=2).items() >= {((384, 512), 2), ((512, 256), 2), ((16, 512), 2)}
    assert "64 keys" in notes(config)


def test_a_config_that_transformers_saved_may_hold_an_infinity():
    config = {"model_type": "mamba2", "num_hidden_layers": 1, "time_step_limit": [0.0, {"__float__": "Infinity"}]}
    assert shapes(config)[4096, 8192] == 1
    assert "in another way: backbone.layers.*.mixer.in_proj" in notes(config, tensor_parallel=2)


def test_one_model_leaves_nothing_behind_for_the_next():
    from transformers.activations import gelu

    config, before = {"model_type": "roberta", "num_hidden_layers": 1, "vocab_size": 1024}, gelu.forward
    calls({"model_type": "flaubert", "n_layers": 1})  # which holds that very module
    assert gelu.forward == before and not gelu._forward_hooks and shapes(config)[1024, 768] == 1


def test_a_block_with_norm_in_its_name_is_no_norm():
    assert only("attention", calls({"model_type": "roberta-prelayernorm", "num_hidden_layers": 1}))


@pytest.mark.parametrize("wrapper", ["blip-2", "fast_vlm", "a_repositorys_own"])
def test_a_language_model_is_read_alone_where_its_wrapper_cannot_run(wrapper):
    text = KNOWN["qwen2"] | {"num_hidden_layers": 1}
    config = {"model_type": wrapper, "text_config": text}
    assert calls(config) == calls(text)


def test_a_model_that_sees_its_whole_prompt_still_decodes():
    config = {"model_type": "paligemma", "text_config": {"model_type": "gemma", **SMALL, "num_hidden_layers": 1}}
    (decode,), (prompt,) = (only("attention", calls(config, tokens)) for tokens in (4, 512))
    assert "batch=4,seq_q=1," in decode and "causal" not in prompt


def test_logits_are_for_each_sequence_even_where_the_model_cannot_be_told():
    config = {"model_type": "qwen2_audio", "text_config": KNOWN["qwen2"] | {"num_hidden_layers": 1}}
    assert "gemm:m=1,n=1024,k=512,dtype=bf16" in calls(config, 512)


def test_projections_may_lie_deeper_than_their_attention():
    config = {"model_type": "moshi", **SMALL, "num_hidden_layers": 1, "ffn_dim": 2048}
    assert shapes(config, tensor_parallel=2).items() >= {((256, 512), 1), ((64, 512), 2)}


@pytest.mark.parametrize(
    ("config", "note"),
    [
        ({"model_type": "falcon", "alibi": True}, "FalconAttention layers, attention is read without its bias"),
        ({"model_type": "trocr", "decoder_layers": 1}, "in them: model.decoder.layers.*.encoder_attn"),
        ({"model_type": "longformer"}, "the rows are taken to be the tokens"),
        ({"model_type": "llama", "architectures": ["Bidirectional"]}, "has no 'Bidirectional', so it is read as Llama"),
        ({"model_type": "own", "llm_config": KNOWN["qwen2"]}, "only the language model is read, as Qwen2ForCausalLM"),
    ],
    ids=lambda value: value["model_type"] if isinstance(value, dict) else "",
)
def test_what_is_left_out_or_guessed_has_a_note(config, note):
    assert note in notes(config | {"num_hidden_layers": 1})


def test_a_repositorys_code_is_never_run(tmp_path):
    from tilepick.formats.reading import read_workload

    (tmp_path / "own.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    code = {"auto_map": {"AutoConfig": "own.Config", "AutoModelForCausalLM": "own.Model"}, "architectures": ["Model"]}
    (tmp_path / "config.json").write_text(json.dumps({"model_type": "novel", **SMALL, **code}))
    with pytest.raises(FormatError, match="no model_type 'novel', and a repository's own code is never run"):
        read_workload(tmp_path)
    (tmp_path / "config.json").write_text(json.dumps({"model_type": "phi3", **SMALL, "pad_token_id": 0, **code}))
    assert read_workload(tmp_path).calls and not (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({"model_type": "t5", "architectures": ["T5ForConditionalGeneration"]}, "does not run on text alone"),
        ({"model_type": "vit"}, "is no language model"),
        ({"model_type": "phi3", "hidden_size": "wide"}, "cannot run Phi3ForCausalLM from it: .*hidden_size"),
    ],
)
def test_a_refusal_gives_its_cause(config, message):
    with pytest.raises(FormatError, match=message):
        calls(config)


@pytest.mark.sampled(1)
@pytest.mark.parametrize(
    "config",
    [
        KNOWN["qwen2"] | {"num_hidden_layers": 1},
        KNOWN["qwen3_moe"] | {"num_hidden_layers": 1},
        {"model_type": "gpt2", "n_embd": 256, "n_head": 4, "n_layer": 1, "vocab_size": 1024},
    ],
    ids=lambda config: config["model_type"],
)
@pytest.mark.filterwarnings("ignore")
def test_the_engine_torch_gives_what_the_back_end_asks_for(config):
    import torch
    from transformers import AutoConfig, AutoModelForCausalLM

    import tilepick.client.torch as tp

    model = AutoModelForCausalLM.from_config(AutoConfig.for_model(**config), dtype=torch.bfloat16).eval()
    with torch.no_grad(), tp.record() as recorded:
        tokens = torch.zeros(1, 24, dtype=torch.long)
        torch.compile(model, backend="tilepick")(input_ids=tokens, use_cache=False, logits_to_keep=0)
    assert {each.key for each in recorded if each.op != "rotary"} == set(calls(config, 24, engine="torch"))
