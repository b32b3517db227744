"""Writes support.md from the code. It needs PyTorch, and no GPU or compiler.

python docs/support.py
"""

from functools import partial, update_wrapper
from pathlib import Path

import torch

import tilepick.client.torch as tp
from tilepick.formats.values import native
from tilepick.kernels.problem import operations, parse_key
from tilepick.kernels.targets import find_target

PAGE = Path(__file__).with_suffix(".md")
TARGETS = {"cpu": "x86v3"} | {
    arch: arch for arch in ("sm80", "sm90", "gfx90a", "gfx942", "gfx950", "gfx1100", "gfx1201")
}
TYPES = {
    "int64": torch.int64,
    "fp32": torch.float32, "fp16": torch.float16, "bf16": torch.bfloat16, "fp8": torch.float8_e4m3fn,
    "int8": torch.int8, "int32": torch.int32, "uint4": torch.uint8, "fp4": torch.uint8, "e8m0": torch.float8_e8m0fnu,
    "fp64": torch.float64, "bool": torch.bool,
}  # fmt: skip
INTRODUCTION = """\
# What is supported

`python docs/support.py` writes this table from the code.

A mark under a target says that tilepick has an instance of its own there. The **baseline** is the call that an instance
has to beat before it is launched; [providers](providers.md) add more rivals. The **operator** is the function of
`tilepick.client.torch` that makes such a problem. On gfx942, fp8 is the FNUZ type. A problem with no mark can still
hold [imported results](formats.md).
"""


def empty(dtype, *shape):
    return torch.empty(shape, dtype=TYPES[dtype], device="meta")


def weight(dtype, scaling, scales, *shape):
    columns = shape[-1] // (1 if dtype == "fp8" else 2)
    return tp.QuantisedWeight(empty(dtype, *shape[:-1], columns), scales, dtype, scaling)


