import io
import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from rigs.configs import BLOCK_FP8, KNOWN, REAL, calls, only
from tilepick.dispatcher.catalogue import catalogue
from tilepick.formats.models import checkpoints
from tilepick.formats.options import Options
from tilepick.formats.reading import read_workload
from tilepick.formats.report import FormatError
from tilepick.kernels.device import parse_device
from tilepick.kernels.problem import parse_key
from tilepick.kernels.ranges import parse_tunable

LLAMA = KNOWN["llama"]


@pytest.fixture(autouse=True)
def without_transformers(monkeypatch):
    monkeypatch.setattr(checkpoints, "find_spec", lambda name: None)


def test_a_dense_model_on_more_gpus_than_kv_heads():
    paged = "kv_cache=paged,page_size=16"
    assert calls(LLAMA, tensor_parallel=4) == {
        "norm:rows=4,columns=512,dtype=bf16": 1,
        "norm:rows=4,columns=512,dtype=bf16,residual=True": 8,
        "gemm:m=4,n=256,k=512,dtype=bf16": 5,  # two query heads, one K and one V; and the logits, by chance
        f"attention:batch=4,seq_q=1,seq_kv=4096,heads=2,kv_heads=1,head_dim=64,dtype=bf16,{paged}": 4,
        "gemm:m=4,n=512,k=128,dtype=bf16": 4,
        "gemm:m=4,n=768,k=512,dtype=bf16": 4,
        "gemm:m=4,n=512,k=384,dtype=bf16": 4,
    }


def test_a_prompt_has_windows_sinks_and_biases():
    keys = calls(KNOWN["gpt_oss"], tokens=1024)
    prefill = "seq_q=1024,seq_kv=1024,heads=8,kv_heads=2,head_dim=64,dtype=bf16,causal=True"
    assert only("attention", keys) == {f"{prefill},window=128,sinks=True": 2, f"{prefill},sinks=True": 2}
    assert only("gemm", keys) == {
        **{f"m=1024,n={n},k=512,dtype=bf16,epilogue=bias": 4 for n in (768, 512, 8)},
        "m=1,n=1024,k=512,dtype=bf16": 1,
    }


def test_quantised_experts_and_latent_attention():
    keys = calls(KNOWN["deepseek_v3"] | {"quantization_config": BLOCK_FP8}, tensor_parallel=2)
    fp8 = "dtype=fp8_fnuz,scale_a=block128,scale_b=block128"
    expected = {f"m=4,n=208,k=512,{fp8}": 4, f"m=4,n=1536,k=512,{fp8}": 1, f"m=4,n=256,k=512,{fp8}": 3}
    expected |= {"m=4,n=16,k=512,dtype=bf16,out_dtype=fp32": 3, "m=4,n=64,k=32,dtype=bf16,batch=4": 4}
    assert only("gemm", keys).items() >= expected.items()
    assert only("moe", keys) == {
        "tokens=4,experts=16,top_k=2,hidden=512,intermediate=128,dtype=bf16,w_dtype=fp8_fnuz,scale_w=block128,"
        "routing=sigmoid,routed_scale=2.5,groups=4,top_groups=2,routing_bias=True": 3
    }
    (attention,) = map(parse_key, (f"attention:{key}" for key in only("attention", keys)))
    assert (attention.heads, attention.kv_heads, attention.head_dim, attention.v_dim) == (4, 1, 80, 64)
    assert attention.latent and attention.scale == pytest.approx(48**-0.5)


def test_a_norm_quantises_for_its_only_reader():
    norms = only("norm", calls(LLAMA | {"quantization_config": BLOCK_FP8}, device="sm90-132"))
    fp8 = "out_dtype=fp8,scale=block128,scale_transposed=True"
    assert norms == {
        f"rows=4,columns=512,dtype=bf16,{fp8}": 1,
        f"rows=4,columns=512,dtype=bf16,residual=True,{fp8}": 7,
        f"rows=4,columns=512,dtype=bf16,kind=none,{fp8}": 4,
        f"rows=4,columns=1536,dtype=bf16,kind=none,{fp8}": 4,
        "rows=4,columns=512,dtype=bf16,residual=True": 1,
    }


