// The tensor memory accelerator: one thread copies a box between a tensor and a shared tile.
#pragma once
#include "hopper/sync.hpp"
#include "shared.hpp"

namespace tile {

TP_DEVICE void prefetch_map(const tensor_map& map) { asm volatile("prefetch.tensormap [%0];" :: "l"(&map) : "memory"); }

// L2 policies. Data that is read once should not push out what will be read again.
constexpr u64 EVICT_NORMAL = 0x1000000000000000, EVICT_FIRST = 0x12f0000000000000;

// The box at (x, y, z), innermost first, to the same place in each of Blocks adjacent blocks of the cluster.
template <int Blocks = 1>
TP_DEVICE void load_box(void* to, const tensor_map& map, Mbarrier full, int x, int y, int z, u64 policy = EVICT_NORMAL) {
  if constexpr (Blocks == 1)
    asm volatile("cp.async.bulk.tensor.3d.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint [%0], [%1, {%3, %4, %5}], [%2], %6;"
                 :: "r"(shared_address(to)), "l"(&map), "r"(full.address), "r"(x), "r"(y), "r"(z), "l"(policy) : "memory");
  else
    asm volatile("cp.async.bulk.tensor.3d.shared::cluster.global.mbarrier::complete_tx::bytes.multicast::cluster.L2::cache_hint [%0], [%1, {%3, %4, %5}], [%2], %6, %7;"
                 :: "r"(shared_address(to)), "l"(&map), "r"(full.address), "r"(x), "r"(y), "r"(z), "h"(u16(((1 << Blocks) - 1) << first_rank_of<Blocks>())), "l"(policy) : "memory");
}

TP_DEVICE void load_box(void* to, const tensor_map& map, Mbarrier full, int x, int y, int z, int w, u64 policy = EVICT_NORMAL) {
  asm volatile("cp.async.bulk.tensor.4d.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint [%0], [%1, {%3, %4, %5, %6}], [%2], %7;"
               :: "r"(shared_address(to)), "l"(&map), "r"(full.address), "r"(x), "r"(y), "r"(z), "r"(w), "l"(policy) : "memory");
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
// A Deep map has the panels of a line as its third axis, so that one box holds the whole tile.
template <int Sharers = 1, bool Paired = false, bool Deep = false> struct TmaView {
  const tensor_map& map;
  int batch, first, distance = 0;
  u64 policy = EVICT_NORMAL;

  template <class Tile> TP_DEVICE void load(const Tile& tile, int k, Mbarrier full) const {
    constexpr int PIECES = greater(Sharers, Paired && Tile::K_MAJOR ? 2 : 1), LINES = Tile::LINES / PIECES;
    constexpr int WIDTH = Tile::PANEL_BYTES / sizeof(typename Tile::Element);
    static_assert(LINES % 8 == 0 && (!Paired || Tile::ROWS / 2 % (Tile::K_MAJOR ? LINES : WIDTH) == 0));
    static_assert(!Deep || (PIECES == 1 && Tile::K_MAJOR));
    if constexpr (Deep) return load_box(tile.base, map, full, 0, first, int(u32(k) / WIDTH), batch, policy);

    auto source = [&](int row) { return first + (Paired && row >= Tile::ROWS / 2 ? row - Tile::ROWS / 2 + distance : row); };
    TP_UNROLL for (int piece = 0; piece < PIECES / Sharers; ++piece) {
      int line = (piece * Sharers + block_id() % Sharers) * LINES;
      TP_UNROLL for (int panel = 0; panel < Tile::LINE_BYTES / Tile::PANEL_BYTES; ++panel) {
        int x = Tile::K_MAJOR ? k + panel * WIDTH : source(panel * WIDTH), y = Tile::K_MAJOR ? source(line) : k + line;
        load_box<Sharers>(tile.base + (panel * Tile::LINES + line) * Tile::PANEL_BYTES, map, full, x, y, batch, policy);
      }
    }
  }
};

}  // namespace tile
