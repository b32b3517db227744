"""Whole models in PyTorch: record, tune, switch, compare the outputs, and time beside the unchanged model.

python benchmarks/torch_end_to_end.py [decode-8 prefill-2048 resnet-32 ...]
python benchmarks/torch_end_to_end.py --device cpu --small --match 16x64     # checks the script, with no GPU
"""

import argparse
import copy
import re
import time
import traceback
from collections import Counter
from functools import cache, partial
from pathlib import Path
from statistics import median

import torch
from torch.nn import functional
from torch_models import Llama, LlamaShape, ResNet

import tilepick.client.torch as tp
from tilepick.client import Dispatcher
from tilepick.dispatcher.results import Results
from tilepick.dispatcher.snapshot import Snapshot
from tilepick.kernels.cache import CodeCache
from tilepick.kernels.errors import TilepickError
from tilepick.kernels.runtimes import local_devices
from tilepick.kernels.support import support
from tilepick.kernels.targets import find_target
from tilepick.profiler.providers.own import KernelCandidate, OwnProvider
from tilepick.profiler.providers.pytorch import VendorProvider
from tilepick.profiler.tuner import Tuner

TARGETS = {"decode": 1.15, "prefill": 1.05, "resnet": 1.5}
CASES = ("decode-1", "decode-8", "decode-32", "prefill-512", "prefill-2048", "resnet-32")
ROUNDS = 7


def parse_options():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("cases", nargs="*", default=CASES, help="decode-BATCH, prefill-TOKENS or resnet-BATCH")
    parser.add_argument("--device", default="gpu", choices=("gpu", "cpu"))
    parser.add_argument("--layers", type=int, default=4)
    parser.add_argument("--context", type=int, default=1024, help="keys in decode")
    parser.add_argument("--small", action="store_true", help="toy sizes")
    parser.add_argument("--match", default="", help="a regular expression for the instances' names")
    parser.add_argument("--build-only", metavar="TARGET", help="fill the cache, with no device")
    parser.add_argument("--cached-only", action="store_true", help="skip what is not compiled yet")
    parser.add_argument("--budget", type=float, default=float("inf"), help="seconds of tuning; PyTorch gets the rest")
    parser.add_argument("--compiled", action="store_true", help="also time both models under torch.compile")
    parser.add_argument("--save", type=Path, help="a file for the snapshot")
    return parser.parse_args()


class Models:
    def __init__(self, options, device):
        self.options = options
        self.device = device
        self.llama, self.resnet = cache(self._llama), cache(self._resnet)

    def _llama(self):
        shape = LlamaShape(1, 256, 512, 4, 2, 64) if self.options.small else LlamaShape(self.options.layers)
        with torch.device(self.device):
            return Llama(shape).bfloat16().eval()

    def _resnet(self):
        with torch.device(self.device):
            model = ResNet((2,), 16) if self.options.small else ResNet()
        return model.to(dtype=torch.float16, memory_format=torch.channels_last).eval()

    def case(self, name):
        """The model and its arguments."""
        kind, size = name.split("-")[0], int(name.split("-")[1])
        if kind == "resnet":
            return self.resnet(), self.resnet().inputs(size, 32 if self.options.small else 224)
        sizes = {"decode": (size, 1, self.options.context), "prefill": (1, size, size)}[kind]
        return self.llama(), self.llama().inputs(*sizes)


class Matching(OwnProvider):
    def __init__(self, options):
        self.options = options

    def kernels(self, problem, target):
        return [k for k in problem.kernels(target) if re.search(self.options.match, k.name) and k.supports(problem)]

    def candidates(self, problem, site):
        kernels = self.kernels(problem, site.local.device.target)
        return [KernelCandidate(k) for k in kernels if not self.options.cached_only or site.cache.find(k.program)]


def record(models, name):
    model, inputs = models.case(name)
    with tp.record(model) as calls:
        model(*inputs)
    return calls


