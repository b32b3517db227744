"""Small files in other tools' formats, with made-up figures."""

import io
import json

from tilepick.formats.options import Options
from tilepick.formats.reading import read_results, read_workload

ROWWISE = "a8w8_rowwise_256x16x64x512_16x16_1x1_32x8x1_32x8x1_1x16x1x16_4x4x1_1x1_intrawave_v3"
AITER = f"""\
gfx,cu_num,M,N,K,q_dtype_w,kernelId,splitK,us,kernelName,tflops,bw,errRatio
gfx942,304,16,1280,8192,torch.float8_e4m3fnuz,34,2,12.5625,{ROWWISE},26.71,848.4,0.0
gfx950,256,32,1280,8192,torch.float8_e4m3fn,34,0,9.25,{ROWWISE},72.5,1170.8,0.01
gfx950,256,64,1280,8192,torch.int8,34,0,8.5,{ROWWISE},157.9,1314.6,0.25
gfx950,256,128,1280,8192,torch.int8,-1,0,-1,None,0,0,1.0
"""
AITER_BF16 = """\
gfx,cu_num,M,N,K,bias,dtype,outdtype,scaleAB,bpreshuffle,libtype,solidx,splitK,us,kernelName,err_ratio,tflops,bw
gfx950,256,48,512,4096,True,torch.bfloat16,torch.float32,False,False,asm,5,13,7.5,_ZN5aiter9bf16gemm_tn_48x64E,0.0,27,630
gfx950,256,96,512,4096,False,torch.float16,torch.float16,False,False,hipblaslt,4711,0,9.5,,0.0,42.4,534.6
"""
TIMINGS = """\
m,n,k,dtype,instance,time_us,block_m,warps,style
16,4096,1024,bf16,small,12.5,16,4,tma
16,4096,1024,bf16,large,1234.75,128,8,plain
2048,4096,1024,fp16,large,0.125,128,8,plain
"""
SHAPES = "M,N,K,calls\n1,1280,8192,3\n1024,4096,512,1000\n1,1280,8192,2\n"
TUNABLEOP = """\
Validator,PT_VERSION,2.9.0
Validator,HIP_VERSION,700
Validator,HIPBLASLT_VERSION,100200-0a1b2c3d
Validator,GCN_ARCH_NAME,gfx942:sramecc+:xnack-
Validator,ROCBLAS_VERSION,5.0.0.0a1b2c3d
GemmTunableOp_BFloat16_TN,tn_200_100_20_ld_20_20_200,Gemm_Hipblaslt_104,0.0351
GemmTunableOp_float_NN,nn_64_1_96_ld_64_4800_64,Gemm_Rocblas_-9,0.0097
GemmAndBiasTunableOp_Half_TN,tn_96_50_32_ld_48_32_96,Default,1.5
GemmStridedBatchedTunableOp_float_NT,nt_8_16_32_B_12_ld_8_16_8,Gemm_Rocblas_7,0.25
ScaledGemmTunableOp_Float8_e4m3fnuz_Float8_e5m2fnuz_BFloat16_TN,tn_64_32_16_ld_16_16_64_rw_1_bias_BFloat16,Default,0.5
"""
_HIPBLASLT_HEADER = (
    "    transA,transB,grouped_gemm,batch_count,m,n,k,alpha,lda,stride_a,beta,ldb,stride_b,ldc,stride_c,ldd,stride_d,"
    "a_type,b_type,c_type,d_type,compute_type,scaleA,scaleB,scaleC,scaleD,amaxD,activation_type,bias_vector,bias_type,"
    "rotating_buffer,hipblaslt-Gflops,hipblaslt-GB/s,us,solution_index,gcnArchName,CUs"
)
HIPBLASLT = f"""\
Git Version: 0a1b2c3d
{_HIPBLASLT_HEADER}
    T,N,0,1,200,100,20,1,20,0,0,20,0,200,0,200,0,bf16_r,bf16_r,bf16_r,bf16_r,f32_r,0,0,0,0,0,none,0,f32_r,512,\
22.8,1.5,35.25,104,gfx942:sramecc+:xnack-,304
{_HIPBLASLT_HEADER}
    N,T,0,1,64,32,16,1,64,0,1,48,0,64,0,64,0,f8_r,bf8_r,f16_r,f16_r,f32_r,1,2,0,0,0,gelu,1,f32_r,512,\
1.2e+01,0.5,5.5,77,gfx942:sramecc+:xnack-,304
"""
FIND_DB = """\
8-14-12-3x1-16-7-12-4-1x0-2x1-1x1-0-NCHW-FP16-F_g2=GemmFwdRest:0.25,4096,miopenConvolutionFwdAlgoGEMM;\
ConvWinograd<3-2>:-1,0,miopenConvolutionFwdAlgoWinograd
16-7-12-3x1-8-14-12-4-1x0-2x1-1x1-0-NHWC-NHWC-NHWC-BF16-B=Bwd:1.5e-2,0,miopenConvolutionBwdDataAlgoDirect
16-3-7-7-2x1x1-8-4-7-7-2-0x0x0-1x1x1-1x1x1-0-NCDHW-FP32-W=miopenConvolutionBwdWeightsAlgoGEMM:gemm,2,16,MIOpenGEMM,0_1
"""
TILE_NAME = "gemm_universal_fp16_rcr_compv3_cshuffle_intrawave_True_False_False_False_128x64x32_2x2x1_32x32x16"
TILE_ENGINE = f"""\
rocm_version,device_name,split_k,m,n,k,stride_a,stride_b,stride_c,dtype_a,dtype_b,dtype_acc,dtype_c,layout_a,layout_b,\
layout_c,structured_sparsity,name,latency(ms),tflops(TFlops),bandwidth(GB/s),metric
7.0.2,gfx942,2,256,512,1024,1040,1024,512,fp16,fp16,fp32,fp16,RowMajor,ColumnMajor,RowMajor,0,{TILE_NAME},0.0043,\
62.7186,430.0,latency
"""
_UNIVERSAL = "DeviceGemmXdlUniversal<Default, RCR> BlkSize: 256, BlkTile: {}x128x64, BlkGemmPipelineVersion: v3"
CKPROFILER = f"""\
a_m_k: dim 2, lengths {{1000, 500}}, strides {{500, 1}}
b_k_n: dim 2, lengths {{500, 3000}}, strides {{1, 500}}
c_m_n: dim 2, lengths {{1000, 3000}}, strides {{3000, 1}}
rotating count: 1
found 2 instances
Perf:      0.08 ms, 37.5 TFlops, 100 GB/s, {_UNIVERSAL.format(128)}, KBatch 2
max err: 5, number of errors: 12, 0.1% wrong values
Perf:    1.6e-02 ms, 187.5 TFlops, 500 GB/s, {_UNIVERSAL.format(32)}, KBatch 2
Best Perf for datatype = bf16 ALayout =  RowMajor BLayout =  ColumnMajor M = 1000 N = 3000 K = 500 StrideA = 500 \
StrideB = 500 StrideC = 3000 KBatch = 2 : 0.016 ms, 187.5 TFlops, 500 GB/s, {_UNIVERSAL.format(32)}
"""
LOG = """\
INFO starting
hipblaslt-bench --api_method c -m 200 -n 100 -k 20 --lda 20 --ldb 20 --ldc 200 --ldd 200 --transA T --transB N \
--a_type bf16_r --b_type bf16_r --c_type bf16_r --d_type bf16_r --bias_vector --bias_source d --beta 0.000000
- { rocblas_function: "rocblas_sgemm", transA: 'N', transB: 'T', M: 8, N: 16, K: 4, lda: 8, ldb: 16, call_count: 7 }
MIOpen(HIP): Command [LogCmdConvolution] ./bin/MIOpenDriver convfp16 -n 4 -c 8 -H 14 -W 12 -k 16 -y 3 -x 1 -p 1 -q 0 \
-u 2 -v 1 -l 1 -j 1 -m conv -g 2 -F 1 -t 1
[aiter] shape is M:5, N:64, K:128, not found tuned config in /tmp/a8w8_blockscale_tuned_gemm.csv, will use default!
"""
DENSE = {
    "model_type": "llama", "hidden_size": 512, "intermediate_size": 1536, "num_hidden_layers": 6, "hidden_act": "silu",
    "num_attention_heads": 8, "num_key_value_heads": 2, "vocab_size": 1000, "torch_dtype": "float16",
}  # fmt: skip

