// Groups of a few channels would each fill a corner of a tile. Several together are one group, whose filter has theirs
// as blocks along its diagonal, and zeros elsewhere.
#pragma once
#include "ops/conv/padded_filter.hpp"

namespace tile {

template <class Arguments>
concept MergeArguments = requires(Arguments g) {
  g.w, g.filter, g.elements;  // the given filter, the merged one, and its size
  g.c, g.by_c;                // channels of a given group
  g.merged, g.by_merged;      // groups that become one
  g.by_group_lines;           // the reciprocal of a given group's filters times their taps
};

// Where an element of the merged filter lies in the given one, or -1 off the diagonal.
TP_DEVICE int unmerged_index(const MergeArguments auto& g, u32 index) {
  Divisor merged(g.merged, g.by_merged);
  u32 line = index, channel = Divisor(g.c, g.by_c).take(line), column_group = merged.take(line);
  u32 group = divide(line, g.by_group_lines);
  return merged.take(group) == column_group ? int(line * u32(g.c) + channel) : -1;
}

template <class Traits> TP_DEVICE void conv_merge(const auto& g, char*) {
  pad_filter<Traits>(g, [&](u32 index) { return unmerged_index(g, index); });
}

// For backward-weight: keeps the diagonal of the merged gradient.
template <class Traits> TP_DEVICE void conv_unmerge(const auto& g, char*) {
  using T = typename Traits::T;
  grid_dependency_wait();
  each_padded<Traits>(g, [&](u32 index) {
    if (int given = unmerged_index(g, index); given >= 0)
      static_cast<T*>(g.w)[given] = static_cast<const T*>(g.filter)[index];
  });
}

}  // namespace tile
