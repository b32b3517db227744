"""vLLM with the plug-in beside unchanged vLLM: tuning time, decode, prefill, mixed requests, and the logits' errors.

python benchmarks/vllm_end_to_end.py [MODEL ...]
PYTHONPATH=tests python benchmarks/vllm_end_to_end.py llama --toy --preload rigs.vllm_on_cpu   # checks the script
"""

import argparse
import importlib
import json
import os
import random
import subprocess
import sys
import time
import traceback
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory

import torch
from vllm_models import MODELS, config_of, write_checkpoint

import tilepick.client.torch as tp

CASES = ("decode, batch 1", "decode, batch 32", "prefill, GPU time", "prefill, wall time", "mixed requests")
# Over unchanged vLLM, for the first three cases. No case may be slower.
TARGETS = {"llama": (1.10, 1.07, 1.07), "llama-fp8": (1.25, 1.15, 1.15), "qwen-moe-fp8": (1.45, 1.15, 1.35)}
TUNING_TARGET_S = 300
ERROR_MARGIN = 1.1  # by which one set of right roundings may exceed another
OFFLINE = {"VLLM_NO_USAGE_STATS": "1", "HF_HUB_OFFLINE": "1", "VLLM_HOST_IP": "127.0.0.1", "GLOO_SOCKET_IFNAME": "lo"}


def parse_options():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    usual = [*TARGETS, "llama-int4", "deepseek-fp8"]
    parser.add_argument("models", nargs="*", default=usual, help=f"of {', '.join(MODELS)}")
    parser.add_argument("--layers", type=int, default=16)
    parser.add_argument("--snapshot", type=Path, help="results to use, in the place of tuning")
    parser.add_argument("--toy", action="store_true", help="tiny sizes, on the CPU; its times mean nothing")
    parser.add_argument("--preload", metavar="MODULE", help="to import before vLLM")
    parser.add_argument("--measure", type=Path, help=argparse.SUPPRESS)
    return parser.parse_args()


