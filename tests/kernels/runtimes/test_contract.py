"""What every runtime promises."""

import io
import os
from dataclasses import dataclass, replace

import numpy as np
import pytest

from rigs.checking import DEVICES, runtime
from tilepick.kernels import device
from tilepick.kernels.device import model_name, parse_device
from tilepick.kernels.errors import MissingDevice
from tilepick.kernels.kernel import Kernel
from tilepick.kernels.launch import Pointer, Step
from tilepick.kernels.runtimes import local_devices, local_gpus
from tilepick.kernels.runtimes.base import DeviceError, OutOfMemory

GRID = (5, 3, 2)
BLOCKS = 30


@dataclass(frozen=True, kw_only=True)
class Count(Kernel):
    """Each block adds its number and the amount to its own element."""

    def headers(self):
        return ["core.hpp"]

    def preamble(self):
        return """template <class Traits> TP_DEVICE void count(const auto& g, char*) {
          grid_dependency_wait();
          int block = block_id(0) + 5 * (block_id(1) + 3 * block_id(2));
          if (thread_id() == 0) static_cast<f32*>(g.out)[block] += block + g.amount;
        }"""

    def steps(self, problem, device):
        return [Step("count", GRID, self.target.wave_size, {"out": Pointer("out"), "amount": 0.5}, overlap=True)]


class Counter:
    def __init__(self, on):
        self.runtime = on
        kernel = Count(target=on.target, spec=None)
        self.code, (self.step,) = on.cache.get(kernel.program), kernel.steps(None, on.device)
        self.address = on.allocate(8 * BLOCKS)
        on.write(self.address, bytes(8 * BLOCKS))
        (self.launch,) = on.bind(self.code, [self.step], {"out": self.address})

    def runs(self, half=0):
        values = np.frombuffer(self.runtime.read(self.address + 4 * BLOCKS * half, 4 * BLOCKS), np.float32)
        (runs,) = set(values / (np.arange(BLOCKS) + 0.5))
        return runs


@pytest.fixture(params=DEVICES)
def on(request):
    return runtime(request.param)


def test_the_device_has_a_name_that_parses(on):
    assert parse_device(on.device.name) == on.device
    assert on.device in [local.device for local in local_devices(on.device.family.name)]


def test_memory_round_trips(on):
    first, second = on.allocate(1000), on.allocate(1000)
    assert first % 256 == second % 256 == 0
    on.write(first + 3, b"tiles")
    on.copy(second + 1, first + 3, 5)
    assert on.read(second + 1, 5) == b"tiles"
    on.free(first)
    on.free(second)


def test_running_out_of_memory_leaves_the_device_usable(on):
    with pytest.raises(OutOfMemory):
        on.allocate(1 << 50)
    assert Counter(on).runs() == 0 < on.free_bytes()


def test_each_block_runs_once_a_launch(on):
    counter = Counter(on)
    for _ in range(50):
        counter.launch()
    assert counter.runs() == 50


def test_a_launch_can_be_aimed_elsewhere_and_sent_to_another_stream(on):
    counter = Counter(on)
    counter.launch.point({"out": counter.address + 4 * BLOCKS})
    counter.launch.submit(on.create_stream())
    on.synchronize()
    assert (counter.runs(0), counter.runs(1)) == (0, 1)


def test_a_graph_runs_when_replayed_and_not_when_captured(on):
    counter = Counter(on)
    graph = on.capture([counter.launch] * 3)
    assert counter.runs() == 0
    times_us = on.time([graph, graph], before=counter.launch)
    assert counter.runs() == 8 and len(times_us) == 2 and min(times_us) > 0


def test_a_missing_symbol_is_a_device_error(on):
    counter = Counter(on)
    with pytest.raises(DeviceError):
        on.bind(counter.code, [replace(counter.step, entry="absent")], {"out": 0})


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_the_host_still_launches_after_a_fork():
    counter = Counter(runtime())
    counter.launch()
    if (pid := os.fork()) == 0:
        counter.launch()
        os._exit(int(counter.runs()))
    assert os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]) == 2


def test_a_missing_gpu_says_what_to_install():
    if local_gpus():
        pytest.skip("there is a GPU")
    with pytest.raises(MissingDevice, match="install"):
        local_devices("sm90-132-h100")
    with pytest.raises(MissingDevice, match=r"no GPU found.*install"):
        local_devices("gpu")


@pytest.mark.parametrize(
    ("product", "model"),
    [
        ("NVIDIA H100 80GB HBM3", "h100"),
        ("NVIDIA H100 NVL", "h100-nvl"),
        ("NVIDIA A100-SXM4-40GB", "a100-sxm4-40gb"),
        ("NVIDIA GeForce RTX 4090", "rtx-4090"),
        ("AMD Instinct MI300X VF", "mi300x"),
        ("AMD Instinct MI325X", "mi325x"),
        ("AMD Radeon RX 7900 XTX", "rx-7900-xtx"),
        ("AMD Radeon Graphics", ""),
        ("Intel(R) Xeon(R) Platinum 8480+", "xeon-platinum-8480"),
    ],
)
def test_model_names(product, model):
    assert model_name(product) == model


def test_a_cpu_that_no_target_suits_is_told_what_it_lacks(monkeypatch):
    monkeypatch.setattr(device.platform, "machine", lambda: "x86_64")
    monkeypatch.setattr(device.Path, "open", lambda path: io.StringIO("flags : sse4_2 popcnt\n"))
    with pytest.raises(MissingDevice, match="AVX2"):
        device.host_device.__wrapped__()
