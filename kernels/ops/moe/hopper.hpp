// The layer's two products on Hopper. Each is a grouped GEMM over the sort's row tiles, and the first gathers its rows.
#pragma once
#include "memory/gather.hpp"
#include "ops/grouped_gemm/hopper.hpp"
#include "ops/grouped_gemm/quantised.hpp"
#include "ops/moe/sort.hpp"

namespace tile {

template <class Traits, class Arguments>
concept HopperMoeInputs = requires(Arguments g) {
  Traits::gathers;  // x's rows, in place of loading the gate's results by a_map
  g.row_tiles, g.row_tile_count, g.row_tokens;
  g.b_map, g.band;
  g.stream;  // an expert's weights are read once, so L2 drops them first
  // Packed weights also have scale_map and zero_map. The first product's Traits name the second's as Down, and have
  // what those were made from: down_n, down_k, down_stages and down_warps. They also have one_block_sort.
};

template <class Traits, class Arguments>
struct ExpertTile : TmaGroupedTile<Traits, Arguments, QuantisedGroupedTile<Traits, Arguments>> {
  TP_DEVICE int rows() const { return this->group.end - this->row; }
};

template <class Traits, class Arguments> struct GatheringExpertTile : ExpertTile<Traits, Arguments> {
  using T = typename Traits::T;

  TP_DEVICE u32 source_row(u32 row) const { return static_cast<const i32*>(this->g.row_tokens)[this->row + row]; }
  TP_DEVICE u32 skipped_bytes() const { return Traits::block_m * Traits::block_k * sizeof(T); }
  TP_DEVICE void load(const auto&, const auto& b, int k, Mbarrier full) const { this->load_b(b, k, full); }
  TP_DEVICE auto gatherer(u32 thread) const {
    return RowGatherer<T, Traits::block_m, Traits::copiers>(static_cast<const T*>(this->g.a), this->g.k, this->rows(),
                                                            thread, [&](u32 row) { return source_row(row); });
  }
};

template <class Traits, class Arguments> struct ExpertPlan {
  static_assert(HopperMoeInputs<Traits, Arguments>);
  const Arguments& g;

  TP_DEVICE u32 row_tiles() const { return *static_cast<const i32*>(g.row_tile_count); }
  TP_DEVICE u32 tiles() const { return row_tiles() * u32(g.tiles_n); }

  TP_DEVICE auto work(u32 index) const {
    Place place = grouped_order(index, row_tiles(), g.tiles_n, g.band);
    RowTile rows = static_cast<const RowTile*>(g.row_tiles)[place.down];
    Group group{u32(rows.expert), u32(rows.first_row), u32(rows.first_row + rows.rows)};
    auto at = GroupedTile<Traits, Arguments>::at(g, group, 0, place.across);
    ExpertTile<Traits, Arguments> tile{{{at}}};
    if constexpr (Traits::gathers) return GatheringExpertTile<Traits, Arguments>{tile};
    else return tile;
  }

  TP_DEVICE void prefetch_maps() const {
    prefetch_map(g.b_map);
    if constexpr (!Traits::gathers) prefetch_map(g.a_map);
    if constexpr (requires { g.scale_map; }) prefetch_map(g.scale_map);
  }
};

template <class Traits, class Arguments> TP_DEVICE void moe_hopper_up(const Arguments& g, char* shared) {
  hopper_mainloop<Traits>(ExpertPlan<Traits, Arguments>{g}, g, shared);
}

template <class Traits> TP_DEVICE void moe_hopper_down(const auto& g, char* shared) {
  moe_hopper_up<typename Traits::Down>(g, shared);
}

}  // namespace tile
