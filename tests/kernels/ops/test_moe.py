"""A mixture-of-experts layer: its key and loads, what its reference lets pass, and PyTorch's baseline."""

import numpy as np
import pytest
from ml_dtypes import bfloat16

from rigs.checking import DEVICES, verdicts
from rigs.numpy_moe import NumpyMoe, route
from tilepick.kernels.errors import FieldError
from tilepick.kernels.ops.moe import Moe
from tilepick.kernels.problem import make_problem, parse_key
from tilepick.profiler.providers.pytorch import VendorCandidate
from tilepick.profiler.recipes import Rigour

BASE = {"tokens": 9, "experts": 16, "top_k": 4, "hidden": 128, "intermediate": 64, "dtype": "bf16"}
BLOCK_FP8 = {"w_dtype": "fp8", "scale_w": "block128"}
DEEPSEEK = {"routing": "sigmoid", "routing_bias": True, "groups": 4, "top_groups": 2, "routed_scale": 2.5}
GPT_OSS = {"w_dtype": "fp4", "scale_w": "block32", "activation": "swiglu_clamped", "bias": True, "logits_dtype": "bf16"}


def moe(**fields):
    return make_problem("moe", BASE | fields)


def test_defaults_stay_out_of_the_key():
    long = moe(w_dtype="bf16", local_experts=16, groups=4, top_groups=4, routed_scale=1)
    assert long.key == "moe:tokens=9,experts=16,top_k=4,hidden=128,intermediate=64,dtype=bf16"
    assert moe(local_experts=4).expert_map and parse_key(moe(**DEEPSEEK).key) == moe(**DEEPSEEK)


@pytest.mark.parametrize(
    ("fields", "culprit"),
    [
        ({"top_k": 17}, "top_k"),
        ({"experts": 1025}, "experts"),
        ({"local_experts": 17}, "local_experts"),
        ({"groups": 3}, "groups"),
        ({"groups": 8, "top_groups": 1}, "top_groups"),
        ({"routing": "given", "renormalise": False}, "renormalise"),
        ({"w_dtype": "fp8"}, "scale_w"),
        ({"scale_w": "row"}, "w_dtype"),
        (GPT_OSS | {"dtype": "fp16"}, "scale_w"),
        (BLOCK_FP8 | {"zero_w": True}, "zero_w"),
        (BLOCK_FP8 | {"w_format": "fragments"}, "w_format"),
        (BLOCK_FP8 | {"hidden": 136}, "hidden"),
        (GPT_OSS | {"w_format": "fragments", "intermediate": 96}, "intermediate"),
    ],
)
def test_a_bad_field_is_named(fields, culprit):
    with pytest.raises(FieldError) as error:
        moe(**fields)
    assert error.value.field == culprit


def test_only_the_chosen_experts_count():
    one = moe(tokens=1, experts=256, top_k=8, hidden=7168, intermediate=256, **BLOCK_FP8)
    assert one.traffic_bytes == pytest.approx(8 * 3 * 7168 * 256, rel=0.01)
    assert one.replace(tokens=4096).traffic_bytes == pytest.approx(256 * 3 * 7168 * 256 + 4 * 4096 * 7168, rel=0.01)
    assert one.flops == 8 * one.replace(local_experts=32).flops == 6 * 8 * 7168 * 256


def chosen(problem, seed):
    tensors = {t.name: t.contents(seed).reshape(t.shape) for t in problem.tensors() if t.contents}
    return route(problem, tensors)[0]


@pytest.mark.parametrize("fields", [{}, DEEPSEEK, {"routing": "given"}], ids=str)
def test_the_loads_that_are_timed_and_checked(fields):
    problem = moe(tokens=2000, **fields)
    typical, one_choice = (np.bincount(chosen(problem, seed).ravel(), minlength=16) for seed in (0, 1))
    assert 400 < typical.min() <= typical.max() < 600
    assert np.count_nonzero(one_choice) == (1 if problem.routing == "given" else 4)
    assert (chosen(problem.replace(tokens=1, local_experts=4), 0) >= 0).sum() == 1


