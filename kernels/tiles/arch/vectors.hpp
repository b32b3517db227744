// Storing and rounding whole vectors, for which some GPUs have instructions of their own.
#pragma once
#include "arch/types.hpp"

namespace tile {

// Writes to global memory if `wanted`.
template <class T, int N> TP_DEVICE void store_if(T* to, const Vector<T, N>& values, bool wanted) {
#ifdef TP_CUDA_PREDICATES
  if constexpr (sizeof(values) == 2) {
    u32 word = bit_cast<u16>(values);
    store_words_if<2>(to, &word, wanted);
  } else if constexpr (sizeof(values) <= 16) {
    store_words_if<sizeof(values)>(to, bit_cast<Vector<u32, sizeof(values) / 4>>(values).at, wanted);
  } else
#endif
      if (wanted)
    *reinterpret_cast<Vector<T, N>*>(to) = values;
}

// Rounds each element as `from_float` does.
template <class T, int N> TP_DEVICE Vector<T, N> narrow(const Vector<f32, N>& x) {
#ifdef TP_CUDA_FP8
  if constexpr (sizeof(T) == 1 && N % 2 == 0) {
    if constexpr (same<T, fp8>) {
      Vector<u16, N / 2> pairs;
      TP_UNROLL
      for (int i = 0; i < N / 2; ++i) pairs[i] = round_pair_to_fp8(x[2 * i], x[2 * i + 1]);
      return bit_cast<Vector<T, N>>(pairs);
    }
  }
#endif
#if defined(TP_CUDA_PAIRS) || defined(TP_HIP_PAIRS)
  if constexpr (sizeof(T) == 2 && N % 2 == 0) {
    Vector<u32, N / 2> pairs;
    TP_UNROLL
    for (int i = 0; i < N / 2; ++i) pairs[i] = round_pair<same<T, bf16>>(x[2 * i], x[2 * i + 1]);
    return bit_cast<Vector<T, N>>(pairs);
  } else
#endif
  {
    Vector<T, N> rounded;
    TP_UNROLL
    for (int i = 0; i < N; ++i) rounded[i] = from_float<T>(x[i]);
    return rounded;
  }
}

}  // namespace tile
