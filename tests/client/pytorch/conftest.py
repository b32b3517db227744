import pytest

from tilepick.kernels.runtimes.base import Launch


@pytest.fixture
def launches(monkeypatch):
    """The steps that reach a device, in a process that starts and ends with no dispatcher."""
    from rigs.pytorch import torch, tp

    steps, build = [], Launch.__init__

    def counting(launch, runtime, code, step, addresses):
        build(launch, runtime, code, step, addresses)
        submit = launch.submit
        launch.submit = lambda stream: (steps.append(step), submit(stream))

    monkeypatch.setattr(Launch, "__init__", counting)
    torch.manual_seed(0)
    tp.use()
    yield steps
    tp.use()


@pytest.fixture
def fresh(launches):
    """Nothing is compiled yet, and no gradient is kept."""
    from rigs.pytorch import torch

    torch.compiler.reset()
    with torch.no_grad():
        yield


@pytest.fixture
def graphs(monkeypatch):
    """Those that would have gone to Inductor."""
    from rigs.backend import Interpreter

    seen = []

    def interpret(module, inputs, **settings):
        def run(inputs):
            return Interpreter(module).boxed_run(inputs)

        seen.append(module.graph)
        run._boxed_call = True
        return run

    monkeypatch.setattr("tilepick.client.torch.compiling.compile_fx_inner", interpret)
    return seen
