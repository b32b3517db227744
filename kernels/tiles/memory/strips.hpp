// Weights in strips: 16 rows take turns in chunks of 16 bytes. That is the order of the lanes of CDNA's matrix cores,
// so a wave's load for one multiply is 1 KiB of adjacent memory.
#pragma once
#include "memory/load.hpp"

namespace tile {

enum : u32 { STRIP_ROWS = 16 };  // NVRTC would give a constant a symbol in every code object

// Where a row begins, in any unit of which a row has `length` and a chunk `width`.
TP_DEVICE u64 strip_row_offset(u64 row, u64 length, u32 width) {
  return row / STRIP_ROWS * STRIP_ROWS * length + row % STRIP_ROWS * width;
}

template <class T, bool Aligned> struct StripView : StridedView<T, true, Aligned> {
  using Base = StridedView<T, true, Aligned>;
  static constexpr bool STRIPS = true;
  u32 skipped;  // rows of the origin's strip that come before the first

  TP_DEVICE StripView(const T* matrix, i64 ld, i64 first, i64 end, i64 depth)
      : Base(matrix, ld, first, end, depth), skipped(first % STRIP_ROWS) {
    this->origin -= skipped * ld;
  }

  TP_DEVICE Span<T> row(int r) const {
    return {this->origin + strip_row_offset(skipped + r, this->ld, 16 / sizeof(T)), this->rows - r};
  }
  TP_DEVICE typename Base::Step step(i64 k) const { return {k * STRIP_ROWS, clamp_count(this->depth - k)}; }
};

// Shared memory keeps that order. Loads then copy adjacent memory, and a fragment's reads meet in no bank.
template <class T, int Rows, int Depth> struct StripTile {
  using Element = T;
  static constexpr bool K_MAJOR = true, STRIPS = true;
  static constexpr int ROWS = Rows, DEPTH = Depth, LINE_BYTES = Depth * sizeof(T), BYTES = Rows * LINE_BYTES;
  static_assert(Rows % STRIP_ROWS == 0 && LINE_BYTES % 16 == 0);

  char* base;

  // The place of the nth chunk.
  static TP_DEVICE constexpr u32 row_of(u32 n) { return n / LINE_BYTES * STRIP_ROWS + n % STRIP_ROWS; }
  static TP_DEVICE constexpr u32 k_of(u32 n) { return n % LINE_BYTES / STRIP_ROWS * (16 / sizeof(T)); }

  // Of a whole chunk.
  TP_DEVICE T* at(int row, int k) const {
    return reinterpret_cast<T*>(base + u32(strip_row_offset(u32(row), LINE_BYTES, 16))) + k * STRIP_ROWS;
  }
  TP_DEVICE void write(int row, int k, const Chunk<T>& values) const {
    *reinterpret_cast<Chunk<T>*>(at(row, k)) = values;
  }
};

// For AMD's matrix cores, which read whole chunks.
template <class Atom, class View, int Rows, int Depth>
  requires(InStripOrder<View> && Atom::ISSUES > 0)
struct TileFor<Atom, View, Rows, Depth> {
  using type = StripTile<typename View::Element, Rows, Depth>;
};

// The view of a contraction's B. Traits has `b_strips` only if it is set.
template <class Traits>
using ViewOfB = choose<requires { Traits::b_strips; }, StripView<typename Traits::T, Traits::aligned>,
                       StridedView<typename Traits::T, Traits::b_k_major, Traits::aligned>>;

}  // namespace tile
