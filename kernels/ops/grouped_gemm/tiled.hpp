// Grouped GEMM on any target.
#pragma once
#include "ops/grouped_gemm/quantised.hpp"
#include "pipelines/tiled_mainloop.hpp"

namespace tile {

// Group i owns the rows of tiles from first / block_m + i, which is enough for any offsets and needs no prefix sum:
// a block finds its group by bisection. At most one row of tiles a group is spare, and its blocks leave at once.
template <class Traits, class Arguments> TP_DEVICE void grouped_gemm(const Arguments& g, char* shared) {
  grid_dependency_wait();
  auto first_tile = [&](u32 index) { return (Group::first_of(g, index) / Traits::block_m + index) * u32(g.tiles_n); };
  u32 low = 0;
  for (u32 high = g.groups; high - low > 1;) {
    u32 middle = (low + high) / 2;
    if (first_tile(middle) <= block_id()) low = middle;
    else high = middle;
  }
  Group group{low, Group::first_of(g, low), Group::end_of(g, low)};
  u32 index = block_id() - first_tile(low);
  if (index >= group.tiles(Traits::block_m) * u32(g.tiles_n)) return;
  Place place = grouped_order(index, group.tiles(Traits::block_m), g.tiles_n, Traits::band, chiplets_of(g));
  contract<Traits>(
      AnyGroupedTile<Traits, Arguments>{GroupedTile<Traits, Arguments>::at(g, group, place.down, place.across)}, g,
      shared);
}

}  // namespace tile
