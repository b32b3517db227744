// GEMM with few rows. The grid is (tiles along N, tiles down M, batches).
#pragma once
#include "ops/gemm/tile.hpp"
#include "pipelines/skinny_mainloop.hpp"

namespace tile {

template <class Traits, class Arguments> TP_DEVICE void gemm_skinny(const Arguments& g, char* shared) {
  __builtin_assume(g.k > 0 && g.k < 1 << 20);
  skinny_mainloop<Traits>(gemm_tile_at<Traits>(g, block_id(2), block_id(1), block_id(0)), shared);
}

}  // namespace tile
