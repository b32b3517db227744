// GEMM with few rows. The grid is (tiles along N, tiles down M, batches).
#pragma once
#include "ops/gemm/tile.hpp"
#include "pipelines/skinny_mainloop.hpp"

namespace tile {

template <class Traits, class Arguments> TP_DEVICE void gemm_skinny(const Arguments& g, char* shared) {
  constexpr int WIDTH = Traits::Fused::GATED ? Traits::block_n / 2 : Traits::block_n;
  __builtin_assume(g.k > 0 && g.k < 1 << 20);
  skinny_mainloop<Traits>(
      GemmTile<Traits, Arguments>{g, block_id(2), i64(block_id(1)) * Traits::block_m, i64(block_id(0)) * WIDTH},
      shared);
}

}  // namespace tile
