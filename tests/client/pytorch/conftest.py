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
