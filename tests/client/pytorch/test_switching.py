"""Recording and switching whole models, which stay the caller's."""

import copy
import gc
import io
import types
import weakref
from collections import Counter

import pytest

from rigs.pytorch import DEVICES, assert_close, draw, torch, tp, tuned
from rigs.torch_models import build
from tilepick.formats.options import Options
from tilepick.formats.reading import read_workload
from tilepick.kernels.errors import FieldError

nn, F = torch.nn, torch.nn.functional


@pytest.fixture(autouse=True)
def inference(launches):
    with torch.no_grad():
        yield


def recorded(model, *inputs):
    with tp.record(model) as calls:
        model(*inputs)
    return calls


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(("name", "operations"), [("llama", {"gemm": 7, "attention": 1}), ("resnet", {"conv": 3})])
def test_a_switched_model_gives_the_same_outputs(launches, name, operations, device):
    model, inputs = build(name, device)
    expected = model(*inputs)
    assert Counter(problem.op for problem in recorded(model, *inputs).elements()) == operations
    tp.switch(model)
    for _ in range(2):
        assert torch.equal(model(*inputs), expected)
    tuned(lambda: model(*inputs), device)
    for _ in range(2):
        launches.clear()
        assert_close(model(*inputs), expected)
        assert len(launches) >= sum(operations.values())
    launches.clear()
    assert torch.equal(tp.restore(model)(*inputs), expected) and not launches


def test_no_parameter_moves_and_no_class_changes():
    (model, inputs), (other, _) = build("llama"), build("llama")
    handles = model.share_memory().state_dict()

    def inspect():
        places = [(each.data_ptr(), each.untyped_storage().nbytes(), each.is_shared()) for each in model.parameters()]
        return places, [type(module) for module in model.modules()]

    before, attributes = inspect(), [set(vars(module)) for module in model.modules()]
    tp.switch(model)
    tuned(lambda: model(*inputs))
    model(*inputs)
    assert inspect() == before
    for name, tensor in other.state_dict().items():
        handles[name].copy_(tensor)
    assert_close(model(*inputs), other(*inputs))
    assert [set(vars(module)) for module in tp.restore(model).modules()] == attributes


@pytest.mark.parametrize("way", ["save_model", "save_state"])
def test_accelerate_saves_every_weight(tmp_path, way):
    accelerator = pytest.importorskip("accelerate").Accelerator(cpu=True)
    model = tp.switch(build("llama")[0])
    if way == "save_model":
        accelerator.save_model(model, tmp_path)
    else:
        accelerator.prepare(model)
        accelerator.save_state(tmp_path)
    saved = pytest.importorskip("safetensors.torch").load_file(tmp_path / "model.safetensors")
    torch.testing.assert_close(saved, dict(model.state_dict()), rtol=0, atol=0)


def tiled(layer, x, weight, bias):
    return F.conv2d(F.pad(x, (1, 1, 1, 1), mode="circular"), weight, bias)


def doubled(function):
    return lambda *arguments, **keywords: 2 * function(*arguments, **keywords)


class Twice(nn.Module):
    def forward(self, weight):
        return 2 * weight


def convolution(model):
    return model.first[0]


