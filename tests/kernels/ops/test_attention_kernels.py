"""The kernels against the reference, and against NumPy on contents that the profiler does not draw."""

import re
from dataclasses import dataclass, fields

import ml_dtypes
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from rigs.checking import DEVICES, assert_right, runtime
from rigs.simulator import AMD_TARGETS, assert_simulated
from tilepick.kernels.cache import CodeCache
from tilepick.kernels.ops.attention import Attention
from tilepick.kernels.ops.attention.tiled import TiledAttention
from tilepick.kernels.targets import TARGETS
from tilepick.kernels.toolchain.resources import read_resources
from tilepick.profiler.memory import Memory
from tilepick.profiler.providers.pytorch import VendorCandidate
from tilepick.profiler.verify import Verifier, check

DENSE, PACKED, PAGED, NARROW, LATENT, BIASED, BACKWARD = Attention.examples()
HEAD_SIZES = ((64, 64), (128, 128), (192, 128), (256, 256))
SERVING = DENSE.replace(head_dim=64, varlen=True, page_size=16, lse=True)
PACKED_BACKWARD = BACKWARD.replace(head_dim=40, v_dim=24, dtype="fp16", varlen=True)


def slow(*examples):
    return [pytest.param(example, marks=pytest.mark.slow) for example in examples]


def one_of_each_program(kernels):
    """Without CDNA's own families, which test_attention_cdna.py covers."""
    return list({kernel.program.id: kernel for kernel in kernels if "cdna" not in kernel.family}.values())


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(
    "example", [DENSE, PACKED, *slow(PAGED, NARROW, LATENT, BIASED, BACKWARD, PACKED_BACKWARD)], ids=str
)
def test_every_instance_passes_its_probes(device, example):
    for probe in example.probes():
        assert_right(probe, on=runtime(device))


@pytest.mark.parametrize("device", DEVICES)
@settings(derandomize=True, deadline=None, max_examples=25, database=None)
@given(
    seq_q=st.integers(1, 70),
    seq_kv=st.integers(1, 200),
    group=st.sampled_from([1, 2, 3, 7, 12]),
    causal=st.booleans(),
    window=st.none() | st.integers(1, 130),
    page_size=st.sampled_from([1, 5, 16, 24, 128]),
    layout=st.sampled_from(["bshd", "bhsd"]),
)
def test_any_mask_group_and_page_size(device, group, **drawn):
    assert_right(SERVING.replace(batch=2, heads=group, kv_heads=1, **drawn), on=runtime(device))


@pytest.mark.parametrize("device", DEVICES)
def test_operands_cut_from_a_fused_projection(device):
    strides = {f"{name}_{axis}_stride": size for name in "qkv" for axis, size in (("token", 1024), ("batch", 51200))}
    assert_right(DENSE.replace(batch=2, seq_q=50, seq_kv=50, **strides), on=runtime(device))


def run(on, kernel, problem, arrays):
    """Launch on copies of the arrays, and return the outputs."""
    with Memory(on) as memory:
        scratch = np.full(kernel.workspace(problem) + 1, 0xFF, np.uint8)
        addresses = {}
        for name, array in (arrays | {"workspace": scratch}).items():
            addresses[name] = memory.allocate(array.nbytes)
            on.write(addresses[name], array.tobytes())
        for launch in on.bind(on.cache.get(kernel.program), kernel.steps(problem, on.device), addresses):
            launch()
        outputs = [(arrays[name], on.read(addresses[name], arrays[name].nbytes)) for name in ("out", "lse")]
    return [np.frombuffer(data, like.dtype).reshape(like.shape).astype(float) for like, data in outputs]


