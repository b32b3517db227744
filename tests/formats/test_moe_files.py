"""aiter's fused-MoE tables and log lines, and the files and warnings of vLLM and SGLang."""

import csv
import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from rigs import engines, samples
from rigs.cli import tilepick
from tilepick.api import refit
from tilepick.api.service import Service
from tilepick.formats.aiter_moe import key_cells
from tilepick.formats.engine_configs import TOKENS
from tilepick.formats.report import FormatError
from tilepick.kernels.libraries.engine_configs import SGLANG, VLLM, config_instance, config_of
from tilepick.kernels.measurement import Measurement
from tilepick.kernels.problem import parse_key
from tilepick.profiler.timing import PROTOCOL

HEADER = (
    "cu_num,token,model_dim,inter_dim,expert,topk,act_type,dtype,q_dtype_a,q_dtype_w,q_type,use_g1u1,doweight_stage1,"
    "block_m,ksplit,us1,kernelName1,err1,us2,kernelName2,err2,us,run_1stage,tflops,bw,_tag\n"
)
FP8, FP4 = "torch.float8_e4m3fnuz", "torch.float4_e2m1fn_x2"
BLOCKS = f"ActivationType.Silu,torch.bfloat16,{FP8},{FP8},QuantType.per_1x128,1"
LAYER = "moe:tokens=16,experts=8,top_k=2,hidden=1024,intermediate=256,dtype=bf16"


def row(kind=f"{BLOCKS},0", kernel="up_a", time_us=30, error="0.3%", tokens=16):
    return f"304,{tokens},1024,256,8,2,{kind},32,0,20,{kernel},0.0%,10,down,{error},{time_us},0,1.5,900,\n"


@pytest.fixture
def db(tmp_path, monkeypatch):
    monkeypatch.setenv("TILEPICK_DB", url := f"sqlite:///{tmp_path}/tuning.db")
    return url


def test_each_of_aiters_keys_is_a_problem_of_its_own():
    mx = f"ActivationType.Swiglu,torch.bfloat16,{{}},{FP4},QuantType.per_1x32,1,0"
    kinds = [f"{BLOCKS},0", f"{BLOCKS},1", mx.format(FP4), mx.format("torch.bfloat16")]
    kinds += ["ActivationType.Gelu,torch.float16,torch.float16,torch.int4,QuantType.per_1x32,1,0"]
    unknown = row(BLOCKS.replace("Silu", "Situv2") + ",0") + row(BLOCKS[:-1] + "0,0")
    found, report = samples.results(HEADER + "".join(map(row, kinds)) + unknown)
    assert found[0].problem.key == f"{LAYER},w_dtype=fp8_fnuz,scale_w=block128,routing=given"
    assert [",".join(key_cells(each.problem).values()) for each in found] == [f"16,1024,256,8,2,{k}" for k in kinds]
    assert [line for line, _ in report.left] == [7, 8]


def test_an_export_has_the_winner_and_keeps_aiters_other_rows(db, tmp_path):
    (configs := tmp_path / "configs").mkdir()
    (configs / "tuned_fmoe.csv").write_text(HEADER + row(kernel="shipped", time_us=40) + row(kernel="kept", tokens=32))
    (tmp_path / "mine.csv").write_text(HEADER + row() + row(kernel="wrong", time_us=5, error="55.0%"))
    tilepick("import", tmp_path / "mine.csv", "--device", "gfx942-304")
    text = tilepick("export", "--format", "aiter", "--aiter-table", "fmoe", "--aiter-configs", configs).out
    ours, kept = csv.DictReader(text.splitlines())
    (given,) = csv.DictReader([HEADER, row()])
    assert ours == given | {"gfx": "gfx942", "xbf16": "0", "flat": "0"} and kept["kernelName1"] == "kept"
    listed = tilepick("export", "--format", "aiter-untuned", LAYER, "--device", "gfx942-304").out
    assert list(samples.workload(listed)[0]) == [f"{LAYER},routing=given"]


def test_a_models_layer_finds_its_rows_whatever_its_router(db, tmp_path):
    rows = [row(tokens=tokens) for tokens in (16, 24, 128)]
    (tmp_path / "mine.csv").write_text(HEADER + "".join(rows) + row(f"{BLOCKS},1"))
    tilepick("import", tmp_path / "mine.csv", "--device", "gfx942-304")
    layer = LAYER.replace("tokens=16", "tokens=8..32") + ",w_dtype=fp8_fnuz,scale_w=block128"

    def tokens(kind, *workload):
        text = tilepick("export", "--format", kind, "--unmerged", *workload, "--device", "gfx942-304-mi300x").out
        return sorted(int(each["token"]) for each in csv.DictReader(text.splitlines()))

    assert tokens("aiter", layer) == [16, 24]
    assert tokens("aiter", layer.replace("8..32", "128")) == [128]
    assert tokens("aiter-untuned", layer, f"{layer},routing=sigmoid") == [8, 32]


