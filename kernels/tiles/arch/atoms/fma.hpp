// Plain multiply-adds, for any GPU: each lane holds one result.
#pragma once
#include "arch/atoms/atom.hpp"

namespace tile {

template <class T, int Lanes> struct Fma : SynchronousAtom {
  static constexpr int M = Lanes / 8, N = 8, K = 4, LANES = Lanes, VALUES = 1, RUN = 1;
  using Value = accumulator_of<T>;
  using Accumulator = Vector<Value, 1>;
  using Fragment = Vector<Value, K>;

  static TP_DEVICE constexpr int row(int lane, int) { return lane / 8; }
  static TP_DEVICE constexpr int column(int lane, int) { return lane % 8; }

  template <class Tile> static TP_DEVICE Fragment load(const Tile& tile, int line, int k) {
    auto stored = tile.template read<K>(line, k);
    Fragment fragment;
    TP_UNROLL
    for (int i = 0; i < K; ++i) fragment[i] = widen(stored[i]);
    return fragment;
  }
  template <class Tile> static TP_DEVICE Fragment load_a(const Tile& tile, int first, int k, int lane) {
    return load(tile, first + row(lane, 0), k);
  }
  template <class Tile> static TP_DEVICE Fragment load_b(const Tile& tile, int first, int k, int lane) {
    return load(tile, first + column(lane, 0), k);
  }

  static TP_DEVICE void multiply(Accumulator& c, const Fragment& a, const Fragment& b) {
    TP_UNROLL
    for (int i = 0; i < K; ++i) c[0] += a[i] * b[i];
  }
};

}  // namespace tile
