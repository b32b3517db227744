// Grouped GEMM on Hopper.
#pragma once
#include "ops/grouped_gemm/quantised.hpp"
#include "pipelines/hopper_mainloop.hpp"

namespace tile {

template <class Arguments>
concept HopperGroupedArguments = requires(Arguments g) {
  g.a_map, g.b_map;  // and c_map for the asynchronous store; scale_map and zero_map for packed weights
  g.band;            // rows of a group's tiles that are walked together
};

template <class Traits, class Arguments, class Base = AnyGroupedTile<Traits, Arguments>> struct TmaGroupedTile : Base {
  using Base::g, Base::group, Base::row, Base::column;

  TP_DEVICE void load_b(const auto& b, int k, Mbarrier full) const {
    u64 policy = EVICT_NORMAL;
    if constexpr (requires { g.stream; }) policy = g.stream ? EVICT_FIRST : policy;
    int columns = this->columns();
    if constexpr (requires { b.words(0, 0, 0); }) b.load(g, group.index, g.n, column, columns, k, full, policy);
    else
      TmaView<Traits::cluster_m, Base::GATED>{g.b_map, int(group.index), int(column), columns, policy}.load(b, k, full);
  }

  // Rows past the group's end are the next group's. Their results are never stored.
  TP_DEVICE void load(const auto& a, const auto& b, int k, Mbarrier full) const {
    load_b(b, k, full);
    TmaView<Traits::cluster_n>{g.a_map, 0, int(row)}.load(a, k, full);
  }

  // TMA clips only at a tensor's edge. So batch z of this map is the 16 rows before row z, and a strip is placed to
  // overhang its batch by just the rows that are not the group's.
  TP_DEVICE void store_box(const void* strip, int down, int across) const {
    int first = row + down, count = greater(lesser<int>(group.end - first, 16), 0);
    tile::store_box(strip, g.c_map, column + across, 16 - count, first + count);
  }
};

// Each thread asks for its tiles in rising order, so it passes over the offsets only once.
template <class Traits, class Arguments> struct GroupedPlan {
  static constexpr u32 ROWS = Traits::block_m * Traits::cluster_m;
  const Arguments& g;
  mutable Group group{~0u, 0, 0};
  mutable u32 first_tile = 0;

  TP_DEVICE u32 across() const { return ceil_div<u32>(g.tiles_n, Traits::cluster_n); }

  TP_DEVICE u32 tiles() const {
    u32 count = 0;
    Group each{~0u, 0, 0};
    TP_UNROLL_BY(8)
    for (u32 index = 0; index < u32(g.groups); ++index) {
      each = each.next(g);
      count += each.tiles(ROWS);
    }
    return count * across();
  }

  TP_DEVICE TmaGroupedTile<Traits, Arguments> work(u32 index) const {
    while (index - first_tile >= group.tiles(ROWS) * across()) {
      first_tile += group.tiles(ROWS) * across();
      group = group.next(g);
    }
    Place place = grouped_order(index - first_tile, group.tiles(ROWS), across(), g.band);
    return {AnyGroupedTile<Traits, Arguments>{
        GroupedTile<Traits, Arguments>::at(g, group, place.down * Traits::cluster_m + block_id() % Traits::cluster_m,
                                           place.across * Traits::cluster_n + block_id() % Traits::cluster_n)}};
  }

  TP_DEVICE void prefetch_maps() const {
    prefetch_map(g.b_map);
    prefetch_map(g.a_map);
  }
};

template <class Traits, class Arguments> TP_DEVICE void grouped_gemm_hopper(const Arguments& arguments, char* shared) {
  static_assert(HopperGroupedArguments<Arguments>);
  hopper_mainloop<Traits>(GroupedPlan<Traits, Arguments>{arguments}, arguments, shared);
}

}  // namespace tile
