"""A mixture-of-experts layer's kernels against its reference, and the sort against NumPy's."""

from dataclasses import dataclass

import numpy as np
import pytest

from rigs.checking import DEVICES, assert_right, runtime
from rigs.numpy_moe import route
from rigs.simulator import AMD_TARGETS, assert_simulated, simulator
from tilepick.kernels.arrays import to_bytes
from tilepick.kernels.kernel import Kernel
from tilepick.kernels.ops.moe import Moe
from tilepick.kernels.ops.moe.shared_steps import HEADERS, SharedSteps
from tilepick.kernels.ops.moe.workspace import lay_out, workspace_bytes
from tilepick.kernels.targets import TARGETS
from tilepick.profiler.checkup import cover
from tilepick.profiler.memory import Memory
from tilepick.profiler.providers.own import KernelCandidate

EXAMPLES = Moe.examples()


def ways(kernel):
    return {(kernel.family, name, value) for name, value in kernel.traits.items() if isinstance(value, str | bool)}


def smallest_first(problem, target):
    return sorted(problem.kernels(target), key=lambda kernel: kernel.block_m * kernel.block_n)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(
    "example", [EXAMPLES[0], *(pytest.param(each, marks=pytest.mark.slow) for each in EXAMPLES[1:])], ids=str
)
def test_each_kind_of_instance_passes_its_probes(device, example):
    on = runtime(device)
    kernels = cover(smallest_first(example, on.target), ways)
    probes = [probe for probe in example.probes() if any(kernel.supports(probe) for kernel in kernels)]
    assert {name for probe in probes for name in assert_right(probe, kernels, on)} == {each.name for each in kernels}


@pytest.mark.slow
@pytest.mark.sampled(3)
@pytest.mark.parametrize("arch", [*AMD_TARGETS, "sm89"])
@pytest.mark.parametrize("example", EXAMPLES, ids=lambda example: example.weight_dtype + example.w_format)
def test_each_kind_of_instance_in_the_simulator(arch, example):
    problem = example.replace(tokens=19, hidden=192, intermediate=64 + 2 * example.width_multiple)
    for kernel in cover(smallest_first(example, TARGETS[arch]), ways):
        whole_blocks = problem.replace(hidden=256, intermediate=128)
        assert_simulated(arch, problem if kernel.supports(problem) else whole_blocks, [kernel])


FRAGMENTS = [each.replace(w_format="fragments") for each in EXAMPLES if each.weight_dtype in ("uint4", "fp4")]


@pytest.mark.slow
@pytest.mark.sampled(2)
@pytest.mark.parametrize("example", [*EXAMPLES[:2], *FRAGMENTS], ids=lambda example: example.weight_dtype)
def test_hoppers_instances_in_the_simulator(example):
    """It has no stores by TMA. 4-bit fragments are also the only way to the streaming family's tensor cores."""
    problem = example.replace(tokens=19, hidden=384)
    kernels = [each for each in smallest_first(example, TARGETS["sm90"]) if "async" not in each.name]
    kernels = [each for each in kernels if each.family != "tiled"]
    assert_simulated("sm90", problem, cover(kernels, lambda kernel: {(kernel.family, kernel.traits.get("store"))}))


@pytest.mark.parametrize("device", [pytest.param("cpu", marks=pytest.mark.slow), DEVICES[1]])
def test_fragments_pass_their_probes(device):
    on, example = runtime(device), FRAGMENTS[-1]
    assert_right(example.probes()[2], cover(smallest_first(example, on.target), ways), on)


@dataclass(frozen=True, kw_only=True)
class Sort(Kernel):
    family = "sort"
    shared: SharedSteps

    def headers(self):
        return HEADERS[:1]

    def members(self):
        return self.shared.members()

    def steps(self, problem, device):
        return self.shared.sort(problem, lay_out(self.shared.arrays(problem)))


