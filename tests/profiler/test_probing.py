"""A candidate's probes are drawn from what it accepts, and reach what small or round sizes would hide."""

from collections import defaultdict
from math import prod
from types import SimpleNamespace

import numpy as np
import pytest

from rigs.checking import runtime
from rigs.contracts import AddAndQuantise
from rigs.numpy_candidates import Fussy, NumpyCandidate
from tilepick.kernels.device import Device
from tilepick.kernels.launch import grain
from tilepick.kernels.ops.attention import Attention
from tilepick.kernels.ops.gemm import Gemm
from tilepick.kernels.problem import operations
from tilepick.profiler.probe_sizes import bulk, more_ragged, without_strides
from tilepick.profiler.probing import Prober, draw_probes
from tilepick.profiler.providers.own import KernelCandidate
from tilepick.profiler.verify import Verdict, check
from tilepick.profiler.workbench import Workbench

PROBLEM = Gemm(m=16, n=64, k=256, dtype="fp32")
H100 = Device("sm90", 132)


class InProcess:
    """A supervisor with no child, whose operands are shared by the tests."""

    def __init__(self):
        self.bench = Workbench(runtime())
        self.local = SimpleNamespace(device=runtime().device)
        self.prepared = set()

    def verify(self, problem, candidate, rigour):
        self.bench.prepare(problem, rigour)
        self.prepared.add(problem.key)
        return self.bench.verify(problem.key, candidate, False, rigour)

    def keep(self, problems):
        spent = self.prepared - {problem.key for problem in problems}
        self.bench.release(spent)
        self.prepared -= spent


@pytest.fixture(scope="module")
def supervisor():
    supervisor = InProcess()
    yield supervisor
    supervisor.keep(())


def failure(supervisor, candidate, problem=PROBLEM):
    results = Prober(supervisor, problem).run(candidate)
    assert any(result.verdict.outcome != "unsupported" for result in results)
    return next((verdict.detail for _, verdict in results if verdict.outcome == "wrong"), None)


@pytest.mark.parametrize(
    ("takes", "late"),
    [
        ("batch == 1", False),
        ("batch == 1 and k % 8 == 0", False),
        ("batch == 1 and k % 8 == 0", True),
        ("batch == 1 and m <= 16", False),
        ("batch == 1 and n == 64", False),
    ],
)
def test_a_kernel_that_drops_the_end_of_k_is_caught_whatever_it_accepts(supervisor, takes, late):
    assert failure(supervisor, Fussy(takes=takes, late=late)) is None
    assert "elements wrong" in failure(supervisor, Fussy(takes=takes, late=late, fault="end_of_k"))


@pytest.mark.parametrize(
    ("fault", "detail"),
    [
        ("end_of_long_odd_k", "elements wrong"),
        ("end_of_m", "elements wrong"),
        ("end_of_n", "elements wrong"),
        ("second_tile", "1 of "),
        ("reads_the_next_row", "with infinities in a"),
    ],
)
def test_faults_that_only_some_sizes_or_values_show(supervisor, fault, detail):
    assert detail in failure(supervisor, Fussy(takes="batch == 1", fault=fault))


def test_a_kernel_that_gives_nan_at_extreme_scales_is_caught(supervisor):
    problem = PROBLEM.replace(dtype="fp8", scale_a="row", scale_b="row")
    small = "batch == 1 and m * n < 10_000"
    assert failure(supervisor, Fussy(takes=small), problem) is None
    assert "extreme scales" in failure(supervisor, Fussy(takes=small, fault="scales_in_fp16"), problem)


class PlainAttention(NumpyCandidate):
    op = "attention"

    def supports(self, problem):
        return problem.batch == problem.heads == 1 and problem.seq_q <= 64 and not problem.window

    def compute(self, problem, q, k, v):
        scores = q[0, :, 0] @ k[0, :, 0].T
        hidden = ~np.tri(problem.seq_q, problem.seq_kv, problem.seq_kv - problem.seq_q, bool) & problem.causal
        scores = np.where(hidden, self.mask, scores) * problem.softmax_scale
        weights = np.exp(scores - (scores.max(-1, keepdims=True) if self.subtracts_max else 0))
        return (weights @ v[0, :, 0] / weights.sum(-1, keepdims=True))[:, None]


def test_attentions_scale_is_tried_across_its_range(supervisor):
    problem = Attention(seq_q=16, seq_kv=16, heads=1, head_dim=128, dtype="bf16")
    assert failure(supervisor, PlainAttention(mask=-np.inf, subtracts_max=True), problem) is None
    assert "is nan" in failure(supervisor, PlainAttention(mask=-np.inf, subtracts_max=False), problem)
    assert "elements wrong" in failure(supervisor, PlainAttention(mask=-1e9, subtracts_max=True), problem)


