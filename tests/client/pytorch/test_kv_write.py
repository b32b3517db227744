"""Writing a KV cache against double precision, on our kernel and on the way round it."""

import pytest

from rigs.pytorch import DEVICES, assert_close, draw, torch, tp, tuned
from rigs.torch_models import rotate


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("slots", [[37, -1, 0, 15, 16], [-1] * 5], ids=["some padding", "only padding"])
@pytest.mark.parametrize("stored", [torch.bfloat16, torch.float8_e4m3fn], ids=str)
def test_only_the_slots_of_real_tokens_change(launches, device, slots, stored):
    q, k, v = draw(5, 8, 64, device=device).split([4, 2, 2], 1)
    before, weights = draw(7, 2, 16, 2, 64, device=device).to(stored), 1 + draw(2, 64, device=device) / 4
    angles = torch.rand(100, 32, device=device) * 6
    table, positions = (
        torch.cat([angles.cos(), angles.sin()], 1).bfloat16(),
        torch.tensor([99, 0, 3, 4, 5], device=device),
    )
    options = {"positions": positions, "cos_sin": table, "q_weight": weights[0], "k_weight": weights[1]}
    scale = 1 if stored.itemsize == 2 else 0.25
    if scale != 1:
        options |= {name: torch.tensor(scale, device=device) for name in ("k_scale", "v_scale")}

    def turned(x, weight):
        cos, sin = (half.repeat(1, 2)[:, None] for half in table[positions].double().chunk(2, 1))
        return rotate(torch.nn.functional.rms_norm(x.double(), [64], weight.double(), 1e-6), cos, sin)

    exact = before.double()
    for token, slot in enumerate(slots):
        if slot >= 0:
            exact[slot // 16, :, slot % 16] = torch.stack([turned(k, weights[1])[token], v[token].double()]) / scale

    def work():
        cache = before.clone()
        return tp.kv_write(q, k, v, *cache.unbind(1), torch.tensor(slots, device=device), **options), cache

    untuned = work()
    tuned(work, device)
    for out, cache in (untuned, work()):
        assert_close(out, turned(q, weights[0]))
        untouched = exact == before.double()
        assert torch.equal(cache.double()[untouched], exact[untouched])
        torch.testing.assert_close(cache.double(), exact, rtol=2 * torch.finfo(stored).eps, atol=0.04 / scale)
    assert launches
