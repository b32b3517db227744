"""Each operator against PyTorch in double precision, on our kernels and on the way round them."""

from concurrent.futures import ThreadPoolExecutor
from functools import partial

import pytest

from rigs.pytorch import DEVICES, assert_close, draw, needs_gpu, tp, tuned
from tilepick.kernels.errors import FieldError

torch = pytest.importorskip("torch")
F = torch.nn.functional


def check(launches, work, exact, device="cpu"):
    assert_close(work(), exact)
    assert not launches
    tuned(work, device)
    output = work()
    assert launches
    assert_close(output, exact)
    return output


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("view", ["packed", "last token", "vector", "part of the weight", "transposed weight"])
def test_linear_follows_the_strides(launches, device, view):
    x, weight = draw(3, 5, 512, device=device), draw(72, 512, device=device)
    x = {"last token": x[:, -1], "vector": x[1, 2]}.get(view, x)
    if view == "part of the weight":
        weight = draw(72, 1024, device=device)[:, 512:]
    if view == "transposed weight":
        weight = weight.t().contiguous().t()
    output = check(launches, partial(tp.linear, x, weight), F.linear(x.double(), weight.double()), device)
    assert output.is_contiguous()


@pytest.mark.parametrize("device", DEVICES)
def test_linear_applies_its_stages_in_order(launches, device):
    x, weight, bias, residual = (draw(*shape, device=device) for shape in ((2, 9, 64), (40, 64), (40,), (2, 9, 40)))
    scale = torch.tensor(0.125, device=device)
    exact = F.gelu(x.double() @ weight.double().t() * 0.125 + bias) + residual
    check(launches, partial(tp.linear, x, weight, bias, "gelu", residual=residual, scale=scale), exact, device)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("biased", [False, True])
def test_a_gated_pair_is_one_gemm_wherever_its_weights_lie(launches, device, biased):
    x, (up, _, gate) = draw(7, 64, device=device), draw(3, 48, 64, device=device) / 8
    biases = [draw(48, device=device) for _ in "gu"] if biased else [None, None]
    left, right = (F.linear(x, weight, bias).double() for weight, bias in zip((gate, up), biases, strict=True))
    check(launches, partial(tp.joined_linear, x, [gate, up], biases, "swiglu"), F.silu(left) * right, device)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("widths", [(128, 64), (256, 128, 128)])
def test_sibling_layers_are_one_gemm(launches, device, widths):
    x = draw(2, 7, 64, device=device)
    weights, biases = [draw(n, 64, device=device) for n in widths], [8 * draw(n, device=device) for n in widths]
    exact = F.linear(x.double(), torch.cat(weights).double(), torch.cat(biases).double())
    check(launches, partial(tp.joined_linear, x, weights, biases), exact, device)
    results = tp.linears(x, weights, biases)
    assert [each.shape[-1] for each in results] == list(widths) and all(each.is_contiguous() for each in results)
    assert_close(
        torch.ops.tilepick.joined_linear(x, *weights[:2], None, *biases[:2], None, ""), torch.cat(results[:2], -1)
    )


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("k", [64, 20])
def test_grouped_mm(launches, device, k):
    a, b, bias = draw(50, k, device=device), draw(3, 24, k, device=device).mT, draw(3, 24, device=device)
    offsets = torch.tensor([17, 17, 50], dtype=torch.int32, device=device)
    exact = torch.cat([a[:17].double() @ b[0].double() + bias[0], a[17:].double() @ b[2].double() + bias[2]]).relu()
    check(launches, partial(tp.grouped_mm, a, b, offsets, bias, "relu"), exact, device)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("depth", [(), (4,)])
def test_conv_gives_pytorchs_values_and_layout(launches, device, depth):
    layout, convolve = (torch.channels_last_3d, F.conv3d) if depth else (torch.channels_last, F.conv2d)
    x = draw(2, 64, *depth, 9, 12, device=device).contiguous(memory_format=layout)
    weight = draw(72, 64, *depth, 3, 2, device=device).contiguous(memory_format=layout) / 16
    bias, geometry = draw(72, device=device), ((*depth, 2, 1), 1, (1, 1, 2)[-2 - len(depth) :])
    plain = convolve(x.double(), weight.double(), bias.double(), *geometry)
    residual = draw(*plain.shape, device=device).contiguous(memory_format=layout)
    work = partial(tp.conv, x, weight, bias, *geometry, epilogue="residual+relu", residual=residual)
    assert check(launches, work, (plain + residual).relu(), device).is_contiguous(memory_format=layout)


