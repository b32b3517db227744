// GEMM on any target.
#pragma once
#include "ops/gemm/tile.hpp"
#include "pipelines/tiled_mainloop.hpp"

namespace tile {

template <class Traits> TP_DEVICE auto this_gemm_tile(const auto& g, u32 index = block_id()) {
  Place place = grouped_order(index, g.tiles_m, g.tiles_n, Traits::band, chiplets_of(g));
  return gemm_tile_at<Traits>(g, place.batch, place.down, place.across);
}

template <class Traits> TP_DEVICE void gemm(const auto& arguments, char* shared) {
  auto work = this_gemm_tile<Traits>(arguments);
  grid_dependency_wait();
  contract<Traits>(work, arguments, shared);
}

template <class Traits> TP_DEVICE void gemm_reduce(const auto& arguments, char*) {
  auto work = this_gemm_tile<Traits>(arguments);
  grid_dependency_wait();
  reduce_parts<Traits>(work, arguments);
}

}  // namespace tile