def textbook(q, k, v, window):
    """Causal attention of one sequence, whose heads share their keys: the output and the log-sum-exp."""
    distance = np.arange(len(q))[:, None, None] + len(k) - len(q) - np.arange(len(k))
    scores = np.where((distance >= 0) & (distance < window), q @ k.T / np.sqrt(q.shape[-1]), -np.inf)
    lse = np.logaddexp.reduce(scores, axis=-1)
    return np.exp(scores - np.where(np.isfinite(lse), lse, 0)[..., None]) @ v, lse


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("spread", [1, 12], ids=["mild", "scores that overflow exp"])
def test_a_live_cache(device, spread):
    """A larger pool with NaN wherever no key is, stale table entries, empty sequences and padding after the last."""
    queries, keys, window, padding = [40, 0, 3, 1, 9], [333, 20, 0, 17, 5], 150, 4
    tokens, heads, random = sum(queries) + padding, 3, np.random.default_rng(0)
    problem = SERVING.replace(batch=5, seq_q=40, seq_kv=352, heads=heads, kv_heads=1, window=window, q_tokens=tokens)

    def draw(*shape, size=spread):
        return (size * random.standard_normal(shape)).astype(ml_dtypes.bfloat16).astype(float)

    q, starts = draw(tokens, heads, 64), np.cumsum([0, *queries], dtype=np.int32)
    k_pool, v_pool = np.full((2, 500, 16, 64), np.nan)
    table, free = np.full((5, problem.pages), 1 << 30, np.int32), list(random.permutation(500))
    out, lse = np.full(q.shape, 7.0), np.full((tokens, heads), 7.0)
    for sequence, length in enumerate(keys):
        k, v, rows = draw(length, 64), draw(length, 64, size=1), slice(*starts[sequence : sequence + 2])
        out[rows], lse[rows] = textbook(q[rows], k, v, window)
        # Pages that the window has left behind were freed.
        for page in range(max(length - queries[sequence] - window + 1, 0) // 16, -(-length // 16)):
            table[sequence, page] = place = free.pop()
            lines = slice(16 * page, 16 * page + 16)
            k_pool[place, : len(k[lines])], v_pool[place, : len(v[lines])] = k[lines], v[lines]
    halves = {"q": q, "k": k_pool, "v": v_pool, "out": np.full(q.shape, 7)}
    arrays = {name: array.astype(ml_dtypes.bfloat16) for name, array in halves.items()}
    arrays |= {"q_starts": starts, "kv_lengths": np.int32(keys), "page_table": table}
    arrays["lse"] = np.full((heads, tokens), 7, np.float32)

    on = runtime(device)
    for kernel in problem.kernels(on.target):
        got_out, got_lse = run(on, kernel, problem, arrays)
        np.testing.assert_allclose(got_out, out, rtol=2**-7, atol=2**-6, err_msg=kernel.name)
        np.testing.assert_allclose(got_lse.T, lse, rtol=1e-5, atol=1e-4, err_msg=kernel.name)
        assert not got_out[np.isinf(lse)].any()


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("sign", [1, -1])
@pytest.mark.parametrize("size", [500, 3002, 60000])
def test_huge_scores_still_pick_the_largest(device, size, sign):
    """Two keys, steps apart, tie for a score of up to 2^35. No weight may overflow, and theirs may not vanish."""
    problem = PACKED.replace(batch=1, seq_q=1, seq_kv=200, heads=1, kv_heads=1, window=None)
    k = (
        np.linspace(1, 0.5, 200)[:, None] * np.full(64, size)
        if sign > 0
        else np.linspace(0.5, 1, 200)[:, None] * np.full(64, -size)
    )
    k[170] = k[0]
    v = np.random.default_rng(0).standard_normal((200, 64))
    arrays = {"q": np.full((1, 64), size), "k": k, "v": v, "out": np.zeros((1, 64))}
    arrays = {name: array.astype(np.float16) for name, array in arrays.items()}
    arrays |= {"q_starts": np.int32([0, 1]), "kv_starts": np.int32([0, 200]), "lse": np.zeros(1, np.float32)}
    on = runtime(device)
    for kernel in problem.kernels(on.target):
        out, lse = run(on, kernel, problem, arrays)
        np.testing.assert_allclose(out[0], (v[0] + v[170]) / 2, atol=2**-8, err_msg=kernel.name)
        np.testing.assert_allclose(lse, 8 * size * float(arrays["k"][0, 0]), rtol=1e-5, err_msg=kernel.name)


@dataclass(frozen=True, kw_only=True)
class LosesTheLastKey(TiledAttention):
    def arguments(self, problem, device):
        return super().arguments(problem, device) | {"seq_kv": problem.seq_kv - 1}


def test_the_tolerance_shows_one_lost_key_in_8192():
    problem = DENSE.replace(seq_q=1, seq_kv=8192)
    honest = problem.kernels(runtime().target)[0]
    planted = LosesTheLastKey(**{field.name: getattr(honest, field.name) for field in fields(honest)})
    assert_right(problem, [honest])
    assert check(runtime(), problem, [planted])[planted.name].outcome == "wrong"


def small(example):
    return example.replace(batch=2, seq_q=21, seq_kv=75, heads=3, kv_heads=1, causal=True, window=50)


@pytest.mark.parametrize("arch", ["gfx942", "gfx1100", "sm90"])
def test_in_the_simulator(arch):
    assert_simulated(arch, small(PACKED), PACKED.kernels(TARGETS[arch])[1:2])


@pytest.mark.slow
@pytest.mark.sampled(1)
@pytest.mark.parametrize("page_size", [1, 24, 256])
@pytest.mark.parametrize("arch", ["gfx1100", "gfx1201"])
def test_rdna_looks_pages_up_a_step_ahead(arch, page_size):
    problem = small(SERVING).replace(seq_kv=203, window=150, page_size=page_size)
    kernels = [kernel for kernel in one_of_each_program(problem.kernels(TARGETS[arch])) if kernel.block_m <= 64]
    assert all(kernel.members()["looks_ahead"] for kernel in kernels)
    assert_simulated(arch, problem, kernels)


@pytest.mark.slow
@pytest.mark.sampled(2)
@pytest.mark.parametrize("arch", [*AMD_TARGETS, "gfx906", "sm80"])
def test_every_tiling_in_the_simulator(arch):
    examples = [DENSE, PACKED, PAGED, DENSE.replace(head_dim=192, v_dim=128, kv_cache="padded")]
    for turn, example in enumerate(examples):
        kernels = one_of_each_program(example.kernels(TARGETS[arch]))
        assert_simulated(arch, small(example), kernels[turn % 3 :: 3] or kernels)


FEATURES = {
    "planned": ("sm90", SERVING, "hopper.*planned"),
    "fp8 prefill": ("sm90", NARROW.replace(dtype="fp8"), "hopper.*persistent"),
    "fp8 decode": ("sm90", NARROW, "decode.*even"),
    "decode": ("sm90", PAGED, "decode.*k3"),
    "latent": ("sm90", LATENT, "latent.*even"),
    "mask": ("sm90", BIASED, "hopper"),
    "backward": ("sm90", PACKED_BACKWARD, "hopper"),
    "cdna fp8": ("gfx942", NARROW.replace(kv_dtype="fp8_fnuz"), "planned"),
    "cdna latent": ("gfx950", LATENT, "k4"),
    "cdna backward": ("gfx90a", BACKWARD, "64x32"),
    "rdna mask": ("gfx1100", BIASED.replace(mask="bool"), "64x32"),
    "rdna latent": ("gfx1100", LATENT, "k2"),
    "rdna backward": ("gfx1201", PACKED_BACKWARD, "64x16"),
}


@pytest.mark.slow
@pytest.mark.sampled(3)
@pytest.mark.parametrize("name", FEATURES)
def test_every_feature_in_the_simulator(name):
    arch, example, wanted = FEATURES[name]
    kernel = next(kernel for kernel in example.kernels(TARGETS[arch]) if re.search(wanted, kernel.configuration))
    assert_simulated(
        arch,
        example.replace(batch=2, seq_q=21, seq_kv=700 if example.page_size else 150, heads=2, kv_heads=1),
        [kernel],
    )


@pytest.mark.slow
@pytest.mark.sampled(1)
@pytest.mark.parametrize("arch", AMD_TARGETS)
def test_no_spills(arch):
    cache = CodeCache()
    for head_dim, v_dim in HEAD_SIZES:
        # Paged and packed, which takes the most registers.
        for kernel in one_of_each_program(SERVING.replace(head_dim=head_dim, v_dim=v_dim).kernels(TARGETS[arch])):
            assert kernel.atom.startswith(("mfma", "wmma"))
            assert not any(used.scratch_bytes for used in read_resources(kernel, cache.get(kernel.program))), (
                kernel.name
            )


@pytest.mark.slow
@pytest.mark.parametrize("device", DEVICES)
def test_pytorch_computes_the_same_function(device):
    pytest.importorskip("torch")
    on = runtime(device)
    changes = ({}, {"seq_q": 1}, {"seq_q": 30, "layout": "bhsd"}, {"causal": False, "window": 9, "scale": 0.2})
    others = (PACKED, PAGED, NARROW, LATENT, BIASED, BACKWARD, BACKWARD.replace(window=9), PACKED_BACKWARD)
    for problem in (*(DENSE.replace(**each) for each in changes), *others):
        verifier = Verifier(on, problem, problem.reference(on.target))
        verdict = verifier.verify(VendorCandidate(problem.op, "torch"))
        verifier.close()
        assert verdict.outcome == "ok", (problem.key, verdict.detail)
