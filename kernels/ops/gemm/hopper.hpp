// GEMM on Hopper.
#pragma once
#include "ops/gemm/tile.hpp"
#include "pipelines/hopper_mainloop.hpp"

namespace tile {

template <class Traits, class Arguments>
concept HopperGemmInputs = OrderArguments<Arguments> && requires(Arguments g) {
  Traits::deep, Traits::a_deep, Traits::b_deep;  // one TMA box holds a whole step: asked for, and had by A and by B
  Traits::realign;                               // the maps may show copies that realign.hpp has made
  g.tiles;                                       // or groups of them, under multicast
  g.a_map, g.b_map;  // and c_map for the asynchronous store. A joined GEMM also has b2_map, b3_map, c2_map, c3_map
  // Packed weights also have scale_map and zero_map, over scale_b and zero_b.
  g.a_batched, g.b_batched;  // 0 where the batches share one matrix
  g.stream;                  // B is read once, so L2 drops it first
  g.a_skipped_bytes;         // by the shorter box of the last tile down M
  requires !Traits::a_trims || requires { g.a_last_map; };
};

template <class Traits, class Arguments> struct TmaGemmTile : GemmTile<Traits, Arguments> {
  using Base = GemmTile<Traits, Arguments>;
  using Base::g, Base::batch, Base::row, Base::column;

  // TMA is slow to fill rows with zeros, so the last tile down M has a map with a shorter box. The rows that it
  // skips keep what they held, and give results that nobody stores.
  TP_DEVICE bool trimmed() const { return Traits::a_trims && row + Traits::block_m > g.m; }
  TP_DEVICE u32 skipped_bytes() const { return trimmed() ? g.a_skipped_bytes : 0; }

  TP_DEVICE const auto& maps() const {
    if constexpr (Joined<Arguments>) return *g.original;
    else return g;
  }
  TP_DEVICE const tensor_map& b_map() const {
    if constexpr (requires { g.b3_map; }) {
      if (g.index == 2) return maps().b3_map;
    }
    if constexpr (requires { g.b2_map; }) {
      if (g.index == 1) return maps().b2_map;
    }
    return maps().b_map;
  }
  TP_DEVICE const tensor_map& c_map() const {
    if constexpr (requires { g.c3_map; }) {
      if (g.index == 2) return maps().c3_map;
    }
    if constexpr (requires { g.c2_map; }) {
      if (g.index == 1) return maps().c2_map;
    }
    return maps().c_map;
  }

  // A stride of zero shares one matrix among the batches, and its map has that one only.
  TP_DEVICE auto a() const {
    const tensor_map* map = &maps().a_map;
    if constexpr (Traits::a_trims) map = trimmed() ? &maps().a_last_map : map;
    return TmaView<Traits::cluster_n, false, Traits::a_deep>{*map, int(batch * g.a_batched), int(row)};
  }
  TP_DEVICE auto b() const {
    u64 policy = g.stream ? EVICT_FIRST : EVICT_NORMAL;
    if constexpr (Base::GATED && Joined<Arguments>)
      return TmaView<Traits::cluster_m, true, false, true>{b_map(), 0, int(column), 0, policy, &maps().b2_map};
    else
      return TmaView<Traits::cluster_m, Base::GATED, Traits::b_deep>{b_map(), int(batch * g.b_batched), int(column),
                                                                     int(this->columns()), policy};
  }
  TP_DEVICE void load(const auto& tile_a, const auto& tile_b, int k, Mbarrier full) const {
    if constexpr (requires { tile_b.words(0, 0, 0); })
      tile_b.load(g, 0, 0, column, this->columns(), k, full, b().policy);
    else b().load(tile_b, k, full);
    a().load(tile_a, k, full);
  }
  TP_DEVICE void store_box(const void* strip, int down, int across) const {
    tile::store_box(strip, c_map(), int(column) + across, int(row) + down, batch);
  }
};

template <class Traits, class Arguments> struct GemmPlan {
  const Arguments& g;

  // With one tile a block, the grid's axes give the place, and the first load waits for no arithmetic.
  static constexpr bool ON_GRID = same<typename Traits::Scheduler, SingleTile>;

  TP_DEVICE u32 tiles() const { return ON_GRID ? ~0u : g.tiles; }

  TP_DEVICE TmaGemmTile<Traits, TileArguments<Arguments>> work(u32 tile) const {
    Place place = ON_GRID ? Place{block_id(2), tile, block_id(1)} : fast_grouped_order(tile, g);
    u32 down = place.down * Traits::cluster_m + block_id() % Traits::cluster_m;
    u32 across = place.across * Traits::cluster_n + block_id() % Traits::cluster_n;
    const auto& own = arguments_at<Traits>(g, across);
    return {{own, place.batch, down * Traits::block_m, across * (Traits::block_n / (Traits::Fused::GATED ? 2 : 1))}};
  }

  // Every weight's map, since finding this block's own would put a miss in the constant cache before the prefetch.
  TP_DEVICE void prefetch_maps() const {
    prefetch_map(g.b_map);
    if constexpr (requires { g.b2_map; }) prefetch_map(g.b2_map);
    if constexpr (requires { g.b3_map; }) prefetch_map(g.b3_map);
    if constexpr (requires { g.scale_map; }) prefetch_map(g.scale_map);
    if constexpr (requires { g.zero_map; }) prefetch_map(g.zero_map);
    prefetch_map(work(worker_id<Traits>()).a().map);
    if constexpr (requires { g.c_map; }) prefetch_map(g.c_map);
    if constexpr (requires { g.c2_map; }) prefetch_map(g.c2_map);
    if constexpr (requires { g.c3_map; }) prefetch_map(g.c3_map);
  }
};

template <class Traits, class Arguments> TP_DEVICE void gemm_hopper(const Arguments& arguments, char* shared) {
  static_assert(HopperGemmInputs<Traits, Arguments>);
  hopper_mainloop<Traits>(GemmPlan<Traits, Arguments>{arguments}, arguments, shared);
}

template <class Traits, class Arguments> TP_DEVICE void gemm_hopper_reduce(const Arguments& arguments, char*) {
  reduce_stream_k<Traits>(GemmPlan<Traits, Arguments>{arguments}, arguments);
}

}  // namespace tile
