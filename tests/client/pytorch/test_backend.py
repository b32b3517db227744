"""The torch.compile back end on whole models: updates, training, varying sizes and the report."""

import copy
import shlex
import tomllib
from collections import Counter
from importlib.metadata import EntryPoint
from pathlib import Path

import pytest

from rigs.backend import check, halves, ours
from rigs.pytorch import DEVICES, assert_close, device_of, draw, needs_gpu, snapshot_for, torch, tp, tuned
from rigs.torch_models import build
from tilepick.client import Dispatcher
from tilepick.client.torch.tuning import surveying
from tilepick.dispatcher.snapshot import Snapshot
from tilepick.kernels.problem import parse_key

pytestmark = pytest.mark.usefixtures("fresh")

nn, F = torch.nn, torch.nn.functional
ROOT = Path(__file__).parents[3]

RESNET = ["conv column_scale+column_shift+relu", "conv column_scale+column_shift+residual+relu", "conv bias"]
LLAMA = [
    "gemm joined3",
    "rotary",
    "rotary",
    "attention",
    "gemm",
    "gemm joined2 swiglu",
    "gemm residual",
    "norm",
    "norm",
]


def check_updates(name, expected, device="cpu", **options):
    model, inputs = build(name, device, torch.contiguous_format)
    compiled = check(model, inputs, expected, **options)
    before = compiled(*inputs).clone()
    for tensor in model.state_dict().values():  # in a way that no version counter sees
        tensor.data.copy_(tensor.flip(0) if tensor.dim() else tensor)
    for _ in range(3):
        after = compiled(*inputs)
        assert_close(after, model(*inputs))
    assert (after - before).norm() > 0.1 * before.norm()


@pytest.mark.parametrize(("name", "expected"), [("resnet", RESNET), ("llama", LLAMA)])
def test_whole_models_follow_their_weights(graphs, name, expected):
    check_updates(name, expected)


@pytest.mark.slow
@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(("name", "expected"), [("resnet", RESNET), ("llama", LLAMA)])
@pytest.mark.sampled(1)
def test_whole_models_through_inductor(launches, name, expected, device):
    check_updates(name, expected, device, mode="reduce-overhead" if device == "cuda" else None)
    # Had Inductor laid an argument out otherwise, its operator would have met an untuned problem.
    assert all(plan.launcher for plan in tp.state.STATE.thread.plans.values()) and len(launches) >= len(expected)


def check_training(name, device="cpu", autocast=False):
    model, inputs = build(name, device, torch.contiguous_format)
    if autocast:
        model, inputs = model.float(), [each.float() for each in inputs]
    exact_model, compiled = copy.deepcopy(model).float(), torch.compile(model, backend=tp.backend)

    @torch.enable_grad()
    def gradients(model, inputs, autocast):
        with torch.autocast(device, torch.bfloat16, enabled=autocast):
            loss = model(*inputs).float().square().sum()
        return torch.cat([each.flatten().float() for each in torch.autograd.grad(loss, list(model.parameters()))])

    exact, plain = gradients(exact_model, [each.float() for each in inputs], False), gradients(model, inputs, autocast)
    tuned(lambda: gradients(compiled, inputs, autocast), device)
    assert (gradients(compiled, inputs, autocast) - exact).norm() < 2 * (plain - exact).norm()
    launched = [row.what for row in tp.report().rows if row.kernel]
    if name == "resnet":
        assert {problem.direction for problem in launched} == {"forward", "backward_data", "backward_weight"}
    else:
        assert {problem.layout for problem in launched if problem.op == "gemm"} == {"rcr", "rrr", "crr"}
        assert "backward" in {problem.direction for problem in launched if problem.op == "attention"}


@pytest.mark.parametrize(("name", "autocast"), [("resnet", False), ("llama", True)])
def test_training(graphs, name, autocast):
    check_training(name, autocast=autocast)
    masks = [node.args[-1] for node in graphs[-1].nodes if node.target == torch.ops.aten.convolution_backward.default]
    assert not any(mask[0] or mask[1] for mask in masks)


@pytest.mark.slow
@pytest.mark.parametrize("device", DEVICES)
def test_training_through_inductor(device):
    check_training("resnet", device)


@needs_gpu
@pytest.mark.gpu
def test_fp32_is_left_where_pytorch_may_use_tf32(monkeypatch):
    layer, x = nn.Linear(64, 64).cuda(), torch.randn(8, 64).cuda()
    monkeypatch.setattr(torch.backends.cuda.matmul, "allow_tf32", True)
    check(layer, (x,), [])