@pytest.mark.parametrize("start", ["304, ", "'gfx942', 304, "])
@pytest.mark.parametrize("activation", ["'ActivationType.Silu'", "<ActivationType.Silu: 0>"])
@pytest.mark.parametrize("chosen", ["2stage default", "1stage xbf16 (kernelName1='a', kernelName2='')"])
def test_aiters_look_ups_are_calls(start, activation, chosen):
    types = "'torch.bfloat16', " * 3
    line = f"[aiter] [fused_moe] using {chosen} for ({start}16, 1024, 256, 8, 2, {activation}, {types}'QuantType.No', True, False) \n"  # noqa: E501
    assert samples.workload(line * 2)[0] == {f"{LAYER},routing=given": 2}


CONFIG = {
    "BLOCK_SIZE_M": 16,
    "BLOCK_SIZE_N": 64,
    "BLOCK_SIZE_K": 128,
    "GROUP_SIZE_M": 1,
    "num_warps": 4,
    "num_stages": 2,
}
AMD = CONFIG | {"kpack": 2, "matrix_instr_nonkdim": 16, "waves_per_eu": 0}
NAME = "E=8,N=256,device_name=AMD_Instinct_MI300X,dtype=fp8_w8a8,block_shape=[128,128].json"
SGLANG_NAME = "configs/triton_3_6_0/" + NAME.replace("128,128", "128, 128")
FP8_LAYER = f"{LAYER},w_dtype=fp8_fnuz,scale_w=block128,routing=given"


@pytest.mark.parametrize("name", [NAME, SGLANG_NAME, NAME.replace(".json", "_down.json")])
def test_a_warning_is_a_workload_once_the_layer_is_completed(name):
    log = f"WARNING 01-04 [fused_moe.py:1] Using default MoE config. Config file not found at /a b/{name}, /v/{name}\n"
    calls, _ = samples.workload(log, device="gfx942-304", fields={"hidden": "1024", "top_k": "2"})
    assert list(calls) == [FP8_LAYER.replace("tokens=16", f"tokens={count}") for count in TOKENS]
    calls, _ = samples.workload(log, fields={"hidden": "1024", "top_k": "2"}, tokens=((1, 5), (8192, 8192)))
    assert [parse_key(key).tokens for key in calls] == [1, 2, 4, 5, 8192]
    with pytest.raises(FormatError, match="--set hidden=H --set top_k=K"):
        samples.workload(log)


def test_the_block_gemms_warning_needs_nothing_more():
    log = "Config file not found at /v/N=512,K=1024,device_name=NVIDIA_L4,dtype=fp8_w8a8,block_shape=[128,128].json"
    assert next(iter(samples.workload(log)[0])) == "gemm:m=1,n=512,k=1024,dtype=fp8,scale_a=block128,scale_b=block128"


def test_a_file_is_imported_as_seeds_which_are_not_served(db, tmp_path):
    text = json.dumps({"triton_version": "3.6.0", "16": AMD, "64": {"BLOCK_SIZE_M": "x"}}, indent=1)
    (seed,), report = samples.results("\ufeff" + text.replace("\n", "\r\n"), NAME)
    assert (config_of(seed.instance), seed.time_us, report.left_count) == (AMD, None, 1)
    (tmp_path / NAME).write_text(text)
    tilepick("import", tmp_path / NAME, "--device", "gfx942-304")
    assert (
        "no known" in tilepick("select", seed.problem.key, "--device", "gfx942-304", "--library", VLLM, check=False).err
    )
    with pytest.raises(FormatError, match="needs the name"):
        samples.results(text, "tuned.json")


def test_seeds_do_not_make_an_import_reread_the_results(db, tmp_path, monkeypatch):
    tuned(db, VLLM, NAME, TOKENS[:2])
    reread = []
    monkeypatch.setattr(refit, "limits", lambda snapshot, device, op: reread.append(op) or {})
    (tmp_path / NAME).write_text(json.dumps({"16": CONFIG}))
    (tmp_path / "mine.csv").write_text(HEADER + row())
    tilepick("import", tmp_path / NAME, "--device", "gfx942-304")
    assert reread == []
    tilepick("import", tmp_path / "mine.csv", "--device", "gfx942-304")
    assert reread == ["moe"]


