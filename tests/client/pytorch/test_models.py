"""Recording and switching whole models."""

import copy
import io
import re
import runpy
from pathlib import Path

import pytest

from rigs.cli import tilepick
from rigs.pytorch import DEVICES, assert_close, draw, tp, tuned
from tilepick.formats.options import Options
from tilepick.formats.reading import read_workload
from tilepick.kernels.errors import FieldError

torch = pytest.importorskip("torch")
nn, F = torch.nn, torch.nn.functional
ROOT = Path(__file__).parents[3]


@pytest.fixture(autouse=True)
def inference(launches):
    with torch.no_grad():
        yield


@pytest.fixture
def models(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "benchmarks")
    import torch_models

    return torch_models


def build(models, name, device="cpu"):
    if name == "resnet":
        model = models.ResNet((2,), 16).to(device, torch.bfloat16, memory_format=torch.channels_last)
        return model, model.inputs(2, 32)
    model = models.Llama(models.LlamaShape(2, 128, 256, 4, 2, 64)).to(device, torch.bfloat16)
    return model, model.inputs(*{"decode": (3, 1, 20), "prefill": (2, 24, 24)}[name])


def epilogues(model, *inputs):
    with tp.record(model) as calls:
        model(*inputs)
    return sorted(getattr(problem, "epilogue", problem.op) for problem in calls.elements())


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("name", ["decode", "prefill", "resnet"])
def test_a_switched_model_gives_the_same_outputs(models, launches, name, device):
    model, inputs = build(models, name, device)
    expected, before = model(*inputs), copy.deepcopy(model.state_dict())
    tp.switch(model)
    assert_close(model(*inputs), expected)
    tuned(lambda: model(*inputs), device)
    assert_close(model(*inputs), expected)
    assert len(launches) >= len(epilogues(model, *inputs))
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)
    assert torch.equal(tp.restore(model)(*inputs), expected)
    assert all(each.untyped_storage().nbytes() == each.nbytes for each in model.parameters())


def test_what_is_fused(models):
    model, inputs = build(models, "decode")
    assert epilogues(model, *inputs) == [""] * 6 + ["attention"] * 2 + ["rotary"] * 4 + ["swiglu"] * 2
    model, inputs = build(models, "resnet")
    assert epilogues(model, *inputs) == ["bias"] * 2 + ["bias+relu"] * 5 + ["bias+residual+relu"] * 2
    chain = nn.Sequential(nn.Linear(8, 8), nn.GELU("tanh"), nn.Linear(8, 8, False), nn.SiLU(), nn.SiLU(), nn.Tanh())
    assert epilogues(chain, torch.randn(2, 8)) == ["bias+gelu_tanh", "silu"]


@pytest.mark.parametrize("name", ["decode", "resnet"])
def test_the_recorded_file_is_a_workload_even_with_no_weights(models, tmp_path, name):
    model, inputs = build(models, name)
    classes = [type(module) for module in model.modules()]
    with tp.record(model, tmp_path / "workload.txt") as calls:
        model(*inputs)
    assert [type(module) for module in model.modules()] == classes
    assert read_workload(tmp_path / "workload.txt", Options()).calls == calls
    model, inputs = build(models, name, "meta")
    with torch.device("meta"), tp.record(model) as unweighted:
        model(*inputs)
    assert unweighted == calls


def test_a_recording_that_fails_or_is_empty_keeps_the_earlier_file(tmp_path):
    model, path = nn.Linear(8, 8), tmp_path / "workload.txt"
    path.write_text("earlier")
    with pytest.raises(RuntimeError), tp.record(model, path):
        model(model(torch.randn(8))[:4])
    with pytest.warns(UserWarning, match="no_grad"), tp.record(model, path), torch.enable_grad():
        model(torch.randn(8))
    assert path.read_text() == "earlier" and type(model) is nn.Linear
    with pytest.raises(FieldError, match="no folder"), tp.record(model, tmp_path / "absent" / "workload.txt"):
        pass


