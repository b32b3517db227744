"""Linear layers in 8 bits."""

from functools import partial

import pytest

from rigs.pytorch import DEVICES, assert_close, draw, tp, tuned

torch = pytest.importorskip("torch")

M, N, K = 5, 256, 384


@pytest.fixture(autouse=True)
def inference(launches):
    with torch.no_grad():
        yield


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(
    ("dtype", "scale"), [("float8_e4m3fn", "block128"), ("float8_e4m3fn", "block128_transposed"), ("int8", "row")]
)
def test_a_quantised_norm_feeds_a_product(launches, device, dtype, scale):
    dtype = getattr(torch, dtype)
    a, scale_a = tp.quantised_norm(draw(M, K, device=device), kind="none", dtype=dtype, scale=scale)
    b = (draw(N, K, device=device) * 20).to(dtype).t()
    blocks = (1, N) if scale == "row" else (K // 128, N // 128)
    scale_b = (torch.rand(blocks[::-1], device=device) / 400).t()

    def widened(values, scales):
        for axis in (0, 1):
            scales = scales.repeat_interleave(values.shape[axis] // scales.shape[axis], axis)
        return values.double() * scales

    expected, product = widened(a, scale_a) @ widened(b, scale_b), partial(tp.scaled_mm, a, b, scale_a, scale_b)
    assert_close(product(), expected)
    assert not launches
    tuned(product, device)
    assert_close(product(), expected)
    assert launches