def sort_on(on, problem, shared, seed):
    """What the sort writes, as int32, and the routing tensors."""
    sizes, tensors = shared.arrays(problem), [tensor for tensor in problem.tensors() if tensor.contents]
    with Memory(on) as memory:
        addresses = {tensor.name: memory.allocate(tensor.span_bytes) for tensor in tensors}
        addresses["workspace"] = memory.allocate(workspace_bytes(sizes))
        for tensor in tensors:
            on.write(addresses[tensor.name], to_bytes(tensor.contents(seed), tensor.dtype))
        KernelCandidate(Sort(target=on.target, spec=problem.specialisation, shared=shared)).run(on, problem, addresses)
        data = on.read(addresses["workspace"], workspace_bytes(sizes))
    arrays = {
        name: np.frombuffer(data, np.int32, sizes[name] // 4, at.offset_bytes) for name, at in lay_out(sizes).items()
    }
    return arrays, {t.name: t.contents(seed).astype(np.float32).astype(float).reshape(t.shape) for t in tensors}


SORTED = {
    "given": {"tokens": 200, "experts": 90, "top_k": 6, "routing": "given", "local_experts": 70},
    "widest": {"tokens": 11, "experts": 1024, "top_k": 32, "renormalise": False},
    "grouped": {"tokens": 41, "experts": 256, "top_k": 8, "routing": "sigmoid", "routing_bias": True}
    | {"groups": 8, "top_groups": 4},
}


@pytest.mark.parametrize(
    "device",
    [*DEVICES, "gfx942", pytest.param("gfx1201", marks=pytest.mark.slow), pytest.param("sm80", marks=pytest.mark.slow)],
)
@pytest.mark.parametrize("one_block", [True, False])
@pytest.mark.parametrize("case", SORTED)
def test_the_sort_is_stable_and_its_tiles_cover_the_rows(device, one_block, case):
    on = simulator(device) if device in TARGETS else runtime(device)
    problem = Moe(**SORTED[case], hidden=8, intermediate=8, dtype="bf16")
    shared = SharedSteps(problem.specialisation, on.target, 16, one_block)
    for seed in (1, 2, 3):
        got, operands = sort_on(on, problem, shared, seed)
        ids, weights = (each.ravel() for each in route(problem, operands))
        order = np.argsort(ids, kind="stable")[(ids < 0).sum() :]
        starts = np.cumsum([0, *np.bincount(ids[order], minlength=problem.local)])
        tiles = [
            [expert, first, min(starts[expert + 1] - first, 16)]
            for expert in range(problem.local)
            for first in range(starts[expert], starts[expert + 1], 16)
        ]
        assert got["pair_experts"].tolist() == ids.tolist()
        np.testing.assert_allclose(got["pair_weights"].view(np.float32)[order], weights[order], rtol=1e-5)
        assert got["pair_rows"][order].tolist() == list(range(len(order))) and (got["pair_rows"][ids < 0] == -1).all()
        assert got["row_tokens"][: len(order)].tolist() == (order // problem.top_k).tolist()
        assert got["expert_rows"].tolist() == starts.tolist()
        assert got["row_tiles"].reshape(-1, 4)[: got["row_tile_count"][0], :3].tolist() == tiles


@pytest.mark.parametrize("case", ["widest", "grouped"])
def test_logits_that_are_not_numbers_still_choose_distinct_experts(case, monkeypatch):
    """Engines leave anything in the tokens that pad a batch. The simulator raises at any access out of bounds."""
    on, problem = simulator("gfx942"), Moe(**SORTED[case], hidden=8, intermediate=8, dtype="bf16")
    odd = np.random.default_rng(0).choice([np.nan, -np.nan, np.inf, -np.inf], (problem.tokens, 4))
    monkeypatch.setattr("tilepick.kernels.ops.moe.loads.logits", lambda *_: odd.repeat(problem.experts // 4, 1))
    got, _ = sort_on(on, problem, SharedSteps(problem.specialisation, on.target, 16, True), 0)
    ids = got["pair_experts"].reshape(problem.tokens, -1)
    assert ids.min() >= 0 and all(len(set(token)) == problem.top_k for token in ids)
