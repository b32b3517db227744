"""Made-up files of results and of workloads, of any size, for scaling.py."""

import random
from math import ceil

TILES = [(m, n) for m in (16, 32, 64, 128, 256) for n in (32, 64, 128, 256)]
KNOWN = (8, 8, 8)  # the first shape of every file of results


def time_us(m, n, k, tall=64, wide=64):
    return 2 + ceil(m / tall) * ceil(n / wide) * (tall + wide) * k / 1e7


def timings(shapes):
    yield "m,n,k,dtype,instance,block_m,block_n,time_us"
    for m, n, k in shapes:
        for tall, wide in TILES:
            yield f"{m},{n},{k},bf16,t{tall}x{wide},{tall},{wide},{time_us(m, n, k, tall, wide):.2f}"


def aiter(shapes):
    yield "gfx,cu_num,M,N,K,libtype,kernelId,splitK,us,kernelName,errRatio"
    for m, n, k in shapes:
        tall, wide = TILES[index := m % len(TILES)]
        name = f"a8w8_blockscale_1x128x128_256x{tall}x{wide}x128_intrawave_v1"
        yield f"gfx942,304,{m},{n},{k},ck,{index},0,{time_us(m, n, k):.2f},{name},0.0"


def tunableop(shapes):
    yield "Validator,HIPBLASLT_VERSION,100200-0a1b2c3d\nValidator,GCN_ARCH_NAME,gfx942"
    for m, n, k in shapes:
        sizes = f"tn_{n}_{m}_{k}_ld_{k}_{k}_{n}"
        yield f"GemmTunableOp_Half_TN,{sizes},Gemm_Hipblaslt_{m % 97},{time_us(m, n, k) / 1e3:.4f}"


def hipblaslt(shapes):
    yield "Git Version: 0a1b2c3d"
    for m, n, k in shapes:
        yield "transA,transB,m,n,k,a_type,b_type,c_type,d_type,us,solution_index,gcnArchName,CUs"
        yield f"T,N,{n},{m},{k},f16_r,f16_r,f16_r,f16_r,{time_us(m, n, k):.2f},{m % 97},gfx942,304"


def ckprofiler(shapes):
    for m, n, k in shapes:
        yield f"+ ckProfiler gemm_universal 1 1 1 1 0 1 {m} {n} {k} -1 -1 -1 1"
        yield f"a_m_k: dim 2, lengths {{{m}, {k}}}, strides {{{k}, 1}}"
        yield f"b_k_n: dim 2, lengths {{{k}, {n}}}, strides {{1, {k}}}"
        yield f"c_m_n: dim 2, lengths {{{m}, {n}}}, strides {{{n}, 1}}"
        for tall, wide in TILES[:4]:
            name = f"DeviceGemmXdlUniversal<Default, RCR> BlkSize: 256, BlkTile: {tall}x{wide}x64"
            yield f"Perf: {time_us(m, n, k, tall, wide) / 1e3:.4f} ms, 1 TFlops, 1 GB/s, {name}, KBatch 1"
        yield "Best Perf"


def tile_engine(shapes):
    yield "m,n,k,kernel,latency_ms"
    for m, n, k in shapes:
        tall, wide = TILES[m % len(TILES)]
        yield f"{m},{n},{k},gemm_fp16_rcr_compv3_{tall}x{wide}x32_2x2x1_16x16x16,{time_us(m, n, k) / 1e3:.4f}"


def miopen(shapes):
    for m, n, k in shapes:
        results = (f"Solver{at}:{at * time_us(m, n, k) / 1e3:.4f},0,miopenConvolutionFwdAlgoGEMM" for at in (1, 2, 3))
        yield f"{k}-14-14-1x1-{n}-14-14-{m}-0x0-1x1-1x1-0-NCHW-FP16-F=" + ";".join(results)


RESULTS = (timings, aiter, tunableop, hipblaslt, ckprofiler, tile_engine, miopen)


def table(shapes):
    yield "M,N,K"
    yield from (f"{m},{n},{k}" for m, n, k in shapes)


def log(shapes):
    for m, n, k in shapes:
        yield from ["INFO a line of another kind"] * 20
        yield f"hipblaslt-bench -m {n} -n {m} -k {k} --transA T --transB N --a_type f16_r --b_type f16_r"


def operations(shapes):
    """Each operation but GEMM in turn."""
    yield "# tilepick workload 1"
    for at, (m, n, k) in enumerate(shapes):
        yield [
            f"conv:n={m // 8},c={k},h=6,w=6,k={n},filter_h=3,filter_w=3,dtype=bf16",
            f"grouped_gemm:groups=4,m={m},n={n},k={k},dtype=bf16",
            f"attention:seq_q={m},seq_kv={n + k},heads=4,kv_heads=2,head_dim=128,dtype=bf16",
        ][at % 3]


WORKLOADS = (table, log, operations)


def write_inputs(folder, count, largest):
    """A file named for each format, of `count` shapes. Half of a workload's shapes are among the results."""
    draw = random.Random(0)
    shapes = [KNOWN, *(tuple(8 * draw.randint(1, largest // 8) for _ in range(3)) for _ in range(count * 3 // 2))]
    for kinds, chosen in ((RESULTS, shapes[:count]), (WORKLOADS, shapes[-count:])):
        for kind in kinds:
            with (folder / kind.__name__).open("w") as file:
                file.writelines(f"{line}\n" for line in kind(chosen))