PATCHES = {
    "padding_mode": ("resnet", lambda m, patch: patch(convolution(m), "padding_mode", "circular")),
    "_conv_forward": (
        "resnet",
        lambda m, patch: patch(convolution(m), "_conv_forward", types.MethodType(tiled, convolution(m))),
    ),
    "F.conv2d": ("resnet", lambda m, patch: patch(F, "conv2d", doubled(F.conv2d))),
    "Linear.forward": ("llama", lambda m, patch: patch(nn.Linear, "forward", doubled(nn.Linear.forward))),
    "Linear.__call__": ("llama", lambda m, patch: patch(nn.Linear, "__call__", doubled(nn.Linear.__call__))),
    "F.linear": ("llama", lambda m, patch: patch(F, "linear", doubled(F.linear))),
    "attention": (
        "llama",
        lambda m, patch: patch(F, "scaled_dot_product_attention", doubled(F.scaled_dot_product_attention)),
    ),
    "a class's forward": ("llama", lambda m, patch: patch(type(m.mlp), "forward", doubled(type(m.mlp).forward))),
    "a layer's forward": ("llama", lambda m, patch: patch(m.mlp.up, "forward", doubled(m.mlp.up.forward))),
    "hook": ("llama", lambda m, patch: m.mlp.up.register_forward_hook(lambda _, __, output: 5 * output)),
    "pre-hook": ("llama", lambda m, patch: m.attention.v.register_forward_pre_hook(lambda _, x: -3 * x[0])),
    "parametrization": (
        "llama",
        lambda m, patch: nn.utils.parametrize.register_parametrization(m.mlp.up, "weight", Twice()),
    ),
    "negated view": ("llama", lambda m, patch: patch(m.mlp.up, "weight", nn.Parameter(m.mlp.up.weight._neg_view()))),
}


@pytest.mark.parametrize("when", ["before", "after"])
@pytest.mark.parametrize("change", PATCHES)
def test_a_switched_model_computes_what_the_patched_one_does(launches, monkeypatch, change, when):
    name, apply = PATCHES[change]
    model, inputs = build(name)
    unpatched = model(*inputs)
    if when == "after":
        tp.switch(model)
        tuned(lambda: model(*inputs))
        model(*inputs)
    apply(model, monkeypatch.setattr)
    if when == "before":
        tp.switch(model)
        tuned(lambda: model(*inputs))
    launches.clear()
    outputs = [model(*inputs), model(*inputs)]
    assert launches
    tp.use()
    outputs += [model(*inputs), model(*inputs)]
    expected = tp.restore(model)(*inputs)
    assert (expected - unpatched).norm() > 0.02 * expected.norm()
    for output in outputs:
        assert_close(output, expected)


def test_a_mode_of_the_callers_sees_pytorchs_functions(launches):
    class Doubling(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, function, types, arguments=(), keywords=None):
            return (doubled(function) if function is F.linear else function)(*arguments, **keywords or {})

    layer, x = tp.switch(nn.Linear(64, 16).bfloat16()), draw(4, 64)
    tuned(lambda: layer(x))
    with torch.device("cpu"):
        plain = layer(x)
    assert launches
    with Doubling():
        assert_close(layer(x), 2 * plain)


class Tagged(nn.Parameter):
    pass


class Negating(nn.Parameter):
    @classmethod
    def __torch_function__(cls, function, types, arguments=(), keywords=None):
        with torch._C.DisableTorchFunctionSubclass():
            result = function(*arguments, **keywords or {})
        return -result if function is F.linear else result


class Transposed(nn.Module):
    """As GPT-2's layers are."""

    def __init__(self):
        super().__init__()
        self.weight, self.bias = nn.Parameter(draw(64, 16)), nn.Parameter(draw(16))

    def forward(self, x):
        return torch.addmm(self.bias, x, self.weight)


@pytest.mark.parametrize("kind", ["plain subclass", "other subclass", "misaligned", "offloaded", "addmm"])
def test_weights_of_every_kind(launches, kind):
    layer, x = Transposed() if kind == "addmm" else nn.Linear(64, 16).bfloat16(), draw(4, 64)
    if kind.endswith("subclass"):
        layer.weight = (Tagged if kind == "plain subclass" else Negating)(layer.weight.data)
    elif kind == "misaligned":
        layer.weight.data = draw(16 * 64 + 1)[1:].view(16, 64)
    elif kind == "offloaded":  # the hook that `device_map` gives a layer
        pytest.importorskip("accelerate").cpu_offload(layer, torch.device("cpu"))
    model = nn.Sequential(layer, nn.Linear(16, 8).bfloat16())
    expected = model(x)
    tp.switch(model)
    tuned(lambda: model(x))
    with tp.record() as calls:
        assert_close(model(x), expected)
    assert len(launches) >= len(calls) == (1 if kind == "other subclass" else 2)


