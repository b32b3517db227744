import pytest

from rigs import samples
from rigs.samples import results
from tilepick.formats.report import FormatError
from tilepick.formats.tunableop import signature
from tilepick.kernels.problem import parse_key


def brief(content, **options):
    return [(m.problem.key, m.outcome, m.time_us) for m in results(content, **options)[0]]


def test_aiter_rows_keep_their_device_and_fp8_type_and_failures_carry_no_time():
    found, report = results(samples.AITER, device="gfx942-304-mi300x")
    assert [(m.device, m.problem.dtype, m.outcome, m.time_us) for m in found] == [
        ("gfx942-304-mi300x", "fp8_fnuz", "ok", 12.5625),
        ("gfx950-256", "fp8", "ok", 9.25),
        ("gfx950-256", "int8", "wrong", None),
        ("gfx950-256", "int8", "unsupported", None),
    ]
    assert found[0].problem.key == "gemm:m=16,n=1280,k=8192,dtype=fp8_fnuz,scale_a=row,scale_b=row"
    assert found[0].instance.traits.items() >= {"split_k": 4, "block_m": 16, "block_n": 64, "block_k": 512}.items()
    assert (report.taken, report.failures, report.left) == (4, 2, [])


def test_aiter_split_k_is_a_count_for_assembly_and_a_nameless_solution_goes_by_its_index():
    assembly, library = results(samples.AITER_BF16)[0]
    assert assembly.problem.key == "gemm:m=48,n=512,k=4096,dtype=bf16,out_dtype=fp32,epilogue=bias"
    assert assembly.instance.traits["split_k"] == 13
    assert library.instance.traits["solution_index"] == 4711


def test_the_first_aiter_tuner_wrote_milliseconds():
    old = "M,N,K,bias,dtype,outdtype,libtype,solidx,soltimes{}\n1,2,8,False,torch.float16,torch.float16,rocblas,9,0.5{}"
    assert brief(old.format("", ""))[0][2] == 500
    assert brief(old.format(",kernelName", ",x"))[0][2] == 0.5


UNITS_ONLY = "cu_num,M,N,K,kernelId,splitK,us,kernelName\n" + "".join(
    f"{units},1,64,128,0,0,5,a8w8_blockscale_1x128x128_256x16x64x256_16x16_intrawave_v1\n" for units in (304, 256)
)


def test_a_device_is_never_guessed():
    with pytest.raises(FormatError, match=r"only the unit count \(304\).*--device"):
        results(UNITS_ONLY, device=None)
    found, report = results(UNITS_ONLY, device="gfx942-304")
    assert [m.device for m in found] == ["gfx942-304"]
    assert report.left == [(3, "gives only the unit count (256), which is not that of --device")]
    assert [m.problem.dtype for m in results(UNITS_ONLY, device="gfx942-304,gfx950-256")[0]] == ["fp8_fnuz", "fp8"]
    with pytest.raises(FormatError, match="gfx950-256 or gfx1250-256"):
        results(UNITS_ONLY, device="gfx950-256,gfx1250-256")
    with pytest.raises(FormatError, match=r"architecture \(gfx942\), which is not that of --device"):
        results(samples.TUNABLEOP, device="gfx950-256")


def test_kernels_that_serve_two_aiter_tables_need_the_files_name():
    table = "M,N,K,libtype,kernelId,splitK,us,kernelName\n1,64,128,cktile,3,0,5,a8w8_blockscale_cktile_16x64x128_1x4x1"
    with pytest.raises(FormatError, match="--aiter-table"):
        results(table)
    assert "preshuffled" in brief(table, name="a8w8_blockscale_bpreshuffle_tuned_gemm.csv")[0][0]
    assert "preshuffled" not in brief(table, aiter_table="a8w8_blockscale")[0][0]


def test_tunableop_is_column_major_and_in_milliseconds():
    assert brief(samples.TUNABLEOP) == [
        ("gemm:m=100,n=200,k=20,dtype=bf16", "ok", 35.1),
        ("gemm:m=1,n=64,k=96,dtype=fp32,layout=rrr", "ok", 9.7),
        ("gemm:m=50,n=96,k=32,dtype=fp16,epilogue=bias,ldb=48", "ok", 1500),
        ("gemm:m=16,n=8,k=32,dtype=fp32,layout=crr,batch=12", "ok", 250),
        ("gemm:m=32,n=64,k=16,dtype=bf8_fnuz,b_dtype=fp8_fnuz,scale_a=row,scale_b=row,epilogue=bias", "ok", 500),
    ]


