"""The rotary operator."""

from functools import partial

import pytest

from rigs.pytorch import DEVICES, assert_close, draw, tp, tuned

torch = pytest.importorskip("torch")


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
