"""What the back end's patterns find, and that the graph still means the same."""

import copy

import pytest

from rigs.backend import check, halves
from rigs.pytorch import assert_close, draw, torch, tp, tuned
from rigs.torch_models import rotate

pytestmark = pytest.mark.usefixtures("fresh")

nn, F = torch.nn, torch.nn.functional


def gelu_by_hand(x):
    return 0.5 * x * (1.0 + torch.tanh(0.7978845608 * (x + 0.044715 * torch.pow(x, 3.0))))


def twice_used(x, w, b, r):
    y = F.linear(x, w)
    return y.relu(), y


# Of x[2, 8, 64], two weights w[64, 64], biases b[64] and a residual r like x.
PRODUCTS = {
    "einsum": (lambda x, w, b, r: torch.einsum("btk,nk->btn", x, w[0]), ["gemm"]),
    "batches": (lambda x, w, b, r: x @ r.mT, ["gemm"]),
    "baddbmm": (lambda x, w, b, r: torch.baddbmm(r[..., :8], x, r.mT, beta=0.5, alpha=0.25), ["gemm"]),
    "addmm of a matrix": (lambda x, w, b, r: torch.addmm(r[0], x[0], w[0], beta=2), ["gemm"]),
    "transposed input": (lambda x, w, b, r: x[0].t() @ r[0], ["gemm"]),
    "bias apart": (lambda x, w, b, r: (x @ w[0] + b[0]).relu(), ["gemm bias+relu"]),
    "gelu": (lambda x, w, b, r: F.gelu(F.linear(x, w[0], b[0])) + r, ["gemm bias+gelu+residual"]),
    "gelu by hand": (lambda x, w, b, r: gelu_by_hand(F.linear(x, w[0])), ["gemm gelu_tanh"]),
    "silu by hand": (lambda x, w, b, r: (y := F.linear(x, w[0])) * y.sigmoid(), ["gemm silu"]),
    "nearly silu": (lambda x, w, b, r: (y := F.linear(x, w[0])) * (1.01 * y).sigmoid(), ["gemm"]),
    "relu6": (lambda x, w, b, r: F.relu6(9 * F.linear(x, w[0])), ["gemm"]),
    "halves": (lambda x, w, b, r: halves(F.linear(x, w[0], b[0])), ["gemm bias+swiglu"]),
    "subtracted": (lambda x, w, b, r: r - F.linear(x, w[0]), ["gemm"]),
    "weighted sum": (lambda x, w, b, r: torch.add(F.linear(x, w[0]), r, alpha=3), ["gemm"]),
    "broadcast sum": (lambda x, w, b, r: F.linear(x, w[0]) + r[0], ["gemm"]),
    "sum with itself": (lambda x, w, b, r: (y := F.linear(x, w[0])) + y, ["gemm"]),
    "sum by row": (lambda x, w, b, r: w[0] @ w[1] + b[0][:, None], ["gemm"]),
    "wider result": (lambda x, w, b, r: F.linear(x, w[0]).float().relu(), ["gemm"]),
    "rounded on the way": (lambda x, w, b, r: F.linear(x, w[0]).int().bfloat16().relu(), ["gemm"]),
    "used twice": (lambda x, w, b, r: twice_used(x, w[0], b, r), ["gemm"]),
    "sum that a norm takes": (lambda x, w, b, r: F.layer_norm(F.linear(x, w[0]) + r, [64]), ["gemm", "norm"]),
    "kept sum that a norm takes": (
        lambda x, w, b, r: (y := F.linear(x, w[0]) + r, F.rms_norm(y, [64])),
        ["gemm", "norm"],
    ),
    "siblings": (lambda x, w, b, r: [F.linear(x, w[at], b[at]) for at in (1, 0)], ["gemm joined2 bias"]),
    "four siblings": (lambda x, w, b, r: [F.linear(x, part) for part in w.view(4, 32, 64)], ["gemm joined3", "gemm"]),
    "one with a bias": (lambda x, w, b, r: (F.linear(x, w[0]), F.linear(x, w[1], b[1])), ["gemm", "gemm bias"]),
    "other rows": (lambda x, w, b, r: (F.linear(x, w[0]), F.linear(x.view(32, 32), w[1].view(-1, 32))), ["gemm"] * 2),
    "up before gate": (
        lambda x, w, b, r: F.linear(x, w[0], b[0]) * F.silu(F.linear(x, w[1], b[1])),
        ["gemm joined2 bias+swiglu"],
    ),
    "another gate": (lambda x, w, b, r: F.gelu(F.linear(x, w[0])) * F.linear(x, w[1]), ["gemm joined2 geglu"]),
    "unknown gate": (lambda x, w, b, r: F.linear(x, w[0]).tanh() * F.linear(x, w[1]), ["gemm joined2"]),
    "weight from a sibling": (lambda x, w, b, r: F.linear(x, F.linear(x, w[0])[0]), ["gemm", "gemm"]),
    "written by the model": (lambda x, w, b, r: tp.linear(x, w[0], None, "relu"), ["gemm relu"]),
}


