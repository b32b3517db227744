"""Files as tools' older releases write them, and as people cut them down or paste them."""

import pytest

from rigs import samples
from rigs.cli import tilepick
from rigs.samples import results, workload
from tilepick.formats.report import FormatError
from tilepick.kernels.runtimes import local_devices

DEVICE = ("--device", "gfx942-304")
BLOCKSCALE = "gfx,cu_num,M,N,K,libtype,kernelId,splitK,us,kernelName,tflops,bw,errRatio\n"


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("TILEPICK_DB", f"sqlite:///{tmp_path}/db")
    monkeypatch.delenv("TILEPICK_URL", raising=False)
    return tmp_path


def store(folder, *texts, name="results"):
    for text in texts:
        (folder / name).write_text(text)
        tilepick("import", name, *DEVICE)


def row(m, libtype, time_us, kernel):
    return f"gfx942,304,{m},512,4096,{libtype},1,0,{time_us},a8w8_blockscale_{kernel},1,1,0.0\n"


def exported_kernels():
    text = tilepick("export", "--format", "aiter", "--unmerged", "--out", "-").out
    rows = [line.split(",") for line in text.splitlines()[1:]]
    return {int(cells[2]): (cells[9].removeprefix("a8w8_blockscale_"), float(cells[8])) for cells in rows}


def test_a_later_table_replaces_a_back_ends_kernel_but_not_anothers(folder):
    old = BLOCKSCALE + row(1, "ck", 6, "old") + row(2, "asm", 6, "assembly") + row(3, "ck", 6, "kept")
    new = BLOCKSCALE + row(1, "ck", 7, "new") + row(1, "ck", 8, "runner_up") + row(2, "ck", 7, "new")
    store(folder, old, new)
    assert exported_kernels() == {1: ("new", 7), 2: ("assembly", 6), 3: ("kept", 6)}
    assert not (folder / "-").exists()


def test_a_row_that_was_chosen_by_hand_is_exported_and_never_wins(folder):
    store(folder, BLOCKSCALE + row(1, "ck", 0, "pinned") + row(2, "ck", 0, "pinned") + row(2, "asm", 5, "timed"))
    store(folder, BLOCKSCALE + row(3, "ck", -1, "failed"))
    assert exported_kernels() == {1: ("pinned", 0), 2: ("timed", 5)}


def test_a_signature_is_listed_as_it_was_recorded_until_it_has_a_result(folder):
    strided, packed = (f"GemmTunableOp_float_TN,tn_96_1_32_ld_32_{ld}_96" for ld in (3200, 32))
    (folder / "untuned").write_text(f"{strided}\n{packed}\n")
    export = ("export", "--format", "tunableop-untuned", "untuned", *DEVICE)
    assert tilepick(*export).out.split() == [strided, packed]
    store(folder, f"Validator,GCN_ARCH_NAME,gfx942\n{packed},Gemm_Rocblas_7,0.004\n")
    assert tilepick(*export).out.split() == [strided]
    store(folder, f"Validator,GCN_ARCH_NAME,gfx942\n{strided},Gemm_Rocblas_7,0.005\n")
    assert "tuned already" in tilepick(*export, check=False).err


def test_hipblaslts_first_tuning_file_goes_back_as_it_came(folder):
    header = "transA,transB,m,n,k,a_type,b_type,d_type,hipblaslt-Gflops,us,soulution_index"
    text = f"Git Version: 0a1b\n    {header}\n    T,N,512,16,1024,f16_r,f16_r,f16_r,2000,8,321\n"
    assert [each.instance.traits["solution_index"] for each in results(text)[0]] == [321]
    assert [line for line, _ in results(text + "    T,N,51")[1].left] == [4]
    store(folder, text)
    assert tilepick("export", "--format", "hipblaslt").out == text


def test_a_solver_that_was_timed_on_one_image_size_serves_another(folder):
    naive = "Naive:{},0,miopenConvolutionFwdAlgoDirect"
    lines = [
        "64-16-16-3x3-64-16-16-2-1x1-1x1-1x1-0-NCHW-FP16-F=Winograd:0.05,0,miopenConvolutionFwdAlgoWinograd;"
        + naive.format(5),
        "64-9-9-1x1-64-9-9-2-0x0-1x1-1x1-0-NCHW-FP16-F=" + naive.format(0.3),
    ]
    store(folder, "\n".join(lines))
    problem = "conv:n=2,c=64,h=20,w=20,k=64,filter=3,pad=1,dtype=fp16,layout=nchw"
    assert "miopen/Winograd  (predicted" in tilepick("select", problem, *DEVICE).out