@needs_gpu
@pytest.mark.gpu
def test_the_vendors_fused_convolution_runs_where_it_won(launches):
    x, weight = (draw(16, 16, side, side, device="cuda").to(memory_format=torch.channels_last) for side in (9, 3))
    bias = draw(16, device="cuda")
    work = partial(tp.conv, x, weight, bias, epilogue="relu")
    tuned(work, "cuda", vendor_us=0.5, vendor_suffix="_fused")
    assert_close(work(), F.conv2d(x.double(), weight.double(), bias.double()).relu())


def attend(q, k, v, window=None):
    """One sequence, causal, with the last query on the last key."""
    k, v = (each.double().repeat_interleave(len(q) // len(k), 0) for each in (k, v))
    visible = torch.ones(q.shape[1], k.shape[1], dtype=torch.bool, device=q.device).tril(k.shape[1] - q.shape[1])
    if window:
        visible = visible.triu(k.shape[1] - q.shape[1] - window + 1)
    return (q.double() @ k.mT / 8).masked_fill(~visible, -torch.inf).softmax(-1).nan_to_num() @ v


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(("queries", "window"), [(40, None), (1, None), (7, None), (45, None), (40, 9)])
def test_attention_aligns_its_mask_at_the_last_key(launches, device, queries, window):
    q = draw(2, queries, 6, 64, device=device)[:, :, :4].transpose(1, 2)
    k, v = draw(2, 2, 2, 48, 64, device=device)[:, :, :, :40]
    exact = torch.stack([attend(*sequence, window) for sequence in zip(q, k, v, strict=True)])
    output = check(launches, partial(tp.attention, q, k, v, causal=True, window=window), exact, device)
    assert output.transpose(1, 2).is_contiguous()


@pytest.mark.parametrize("device", DEVICES)
def test_paged_attention_reads_only_each_sequences_keys(launches, device):
    q, (k, v) = draw(2, 4, 1, 64, device=device), draw(2, 9, 2, 16, 64, device=device)
    k[1, :, 4:] = v[1, :, 4:] = k[0] = v[0] = torch.nan
    lengths, table = (torch.tensor(each, dtype=torch.int32, device=device) for each in ([20, 16], [[8, 1], [3, -1]]))
    first = attend(q[0], *(torch.cat([pool[8], pool[1, :, :4]], 1) for pool in (k, v)))
    work = partial(tp.attention, q, k, v, kv_lengths=lengths, page_table=table)
    check(launches, work, torch.stack([first, attend(q[1], k[3], v[3])]), device)


@pytest.mark.parametrize("options", [{"is_causal": True}, {"attn_mask": torch.eye(5, 9, dtype=torch.bool)}])
def test_the_stand_in_keeps_pytorchs_meaning(launches, options):
    q, k, v = draw(1, 2, 5, 64), draw(1, 2, 9, 64), draw(1, 2, 9, 64)
    tuned(lambda: (tp.attention(q, k, v), tp.attention(q, k, v, causal=True)))
    theirs = F.scaled_dot_product_attention(q, k, v, **options)
    assert torch.equal(tp.scaled_dot_product_attention(q, k, v, **options), theirs)


def test_what_our_kernels_cannot_take_goes_to_pytorch(launches):
    x, weight = draw(4, 64), draw(16, 64)
    tuned(partial(tp.linear, x, weight))
    unaligned = draw(4 * 64 + 1)[1:].view(4, 64)
    for each in (unaligned, x._neg_view(), x[:0], draw(64, 4).t(), draw(1, 64).expand(4, 64), draw(2, 3, 64)[:, :2]):
        assert torch.equal(tp.linear(each, weight), F.linear(each, weight))
    assert torch.equal(tp.linear(x.double(), weight.double()), F.linear(x.double(), weight.double()))
    assert_close(tp.linear(x.float(), weight.float().to_sparse()), F.linear(x, weight))
    assert_close(tp.linear(x, weight, residual=weight[0, :16]), F.linear(x, weight) + weight[0, :16])
    assert_close(torch.vmap(partial(tp.linear, weight=weight))(x.expand(2, 4, 64))[1], F.linear(x, weight))
    with torch.autocast("cpu", torch.float16):
        assert tp.linear(x, weight).dtype == torch.float16
    image, filters = draw(1, 8, 5, 5), draw(8, 8, 1, 1)
    assert tp.conv(image, filters).stride() == F.conv2d(image, filters).stride()
    assert not launches


def test_bad_arguments_are_refused(launches):
    x, weight = draw(4, 64), draw(16, 64)
    with pytest.raises(RuntimeError, match="cannot be multiplied"):
        tp.linear(x, weight[:, :32])
    with pytest.raises(FieldError, match="unknown stage"):
        tp.linear(x, weight, epilogue="tanh")
    with pytest.raises(FieldError, match="has no tensor"):
        tp.linear(x, weight, epilogue="residual")


@pytest.mark.parametrize("call", [tp.linear, lambda *t: torch.ops.tilepick.linear(*t, None, None, "")])
def test_untuned_gradients_are_pytorchs(launches, call):
    tensors = [draw(*shape).requires_grad_() for shape in ((4, 64), (16, 64), (16,))]
    ours, theirs = (torch.autograd.grad(f(*tensors).square().sum(), tensors) for f in (call, F.linear))
    assert all(map(torch.equal, ours, theirs))
    assert not launches


def test_forward_and_grouped_gradients(launches):
    x, weight, tangent = draw(4, 64), draw(16, 64), draw(4, 64)
    tuned(partial(tp.linear, x, weight))
    forward_ad = torch.autograd.forward_ad
    with forward_ad.dual_level():
        output = tp.linear(forward_ad.make_dual(x, tangent), weight)
        assert_close(forward_ad.unpack_dual(output).tangent, F.linear(tangent, weight))
    b = draw(2, 64, 16).requires_grad_()
    tp.grouped_mm(x, b, torch.tensor([1, 4], dtype=torch.int32)).sum().backward()
    assert_close(b.grad, torch.stack([x[:1].sum(0), x[1:].sum(0)]).unsqueeze(-1).expand_as(b))


@pytest.mark.parametrize("device", DEVICES)
def test_threads_do_not_share_arguments(launches, device):
    xs, weight = draw(4, 8, 512, device=device), draw(64, 512, device=device)
    tuned(partial(tp.linear, xs[0], weight), device)
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(lambda x: [tp.linear(x, weight) for _ in range(50)], xs))
    assert len(launches) >= 200
    for x, outputs in zip(xs, results, strict=True):
        assert_close(torch.stack(outputs), F.linear(x, weight).expand(50, -1, -1))


@needs_gpu
@pytest.mark.gpu
def test_a_graph_replays_a_chain_that_was_first_seen_under_capture(launches):
    x, weight = draw(8, 512, device="cuda"), draw(512, 512, device="cuda") / 23
    tuned(partial(tp.linear, x, weight), "cuda")
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        output = tp.linear(tp.linear(tp.linear(x, weight), weight), weight)
    assert launches
    for _ in range(3):
        x.normal_()
        graph.replay()
        assert_close(output, x.double() @ torch.linalg.matrix_power(weight.double().t(), 3))


@pytest.mark.slow
def test_compiled_gradients_and_the_registrations(launches):
    x, weight = draw(4, 64), draw(16, 64).requires_grad_()
    output = torch.compile(tp.linear, fullgraph=True, backend="aot_eager")(x, weight, None, "relu")
    ours, theirs = (torch.autograd.grad(y.sum(), weight)[0] for y in (output, F.linear(x, weight).relu()))
    assert torch.equal(ours, theirs)
    image, q = draw(2, 8, 8, 8).to(memory_format=torch.channels_last), draw(1, 5, 2, 64).transpose(1, 2)
    ops, offsets, weight = torch.ops.tilepick, torch.tensor([1, 4], dtype=torch.int32), weight.detach()
    geometry = ([1, 1], [1, 1], [1, 1], 1)
    for operator, arguments in {
        ops.launch_linear: (x, weight, None, None, None, "swiglu"),
        ops.launch_linears: (x, weight, -weight, None, None, None, None, ""),
        ops.launch_grouped_mm: (x, draw(2, 64, 8), offsets, None, None, ""),
        ops.launch_conv: (image, -image, None, None, *geometry, "relu"),
        ops.launch_conv_gradient: (image, -image, None, [8, 8, 3, 3], *geometry),
        ops.launch_rotary: (q, draw(5, 64), draw(5, 64)),
        ops.launch_attention: (q, -q, 2 * q, None, None, True, 3, None),
    }.items():
        torch.library.opcheck(operator.default, arguments)
