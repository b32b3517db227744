// The hyperbolic tangent, to 11 bits or better.
#pragma once
#include "core.hpp"

namespace tile {

TP_DEVICE f32 fast_tanh(f32 x) {
#ifdef __CUDA_ARCH__
  asm("tanh.approx.f32 %0, %0;" : "+f"(x));
  return x;
#else
  // Near zero the exponential's form would cancel.
  f32 far = 1 - 2 * fast_reciprocal(fast_exp2(x * 2.88539008f) + 1);
  return x * x < 0x1p-8f ? x - x * x * x * (1.f / 3) : far;
#endif
}

}  // namespace tile