def test_a_signature_is_given_only_for_what_tunableop_can_describe():
    for found, line in zip(results(samples.TUNABLEOP)[0], samples.TUNABLEOP.splitlines()[5:], strict=True):
        # The leading dimension of a single row is in no key.
        assert ",".join(signature(found.problem)) == line.rsplit(",", 2)[0].replace("4800", "96")
    for extra in ("epilogue=swiglu", "out_dtype=fp32", "scale_a=block128", "batch=2,epilogue=bias"):
        assert signature(parse_key(f"gemm:m=8,n=8,k=8,dtype=fp16,{extra}")) is None


def test_tunableop_rows_of_other_generations():
    rows = [
        "tn_200_100_20,Gemm_Hipblaslt_TN_5,0.5",
        "tn_200_100_20_ld_20_20_200,1219,0.5,- { function: matmul, M: 200, N: 100 }",
        "tn_200_100_20,Default,inf",
        "tn_200_100_20,Default",
        "tn_200_*_20,Default,0.5",
    ]
    found, report = results("".join(f"GemmTunableOp_Half_TN,{row}\n" for row in rows))
    assert [m.time_us for m in found] == [500, 500, None]
    assert {m.problem.key for m in found} == {"gemm:m=100,n=200,k=20,dtype=fp16"}
    assert [left.line for left in report.left] == [4, 5]


def test_hipblaslt_swaps_types_scales_and_leading_dimensions():
    key = "gemm:m=32,n=64,k=16,dtype=bf8_fnuz,layout=crr,b_dtype=fp8_fnuz,out_dtype=fp16,scale_a=row,scale_b=tensor"
    assert brief(samples.HIPBLASLT, device=None) == [
        ("gemm:m=100,n=200,k=20,dtype=bf16", "ok", 35.25),
        (key + ",epilogue=bias+residual+gelu_tanh,lda=48", "ok", 5.5),
    ]


def test_a_hipblaslt_solution_is_one_instance_in_any_file_of_its_release_only():
    def first(content):
        return results(content)[0][0].instance.id

    assert first(samples.HIPBLASLT) == first(samples.TUNABLEOP)
    assert first(samples.HIPBLASLT) != first(samples.HIPBLASLT.replace("0a1b2c3d", "ffff"))


def test_find_db_keys_describe_the_forward_convolution_in_every_direction():
    volume = "conv:n=2,c=8,d=4,h=7,w=7,k=16,filter_d=2,"
    window = "conv:n=4,c=8,h=14,w=12,k=16,filter_h=3,stride_h=2,pad_h=1,"
    assert brief(samples.FIND_DB) == [
        (window + "groups=2,dtype=fp16,layout=nchw", "ok", 250),
        (window + "groups=2,dtype=fp16,layout=nchw", "unsupported", None),
        (window + "dtype=bf16,direction=backward_data", "ok", 15),
        (volume + "dtype=fp32,direction=backward_weight,layout=nchw,dims=3", "ok", 2000),
    ]
    assert results(samples.FIND_DB)[0][0].workspace_bytes == 4096


@pytest.mark.parametrize(
    ("name", "device"),
    [
        ("gfx942130.HIP.fdb.txt", "gfx942-304"),
        ("db/gfx90a68.HIP.3_1_0.ufdb.txt", "gfx90a-104"),
        ("gfx906_60.OpenCL.fdb.txt", "gfx906-60"),
        ("gfx1030_36.HIP.fdb.txt", "gfx1030-36"),
        ("gfx950100.HIP.fdb.txt.bz2", "gfx950-256"),
    ],
)
def test_a_find_db_has_its_device_in_its_name(name, device):
    assert list(results(samples.FIND_DB, name=name, device=None)[1].devices) == [device]


