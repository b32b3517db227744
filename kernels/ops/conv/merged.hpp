// Groups of a few channels would each fill a corner of a tile. Several together are one group, whose filter has theirs
// as blocks along its diagonal, and zeros elsewhere.
#pragma once
#include "ops/conv/geometry.hpp"

namespace tile {

// visit(index in the merged filter, index in the given one or -1), for this block's share of the merged one.
template <class Traits> TP_DEVICE void each_merged(const auto& g, auto visit) {
  u32 end = lesser<u32>((block_id() + 1) * Traits::repack_chunks, g.elements);
  for (u32 index = block_id() * Traits::repack_chunks + thread_id(); index < end; index += Traits::repack_threads) {
    Divisor merged(g.merged, g.by_merged);
    u32 line = index, channel = Divisor(g.c, g.by_c).take(line), column_group = merged.take(line);
    u32 group = divide(line, g.by_group_lines);
    visit(index, merged.take(group) == column_group ? int(line * u32(g.c) + channel) : -1);
  }
}

template <class Traits> TP_DEVICE void conv_merge(const auto& g, char*) {
  using T = typename Traits::T;
  grid_dependency_wait();
  launch_dependents();
  each_merged<Traits>(g, [&](u32 index, int given) {
    static_cast<T*>(g.filter)[index] = given < 0 ? T{} : static_cast<const T*>(g.w)[given];
  });
}

template <class Traits> TP_DEVICE void conv_unmerge(const auto& g, char*) {
  using T = typename Traits::T;
  grid_dependency_wait();
  each_merged<Traits>(g, [&](u32 index, int given) {
    if (given >= 0) static_cast<T*>(g.w)[given] = static_cast<const T*>(g.filter)[index];
  });
}

}  // namespace tile
