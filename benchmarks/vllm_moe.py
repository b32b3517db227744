"""Tunes vLLM's Triton MoE kernel for one layer at its 18 token counts, and has vLLM run the exported file.

    python benchmarks/vllm_moe.py [--all-groups]

The layer is Qwen3-30B-A3B's on two GPUs, for which vLLM ships a file for the H100. The tuning starts from empty
caches. The checks use a timer of their own: replays of a graph of vLLM's `fused_experts`, each after a cache flush.
At two counts the winner meets every configuration that fits shared memory. Without --all-groups, GROUP_SIZE_M is 1
there, but for the best 12.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from functools import partial
from importlib import import_module
from pathlib import Path
from statistics import geometric_mean, median

from tilepick.formats.engine_configs import TOKENS
from tilepick.kernels.libraries.engine_configs import configs
from tilepick.kernels.libraries.triton_jit import compile_ahead
from tilepick.kernels.runtimes import local_devices

EXPERTS, TOP_K, HIDDEN, INNER = 128, 8, 2048, 384
CHECKED = (64, 2048)


def tune(folder):
    layer = f"experts={EXPERTS},top_k={TOP_K},hidden={HIDDEN},intermediate={INNER},routing=given"
    command, start_s = [sys.executable, "-m", "tilepick.cli.main"], time.monotonic()
    problems = [f"moe:tokens={count},{layer}" for count in TOKENS]
    subprocess.run([*command, "tune", *problems, "--library", "vllm_triton"], check=True, stdout=subprocess.DEVNULL)
    print(f"tuned in {time.monotonic() - start_s:.0f} s", flush=True)
    subprocess.run([*command, "export", "--format", "vllm-moe", "--out", folder], check=True)


def check(folder, all_groups):
    os.environ["VLLM_TUNED_CONFIG_FOLDER"] = str(folder)
    import torch
    import triton
    from vllm.model_executor.layers.fused_moe import override_config

    engine = import_module("vllm.model_executor.layers.fused_moe.fused_moe")

    def draw(*shape):
        return torch.randn(shape, device="cuda", dtype=torch.bfloat16) / shape[-1] ** 0.5

    w1, w2 = draw(EXPERTS, 2 * INNER, HIDDEN), draw(EXPERTS, HIDDEN, INNER)
    ballast, stream = torch.zeros(1 << 26, device="cuda"), torch.cuda.Stream()
    pool = torch.cuda.graph_pool_handle()

    def layer(tokens):
        x, (weights, ids) = draw(tokens, HIDDEN), torch.rand(tokens, EXPERTS, device="cuda").topk(TOP_K)
        ids = ids.int()

        def run(config):
            """With None, as vLLM would by itself."""
            with override_config(config):
                return engine.fused_experts(x, w1, w2, weights, ids)

        return run

    graphs_kept = []  # a pool lasts only as long as one of its graphs

    def times_us(run, entrants, rounds):
        graphs = {}
        for at, config in enumerate(entrants):
            try:
                run(config)
            except triton.TritonError:
                continue
            graphs[at] = graph = torch.cuda.CUDAGraph()
            graph.capture_begin(pool)
            run(config)
            graph.capture_end()
            graph.replay()
        graphs_kept.extend(graphs.values())
        spans = {at: [[torch.cuda.Event(True) for _ in "se"] for _ in range(rounds)] for at in graphs}
        for turn in range(rounds):
            for at, graph in graphs.items():
                ballast.sum()
                spans[at][turn][0].record()
                graph.replay()
                spans[at][turn][1].record()
        torch.cuda.synchronize()
        found = {at: median(1000 * start.elapsed_time(end) for start, end in each) for at, each in spans.items()}
        return [found.get(at, float("inf")) for at in range(len(entrants))]

    def brief_us(run, entrants):
        errors = compile_ahead([partial(run, config) for config in entrants])
        usable = [config for config, error in zip(entrants, errors, strict=True) if not error]
        return sorted(zip(times_us(run, usable, 3), map(json.dumps, usable), strict=True))

    (file,) = folder.iterdir()
    exported, shipped = (
        json.loads((f / file.name).read_text()) for f in (folder, Path(engine.__file__).parent / "configs")
    )
    launched, ratios = [], []
    engine.fused_moe_kernel.add_pre_run_hook(lambda *_, **settings: launched.append(settings))
    torch.cuda.synchronize()
    torch.cuda.set_stream(stream)
    print("tokens, exported us, default / exported, shipped / exported, configuration")
    for tokens in TOKENS:
        run, ours = layer(tokens), exported[str(tokens)]
        run(None)
        assert ours.items() <= launched[-1].items(), "vLLM did not launch the exported configuration"
        default = engine.get_default_config(tokens, EXPERTS, INNER, HIDDEN, TOP_K, None)
        ours_us, *others_us = times_us(run, [None, default, shipped[str(tokens)]], 31)
        ratios.append([other_us / ours_us for other_us in others_us])
        print(f"{tokens}, {ours_us:.1f}, {ratios[-1][0]:.3f}, {ratios[-1][1]:.3f}, {[*ours.values()]}", flush=True)
    print("geometric means:", [round(geometric_mean(column), 3) for column in zip(*ratios, strict=True)])

    space = configs(local_devices()[0].device.target, 2, 256)
    for tokens in CHECKED:
        run = layer(tokens)
        ranked = brief_us(run, [config for config in space if all_groups or config["GROUP_SIZE_M"] == 1])
        if not all_groups:
            grouped = [json.loads(best) | {"GROUP_SIZE_M": size} for _, best in ranked[:12] for size in (16, 32, 64)]
            ranked = sorted(ranked + brief_us(run, grouped))
        ours_us, *best_us = times_us(run, [None, *(json.loads(best) for _, best in ranked[:8])], 31)
        print(
            f"{tokens} tokens: {min(best_us) / ours_us:.3f} of the best of {len(ranked)} (space {len(space)})",
            flush=True,
        )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--all-groups", action="store_true")
    parser.add_argument("--work", type=Path, help="a folder for the database, the caches and the exported file")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        work = options.work or Path(scratch)
        os.environ |= {"TILEPICK_DB": f"sqlite:///{work}/tuning.db", "TRITON_CACHE_DIR": f"{work}/triton"}
        os.environ["TILEPICK_CACHE"] = f"{work}/code"
        tune(work / "configs")
        check(work / "configs", options.all_groups)
