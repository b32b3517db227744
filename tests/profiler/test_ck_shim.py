"""CK's instances in process, against a stand-in for its interface that computes on the cpu."""

import json
import shutil

import pytest

from rigs import amd_tools
from rigs.cli import tilepick
from tilepick.api.service import Service
from tilepick.client import Dispatcher
from tilepick.dispatcher.records import MeasurementQuery
from tilepick.kernels.cache import CodeCache
from tilepick.kernels.device import parse_device
from tilepick.kernels.libraries.ck.calls import GroupTable, family_of
from tilepick.kernels.problem import parse_key
from tilepick.kernels.runtimes import LocalDevice, local_devices
from tilepick.kernels.targets import TARGETS
from tilepick.profiler.providers import Site
from tilepick.profiler.providers.ck import CkProvider
from tilepick.profiler.timing import PROTOCOL
from tilepick.profiler.verify import Verifier

pytestmark = pytest.mark.skipif(not shutil.which("c++"), reason="needs a C++ compiler")

GEMM = "gemm:m=9,n=24,k=40,dtype=fp16"
GROUPED = "grouped_gemm:groups=5,m=37,n=24,k=40,dtype=fp16"
CONV = "conv:n=2,c=24,h=9,w=8,k=16,filter_h=3,filter_w=2,stride_h=2,pad_h=1,dilation_w=2,groups=4,dtype=fp16"
MI300X = LocalDevice(parse_device("gfx942-304-mi300x"))


@pytest.fixture(scope="module", autouse=True)
def rocm(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        amd_tools.install_ck(root := tmp_path_factory.mktemp("rocm"), patch)
        yield root


@pytest.mark.slow
@pytest.mark.sampled(3)
@pytest.mark.parametrize(
    "key", [GEMM, f"{GEMM},layout=rrr,lda=48,ldc=32", f"{GEMM},layout=crr", GROUPED, f"{GROUPED},layout=rrr", CONV]
)
def test_right_instances_pass_and_the_wrong_one_does_not(key):
    problem, local, cache = parse_key(key), local_devices("cpu")[0], CodeCache()
    offered = [each for each in CkProvider().candidates(problem, Site(local, cache)) if each.supports(problem)]
    verifier = Verifier(runtime := local.open(cache), problem, problem.reference(runtime.target))
    outcomes = {(each.instance.traits["block_m"], verifier.verify(each).outcome) for each in offered}
    assert outcomes == {(128, "ok"), (32, "wrong")}
    assert not any("variant" in each.instance.traits for each in offered)
    assert {each.instance.traits["split_k"] for each in offered} == (
        {1, 2} if key.startswith(GEMM) and "crr" not in key else {1}
    )


@pytest.mark.slow
def test_they_are_ranked_with_ours_and_launched_from_pytorch(tmp_path, monkeypatch):
    torch = pytest.importorskip("torch")
    from rigs.pytorch import snapshot_for
    from tilepick.client import torch as tp
    from tilepick.kernels.libraries.ck import shim

    monkeypatch.setenv("TILEPICK_DB", f"sqlite:///{tmp_path}/tuning.db")
    answer = json.loads(tilepick("tune", GEMM, "--device", "cpu", "--library", "ck", "--json").out)
    assert (answer["evidence"]["protocol"], answer["instance"]["traits"]["block_m"]) == (PROTOCOL, 128)
    assert any(each.stage == "probe" for each in Service.open().measurements(MeasurementQuery(library="ck")))

    problem, local, runs, run = parse_key(GEMM), local_devices("cpu")[0], [], shim.Plan.run
    winner = CkProvider().candidates(problem, Site(local, CodeCache()))[0]
    monkeypatch.setattr(shim.Plan, "run", lambda plan, stream: runs.append(run(plan, stream)))
    tp.use(Dispatcher(snapshot_for([problem], local.device, winner=winner), "cpu"))
    try:
        x, weight = torch.randn(9, 40).half(), torch.randn(24, 40).half()
        torch.testing.assert_close(tp.linear(x, weight), (x.float() @ weight.float().T).half())
    finally:
        tp.use()
    assert len(runs) == 1


@pytest.mark.slow
def test_ckprofiler_gets_only_what_the_shim_cannot_run(tmp_path, monkeypatch, caplog):
    amd_tools.install(tmp_path, monkeypatch)
    site = Site(MI300X, CodeCache())
    assert not CkProvider().measures(parse_key(GEMM), site)
    assert CkProvider().measures(parse_key(f"{GEMM},batch=2"), site)
    assert CkProvider().measures(parse_key(GEMM).replace(dtype="bf16"), site)  # which the stand-in lacks
    assert "cannot be run in process" in caplog.text and "bhalf_t" in caplog.text


def test_the_shim_is_not_asked_for_another_problem_than_ours():
    others = [
        f"{GEMM},epilogue=bias",
        f"{GEMM},out_dtype=fp32",
        f"{CONV},layout=nchw",
        f"{CONV},direction=backward_data",
    ]
    assert [family_of(parse_key(key)) for key in others] == [None] * 4


def test_the_table_of_groups_compiles_for_amd():
    assert CodeCache().get(GroupTable(target=TARGETS["gfx942"], spec=parse_key(GROUPED).specialisation).program)
