// GEMM on any target.
#pragma once
#include "ops/gemm/tile.hpp"
#include "pipelines/tiled_mainloop.hpp"

namespace tile {

template <class Traits, class Arguments> TP_DEVICE GemmTile<Traits, Arguments> this_gemm_tile(const Arguments& g) {
  Place place = grouped_order(block_id(), g.tiles_m, g.tiles_n, Traits::band, chiplets_of(g));
  constexpr int WIDTH = Traits::Fused::GATED ? Traits::block_n / 2 : Traits::block_n;
  return {g, place.batch, i64(place.down) * Traits::block_m, i64(place.across) * WIDTH};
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
