// A copy of the filter in the workspace, with zeros added so that it fills a tile. The added zeros are stored as -0 and
// the filter's own as +0, so that ConvTile::recompute can tell them apart.
#pragma once
#include "ops/conv/geometry.hpp"

namespace tile {

template <class T> TP_DEVICE bool is_added_zero(T element) { return element.bits == 0x8000; }

// visit(index) for this block's share of the copy's g.elements.
template <class Traits> TP_DEVICE void each_padded(const auto& g, auto visit) {
  u32 end = lesser<u32>((block_id() + 1) * Traits::repack_chunks, g.elements);
  for (u32 index = block_id() * Traits::repack_chunks + thread_id(); index < end; index += Traits::repack_threads)
    visit(index);
}

// Copies g.w to g.filter. source(index) is an element's index in g.w, or negative for an added zero.
template <class Traits> TP_DEVICE void pad_filter(const auto& g, auto source) {
  using T = typename Traits::T;
  grid_dependency_wait();
  launch_dependents();
  each_padded<Traits>(g, [&](u32 index) {
    T element{0x8000};
    if (auto given = source(index); given >= 0) {
      element = static_cast<const T*>(g.w)[given];
      if (is_added_zero(element)) element = T{};
    }
    static_cast<T*>(g.filter)[index] = element;
  });
}

}  // namespace tile