@pytest.mark.parametrize("name", ["prefill", "resnet"])
def test_training_is_unchanged(models, launches, name):
    plain, inputs = build(models, name)
    switched = tp.switch(copy.deepcopy(plain))
    tuned(lambda: switched(*inputs))
    for model in (plain, switched):
        with torch.enable_grad():
            fresh = (*inputs[:3], [[each.clone() for each in cache] for cache in inputs[3]]) if inputs[1:] else inputs
            model(*fresh).square().sum().backward()
        torch.optim.SGD(model.parameters(), lr=1e-4).step()
    assert not launches
    torch.testing.assert_close(switched.state_dict(), plain.state_dict(), rtol=0, atol=0)
    assert_close(switched(*inputs), plain(*inputs))


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second = nn.Linear(8, 8), nn.Linear(8, 8)
        self.relu, self.extra, self.factor = nn.ReLU(inplace=True), None, 1.0


class UsesTwice(Block):
    def forward(self, x):
        y = self.first(x)
        return F.relu(y) * y


class ChangesTheInputMeanwhile(Block):
    def forward(self, x):
        y = self.first(x)
        return y + self.relu(x)


class AddsIntoTheInput(Block):
    def forward(self, x):
        x += self.first(x)
        return x


class ReadsState(Block):
    def forward(self, x):
        return self.relu(self.first(x)) * self.factor


class KeepsAResult(Block):
    def forward(self, x):
        self.extra = y = self.first(x)
        return F.relu(y)


class AsksTheType(Block):
    def forward(self, x):
        return F.relu(self.first(x)) if isinstance(x, torch.Tensor) else F.silu(self.first(x))


class HasAnOption(Block):
    def forward(self, x):
        if self.extra is not None:
            x = self.extra(x)
        return self.relu(self.first(x) + self.second(x))


class ProjectsWhatItChanged(Block):
    def forward(self, x):
        x = self.first(x).view(8, 8).transpose(0, 1)
        k = self.second(x).view(8, 8).transpose(0, 1)
        v = self.third(x).view(8, 8).transpose(0, 1)
        return x + k + v


@pytest.mark.parametrize("kind", Block.__subclasses__())
def test_fusion_keeps_the_meaning_of_a_forward(kind):
    plain = kind()
    plain.third = nn.Linear(8, 8)
    switched = tp.switch(copy.deepcopy(plain))
    for change in ({}, {"factor": 3.0}, {"extra": torch.tanh}, {"relu": nn.Tanh()}):
        x = torch.randn(8, 8)
        results = []
        for model in (plain, switched):
            for name, value in change.items():
                setattr(model, name, value)
            given = x.clone()
            results.append((model(given), given, model.extra if torch.is_tensor(model.extra) else 0))
        torch.testing.assert_close(*results)


def test_hooks_and_later_changes_are_respected(models):
    plain, inputs = build(models, "prefill")
    switched = tp.switch(copy.deepcopy(plain))
    tuned(lambda: switched(*inputs))
    for model in (plain, switched):
        first, second = model.layers
        first.mlp.up_proj.register_forward_hook(lambda module, arguments, output: 5 * output)
        first.attention.v_proj.register_forward_pre_hook(lambda module, arguments: -3 * arguments[0])
        second.mlp.up_proj.weight = nn.Parameter(-4 * second.mlp.up_proj.weight)
        second.attention.v_proj = nn.Sequential(second.attention.v_proj, nn.Hardtanh(-0.1, 0.1))
    assert_close(switched(*inputs), plain(*inputs))


def test_copies_and_pickles_are_plain_models(models):
    model, inputs = build(models, "decode")
    expected, file = model(*inputs), io.BytesIO()
    torch.save(tp.switch(model), file)
    assert b"tilepick" not in file.getvalue()
    file.seek(0)
    for other in (torch.load(file, weights_only=False), copy.deepcopy(model)):
        assert torch.equal(other(*inputs), expected)


class Decorated(nn.Module):
    @torch.autocast("cpu", enabled=False)
    def forward(self, x, *, causal=True):
        return F.scaled_dot_product_attention(x, x, x, is_causal=causal)


def test_a_rewritten_forward_keeps_its_decorator_and_defaults():
    layer = Decorated()
    with tp.record(layer) as calls, torch.autocast("cpu"):
        layer(draw(1, 1, 4, 64))
    assert [problem.causal for problem in calls] == [True]


