// An atom multiplies an M x K by a K x N piece with the LANES threads of one wave. It declares:
//   M, N, K, LANES
//   Value, Accumulator, VALUES   each lane holds VALUES results, indexed as accumulator[i]
//   row(lane, i), column(lane, i), RUN   where they lie; RUN results in a row, from a multiple of RUN, are adjacent
//   load_a(tile, row, k, lane), load_b(tile, column, k, lane)   fragments from shared tiles
//   multiply(accumulator, a, b)
#pragma once
#include "memory/shared.hpp"

namespace tile {

// Hooks that only asynchronous atoms need.
struct SynchronousAtom {
  static TP_DEVICE void publish() {}  // after writing shared tiles, before the barrier
  static TP_DEVICE void begin() {}    // before a series of multiplies
  static TP_DEVICE void end() {}      // after it
  template <class Accumulator> static TP_DEVICE void fence_operands(Accumulator&) {}
};

template <class T> using accumulator_of = choose<same<T, i8>, i32, f32>;

template <class T> TP_DEVICE accumulator_of<T> widen(T x) {
  if constexpr (same<T, i8>) return x;
  else return to_float(x);
}

}  // namespace tile
