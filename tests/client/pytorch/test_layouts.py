"""The back end takes arguments however they lie in memory, as PyTorch does."""

import random

import pytest

from rigs.backend import check, tree_leaves
from rigs.pytorch import assert_close, draw, torch, tp, tuned
from rigs.torch_models import rotate

pytestmark = [pytest.mark.usefixtures("fresh"), pytest.mark.filterwarnings("ignore:tilepick recorded no call")]

F = torch.nn.functional

ROWS = ((2, 8, 64), (64, 64), (64,), (2, 8, 64))
FUNCTIONS = {
    "linear": (lambda x, w, b, r: F.gelu(F.linear(x, w / 8, b)) + r, ROWS),
    "written linear": (lambda x, w, b, r: tp.linear(x, w, b, "bias+residual", residual=r), ROWS),
    "norm": (lambda x, w, b, r: F.rms_norm(x, [64], b), ROWS),
    "norm of a sum": (lambda x, w, b, r: (y := x + r, F.linear(F.layer_norm(y, [64], b, b), w)), ROWS),
    "conv": (lambda x, w, b, r: F.conv2d(x, w, b) + r, ((2, 8, 6, 5), (8, 8, 3, 3), (8,), (2, 8, 4, 3))),
    "attention": (F.scaled_dot_product_attention, ((2, 2, 9, 64),) * 3 + ((2, 2, 9, 9),)),
    "rotary": (rotate, ((2, 3, 5, 64), (5, 64), (5, 64))),
}


def permuted(x, axis):
    return x.movedim(axis, -1).contiguous().movedim(-1, axis)


def every_other(x, axis):
    return torch.stack([x, -x], axis + 1).select(axis + 1, 0)


def sliced(x, axis):
    return torch.cat([x.narrow(axis, 0, 1), x], axis).narrow(axis, 1, x.shape[axis])


def broadcast(x, axis):
    return x.narrow(axis, 0, 1).expand(x.shape)


def agree(function, inputs):
    torch.compiler.reset()
    compiled = torch.compile(function, backend=tp.backend)
    tuned(lambda: compiled(*inputs))
    for got, wanted in zip(tree_leaves(compiled(*inputs)), tree_leaves(function(*inputs)), strict=True):
        assert_close(got, wanted)


@pytest.mark.parametrize("name", FUNCTIONS)
def test_drawn_layouts(graphs, name):
    (function, shapes), rng = FUNCTIONS[name], random.Random(name)
    for layout in (permuted, sliced, rng.choice([every_other, broadcast])):
        agree(function, [layout(draw(*shape), rng.randrange(len(shape))) for shape in shapes])


@pytest.mark.parametrize("name", ["norm", "written linear"])
def test_rows_that_are_not_evenly_spaced_are_left_to_pytorch(graphs, name):
    agree(FUNCTIONS[name][0], [draw(2, 9, 64)[:, 1:], *(draw(*shape) for shape in ROWS[1:])])
    assert "not evenly spaced" in str(tp.report())


def test_a_transposed_residual_is_copied(graphs):
    inputs = draw(8, 64), draw(64, 64), draw(64, 8).t()
    check(lambda x, w, r: (x @ w + r).relu(), inputs, ["gemm residual+relu"])


def test_a_sum_of_unlike_layouts_is_not_added_in_place(graphs):
    def block(x, r, w):
        wide = (x + r).float()
        return F.linear((wide * torch.rsqrt(wide.pow(2).mean(-1, keepdim=True) + 1e-5)).to(x.dtype), w)

    check(block, (broadcast(draw(2, 8, 64), 1), permuted(draw(2, 8, 64), 1), draw(64, 64)), ["gemm"])


@pytest.mark.slow
def test_inductor_takes_an_unpadded_convolution_of_any_size():
    check(torch.nn.Conv2d(8, 8, 3, bias=False).bfloat16(), (draw(2, 8, 7, 9),), ["conv"], dynamic=True)


@pytest.mark.parametrize("options", [{}, {"dtype": torch.int8, "scale": torch.tensor(0.1)}])
def test_inductor_takes_a_written_norm_with_no_residual(options):
    def norm(x, weight):
        return tp.quantised_norm(x, weight, **options)[0] if options else tp.norm(x, weight)

    inputs = draw(4, 64), draw(64)
    assert torch.equal(torch.compile(norm)(*inputs), norm(*inputs))
