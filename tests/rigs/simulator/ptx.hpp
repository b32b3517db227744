// Takes the place of the sm80 instructions. The atom and the pipeline above them run as they are.
#pragma once
#include "core.hpp"

namespace tile {

TP_DEVICE u32 shared_address(const void* address) { return static_cast<const char*>(address) - sim::shared_base(); }

template <bool Transpose> TP_DEVICE Vector<u32, 4> load_matrices(const void* row) {
  Vector<u32, 4> registers;
  sim::load_matrices(4, Transpose, row, registers.at);
  return registers;
}

template <class T, class Value> TP_DEVICE void mma(Value* c, const Vector<u32, 4>& a, u32 b0, u32 b1) {
  using enum sim::Format;
  constexpr sim::Format format = same<T, tile::f16>    ? f16
                                 : same<T, tile::bf16> ? bf16
                                 : same<T, tile::i8>   ? i8
                                 : same<T, fp8>        ? e4m3
                                                       : tf32;
  static constexpr sim::Instruction instruction{sim::Lanes::mma_sync, format, 16, 8, 32 / sizeof(T)};
  u32 left[] = {a[0], a[1], a[2], a[3]}, right[] = {b0, b1};
  Value sums[] = {c[0], c[1], c[2], c[3]};
  sim::multiply(instruction, left, right, sums);
  for (int i = 0; i < 4; ++i) c[i] = sums[i];
}

TP_DEVICE Vector<u32, 4> load_once(const void* from, bool wanted) {
  return wanted ? *static_cast<const Vector<u32, 4>*>(from) : Vector<u32, 4>{};
}

TP_DEVICE void copy_async(void* to, const void* from, bool wanted) { sim::copy_async(to, from, 16, wanted ? 16 : 0); }
TP_DEVICE void copy_word_async(void* to, const void* from) { sim::copy_async(to, from, 4, 4); }
TP_DEVICE void commit_copies() { sim::commit_copies(); }
template <int Pending> TP_DEVICE void await_copies() { sim::await_copies(Pending); }

template <class T> TP_DEVICE u32 on_pairs(u32 a, u32 b, auto operation) {
  auto left = bit_cast<Vector<T, 2>>(a), right = bit_cast<Vector<T, 2>>(b);
  for (int i = 0; i < 2; ++i) left[i] = from_float<T>(operation(to_float(left[i]), to_float(right[i])));
  return bit_cast<u32>(left);
}
template <class T> TP_DEVICE u32 subtract_pairs(u32 a, u32 b) {
  return on_pairs<T>(a, b, [](f32 x, f32 y) { return x - y; });
}
template <class T> TP_DEVICE u32 multiply_pairs(u32 a, u32 b) {
  return on_pairs<T>(a, b, [](f32 x, f32 y) { return x * y; });
}
TP_DEVICE u32 mask_and_merge(u32 a, u32 mask, u32 b) { return (a & mask) | b; }

}  // namespace tile