def test_ties_and_skipped_ids_are_only_in_the_hard_loads():
    logits = moe(experts=1024).tensors()[1].contents
    assert [len(set(logits(seed)[:1024].astype(bfloat16).tolist())) for seed in (0, 3)] == [1024, 2]
    ids = moe(routing="given").tensors()[1].contents
    assert ids(0).min() == 0 and -1 in ids(2)


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


_FORMATS = [
    *(example.fields for example in Moe.examples()),
    BASE | {"w_dtype": "fp8", "scale_w": "tensor", "activation": "geglu", "routing_bias": True, "renormalise": False},
    BASE | {"w_dtype": "uint4", "scale_w": "channel", "zero_w": True, "w_format": "fragments", "routing": "sigmoid"},
]
FORMATS = [*_FORMATS[:2], *map(slow, _FORMATS[2:])]


@pytest.mark.parametrize("fields", FORMATS, ids=str)
def test_a_layer_in_numpy_passes_with_every_rounding_that_is_allowed(fields):
    for problem in (moe(**fields), moe(**fields).probes()[0]):
        blocks = (0, 32, 128, max(problem.hidden, problem.intermediate)) if "fp8" in problem.weight_dtype else (0,)
        for verdict in verdicts(problem, *(NumpyMoe(block=block) for block in blocks), rigour=Rigour.EXTREME):
            assert verdict.outcome == "ok" and verdict.error < 0.75, verdict.detail


ANY_WEIGHTS = ["drops an expert", "swaps two weights", "drops a step of w1", "drops a step of w2", "ties go up"]


@pytest.mark.parametrize(
    ("fields", "faults"),
    [
        ({"top_k": 8}, [*ANY_WEIGHTS, "a weight is a tenth off", "geglu_tanh"]),
        (BLOCK_FP8 | DEEPSEEK | {"experts": 32, "top_k": 8}, [*ANY_WEIGHTS, "weighs with the bias", "one more group"]),
        # DeepSeek-V3's depths, of which a step is under a hundredth.
        slow(BLOCK_FP8 | DEEPSEEK | {"experts": 8, "tokens": 1, "hidden": 7168}, ["drops a step of w1"]),
        slow(BLOCK_FP8 | DEEPSEEK | {"experts": 8, "intermediate": 2048}, ["drops a step of w2"]),
        slow(GPT_OSS, ["no bias after w1", "no bias after w2", "swiglu"]),
    ],
    ids=str,
)
def test_planted_faults_are_caught(fields, faults):
    problem = moe(**fields)
    block = 128 if problem.w_dtype == "fp8" else 0
    found = verdicts(problem, *(NumpyMoe(block=block, fault=fault) for fault in ("", *faults)))
    assert dict(zip(("", *faults), (verdict.outcome for verdict in found), strict=True)) == {
        "": "ok",
        **dict.fromkeys(faults, "wrong"),
    }


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("fields", FORMATS, ids=str)
def test_pytorch_s_baseline(fields, device):
    """With more pairs than experts, and with fewer, when it dequantises only those that are chosen."""
    pytest.importorskip("torch")
    for problem in (moe(**fields).replace(tokens=tokens) for tokens in (2, 40)):
        (verdict,) = verdicts(problem, VendorCandidate("moe", "torch"), rigour=Rigour.RANDOM, device=device)
        assert verdict.outcome == "ok", verdict.detail


@pytest.mark.parametrize("grouped", [False, True])
def test_pytorch_s_baseline_under_the_hard_loads(grouped, monkeypatch):
    pytest.importorskip("torch")
    monkeypatch.setattr("tilepick.kernels.ops.moe.baselines._grouped_mm_is_capturable", lambda *_: grouped)
    baseline = VendorCandidate("moe", "torch")
    baseline.composite = False
    (verdict,) = verdicts(moe(tokens=70, routing="given", local_experts=5, bias=True), baseline)
    assert verdict.outcome == "ok", verdict.detail
