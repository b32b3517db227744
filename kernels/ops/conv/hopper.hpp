// Convolution on Hopper: the same tile, with TMA in place of the views.
#pragma once
#include "ops/conv/reduce.hpp"
#include "ops/conv/hopper_stores.hpp"
#include "ops/conv/tile.hpp"
#include "pipelines/hopper_mainloop.hpp"

namespace tile {

template <class Traits, class Arguments>
concept HopperConvInputs = requires(Arguments g) {
  Traits::reduce_threads;  // of the second kernel's block. Traits::halo is set in halo.hpp's instances
  g.window_map;            // the source, in im2col mode unless the convolution is pointwise
  g.matrix_map;            // the filter, or y for backward-weight. The asynchronous store also has out_map
  g.pointwise;
  g.lower_w, g.lower_h;  // where the map's windows start
  // Except in backward-weight, filter_kept_from is the first tile that finds the filter in the ring already.
  // With a padded filter, Traits::aligned is set for the views of ConvTile::recompute.
  // The interleaved scheduler has parts, by_parts and by_tiles.
};

// For backward-weight: a worker takes every `parts`-th step of one tile's K, and a second kernel sums the parts. All
// workers so pass through the pixels together, and what one fetches is in L2 for the others.
struct Interleaved {
  static constexpr bool PARTIAL = true;
  template <class Traits> static TP_DEVICE void each(const auto& plan, const auto& g, auto visit) {
    u32 part = worker_id<Traits>(), tile = Divisor(g.tiles, g.by_tiles).take(part);
    u32 steps = divide(steps_of<Traits>(g.pixels) + u32(g.parts) - 1 - part, g.by_parts);
    visit(Job{worker_id<Traits>(), {0, steps}, int(tile * u32(g.parts) + part)});
  }
};

// Under that scheduler no worker finishes a tile.
template <class Traits> struct NoStore {
  TP_DEVICE explicit NoStore(char*) {}
  TP_DEVICE void store(const auto&, const auto&) const {}
  TP_DEVICE void drain() const {}
};

template <class Traits, class Arguments> struct TmaConvTile : ConvTile<Traits, Arguments> {
  using Base = ConvTile<Traits, Arguments>;
  using Base::g, Base::group, Base::row, Base::column, Base::window, Base::DIMS;

  u32 part;
  bool keeps_filter;  // every stage still holds its step of the filter, from an earlier tile

  TP_DEVICE u32 skipped_bytes() const { return keeps_filter ? TmaStage<Traits>::B::BYTES : 0; }
  TP_DEVICE u32 first_pixel(u32 k) const {
    if constexpr (same<typename Traits::Scheduler, Interleaved>) return k * u32(g.parts) + part * Traits::block_k;
    else return k;
  }

  // All phases share one map, whose windows start at the lowest of their origins.
  TP_DEVICE int shift(int a) const {
    if constexpr (DIMS == 3) {
      if (a == 2) return window.axes[a].origin - int(g.lower_d);
    }
    return window.axes[a].origin - int(a == 0 ? g.lower_w : g.lower_h);
  }

  TP_DEVICE void load_pixels(void* to, u32 pixel, u32 tap, u32 channel, Mbarrier full) const {
    if (g.pointwise) return load_box(to, g.window_map, full, group * this->channels() + channel, pixel, 0);
    Point<DIMS> corner = window.corner(pixel), reach = window.reach(tap);
    u16 offset[DIMS];
    TP_UNROLL
    for (int a = 0; a < DIMS; ++a) {
      int moved = Base::DATA ? shift(a) : 0;
      corner.at[a] -= moved;
      offset[a] = reach.at[a] + moved;
    }
    load_window(to, g.window_map, full, group * this->channels() + channel, corner.at, pixel, offset);
  }

  template <class A, class B> TP_DEVICE void load(const A& a, const B& b, int k, Mbarrier full) const {
    using Windows = choose<Base::WEIGHT, B, A>;
    constexpr int PANELS = Windows::LINE_BYTES / Windows::PANEL_BYTES, WIDTH = Windows::PANEL_BYTES / 2;
    int first_k = group * u32(g.k);
    if constexpr (Base::WEIGHT) {
      k = first_pixel(k);
      TmaView<>{g.matrix_map, 0, first_k + int(row)}.load(a, k, full);
      TP_UNROLL
      for (int panel = 0; panel < PANELS; ++panel) {
        u32 tap = column + panel * WIDTH, channel = this->padded().take(tap);
        load_pixels(b.base + panel * (B::BYTES / PANELS), k, lesser(tap, window.taps() - 1), channel, full);
      }
    } else {
      u32 tap = k, channel = this->padded().take(tap);
      TmaView<Traits::cluster_m> filter{g.matrix_map, int(Base::DATA ? window.in_filter(tap) : tap),
                                        int(column) + (Base::DATA ? 0 : first_k)};
      if (!keeps_filter) filter.load(b, channel + (Base::DATA ? first_k : 0), full);
      TP_UNROLL
      for (int panel = 0; panel < PANELS; ++panel)
        load_pixels(a.base + panel * (A::BYTES / PANELS), row, tap, channel + panel * WIDTH, full);
    }
  }

  TP_DEVICE void store_box(const void* strip, int down, int across) const {
    if (!Base::DATA || g.phases == 1) return tile::store_box(strip, g.out_map, column + across, row + down, group);
    // The map's pixels are those of phase 0. Another phase lies further along what it takes for their channels.
    u32 pixel = row + down, phase = 0;
    int at[DIMS];
    TP_UNROLL
    for (int a = 0; a < DIMS; ++a) at[a] = window.axes[a].pixels.take(pixel);
    TP_UNROLL
    for (int a = DIMS - 1; a >= 0; --a) phase = phase * window.axes[a].out_size + window.axes[a].first_out;
    store_pixels(strip, g.out_map, phase * u32(g.x_pitch) + group * u32(g.c) + column + across, at, pixel);
  }
};

template <class Traits, class Arguments> struct ConvPlan {
  const Arguments& g;

  TP_DEVICE u32 tiles() const { return g.tiles; }
  TP_DEVICE TmaConvTile<Traits, Arguments> work(u32 index) const {
    u32 part = index;
    if constexpr (same<typename Traits::Scheduler, Interleaved>) index = Divisor(g.tiles, g.by_tiles).take(part);
    auto tile = ConvTile<Traits, Arguments>::at(g, index);
    tile.row = tile.row * Traits::cluster_m + block_id() % Traits::cluster_m * Traits::block_m;
    if constexpr (decltype(tile)::WEIGHT) return {tile, part, false};
    else return {tile, 0, index >= u32(g.filter_kept_from)};
  }
  TP_DEVICE void prefetch_maps() const {
    prefetch_map(g.matrix_map);
    prefetch_map(g.window_map);
    if constexpr (requires { g.out_map; }) prefetch_map(g.out_map);
  }
};

// The grid is (tiles, slices of reduce_rows rows).
template <class Traits> TP_DEVICE void reduce_interleaved(const auto& plan, const auto& g, char* shared) {
  auto output = plan.work(block_id()).output();
  grid_dependency_wait();
  launch_dependents();
  reduce_many<Traits, Traits::reduce_threads>(stream_k_partials<Traits>(output, g, block_id() * u32(g.parts)), g.parts,
                                              shared);
}

template <class Traits, class Arguments> TP_DEVICE void conv_hopper(const Arguments& arguments, char* shared) {
  static_assert(HopperConvInputs<Traits, Arguments>);
  hopper_mainloop<Traits>(ConvPlan<Traits, Arguments>{arguments}, arguments, shared);
}

template <class Traits, class Arguments> TP_DEVICE void conv_hopper_reduce(const Arguments& arguments, char* shared) {
  ConvPlan<Traits, Arguments> plan{arguments};
  if constexpr (same<typename Traits::Scheduler, Interleaved>) reduce_interleaved<Traits>(plan, arguments, shared);
  else reduce_stream_k<Traits>(plan, arguments);
}

}  // namespace tile
