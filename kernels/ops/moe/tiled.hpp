// The layer's two products on any target. Each is a grouped GEMM over the sort's row tiles.
#pragma once
#include "ops/grouped_gemm/quantised.hpp"
#include "ops/moe/sort.hpp"
#include "pipelines/tiled_mainloop.hpp"

namespace tile {

template <class Traits, class Arguments>
concept TiledMoeInputs = requires(Arguments g) {
  typename Traits::DownFused;  // what follows w2
  Traits::one_block_sort;
  Traits::quantises;  // the products take fp8 rows, which lie in the order of the sort
  g.row_tiles, g.row_tile_count, g.row_tokens;
};

// The rows of x that a tile's pairs name.
template <class T> struct GatheredView : StridedView<T, true, true> {
  const i32* tokens;

  TP_DEVICE Span<T> row(int r) const {
    return {this->origin + tokens[lesser(r, this->rows - 1)] * this->ld, this->rows - r};
  }
};

template <class Traits, class Arguments> struct GatheringTile : QuantisedGroupedTile<Traits, Arguments> {
  TP_DEVICE auto a() const {
    using T = typename Traits::T;
    const Arguments& g = this->g;
    return GatheredView<T>{{static_cast<const T*>(g.a), g.k, 0, this->group.end - this->row, g.k},
                           static_cast<const i32*>(g.row_tokens) + this->row};
  }
};

// The grid has room for any routing, and its spare blocks leave at once.
template <class Traits, class Tile, class Arguments>
TP_DEVICE void multiply_row_tile(const Arguments& g, char* shared) {
  static_assert(TiledMoeInputs<Traits, Arguments>);
  grid_dependency_wait();
  u32 row_tiles = *static_cast<const i32*>(g.row_tile_count);
  if (block_id() >= row_tiles * u32(g.tiles_n)) return;
  Place place = grouped_order(block_id(), row_tiles, g.tiles_n, Traits::band, chiplets_of(g));
  RowTile rows = static_cast<const RowTile*>(g.row_tiles)[place.down];
  Group group{u32(rows.expert), u32(rows.first_row), u32(rows.first_row + rows.rows)};
  contract<Traits>(Tile{{GroupedTile<Traits, Arguments>::at(g, group, 0, place.across)}}, g, shared);
}

template <class Traits, class Arguments> TP_DEVICE void moe_up(const Arguments& g, char* shared) {
  using Tile = choose<Traits::quantises, QuantisedGroupedTile<Traits, Arguments>, GatheringTile<Traits, Arguments>>;
  multiply_row_tile<Traits, Tile>(g, shared);
}

template <class Traits> struct DownTraits : Traits {
  using Fused = typename Traits::DownFused;
};

template <class Traits, class Arguments> TP_DEVICE void moe_down(const Arguments& g, char* shared) {
  multiply_row_tile<DownTraits<Traits>, QuantisedGroupedTile<DownTraits<Traits>, Arguments>>(g, shared);
}

}  // namespace tile