def test_what_has_no_winner_is_left_to_inductor_until_use_brings_one(graphs, launches):
    model, x = nn.Sequential(nn.Linear(64, 32), nn.ReLU()).bfloat16(), draw(8, 64)
    fused, plain = (parse_key(f"gemm:m=8,n=32,k=64,dtype=bf16,epilogue={text}") for text in ("bias+relu", "bias"))
    compiled = torch.compile(model, backend=tp.backend)

    def run(snapshot):
        tp.use(Dispatcher(snapshot, "cpu"))
        with tp.record() as calls:
            for _ in range(2):
                assert_close(compiled(x), model(x))
        return calls, [node.args[-1] for node in ours(graphs[-1])]

    assert run(Snapshot()) == ({fused: 2}, [])
    assert shlex.split(tp.report().command) == ["tilepick", "tune", fused.key, "--device", "cpu"]
    assert (tp.report().reached, tp.report().launched) == (1, 0)
    assert run(snapshot_for([fused], device_of("cpu"), vendor_us=0.5)) == ({plain: 2}, [])
    assert len(graphs) == 1 and not launches
    assert run(snapshot_for([plain], device_of("cpu"))) == ({fused: 2}, [plain.epilogue])
    assert run(snapshot_for([plain, fused], device_of("cpu"))) == ({fused: 2}, [fused.epilogue])
    (row,) = tp.report().rows
    assert (row.what, row.calls, row.flops, tp.report().saved_us) == (fused, 2, 2 * fused.flops, 2)
    assert row.kernel in str(tp.report()) and "2.00x" in str(tp.report())


@pytest.mark.parametrize(("inductor_us", "fused"), [(1.5, True), (0.5, False), (0, False)])
def test_a_fusion_has_to_beat_inductor_in_a_graph_but_not_in_an_eager_call(graphs, launches, inductor_us, fused):
    x, weight = draw(8, 64), draw(32, 64)
    compiled = torch.compile(lambda x: halves(F.linear(x, weight)), backend=tp.backend)
    tuned(lambda: compiled(x), inductor_us=inductor_us)
    expected = compiled(x)
    assert bool(launches) == bool(ours(graphs[-1])) == fused
    launches.clear()
    assert_close(tp.linear(x, weight, epilogue="swiglu"), expected)
    assert launches


def test_one_graph_serves_and_counts_all_sizes(graphs, launches):
    layer = nn.Linear(64, 32).bfloat16()
    compiled = torch.compile(layer, backend=tp.backend, dynamic=True)
    tuned(lambda: [compiled(draw(3, rows, 64)) for rows in (5, 6)])
    with tp.record() as calls:
        for rows in (5, 6, 7, 7):
            x = draw(3, rows, 64)
            assert_close(compiled(x), layer(x))
    assert {problem.m: count for problem, count in calls.items()} == {15: 1, 18: 1, 21: 2}
    assert {row.what.m: bool(row.kernel) for row in tp.report().rows} == {15: True, 18: True, 21: False}
    assert len(graphs) == 1 and launches


@pytest.mark.parametrize("name", ["llama", "resnet"])
def test_symbolic_sizes_forwards_and_backwards(graphs, launches, name):
    model, (x, *tables) = build(name, layout=torch.contiguous_format)
    compiled = torch.compile(model, backend=tp.backend, dynamic=True)

    @torch.enable_grad()
    def run(model, copies):
        output = model(torch.cat([x] * copies), *tables)
        return [output, *torch.autograd.grad(output.float().square().sum(), list(model.parameters())[-1:])]

    tuned(lambda: [run(compiled, copies) for copies in (3, 5)])
    for copies in (3, 5, 7):
        launches.clear()
        for got, exact in zip(run(compiled, copies), run(model, copies), strict=True):
            assert_close(got, exact)
        assert bool(launches) == (copies != 7)
    assert len(graphs) == 2


def test_a_fusion_is_not_kept_for_all_sizes_on_the_evidence_of_one(graphs):
    weight = nn.Parameter(draw(32, 64))
    compiled = torch.compile(lambda x: halves(F.linear(x, weight)), backend=tp.backend, dynamic=True)
    dispatcher = tuned(lambda: compiled(draw(8, 64)))
    compiled(draw(8, 64))
    assert not ours(graphs[-1]) and [problem.epilogue for problem in tp.report().untuned] == [""]
    tp.use(dispatcher, predicted=True)
    compiled(draw(8, 64))
    assert ours(graphs[-1])


def test_a_misaligned_weight_is_its_own_problem(graphs, launches):
    layer = nn.Linear(64, 32).bfloat16()
    layer.weight.data = torch.frombuffer(bytearray(2 * 2049), dtype=torch.bfloat16, offset=2).view(32, 64).normal_()
    check(layer, (draw(8, 64),), ["gemm bias"])
    assert tp.report().rows[0].what.align == 2 and launches


def test_the_report_covers_eager_calls_and_gives_reasons():
    model, inputs = build("resnet", layout=torch.contiguous_format)
    for _ in range(3):
        tp.switch(model)(*inputs)
    with surveying():
        torch.compile(torch.mm, backend=tp.backend)(torch.ones(4, 5).double(), torch.ones(5, 6).double())
    flops = Counter()
    for row in tp.report().rows:
        flops[row.reason] += row.flops
    convolutions = 2 * 2 * 16 * (81 * 16 * (9 + 1) + 16 * 8 * 9)
    assert [(reason[:21], total) for reason, total in flops.items()] == [
        ("its channels are not ", 3 * convolutions),
        ("we have no kernel for", 2 * 4 * 5 * 6),
    ]


def test_the_entry_point_names_the_back_end():
    points = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["entry-points"]["torch_dynamo_backends"]
    assert EntryPoint("tilepick", points["tilepick"], "torch_dynamo_backends").load() is tp.backend
