// The cp.async pipeline (sm80 on): all stages but one are in flight, and none passes through registers.
#pragma once
#include "arch/ptx.hpp"
#include "pipelines/prefetch.hpp"

namespace tile {

template <class Loader, class Tile> TP_DEVICE void copy_tile_async(const Loader& loader, const Tile& tile, i64 k) {
  TP_UNROLL
  for (int i = 0; i < Loader::COUNT; ++i) {
    if (!loader.has(i)) continue;
    auto span = loader.locate(i, k);
    copy_async(tile.at(loader.row(i), loader.k(i)), span.address, span.count > 0);
  }
}

struct AsyncPipeline {
  template <class Traits, class ViewA, class ViewB>
  static TP_DEVICE void run(const ViewA& a, const ViewB& b, i64 k, u32 steps, char* shared, auto consume) {
    using Tiles = Stage<Traits, ViewA, ViewB>;
    constexpr int AHEAD = Traits::stages - 1;
    static_assert(ViewA::ALIGNED && ViewB::ALIGNED && AHEAD > 0);
    TileLoader<ViewA, typename Tiles::A, Traits::threads> left(a);
    TileLoader<ViewB, typename Tiles::B, Traits::threads> right(b);

    // A group is committed even when empty, so that the count of pending groups stays the same.
    auto request = [&](u32 step, int index) {
      if (step < steps) {
        Tiles stage(shared, index);
        i64 at = k + i64(step) * Traits::block_k;
        copy_tile_async(left, stage.a, at);
        copy_tile_async(right, stage.b, at);
      }
      commit_copies();
    };
    TP_NO_UNROLL
    for (int step = 0; step < AHEAD; ++step) request(step, step);
    for (u32 step = 0, index = 0, spare = AHEAD; step < steps; ++step) {
      await_copies<AHEAD - 1>();
      Traits::Atom::publish();
      barrier();
      request(step + AHEAD, spare);
      Tiles stage(shared, index);
      consume(stage.a, stage.b, k + i64(step) * Traits::block_k);
      spare = index;
      index = index == AHEAD ? 0 : index + 1;
    }
    barrier();
  }
};

}  // namespace tile
