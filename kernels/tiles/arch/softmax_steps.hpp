// Steps of a softmax between AMD's matrix instructions, where each instruction counts.
#pragma once
#include "core.hpp"

namespace tile {

TP_DEVICE bool any_lane(bool value) { return __builtin_amdgcn_ballot_w64(value) != 0; }

// With a NaN among them it may give either that or a number.
TP_DEVICE f32 largest_of_three(f32 a, f32 b, f32 c) {
#if defined(__gfx950__) && defined(__AMDGCN__)
  // fmax would first spend an instruction on each operand, to quieten it.
  return __builtin_elementwise_maximum(__builtin_elementwise_maximum(a, b), c);
#else
  return maximum(maximum(a, b), c);
#endif
}

// Of this lane and the one whose number differs by Mask, which is 16 or 32.
template <int Mask> TP_DEVICE f32 larger_of_lanes(f32 x) {
#if defined(__gfx950__) && defined(__AMDGCN__)
  // Swapping halves between two copies leaves one with each lane's lower partner, and one with its upper.
  u32 bits = bit_cast<u32>(x);
  auto copies = Mask == 16 ? __builtin_amdgcn_permlane16_swap(bits, bits, false, false)
                           : __builtin_amdgcn_permlane32_swap(bits, bits, false, false);
  return maximum(bit_cast<f32>(u32(copies[0])), bit_cast<f32>(u32(copies[1])));
#else
  return maximum(x, shuffle_xor(x, Mask));
#endif
}

// Two weights as a pair of T. Without an instruction for bf16, ties round up, and a NaN may be lost: it stays in the
// row's sum, which divides all the results.
template <class T> TP_DEVICE u32 round_weights(f32 low, f32 high) {
#ifndef __gfx950__
  if constexpr (same<T, bf16>) return pick_bytes(bit_cast<u32>(low) + 0x8000, bit_cast<u32>(high) + 0x8000, 0x07060302);
#endif
  return bit_cast<u32>(narrow<T>(Vector<f32, 2>{low, high}));
}

}  // namespace tile
