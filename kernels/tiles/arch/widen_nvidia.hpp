// 4-bit weights to pairs of 16-bit floats, on NVIDIA GPUs. A word holds eight weights, of which pair i is
// nibbles i and i + 4. No conversion instruction is used: those run at a quarter of the rate.
#pragma once
#include "arch/ptx.hpp"

namespace tile {

// A nibble set into the mantissa of 128, or of fp16's 1024, adds exactly its value.
template <class T> TP_DEVICE u32 biased_pair(u32 nibbles) {
  return mask_and_merge(nibbles, 0x000f000f, same<T, bf16> ? 0x43004300 : 0x64006400);
}

// (weights - zero) * scale. `zero` is a biased_pair, and `scale` a pair of T.
template <class T> TP_DEVICE u32 widen_pair(u4, u32 word, int i, u32 zero, u32 scale) {
  return multiply_pairs<T>(subtract_pairs<T>(biased_pair<T>(word >> 4 * i), zero), scale);
}

// As bf16. In its lowest exponents, e2m1's bits mean 2^-126 times their value, subnormals included.
TP_DEVICE u32 fp4_pair(u32 word, int i) {
  u32 size = i < 2 ? word << (6 - 4 * i) : word >> (4 * i - 6);
  return multiply_pairs<bf16>(mask_and_merge(size, 0x01c001c0, word << (12 - 4 * i) & 0x80008000), 0x7e807e80);
}

template <class T> TP_DEVICE u32 widen_pair(fp4, u32 word, int i, u32, u32 scale) {
  static_assert(same<T, bf16>);
  return multiply_pairs<T>(fp4_pair(word, i), scale);
}

}  // namespace tile
