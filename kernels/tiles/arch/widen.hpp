// Eight 4-bit weights of a word as four pairs of 16-bit floats, in as few instructions as AMD GPUs allow.
// Pair i is weights i and i + 4, or where IN_ORDER, 2 i and 2 i + 1.
#pragma once
#include "core.hpp"

namespace tile {

template <class T, class Stored> struct Widener;

// A weight set into the mantissa of OFFSET gives their sum. Its scale and the offset are left to the caller.
template <class T> struct Widener<T, u4> {
  static constexpr bool IN_ORDER = false, SCALES = false;
  static constexpr f32 OFFSET = same<T, bf16> ? 128 : 16;
  static constexpr u32 ONES = same<T, bf16> ? 0x3f803f80 : 0x3c003c00, SHIFT = same<T, bf16> ? 0 : 6;

  TP_DEVICE explicit Widener(u32) {}
  TP_DEVICE u32 pair(u32 word, int i) const {
    u32 moved = 4 * i > SHIFT ? word >> (4 * i - SHIFT) : word << (SHIFT - 4 * i);
    u32 bits = same<T, bf16> ? 0x43004300 : 0x4c004c00;
#ifdef __AMDGCN__
    asm("" : "+v"(bits));  // with two constants the mask and the merge would take an instruction each
#endif
    return (moved & 0x000f000f << SHIFT) | bits;
  }
};

// MXFP4, under one scale's exponent.
template <> struct Widener<bf16, fp4> {
#if defined(__gfx950__)
  static constexpr bool IN_ORDER = true, SCALES = true;
  f32 scale;

  TP_DEVICE explicit Widener(u32 exponent) : scale(bit_cast<f32>(exponent << 23)) {}
  TP_DEVICE u32 pair(u32 word, int i) const {
    return bit_cast<u32>(i == 0   ? __builtin_amdgcn_cvt_scalef32_pk_bf16_fp4(word, scale, 0)
                         : i == 1 ? __builtin_amdgcn_cvt_scalef32_pk_bf16_fp4(word, scale, 1)
                         : i == 2 ? __builtin_amdgcn_cvt_scalef32_pk_bf16_fp4(word, scale, 2)
                                  : __builtin_amdgcn_cvt_scalef32_pk_bf16_fp4(word, scale, 3));
  }
#else
  static constexpr bool IN_ORDER = false, SCALES = true;
  // Tables of the low and the high bytes of the eight scaled magnitudes, which one instruction looks up four times.
  u32 low[2], high[2];

  TP_DEVICE explicit Widener(u32 exponent) {
    f32 scale = to_float(e8m0{u8(exponent)});
    auto two = [&](f32 a, f32 b) { return pick_bytes(bit_cast<u32>(a * scale), bit_cast<u32>(b * scale), 0x07030602); };
    u32 bytes[4] = {two(0, 0.5f), two(1, 1.5f), two(2, 3), two(4, 6)};
    TP_UNROLL
    for (int i = 0; i < 2; ++i) {
      low[i] = pick_bytes(bytes[2 * i], bytes[2 * i + 1], 0x05040100);
      high[i] = pick_bytes(bytes[2 * i], bytes[2 * i + 1], 0x07060302);
    }
  }
  TP_DEVICE u32 pair(u32 word, int i) const {
    u32 sizes = (i % 2 ? word >> 4 : word) & 0x07070707, signs = (i % 2 ? word : word << 4) & 0x80808080;
    u32 lows = pick_bytes(low[0], low[1], sizes), highs = pick_bytes(high[0], high[1], sizes) | signs;
    return pick_bytes(lows, highs, i < 2 ? 0x06020400 : 0x07030501);
  }
#endif
};

}  // namespace tile
