"""Each PyTorch operator beside PyTorch's own call, on small and large drawn sizes; and how `switch` scales.

python benchmarks/torch_operators.py [--seed N]
python benchmarks/torch_operators.py --device cpu --shrink 64     # checks the script, with no GPU
"""

import argparse
import random
import time
import tracemalloc
from functools import partial

import torch
from torch.nn import functional
from torch_end_to_end import captured, race, tune
from torch_models import Llama, LlamaShape, rotate

import tilepick.client.torch as tp
from tilepick.client import Dispatcher
from tilepick.dispatcher.snapshot import Snapshot
from tilepick.kernels.runtimes import local_devices

# Multiples of the rows, images or tokens.
SCALES = {"small": 1, "usual": 64, "ten times": 640}


def cases(draw, device, scale):
    """By name: our function, PyTorch's, and their arguments."""
    tensor = partial(torch.randn, device=device, dtype=torch.bfloat16)
    rows, (n, k) = scale * draw.randint(5, 24), (128 * draw.randint(6, 40) for _ in "nk")
    yield "linear", tp.linear, functional.linear, (tensor(rows, k), tensor(n, k), tensor(n))

    ends = torch.arange(1, 9, device=device, dtype=torch.int32) * rows
    yield "grouped_mm", tp.grouped_mm, torch._grouped_mm, (tensor(8 * rows, k), tensor(8, n, k).mT, ends)

    side, (c, filters) = draw.randint(12, 40), (32 * draw.randint(2, 8) for _ in "ck")
    image, weight = (tensor(count, size, size, c).movedim(3, 1) for count, size in ((scale, side), (filters, 3)))
    yield "conv", tp.conv, functional.conv2d, (image, weight, tensor(filters), 1, 1)

    tokens, heads = draw.randint(60, 400), 4 * draw.randint(2, 8)
    q, keys, values = (tensor(max(scale // 8, 1), tokens, count, 128).transpose(1, 2) for count in (heads, 4, 4))
    attend = (tp.scaled_dot_product_attention, functional.scaled_dot_product_attention)
    yield "attention", *(partial(each, is_causal=True, enable_gqa=True) for each in attend), (q, keys, values)
    yield "rotary", tp.rotary, rotate, (q, tensor(tokens, 128), tensor(tokens, 128))


def operators(options):
    local, device = local_devices(options.device)[0], "cuda" if options.device == "gpu" else "cpu"
    print(f"{local.device.name}, microseconds, ours and PyTorch's; untuned calls go to PyTorch")
    for label, scale in SCALES.items():
        drawn = list(cases(random.Random(options.seed), device, max(scale // options.shrink, 1)))
        with tp.record() as calls:
            for _, ours, _, arguments in drawn:
                ours(*arguments)
        tuned = Dispatcher(tune(options, local, list(calls)), local.device)
        for (name, *functions, arguments), problem in zip(drawn, calls, strict=True):
            works = [partial(function, *arguments) for function in functions]
            tp.use(Dispatcher(Snapshot(), local.device))
            untuned_us = race(works, 50, wait=False)
            tp.use(tuned)
            start = time.perf_counter()
            got, first_ms = works[0](), 1e3 * (time.perf_counter() - start)
            torch.testing.assert_close(got, expected := works[1](), rtol=0, atol=0.02 * expected.abs().max().item())
            # Several calls a graph, or a small one's time would be that of the replay.
            graphs = [captured(lambda work=work: [work() for _ in range(8)][-1], ())[0] for work in works]
            times_us = {"eager": race(works), "replay": [each / 8 for each in race(graphs)]}
            times_us |= {"host": race(works, 50, wait=False), "untuned host": untuned_us}
            figures = "  ".join(f"{kind} {ours:8.1f} {theirs:8.1f}" for kind, (ours, theirs) in times_us.items())
            answer = tuned.select(problem)
            print(f"{label:9} {name:10} {figures}  first {first_ms:.0f} ms  {answer.instance.library} {problem}")


def switching():
    """On the meta device, so that only our own work and memory count."""
    for layers in (1, 32, 320):
        with torch.device("meta"):
            model = Llama(LlamaShape(layers)).bfloat16()
            inputs = model.inputs(8, 1, 1024)
        tracemalloc.start()
        tp.restore(tp.switch(model))
        peak_bytes = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        marks = [time.perf_counter()]
        with tp.record(model):
            model(*inputs)
        for step in (lambda model: model, tp.switch, tp.restore):
            step(model)
            marks.append(time.perf_counter())
        steps = zip(("record", "switch", "restore"), marks, marks[1:], strict=False)
        figures = ", ".join(f"{name} {1e3 * (end - start):.0f} ms" for name, start, end in steps)
        print(f"{layers:3} layers: {figures}; switching allocates {peak_bytes / 1e6:.1f} MB")


@torch.no_grad()
def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--device", default="gpu", choices=("gpu", "cpu"))
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--shrink", type=int, default=1, help="divides the larger sizes")
    parser.set_defaults(match="", cached_only=False, budget=float("inf"))
    torch.backends.cudnn.benchmark = True
    switching()
    operators(parser.parse_args())


if __name__ == "__main__":
    main()
