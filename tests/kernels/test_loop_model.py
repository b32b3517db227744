"""The estimate of AMD's main loops, on loops whose answer is known, and the guards around it."""

import importlib
from pathlib import Path

import pytest

MFMA = "v_mfma_f32_16x16x16_bf16 v[0:3], v[4:5], v[6:7], v[0:3]"
LOAD = "buffer_load_dwordx4 v[8:11], v12, s[0:3], 0 offen"


@pytest.fixture
def model(monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[2] / "benchmarks")
    return importlib.import_module("loop_model")


@pytest.fixture
def loops(model):
    return importlib.import_module("amd_loops")


def function(model, *lines, scratch_bytes=0):
    body = "".join(f"\n{line}" if line.endswith(":") else f"\n\t{line}" for line in lines)
    facts = f"; TotalNumVgprs: 128\n; LDSByteSize: 0\n; ScratchSize: {scratch_bytes}"
    text = f"\nkernel:\n\ts_nop 0\n.LBB0_1:{body}\n\ts_cbranch_scc1 .LBB0_1\n\ts_endpgm\n.Lfunc_end0:\n{facts}"
    return model.read_function(text, "kernel", model.MACHINES["gfx942"])


def test_vector_instructions_hide_behind_a_matrix_one_and_a_wait_does_not(model):
    def cycles(*lines):
        return model.cycles_per_round(function(model, *lines).loop, waves=4, blocks=1, latency=800)

    assert cycles(MFMA, MFMA) == cycles(MFMA, *["v_add_f32 v20, v20, v21"] * 3, MFMA) == 32
    assert cycles(MFMA, "v_pk_add_f32 v[20:21], v[20:21], v[22:23]", MFMA) == 36
    assert cycles(LOAD, "s_waitcnt vmcnt(0)", MFMA) > 800 > cycles(LOAD, "s_waitcnt vmcnt(1)", MFMA) > 400


def test_a_load_under_a_condition_counts_and_a_mask_that_can_be_skipped_does_not(model):
    lines = [MFMA, "s_cbranch_scc0 .LBB0_2", LOAD, ".LBB0_2:", "s_cbranch_vccz .LBB0_3", "v_mov_b32 v0, 0", ".LBB0_3:"]
    names = {each.name for each in function(model, *lines).loop}
    assert "buffer_load_dwordx4" in names and "v_mov_b32" not in names


@pytest.mark.parametrize(
    ("lines", "changes", "broken"),
    [
        ([MFMA, LOAD], {}, None),
        ([MFMA, MFMA, LOAD], {}, "FLOPs"),
        ([MFMA], {}, "bytes"),
        ([MFMA, LOAD, LOAD], {}, "bytes"),
        ([MFMA, LOAD], {"scratch_bytes": 4}, "spills"),
        ([MFMA, LOAD], {"peer": 1 / 11}, "traffic"),
    ],
)
def test_each_guard(model, loops, lines, changes, broken):
    work = loops.Work(flops=8192, bytes=1024, bytes_per_flop_of_peer=changes.get("peer", 1 / 8))
    loop = function(model, *lines, scratch_bytes=changes.get("scratch_bytes", 0))
    found = loops.broken_guards(loop, work, waves=1, steps=1, decode=False)
    assert [broken in guard for guard in found] == ([True] if broken else [])


@pytest.mark.slow
@pytest.mark.sampled(3)
@pytest.mark.parametrize("arch", ["gfx942", "gfx950"])
@pytest.mark.parametrize("name", ["GEMM, bf16", "GEMM, block fp8", "attention prefill, paged", "paged decode"])
def test_no_edit_has_undone_a_loops_schedule(loops, name, arch):
    case = next(case for case in loops.CASES if case.name == name)
    kernel = loops.instance(case, arch)
    figures, broken = loops.estimate(kernel, case.peer, loops.assemble(kernel, loops.find_compiler("hip").clang))
    assert not broken and figures[0] >= case.targets[arch == "gfx950"]