@pytest.mark.parametrize("name", PRODUCTS)
def test_products_in_all_their_spellings(graphs, launches, name):
    function, expected = PRODUCTS[name]
    check(function, (draw(2, 8, 64), draw(2, 64, 64) / 8, draw(2, 64), draw(2, 8, 64)), expected)
    assert len(launches) >= len(expected)


def test_eight_bit_products(graphs):
    a, b = (torch.randint(-9, 9, (32, 64), dtype=torch.int8) for _ in "ab")
    check(lambda a, b: torch._int_mm(a, b.t()), (a, b), ["gemm"])
    a, b, scale = a.to(torch.float8_e4m3fn), b.to(torch.float8_e4m3fn), torch.tensor(0.25)
    check(lambda a, b: torch._scaled_mm(a, b.t(), scale, scale, out_dtype=torch.bfloat16), (a, b), ["gemm"])


def test_experts(graphs):
    def experts(x, up, down, ends):
        return torch._grouped_mm(halves(torch._grouped_mm(x, up.mT, ends)), down.mT, ends)

    inputs = (draw(24, 64), draw(3, 64, 64) / 8, draw(3, 64, 32), torch.tensor([5, 5, 24], dtype=torch.int32))
    check(experts, inputs, ["grouped_gemm swiglu", "grouped_gemm"])


