"""A GEMM and a causal attention kernel in Triton, each with its configurations and a way to draw calls."""

from itertools import product

import torch
import triton
import triton.language as tl


def gemm(a, b, c, M, N, K, BM: tl.constexpr, BN: tl.constexpr, BK: tl.constexpr, SKIP: tl.constexpr = 0):
    """SKIP leaves out that many eighths of K, which is fast and wrong."""
    group, place = tl.program_id(0) // (8 * tl.cdiv(N, BN)), tl.program_id(0) % (8 * tl.cdiv(N, BN))
    height = min(tl.cdiv(M, BM) - 8 * group, 8)
    rows = (8 * group + place % height) * BM + tl.arange(0, BM)
    columns = place // height * BN + tl.arange(0, BN)
    steps = tl.arange(0, BK)
    from_a, from_b = a + (rows % M)[:, None] * K + steps, b + (columns % N) * K + steps[:, None]
    acc = tl.zeros((BM, BN), tl.float32)
    for _ in range(0, K - SKIP * K // 8, BK):
        acc = tl.dot(tl.load(from_a), tl.load(from_b), acc)
        from_a, from_b = from_a + BK, from_b + BK
    tl.store(c + rows[:, None] * N + columns, acc, (rows < M)[:, None] & (columns < N))


def attention(q, k, v, o, H, S, BM: tl.constexpr, BN: tl.constexpr, REVERSED: tl.constexpr):
    block = tl.num_programs(0) - 1 - tl.program_id(0) if REVERSED else tl.program_id(0)
    head, width = tl.program_id(1) * S * 64, tl.arange(0, 64)
    rows = block * BM + tl.arange(0, BM)
    queries = tl.load(q + head + rows[:, None] * 64 + width)
    row_max, total = tl.full((BM,), -1e30, tl.float32), tl.zeros((BM,), tl.float32)
    acc = tl.zeros((BM, 64), tl.float32)
    for start in range(0, (block + 1) * BM, BN):
        columns = start + tl.arange(0, BN)
        scores = tl.dot(queries, tl.load(k + head + columns * 64 + width[:, None])) * (1.44269504 / 8)
        scores = tl.where(rows[:, None] >= columns, scores, -1e30)
        new_max = tl.maximum(row_max, tl.max(scores, 1))
        weights, fade = tl.exp2(scores - new_max[:, None]), tl.exp2(row_max - new_max)
        values = tl.load(v + head + columns[:, None] * 64 + width)
        acc = tl.dot(weights.to(values.dtype), values, acc * fade[:, None])
        row_max, total = new_max, total * fade + tl.sum(weights, 1)
    tl.store(o + head + rows[:, None] * 64 + width, acc / total[:, None])


def _configs(names, *values):
    return [triton.Config(dict(zip(names, row, strict=False)), *row[len(names) :]) for row in product(*values)]


def _draw(*shape):
    return torch.randn(shape, device="cuda", dtype=torch.bfloat16)


def gemm_call(random):
    m = round(2 ** random.uniform(3, 12))
    n, k = (random.choice((1024, 2048, 3072, 4096, 6144)) for _ in range(2))
    arguments = _draw(m, k), _draw(n, k), _draw(m, n), m, n, k
    return lambda meta: (triton.cdiv(m, meta["BM"]) * triton.cdiv(n, meta["BN"]),), arguments


def attention_call(random):
    heads, length = random.choice((8, 16, 24, 32, 48)), 256 * random.randint(1, 16)
    arguments = *(_draw(heads, length, 64) for _ in range(4)), heads, length
    return lambda meta: (length // meta["BM"], heads), arguments


GEMM_CONFIGS = _configs(("BM", "BN", "BK"), (16, 32, 64, 128), (64, 128, 256), (32, 64, 128), (4, 8), (3, 4, 5))
ATTENTION_CONFIGS = _configs(
    ("BM", "BN", "REVERSED"), (16, 32, 64, 128), (16, 32, 64, 128), (0, 1), (4, 8), (1, 2, 3, 4)
)
KERNELS = {
    "gemm": (gemm, GEMM_CONFIGS, ["M", "N", "K"], gemm_call),
    "attention": (attention, ATTENTION_CONFIGS, ["H", "S"], attention_call),
}
