"""Attention's features against double precision, on our kernels and on the way round them."""

from functools import partial
from itertools import pairwise

import pytest

from rigs.pytorch import DEVICES, assert_close, device_of, draw, snapshot_for, torch, tp, tuned
from tilepick.client import Dispatcher
from tilepick.client.torch.tuning import surveying
from tilepick.kernels.errors import FieldError

F = torch.nn.functional


def check(launches, work, exact, device="cpu"):
    assert_close(work(), exact)
    assert not launches
    tuned(work, device)
    output = work()
    assert launches, tp.report()
    assert_close(output, exact)


def textbook(q, k, v, causal=True, window=None, softcap=None, sinks=None, slopes=None):
    """Indexed by head, token and dimension."""
    k, v = (each.double().repeat_interleave(len(q) // len(k), 0) for each in (k, v))
    scores = q.double() @ k.mT / q.shape[-1] ** 0.5
    behind = (torch.arange(-q.shape[1], 0)[:, None] - torch.arange(-k.shape[1], 0)).to(q.device)
    if softcap:
        scores = softcap * torch.tanh(scores / softcap)
    if slopes is not None:
        scores = scores - slopes[:, None, None] * behind.abs()
    weights = scores.exp() * ((behind >= 0) | (not causal)) * (behind.abs() < (window or 1000))
    return weights @ v / (weights.sum(-1, keepdim=True) + (0 if sinks is None else sinks.exp()[:, None, None]))


def ints(values, device):
    return torch.tensor(values, dtype=torch.int32, device=device)


@pytest.mark.parametrize("device", DEVICES)
def test_a_cap_sinks_and_slopes(launches, device):
    q, (k, v) = 2 * draw(1, 4, 9, 40, device=device), draw(2, 1, 2, 30, 40, device=device)
    terms = {"softcap": 3.0, "sinks": 2 + draw(4, device=device), "slopes": draw(4, device=device).abs() / 8}
    exact = textbook(q[0], k[0], v[0], window=20, **terms)[None]
    check(launches, partial(tp.attention, q, k, v, causal=True, window=20, **terms), exact, device)


@pytest.mark.parametrize("device", DEVICES)
def test_a_serving_step_over_an_fp8_cache(launches, device):
    q, (k, v) = draw(1, 7, 4, 64, device=device).transpose(1, 2), draw(2, 6, 16, 2, 64, device=device).transpose(2, 3)
    k, v = k.to(torch.float8_e4m3fn), v.to(torch.float8_e4m3fn)
    k_scale, v_scale = torch.tensor([[0.5, 1.25], [3, 0.01]], device=device)
    starts, lengths, table = [0, 5, 6, 7], [20, 1, 32], [[4, 1, 0], [2, 0, 0], [5, 3, 0]]

    def cached(pool, scale, at):
        return torch.cat(list(pool.double()[table[at]]), 1)[:, : lengths[at]] * scale[:, None, None]

    parts = [
        textbook(q[0, :, slice(*rows)], cached(k, k_scale, at), cached(v, v_scale, at))
        for at, rows in enumerate(pairwise(starts))
    ]
    indices = {"q_starts": ints(starts, device), "kv_lengths": ints(lengths, device)}
    indices["page_table"] = ints(table, device)[:, :2]  # engines cut theirs from a wider one
    work = partial(tp.attention, q, k, v, causal=True, seq_q=5, k_scale=k_scale, v_scale=v_scale.clone(), **indices)
    check(launches, work, torch.cat(parts, 1)[None], device)


@pytest.mark.parametrize("device", DEVICES)
def test_latent_keys_hold_their_values(launches, device):
    q, pool = draw(1, 16, 2, 576, device=device), draw(3, 1, 64, 576, device=device)
    keys = torch.cat([pool[2], pool[0]], 1)[:, :70]
    cache = {"kv_lengths": ints([70], device), "page_table": ints([[2, 0]], device)}
    work = partial(tp.attention, q, pool, None, v_dim=512, causal=True, **cache)
    check(launches, work, textbook(q[0], keys, keys[..., :512])[None], device)


def padding():
    return torch.arange(37) >= torch.tensor([0, 11]).view(2, 1, 1, 1)


def left_padded():
    """As Transformers makes it. The first queries of the second sequence see no key."""
    return padding() & torch.ones(37, 37, dtype=torch.bool).tril()


MASKS = {
    "padded on the left": left_padded,
    "keys alone, expanded": lambda: padding().expand(2, 4, 37, 37),
    "two axes, cut from a longer cache": lambda: (torch.rand(37, 64) < 0.7)[:, :37],
    "the lowest number": lambda: (~left_padded()).bfloat16() * torch.finfo(torch.bfloat16).min,
    "a bias for each head": lambda: draw(1, 4, 37, 37),
}


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("name", MASKS)
def test_a_mask_means_what_it_does_in_pytorch(launches, device, name):
    (q, k, v), mask = draw(3, 2, 4, 37, 64), MASKS[name]()
    exact = F.scaled_dot_product_attention(
        q.double(), k.double(), v.double(), mask if mask.itemsize == 1 else mask.double()
    )
    work = partial(tp.scaled_dot_product_attention, *(each.to(device) for each in (q, k, v, mask)))
    tuned(work, device)
    assert_close(work(), exact)
    assert launches, tp.report()


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("case", ["causal", "sliding", "packed"])
@pytest.mark.parametrize("winners", [("forward", "backward"), ("forward",)], ids="+".join)
def test_gradients(launches, device, case, winners):
    q, k, v = (draw(1, 45, heads, 64, device=device).transpose(1, 2).requires_grad_() for heads in (4, 2, 2))
    starts, window = [0, 30, 30, 45] if case == "packed" else [0, 45], 9 if case == "sliding" else None
    options = {"causal": True, "window": window}
    if case == "packed":
        options |= {"q_starts": ints(starts, device), "kv_starts": ints(starts, device), "seq_q": 30, "seq_kv": 30}
    d_out = draw(1, 4, 45, 64, device=device)

    def work():
        return torch.autograd.grad(tp.attention(q, k, v, **options), (q, k, v), d_out)

    parts = [textbook(*(each[0, :, slice(*rows)] for each in (q, k, v)), window=window) for rows in pairwise(starts)]
    exact = torch.autograd.grad(torch.cat(parts, 1)[None], (q, k, v), d_out.double())
    untuned = work()
    with surveying(), tp.record() as calls:
        work()
    assert sorted(problem.direction for problem in calls) == ["backward", "forward"]
    won = [problem for problem in calls if problem.direction in winners]
    tp.use(Dispatcher(snapshot_for(won, device_of(device)), device_of(device)))
    ours = work()
    assert any("d_k" in step.entry for step in launches) == ("backward" in winners) and launches
    for got, wanted in zip((*untuned, *ours), 2 * exact, strict=True):
        assert_close(got, wanted)
    if "backward" in winners:
        assert all(map(torch.equal, ours, work()))


@pytest.mark.parametrize(
    ("options", "field"),
    [
        ({"v_dim": 32}, "v_dim"),
        ({"k_scale": torch.ones(1)}, "k_scale"),
        ({"q_starts": ints([0, 3], "cpu")}, "seq_q"),
        ({"q_starts": ints([0, 3], "cpu"), "seq_q": 3}, "kv_starts"),
        ({"softcap": -1.0}, "softcap"),
    ],
)
def test_options_that_do_not_go_together_are_named(options, field):
    with pytest.raises(FieldError) as error:
        tp.attention(*draw(3, 1, 2, 3, 64), **options)
    assert error.value.field == field
