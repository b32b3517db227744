"""The norm operators."""

from functools import partial

import pytest

from rigs.pytorch import DEVICES, assert_close, draw, tp, tuned

torch = pytest.importorskip("torch")
F = torch.nn.functional


@pytest.fixture(autouse=True)
def inference(launches):
    with torch.no_grad():
        yield


@pytest.mark.parametrize("device", DEVICES)
def test_the_residual_is_updated_in_place(launches, device):
    x, weight = draw(2, 5, 96, device=device)[..., 32:], draw(64, device=device)
    residual = draw(2, 5, 64, device=device)
    tuned(partial(tp.norm, x, weight, residual=residual.clone(), eps=1e-5, plus_one=True), device)
    total, version = x + residual, residual._version
    y = tp.norm(x, weight, residual=residual, eps=1e-5, plus_one=True)
    assert len(launches) == 1
    assert torch.equal(residual, total) and residual._version > version
    assert_close(y, F.rms_norm(total.double(), (64,), 1 + weight.double(), 1e-5))


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(
    ("scale", "shape"), [("row", (3, 2, 1)), ("block128", (3, 2, 2)), ("block128_transposed", (3, 2, 2)), (0.02, (1,))]
)
def test_quantised_values_times_their_scales_are_the_norm(launches, device, scale, shape):
    x, (weight, bias) = draw(3, 2, 256, device=device), draw(2, 256, device=device)
    scale = scale if isinstance(scale, str) else torch.tensor([scale], device=device)
    call = partial(tp.quantised_norm, x, weight, bias, kind="layer", scale=scale)
    by_pytorch = call()
    tuned(call, device)
    expected = F.layer_norm(x.float(), (256,), weight.float(), bias.float(), 1e-6)
    for y, scales in (by_pytorch, call()):
        assert (y.dtype, y.shape, scales.shape) == (torch.float8_e4m3fn, x.shape, shape)
        assert scales.stride() == by_pytorch[1].stride()
        values = y.float() * scales.repeat_interleave(256 // shape[-1], -1)
        limit = 448 * scales.max()
        torch.testing.assert_close(values, expected.clamp(-limit, limit), rtol=0.07, atol=0.01)
    assert len(launches) == 1


def test_a_compiled_graph_sees_the_residual_change(launches):
    def layer(x, weight, residual):
        y, scales = tp.quantised_norm(x, weight, residual=residual, dtype=torch.int8)
        return y * scales + residual

    x, weight, residual = draw(4, 64), draw(64), draw(4, 64)
    before = residual.clone()
    expected = layer(x, weight, before)
    result = torch.compile(layer, backend="aot_eager", fullgraph=True)(x, weight, residual)
    assert torch.equal(result, expected) and torch.equal(residual, before)


def test_gradients_come_from_pytorch():
    with torch.enable_grad():
        x, weight = draw(4, 64).requires_grad_(), draw(64)
        ours, theirs = (
            torch.autograd.grad(y.sum(), x)[0] for y in (tp.norm(x, weight), F.rms_norm(x, (64,), weight, 1e-6))
        )
    assert torch.equal(ours, theirs)


@pytest.mark.parametrize(
    ("options", "cause"),
    [({"kind": "group"}, "kind"), ({"scale": "tensor"}, "scale"), ({"dtype": torch.half}, "dtype"),
     ({"plus_one": True}, "needs a weight")],
)  # fmt: skip
def test_bad_options_are_refused_before_the_residual_changes(options, cause):
    x, residual = draw(4, 64), torch.zeros(4, 64, dtype=torch.bfloat16)
    with pytest.raises(ValueError, match=cause):
        tp.quantised_norm(x, residual=residual, **options)
    assert not residual.any()