RESULTS = {
    "aiter": AITER,
    "aiter_bf16": AITER_BF16,
    "timings": TIMINGS,
    "tunableop": TUNABLEOP,
    "hipblaslt": HIPBLASLT,
    "find_db": FIND_DB,
    "tile_engine": TILE_ENGINE,
    "ckprofiler": CKPROFILER,
}
WORKLOADS = {
    "shapes": SHAPES,
    "log": LOG,
    "config": json.dumps(DENSE | {"model_type": "mixtral", "num_local_experts": 4, "num_experts_per_tok": 2}, indent=1),
    "own": "# tilepick workload 1\ngemm:m=1,n=2,k=3,dtype=bf16 5\n",
    "moe": "token,model_dim,inter_dim,expert,topk,dtype,q_dtype_a,q_dtype_w,q_type,use_g1u1\n"
    "4,512,128,8,2,torch.bfloat16,torch.float8_e4m3fn,torch.float8_e4m3fn,QuantType.per_1x128,1\n",
}


def _stream(content):
    return io.BytesIO(content.encode() if isinstance(content, str) else content)


def results(content, name="input", device="gfx942-304", **options):
    reading = read_results(_stream(content), Options(device=device, **options), name=name)
    return list(reading), reading.report


def workload(content, name="input", **options):
    read = read_workload(_stream(content), Options(**options), name=name)
    return {problem.key: calls for problem, calls in read.calls.items()}, read.report
