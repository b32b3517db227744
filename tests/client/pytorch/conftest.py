import pytest

from tilepick.kernels.runtimes.base import Launch


@pytest.fixture
def launches(monkeypatch):
    """The steps that reach a device, in a process that starts and ends with no dispatcher."""
    from rigs.pytorch import torch, tp

    steps, point = [], Launch.point

    def counting(launch, addresses):
        steps.append(launch._step)
        point(launch, addresses)

    monkeypatch.setattr(Launch, "point", counting)
    torch.manual_seed(0)
    tp.use()
    yield steps
    tp.use()
