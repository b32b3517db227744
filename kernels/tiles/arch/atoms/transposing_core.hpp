// gfx950's matrix cores for 16-bit operands that run along M or N. These stay in LDS as they are stored, and are
// transposed as they are read.
#pragma once
#include "arch/atoms/matrix_core.hpp"
#include "arch/transposing_read.hpp"

namespace tile {

// As a SharedTile whose lines run along the rows, with another swizzle. LDS serves half a wave together, which reads
// 32 bytes of each of lines 0 to 3 and 8 to 11.
template <class T, int Rows, int Depth> struct LinesAcrossK {
  using Plain = SharedTile<T, Rows, Depth, false>;
  using Element = T;
  static constexpr int ROWS = Rows, DEPTH = Depth, BYTES = Plain::BYTES;
  static constexpr int LINE_BYTES = Plain::LINE_BYTES, PANEL_BYTES = Plain::PANEL_BYTES;
  static constexpr bool K_MAJOR = false;

  char* base;

  static TP_DEVICE constexpr u32 offset(u32 row, u32 k) {
    u32 byte = row * sizeof(T), swizzle = (k / 8 % 2 + k / 2 % 2 * 2) * 32 % PANEL_BYTES;
    return byte / PANEL_BYTES * (Depth * PANEL_BYTES) + k * PANEL_BYTES + (byte % PANEL_BYTES ^ swizzle);
  }

  template <int N> TP_DEVICE void write(int row, int k, const Vector<T, N>& values) const {
    *reinterpret_cast<Vector<T, N>*>(base + offset(row, k)) = values;
  }
};

template <class T> struct TransposingCore : MatrixCore<T, 16> {
  using Core = MatrixCore<T, 16>;
  using typename Core::Fragment;
  static_assert(sizeof(T) == 2 && Core::K == 32);

  template <class Tile> static TP_DEVICE Fragment load_a(const Tile& tile, int first, int k, int lane) {
    if constexpr (Tile::K_MAJOR) {
      return Core::load_a(tile, first, k, lane);
    } else {
      using Read = TransposingRead;
      u32 own = Tile::offset(first + Read::column(lane), u32(lane) / 16 * 8 + Read::line(lane));
      return bit_cast<Fragment>(Read::eight(tile.base + own + k * Tile::PANEL_BYTES, Tile::PANEL_BYTES));
    }
  }
  // At side 16 the lanes take B's rows as they do A's.
  static TP_DEVICE Fragment load_b(const auto& tile, int first, int k, int lane) {
    return load_a(tile, first, k, lane);
  }
};

template <class T, class View, int Rows, int Depth>
  requires(!View::K_MAJOR)
struct TileFor<TransposingCore<T>, View, Rows, Depth> {
  using type = LinesAcrossK<T, Rows, Depth>;
};

}  // namespace tile
