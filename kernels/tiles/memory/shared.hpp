// Tiles in shared memory (LDS).
#pragma once
#include "core.hpp"

namespace tile {

// Rows x Depth elements, where a row is one of M or N. Lines run along K if KMajor, else along the rows.
// A line is cut into panels of at most 128 bytes, whose 16-byte chunks are XOR-swizzled with the line's number.
// That spreads a column over all banks, and is the layout that TMA writes and wgmma reads.
template <class T, int Rows, int Depth, bool KMajor = true> struct SharedTile {
  using Element = T;
  static constexpr int ROWS = Rows, DEPTH = Depth;
  static constexpr bool K_MAJOR = KMajor;
  static constexpr int LINES = KMajor ? Rows : Depth;
  static constexpr int LINE_BYTES = (KMajor ? Depth : Rows) * sizeof(T);
  static constexpr int PANEL_BYTES = (LINE_BYTES & -LINE_BYTES) < 128 ? (LINE_BYTES & -LINE_BYTES) : 128;
  static constexpr int BYTES = LINES * LINE_BYTES;
  static_assert(LINE_BYTES % 16 == 0);

  char* base;

  static TP_DEVICE constexpr u32 offset(int row, int k) {
    u32 line = KMajor ? row : k, byte = (KMajor ? k : row) * sizeof(T);
    if constexpr (platform() == Platform::host) return line * LINE_BYTES + byte;
    u32 swizzle = (line * PANEL_BYTES >> 7) % (PANEL_BYTES / 16) * 16;
    return byte / PANEL_BYTES * (LINES * PANEL_BYTES) + line * PANEL_BYTES + (byte % PANEL_BYTES ^ swizzle);
  }

  TP_DEVICE T* at(int row, int k) const { return reinterpret_cast<T*>(base + offset(row, k)); }

  // N elements of one row, from a k that is a multiple of N.
  template <int N> TP_DEVICE Vector<T, N> read(int row, int k) const {
    constexpr int RUN = KMajor ? lesser<int>(N, 16 / sizeof(T)) : 1;
    Vector<Vector<T, RUN>, N / RUN> runs;
    TP_UNROLL
    for (int i = 0; i < N / RUN; ++i) runs[i] = *reinterpret_cast<const Vector<T, RUN>*>(at(row, k + i * RUN));
    return bit_cast<Vector<T, N>>(runs);
  }

  // At most 16 bytes along a line.
  template <int N> TP_DEVICE void write(int row, int k, const Vector<T, N>& values) const {
    static_assert(sizeof(values) <= 16);
    *reinterpret_cast<Vector<T, N>*>(at(row, k)) = values;
  }
};

}  // namespace tile
