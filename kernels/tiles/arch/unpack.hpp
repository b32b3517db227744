// The stored elements of one word, as f32.
#pragma once
#include "core.hpp"

namespace tile {

template <class T> TP_DEVICE constexpr int per_word() { return same<T, u4> || same<T, fp4> ? 8 : 4 / sizeof(T); }

template <class T> TP_DEVICE Vector<f32, per_word<T>()> unpack(u32 word) {
  constexpr int COUNT = per_word<T>();
  Vector<f32, COUNT> values;
  if constexpr (same<T, u4>) {
    // GPUs convert any byte of a word in one instruction.
    u32 even = word & 0x0f0f0f0f, odd = word >> 4 & 0x0f0f0f0f;
    TP_UNROLL
    for (int i = 0; i < COUNT; ++i) values[i] = f32((i % 2 ? odd : even) >> i / 2 * 8 & 0xff);
  } else if constexpr (same<T, fp4>) {
    // Two at a time, as `to_float` does one.
    TP_UNROLL
    for (int i = 0; i < 4; ++i) {
      u32 nibbles = word >> 4 * i, halves = (nibbles & 0x00070007) << 9 | (nibbles & 0x00080008) << 12;
      values[i] = half_to_float(u16(halves)) * 0x1p14f;
      values[i + 4] = half_to_float(u16(halves >> 16)) * 0x1p14f;
    }
#ifdef TP_CUDA_FP8
  } else if constexpr (same<T, fp8>) {
    TP_UNROLL
    for (int i = 0; i < 2; ++i) {
      u32 halves;
      asm("cvt.rn.f16x2.e4m3x2 %0, %1;" : "=r"(halves) : "h"(u16(word >> 16 * i)));
      values[2 * i] = half_to_float(u16(halves));
      values[2 * i + 1] = half_to_float(u16(halves >> 16));
    }
#endif
  } else {
    auto stored = bit_cast<Vector<T, COUNT>>(word);
    TP_UNROLL
    for (int i = 0; i < COUNT; ++i) values[i] = to_float(stored[i]);
  }
  return values;
}

}  // namespace tile
