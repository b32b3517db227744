// 8-bit floats to 16-bit ones, which hold them exactly.
#pragma once
#include "core.hpp"

namespace tile {

// The four elements of a word, as two pairs of T.
template <class T, class Stored> TP_DEVICE Vector<u32, 2> widen_word(u32 word) {
#ifdef TP_CUDA_FP8
  if constexpr (same<Stored, fp8>) {
    Vector<u32, 2> pairs;
    TP_UNROLL
    for (int i = 0; i < 2; ++i) {
      asm("cvt.rn.f16x2.e4m3x2 %0, %1;" : "=r"(pairs[i]) : "h"(u16(word >> 16 * i)));
      if constexpr (same<T, bf16>) {
        pairs[i] = __byte_perm(bit_cast<u32>(half_to_float(u16(pairs[i]))),
                               bit_cast<u32>(half_to_float(u16(pairs[i] >> 16))), 0x7632);
      }
    }
    return pairs;
  } else
#elif defined(__gfx942__) || defined(__gfx950__) || defined(__gfx1200__) || defined(__gfx1201__)
#ifdef __gfx942__
  using Native = fp8_fnuz;
#else
  using Native = fp8;
#endif
  if constexpr (same<Stored, Native>) {
    auto pair = [](auto two) {
      if constexpr (same<T, f16>) return bit_cast<u32>(__builtin_amdgcn_cvt_pkrtz(two[0], two[1]));
      else return pick_bytes(bit_cast<u32>(f32(two[0])), bit_cast<u32>(f32(two[1])), 0x07060302);
    };
    return {pair(__builtin_amdgcn_cvt_pk_f32_fp8(word, false)), pair(__builtin_amdgcn_cvt_pk_f32_fp8(word, true))};
  } else
#endif
  {
    Vector<T, 4> wide;
    TP_UNROLL
    for (int i = 0; i < 4; ++i) {
      f32 value = to_float(Stored{u8(word >> 8 * i)});
      wide[i] = same<T, bf16> ? T{u16(bit_cast<u32>(value) >> 16)} : from_float<T>(value);
    }
    return bit_cast<Vector<u32, 2>>(wide);
  }
}

template <class T, class Stored> TP_DEVICE Vector<T, 8> widen_words(u32 first, u32 second) {
  return bit_cast<Vector<T, 8>>(Vector<Vector<u32, 2>, 2>{widen_word<T, Stored>(first), widen_word<T, Stored>(second)});
}

}  // namespace tile
