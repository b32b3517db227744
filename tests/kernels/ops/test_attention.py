"""The problem's key, its counts and its refusals."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tilepick.kernels.errors import FieldError
from tilepick.kernels.problem import make_problem, parse_key
from tilepick.kernels.targets import TARGETS

BASE = {"batch": 2, "seq_q": 32, "seq_kv": 48, "heads": 8, "head_dim": 64, "dtype": "bf16"}
seeded = settings(derandomize=True, deadline=None, max_examples=150)


def attention(**fields):
    return make_problem("attention", BASE | fields)


@pytest.mark.parametrize(
    ("long", "short"),
    [
        ({"kv_heads": 8, "v_dim": 64, "kv_dtype": "bf16", "scale": 0.125}, {}),
        ({"head_dim": 128, "scale": float(np.float32(128**-0.5))}, {"head_dim": 128}),
        ({"seq_q": 1, "causal": True}, {"seq_q": 1}),
        ({"causal": "true", "window": "48"}, {"causal": True}),
        ({"varlen": True, "q_tokens": 64, "kv_tokens": 96}, {"varlen": True}),
        ({"kv_cache": "paged", "page_size": 16, "load": 40}, {"page_size": 16, "load": 50}),
        ({"q_batch_stride": 32 * 512, "q_token_stride": 512, "q_head_stride": 64}, {}),
        ({"batch": 1, "k_batch_stride": 12345}, {"batch": 1}),
        ({"heads": 1, "layout": "bhsd"}, {"heads": 1}),
        (
            {"seq_q": 1, "k_token_stride": 64, "k_head_stride": 3072, "v_token_stride": 64, "v_head_stride": 3072},
            {"seq_q": 1, "layout": "bhsd"},
        ),
    ],
)
def test_spellings_of_one_problem_share_a_key(long, short):
    assert attention(**long).key == attention(**short).key


@pytest.mark.parametrize(
    ("fields", "culprit"),
    [
        ({"kv_heads": 3}, "kv_heads"),
        ({"window": 0}, "window"),
        ({"scale": "nan"}, "scale"),
        ({"scale": -1}, "scale"),
        ({"kv_cache": "paged"}, "page_size"),
        ({"kv_cache": "padded", "page_size": 16}, "page_size"),
        ({"load": 50}, "load"),
        ({"q_tokens": 10}, "q_tokens"),
        ({"varlen": True, "q_tokens": 65}, "q_tokens"),
        ({"varlen": True, "page_size": 16, "kv_tokens": 10}, "kv_tokens"),
        ({"mask": "bool", "varlen": True}, "mask"),
        ({"mask": "bool", "mask_stride": 47}, "mask_stride"),
        ({"page_size": 16, "table_stride": 2}, "table_stride"),
        ({"scaling": "head"}, "scaling"),
        ({"latent": True, "v_dim": 128}, "latent"),
        ({"direction": "backward", "page_size": 16}, "direction"),
        ({"seq_kv": 1 << 35}, "seq_kv"),
    ],
)
def test_a_bad_field_is_named(fields, culprit):
    with pytest.raises(FieldError) as error:
        attention(**fields)
    assert error.value.field == culprit


@seeded
@given(st.integers(1, 40), st.integers(1, 40), st.booleans(), st.none() | st.integers(1, 50))
def test_flops_count_the_mask_that_was_asked_for(seq_q, seq_kv, causal, window):
    distance = np.arange(seq_kv) - (np.arange(seq_q)[:, None] + seq_kv - seq_q)
    visible = (distance <= (0 if causal else 99)) & (abs(distance) < (window or 99))
    problem = attention(seq_q=seq_q, seq_kv=seq_kv, causal=causal, window=window)
    assert problem.flops == 4 * 64 * 8 * 2 * visible.sum()
    assert min(problem.extents) >= 1


@seeded
@given(
    st.fixed_dictionaries(
        {name: st.integers(1, 2) for name in ("batch", "seq_q", "seq_kv", "heads")},
        optional={"layout": st.just("bhsd")}
        | {f"{t}_{axis}_stride": st.sampled_from([64, 128, 256]) for t in "qk" for axis in ("batch", "token", "head")},
    )
)
def test_the_key_keeps_every_stride_that_matters(fields):
    problem = attention(**fields)
    assert parse_key(problem.key).key == problem.key
    for tensor in problem.tensors():
        _, tokens, heads, width = tensor.shape
        inner = (width, tokens * width) if "layout" in fields else (heads * width, width)
        axes = zip(
            ("batch", "token", "head"), tensor.shape, tensor.strides, (tokens * heads * width, *inner), strict=False
        )
        for axis, size, stride, packed in axes:
            assert size == 1 or stride == fields.get(f"{tensor.name}_{axis}_stride", packed)


@seeded
@given(st.integers(1, 9), st.integers(1, 30), st.integers(1, 270), st.integers(0, 4))
def test_packed_sequences_fill_their_tensor_and_keep_their_bound(batch, longest, tokens, seed):
    tokens = min(tokens, batch * longest)
    tensors = attention(batch=batch, seq_q=longest, varlen=True, q_tokens=tokens).tensors()
    starts = next(tensor for tensor in tensors if tensor.name == "q_starts").contents(seed)
    assert (starts[0], starts[-1], len(starts)) == (0, tokens, batch + 1)
    assert all(0 <= length <= longest for length in np.diff(starts))


@pytest.mark.parametrize(
    "fields", [{"direction": "backward", "softcap": 50}, {"kv_dtype": "int8"}, {"out_dtype": "fp8"}]
)
def test_features_of_other_libraries_get_no_kernel_that_would_ignore_them(fields):
    problem = attention(**fields)
    assert problem.key != attention().key
    assert not problem.kernels(TARGETS["sm90"])
    with pytest.raises(NotImplementedError):
        problem.reference(TARGETS["sm90"])


@pytest.mark.parametrize("arch", TARGETS)
@pytest.mark.parametrize(
    "fields",
    [
        *({"head_dim": size, "page_size": 3} for size in (8, 64, 72, 128, 200, 256)),
        {"head_dim": 192, "v_dim": 128, "page_size": 3},
        {"head_dim": 256, "kv_dtype": "fp8", "page_size": 3},
        {"head_dim": 576, "v_dim": 512, "latent": True, "page_size": 3},
        *({"head_dim": size, "direction": "backward"} for size in (8, 128, 160, 256)),
    ],
    ids=str,
)
def test_every_target_serves_every_head_size_without_splitting(arch, fields):
    problem = attention(**fields)
    kernels = problem.kernels(TARGETS[arch])
    assert len({kernel.name for kernel in kernels}) == len(kernels)
    assert any(kernel.supports(problem) and not getattr(kernel, "merged", False) for kernel in kernels)
    assert all(any(map(kernel.supports, problem.probes())) for kernel in kernels)
    assert all(kernel.shared_bytes <= TARGETS[arch].shared_bytes for kernel in kernels)


@pytest.mark.parametrize("fields", [{"k_token_stride": 516}, {"batch": 1, "heads": 1, "seq_kv": 1 << 28}])
def test_what_the_kernels_cannot_address_is_refused(fields):
    problem = attention(**fields)
    assert all(kernel.rejects(problem) for kernel in problem.kernels(TARGETS["sm90"]))