def test_a_file_of_another_type_does_not_stop_the_import_of_a_folder(db, tmp_path):
    others = [tmp_path / f"E={experts},N=256,device_name=X,dtype=int8_w8a16.json" for experts in (1, 9)]
    for path in (*others, tmp_path / NAME):
        path.write_text(json.dumps({"16": AMD}))
    others.append(tmp_path / "E=8,N=256,device_name=X,dtype=int4_w4a16,backend=flydsl.json")
    others[-1].write_text('{"1": {"tile_m": 16}}')
    place = "--device", "gfx942-304"
    assert tilepick("import", *others, *place, check=False).code == 1
    assert tilepick("import", others[0], tmp_path / NAME, tmp_path / "absent", *place, check=False).code == 1
    done = tilepick("import", others[0], tmp_path / NAME, *others[1:], *place)
    assert "1 new" in done.out and all(path.name in done.err for path in others)


@settings(max_examples=50, derandomize=True, deadline=None)
@given(st.recursive(st.integers() | st.text() | st.none(), lambda inner: st.dictionaries(st.text(), inner, max_size=3)))
def test_any_other_entry_is_left_with_a_reason(entry):
    found, report = samples.results(json.dumps({"1": CONFIG, "2": entry}), NAME)
    assert (len(found), report.left_count) == (1, 1)


def tuned(db, library, name, counts, layer=FP8_LAYER):
    results = []
    for count in counts:
        problem = parse_key(layer).replace(tokens=count)
        for block, time_us in ((16, count), (64, 100)):
            instance = config_instance(library, "moe", AMD | {"BLOCK_SIZE_M": block})
            said = {"toolchain": "clang with engine-1", "detail": json.dumps({"file": name})}
            results.append(Measurement("gfx942-304", problem, instance, "ok", "final", PROTOCOL, time_us, **said))
    Service.open(db).add(results)


@pytest.mark.parametrize(("library", "kind", "name"), [(VLLM, "vllm-moe", NAME), (SGLANG, "sglang-moe", SGLANG_NAME)])
def test_an_export_is_the_file_that_the_engine_looked_for(db, tmp_path, library, kind, name):
    tuned(db, library, name, TOKENS[:4])
    assert "near 24, 32" in tilepick("export", "--format", kind, check=False).err
    tuned(db, library, name, TOKENS[4:])
    tuned(db, library, f"../{NAME}", TOKENS[:1])
    tilepick("export", "--format", kind, "--unmerged", "--out", tmp_path / "out")
    entries = json.loads((tmp_path / "out" / name).read_text())
    assert entries == {str(count): AMD | {"BLOCK_SIZE_M": 16 if count < 100 else 64} for count in TOKENS}
    assert not (tmp_path / NAME).exists()


def test_an_export_for_sglang_keeps_the_files_that_it_ships(db, tmp_path, monkeypatch):
    first, first_down, second, untuned = engines.SGLANG_FILES
    wider = FP8_LAYER.replace("intermediate=256", "intermediate=512")
    tuned(db, SGLANG, first, TOKENS)
    tuned(db, SGLANG, second, TOKENS, wider)
    out, export = tmp_path / "out", ("export", "--format", "sglang-moe")
    assert "SGLang is not installed" in tilepick(*export, "--out", out, check=False).err and not out.exists()

    def counts(name):
        return [int(count) for count in json.loads((out / name).read_text())]

    engines.install(tmp_path, monkeypatch)
    assert "give a folder" in tilepick(*export, check=False).err
    tilepick(*export, FP8_LAYER.replace("tokens=16", "tokens=1..8192"), "--out", out)
    assert [counts(name) for name in (first, first_down, second, untuned)] == [list(TOKENS), list(TOKENS), [1], [1]]
    # A later export replaces the shipped file of its own layer, and leaves the earlier one's alone.
    tilepick(*export, wider.replace("tokens=16", "tokens=1..8192"), "--out", out)
    assert [counts(name) for name in (first, first_down, second, untuned)] == [list(TOKENS)] * 3 + [[1]]


def test_several_of_an_engines_files_need_a_folder(db):
    for width in (256, 512):
        name = NAME.replace("N=256", f"N={width}")
        tuned(db, VLLM, name, TOKENS, FP8_LAYER.replace("intermediate=256", f"intermediate={width}"))
    refusal = tilepick("export", "--format", "vllm-moe", check=False).err
    assert "2 files" in refusal and "aiter" not in refusal
    layer = FP8_LAYER.replace("tokens=16", "tokens=1..8192")
    assert list(json.loads(tilepick("export", "--format", "vllm-moe", layer).out)) == list(map(str, TOKENS))