class Engine:
    """In a process of its own, since vLLM reads the variable once."""

    def __init__(self, folder, toy):
        from vllm import LLM

        from tilepick.client.vllm import register

        register()  # also where tilepick is on the path without being installed
        self.toy, self.chance = toy, random.Random(0)
        sizes = {"max_model_len": 4096, "max_num_seqs": 32, "max_num_batched_tokens": 8192}
        if toy:
            sizes = {name: size // 32 for name, size in sizes.items()} | {"max_num_seqs": 32, "block_size": 16}
            sizes |= {"enforce_eager": True, "kv_cache_memory_bytes": 1 << 24, "gpu_memory_utilization": 0.01}
        self.llm = LLM(str(folder), skip_tokenizer_init=True, logprobs_mode="raw_logits", **sizes)

    def prompt(self, length):
        return [self.chance.randrange(300 if self.toy else 30_000) for _ in range(length // 32 if self.toy else length)]

    def generate(self, prompts, tokens, **settings):
        from vllm import SamplingParams

        counts = tokens if isinstance(tokens, list) else [tokens] * len(prompts)
        common = {"temperature": 0, "ignore_eos": True, "detokenize": False, **settings}
        requests = [{"prompt_token_ids": prompt} for prompt in prompts]
        start = time.perf_counter()
        answers = self.llm.generate(requests, [SamplingParams(max_tokens=n, **common) for n in counts], use_tqdm=False)
        return (time.perf_counter() - start) * 1e6, [answer.outputs[0] for answer in answers]

    def run_us(self, batch, length, tokens):
        """On new prompts, so that none is in the prefix cache."""
        return self.generate([self.prompt(length) for _ in range(batch)], tokens)[0]

    def kernels_us(self):
        activity = torch.profiler.ProfilerActivity.CPU if self.toy else torch.profiler.ProfilerActivity.CUDA
        with torch.profiler.profile(activities=[activity]) as profile:
            self.run_us(1, 3000, 1)
        return sum(each.self_cpu_time_total if self.toy else each.device_time_total for each in profile.key_averages())

    def mixed_us(self):
        requests, most = (8, 4) if self.toy else (128, 256)
        prompts = [self.prompt(round(32 * 96 ** self.chance.random())) for _ in range(requests)]
        return self.generate(prompts, [self.chance.randint(1, most) for _ in prompts])[0]

    def times_us(self):
        """The median of several runs of each case, after one that is not counted."""
        steps, runs = (4, 1) if self.toy else (128, 5)
        cases = [
            lambda: (self.run_us(1, 1024, steps + 8) - self.run_us(1, 1024, 8)) / steps,
            lambda: (self.run_us(32, 1024, steps + 8) - self.run_us(32, 1024, 8)) / steps,
            self.kernels_us,
            lambda: self.run_us(1, 3000, 1),
            self.mixed_us,
        ]
        return [median([case() for _ in range(1 + runs)][1:]) for case in cases]

    def logits(self):
        """Each step's largest: of one prompt, and then of more than a step holds, which share its cached start."""
        first, samples = self.prompt(1000), []
        for prompts in ([first], [first + self.prompt(1100 + 50 * at) for at in range(9)]):
            for prompt, output in zip(prompts, self.generate(prompts, 8, logprobs=20)[1], strict=True):
                steps = [[(token, each.logprob) for token, each in step.items()][:20] for step in output.logprobs]
                samples.append({"tokens": [*prompt, *output.token_ids[:-1]], "steps": steps})
        return samples


def measure(options):
    if options.preload:
        importlib.import_module(options.preload)
    engine = Engine(options.measure.parent, options.toy)
    found = {"logits": engine.logits(), "times_us": engine.times_us()}
    found["instances"] = len({row.kernel for row in tp.report().rows if row.kernel})
    options.measure.write_text(json.dumps(found))


def run_engine(folder, snapshot):
    result = folder / f"{'ours' if snapshot else 'theirs'}.json"
    variables = {"TILEPICK_VLLM": str(snapshot or ""), "VLLM_ENABLE_V1_MULTIPROCESSING": "0", **OFFLINE}
    subprocess.run(
        [sys.executable, __file__, *sys.argv[1:], "--measure", result], env=os.environ | variables, check=True
    )
    return json.loads(result.read_text())


def tune(folder, toy):
    """From an empty cache and database. Returns the snapshot and the seconds."""
    variables = os.environ | OFFLINE | {"TILEPICK_CACHE": str(folder / "cache")}
    tilepick, snapshot = [sys.executable, "-m", "tilepick.cli.main"], folder / "model.snapshot"
    where = ["--db", f"sqlite:///{folder}/tuning.db", *(["--device", "cpu"] if toy else [])]
    work = [folder / "config.json", "--engine", "vllm", *(["--tokens", "1", "--library", "tilepick"] if toy else [])]
    start = time.monotonic()
    subprocess.run([*tilepick, "tune", *work, *where], env=variables, check=False)  # what failed stays vLLM's
    seconds = time.monotonic() - start
    subprocess.run([*tilepick, "snapshots", "save", snapshot, *where], env=variables, check=True)
    return snapshot, seconds


def error(exact_model, samples):
    """The mean over the steps, each by the norm of its logits."""
    errors = []
    for sample in samples:
        tokens = torch.tensor([sample["tokens"]], device=exact_model.device)
        for exact, step in zip(exact_model(tokens, logits_to_keep=8).logits[0].cpu(), sample["steps"], strict=True):
            ids, got = map(torch.tensor, zip(*step, strict=True))
            errors.append(float((got - exact[ids]).norm() / exact[ids].norm()))
    return sum(errors) / len(errors)


def compare(name, options, folder):
    """The rows of the table, and whether the logits are right."""
    device = "cpu" if options.toy else "cuda"
    exact_model = write_checkpoint(config_of(name, options.layers, options.toy), folder, device).cpu()
    torch.cuda.empty_cache()
    snapshot, tuning_s = (options.snapshot, None) if options.snapshot else tune(folder, options.toy)
    theirs, ours = run_engine(folder, None), run_engine(folder, snapshot)
    rows = [] if tuning_s is None else [f"{'tuning':20} {tuning_s:9.0f} s, target {TUNING_TARGET_S}"]
    rows.append(f"{'instances launched':20} {ours['instances']:9}")
    targets = [*TARGETS.get(name, (1, 1, 1)), 1, 1]
    for case, target, before, after in zip(CASES, targets, theirs["times_us"], ours["times_us"], strict=True):
        verdict = f"{before / after:.3f}x, target {target}x: {'met' if before / after >= target else 'MISS'}"
        rows.append(f"{case:20} {before:9.0f} us in vLLM, {after:9.0f} with tilepick: {verdict}")
    before, after = (error(exact_model.to(device), side["logits"]) for side in (theirs, ours))
    right = after <= ERROR_MARGIN * before
    rows.append(
        f"{'error beside fp32':20} {before:9.5f}    in vLLM, {after:9.5f} with tilepick{', WRONG' * (not right)}"
    )
    return [f"{name:14} {row}" for row in rows], right


def main():
    options = parse_options()
    if options.measure:
        return measure(options)
    table, failures = [], 0
    for name in options.models:
        try:
            with TemporaryDirectory() as folder, torch.no_grad():
                rows, right = compare(name, options, Path(folder))
        except Exception:
            traceback.print_exc()
            rows, right = [f"{name:14} failed"], False
        table, failures = table + rows, failures + (not right)
        print("", *table, sep="\n", flush=True)
    return failures


if __name__ == "__main__":
    raise SystemExit(main())
