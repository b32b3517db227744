"""Checkpoints' quantised tensors in our layouts, and the operators that take them."""

import pytest

from rigs.pytorch import DEVICES, assert_close, draw, torch, tp, tuned
from tilepick.kernels.errors import FieldError

F = torch.nn.functional
FP4 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6])


def words(elements, order=range(8)):
    """Eight elements of the last axis to an int32, `order[0]` in its lowest bits."""
    eights = elements.unflatten(-1, (-1, 8))
    return sum(eights[..., element] << 4 * place for place, element in enumerate(order)).to(torch.int32)


def checkpoint(source, *shape, group=32):
    """A layer's tensors as its format describes them, and the matrix that they stand for."""
    *batch, n, k = shape
    if source.startswith("fp8"):
        sides = {"fp8": (128, 128), "fp8 row": (1, k), "fp8 tensor": (n, k)}[source]
        values = torch.randn(shape).to(torch.float8_e4m3fn)
        scales = (1 + torch.rand(*batch, -(-n // sides[0]), -(-k // sides[1]))) / 16
        spread = scales.repeat_interleave(sides[0], -2).repeat_interleave(sides[1], -1)[..., :n, :k]
        saved = scales.view(batch) if source == "fp8 tensor" else scales
        return {"weight": values, "weight_scale": saved}, values.float() * spread
    q, groups = torch.randint(16, shape), torch.arange(k) // group
    if source == "mxfp4":
        exponents = torch.randint(120, 124, (*batch, n, k // 32))
        blocks = words(q).view(torch.uint8).unflatten(-1, (-1, 16))
        return {"blocks": blocks, "scales": exponents.byte()}, FP4[q] * 2.0 ** (exponents - 127)[..., groups]
    scales = ((1 + torch.rand(*batch, n, k // group)) / 64).bfloat16()
    zeros = torch.full(scales.shape, 8) if source.endswith("symmetric") else torch.randint(1, 16, scales.shape)
    groups = groups[torch.randperm(k)] if source.endswith("reordered") else groups
    awq = (0, 2, 4, 6, 1, 3, 5, 7)
    gptq = {"qweight": words(q).mT, "scales": scales.mT, "g_idx": groups}
    tensors = {
        "gptq": gptq | {"qzeros": words(zeros.mT - 1)},
        "gptq_v2": gptq | {"qzeros": words(zeros.mT)},
        "awq": {"qweight": words(q.mT, awq), "qzeros": words(zeros.mT, awq), "scales": scales.mT},
        "compressed-tensors": {
            "weight_packed": words(q),
            "weight_scale": scales,
            "weight_zero_point": words(zeros.mT).mT,
            "weight_shape": torch.tensor([n, k]),
        },
    }[source.split()[0]]
    return tensors, (q - zeros[..., groups]) * scales.float()[..., groups]


FOUR_BITS = ["gptq", "gptq symmetric", "gptq reordered", "gptq_v2", "awq", "compressed-tensors", "mxfp4"]


@pytest.mark.parametrize("source", [*FOUR_BITS, "fp8", "fp8 row", "fp8 tensor"])
def test_a_packed_weight_is_the_checkpoints(source):
    tensors, matrix = checkpoint(source, 128, 192)
    weight = tp.pack(source.split()[0], tensors)
    assert (weight.zeros is None) == (source == "gptq symmetric" or "fp" in source)
    for each in (weight, weight.in_strips(), *([weight.in_fragments()] if source in FOUR_BITS else [])):
        assert torch.equal(each.dequantised(torch.bfloat16), matrix.bfloat16())
    joined = tp.pack(source.split()[0], tensors, tensors).dequantised(torch.bfloat16)
    assert torch.equal(joined, torch.cat([matrix, matrix]).bfloat16())


def test_what_cannot_be_reordered_is_refused():
    with pytest.raises(FieldError, match="whole tiles of 16 rows by 32"):
        tp.pack("mxfp4", checkpoint("mxfp4", 24, 64)[0]).in_strips()
    with pytest.raises(FieldError, match="these are in strips"):
        tp.pack("mxfp4", checkpoint("mxfp4", 16, 64)[0]).in_strips().in_fragments()


def test_what_cannot_be_packed_is_refused():
    tensors, _ = checkpoint("gptq reordered", 16, 64)
    refusals = {
        "needs the tensor 'qzeros'": {"qweight": tensors["qweight"]},
        "sizes of 4-bit": tensors | {"qzeros": tensors["qzeros"].repeat(1, 2)},
        "none of group32": checkpoint("gptq", 16, 64, group=16)[0],
        "shard": tensors | {"g_idx": torch.zeros(64, dtype=torch.int32)},
        "int32 or uint8": tensors | {"qweight": tensors["qweight"].float()},
    }
    for message, layer in refusals.items():
        with pytest.raises(FieldError, match=message):
            tp.pack("gptq", layer)
    with pytest.raises(FieldError, match="grouped alike"):
        tp.pack("gptq", tensors, checkpoint("gptq", 16, 64)[0])


def launched(work, device):
    """What PyTorch gives, and what our kernels give."""
    before = work()
    tuned(work, device)
    after = work()
    assert tp.report().launched == 1
    return before, after


def packed_on(device, source, *shape):
    source, strips, _ = source.partition(" in strips")
    if strips and device != "cpu" and not torch.version.hip:
        pytest.skip("needs an AMD GPU")
    tensors, matrix = checkpoint(source, *shape)
    weight = tp.pack(source.split()[0], {name: each.to(device) for name, each in tensors.items()})
    return weight.in_strips() if strips else weight, matrix


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("source", ["gptq reordered", "mxfp4", "awq in strips"])
def test_a_four_bit_layer(launches, device, source):
    weight, matrix = packed_on(device, source, 48, 96)  # its rows of zero points are not whole bytes
    x, bias = draw(2, 5, 96, device=device), draw(48, device=device)
    gate, up = F.linear(x.float().cpu(), matrix, bias.float().cpu()).chunk(2, -1)
    for result in launched(lambda: tp.quantised_linear(x, weight, bias, "swiglu"), device):
        assert_close(result, F.silu(gate) * up)


@pytest.mark.slow
@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("source", ["bf16", "fp8", "fp8 tensor", "awq", "mxfp4", "fp8 in strips"])
def test_experts_in_each_format(launches, device, source):
    shapes = (4, 256, 128), (4, 128, 128)
    if source == "bf16":
        (w1, first), (w2, second) = [(w.to(device), w.float()) for w in (draw(*shape) / 8 for shape in shapes)]
    else:
        (w1, first), (w2, second) = [packed_on(device, source, *shape) for shape in shapes]
    x, logits = draw(7, 128), torch.randn(7, 4)
    weights, ids = logits.softmax(-1).topk(2)
    gate, up = torch.einsum("th,tkih->tki", x.float(), first[ids]).chunk(2, -1)
    wanted = torch.einsum("tki,tkhi,tk->th", F.silu(gate) * up, second[ids], weights)
    routing = tp.Router(logits.to(device), 2, renormalise=False)
    routing = (ids.int().to(device), weights.to(device)) if source == "awq" else routing
    for result in launched(lambda: tp.moe(x.to(device), w1, w2, routing), device):
        assert_close(result, wanted)
    assert tp.moe(x[:0], w1, w2, tp.Router(logits[:0], 2)).shape == (0, 128)
