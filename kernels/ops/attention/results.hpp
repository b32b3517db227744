// Where a tile's results go: to the outputs, or to a slot of the workspace if the tile has only a part of the keys.
#pragma once
#include "ops/attention/tile.hpp"

namespace tile {

template <class Traits, class Arguments>
concept AttentionInputs = TileInputs<Traits, Arguments> && requires(Arguments g) {
  typename Traits::Schedule;                    // see schedules.hpp
  Traits::balanced;                             // the device decides which tiles are split
  Traits::latent;                               // the values are the keys' first v_dim elements
  Traits::cluster;                              // blocks of a split that join inside a cluster
  g.out, g.out_batch, g.out_token, g.out_head;  // with its strides
  // A second kernel joins the split. Each slot has slot_rows rows, and merge_blocks blocks of that kernel.
  requires !Traits::merged || requires { g.partial_sums, g.normalisers, g.slots, g.slot_rows, g.merge_blocks; };
  requires !Traits::lse || requires { g.lse; };
  requires !Traits::sinks || requires { g.sinks; };
};

template <class T, int N> TP_DEVICE void write_run(T* address, const Vector<f32, N>& run) {
  *reinterpret_cast<Vector<T, N>*>(address) = narrow<T>(run);
}

// Where a row goes. Its address is worked out even if it does not exist, which saves a branch.
template <class T> struct Line {
  T* address;
  bool exists;
};

// One row of a tile.
template <class Traits, class Arguments> struct AttentionResult {
  const Arguments& a;
  const AttentionTile<Traits>& tile;
  int index;

  TP_DEVICE bool exists() const { return index < tile.rows(a); }

  TP_DEVICE typename Traits::Out* out() const {
    auto row = tile.row(a, index);
    i64 offset = tile.queries.batch * a.out_batch + row.token * a.out_token + row.head * a.out_head;
    return static_cast<typename Traits::Out*>(a.out) + offset;
  }

  // Given the row's stats over all keys, what its sums are multiplied by. The `leader` writes the log-sum-exp.
  TP_DEVICE f32 finish(RowStats stats, bool leader) const {
    auto row = tile.row(a, index);
    f32 factor = tile.SCALED ? tile.v_scale : 1;
    if constexpr (Traits::sinks) {
      f32 sink = static_cast<const f32*>(a.sinks)[row.head] * LOG2_E, row_max = maximum(stats.row_max, sink);
      f32 decay = fast_exp2(stats.row_max - row_max);
      stats = {row_max, stats.row_sum * decay + fast_exp2(sink - row_max)};
      factor *= decay;
    }
    if constexpr (Traits::lse) {
      i64 at = (tile.queries.batch * a.heads + row.head) * a.tokens + row.token;
      if (leader && row.exists) static_cast<f32*>(a.lse)[at] = stats.log2_sum() * LN_2;
    }
    return factor * stats.factor();
  }

  TP_DEVICE i64 slot_row(int part) const { return tile.slot(part) * a.slot_rows + index; }
  TP_DEVICE f32* partial_sums(int part) const {
    return static_cast<f32*>(a.partial_sums) + slot_row(part) * Traits::v_dim;
  }
  TP_DEVICE RowStats& stats(int part) const { return static_cast<RowStats*>(a.normalisers)[slot_row(part)]; }
};

template <class Traits, class Arguments>
TP_DEVICE AttentionResult<Traits, Arguments> result_of(const Arguments& a, const AttentionTile<Traits>& tile, int row) {
  return {a, tile, row};
}

// Row r of a lane's sums, without the columns that pad it to a tile.
template <int Columns, class Sums> TP_DEVICE void write_row(auto* line, const Sums& sums, int r, f32 factor) {
  LaneRows<Sums>::runs(sums, r, factor, [&](int column, const auto& run) {
    if (Columns == Sums::COLUMNS || column < Columns) write_run(line + column, run);
  });
}

// The parts of a split stay unnormalised. stats_of(r) gives those of a lane's row.
template <class Traits, class Sums>
TP_DEVICE void store_part(const auto& a, const AttentionTile<Traits>& tile, const Sums& sums, auto stats_of) {
  using Rows = LaneRows<Sums>;
  TP_UNROLL
  for (int r = 0; r < Rows::COUNT; ++r) {
    RowStats stats = stats_of(r);
    auto result = result_of(a, tile, Rows::row(sums, r));
    if (!result.exists()) continue;
    write_row<Traits::v_dim>(result.partial_sums(tile.part), sums, r, 1);
    if (Rows::origin(sums) == 0) result.stats(tile.part) = stats;
  }
}

// Straight from the registers.
template <class Traits, class Sums>
TP_DEVICE void store_attention(const auto& a, const AttentionTile<Traits>& tile, const Sums& sums, auto stats_of) {
  using Rows = LaneRows<Sums>;
  if constexpr (Traits::merged) {
    if (tile.is_split()) return store_part(a, tile, sums, stats_of);
  }
  TP_UNROLL
  for (int r = 0; r < Rows::COUNT; ++r) {
    auto result = result_of(a, tile, Rows::row(sums, r));
    f32 factor = result.finish(stats_of(r), Rows::origin(sums) == 0);
    if (result.exists()) write_row<Traits::v_dim>(result.out(), sums, r, factor);
  }
}

}  // namespace tile