def build(options):
    target, models, start = find_target(options.build_only), Models(options, "meta"), time.monotonic()
    problems = [problem for name in options.cases for problem in record(models, name)]
    programs = [support(target).program, *(problem.reference(target).program for problem in problems)]
    programs += [kernel.program for problem in problems for kernel in Matching(options).kernels(problem, target)]
    print(f"{len({program.id for program in programs})} programs", flush=True)
    failures = [code for _, code in CodeCache().build(programs) if isinstance(code, Exception)]
    print(f"{len(failures)} failed, {time.monotonic() - start:.1f} s", *(str(each)[:500] for each in failures[:2]))


def tune(options, local, problems):
    start, snapshot = time.monotonic(), Snapshot()
    with Tuner(local, CodeCache(), [Matching(options), VendorProvider()], probe_all=False) as tuner:
        for problem in problems:
            if time.monotonic() - start > options.budget:
                break
            try:
                results = [result for group in tuner.tune(problem, snapshot) for result in group]
            except TilepickError as error:
                print(f"NOT TUNED {problem}: {error}", flush=True)
                continue
            for result in results:
                if result.outcome not in ("ok", "unsupported"):
                    print(f"{result.outcome.upper()} {result.instance.name} on {result.problem}: {result.detail[:200]}")
            snapshot = snapshot.with_results(Results.of(enumerate(results, snapshot.count + 1)))
    print(f"tuning {len(problems)} problems took {time.monotonic() - start:.1f} s", flush=True)
    return snapshot


def seconds(work, repeats, wait=True):
    """A call's wall time. Without `wait` it is the host's share, as long as the GPU's queue has room."""
    synchronize = torch.cuda.synchronize if torch.cuda.is_initialized() else lambda: None
    synchronize()
    start = time.perf_counter()
    for _ in range(repeats):
        work()
    if wait:
        synchronize()
    return (time.perf_counter() - start) / repeats


def race(works, repeats=None, wait=True):
    """Median microseconds, the rounds interleaved. By default a round of each lasts about 20 ms."""
    warm_s = min(seconds(work, 2) for work in works)
    repeats = repeats or max(1, int(0.02 / warm_s))
    rounds = [[seconds(work, repeats, wait) for work in works] for _ in range(ROUNDS)]
    return [1e6 * median(times) for times in zip(*rounds, strict=True)]


def captured(model, inputs):
    """Its replay, and the output that a replay fills. The CPU has no graphs."""
    output = model(*inputs)
    if not output.is_cuda:
        return partial(model, *inputs), output
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        output = model(*inputs)
    output.fill_(float("nan"))
    graph.replay()
    return graph.replay, output


def widened(value):
    return value.float() if torch.is_tensor(value) else [widened(each) for each in value]


