import json
import shutil

import pytest

from rigs.cli import tilepick
from tilepick.kernels.cache import CodeCache
from tilepick.kernels.errors import TilepickError
from tilepick.kernels.ops.gemm import Gemm
from tilepick.kernels.problem import operations
from tilepick.kernels.runtimes import local_devices
from tilepick.kernels.targets import TARGETS
from tilepick.kernels.toolchain.manifest import Bundle
from tilepick.profiler.providers import installed_providers
from tilepick.profiler.tuner import Tuner


@pytest.fixture(scope="module")
def built(tmp_path_factory):
    folder = tmp_path_factory.mktemp("bundle")
    tilepick("build", "--target", "cpu", "--op", "gemm", "--limit", 2, "--out", folder)
    return folder


@pytest.fixture
def bundle(built, tmp_path):
    return shutil.copytree(built, tmp_path / "bundle")


def test_a_bundle_for_amd_holds_one_code_object_an_instance(tmp_path):
    tilepick(
        "build", "--target", "gfx942-304-mi300x", "--gemm", "8x8x8", "--dtype", "fp16", "--limit", 1, "--out", tmp_path
    )
    (instance,) = Bundle(tmp_path).manifest.instances
    assert [path.name for path in tmp_path.glob("*.hsaco")] == [instance.file] and "fp16" in instance.name


def test_a_node_with_no_compiler_tunes_from_a_bundle(bundle, tmp_path):
    cache = CodeCache([bundle], folder=tmp_path / "cache", compile=False)
    with Tuner(local_devices("cpu")[0], cache, installed_providers(["tilepick"])) as tuner:
        results = [result for group in tuner.tune(Gemm(m=16, n=64, k=64, dtype="bf16")) for result in group]
        with pytest.raises(TilepickError, match="only its bundles"):
            next(tuner.tune(Gemm(m=16, n=64, k=64, dtype="fp16")))
    manifest = Bundle(bundle).manifest
    assert {result.instance.id for result in results} == {instance.id for instance in manifest.instances}
    assert {(result.outcome, result.toolchain) for result in results} == {("ok", manifest.toolchain)}
    assert results[-1].stage in ("final", "probe") and not cache.folder.exists()


def test_building_again_replaces_the_bundle_and_nothing_else(bundle):
    (bundle / "notes.so").write_text("mine")
    (damaged := bundle / Bundle(bundle).manifest.instances[0].file).write_bytes(b"cut short")
    tilepick("build", "--target", "cpu", "--op", "gemm", "--limit", 1, "--out", bundle)
    assert set(bundle.glob("*.so")) == {bundle / "notes.so", damaged}
    assert Bundle(bundle).code(Bundle(bundle).manifest.instances[0].program).path == damaged


def test_a_damaged_code_file_is_never_loaded(bundle):
    instance = Bundle(bundle).manifest.instances[0]
    (bundle / instance.file).write_bytes(b"\x7fELF")
    with pytest.raises(TilepickError, match="differs from its manifest"):
        Bundle(bundle).code(instance.program)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"version": 2, "instances": "changed"}, "newer tilepick"),
        ({"programs": {"id": {"file": "../outside.so", "hash": ""}}}, "damaged"),
        ({"version": None}, "damaged"),
    ],
)
def test_a_manifest_that_is_not_ours_is_refused_and_left_alone(bundle, change, message):
    path = bundle / "manifest.json"
    path.write_text(text := json.dumps(json.loads(path.read_text()) | change))
    finished = tilepick("build", "--target", "cpu", "--op", "gemm", "--limit", 1, "--out", bundle, check=False)
    assert finished.code == 1 and message in finished.err and path.read_text() == text


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--target", "gfx9000"], "target: unknown architecture"),
        (["--target", "cpu", "--op", "fft"], "op: unknown operation"),
        (["--target", "cpu", "--op", "gemm", "--without", "xdl"], "without:"),
        (["--target", "cpu", "--op", "gemm", "--without", "bf16"], "nothing to build"),
        (["--target", "cpu", "--op", "gemm", "--without", "tiled"], "nothing to build"),
        (["--target", "cpu", "--op", "gemm", "--dtype", "fp64"], "nothing to build"),
    ],
)
def test_bad_requests_write_nothing(tmp_path, arguments, message):
    finished = tilepick("build", *arguments, "--out", tmp_path / "bundle", check=False)
    assert finished.code == 1 and message in finished.err and not (tmp_path / "bundle").exists()


@pytest.mark.parametrize("op", operations())
def test_the_bundled_reference_serves_every_size_of_its_specialisation(op):
    target = TARGETS["gfx942"]
    for example in operations()[op].examples():
        bundled = example.specialisation.reference(target).program.id
        assert {problem.reference(target).program.id for problem in (example, *example.probes())} == {bundled}
