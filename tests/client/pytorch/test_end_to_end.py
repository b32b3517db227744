"""The manual's scripts, with real tuning, and a sample of real architectures."""

import re
from pathlib import Path

import pytest

from rigs.cli import tilepick
from rigs.pytorch import assert_close, torch, tp

ROOT = Path(__file__).parents[3]

pytestmark = pytest.mark.slow


@pytest.fixture
def follow(launches, tmp_path, monkeypatch):
    """Runs a page's fenced blocks in order. After each Python one, yields its text and the names defined so far."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("TILEPICK_DB", f"sqlite:///{tmp_path}/tuning.db")
    if "tilepick" not in torch.compiler.list_backends():  # in a checkout that is not installed
        torch._dynamo.register_backend(tp.backend, "tilepick")

    def follow(page):
        scope = {}
        for language, block in re.findall(r"```(python|sh)\n(.*?)```", (ROOT / page).read_text(), re.DOTALL):
            if language == "sh":
                for line in block.splitlines():
                    tilepick(*line.split()[1:], check=True)
            else:
                exec(block, scope)
                yield block, scope

    return follow


def test_the_manuals_scripts(follow, capfd):
    for block, scope in follow("docs/pytorch.md"):
        if "y =" in block:
            report = tp.report()
            assert report.reached == 1 and not report.untuned and all(row.pytorch_time_us for row in report.rows)
            assert_close(scope["y"], torch.nn.Sequential(*scope["model"])(scope["x"]))
    assert "[2/2]" in capfd.readouterr().err


def save_small_llama(folder):
    import transformers
    from tokenizers import Tokenizer, models, pre_tokenizers

    sizes = {"hidden_size": 64, "intermediate_size": 64, "num_attention_heads": 1, "num_hidden_layers": 1}
    config = transformers.LlamaConfig(vocab_size=64, eos_token_id=None, dtype="bfloat16", **sizes)
    transformers.LlamaForCausalLM(config).save_pretrained(folder)
    words = Tokenizer(models.WordLevel({str(number): number for number in range(64)}, "0"))
    words.pre_tokenizer = pre_tokenizers.Whitespace()
    transformers.PreTrainedTokenizerFast(tokenizer_object=words).save_pretrained(folder)


def test_the_tutorial(follow, monkeypatch):
    transformers = pytest.importorskip("transformers")
    save_small_llama("HuggingFaceTB/SmolLM2-135M-Instruct")  # a folder goes before the Hub's model of that name
    monkeypatch.setattr(transformers.CompileConfig, "_compile_all_devices", True)  # as on a GPU
    _, eager, compiled, loaded = [tp.report() for _ in follow("docs/tutorial.md")]
    for report in (eager, compiled, loaded):
        assert report.reached == 1 and not report.untuned
    assert any("swiglu" in str(row.what) or "norm" in str(row.what) for row in compiled.rows)


@pytest.mark.parametrize("name", ["mixtral", "whisper"])
@pytest.mark.sampled(1)
def test_real_architectures_reach_our_operators(launches, monkeypatch, name):
    pytest.importorskip("transformers")
    monkeypatch.syspath_prepend(ROOT / "benchmarks")
    import torch_coverage

    sizes = {"d_model": 128, "encoder_layers": 1, "decoder_layers": 1, "max_source_positions": 40}
    heads = {"encoder_attention_heads": 2, "decoder_attention_heads": 2}
    speech = {"input_features": torch.randn(1, 80, 80), "decoder_input_ids": torch.arange(4)[None]}
    small_whisper = torch_coverage.small("whisper", "AutoModel", lambda: speech, sizes | heads)
    monkeypatch.setitem(torch_coverage.MODELS, "whisper", small_whisper)
    report, error, pytorchs_error = torch_coverage.measure(name)
    assert report.launched >= 0.95 and launches
    assert error < 2 * pytorchs_error
