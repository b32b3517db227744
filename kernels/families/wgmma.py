"""C++ for Hopper's wgmma instruction, whose operand list grows with the tile's width."""

from functools import cache

from ..dtypes import DTYPES

# The depth and types in the instruction's name.
_FORMS = {
    "fp16": "k16.f32.f16.f16",
    "bf16": "k16.f32.bf16.bf16",
    "fp8": "k32.f32.e4m3.e4m3",
    "int8": "k32.s32.s8.s8",
}

WGMMA_DTYPES = tuple(_FORMS)


def wgmma_widths(dtype: str) -> list[int]:
    return [n for n in range(8, 257, 8) if dtype != "int8" or n <= 32 or n % 16 == 0]


@cache
def wgmma_source(dtype: str, n: int) -> str:
    """The specialisation `WgmmaInstruction<T, n>` that arch/atoms/wgmma.hpp expects."""
    count = n // 2
    value, constraint = ("i32", "+r") if dtype == "int8" else ("f32", "+f")
    sums = ", ".join(f"%{i}" for i in range(count))
    outputs = ", ".join(f'"{constraint}"(c[{i}])' for i in range(count))

    def function(name: str, a_type: str, a_inputs: list[str], transposes: list[str]) -> str:
        a = ", ".join(f"%{count + i}" for i in range(len(a_inputs)))
        b = count + len(a_inputs)
        # Only floats take the signs of A and B, and only 16-bit types can be transposed.
        tail = "" if dtype == "int8" else ", 1, 1"
        if DTYPES[dtype].bits == 16:
            tail += "".join(f", %{b + 2 + i}" for i in range(len(transposes)))
        inputs = [*a_inputs, '"l"(b)', '"r"(int(add))', *(f'"n"({flag})' for flag in transposes)]
        return (
            f"  template <{', '.join(f'int {flag}' for flag in transposes)}>\n"
            f"  static TP_DEVICE void {name}(Vector<{value}, {count}>& c, {a_type} a, u64 b, bool add) {{\n"
            f'    asm volatile("{{ .reg .pred p; setp.ne.b32 p, %{b + 1}, 0; "\n'
            f'      "wgmma.mma_async.sync.aligned.m64n{n}{_FORMS[dtype]} {{{sums}}}, '
            f'{a if len(a_inputs) == 1 else "{" + a + "}"}, %{b}, p{tail}; }}"\n'
            f"      : {outputs} : {', '.join(inputs)});\n"
            "  }\n"
        )

    return (
        f"template <> struct WgmmaInstruction<{DTYPES[dtype].cpp}, {n}> {{\n"
        + function("from_shared", "u64", ['"l"(a)'], ["TransposeA", "TransposeB"])
        + function("from_registers", "const Vector<u32, 4>&", [f'"r"(a[{i}])' for i in range(4)], ["TransposeB"])
        + "};"
    )
