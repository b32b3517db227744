// Views: where a tile's elements lie in global memory.
//
// A view shows one block's rows (of M or N) by K. It declares Element, K_MAJOR (whether memory runs along K or along
// the rows) and ALIGNED (whether every 16-byte chunk is aligned, and either whole or empty), and finds a chunk in
// three calls, so that the costly parts are shared:
//   row(r)             once a tile, r counted from the tile's first row
//   step(k)            once a K step, k counted from the start of the contraction
//   locate(row, step)  once a chunk
// A view that has advance(k) is told where each step begins, before its chunks are located.
#pragma once
#include "arch/fetch.hpp"

namespace tile {

// How many of `remaining` elements matter to one tile, as an int.
TP_DEVICE int clamp_count(i64 remaining) { return int(lesser<i64>(remaining, 1 << 20)); }

template <class T, bool KMajor, bool Aligned> struct StridedView {
  using Element = T;
  static constexpr bool K_MAJOR = KMajor, ALIGNED = Aligned;

  const T* origin;
  i64 ld, depth;
  int rows;

  // Rows [first, end) of a matrix.
  TP_DEVICE StridedView(const T* matrix, i64 ld, i64 first, i64 end, i64 depth)
      : origin(matrix + (KMajor ? first * ld : first)), ld(ld), depth(depth), rows(clamp_count(end - first)) {}

  using Row = Span<T>;
  struct Step {
    i64 offset;
    int count;
  };

  TP_DEVICE Row row(int r) const { return {origin + (KMajor ? r * ld : r), rows - r}; }
  TP_DEVICE Step step(i64 k) const { return {KMajor ? k : k * ld, clamp_count(depth - k)}; }
  TP_DEVICE Span<T> locate(const Row& row, const Step& step) const {
    int along = KMajor ? step.count : row.count, across = KMajor ? row.count : step.count;
    return {row.address + step.offset, across > 0 ? along : 0};
  }
};

// Half of the rows from one view, then half from another of the same matrix: a gated epilogue's two operands.
template <class View, int Half> struct PairedView : View {
  View second;

  TP_DEVICE PairedView(const View& first, const View& second) : View(first), second(second) {}
  TP_DEVICE auto row(int r) const { return r < Half ? View::row(r) : second.row(r - Half); }
};

}  // namespace tile
