// What the lanes of one wave do together. All of them must call each function, and all get the answer.
#pragma once
#include "core.hpp"

namespace tile {

TP_DEVICE u32 shuffle_word_xor(u32 x, int mask) { return bit_cast<u32>(shuffle_xor(bit_cast<f32>(x), mask)); }

// Over each aligned group of Lanes lanes, in a fixed order.
template <int Lanes, class T> TP_DEVICE T wave_reduce(T x, auto combine) {
  TP_UNROLL
  for (int mask = 1; mask < Lanes; mask *= 2) {
    auto words = bit_cast<Vector<f32, sizeof(T) / 4>>(x);
    TP_UNROLL
    for (int i = 0; i < sizeof(T) / 4; ++i) words[i] = shuffle_xor(words[i], mask);
    x = combine(x, bit_cast<T>(words));
  }
  return x;
}

template <int Lanes, class T> TP_DEVICE T wave_sum(T x) {
  return wave_reduce<Lanes>(x, [](T a, T b) { return a + b; });
}

template <int Lanes> TP_DEVICE u32 wave_max(u32 x) {
#if __CUDA_ARCH__ >= 800
  if constexpr (Lanes == 32) return __reduce_max_sync(~0u, x);
  else
#endif
    return wave_reduce<Lanes>(x, [](u32 a, u32 b) { return greater(a, b); });
}

// False only if it is for every lane. It is for skipping work, so where asking is not known to pay, it is always true.
TP_DEVICE bool any_lane_may(bool x) {
#ifdef TP_CUDA
  return __any_sync(~0u, x);
#else
  return true;
#endif
}

// The sum over the lanes before this one.
template <int Lanes> TP_DEVICE u32 wave_sum_before(u32 x) {
  u32 before = 0;
  TP_UNROLL
  for (int mask = 1; mask < Lanes; mask *= 2) {
    u32 others = shuffle_word_xor(x, mask);
    if (thread_id() & mask) before += others;
    x += others;
  }
  return before;
}

// Orders the wave's accesses to shared memory.
TP_DEVICE void wave_barrier() {
#if defined(TP_HIP)
  __builtin_amdgcn_fence(__ATOMIC_RELEASE, "wavefront");
  __builtin_amdgcn_wave_barrier();
  __builtin_amdgcn_fence(__ATOMIC_ACQUIRE, "wavefront");
#elif defined(TP_CUDA)
  __syncwarp();
#endif
}

TP_DEVICE int count_bits(u32 x) {
#ifdef __CUDA_ARCH__
  return __popc(x);
#else
  return __builtin_popcount(x);
#endif
}

}  // namespace tile