def compare(name, models, calls, dispatcher):
    model, inputs = models.case(name)
    with torch.backends.cudnn.flags(enabled=True, benchmark=False, allow_tf32=False):
        exact = copy.deepcopy(model).float()(*widened(inputs))
    switched = tp.switch(copy.deepcopy(model))
    graphs = [captured(model, inputs)]
    # The same fusions on PyTorch's best kernels, to tell what the switch gains from what our kernels gain.
    for each in (Dispatcher(dispatcher.snapshot, dispatcher.device, library="vendor"), dispatcher):
        tp.use(each)
        graphs.append(captured(switched, inputs))
    if models.options.compiled:
        torch.compiler.reset()
        graphs += [captured(torch.compile(each, dynamic=False), inputs) for each in (model, switched)]
    plain_us, vendor_us, ours_us, *compiled_us = race([replay for replay, _ in graphs])
    eager_plain_us, eager_us = race([partial(model, *inputs), partial(switched, *inputs)])
    outputs = [graphs[0][1], graphs[2][1], graphs[-1][1], switched(*inputs)]
    plain_error, *errors = (float((output.float() - exact).norm() / exact.norm()) for output in outputs)
    right = all(error < 2 * plain_error for error in errors)
    target, gain, eager_gain = TARGETS[name.split("-")[0]], plain_us / ours_us, eager_plain_us / eager_us
    print(f"{name}: error against fp32 {max(errors):.2e}, unchanged {plain_error:.2e}: {'ok' if right else 'WRONG'}")
    print(f"  replay {plain_us:8.1f} -> {ours_us:8.1f} us {gain:.3f}x, target {target}x{' MISS' * (gain < target)}")
    print(f"         switched, on PyTorch's kernels only: {vendor_us:.1f} us {plain_us / vendor_us:.3f}x")
    for label, time_us in zip(("unchanged", "switched"), compiled_us, strict=False):
        print(f"         {label}, under torch.compile: {time_us:.1f} us {plain_us / time_us:.3f}x")
    print(
        f"  eager  {eager_plain_us:8.1f} -> {eager_us:8.1f} us {eager_gain:.3f}x, target 1x{' MISS' * (eager_gain < 1)}"
    )
    layers_us = sum(count * dispatcher.select(problem).time_us for problem, count in calls.items())
    print(f"  the problems, as timed in tuning, sum to {layers_us:.1f} us; PyTorch's other operators take the rest")
    for problem, count in calls.items():
        answer = dispatcher.select(problem)
        winner = answer.kernel.configuration if answer.kernel else answer.instance.name
        vendor_time_us = answer.evidence.get("vendor_time_us", float("nan"))
        timing = f"{answer.time_us:7.1f} us, vendor {vendor_time_us:7.1f} {winner}"
        print(f"    {count:2} x {timing if answer.source == 'measured' else 'untuned'} {problem}", flush=True)
    return right


def host_times(device, problems, dispatcher):
    """Of one small GEMM for each family that won any, and of a call that goes to PyTorch."""
    tp.use(dispatcher)
    plain = [p for p in problems if p.op == "gemm" and p.epilogue in ("", "bias")]
    answers = sorted(map(dispatcher.select, plain), key=lambda answer: -answer.time_us)
    chosen = {a.kernel.family: a.problem for a in answers if a.source == "measured" and a.kernel}
    for label, problem in (chosen | {"PyTorch": plain[0].replace(m=3, n=256)}).items():
        dtype = torch.float16 if problem.dtype == "fp16" else torch.bfloat16
        layer = torch.nn.Linear(problem.k, problem.n, bool(problem.epilogue), device, dtype)
        # Operands alternate, as in a model, so that neither side finds its pointers unchanged.
        pairs = [(torch.randn(problem.m, problem.k, device=device, dtype=dtype), layer.weight.clone()) for _ in "12"]

        def calls(function, pairs=pairs, bias=layer.bias):
            return [function(x, weight, bias) for x, weight in pairs]

        theirs_us, ours_us = race([partial(calls, functional.linear), partial(calls, tp.linear)], 100, wait=False)
        print(f"host time of a call, {label}: {ours_us / 2:.1f} us, F.linear {theirs_us / 2:.1f} us ({problem})")


def attempt(work, *arguments):
    try:
        return work(*arguments) is not False
    except Exception:
        traceback.print_exc()
        return False


@torch.no_grad()
def main():
    options = parse_options()
    if options.build_only:
        return build(options)
    torch.manual_seed(0)
    torch.backends.cudnn.benchmark = True
    local, device = local_devices(options.device)[0], "cuda" if options.device == "gpu" else "cpu"
    models = Models(options, device)
    workloads = {name: record(models, name) for name in options.cases}
    problems = list(sum(workloads.values(), Counter()))
    dispatcher = Dispatcher(tune(options, local, problems), local.device)
    if options.save:
        dispatcher.save(options.save)
    print(f"{local.device.name}, torch {torch.__version__}, {options.layers} layers, {options.context} keys in decode")
    passed = [attempt(host_times, device, problems, dispatcher)]
    passed += [attempt(compare, name, models, calls, dispatcher) for name, calls in workloads.items()]
    return int(not all(passed))


if __name__ == "__main__":
    raise SystemExit(main())