@pytest.mark.parametrize(
    ("takes", "problem"),
    [
        ("k % 96 == 0 and n % 48 == 0", PROBLEM.replace(k=960, n=48)),
        ("m >= 512", PROBLEM.replace(m=4096)),
        ("k & (k - 1) == 0", PROBLEM),
        ("m == n", PROBLEM.replace(m=64)),
        ("1000 // (m - 67) is not None", PROBLEM),  # raises on one of the operation's probes
    ],
)
def test_unusual_limits_still_get_probes_of_other_sizes(takes, problem):
    candidate = Fussy(takes=takes)
    probes = [probe for probe, _ in draw_probes(problem, H100, candidate)]
    assert all(map(candidate.supports, probes))
    assert max(probe.k for probe in probes) > 1000 and any(probe.m > 512 and probe.m % 2 for probe in probes)
    assert not any(probe.fields.keys() & probe.implied for probe in probes)


def test_a_kernel_for_one_problem_is_probed_on_that():
    probes = draw_probes(PROBLEM, H100, Fussy(takes="(batch, m, n, k) == (1, 16, 64, 256)"))
    assert [probe for probe, _ in probes] == [PROBLEM]


@pytest.mark.parametrize("device", [H100, Device("gfx942", 304)], ids=str)
def test_another_librarys_persistent_blocks_get_a_second_tile(device):
    probes = draw_probes(PROBLEM, device, Fussy(takes="batch == 1"))
    assert max(-(-probe.m // 256) * -(-probe.n // 256) for probe, _ in probes) > device.units


def test_an_added_operation_with_small_probes_gets_long_ragged_and_wide_ones():
    problem = AddAndQuantise(rows=8, columns=64)
    (kernel,) = problem.kernels(runtime().target)
    probes = [probe for probe, _ in draw_probes(problem, runtime().device, KernelCandidate(kernel))]
    assert any(
        probe.rows > 128 and probe.columns > 512 and probe.rows % 2 == probe.columns % 2 == 1 for probe in probes
    )


@pytest.mark.parametrize("op", operations())
def test_our_instances_on_the_h100_share_few_probes_that_reach_their_limits(op):
    example = operations()[op].examples()[0]
    kernels = example.kernels(H100.target)
    drawn = {kernel: [probe for probe, _ in draw_probes(example, H100, KernelCandidate(kernel))] for kernel in kernels}
    given = sum(kernel.supports(probe) for kernel in kernels for probe in example.probes())
    assert sum(map(len, drawn.values())) <= given + 1.75 * len(kernels)
    assert len({probe for probes in drawn.values() for probe in probes}) <= 3 * len(example.probes()) + 8
    for kernel, probes in drawn.items():
        widest = max(probes, key=lambda probe: bulk(probe).written)
        step = max(kernel.steps(widest, H100), key=lambda step: "workers" in step.arguments)
        if kernel.traits.get("scheduler") in ("persistent", "pingpong") and "tiles" in step.arguments:
            turns = 2 if kernel.traits["scheduler"] == "pingpong" else 1
            assert step.arguments["tiles"] > turns * prod(step.grid) // step.cluster, kernel.name
        for name in ("m", "n", "k") if op == "gemm" else ():
            finest = min(
                (probe for probe in probes if getattr(probe, name) > 64), key=lambda p: grain(getattr(p, name))
            )
            assert more_ragged(without_strides(finest), name, kernel.supports) is None, (kernel.name, name)


def test_only_a_few_wide_probes_stay_on_the_device():
    problem, held, counts = operations()["conv"].examples()[0], {}, []

    def verify(probe, candidate, rigour):
        held[probe] = bulk(probe).written > 1e7
        counts.append(sum(held.values()))
        return Verdict("ok")

    def keep(problems):
        assert problem in problems
        for spent in held.keys() - set(problems):
            del held[spent]

    prober = Prober(SimpleNamespace(local=SimpleNamespace(device=H100), verify=verify, keep=keep), problem)
    for kernel in problem.kernels(H100.target)[::3]:
        prober.run(KernelCandidate(kernel))
    assert max(counts) == 6


def kind_of(kernel):
    """How an instance works, whatever its sizes."""
    return tuple(value for value in kernel.traits.values() if isinstance(value, str | bool))


@pytest.mark.parametrize(
    "device", [pytest.param("cpu", marks=pytest.mark.slow), pytest.param("gpu", marks=pytest.mark.gpu)]
)
@pytest.mark.parametrize("op", operations())
def test_each_kind_of_instance_passes_the_probes_drawn_for_it(device, op):
    on, seen, sharers = runtime(device), set(), defaultdict(list)
    for example in operations()[op].examples():
        # Each of these brings code of its own.
        variety = [example.fields.get(name) for name in ("direction", "scale_a", "varlen", "kv_cache")]
        for kernel in example.kernels(on.target):
            if (kind := (*kind_of(kernel), *variety)) not in seen:
                seen.add(kind)
                for probe in draw_probes(example, on.device, KernelCandidate(kernel)):
                    sharers[probe].append(kernel)
    list(on.cache.build(kernel.program for kernels in sharers.values() for kernel in kernels))
    failures = [
        f"{name} on {probe}: {verdict.detail}"
        for (probe, rigour), kernels in sharers.items()
        for name, verdict in check(on, probe, kernels, rigour=rigour).items()
        if verdict.outcome != "ok"
    ]
    assert sharers and not failures, "\n".join(failures)
