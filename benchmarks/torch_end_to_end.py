"""Whole models under torch.compile: our back end beside plain Inductor and max-autotune, all under graph replay.

python benchmarks/torch_end_to_end.py [decode prefill bert vit resnet moe train] [--peer]
python benchmarks/torch_end_to_end.py vit --shortlist 8 --build-only sm90-132-h100   # fills the cache, with no GPU
python benchmarks/torch_end_to_end.py vit --shortlist 8                              # then compiles no kernel of ours
python benchmarks/torch_end_to_end.py vit --shortlist 1 --device cpu --small         # checks the script
"""

import argparse
import copy
import time
import traceback
from pathlib import Path
from unittest import mock

import torch
from torch.utils._pytree import tree_map, tree_map_only
from torch_models import KINDS, build
from torch_timing import captured, race, tune

import tilepick.client.torch as tp
from tilepick.client import Dispatcher
from tilepick.client.torch.tuning import surveying, tune_in_rounds
from tilepick.dispatcher.selection import Constraints, NoInstance, select
from tilepick.dispatcher.snapshot import Snapshot
from tilepick.kernels.cache import CodeCache
from tilepick.kernels.device import parse_device
from tilepick.kernels.runtimes import local_devices
from tilepick.kernels.support import checking_programs
from tilepick.profiler.providers.own import KernelCandidate, OwnProvider


def parse_options():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("cases", nargs="*", default=KINDS, help="a kind, or KIND-SIZE; see torch_models.py")
    parser.add_argument("--device", default="gpu", choices=("gpu", "cpu"))
    parser.add_argument("--layers", type=int, default=4, help="of the decoders; the mixture has half as many")
    parser.add_argument("--context", type=int, default=1024, help="keys in decode")
    parser.add_argument("--small", action="store_true", help="toy sizes")
    parser.add_argument("--shortlist", type=int, help="tune only the cost model's best N instances of each problem")
    parser.add_argument("--build-only", metavar="DEVICE", help="compile the shortlists for a device that is not here")
    parser.add_argument("--peer", action="store_true", help="also max-autotune with freezing, which takes minutes")
    parser.add_argument("--snapshot", type=Path, help="a file whose results are kept, and to which new ones are added")
    return parser.parse_args()


class Shortlist(OwnProvider):
    def __init__(self, length):
        self.length = length

    def kernels(self, problem, device):
        try:
            best = select(Snapshot(), device, problem, Constraints(frozenset([self.library])), self.length)
        except NoInstance:
            return []
        return [each.kernel for each in (best, *best.alternatives)]

    def candidates(self, problem, site):
        return [KernelCandidate(kernel) for kernel in self.kernels(problem, site.local.device)]


def step_of(kind, module, inputs, **compile_options):
    """A call that does the work and returns a tensor to compare: the output, or a gradient of the first layer."""
    compiled = torch.compile(module, dynamic=False, **compile_options) if compile_options else module
    if not kind.trains:
        return torch.no_grad()(lambda: compiled(*inputs))
    parameters = list(module.parameters())
    # A rate of zero is as much work, and keeps the contenders' weights equal.
    optimizer = torch.optim.AdamW(parameters, lr=0, fused=True, capturable=parameters[0].is_cuda)

    def step():
        optimizer.zero_grad()
        torch.nn.functional.softplus(compiled(*inputs).float()).mean().backward()
        optimizer.step()
        return parameters[1].grad

    return step


def survey(step):
    with surveying(), tp.record() as calls:
        step()
    return calls


def build_only(options):
    """The models are traced on the CPU, and their graphs are not run."""
    device, shortlist, programs = parse_device(options.build_only), Shortlist(options.shortlist or 8), {}

    def skip(module, inputs):
        def empty(node):
            value = node.meta["val"] if node else None
            return torch.empty_strided(value.shape, value.stride(), dtype=value.dtype) if node else None

        return tree_map(empty, list(module.graph.output_node().args[0]))

    for case in options.cases:
        torch.compiler.reset()
        with mock.patch("tilepick.client.torch.compiling._interpret", skip), mock.patch("torch.optim.AdamW"):
            problems = survey(step_of(*build(case, options, "cpu"), backend=tp.backend))
        for problem in problems:
            kernels = shortlist.kernels(problem, device)
            print(f"{case}: {len(kernels)} instances for {problem}", flush=True)
            needed = [*checking_programs(problem, device.target), *(kernel.program for kernel in kernels)]
            programs |= {program.id: program for program in needed}
    start = time.monotonic()
    failures = [code for _, code in CodeCache().build(programs.values()) if isinstance(code, Exception)]
    print(f"{len(programs)} programs, {len(failures)} failed, {time.monotonic() - start:.0f} s", *failures[:2])
    return len(failures)


