"""The rotary operator, and which of a model's functions it takes the place of."""

from functools import partial

import pytest

from rigs.pytorch import DEVICES, assert_close, draw, tp, tuned

torch = pytest.importorskip("torch")

CALLS = []
SIGN = -1
TWO = torch.tensor(2.0)


@pytest.fixture(autouse=True)
def inference(launches):
    with torch.no_grad():
        yield


def half_turn(x):
    return torch.cat((-x[..., x.shape[-1] // 2 :], x[..., : x.shape[-1] // 2]), dim=-1)


def by_slices(x, cos, sin):
    return x * cos + half_turn(x) * sin


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("table", [(5, 32), (1, 1, 5, 32), (3, 1, 5, 32)], ids=str)
@pytest.mark.parametrize("view", ["heads first", "tokens first", "part of a projection", "indexed by token"])
def test_it_gives_pytorchs_values_and_strides(launches, device, table, view):
    x, (cos, sin) = draw(3, 5, 12, 32, device=device)[:, :, 4:8].transpose(1, 2), draw(2, *table, device=device)
    if view == "heads first":
        x = x.contiguous()
    elif view == "tokens first":
        x = x.transpose(1, 2).contiguous().transpose(1, 2)
    elif view == "indexed by token":
        x, cos, sin = x.transpose(1, 2), cos.view(-1, 5, 1, 32), sin.view(-1, 5, 1, 32)
    tuned(partial(tp.rotary, x, cos, sin), device)
    output = tp.rotary(x, cos, sin)
    assert len(launches) == 1
    assert_close(output, by_slices(x.double(), cos.double(), sin.double()))
    assert output.stride() == by_slices(x, cos, sin).stride()


@pytest.mark.parametrize(
    ("shape", "table", "dtype"),
    [
        ((2, 3, 4, 8), (4, 8), torch.float32),
        ((2, 3, 4, 8), (3, 4, 8), torch.bfloat16),
        ((1, 3, 4, 8), (2, 1, 4, 8), torch.bfloat16),
        ((2, 3, 4, 8), (4, 1), torch.bfloat16),
        ((3, 4, 8), (4, 8), torch.bfloat16),
        ((2, 0, 4, 8), (4, 8), torch.bfloat16),
    ],
    ids=str,
)
def test_other_dtypes_and_broadcasts_go_to_pytorch(launches, shape, table, dtype):
    x, (cos, sin) = draw(*shape), draw(2, *table, dtype=dtype)
    with pytest.warns(UserWarning, match="no call"):
        tuned(partial(tp.rotary, x, cos, sin))
    assert torch.equal(tp.rotary(x, cos, sin), by_slices(x, cos, sin))


def by_chunks(x, cos, sin):
    first, second = x.chunk(2, dim=-1)
    return x * cos + torch.cat((-second, first), dim=-1) * sin


def with_an_option(x, cos, sin, axis=0):
    return (x * cos.unsqueeze(axis)) + (half_turn(x) * sin.unsqueeze(axis))


def backwards(x, cos, sin):
    first, second = x.chunk(2, dim=-1)
    return x * cos + torch.cat((second, -first), dim=-1) * sin


def turns_another(x, cos, sin):
    return x * cos + half_turn(-x) * sin


def has_an_effect(x, cos, sin):
    CALLS.append(None)
    return x * cos + half_turn(x) * sin


def reads_a_global(x, cos, sin):
    return x * cos + half_turn(x) * (sin * SIGN)


def changes_its_input(x, cos, sin):
    x *= 2
    return x * cos + half_turn(x) * sin


def branches(x, cos, sin):
    return x if cos is None else x * cos + half_turn(x) * sin


def calls_an_argument(x, cos, sin, effect=CALLS.append):
    _ = effect(None)
    return x * cos + half_turn(x) * sin


def writes_to_its_input(x, cos, sin):
    _ = torch.cat((-x,), out=x)
    return x * cos + half_turn(x) * sin


def looks_up_an_argument(x, cos, sin, sign="+"):
    return x * cos + half_turn(x) * {"+": sin, "-": -sin}[sign]


def looks_like_a_method(self, cos, sin):
    return self * cos + half_turn(self) * sin


def with_a_tensor_default(x, cos, sin, factor=TWO):
    return (x * cos + half_turn(x) * sin) * factor


embed = by_chunks


class Layer(torch.nn.Module):
    def forward(self, x, cos, sin):
        return embed(x.transpose(1, 2), cos, sin=sin)


RECOGNISED = (by_chunks, by_slices, with_an_option, with_a_tensor_default)
EFFECTS = (has_an_effect, calls_an_argument)
OTHERS = (
    backwards, turns_another, reads_a_global, changes_its_input, writes_to_its_input, branches, looks_up_an_argument,
    looks_like_a_method,
)  # fmt: skip


@pytest.mark.parametrize("size", [8, 7])
@pytest.mark.parametrize("function", [*RECOGNISED, *EFFECTS, *OTHERS])
def test_only_a_plain_rotation_is_replaced(function, size, monkeypatch, recwarn):
    from tilepick.client.torch.rewriting import rewrite

    monkeypatch.setitem(globals(), "embed", function)
    rewrite.cache_clear()
    x, (cos, sin) = draw(2, 4, 3, size), draw(2, 4, size)
    CALLS.clear()
    layer, given, plain = Layer(), x.clone(), x.clone()
    with tp.record(layer) as calls:
        output = layer(given, cos, sin)
    assert len(calls) == (function in RECOGNISED and size == 8) and len(CALLS) == (function in EFFECTS)
    assert torch.equal(output, layer(plain, cos, sin)) and torch.equal(given, plain)


def test_a_function_that_is_patched_after_the_switch_is_called(monkeypatch):
    from tilepick.client.torch.rewriting import rewrite

    rewrite.cache_clear()
    layer, x, (cos, sin) = tp.switch(Layer()), draw(2, 4, 3, 8), draw(2, 4, 8)
    monkeypatch.setitem(globals(), "embed", backwards)
    assert torch.equal(layer(x, cos, sin), backwards(x.transpose(1, 2), cos, sin))


def test_a_helper_that_is_patched_after_the_switch_is_called(monkeypatch):
    from tilepick.client.torch.rewriting import rewrite

    monkeypatch.setitem(globals(), "embed", by_slices)
    rewrite.cache_clear()
    layer, x, (cos, sin) = tp.switch(Layer()), draw(2, 4, 3, 8), draw(2, 4, 8)
    compiled = torch.compile(layer, backend="eager", fullgraph=True)
    assert torch.equal(compiled(x, cos, sin), by_slices(x.transpose(1, 2), cos, sin))
    monkeypatch.setitem(globals(), "half_turn", lambda x: x.flip(-1))
    for run in (layer, compiled):
        assert torch.equal(run(x, cos, sin), by_slices(x.transpose(1, 2), cos, sin))