def test_a_perf_db_is_named_as_such():
    with pytest.raises(FormatError, match="perf-db has no timings"):
        results(samples.FIND_DB.partition("=")[0] + "=ConvAsm1x1U:1,16,1,64,2,1,1,4\n")


def test_tile_engine_takes_the_more_exact_figure():
    (found,) = results(samples.TILE_ENGINE)[0]
    assert found.problem.key == "gemm:m=256,n=512,k=1024,dtype=fp16,lda=1040"
    assert found.time_us == pytest.approx(4.28, abs=1e-4)
    expected = {"split_k": 2, "block_m": 128, "warps": 4, "atom_k": 16, "pipeline": "compv3", "pad_m": True}
    assert found.instance.traits.items() >= expected.items()


def test_tile_engine_sweep():
    rows = "".join(f"{samples.TILE_NAME},0,8,16,32,3,0.02,1,{end}\n" for end in ("9,,", "9,0.5,False", "0,,"))
    found = brief("kernel,problem_idx,M,N,K,device,latency_ms,tflops,non_zero,max_rel,verified\n" + rows)
    key = "gemm:m=8,n=16,k=32,dtype=fp16"
    assert found == [(key, "ok", 20), (key, "wrong", None), (key, "wrong", None)]


def test_ckprofiler_best_is_not_believed_and_the_bandwidth_gives_away_fp8():
    key = "gemm:m=1000,n=3000,k=500,dtype=fp8_fnuz"
    assert brief(samples.CKPROFILER) == [(key, "ok", 80), (key, "wrong", None)]
    assert brief(samples.CKPROFILER.replace("100 GB/s", "125 GB/s"))[0][0].endswith("dtype=bf16")
    instance = results(samples.CKPROFILER)[0][0].instance
    assert instance.traits.items() >= {"block_m": 128, "block_k": 64, "pipeline": "v3", "split_k": 2}.items()
    assert instance.deterministic is False


def test_a_ckprofiler_log_that_was_filtered_says_so():
    found, report = results(samples.CKPROFILER.splitlines()[-1])
    assert [(m.problem.key, m.time_us) for m in found] == [("gemm:m=1000,n=3000,k=500,dtype=fp8_fnuz", 16)]
    assert "filtered" in report.notes[0]


def test_every_other_column_of_a_timings_csv_is_a_trait():
    first, second, third = results(samples.TIMINGS)[0]
    assert (first.instance.library, first.stage, first.time_us) == ("custom", "import", 12.5)
    assert first.instance.traits == {"block_m": 16, "warps": 4, "style": "tma"}
    assert second.instance == third.instance != first.instance


def test_a_workload_is_not_imported():
    with pytest.raises(FormatError, match="tune or coverage"):
        results(samples.SHAPES)


MX = "gfx,cu_num,M,N,K,w_scale_block,libtype,kernelId,splitK,us,kernelName\ngfx950,256,8,64,128,{},triton,0,0,5,k\n"


def test_aiters_mx_table_keeps_its_scale_blocks():
    name = "a8w8_mxfp8_bpreshuffle_tuned_gemm.csv"
    key = "gemm:m=8,n=64,k=128,dtype=fp8,scale_a=block32,scale_b=block32,b_format=preshuffled"
    assert brief(MX.format("1x32"), name=name) == [(key, "ok", 5)]
    with pytest.raises(FormatError, match="blocks of '1x16'"):
        results(MX.format("1x16"), name=name)


@pytest.mark.parametrize("kind", ["a8w8_blockscale_group32", "a8w8_mxscale", "a4w4_mxscale", "a6w6_blockscale"])
def test_an_aiter_table_of_another_kind_is_not_taken_for_the_one_it_resembles(kind):
    with pytest.raises(FormatError, match="no problem key"):
        results(UNITS_ONLY, name=f"{kind}_tuned_gemm.csv")
    with pytest.raises(FormatError, match="no problem key"):
        samples.workload("M,N,K\n1,64,128\n", name=f"{kind}_untuned_gemm.csv")


def test_timings_under_other_column_names_are_told_which_to_use():
    with pytest.raises(FormatError, match="instance and time_us"):
        results("m,n,k,dtype,kernel,time_ms\n1,64,128,bf16,a,0.1\n")
