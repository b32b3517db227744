// Pipelines bring two views through shared memory, one K step at a time.
// `run` calls consume(tile_a, tile_b, k) for `steps` steps from `k`, and leaves shared memory free after a barrier.
#pragma once
#include "memory/load.hpp"

namespace tile {

// One K step's pair of shared tiles. Traits has block_m, block_n and block_k.
template <class Traits, class ViewA, class ViewB> struct Stage {
  using A = typename TileFor<typename Traits::Atom, ViewA, Traits::block_m, Traits::block_k>::type;
  using B = typename TileFor<typename Traits::Atom, ViewB, Traits::block_n, Traits::block_k>::type;
  static constexpr int BYTES = A::BYTES + B::BYTES;
  static_assert(Traits::stages * BYTES <= Traits::shared_bytes);

  A a;
  B b;
  TP_DEVICE Stage(char* shared, int index) : a{shared + index * BYTES}, b{shared + index * BYTES + A::BYTES} {}
};

// Load, then multiply. On the host this is the packing step of a BLAS.
struct DirectPipeline {
  template <class Traits, class ViewA, class ViewB>
  static TP_DEVICE void run(const ViewA& a, const ViewB& b, i64 k, u32 steps, char* shared, auto consume) {
    Stage<Traits, ViewA, ViewB> stage(shared, 0);
    for (; steps > 0; --steps, k += Traits::block_k) {
      load_tile<Traits::threads>(a, stage.a, k);
      load_tile<Traits::threads>(b, stage.b, k);
      Traits::Atom::publish();
      barrier();
      consume(stage.a, stage.b, k);
      barrier();
    }
  }
};

// The next step waits in registers while this one is multiplied. A second stage saves one of the two barriers.
struct PrefetchPipeline {
  template <class Traits, class ViewA, class ViewB>
  static TP_DEVICE void run(const ViewA& a, const ViewB& b, i64 k, u32 steps, char* shared, auto consume) {
    using Tiles = Stage<Traits, ViewA, ViewB>;
    static_assert(Traits::stages <= 2);
    TileLoader<ViewA, typename Tiles::A, Traits::threads> left(a);
    TileLoader<ViewB, typename Tiles::B, Traits::threads> right(b);
    left.fetch(k);
    right.fetch(k);
    for (u32 step = 0; step < steps; ++step, k += Traits::block_k) {
      Tiles stage(shared, step % Traits::stages);
      left.store(stage.a);
      right.store(stage.b);
      Traits::Atom::publish();
      barrier();
      if (step + 1 < steps) {
        left.fetch(k + Traits::block_k);
        right.fetch(k + Traits::block_k);
      }
      consume(stage.a, stage.b, k);
      if constexpr (Traits::stages == 1) barrier();
    }
    if constexpr (Traits::stages > 1) barrier();
  }
};

}  // namespace tile