def test_source_that_was_edited_after_its_import_is_not_used(tmp_path):
    source = "import torch\nclass Layer(torch.nn.Module):\n def forward(self, x):\n  return {} + x\n"
    attend = "torch.nn.functional.scaled_dot_product_attention(x, x, x)"
    (tmp_path / "layer.py").write_text(source.format(attend))
    layer, x = runpy.run_path(str(tmp_path / "layer.py"))["Layer"](), draw(1, 1, 4, 64)
    expected = layer(x)
    (tmp_path / "layer.py").write_text(source.format(attend).replace("+", "-"))
    assert torch.equal(tp.switch(layer)(x), expected)


@pytest.mark.slow
@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize("name", ["prefill", "resnet"])
def test_a_switched_model_compiles_whole(models, launches, name, dynamic, device):
    torch.compiler.reset()
    model, inputs = build(models, name, device)
    expected = model(*inputs)
    compiled = torch.compile(tp.switch(model), fullgraph=True, dynamic=dynamic)
    assert_close(compiled(*inputs), expected)
    tuned(lambda: compiled(*inputs), device)
    assert_close(compiled(*inputs), expected)
    assert len(launches) >= len(epilogues(model, *inputs))


@pytest.mark.slow
def test_compiled_gradients_and_the_registrations(launches):
    x, weight = draw(4, 64), draw(16, 64).requires_grad_()
    with torch.enable_grad():
        output = torch.compile(tp.linear, fullgraph=True, backend="aot_eager")(x, weight, None, "relu")
        ours, theirs = (torch.autograd.grad(y.sum(), weight)[0] for y in (output, F.linear(x, weight).relu()))
    assert torch.equal(ours, theirs)
    image, q = draw(2, 8, 8, 8).to(memory_format=torch.channels_last), draw(1, 5, 2, 64).transpose(1, 2)
    ops, offsets, weight = torch.ops.tilepick, torch.tensor([1, 4], dtype=torch.int32), weight.detach()
    for operator, arguments in {
        ops.launch_linear: (x, weight, None, None, None, "swiglu"),
        ops.launch_joined_linear: (x, weight, -weight, None, None, None, None, ""),
        ops.launch_grouped_mm: (x, draw(2, 64, 8), offsets, None, None, ""),
        ops.launch_conv: (image, -image, None, None, [1, 1], [1, 1], [1, 1], 1, "relu"),
        ops.launch_rotary: (q, draw(5, 64), draw(5, 64)),
        ops.launch_attention: (q, -q, 2 * q, None, None, True, 3, None),
    }.items():
        torch.library.opcheck(operator.default, arguments)


@pytest.mark.slow
def test_a_transformers_model(launches):
    transformers = pytest.importorskip("transformers")
    sizes = {"hidden_size": 256, "intermediate_size": 256, "num_attention_heads": 4, "num_key_value_heads": 2}
    config = transformers.LlamaConfig(vocab_size=64, num_hidden_layers=1, **sizes)
    model, tokens = transformers.LlamaForCausalLM(config).bfloat16().eval(), torch.randint(64, (2, 9))
    expected = model(tokens).logits
    assert epilogues(model, tokens) == ["", "", "", "", "attention", "rotary", "rotary", "swiglu"]
    tp.switch(model)
    tuned(lambda: model(tokens))
    assert_close(model(tokens).logits, expected)
    assert len(launches) >= 6


@pytest.mark.slow
def test_the_manuals_example(launches, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("TILEPICK_DB", f"sqlite:///{tmp_path}/tuning.db")
    scope = {}
    for language, block in re.findall(r"```(\w+)\n(.*?)```", (ROOT / "docs/pytorch.md").read_text(), re.DOTALL):
        if language == "python":
            exec(block, scope)
        else:
            for line in block.splitlines():
                tilepick(*line.split()[1:], check=True)
    answers = [
        scope["Dispatcher"].load("model.snapshot").select(problem)
        for problem in read_workload(tmp_path / "workload.txt", Options()).calls
    ]
    assert [answer.source for answer in answers] == ["measured"] * 2
    assert len(launches) >= sum(answer.kernel is not None for answer in answers)
    assert_close(scope["y"], tp.restore(scope["model"])(scope["x"]))
