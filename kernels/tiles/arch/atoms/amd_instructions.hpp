// AMD's matrix instructions, by input type and side: MFMA on CDNA, WMMA on RDNA.
// Each multiplies one Operand a lane from either matrix. gfx942's fp8 is FNUZ, the others' is OCP.
#pragma once
#include "core.hpp"

namespace tile {

template <class T, int N> using Native = T __attribute__((ext_vector_type(N)));

template <class T, int Side> struct Instruction;

#define TP_INSTRUCTION(T, side, call, ...)                                                           \
  template <> struct Instruction<T, side> {                                                          \
    using Operand = __VA_ARGS__;                                                                     \
    template <class Sums> static TP_DEVICE Sums issue(Operand a, Operand b, Sums c) { return call; } \
  };
#define TP_MFMA(T, side, name, ...) TP_INSTRUCTION(T, side, __builtin_amdgcn_mfma_##name(a, b, c, 0, 0, 0), __VA_ARGS__)
#define TP_WMMA(T, name, ...) TP_INSTRUCTION(T, 16, __builtin_amdgcn_wmma_##name(a, b, c), __VA_ARGS__)
#define TP_WMMA_SIGNED(name, ...) \
  TP_INSTRUCTION(i8, 16, __builtin_amdgcn_wmma_##name(true, a, true, b, c, false), __VA_ARGS__)

#if defined(__gfx950__)
TP_MFMA(f32, 16, f32_16x16x4f32, f32)
TP_MFMA(f16, 16, f32_16x16x32_f16, Native<_Float16, 8>)
TP_MFMA(bf16, 16, f32_16x16x32_bf16, Native<__bf16, 8>)
TP_MFMA(f16, 32, f32_32x32x16_f16, Native<_Float16, 8>)
TP_MFMA(bf16, 32, f32_32x32x16_bf16, Native<__bf16, 8>)
TP_MFMA(i8, 16, i32_16x16x64_i8, Native<i32, 4>)
// With formats 0 both operands are e4m3, and with scales 0 the compiler emits the form that has none.
TP_INSTRUCTION(fp8, 16, __builtin_amdgcn_mfma_scale_f32_16x16x128_f8f6f4(a, b, c, 0, 0, 0, 0, 0, 0), Native<i32, 8>)

#elif defined(__GFX9__)
TP_MFMA(f32, 16, f32_16x16x4f32, f32)
TP_MFMA(f16, 16, f32_16x16x16f16, Native<_Float16, 4>)
TP_MFMA(f16, 32, f32_32x32x8f16, Native<_Float16, 4>)
TP_MFMA(bf16, 16, f32_16x16x16bf16_1k, Native<short, 4>)
TP_MFMA(bf16, 32, f32_32x32x8bf16_1k, Native<short, 4>)
#if defined(__gfx90a__)
TP_MFMA(i8, 16, i32_16x16x16i8, i32)
TP_MFMA(i8, 32, i32_32x32x8i8, i32)
#else
TP_MFMA(i8, 16, i32_16x16x32_i8, i64)
TP_MFMA(i8, 32, i32_32x32x16_i8, i64)
TP_MFMA(fp8_fnuz, 16, f32_16x16x32_fp8_fp8, i64)
TP_MFMA(fp8_fnuz, 32, f32_32x32x16_fp8_fp8, i64)
#endif

#elif defined(__GFX11__)
TP_WMMA(f16, f32_16x16x16_f16_w32, Native<_Float16, 16>)
TP_WMMA(bf16, f32_16x16x16_bf16_w32, Native<short, 16>)
TP_WMMA_SIGNED(i32_16x16x16_iu8_w32, Native<i32, 4>)

#else
TP_WMMA(f16, f32_16x16x16_f16_w32_gfx12, Native<_Float16, 8>)
TP_WMMA(bf16, f32_16x16x16_bf16_w32_gfx12, Native<short, 8>)
TP_WMMA(fp8, f32_16x16x16_fp8_fp8_w32_gfx12, Native<i32, 2>)
TP_WMMA_SIGNED(i32_16x16x16_iu8_w32_gfx12, Native<i32, 2>)
#endif

#undef TP_INSTRUCTION
#undef TP_MFMA
#undef TP_WMMA
#undef TP_WMMA_SIGNED

}  // namespace tile
