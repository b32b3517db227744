// The tensor memory accelerator: one thread copies a box between a tensor and a shared tile.
#pragma once
#include "hopper/sync.hpp"
#include "shared.hpp"

namespace tile {

TP_DEVICE void prefetch_map(const tensor_map& map) { asm volatile("prefetch.tensormap [%0];" :: "l"(&map) : "memory"); }

// The box at (x, y, z), innermost first, to the same place in each of the cluster's first Blocks blocks.
template <int Blocks = 1> TP_DEVICE void load_box(void* to, const tensor_map& map, Mbarrier full, int x, int y, int z) {
  if constexpr (Blocks == 1)
    asm volatile("cp.async.bulk.tensor.3d.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1, {%3, %4, %5}], [%2];"
                 :: "r"(shared_address(to)), "l"(&map), "r"(full.address), "r"(x), "r"(y), "r"(z) : "memory");
  else
    asm volatile("cp.async.bulk.tensor.3d.shared::cluster.global.mbarrier::complete_tx::bytes.multicast::cluster [%0], [%1, {%3, %4, %5}], [%2], %6;"
                 :: "r"(shared_address(to)), "l"(&map), "r"(full.address), "r"(x), "r"(y), "r"(z), "h"(u16((1 << Blocks) - 1)) : "memory");
}

TP_DEVICE void load_box(void* to, const tensor_map& map, Mbarrier full, int x, int y, int z, int w) {
  asm volatile("cp.async.bulk.tensor.4d.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1, {%3, %4, %5, %6}], [%2];"
               :: "r"(shared_address(to)), "l"(&map), "r"(full.address), "r"(x), "r"(y), "r"(z), "r"(w) : "memory");
}

// Into L2 only. All writes pass through L2, so this is safe even while an earlier kernel writes the tensor.
TP_DEVICE void prefetch_box(const tensor_map& map, int x, int y, int z) {
  asm volatile("cp.async.bulk.prefetch.tensor.3d.L2.global [%0, {%1, %2, %3}];" :: "l"(&map), "r"(x), "r"(y), "r"(z) : "memory");
}

// What lies outside the tensor is dropped.
TP_DEVICE void store_box(const void* from, const tensor_map& map, int x, int y, int z) {
  asm volatile("cp.async.bulk.tensor.3d.global.shared::cta.bulk_group [%0, {%2, %3, %4}], [%1]; cp.async.bulk.commit_group;"
               :: "l"(&map), "r"(shared_address(from)), "r"(x), "r"(y), "r"(z) : "memory");
}
// Until at most Pending of this thread's stores still read shared memory.
template <int Pending> TP_DEVICE void await_stores() { asm volatile("cp.async.bulk.wait_group.read %0;" :: "n"(Pending) : "memory"); }

// A block's rows of a matrix in a batch. The map's box is one panel wide and holds the tile's lines divided by PIECES.
// Sharers blocks of a cluster want the same rows: each loads its pieces for all. If Paired, the second half of the
// tile starts `distance` rows after the first.
template <int Sharers = 1, bool Paired = false> struct TmaView {
  const tensor_map& map;
  int batch, first, distance = 0;

  // visit(offset in the tile, x, y) for each box that this block asks for.
  template <class Tile> TP_DEVICE void boxes(int k, auto visit) const {
    constexpr int PIECES = greater(Sharers, Paired && Tile::K_MAJOR ? 2 : 1), LINES = Tile::LINES / PIECES;
    constexpr int WIDTH = Tile::PANEL_BYTES / sizeof(typename Tile::Element);
    static_assert(LINES % 8 == 0 && (!Paired || Tile::ROWS / 2 % (Tile::K_MAJOR ? LINES : WIDTH) == 0));
    auto source = [&](int row) { return first + (Paired && row >= Tile::ROWS / 2 ? row - Tile::ROWS / 2 + distance : row); };
    TP_UNROLL for (int piece = 0; piece < PIECES / Sharers; ++piece) {
      int line = (piece * Sharers + block_id() % Sharers) * LINES;
      TP_UNROLL for (int panel = 0; panel < Tile::LINE_BYTES / Tile::PANEL_BYTES; ++panel) {
        int offset = (panel * Tile::LINES + line) * Tile::PANEL_BYTES;
        if constexpr (Tile::K_MAJOR) visit(offset, k + panel * WIDTH, source(line));
        else visit(offset, source(panel * WIDTH), k + line);
      }
    }
  }

  template <class Tile> TP_DEVICE void load(const Tile& tile, int k, Mbarrier full) const {
    boxes<Tile>(k, [&](int offset, int x, int y) { load_box<Sharers>(tile.base + offset, map, full, x, y, batch); });
  }
  template <class Tile> TP_DEVICE void prefetch(int k) const {
    boxes<Tile>(k, [&](int, int x, int y) { prefetch_box(map, x, y, batch); });
  }
};

}  // namespace tile
