// The eight 4-bit weights of one of a lane's four words as four pairs of 16-bit floats, in as few instructions as AMD
// GPUs allow. Pair i is weights i and i + 4, or where IN_ORDER, 2 i and 2 i + 1.
#pragma once
#include "core.hpp"

namespace tile {

// Hides where a value came from. (x & mask) | bits, for one, is a single instruction only with a single constant.
template <class T> TP_DEVICE T in_register(T x) {
#ifdef __AMDGCN__
  asm("" : "+v"(x));
#endif
  return x;
}

// Word `at` shifted right, or by negative `bits` left, with its neighbour's bits coming in. CDNA shifts 64 bits as fast
// as 32, so one instruction serves two words.
TP_DEVICE u32 shifted(Words words, int at, int bits) {
  if (bits == 0) return words[at];
  u64 both = bit_cast<Vector<u64, 2>>(words)[at / 2];
  return in_register(bits > 0 ? both >> bits : both << -bits) >> at % 2 * 32;
}

// A Widener is made from a scale's bits. If it is TABULATED that is slow, and all 256 are better made beforehand.
template <class T, class Stored> struct Widener;

// A weight set into the mantissa of OFFSET gives their sum. Its scale and the offset are left to the caller.
template <class T> struct Widener<T, u4> {
  static constexpr bool IN_ORDER = false, SCALES = false, TABULATED = false;
  static constexpr f32 OFFSET = same<T, bf16> ? 128 : 16;
  static constexpr u32 ONES = same<T, bf16> ? 0x3f803f80 : 0x3c003c00, SHIFT = same<T, bf16> ? 0 : 6;

  Widener() = default;
  TP_DEVICE explicit Widener(u32) {}
  TP_DEVICE u32 pair(Words words, int at, int i) const {
    u32 bits = in_register<u32>(same<T, bf16> ? 0x43004300 : 0x4c004c00);
    return (shifted(words, at, 4 * i - int(SHIFT)) & 0x000f000f << SHIFT) | bits;
  }
};

// MXFP4, under one scale's exponent.
template <> struct Widener<bf16, fp4> {
#if defined(__gfx950__)
  static constexpr bool IN_ORDER = true, SCALES = true, TABULATED = false;
  f32 scale;

  Widener() = default;
  TP_DEVICE explicit Widener(u32 exponent) : scale(bit_cast<f32>(exponent << 23)) {}
  TP_DEVICE u32 pair(Words words, int at, int i) const {
    u32 word = words[at];
    return bit_cast<u32>(i == 0   ? __builtin_amdgcn_cvt_scalef32_pk_bf16_fp4(word, scale, 0)
                         : i == 1 ? __builtin_amdgcn_cvt_scalef32_pk_bf16_fp4(word, scale, 1)
                         : i == 2 ? __builtin_amdgcn_cvt_scalef32_pk_bf16_fp4(word, scale, 2)
                                  : __builtin_amdgcn_cvt_scalef32_pk_bf16_fp4(word, scale, 3));
  }
#else
  static constexpr bool IN_ORDER = false, SCALES = true, TABULATED = true;
  // Tables of the low and the high bytes of the eight scaled magnitudes, which one instruction looks up four times.
  alignas(16) u32 low[2];
  u32 high[2];

  Widener() = default;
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
  TP_DEVICE u32 pair(Words words, int at, int i) const {
    u32 sizes = shifted(words, at, i % 2 * 4) & 0x07070707, signs = shifted(words, at, i % 2 * 4 - 4) & 0x80808080;
    u32 lows = pick_bytes(low[0], low[1], sizes), highs = pick_bytes(high[0], high[1], sizes) | signs;
    return pick_bytes(lows, highs, i < 2 ? 0x06020400 : 0x07030501);
  }
#endif
};

}  // namespace tile
