"""Ranges on a real device: how long they take to tune, and how their answers compare with exact tuning and PyTorch.

python benchmarks/range_tuning.py cold bundle quality generate

cold:    `tilepick tune` on Llama-3.1-8B's four layers, with an empty cache and database.
bundle:  the same from a bundle, which is built first and not timed.
quality: drawn layers are tuned as ranges, and in another database at drawn sizes exactly. Both then run through
         `tp.linear` beside `F.linear`, in graphs over rotating weights.
generate: a small Llama is tuned on two prompts, and then generates from prompts of other lengths.
"""

import argparse
import os
import random
import shlex
import subprocess
import sys
import time
from collections import Counter
from pathlib import Path
from statistics import geometric_mean, median
from tempfile import TemporaryDirectory

from tilepick.client import Dispatcher
from tilepick.dispatcher.intervals import tuned_ranges
from tilepick.kernels.runtimes import local_devices

LLAMA = ((6144, 4096), (4096, 4096), (28672, 4096), (4096, 14336))
ROUNDS = 9
ROTATED_BYTES = 150 << 20


def tilepick(options, *arguments, **environment):
    """The seconds that it took."""
    started = time.monotonic()
    command = [*shlex.split(options.command), *map(str, arguments)]
    subprocess.run(command, env=os.environ | environment, stdout=subprocess.DEVNULL, check=True)
    return time.monotonic() - started


def tune(options, name, shapes, *more, **environment):
    place = "--db", f"sqlite:///{options.folder}/{name}.db", "--device", options.device.name
    seconds = tilepick(options, "tune", *(f"--gemm={shape}" for shape in shapes), *place, *more, **environment)
    tilepick(options, "snapshots", "save", options.folder / f"{name}.snapshot", *place, TILEPICK_REFIT="0")
    dispatcher = Dispatcher.load(options.folder / f"{name}.snapshot")
    timed = [len(each.axes["m"]) for each in tuned_ranges(dispatcher.snapshot, dispatcher.device)]
    print(f"{name}: {len(shapes)} in {seconds:.1f} s" + (f"; sizes timed: {timed}" if timed else ""), flush=True)
    return dispatcher


def ranges_of(options, layers):
    return [f"1..{options.most}x{n}x{k}" for n, k in layers]


def cold(options):
    os.environ["TILEPICK_CACHE"] = str(options.folder / "cache")  # which the later parts go on with
    tune(options, "cold", ranges_of(options, LLAMA))


def bundle(options):
    folder = options.folder / "bundle"
    place = "--db", f"sqlite:///{options.folder}/bundle.db"
    tilepick(options, "build", "--gemm=16x4096x4096", "--target", options.device.arch, "--out", folder, *place)
    tune(options, "bundle", ranges_of(options, LLAMA), "--bundle", folder, TILEPICK_CACHE=str(options.folder / "empty"))


