// GEMM on any target.
#pragma once
#include "contraction.hpp"
#include "gemm_tile.hpp"

namespace tile {

template <class Traits, class Arguments> TP_DEVICE GemmTile<Traits, Arguments> own_gemm_tile(const Arguments& g) {
  Place place = banded_order(block_id(), g.tiles_m, g.tiles_n, Traits::band, chiplets_of(g));
  constexpr int WIDTH = Traits::Fused::GATED ? Traits::block_n / 2 : Traits::block_n;
  return {g, place.batch, i64(place.down) * Traits::block_m, i64(place.across) * WIDTH};
}

template <class Traits> TP_DEVICE void gemm(const auto& arguments, char* shared) {
  auto work = own_gemm_tile<Traits>(arguments);
  await_previous_kernel();
  contract<Traits>(work, arguments, shared);
}

template <class Traits> TP_DEVICE void gemm_reduce(const auto& arguments, char*) {
  auto work = own_gemm_tile<Traits>(arguments);
  await_previous_kernel();
  reduce_parts<Traits>(work, arguments);
}

}  // namespace tile
