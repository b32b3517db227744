import json

import pytest

from rigs.cli import tilepick


def listed(*arguments):
    return json.loads(tilepick("instances", "--json", *arguments).out)


def test_conditions_filter_by_trait():
    everything = listed("--target", "gfx942", "--op", "gemm")
    conditions = ["--where", "block_m >= 128", "--where", "atom=mfma32,fma", "--where", "aligned!=false"]
    chosen = listed("--target", "gfx942-304-mi300x", "--op", "gemm", *conditions)
    traits = {each["id"]: each["traits"] for each in everything}
    wanted = [id for id, t in traits.items() if t["block_m"] >= 128 and t["atom"] != "mfma16" and t["aligned"]]
    assert wanted and [each["id"] for each in chosen] == wanted


@pytest.mark.parametrize(
    ("arguments", "complaint"),
    [
        (["--where", "colour=red"], "unknown trait 'colour'"),
        (["--where", "atom>3"], "numeric trait"),
        (["--where", "block_m"], "not a condition"),
        (["--name", "nothing"], "no instance that matches"),
        (["--target", "sm86", "--name", "tiled_128x256x64"], "breaks the rule: the stages fit in shared memory"),
        (["--target", "gfx1"], "unknown architecture"),
    ],
)
def test_mistakes_are_named(arguments, complaint):
    finished = tilepick("instances", "--target", "gfx90a", "--op", "gemm", *arguments, check=False)
    assert finished.code == 1 and complaint in finished.err


@pytest.mark.parametrize(
    ("option", "name", "value"), [("--layout=rrr", "layout", "rrr"), ("--set=epilogue=bias", "epilogue", "bias")]
)
def test_an_option_picks_the_operations_that_take_it(option, name, value):
    finished = tilepick("instances", "--target", "gfx90a", option, "--json")
    assert {each["specialisation"][name] for each in json.loads(finished.out)} == {value}
    assert f"left out attention ({name}:" in finished.err
    assert f"error: {name}:" in tilepick("instances", "--target=gfx90a", option, "--op=attention", check=False).err
    assert "no operation takes" in tilepick("instances", "--target=gfx90a", f"{option}x", check=False).err


def test_it_says_why_an_instance_cannot_run_a_problem():
    arguments = ["--target", "gfx1100", "--gemm", "16x4096x4095"]
    for each in listed(*arguments):
        assert each["supported"] != each["traits"].get("aligned", True)
        assert each["supported"] or "multiples of 16 bytes" in each["reason"]
    assert {each["supported"] for each in listed(*arguments, "--supported")} == {True}
    assert "no: it needs the pointers" in tilepick("instances", *arguments).out


def test_one_instance_is_described_from_its_code_object():
    name = "gemm_bf16_tiled_128x128x64_s2_w4_k2_m2_mfma16_interleaved_aligned_chiplets8"
    (description,) = listed("--target", "gfx942", "--name", name)
    product, reduction = description["resources"]
    assert (product["shared_bytes"], product["blocks_per_unit"], product["waves_per_simd"]) == (65536, 1, 1)
    assert product["registers"] > 64 > reduction["registers"] and reduction["shared_bytes"] == 0
    assert "tilepick_gemm_reduce" in tilepick("instances", "--target", "gfx942", "--name", description["id"]).out


@pytest.mark.slow
def test_a_cubin_is_read_too():
    pytest.importorskip("cuda.bindings")
    (description,) = listed("--target", "sm80", "--name", "gemm_bf16_tiled_128x128x64_s3_w4_m2_mma_async_aligned")
    (product,) = description["resources"]
    assert 128 < product["registers"] <= 255
    assert (product["shared_bytes"], product["scratch_bytes"], product["blocks_per_unit"]) == (3 * 32768, 0, 1)
