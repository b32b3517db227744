"""How much of each model reaches our operators under torch.compile, and whether the outputs agree. It needs no GPU.

python benchmarks/torch_coverage.py [gpt2 resnet-50 ...] [--report]

Our kernels are declared the winners, so that they all run; nothing is timed. The pretrained models are downloaded.
An error is against the model in fp32, beside that of PyTorch's own bf16.
"""

import argparse
import copy
import sys
import time
from functools import partial
from pathlib import Path

import torch
import transformers
from torch.utils._pytree import tree_map_only

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))

import tilepick.client.torch as tp
from rigs.pytorch import tuned

SMALL = {
    "vocab_size": 512, "hidden_size": 256, "intermediate_size": 512, "num_hidden_layers": 2,
    "num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 64, "pad_token_id": 0,
}  # fmt: skip


def tokens(batch=2, length=32, padded="left", name="input_ids"):
    ids, mask = torch.randint(3, 500, (batch, length)), torch.ones(batch, length, dtype=torch.long)
    mask[0, slice(length // 3) if padded == "left" else slice(-length // 3, None)] = 0
    return {name: ids, "attention_mask": mask}


def image(side=224):
    return {"pixel_values": torch.randn(1, 3, side, side)}


def pretrained(kind, name, inputs):
    return lambda: (getattr(transformers, kind).from_pretrained(name, dtype=torch.bfloat16), inputs())


def small(name, kind="AutoModelForCausalLM", inputs=tokens, base=SMALL, **sizes):
    config = partial(transformers.AutoConfig.for_model, name, **base | sizes)
    return lambda: (getattr(transformers, kind).from_config(config(), dtype=torch.bfloat16), inputs())


def speech():
    return {"input_features": torch.randn(1, 80, 3000), "decoder_input_ids": torch.randint(500, (1, 8))}


def translation():
    return tokens(padded="right") | {"decoder_input_ids": torch.randint(500, (2, 16))}


def vision(name, side=64, **sizes):
    return small(name, "AutoModel", partial(image, side), {}, **sizes)


MODELS = {
    "smollm2": pretrained("AutoModelForCausalLM", "HuggingFaceTB/SmolLM2-135M-Instruct", tokens),
    "gpt2": pretrained("AutoModelForCausalLM", "openai-community/gpt2", tokens),
    "bert": pretrained("AutoModel", "google-bert/bert-base-uncased", partial(tokens, 2, 128, "right")),
    "vit": pretrained("AutoModelForImageClassification", "google/vit-base-patch16-224", image),
    "whisper": pretrained("WhisperForConditionalGeneration", "openai/whisper-tiny", speech),
    "t5": pretrained("AutoModelForSeq2SeqLM", "google-t5/t5-small", translation),
    "resnet-50": pretrained("AutoModelForImageClassification", "microsoft/resnet-50", image),
    "mixtral": small("mixtral", num_local_experts=4),
    "qwen3-moe": small("qwen3_moe", num_experts=8, num_experts_per_tok=2, moe_intermediate_size=128),
    "gemma": small("gemma"),
    "gemma2": small("gemma2"),
    "gemma3": small("gemma3_text"),
    "dinov2": pretrained("AutoModel", "facebook/dinov2-small", image),
    "wav2vec2": pretrained(
        "AutoModelForCTC", "facebook/wav2vec2-base-960h", lambda: {"input_values": torch.randn(1, 16000)}
    ),
    "phi3": small("phi3"),
    "bloom": small("bloom", base={"vocab_size": 512, "hidden_size": 256, "n_layer": 2, "n_head": 4}),
    "gpt-neox": small("gpt_neox"),
    "gpt-oss": small("gpt_oss", num_local_experts=4, num_experts_per_tok=2),
    "convnext": vision("convnext", depths=[1, 1, 1, 1]),
    "mobilenet-v2": vision("mobilenet_v2", initializer_range=0.2),
    "swin": vision("swin", 224, depths=[2, 2], num_heads=[3, 6]),
}
GENERATED = {"smollm2"}


def run(name, model, inputs, continuation=None):
    """The first output, or for `generate` the logits of each step, with the tokens that it chose or was given."""
    if name not in GENERATED:
        return model(**inputs)[0].float(), None
    length = inputs["input_ids"].shape[1]
    forced = continuation is not None and (lambda row, ids: [int(continuation[row, len(ids)])])
    result = model.generate(
        **inputs,
        max_new_tokens=4,
        min_new_tokens=0 if forced else 4,
        do_sample=False,
        cache_implementation="static",
        prefix_allowed_tokens_fn=forced or None,
        output_logits=True,
        return_dict_in_generate=True,
    )
    assert result.sequences.shape[1] == length + 4
    return torch.stack(result.logits).float(), result.sequences


def clearly_routed(model, inputs):
    """The tokens whose experts do not hang on a rounding. The others may rightly go either way."""
    chosen = model.config.num_experts_per_tok
    logits = torch.stack(model(**inputs, output_router_logits=True).router_logits)
    last, first_left = logits.topk(chosen + 1).values[..., -2:].unbind(-1)
    return (last - first_left > 0.02 * logits.std()).all(0)


@torch.no_grad()
def measure(name):
    """The report, our error and PyTorch's."""
    torch.manual_seed(0)
    torch.compiler.reset()
    tp.use()
    model, wide_inputs = MODELS[name]()
    inputs = tree_map_only(torch.Tensor, lambda x: x.bfloat16() if x.is_floating_point() else x, wide_inputs)
    wide = copy.deepcopy(model.eval()).float()
    exact, continuation = run(name, wide, wide_inputs)
    plain, _ = run(name, model, inputs, continuation)
    model.forward = torch.compile(model.forward, backend=tp.backend, dynamic=False)
    tuned(partial(run, name, model, inputs, continuation))
    ours, _ = run(name, model, inputs, continuation)
    # What a padded position gives is not defined.
    by_token = "attention_mask" in inputs and exact.shape[:2] == inputs["attention_mask"].shape
    kept = inputs["attention_mask"].bool() if by_token else ...
    if hasattr(model.config, "num_experts_per_tok"):
        kept = kept & clearly_routed(wide, wide_inputs).view_as(kept)
    return tp.report(), *(float((each - exact)[kept].norm() / exact[kept].norm()) for each in (ours, plain))


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("models", nargs="*", default=MODELS, help=", ".join(MODELS))
    parser.add_argument("--report", action="store_true", help="print each model's whole report")
    options = parser.parse_args()
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    print(f"torch {torch.__version__}, transformers {transformers.__version__}")
    wrong = 0
    for name in options.models:
        start = time.monotonic()
        report, error, plain_error = measure(name)
        right = error < 2 * plain_error
        wrong += not right
        print(
            f"{name:13} reached {report.reached:6.1%}  launched {report.launched:6.1%}  error {error:.1e}, "
            f"PyTorch's {plain_error:.1e}{' WRONG' * (not right)}  {time.monotonic() - start:.0f} s"
        )
        for reason in {f"{row.what}: {row.reason}" for row in report.rows if row.reason}:
            print(f"    left {reason}", flush=True)
        if options.report:
            print(report, flush=True)
    return wrong


if __name__ == "__main__":
    raise SystemExit(main())
