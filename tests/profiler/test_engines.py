"""vLLM's and SGLang's kernels as providers, against stand-ins on the cpu."""

import json

import pytest

from rigs import engines as stand_in
from rigs.cli import tilepick
from tilepick.api.service import Service
from tilepick.client import Dispatcher
from tilepick.dispatcher.records import MeasurementQuery
from tilepick.dispatcher.storage import load_snapshot
from tilepick.formats import engine_configs
from tilepick.kernels.cache import CodeCache
from tilepick.kernels.device import parse_device
from tilepick.kernels.libraries import engines
from tilepick.kernels.libraries.engine_configs import config_instance, config_of, configs
from tilepick.kernels.problem import parse_key
from tilepick.kernels.runtimes import LocalDevice, local_devices
from tilepick.kernels.targets import TARGETS
from tilepick.profiler import exploring, timing
from tilepick.profiler.providers import Site, installed_providers

pytest.importorskip("torch")
pytest.importorskip("triton")

LAYER = "moe:tokens=2,experts=4,top_k=2,hidden=64,intermediate=32,dtype=bf16,routing=given"


@pytest.fixture(autouse=True)
def installed(tmp_path, monkeypatch):
    stand_in.install(tmp_path, monkeypatch)
    monkeypatch.setenv("TILEPICK_DB", f"sqlite:///{tmp_path}/tuning.db")
    engines._toolchain.cache_clear()
    yield
    engines._toolchain.cache_clear()
    stand_in.forget()


def test_they_are_used_on_request_and_offer_amds_keys_on_amd():
    assert not {"vllm_triton", "sglang_triton"} & {provider.library for provider in installed_providers()}
    (provider,) = installed_providers(["vllm_triton"])

    def offered(device, key=LAYER):
        return provider.candidates(parse_key(key), Site(LocalDevice(parse_device(device)), CodeCache()))

    assert {"waves_per_eu", "matrix_instr_nonkdim", "kpack"} <= config_of(offered("gfx942-304")[0].instance).keys()
    assert "kpack" not in config_of(offered("gfx1201-64")[0].instance)
    blocks = offered("sm90-132", "gemm:m=8,n=256,k=256,dtype=fp8,scale_a=block128,scale_b=block128")
    assert {each.instance.traits["block_k"] for each in blocks} == {64, 128}
    assert not offered("cpu") and not offered("sm90-132", LAYER + ",w_dtype=fp4,scale_w=block32")
    for config in configs(TARGETS["gfx950"], 1, 128)[::97]:
        assert config_of(config_instance("vllm_triton", "moe", config)) == config


@pytest.mark.slow
@pytest.mark.sampled(1)
@pytest.mark.parametrize(("engine", "folder"), [("vllm", ""), ("sglang", "configs/triton_3_6_0")])
def test_a_seed_from_a_file_wins_beside_the_engines_own_choice_and_is_exported(tmp_path, monkeypatch, engine, folder):
    monkeypatch.setattr(engines.EngineProvider, "version", lambda self, site: engines._toolchain(self.package))
    monkeypatch.setattr(exploring, "COLD_PATIENCE", 0)
    monkeypatch.setattr(engine_configs, "TOKENS", (1, 2, 4))
    # No search would find this one: its BLOCK_SIZE_K is not in the space.
    (seeds := tmp_path / "E=4,N=32,device_name=Another_GPU.json").write_text(json.dumps({"1": stand_in.BEST}))
    tilepick("import", seeds, "--device", "cpu")
    tilepick("tune", LAYER, "--device", "cpu", "--library", f"{engine}_triton")
    tilepick("export", "--format", f"{engine}-moe", "--out", tmp_path / "out")
    assert json.loads((tmp_path / "out" / folder / "E=4,N=32,device_name=Some_GPU.json").read_text()) == {
        "2": stand_in.BEST
    }

    results = list(Service.open().measurements(MeasurementQuery(problem=LAYER)))
    assert {each.protocol for each in results} == {timing.PROTOCOL} and len(results) < 150
    assert {each.instance.traits["block_m"] for each in results if each.outcome == "wrong"} == {stand_in.WRONG_M}
    finalists = [config_of(each.instance) for each in results if each.stage == "final"]
    for choice in (stand_in.DEFAULT, stand_in.DEFAULT | {"num_stages": 7}):
        assert choice in finalists[:2] and choice in finalists[2:]  # first alone, to be the incumbent


@pytest.mark.slow
def test_a_range_of_tokens_is_tuned_and_its_winner_can_be_found_for_a_launch(monkeypatch):
    monkeypatch.setattr(engines.EngineProvider, "version", lambda self, site: engines._toolchain(self.package))
    monkeypatch.setattr(engines, "_instances", lambda *_: [config_instance("vllm_triton", "moe", stand_in.BEST)])
    tilepick("tune", LAYER.replace("tokens=2", "tokens=1..4"), "--device", "cpu", "--library", "vllm_triton")
    problem, local = parse_key(LAYER).replace(tokens=3), local_devices("cpu")[0]
    selection = Dispatcher(load_snapshot(Service.open().snapshot("cpu").content), "cpu", library="vllm_triton").select(
        problem
    )
    provider = engines.VllmProvider()
    candidate = provider.find(selection.instance, problem, Site(local, CodeCache()))
    assert config_of(candidate.instance) == stand_in.BEST
    selection.check_version(provider.version_of(candidate))