def test_copies_pickles_and_replicas_are_plain_models(launches):
    model, inputs = build("llama")
    expected, file = model(*inputs), io.BytesIO()
    torch.save(tp.switch(model), file)
    tuned(lambda: model(*inputs))
    assert b"tilepick" not in file.getvalue()
    file.seek(0)
    for other in (torch.load(file, weights_only=False), copy.deepcopy(model)):
        assert torch.equal(other(*inputs), expected)
    replica = model.mlp.up._replicate_for_data_parallel()
    replica.weight, replica.bias = torch.zeros_like(model.mlp.up.weight), None
    assert not replica(inputs[0]).any() and not launches


def test_deleting_a_switched_model_frees_it_at_once():
    model, inputs = build("llama")
    tp.switch(model)(*inputs)
    weight = weakref.ref(model.mlp.up.weight)
    gc.disable()
    try:
        del model
        assert weight() is None
    finally:
        gc.enable()


@pytest.mark.parametrize("name", ["llama", "resnet"])
def test_the_recorded_file_is_a_workload_even_with_no_weights(tmp_path, name):
    model, inputs = build(name)
    with tp.record(model, tmp_path / "workload.txt") as calls:
        model(*inputs)
    assert all(module._compiled_call_impl is None for module in model.modules())
    assert read_workload(tmp_path / "workload.txt", Options()).calls == calls
    model, inputs = build(name, "meta")
    with torch.device("meta"):
        unweighted = recorded(model, *inputs)
    assert unweighted == calls


def test_a_recording_that_fails_or_is_empty_keeps_the_earlier_file(tmp_path):
    model, path = nn.Linear(8, 8), tmp_path / "workload.txt"
    path.write_text("earlier")
    with pytest.raises(RuntimeError), tp.record(model, path):
        model(model(torch.randn(8))[:4])
    with pytest.warns(UserWarning, match="no call"), tp.record(model, path), torch.autocast("cpu"):
        model(torch.randn(8))
    assert path.read_text() == "earlier"
    with pytest.raises(FieldError, match="no folder"), tp.record(model, tmp_path / "absent" / "workload.txt"):
        pass


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(("name", "problems"), [("llama", 7 * 3), ("resnet", 3 * 3 - 1)])
def test_training_runs_on_our_gradients(launches, name, problems, device):
    model, inputs = build(name, device)

    @torch.enable_grad()
    def gradients():
        return torch.autograd.grad(model(*inputs).square().sum(), list(model.parameters()))

    expected = gradients()
    tp.switch(model)
    assert all(map(torch.equal, gradients(), expected))
    tuned(gradients, device)
    for got, exact in zip(gradients(), expected, strict=True):
        assert (got - exact).norm() < 0.03 * exact.norm()
    assert len(launches) >= problems


def test_a_trained_layers_result_may_be_changed_in_place_and_differentiated_twice():
    model, x = nn.Sequential(nn.Linear(8, 8), nn.ReLU(inplace=True), nn.Linear(8, 8)), torch.randn(2, 3, 8)

    @torch.enable_grad()
    def penalty():
        (slope,) = torch.autograd.grad(model(x.requires_grad_()).square().sum(), x, create_graph=True)
        return torch.autograd.grad(slope.square().sum(), list(model.parameters()))

    expected = penalty()
    with tp.record(model):
        torch.testing.assert_close(penalty(), expected)


@pytest.mark.parametrize("hooked", [False, True])
def test_a_switched_model_compiles_whole(hooked):
    torch.compiler.reset()
    model, inputs = build("llama")
    if hooked:
        model.mlp.up.register_forward_hook(lambda module, arguments, output: 2 * output)
    expected = model(*inputs)
    assert torch.equal(torch.compile(tp.switch(model), backend="eager", fullgraph=True)(*inputs), expected)
