import io

import pytest

from rigs import samples
from rigs.samples import workload
from tilepick.formats.report import FormatError
from tilepick.formats.workload import write_workload
from tilepick.kernels.problem import operations
from tilepick.kernels.ranges import parse_tunable

CONV = "conv:n=4,c=8,h=14,w=12,k=16,filter_h=3,stride_h=2,pad_h=1,groups=2,dtype=fp16"


def only(content, **options):
    (key,) = workload(content, **options)[0]
    return key


def test_repeats_count_as_calls():
    assert workload(samples.SHAPES, dtype="fp16")[0] == {
        "gemm:m=1,n=1280,k=8192,dtype=fp16": 5,
        "gemm:m=1024,n=4096,k=512,dtype=fp16": 1000,
    }


def test_every_spelling_of_one_linear_layer_has_one_key():
    spellings = [
        "M,N,K\n100,200,20",
        "m,n,k,a_t,b_t\n200,100,20,true,false",
        "M,N,K,bias,dtype,outdtype,scaleAB\n100,200,20,False,torch.bfloat16,torch.bfloat16,False",
        "GemmTunableOp_BFloat16_TN,tn_200_100_20_ld_20_20_200",
        "hipblaslt-bench -m 200 -n 100 -k 20 --transA T \\\n  --transB N -r bf16_r --stride_a 0",
        "./rocblas-bench -f gemm_ex --transposeA T --transposeB N -m 200 -n 100 -k 20 --precision bf16_r --lda 20",
        "- { function: matmul, M: 200, N: 100, K: 20, transA: T, transB: N, a_type: bf16_r, b_type: bf16_r, "
        "d_type: bf16_r, scaleA: 0, bias_vector: false, compute_type: c_f32_r, activation_type: none }",
        "shape is M:100, N:200, K:20 dtype='torch.bfloat16' otype='torch.bfloat16' bias=False, scaleAB=False, "
        "bpreshuffle=False, not found tuned config in /tmp/x.csv, will use default config! using torch solution:0",
    ]
    assert {only(spelling) for spelling in spellings} == {"gemm:m=100,n=200,k=20,dtype=bf16"}


def test_one_log_may_mix_tools_far_from_its_top():
    calls, report = workload("noise\n" * 50_000 + samples.LOG * 2, device="gfx942-304")
    assert calls == {
        "gemm:m=100,n=200,k=20,dtype=bf16,epilogue=bias": 2,
        "gemm:m=16,n=8,k=4,dtype=fp32,layout=crr": 14,
        CONV + ",layout=nchw": 2,
        "gemm:m=5,n=64,k=128,dtype=fp8_fnuz,scale_a=block128,scale_b=block128": 2,
    }
    assert report.left == []


def test_a_driver_command_meets_its_find_db_row():
    assert samples.results(samples.FIND_DB)[0][0].problem.key in workload(samples.LOG)[0]


def test_driver_directions_counts_and_transposes():
    command = "MIOpenDriver convfp16 -n 4 -c 8 -H 14 -W 12 -k 16 -y 3 -x 1 -p 1 -u 2 -g 2 -I NHWC -f NHWC -O NHWC"
    assert workload(f"   25 ./bin/{command} -F 6")[0] == {
        CONV + ",direction=backward_data": 25,
        CONV + ",direction=backward_weight": 25,
    }
    assert len(workload(command)[0]) == 3
    transposed = command.replace("-c 8 -H 14", "-c 16 -H 7").replace("-k 16", "-k 8") + " -m trans -Y 1 -F 1"
    assert only(transposed) == CONV + ",direction=backward_data"


def test_calls_that_are_no_problem_of_ours_are_reported():
    log = samples.LOG + "rocblas-bench -f axpy -n 4\nMIOpenDriver pool -n 4\nhipblaslt-bench -m 0 -n 1 -k 1\n"
    reasons = dict(workload(log)[1].left)
    assert (reasons[6], reasons[7]) == ("axpy is not a GEMM", "pool is not a convolution")
    assert reasons[8].startswith("n: ")


def test_a_grouped_hipblaslt_call():
    command = "hipblaslt-bench --grouped_gemm -m 64 -n 3 -k 32 --lda 32 -m 64 -n 9 -k 32 --lda 32 --transA T"
    assert only(command) == "grouped_gemm:groups=2,m=12,n=64,k=32,dtype=fp16"


def test_an_aiter_miss_that_names_no_table_needs_one():
    line = "shape is M:1, N:64, K:128, not found tuned config in CKGEMM, will use default config!"
    with pytest.raises(FormatError, match="--aiter-table"):
        workload(line)
    assert only(line, aiter_table="a8w8") == "gemm:m=1,n=64,k=128,dtype=int8,scale_a=row,scale_b=row"
    assert only(line.replace("M:1", "B:4, M:1").replace("128,", "128 dtype is bf16,")).endswith("dtype=bf16,batch=4")


def test_an_untuned_aiter_table_is_known_by_its_name():
    key = only("M,N,K\n1, 64, 128", name="a4w4_blockscale_untuned_gemm.csv")
    assert key == "gemm:m=1,n=64,k=128,dtype=fp4,scale_a=block32,scale_b=block32,b_format=preshuffled"


def test_results_are_a_workload_too_and_need_no_device():
    assert list(workload(samples.TIMINGS)[0].values()) == [1, 1]


def test_our_own_file_holds_any_operation():
    calls = {problem: 3 for kind in operations().values() for problem in kind.examples()}
    calls[parse_tunable("attention:seq_q=2..64,seq_kv=seq_q,heads=2,head_dim=64,dtype=bf16")] = 3
    write_workload(calls, text := io.StringIO())
    assert workload(text.getvalue())[0] == {problem.key: 3 for problem in calls}
    with pytest.raises(FormatError, match="upgrade"):
        workload(text.getvalue().replace("workload 1", "workload 2"))


def test_a_script_may_end_on_a_continued_line():
    script = "hipblaslt-bench -m 8 \\\n -n 16 -k 32 \\\n"
    assert workload(script)[0] == {"gemm:m=16,n=8,k=32,dtype=fp16,layout=rrr": 1}


def test_a_list_of_keys_needs_neither_the_first_line_nor_a_dtype():
    text = "# mine\n\ngemm:m=1..8,n=2,k=3 4\ngemm:m=1,n=2,k=3,dtype=fp32\ngemm:m=0,n=2,k=3\n"
    calls, report = samples.workload(text)
    assert calls == {"gemm:m=1..8,n=2,k=3,dtype=bf16": 4, "gemm:m=1,n=2,k=3,dtype=fp32": 1}
    assert [line for line, _ in report.left] == [5]
    assert list(samples.workload("gemm:m=1,n=2", dtype="fp16", fields={"k": "3"})[0]) == ["gemm:m=1,n=2,k=3,dtype=fp16"]
