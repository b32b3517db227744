"""The dashboard's page for a model or workload."""

import json

import pytest

from rigs.cli import tilepick
from rigs.configs import KNOWN
from rigs.dashboard import MARKUP, read, visiting
from rigs.modelled import DEVICE as MODELLED
from rigs.modelled import ModelledStation, drain
from rigs.service import DEVICE, SETTINGS, gemm
from tilepick.api.dashboard import workloads
from tilepick.api.service import Service
from tilepick.kernels.ranges import parse_tunable

X = "\N{MULTIPLICATION SIGN}"
LAYER = parse_tunable("gemm:m=1..64,n=512,k=256,dtype=bf16")


@pytest.fixture
def tuned(tmp_path):
    service = Service.open(f"sqlite:///{tmp_path}/tuning.db", settings=SETTINGS)
    service.submit(MODELLED.name, {LAYER: 7})
    drain(service, ModelledStation())
    with visiting(service) as web:
        yield web


def post(web, text, status=200, **fields):
    return read(web, "/workload", status, form={"device": DEVICE, "text": text, **fields})


def test_a_layer_gathers_its_sizes_with_their_time_gain_and_winners(web):
    page = post(web, f"{gemm(1).key} 3\n{gemm(1024).key} 2\n")
    # 3 x 10 us and 2 x 128 us, each at two thirds of the vendor's time.
    assert page.rows("layers") == [
        ["gemm m=1..1024 n=512 k=256 dtype=fp64", "measured", "5", "286 µs", "100.0%", "", f"1.50{X}"]
    ]
    assert "Saved by tuning 143 µs" in page.words
    assert [row[:2] for row in page.rows("layer1")] == [
        [str(m), "ck/small" if m < 64 else "ck/large"] for m in (1, 16, 64, 256, 1024)
    ]


def test_a_gain_is_claimed_only_for_the_calls_that_were_compared(web):
    page = post(web, f"{gemm(1).key}\n{gemm(3).key}\n")
    ((_, sources, _, time_us, *_, gain),) = page.rows("layers")
    assert sources.startswith("measured ") and (time_us[0], gain) == ("~", "")
    assert "Saved by tuning 5.00 µs" in page.words


def test_a_tuned_range_has_a_winner_at_every_size_and_is_linked_from_its_device_and_problems(tuned):
    submitted = read(tuned, "/workload", device=MODELLED.name)
    assert submitted.rows("layers")[-1][:3] == ["gemm m=1..64 n=512 k=256 dtype=bf16", "measured range", "7"]
    page = read(tuned, "/workload", device=MODELLED.name, text=LAYER.key)
    spans = [[int(size) for size in row[0].split(" to ")] for row in page.rows("layer1")]
    assert [size for span in spans for size in range(span[0], span[-1] + 1)] == list(range(1, 65))
    link = f"workload?device={MODELLED.name}&text={LAYER.key}"
    assert link in read(tuned, "/device", device=MODELLED.name).addresses()
    assert link in read(tuned, "/problem", device=MODELLED.name, key=LAYER.at((21,)).key).addresses()
    assert link in read(tuned, "/queue", state="done").addresses()


def test_a_config_gives_what_its_exported_workload_does_and_queues_nothing(web, tmp_path, monkeypatch):
    monkeypatch.setenv("TILEPICK_DB", f"sqlite:///{tmp_path}/db")
    (path := tmp_path / "config.json").write_text(config := json.dumps(KNOWN["mixtral"]))
    queued = len(web.service.list_jobs())
    page = post(web, config, tokens="1..4", tensor_parallel=2, expert_parallel="on")
    assert {row[0] for row in page.rows("operations")} == {"gemm", "moe", "norm", "attention"}
    assert "local_experts=4" in page.words
    exported = tilepick(
        "export", "--format", "workload", path, "--tokens", "1..4", "--tp", "2", "--ep", "--device", DEVICE
    )
    assert post(web, exported.out).rows("layers") == page.rows("layers")
    web.service.flush_misses()
    assert len(web.service.list_jobs()) == queued


@pytest.mark.parametrize(
    ("text", "named"),
    [
        (MARKUP, "no format"),
        ("gemm:m=0,n=1,k=1,dtype=bf16", "m: "),
        (json.dumps({"model_type": "gemma2"}), "tilepick export --format workload"),
        (json.dumps(KNOWN["llama"] | {"quantization_config": {"ignore": ["re:.*attn"]}}), "regular expressions"),
    ],
)
def test_text_that_is_refused_stays_in_the_form_as_text(web, text, named):
    page = post(web, text, 422)
    assert named in page.words and text in page.text
    assert "script" not in {tag for tag, _ in page.elements}


def test_what_is_past_the_limits_is_said_or_refused(web, monkeypatch):
    monkeypatch.setattr(workloads, "MAX_SIZES", 2)
    assert "the last 1 problems are left out" in post(web, "M,N,K\n1,8,8\n2,8,8\n3,8,8").words
    post(web, "x" * (2 << 20), 413)