def four_bits(dtype, *shape):
    scaling, scale, group = ("group128", "bf16", 128) if dtype == "uint4" else ("block32", "e8m0", 32)
    return weight(dtype, scaling, empty(scale, *shape[:-1], shape[-1] // group), *shape)


def scaled(dtype, scale_a, scale_b):
    operands = (
        empty(dtype, 64, 256),
        empty(dtype, 256, 256).t(),
        empty("fp32", *scale_a),
        empty("fp32", *scale_b[::-1]).t(),
    )
    return tp.scaled_mm, *operands


def experts(make):
    return tp.moe, empty("bf16", 64, 256), make(8, 512, 256), make(8, 256, 256), tp.Router(empty("fp32", 64, 8), 2)


def attention(dtype, cache):
    scales = dict.fromkeys(("k_scale", "v_scale"), empty("fp32", 1)) if cache == "fp8" else {}
    operator = update_wrapper(partial(tp.attention, **scales), tp.attention)
    return operator, empty(dtype, 1, 4, 64, 128), empty(cache, 1, 4, 64, 128), empty(cache, 1, 4, 64, 128)


def kv_write(cache):
    scales = dict.fromkeys(("k_scale", "v_scale"), empty("fp32", 1)) if cache == "fp8" else {}
    heads, caches = 3 * [empty("bf16", 64, 4, 128)], [empty(cache, 8, 16, 4, 128) for _ in "kv"]
    return update_wrapper(partial(tp.kv_write, **scales), tp.kv_write), *heads, *caches, empty("int64", 64)


def rows():
    """Each is a label with a call of an operator, or with a key where there is none."""
    shape = "m=64,n=256,k=256"
    for dtype in ("fp32", "fp16", "bf16"):
        yield dtype, (tp.linear, empty(dtype, 64, 256), empty(dtype, 256, 256))
    yield "fp64", f"gemm:{shape},dtype=fp64"
    yield "int8, scaled by row", scaled("int8", (64, 1), (1, 256))
    yield "fp8, scaled by tensor", scaled("fp8", (), ())
    yield "fp8, scaled by row", scaled("fp8", (64, 1), (1, 256))
    yield "fp8, scaled by block", scaled("fp8", (64, 2), (2, 2))
    yield "int4 weights", (tp.quantised_linear, empty("bf16", 64, 256), four_bits("uint4", 256, 256))
    yield "MXFP4 weights", (tp.quantised_linear, empty("bf16", 64, 256), four_bits("fp4", 256, 256))
    yield "MXFP4 weights and inputs", f"gemm:{shape},dtype=fp4,scale_a=block32,scale_b=block32"
    for dtype in ("fp16", "bf16"):
        yield dtype, (tp.grouped_mm, empty(dtype, 64, 256), empty(dtype, 4, 256, 256).mT, empty("int32", 4))
    yield "fp8, scaled by block", f"grouped_gemm:groups=4,{shape},dtype=fp8,scale_a=block128,scale_b=block128"
    yield "int4 weights", f"grouped_gemm:groups=4,{shape},dtype=bf16,b_dtype=uint4,scale_b=group128"
    yield "bf16", experts(lambda *shape: empty("bf16", *shape))
    yield (
        "fp8, scaled by block",
        experts(lambda e, n, k: weight("fp8", "block128", empty("fp32", e, n // 128, 2), e, n, k)),
    )
    yield "int4 weights", experts(lambda *shape: four_bits("uint4", *shape))
    yield "MXFP4 weights", experts(lambda *shape: four_bits("fp4", *shape))
    for dtype in ("fp16", "bf16"):
        yield dtype, attention(dtype, dtype)
    yield "fp8 cache", attention("bf16", "fp8")
    yield "bf16", kv_write("bf16")
    yield "fp8 cache", kv_write("fp8")
    for dtype in ("fp16", "bf16"):
        x, w = (
            empty(dtype, *shape).to(memory_format=torch.channels_last) for shape in ((2, 64, 16, 16), (64, 64, 3, 3))
        )
        yield dtype, (tp.conv, x, w)
    yield "fp32", "conv:n=2,c=64,h=16,w=16,k=64,filter=3,dtype=fp32"
    for dtype in ("fp16", "bf16"):
        yield dtype, (tp.norm, empty(dtype, 64, 256), empty(dtype, 256))
    yield "fp8 output", (tp.quantised_norm, empty("bf16", 64, 256), empty("bf16", 256))
    for dtype in ("fp16", "bf16"):
        yield dtype, (tp.rotary, empty(dtype, 1, 4, 64, 128), empty(dtype, 64, 128), empty(dtype, 64, 128))


def problem_of(call):
    if isinstance(call, str):
        return parse_key(call)
    with torch.no_grad(), tp.record() as calls:
        call[0](*call[1:])
    assert len(calls) == 1, tp.report()
    (problem,) = calls
    return problem


def has_kernel(problem, arch):
    own = problem.replace(**{name: native(value, arch) for name, value in problem.fields.items() if value == "fp8"})
    return any(kernel.supports(own) for kernel in own.kernels(find_target(arch)))


def baseline(problem):
    tensors = {each.name: empty(each.dtype, *each.shape) for each in problem.tensors()}
    return "PyTorch" if problem.vendor(torch, tensors) else ""


def page():
    table = [["operation", "types", *TARGETS, "baseline", "operator"], ["---"] * (len(TARGETS) + 4)]
    for label, call in rows():
        problem = problem_of(call)
        marks = ["yes" * has_kernel(problem, arch) for arch in TARGETS.values()]
        operator = "" if isinstance(call, str) else f"`{call[0].__name__}`"
        table.append([f"`{problem.op}`", label, *marks, baseline(problem), operator])
    assert {row[0].strip("`") for row in table[2:]} >= operations().keys(), "an operation has no row"
    return INTRODUCTION + "\n" + "".join(f"| {' | '.join(row)} |\n" for row in table)


if __name__ == "__main__":
    PAGE.write_text(page())