def mixture(x, w1, w2, ids, weights, twist):
    """As Transformers has written it, in two ways, and with mistakes that make it another function."""
    (tokens, top_k), experts = ids.shape, len(w1)
    chosen, order = ids.reshape(-1).sort()
    ends = torch.histc(chosen.float(), experts, 0, experts - 1).cumsum(0, dtype=torch.int32)
    rows = x[order % tokens if twist == "other tokens" else order // top_k]
    if twist == "masked":
        skipped = (chosen >= experts).unsqueeze(-1)
        inner = torch._grouped_mm(rows.masked_fill(skipped, 0), w1.mT, ends).masked_fill(skipped, 0)
        rows = torch._grouped_mm(halves(inner), w2.mT, ends).masked_fill(skipped, 0)
        inverse = torch.empty_like(order).index_put([order], torch.arange(len(order)))
        return (rows * weights.reshape(-1)[order].unsqueeze(-1))[inverse].view(tokens, top_k, -1).sum(1).to(x.dtype)
    rows = torch._grouped_mm(halves(torch._grouped_mm(rows, w1.mT, ends)), w2.mT, ends)
    rows = rows[order] if twist == "sorted again" else torch.empty_like(rows).index_put([order], rows)
    return (rows.view(tokens, top_k, -1) * weights.unsqueeze(-1)).sum(1).to(x.dtype)


@pytest.mark.parametrize("twist", ["plain", "masked", "other tokens", "sorted again"])
def test_a_mixture_is_one_problem(graphs, twist):
    ids = torch.rand(9, 5 if twist == "masked" else 4).topk(2).indices
    inputs = (draw(9, 64), draw(4, 64, 64) / 8, draw(4, 64, 32), ids, torch.rand(9, 2), twist)
    check(mixture, inputs, ["moe"] if twist in ("plain", "masked") else ["grouped_gemm swiglu", "grouped_gemm"])


def rms_by_hand(x, w, gemma=False, axis=-1):
    wide = x.float()
    unit = wide * torch.rsqrt(wide.pow(2).mean(axis, keepdim=True) + 1e-5)
    return (unit * (1.0 + w.float())).to(x.dtype) if gemma else w * unit.to(x.dtype)


def two_blocks(x, r, w, b):
    first = x + r
    second = first + F.linear(rms_by_hand(first, w), x[0].repeat(8, 1))
    return F.layer_norm(second, [64], w, b), second, x


# Of x[2, 8, 64], a residual like it, a weight and a bias.
NORMS = {
    "llama": (lambda x, r, w, b: rms_by_hand(x, w), ["norm"]),
    "gemma": (lambda x, r, w, b: rms_by_hand(x, w, gemma=True), ["norm"]),
    "functional": (lambda x, r, w, b: F.rms_norm(x, [64], w, 1e-3), ["norm"]),
    "layer": (lambda x, r, w, b: F.layer_norm(x + r, [64], w, b), ["norm"]),
    "residuals": (two_blocks, ["norm", "gemm", "norm"]),
    "another axis": (lambda x, r, w, b: rms_by_hand(x, w, axis=1), []),
    "two axes": (lambda x, r, w, b: F.layer_norm(x, [8, 64]), []),
    "fused by Inductor": (lambda x, r, w, b: (rms_by_hand(x.tanh(), w), rms_by_hand(r, w).tanh()), []),
}


@pytest.mark.parametrize("name", NORMS)
def test_norms(graphs, name):
    function, expected = NORMS[name]
    inputs = draw(2, 8, 64), draw(2, 8, 64), draw(64), draw(64)
    before = [each.clone() for each in inputs]
    check(function, inputs, expected)
    assert all(map(torch.equal, inputs, before))


def by_slices(x, cos, sin, sign=-1):
    first, second = x[..., :32], x[..., 32:]
    return x * cos + torch.cat((-second, first) if sign < 0 else (-first, second), -1) * sin


@pytest.mark.parametrize(
    ("function", "expected"),
    [
        (rotate, ["rotary"]),
        (by_slices, ["rotary"]),
        (lambda x, cos, sin: by_slices(x, cos, sin, 1), []),
        (lambda x, cos, sin: x * cos + torch.cat((-x[..., 40:], x[..., :40]), -1) * sin, []),
        (lambda x, cos, sin: x.exp() * cos + torch.cat((-x[..., 32:], x[..., :32]), -1) * sin, []),
    ],
)
@pytest.mark.filterwarnings("ignore:tilepick recorded no call")
def test_only_a_rotation_is_rotary(graphs, function, expected):
    check(function, (draw(2, 5, 3, 64).transpose(1, 2), draw(5, 64), draw(5, 64)), expected)


def attend(q, k, v, repeat=lambda x: x.repeat_interleave(2, 1), **options):
    return F.scaled_dot_product_attention(q, repeat(k), repeat(v), **options)


def test_attention_reads_shared_heads_with_no_copies(graphs):
    inputs = (draw(2, 4, 9, 64), draw(2, 2, 9, 64), draw(2, 2, 9, 64))
    check(lambda *tensors: attend(*tensors, is_causal=True, scale=0.1), inputs, ["attention"])
    assert tp.report().rows[0].what.kv_heads == 2
    check(lambda *tensors: attend(*tensors, repeat=lambda x: x.repeat(1, 2, 1, 1)), inputs, ["attention"])
    assert tp.report().rows[0].what.kv_heads is None


@pytest.mark.filterwarnings("ignore:tilepick recorded no call")
def test_a_causal_mask_from_the_first_key_is_left(graphs):
    check(lambda *t: attend(*t, is_causal=True), (draw(2, 4, 5, 64), draw(2, 2, 9, 64), draw(2, 2, 9, 64)), [])
    assert "unequal lengths" in str(tp.report())


def behind():
    return torch.arange(4, 9)[:, None] - torch.arange(9)


MASKS = {
    "causal": (lambda: behind() >= 0, {"causal": True}),
    "sliding": (lambda: (behind() >= 0) & (behind() < 3), {"causal": True, "window": 3}),
    "additive": (lambda: (behind() < 0).bfloat16() * torch.finfo(torch.bfloat16).min, {"causal": True}),
    "open": (lambda: behind() > -99, {}),
    "from the first key": (lambda: behind() >= 4, None),
    "a bias": (lambda: (behind() < 0).bfloat16() * -3, None),
    "one row": (lambda: behind()[-1:] < 3, None),
    "by head": (lambda: behind() >= -torch.arange(4).view(1, 4, 1, 1), None),
}


@pytest.mark.parametrize("name", MASKS)
@pytest.mark.filterwarnings("ignore:tilepick recorded no call")
def test_a_mask_that_is_spelled_out_is_known_by_its_values(graphs, name):
    mask, fields = MASKS[name]
    inputs = (draw(2, 4, 5, 64), draw(2, 2, 9, 64), draw(2, 2, 9, 64))
    check(lambda *tensors: attend(*tensors, attn_mask=mask()), inputs, ["attention"])
    problem = tp.report().rows[0].what
    assert (problem.mask != "none") == (fields is None)
    if fields is not None:
        assert (problem.causal, problem.window) == (fields.get("causal", False), fields.get("window"))


CONVOLUTIONS = {
    "sequence": (lambda: nn.Sequential(nn.Conv1d(8, 16, 3, 2, 1), nn.GELU()), (2, 8, 11), ["conv bias+gelu"]),
    "volume": (lambda: nn.Conv3d(8, 16, 2, bias=False), (2, 8, 3, 4, 5), ["conv"]),
    "same": (lambda: nn.Conv2d(8, 8, 3, padding="same", dilation=2, groups=2), (2, 8, 6, 5), ["conv bias"]),
    "transposed": (lambda: nn.ConvTranspose2d(8, 16, 3, 2, 1, 1), (2, 8, 4, 5), ["conv backward_data"]),
    "unknown activation": (lambda: nn.Sequential(nn.Conv2d(8, 8, 3), nn.Hardswish()), (2, 8, 6, 5), ["conv"]),
    "flattened": (lambda: nn.Sequential(nn.Conv2d(8, 8, 3), nn.Flatten()), (2, 8, 6, 5), ["conv bias"]),
}


@pytest.mark.parametrize("name", CONVOLUTIONS)
def test_convolutions_with_the_channels_first(graphs, name):
    layer, shape, expected = CONVOLUTIONS[name]
    check(layer().bfloat16(), (draw(*shape),), expected)


@pytest.mark.parametrize(
    "reader",
    [lambda y: y.as_strided((7, 5), (9, 2)) + 1, lambda y: (y, y[1, 2:], y.view(2, -1))],
    ids=["strided", "views"],
)
def test_a_reader_of_strides_finds_them_unchanged(graphs, reader):
    check(lambda x, weight: reader(F.conv2d(x, weight)), (draw(2, 8, 6, 5), draw(8, 8, 3, 3)), ["conv"])


def test_a_batch_norm_far_from_zero_keeps_its_precision(graphs):
    model, x = nn.Sequential(nn.Conv2d(8, 8, 1, bias=False), nn.BatchNorm2d(8)).bfloat16().eval(), 40 + draw(2, 8, 5, 5)
    wide = copy.deepcopy(model).float()
    for each in (model, wide):
        each[1].running_mean.copy_(wide[0](x.float()).mean((0, 2, 3)).bfloat16())
        each[1].running_var.fill_(0.375)
    compiled = torch.compile(model, backend=tp.backend)
    tuned(lambda: compiled(x))
    assert_close(compiled(x), wide(x.float()))
