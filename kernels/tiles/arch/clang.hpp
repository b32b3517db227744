// Conversions that clang spells alike for AMD GPUs and the host.
#pragma once

#define TP_COPY_BYTES __builtin_memcpy

namespace tile {

// Only CUDA can overlap the kernels of one stream.
TP_DEVICE void grid_dependency_wait() {}
TP_DEVICE void launch_dependents() {}

TP_DEVICE float clamped_size(float x, float limit) { return __builtin_fminf(__builtin_fabsf(x), limit); }

TP_DEVICE float half_to_float(unsigned short bits) { return __builtin_bit_cast(_Float16, bits); }
TP_DEVICE unsigned short float_to_half(float x) { return __builtin_bit_cast(unsigned short, _Float16(x)); }
TP_DEVICE unsigned short float_to_bfloat(float x) {
#ifdef TP_HIP_PAIRS
  return __builtin_bit_cast(unsigned short, __bf16(x));
#endif
  unsigned bits = __builtin_bit_cast(unsigned, x);
  return x != x ? 0x7fc0 : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
}

}  // namespace tile