def test_expert_parallelism_keeps_experts_whole():
    (key,) = only("moe", calls(KNOWN["qwen3_moe"], tensor_parallel=4, expert_parallel=True))
    problem = parse_key(f"moe:{key}")
    assert (problem.experts, problem.local_experts, problem.intermediate) == (16, 4, 256)


@pytest.mark.parametrize("kind", KNOWN)
def test_ranges_hold_every_step(kind):
    config = KNOWN[kind] | {"quantization_config": BLOCK_FP8}
    ranges = [parse_tunable(key) for key in calls(config, tokens=(1, 8192))]
    for tokens in (1, 37, 256, 300, 8192):
        steps = map(parse_key, calls(config, tokens=tokens))
        assert [problem for problem in steps if not any(problem in each for each in ranges)] == []


@pytest.mark.parametrize("device", ["sm90-132", "gfx942-304", "gfx950-256"])
@pytest.mark.parametrize("model", REAL)
def test_real_models_have_an_instance_for_every_layer(model, device):
    keys = {}
    for tokens, options in (
        (1, {}),
        (4096, {"tensor_parallel": 8}),
        (64, {"tensor_parallel": 8, "expert_parallel": True}),
    ):
        keys |= calls(REAL[model], tokens, device, **options)
    problems = list(map(parse_key, keys))
    assert "grouped_gemm" not in {problem.op for problem in problems}
    assert [problem.key for problem in problems if not has_instance(problem, device)] == []


def has_instance(problem, device):
    return any(kernel.supports(problem) for kernel in catalogue(problem, parse_device(device)).kernels)


def gemm_types(quantisation, config=LLAMA, **options):
    """Of the layers with these widths: qkv, output, up and down."""
    keys = only("gemm", calls(config | {"quantization_config": quantisation}, **options))
    shapes = ("n=768,k=512,", "n=512,k=512,", "n=3072,k=512,", "n=512,k=1536,")
    return [" ".join(key.partition(shape)[2] for key in keys if shape in key) for shape in shapes]


def compressed(weights, inputs=None, **others):
    group = {"targets": ["Linear"], "weights": weights, "input_activations": inputs}
    return {"quant_method": "compressed-tensors", "config_groups": {"g": group}, **others}


def quark(weight, inputs):
    def tensor(words):
        return words and {"dtype": words.split()[0], "qscheme": words.split()[1], "group_size": 32}

    return {"quant_method": "quark", "global_quant_config": {"weight": tensor(weight), "input_tensors": tensor(inputs)}}


INT4 = {"type": "int", "num_bits": 4, "strategy": "group", "group_size": 32}
W4 = "dtype=bf16,b_dtype=uint4,scale_b=group32"
GPTQ = {"quant_method": "gptq", "bits": 4, "group_size": 32}


@pytest.mark.parametrize(
    ("quantisation", "fields"),
    [
        (GPTQ, W4),
        (GPTQ | {"sym": False, "group_size": -1}, "dtype=bf16,b_dtype=uint4,scale_b=channel,zero_b=True"),
        (GPTQ | {"quant_method": "awq"}, W4 + ",zero_b=True"),
        (compressed(INT4), W4),
        (
            compressed(*({"type": "int", "num_bits": 8, "strategy": name} for name in ("channel", "token"))),
            "dtype=int8,scale_a=row,scale_b=row",
        ),
        ({"quant_algo": "FP8"}, "dtype=fp8_fnuz,scale_a=tensor,scale_b=tensor"),
        (quark("fp8_e4m3 per_channel", "fp8_e4m3 per_channel"), "dtype=fp8_fnuz,scale_a=row,scale_b=row"),
        (quark("fp4 per_group", "fp4 per_group"), "dtype=fp4,scale_a=block32,scale_b=block32"),
        (quark("uint4 per_group", None), W4),
    ],
)
def test_a_checkpoint_keeps_its_quantisation(quantisation, fields):
    assert gemm_types(quantisation) == [fields] * 4


