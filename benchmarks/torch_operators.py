"""Each PyTorch operator beside PyTorch's own call, on small and large drawn sizes; and the cost of going back to it.

python benchmarks/torch_operators.py [--seed N]
python benchmarks/torch_operators.py --device cpu --shrink 64     # checks the script, with no GPU
"""

import argparse
import copy
import random
import time
from functools import partial

import torch
from torch import nn
from torch.nn import functional
from torch_timing import captured, race, seconds, tune
from transformers.pytorch_utils import Conv1D

import tilepick.client.torch as tp
from tilepick.client import Dispatcher
from tilepick.client.torch.rotary import ROTARY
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
    yield "rotary", tp.rotary, ROTARY.pytorch, (q, tensor(tokens, 128), tensor(tokens, 128))


def operators(options):
    local, device = local_devices(options.device)[0], "cuda" if options.device == "gpu" else "cpu"
    print(f"{local.device.name}, microseconds, ours and PyTorch's; untuned calls go to PyTorch")
    for label, scale in SCALES.items():
        drawn = list(cases(random.Random(options.seed), device, max(scale // options.shrink, 1)))
        with tp.record() as calls:
            for _, ours, _, arguments in drawn:
                ours(*arguments)
        tuned = Dispatcher(tune(local, list(calls)), local.device)
        for (name, *functions, arguments), problem in zip(drawn, calls, strict=True):
            works = [partial(function, *arguments) for function in functions]
            tp.use(Dispatcher(Snapshot(), local.device))
            untuned_us = race(works, 50, wait=False)
            tp.use(tuned)
            start = time.perf_counter()
            got, first_ms = works[0](), 1e3 * (time.perf_counter() - start)
            torch.testing.assert_close(got, expected := works[1](), rtol=0, atol=0.02 * expected.abs().max().item())
            # Several calls a graph, or a small one's time would be that of the replay.
            graphs = [captured(lambda work=work: [work() for _ in range(8)][-1])[0] for work in works]
            times_us = {"eager": race(works), "replay": [each / 8 for each in race(graphs)]}
            times_us |= {"host": race(works, 50, wait=False), "untuned host": untuned_us}
            figures = "  ".join(f"{kind} {ours:8.1f} {theirs:8.1f}" for kind, (ours, theirs) in times_us.items())
            answer = tuned.select(problem)
            print(f"{label:9} {name:10} {figures}  first {first_ms:.0f} ms  {answer.instance.library} {problem}")


def way_back():
    """The host time that a call pays for going back to PyTorch. The layers are tiny, so that nothing else shows."""
    tp.use(Dispatcher(Snapshot(), "cpu"))
    layers = {"nn.Linear": (nn.Linear(8, 8), (1, 8)), "nn.Conv2d": (nn.Conv2d(2, 2, 1), (1, 2, 2, 2))}
    layers["GPT-2's Conv1D"] = (Conv1D(8, 8), (1, 8))
    pairs = {
        f"a switched {name}": [partial(each, torch.randn(shape)) for each in (tp.switch(copy.deepcopy(layer)), layer)]
        for name, (layer, shape) in layers.items()
    }
    operands = torch.randn(1, 8), torch.randn(8, 8)
    pairs["tp.linear"] = [partial(function, *operands) for function in (tp.linear, functional.linear)]
    for name, works in pairs.items():
        rounds = [[seconds(work, 300) for work in works] for _ in range(100)]
        ours_us, theirs_us = (1e6 * min(times) for times in zip(*rounds, strict=True))
        print(f"{name}, untuned: {ours_us - theirs_us:+.1f} us over PyTorch's {theirs_us:.1f}")


@torch.no_grad()
def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--device", default="gpu", choices=("gpu", "cpu"))
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--shrink", type=int, default=1, help="divides the larger sizes")
    parser.add_argument("--way-back", action="store_true", help="only that, which needs no GPU")
    torch.backends.cudnn.benchmark = True
    options = parser.parse_args()
    way_back()
    if not options.way_back:
        operators(options)


if __name__ == "__main__":
    main()
