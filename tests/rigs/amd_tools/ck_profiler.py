"""ckProfiler's arguments and output, in its order: which operations verify before they print a time, and which after.

Of each operation's four instances the first is slow, the second is fastest and wrong, the third is the right winner
and has the first's type string, and the fourth supports nothing.
"""

import os
import sys
import time

TIMES_MS = (0.08, 0.01, 0.04, None)
WRONG = 1
TILES = (128, 32, 128, 256)
WIDTHS = {0: (4, 4, 4), 1: (2, 2, 2), 2: (2, 2, 2), 3: (1, 1, 1), 4: (1, 2, 2), 5: (2, 1, 2), 7: (1, 1, 2)}
OUTPUTS = {0: "f32", 1: "f16", 2: "bf16", 3: "int8", 4: "f16", 5: "f16", 7: "bf16"}


def require(condition):
    if not condition:
        sys.exit("arg1: tensor operation")


def complain():
    print("Error: Incorrect results!   out[3] != ref[3]: 0 != 5", file=sys.stderr)
    print("max err: 5, number of errors: 12, 0.1% wrong values", file=sys.stderr)


def perf(time_ms, moved, name):
    print(f"Perf: {time_ms:10g} ms, 1.5 TFlops, {moved / 1e6 / time_ms:g} GB/s, {name}")


def misbehave(index):
    if index == 2 and os.environ.get("STAND_IN_FAULT") == "crash":
        os._exit(134)
    if index == 2 and os.environ.get("STAND_IN_FAULT") == "hang":
        time.sleep(60)


def describe(name, lengths, strides):
    print(f"{name}: dim {len(lengths)}, lengths {{{str(lengths)[1:-1]}}}, strides {{{str(strides)[1:-1]}}}")


def gemm(operation, code, layout, verify, init, log, timed, m, n, k, lda, ldb, ldc, *rest):
    universal = operation == "gemm_universal"
    require(len(rest) in {"gemm": (0, 2), "gemm_universal": (1, 4), "batched_gemm": (4,)}[operation])
    if universal and (code in (0, 3) or (code == 1 and layout >= 2)):
        sys.exit("this data_type & layout is not implemented")
    if universal and n % 8 and not m % 8:
        m, n, lda, ldb = n, m, ldb, lda
    by_rows = (layout < 2, layout % 2 == 0, True)
    shapes = {"a_m_k": (m, k), "b_k_n": (k, n), "c_m_n": (m, n)}
    leading = []
    for index, ((name, shape), ld) in enumerate(zip(shapes.items(), (lda, ldb, ldc), strict=True)):
        leading.append(shape[by_rows[index]] if ld < 0 else ld)
        strides = [leading[-1], 1] if by_rows[index] else [1, leading[-1]]
        if operation == "batched_gemm":
            describe(f"{name[0]}_g{name[1:]}", [rest[3], *shape], [rest[index], *strides])
        else:
            describe(name, [*shape], strides)
    if universal:
        print("rotating count: 1")
    print("found 4 instances")
    moved = sum(width * rows * columns for width, (rows, columns) in zip(WIDTHS[code], shapes.values(), strict=True))
    moved *= rest[3] if operation == "batched_gemm" else 1
    splits = [None] if not universal else [rest[0]] if rest[0] > 0 else [1, 2, 4, 8, 16, 19, 32, 38]
    names = [
        f"DeviceGemmXdlUniversal<Default, RCR> BlkSize: 256, BlkTile: {tile}x128x64, WaveTile: 32x32, WaveMap: 2x2, "
        "VmemReadVec: 8x8, BlkGemmPipelineScheduler: Intrawave, BlkGemmPipelineVersion: v3, "
        "BlkGemmPipelinePrefetchStages: 2"
        if universal
        else f"DeviceGemm_Xdl_CShuffle<Default, 256, {tile}, 128, 32, 8, 8, 32, 32, 2, 2, 8, 8, 1, 1> "
        "LoopScheduler: Default, PipelineVersion: v1"
        for tile in TILES
    ]
    for index, (name, time_ms) in enumerate(zip(names, TIMES_MS, strict=True)):
        for split in splits:
            if time_ms is None or (split or 1) > 2:
                print(f"{name} does not support this problem")
                continue
            if verify and index == WRONG and universal:
                complain()
            perf(time_ms / (split or 1), moved, f"{name}, KBatch {split}" if split else name)
            misbehave(index)
            if verify and index == WRONG and not universal:
                complain()
    if operation == "batched_gemm":
        print(f"Best Perf: 0.01 ms, 1.5 TFlops, {moved / 1e4:g} GB/s, {names[WRONG]}")
        return
    orders = [("ColumnMajor", "RowMajor")[each] for each in by_rows]
    print(
        f"Best Perf for datatype = {OUTPUTS[code]} ALayout =  {orders[0]} BLayout =  {orders[1]} M = {m} N = {n} "
        f"K = {k} StrideA = {leading[0]} StrideB = {leading[1]} StrideC = {leading[2]}{' KBatch = 1' * universal} : "
        f"0.01 ms, 1.5 TFlops, {moved / 1e4:g} GB/s, {names[WRONG]}"
    )


def grouped_gemm(words):
    require(len(words) in (12, 13, 15) and len({word.count(",") for word in words[6:12]}) == 1)
    for index, (tile, time_ms) in enumerate(zip(TILES, TIMES_MS, strict=True)):
        name = f"DeviceGroupedGemm_XdlSplitK<R,C,R,256, {tile}, 128, 32, 8, 8, 32, 32, 2, 2, 8, 8, 1, 1, MNKPadding>"
        for split in map(int, words[12].split(",") if words[12:] else "1"):
            if time_ms is None or split > 2:
                print(f"Instance: {name}, does not support this GEMM problem (KBatch: {split})")
                continue
            if words[2] == "1":
                if index == WRONG:
                    complain()
                print(f"Instance: {name}; KBatch: {split} {'FAILED' if index == WRONG else 'SUCCEED'}")
            perf(time_ms / split, 1e6, f"{name}, KBatch {split}")
    print("Best Perf: 0.005 ms, 1.5 TFlops, 200 GB/s, DeviceGroupedGemm_XdlSplitK<R,C,R,256, 32>, KBatch = 2")


def conv(code, layout, index_type, verify, init, log, timed, rank, groups, n, k, c, *window):
    require(len(window) == 6 * rank and index_type in (0, 1) and layout in range(4))
    for name, channels in (("input", c), ("weight", c), ("output", k)):
        describe(name, [groups, n, channels, *window[:rank]], [1] * (3 + rank))
    print("ckProfiler found 4 instances")
    for index, (tile, time_ms) in enumerate(zip(TILES, TIMES_MS, strict=True)):
        name = f"DeviceGroupedConvFwdMultipleABD_Xdl_CShuffle<256, {tile}, 128, 32, Default, 32, 32, 2, 2, 8, 8, 8, 1>"
        if time_ms is None:
            print(f"{name} does not support this problem")
            continue
        perf(time_ms, 1e6, name)
        misbehave(index)
        if verify and index == WRONG:
            complain()
    print("\033[36mvalids: 3\033[0m\nBest configuration parameters:\nname: x\navg_time: 0.01\ntflops: 1.5\nGB/s: 100")


if __name__ == "__main__":
    operation, *words = sys.argv[1:]
    if operation == "grouped_gemm":
        grouped_gemm(words)
    elif operation == "grouped_conv_fwd":
        conv(*map(int, words))
    else:
        gemm(operation, *map(int, words))
    sys.exit(1)  # as after any failed verification