@pytest.mark.parametrize(
    "line",
    [
        "[aiter] shape is M=16 N=512 K=1024, not found tuned config",
        "[aiter] [fused_moe] using 3stage default for (16, 'new')",
        "hipblaslt-bench \u2013m 8 \u2013n 8 \u2013k 8",
        "MIOpenDriver convfp16 \u2014batchsize 4",
        '{"rocblas_function": "rocblas_sgemm", "M": 8}',
        "rocblas_sgemm,N,N,8,8,8,1,0x1,8,0x2,8,0,0x3,8",
        "[2025-01-01][HIPBLASLT][7][Trace][rocblaslt_matmul] A=0x1",
    ],
)
def test_a_tools_line_that_is_not_understood_is_left(line):
    report = workload(f"{samples.LOG}INFO rocblas is loaded; run hipblaslt-bench to tune this function\n{line}\n")[1]
    assert [number for number, _ in report.left] == [samples.LOG.count("\n") + 2]
    with pytest.raises(FormatError, match="line 1: "):
        workload(line)


def test_a_pasted_log_has_other_spaces():
    assert workload(samples.LOG.replace(" ", "\u00a0"))[0] == workload(samples.LOG)[0]


@pytest.mark.parametrize("table", ["  m    n    k\n 16  512 1024\n", "Shapes\n# M N K calls\n- - - -\n16 512 1024 1\n"])
def test_columns_that_are_lined_up(table):
    assert workload(table)[0] == {"gemm:m=16,n=512,k=1024,dtype=bf16": 1}


def test_prose_that_names_the_sizes_is_no_table():
    assert (
        workload("the sizes M N K follow\nin the lines that come next\n" + samples.LOG)[0] == workload(samples.LOG)[0]
    )


def test_each_operand_may_have_its_own_type():
    table = "m,n,k,trans_a,trans_b,type_a,type_b,type_d\n512,16,1024,T,N,float8e4m3,float8e5m2,float16\n"
    key = "gemm:m=16,n=512,k=1024,dtype=bf8_fnuz,b_dtype=fp8_fnuz,out_dtype=fp16"
    assert workload(table, device="gfx942-304")[0] == {key: 1}
    with pytest.raises(FormatError, match="'input_type' may be the type"):
        workload("m,n,k,input_type\n1,2,3,fp8\n")


def test_a_tuned_table_with_no_times_says_so():
    with pytest.raises(FormatError, match="aiter's with no column `us`"):
        results("cu_num,M,N,K,kernelId,splitK,kernelName\n304,64,512,1024,3,0,a4w4_128x128\n")


def test_a_ck_log_that_was_cut_down_to_its_commands_and_times():
    perf = "Perf: 0.01 ms, 3.35 TFlops, 39.3 GB/s, DeviceGemmXdl<256, 128, 128, 4>\n"
    log = f"+ ckProfiler gemm 1 1 0 1 0 1 32 64 128 256 -1 -1\n{perf}Perf: 3 TFlops\n"
    log += f"+ ckProfiler batched_gemm 2 0 0 1 0 1 32 64 128 -1 -1 -1 -1 -1 -1 4\n{perf}"
    log += f"+ ckProfiler gemm_universal 1 1 0 1 0 1 32 63 128 -1 -1 -1 1\n{perf}"
    found, report = results(log)
    keys = ["gemm:m=32,n=64,k=128,dtype=fp16,lda=256", "gemm:m=32,n=64,k=128,dtype=bf16,layout=rrr,batch=4"]
    assert [each.problem.key for each in found] == keys
    assert [line for line, _ in report.left] == [3, 7]


def test_a_snapshot_is_saved_for_this_machine_by_default(folder):
    here = local_devices(None)[0].device.name
    assert here in tilepick("snapshots", "save", "model.snapshot").out and (folder / "model.snapshot").exists()
