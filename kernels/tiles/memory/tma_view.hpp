// The view of a matrix that TMA loads into shared tiles.
#pragma once
#include "arch/tma.hpp"
#include "memory/shared.hpp"

namespace tile {

// A block's rows of a matrix in a batch. The map's box is one panel wide and holds the tile's lines divided by PIECES.
// Sharers blocks of a cluster want the same rows: each loads its pieces for all. If Paired, the second half of the
// tile starts `distance` rows after the first, and if the halves are Apart it comes from `second_map`.
// A Deep map has the panels of a line as its third axis, so that one box holds the whole tile.
template <int Sharers = 1, bool Paired = false, bool Deep = false, bool Apart = false> struct TmaView {
  const tensor_map& map;
  int batch, first, distance = 0;
  u64 policy = EVICT_NORMAL;
  const tensor_map* second_map = nullptr;

  template <class Tile> TP_DEVICE void load(const Tile& tile, int k, Mbarrier full) const {
    constexpr int PIECES = greater(Sharers, Paired && Tile::K_MAJOR ? 2 : 1), LINES = Tile::LINES / PIECES;
    constexpr int WIDTH = Tile::PANEL_BYTES / sizeof(typename Tile::Element);
    static_assert(LINES % 8 == 0 && (!Paired || Tile::ROWS / 2 % (Tile::K_MAJOR ? LINES : WIDTH) == 0));
    static_assert(!Apart || (Paired && Tile::K_MAJOR));
    static_assert(!Deep || (PIECES == 1 && Tile::K_MAJOR));
    if constexpr (Deep) return load_box(tile.base, map, full, 0, first, int(u32(k) / WIDTH), batch, policy);

    auto source = [&](int row) {
      return first + (Paired && row >= Tile::ROWS / 2 ? row - Tile::ROWS / 2 + distance : row);
    };
    TP_UNROLL
    for (int piece = 0; piece < PIECES / Sharers; ++piece) {
      int line = (piece * Sharers + block_id() % Sharers) * LINES;
      TP_UNROLL
      for (int panel = 0; panel < Tile::LINE_BYTES / Tile::PANEL_BYTES; ++panel) {
        int x = Tile::K_MAJOR ? k + panel * WIDTH : source(panel * WIDTH), y = Tile::K_MAJOR ? source(line) : k + line;
        const tensor_map& from = Apart && line >= Tile::ROWS / 2 ? *second_map : map;
        load_box<Sharers>(tile.base + (panel * Tile::LINES + line) * Tile::PANEL_BYTES, from, full, x, y, batch,
                          policy);
      }
    }
  }
};

}  // namespace tile
