// Rows that lie anywhere, which TMA cannot load, copied into a shared tile by Threads threads.
#pragma once
#include "arch/ptx.hpp"
#include "memory/shared.hpp"

namespace tile {

// Eight threads take a row. Rows that the tile lacks keep what they held.
template <class T, int Rows, int Threads> struct RowGatherer {
  enum : u32 { STRIDE = Threads / 8, OWN = (Rows + STRIDE - 1) / STRIDE, CHUNK = 16 / sizeof(T), NONE = ~0u };
  const T* matrix;
  u32 thread, depth, starts[OWN];  // in chunks

  // source(row) is where a row of the tile is in the matrix, whose rows are `depth` elements, in whole chunks.
  TP_DEVICE RowGatherer(const T* matrix, u32 depth, u32 rows, u32 thread, auto source)
      : matrix(matrix), thread(thread), depth(depth) {
    TP_UNROLL
    for (u32 i = 0; i < OWN; ++i) {
      u32 row = thread / 8 + i * STRIDE;
      starts[i] = row < rows ? source(row) * (depth / CHUNK) + thread % 8 : NONE;
    }
  }

  template <class Tile> TP_DEVICE void copy(const Tile& tile, u32 k) const {
    static_assert(Tile::PANEL_BYTES == 128);
    TP_UNROLL
    for (u32 along = 0; along < Tile::DEPTH; along += 8 * CHUNK) {
      u32 own = along + thread % 8 * CHUNK;
      TP_UNROLL
      for (u32 i = 0; i < OWN; ++i) {
        const T* from = matrix + (k + along) + u64(starts[i]) * CHUNK;
        if (starts[i] != NONE) copy_async(tile.at(thread / 8 + i * STRIDE, own), from, k + own < depth);
      }
    }
  }
};

}  // namespace tile