@pytest.mark.parametrize(
    "quantisation",
    [
        compressed(INT4, ignore=["lm_head", "re:.*self_attn.*"]),
        GPTQ | {"modules_to_not_convert": ["self_attn", "gate", "visual.layers.0.mlp"]},
        GPTQ | {"modules_to_not_convert": ["language_model.model.layers.*.self_attn"]},
        GPTQ | {"ignored_layers": [f"model.layers.{at}.self_attn.{name}_proj" for at in range(4) for name in "qkvo"]},
        GPTQ | {"dynamic": {"-:.*attn.*": {}}},
    ],
)
def test_ignored_layers_stay_wide(quantisation):
    assert gemm_types(quantisation) == ["dtype=bf16", "dtype=bf16", W4, W4]


def test_one_ignored_layer_is_not_those_whose_number_starts_alike():
    config = LLAMA | {"num_hidden_layers": 12, "quantization_config": GPTQ | {"ignore": ["model.layers.1"]}}
    assert calls(config)["gemm:m=4,n=3072,k=512,dtype=bf16"] == 1


def test_dtype_overrides_a_quantisation_with_no_key():
    assert gemm_types({"quant_algo": "NVFP4"}, dtype="bf16") == ["dtype=bf16"] * 4
    assert gemm_types({"quant_algo": "NVFP4"}, dtype="int8") == ["dtype=int8,scale_a=row,scale_b=row"] * 4


def test_a_folder_gives_its_config_and_the_quantisation_beside_it(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(LLAMA))
    beside = tmp_path / "hf_quant_config.json"
    beside.write_text(json.dumps({"quantization": {"quant_algo": "FP8", "kv_cache_quant_algo": "FP8"}}))
    problems = read_workload(tmp_path, Options(tokens=(1,))).calls
    assert {problem.dtype for problem in problems if problem.op == "gemm"} == {"fp8", "bf16"}
    assert {problem.kv_dtype for problem in problems if problem.op == "attention"} == {"fp8"}
    beside.write_text("{")
    with pytest.raises(FormatError, match=r"hf_quant_config\.json, beside it: is not valid JSON"):
        read_workload(tmp_path)


@pytest.mark.parametrize(
    ("name", "message"),
    [("logs/vllm.log", "No such file"), ("vllm", "No such file"), ("owner/model-3.1", "tilepick.models")],
)
def test_only_a_models_name_would_go_to_the_hub(name, message, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(FormatError, match=message):
        read_workload(name)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"num_attention_heads": 6}, "6 attention heads cannot be split"),
        ({"hidden_size": "big"}, "hidden_size is not"),
        ({"num_hidden_layers": 10**6}, "over the limit"),
        ({"model_type": "gemma2"}, r"'gemma2' is none of llama, .*tilepick\[models\]"),
        ({"architectures": ["LlamaForSequenceClassification"]}, "takes Transformers"),
        ({"vocab_size": None}, "vocab_size is missing, so it takes Transformers"),
        ({"quantization_config": {"quant_method": "novel"}}, "'novel' is not read: .* --dtype"),
        ({"quantization_config": compressed(INT4 | {"type": "float", "group_size": 16})}, "NVFP4 has no problem key"),
        ({"quantization_config": compressed(INT4, ignore=["re:("])}, "regular expression"),
    ],
)
def test_a_config_that_cannot_be_read_says_why(changes, message):
    with pytest.raises(FormatError, match=message):
        calls(LLAMA | changes, tensor_parallel=4)


_JSON = st.recursive(
    st.none() | st.booleans() | st.integers(-2, 70) | st.floats() | st.text(max_size=4),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text(max_size=3), inner, max_size=2),
    max_leaves=4,
)


@given(st.sampled_from(sorted(REAL)), st.data())
def test_any_value_is_read_or_refused(model, data):
    config = json.loads(json.dumps(REAL[model]))
    part = data.draw(st.sampled_from([config, config.get("quantization_config", config)]))
    part[data.draw(st.sampled_from(sorted(part)))] = data.draw(_JSON)
    try:
        assert read_workload(io.BytesIO(json.dumps(config).encode()), Options(tokens=(3,))).calls
    except FormatError as error:
        assert str(error).startswith("input: ")