def relative_error(output, exact):
    return float((output.float() - exact).norm() / exact.norm())


def compare(case, options, local, snapshot):
    """Whether our outputs are right, and the snapshot with this case's results."""
    torch.compiler.reset()
    kind, module, inputs = build(case, options, "cuda" if options.device == "gpu" else "cpu")
    wide = tree_map_only(torch.Tensor, lambda x: x.float() if x.is_floating_point() else x, inputs)
    with torch.backends.cudnn.flags(enabled=True, benchmark=False, allow_tf32=False):
        exact = step_of(kind, copy.deepcopy(module).float(), wide)().clone()

    def add_results(problems):
        nonlocal snapshot
        new = [problem for problem in problems if not snapshot.records(local.device.name, problem.key)]
        snapshot = tune(local, new, snapshot, Shortlist(options.shortlist) if options.shortlist else None)
        return [Dispatcher(snapshot, local.device)]

    start = time.monotonic()
    tp.use()
    tune_in_rounds(survey(step_of(kind, copy.deepcopy(module), inputs, backend=tp.backend)), add_results)
    tuning_s = time.monotonic() - start

    contenders = {"tilepick": {"backend": tp.backend}, "torch.compile": {"backend": "inductor"}}
    if options.peer:
        contenders["max-autotune"] = {"mode": "max-autotune-no-cudagraphs"}
    steps, graphs, compile_s = {}, {}, {}
    for name, settings in contenders.items():
        start = time.monotonic()
        with torch._inductor.config.patch(freezing=name == "max-autotune" and not kind.trains):
            steps[name] = step_of(kind, copy.deepcopy(module), inputs, **settings)  # kept, as a graph keeps no weights
            graphs[name] = captured(steps[name])
        compile_s[name] = time.monotonic() - start
        if name == "tilepick":
            print(f"\n== {case}\n{tp.report()}\n", flush=True)
    errors = {name: relative_error(output, exact) for name, (_, output) in graphs.items()}
    times_us = dict(zip(graphs, race([replay for replay, _ in graphs.values()]), strict=True))

    for name, time_us in times_us.items():
        tuned = f", after {tuning_s:.0f} s of tuning" * (name == "tilepick")
        print(
            f"{case:10} {name:14} {time_us:9.1f} us {times_us['torch.compile'] / time_us:6.3f}x  "
            f"error {errors[name]:.1e}  compiled in {compile_s[name]:.0f} s{tuned}"
        )
    right, gain = errors["tilepick"] < 2 * errors["torch.compile"], times_us["torch.compile"] / times_us["tilepick"]
    print(
        f"{case:10} target {kind.target}x: {'met' if gain >= kind.target else 'MISS'}{', WRONG' * (not right)}",
        flush=True,
    )
    return right, snapshot


def main():
    options = parse_options()
    if options.build_only:
        return build_only(options)
    torch.backends.cudnn.benchmark = True
    local, failures = local_devices(options.device)[0], 0
    kept = options.snapshot and options.snapshot.exists()
    snapshot = Dispatcher.load(options.snapshot, local.device).snapshot if kept else Snapshot()
    print(f"{local.device.name}, torch {torch.__version__}, {vars(options)}")
    for case in options.cases:
        try:
            right, snapshot = compare(case, options, local, snapshot)
        except Exception:
            traceback.print_exc()
            right = False
        failures += not right
        if options.snapshot:
            Dispatcher(snapshot, local.device).save(options.snapshot)
    return failures


if __name__ == "__main__":
    raise SystemExit(main())
