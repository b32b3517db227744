"""hipblaslt-bench's options and output. The heuristic picks solution 100; 101 is fastest and wrong; 102 should win.

108 beats it with 100 MiB of workspace. With STAND_IN_FAULT=old, --workspace is ignored, as it was in 2024.
"""

import os
import sys

RELEASE = "0a1b2c3d"
TIMES_US = {100: 50.0, 101: 10.0, 102: 20.0, 103: 30.0, 104: 35.0, 105: 40.0, 106: 45.0, 107: 60.0, 108: 15.0}
WRONG, GREEDY = 101, 108
SWITCHES = {"verify", "bias_vector", "any_stride", "print_kernel_info", "use_gpu_timer", "flush"}
COLUMNS = {
    "transA": "N", "transB": "N", "grouped_gemm": "0", "batch_count": "1", "m": "128", "n": "128", "k": "128",
    "alpha": "1", "lda": "128", "stride_a": "0", "beta": "0", "ldb": "128", "stride_b": "0", "ldc": "128",
    "stride_c": "0", "ldd": "128", "stride_d": "0", "a_type": "f16_r", "b_type": "f16_r", "c_type": "f16_r",
    "d_type": "f16_r", "compute_type": "f32_r", "scaleA": "0", "scaleB": "0", "scaleC": "0", "scaleD": "0",
    "amaxD": "0", "activation_type": "none", "bias_vector": "0", "bias_type": "f32_r",
}  # fmt: skip
OTHERS = {"algo_method", "requested_solution", "solution_index", "iters", "cold_iters", "rotating", "workspace"}


def parse(words):
    options = {}
    for word in words:
        name = word.lstrip("-")
        if name not in {*SWITCHES, *COLUMNS, *OTHERS} or word != ("-" if len(name) == 1 else "--") + name:
            sys.exit(f"Option {word} is not defined.")
        options[name] = "1" if name in SWITCHES else next(words)
    return options


def report(position, index, options):
    cells = {name: options.get(name, default) for name, default in COLUMNS.items()}
    cells |= {"rotating_buffer": options.get("rotating", "0"), "hipblaslt-Gflops": "1.2e+05", "hipblaslt-GB/s": "900"}
    cells["us"] = f"{TIMES_US[index]:g}"
    if "verify" in options:
        error, tolerance = ("0.7", "failed") if index == WRONG else ("2e-07", "1e-05")
        cells |= {"CPU-Gflops": "3", "CPU-us": "4e+04", "norm_error": error, "atol": tolerance, "rtol": tolerance}
    print(f"[{position}]:{','.join(cells)}\n    {','.join(cells.values())}")
    if "print_kernel_info" in options:
        name = f"Cijk_Alik_Bljk_BBS_BH_MT{index + 26}x64x32_MI16x16x1_GSU2_WG64_4_1"
        print(f"    --Solution index: {index}\n    --Solution name:  {name}\n    --kernel name:    {name}")


if __name__ == "__main__":
    assert "HIPBLASLT_TUNING_FILE" not in os.environ, "this would append to the user's tuning file"
    old = os.environ.get("STAND_IN_FAULT") == "old"
    if sys.argv[1:] == ["--help"]:
        print(f"--workspace <value>    Its size in bytes    (Default value is: {0 if old else 128 << 20})")
        sys.exit()
    options = parse(iter(sys.argv[1:]))
    print(f"hipBLASLt version: 100200\nhipBLASLt git version: {RELEASE}\nQuery device success: there are 1 devices")
    method = options.get("algo_method", "heuristic")
    indices = {"heuristic": [100], "all": [*TIMES_US], "index": [int(options.get("solution_index", -1))]}[method]
    if not old and int(options.get("workspace", 128 << 20)) < 100 << 20:
        indices = [index for index in indices if index != GREEDY]
    if os.environ.get("STAND_IN_FAULT") == "crash" and indices == [103]:
        os._exit(134)
    print(f"Is supported {len(indices)} / Total solutions: {len(indices)}")
    for position, index in enumerate(indices):
        report(position, index, options)
    if len(indices) > 1:
        print("Winner: ")
        report(1, WRONG, options)
