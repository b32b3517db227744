// GEMM on the tiled main loop by a fixed number of blocks, each of which takes the jobs that a scheduler deals it.
// No block waits for another, so they need not all be resident at once.
#pragma once
#include "epilogues/stream_k.hpp"
#include "ops/gemm/tiled.hpp"

namespace tile {

template <class Traits, class Arguments>
concept PersistentGemmInputs = TiledInputs<Traits, Arguments> && requires(Arguments g) {
  typename Traits::Scheduler;  // see schedulers/jobs.hpp
  Traits::cluster;             // 1: each block is a worker
  g.tiles, g.workers;
  requires !Traits::Scheduler::PARTIAL || requires { g.workspace; };
};

template <class Traits, class Arguments> struct TiledGemmPlan {
  const Arguments& g;
  TP_DEVICE u32 tiles() const { return g.tiles; }
  TP_DEVICE auto work(u32 tile) const { return this_gemm_tile<Traits>(g, tile); }
};

template <class Traits, class Tile> struct GemmJob : Tile {
  Slice slice;
  int slot;

  template <class Value> TP_DEVICE void store(const auto& product, const auto& sums, char* shared) const {
    auto output = this->output();
    if constexpr (Traits::Scheduler::PARTIAL) {
      if (slot >= 0)
        return store_product<Value>(product, sums, stream_k_partials<Traits, Value>(output, this->g, slot), shared);
    }
    store_product<Value>(product, sums, output, shared);
  }
};

template <class Traits, class Arguments> TP_DEVICE void gemm_persistent(const Arguments& arguments, char* shared) {
  static_assert(PersistentGemmInputs<Traits, Arguments>);
  TiledGemmPlan<Traits, Arguments> plan{arguments};
  Traits::Scheduler::template each<Traits>(plan, arguments, [&](const Job& job) {
    contract<Traits>(GemmJob<Traits, decltype(plan.work(0))>{plan.work(job.tile), job.slice, job.slot}, arguments,
                     shared);
    shared_barrier();  // the next job's operands overwrite the last slab of results
  });
}

template <class Traits, class Arguments> TP_DEVICE void gemm_persistent_reduce(const Arguments& arguments, char*) {
  TiledGemmPlan<Traits, Arguments> plan{arguments};
  reduce_stream_k<Traits, sum_of<Traits, decltype(plan.work(0).output())>, Traits::threads>(plan, arguments);
}

}  // namespace tile