def quality(options):
    import torch
    from torch_timing import captured

    import tilepick.client.torch as tp

    chance, where = random.Random(options.seed), "cpu" if options.device.target.platform == "host" else "cuda"
    widths = range(options.most // 8, options.most * 3 // 2, max(options.most // 32, 8))
    layers = [(chance.choice(widths), chance.choice(widths)) for _ in range(options.layers)]
    # Half as prompts are, and half as batches of decoded tokens.
    draws = {"even": lambda: chance.randint(1, options.most), "log": lambda: round(options.most ** chance.random())}
    cases = [(kind, draw(), *each) for each in layers for kind, draw in draws.items() for _ in range(options.sizes)]
    ranged = tune(options, "ranged", ranges_of(options, layers))
    exact = tune(options, "exact", [f"{m}x{n}x{k}" for _, m, n, k in cases])

    def time_us(graph):
        if where == "cpu":
            started = time.perf_counter()
            graph()
            return 1e6 * (time.perf_counter() - started)
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        graph()  # so that the timed one is queued before the GPU is idle
        start.record()
        graph()
        end.record()
        end.synchronize()
        return 1000 * start.elapsed_time(end)

    found = {kind: [] for kind in draws}
    for kind, m, n, k in cases:
        count = min(-(-ROTATED_BYTES // (2 * n * k)), 16)
        weights = [torch.rand(n, k, device=where, dtype=torch.bfloat16) - 0.5 for _ in range(count)]
        x, graphs = torch.rand(m, k, device=where, dtype=torch.bfloat16) - 0.5, []
        for dispatcher in (None, ranged, exact):
            tp.use(*filter(None, [dispatcher]))
            linear = tp.linear if dispatcher else torch.nn.functional.linear
            graphs.append(captured(lambda linear=linear, x=x, weights=weights: [linear(x, w) for w in weights][-1]))
        for _, output in graphs[1:]:
            assert (output - graphs[0][1]).float().norm() < 0.01 * graphs[0][1].float().norm()
        samples = [[] for _ in graphs]
        for turn in range(ROUNDS):
            time.sleep(0.01)  # short bursts, as in the profiler: a GPU at its power limit has an unsteady clock
            for at in range(turn, turn + len(graphs)):
                samples[at % len(graphs)].append(time_us(graphs[at % len(graphs)][0]) / count)
        theirs_us, ranged_us, exact_us = map(median, samples)
        found[kind].append((exact_us / ranged_us, theirs_us / ranged_us, theirs_us / exact_us))
        answers = [each.gemm(m, n, k) for each in (ranged, exact)]
        names = "; ".join(f"{answer.source} {answer.instance.name}" for answer in answers)
        print(
            f"{m}x{n}x{k}: PyTorch {theirs_us:.1f}, range {ranged_us:.1f}, exact {exact_us:.1f} us; {names}", flush=True
        )
    for kind, rows in found.items():
        of_exact, gains, exact_gains = zip(*rows, strict=True)
        print(
            f"{len(rows)} {kind} sizes: {geometric_mean(of_exact):.2%} of exact tuning; {geometric_mean(gains):.3f}x "
            f"PyTorch, at worst {min(gains):.3f}x; exact {geometric_mean(exact_gains):.3f}x, {min(exact_gains):.3f}x"
        )


def generate(options):
    import torch
    from transformers import LlamaConfig, LlamaForCausalLM

    import tilepick.client.torch as tp

    os.environ["TILEPICK_DB"] = f"sqlite:///{options.folder}/generate.db"
    where = "cpu" if options.device.target.platform == "host" else "cuda"
    sizes = {"hidden_size": 128, "intermediate_size": 256, "num_attention_heads": 2, "num_key_value_heads": 1}
    model = LlamaForCausalLM(LlamaConfig(vocab_size=512, num_hidden_layers=1, **sizes)).to(where, torch.bfloat16).eval()

    def run(lengths):
        for length in lengths:
            prompt = torch.randint(3, 512, (1, length), device=where)
            model.generate(prompt, attention_mask=torch.ones_like(prompt), max_new_tokens=6, do_sample=False)

    with tp.tuning(model):
        run([9, 22])
    run(random.Random(options.seed).sample(range(23, 120), 12))
    report = tp.report()
    calls = Counter()
    for row in report.rows:
        calls[str(row.what).partition(":")[0], row.reason or "launched"] += row.calls
    for (op, outcome), count in sorted(calls.items()):
        print(f"{count:5} calls of {op}: {outcome}")


def main():
    parts = {part.__name__: part for part in (cold, bundle, quality, generate)}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("parts", nargs="+", choices=parts)
    parser.add_argument("--device", type=lambda name: local_devices(name)[0].device, default="gpu")
    parser.add_argument("--command", default=shlex.join([sys.executable, "-m", "tilepick.cli.main"]))
    parser.add_argument("--most", type=int, default=8192, help="the largest M")
    parser.add_argument("--layers", type=int, default=3)
    parser.add_argument("--sizes", type=int, default=8, help="of each kind, for each layer")
    parser.add_argument("--seed", type=int, default=int(time.time()))
    parser.add_argument("--keep", type=Path, help="a folder for the databases")
    options = parser.parse_args()
    print(f"{options.device.name}, seed {options.seed}", flush=True)
    with TemporaryDirectory() as folder:
        options.folder = options.keep or Path(folder)
        for name in options.parts:
            parts[name](options)


if __name__ == "__main__":
    main()
