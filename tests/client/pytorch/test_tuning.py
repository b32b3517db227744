"""What `tuning` hands to the tuner, round by round."""

from importlib import import_module

import pytest

from rigs.pytorch import device_of, snapshot_for, torch, tp
from tilepick.client import Dispatcher
from tilepick.kernels.folding import fold_calls


@pytest.mark.slow
def test_the_parts_of_a_lost_fusion_get_ranges_too(launches, monkeypatch):
    device, rounds = device_of("cpu"), []

    def lose(calls, name, ranges):
        rounds.append({each.key for each in fold_calls(calls)})
        return Dispatcher(snapshot_for(calls, device, vendor_us=0.5), device)

    monkeypatch.setattr(import_module("tilepick.client.torch.tuning"), "_tune", lose)
    weight = torch.randn(64, 32, dtype=torch.bfloat16)
    fused = torch.compile(lambda x: (x @ weight.t()).relu(), backend=tp.backend)
    with torch.no_grad(), tp.tuning():
        fused(torch.randn(5, 32, dtype=torch.bfloat16))
        for rows in range(2, 6):  # only this layer shows that sizes vary
            tp.linear(torch.randn(rows, 32, dtype=torch.bfloat16), weight[:16])
    assert rounds[-1] - rounds[0] == {"gemm:m=1..32,n=64,k=32,dtype=bf16"}
