// Joins results that each cover some of the keys: of a block's waves, and of the blocks of a split.
// Parts always come in the same order, which makes the result repeatable.
#pragma once
#include "ops/attention/tile.hpp"

namespace tile {

// Width adjacent sums of one row, not yet normalised.
template <int Width> struct Part {
  RowStats stats;
  f32 sums[Width];

  static TP_DEVICE Part of(const RowStats& stats, const Vector<f32, Width>& sums) {
    Part part{stats};
    TP_UNROLL
    for (int j = 0; j < Width; ++j) part.sums[j] = sums[j];
    return part;
  }

  // Of read(0) to read(count - 1). Ahead reads are in flight together.
  template <int Ahead> static TP_DEVICE Part join(int count, auto read) {
    Part whole{{minus_infinity(), 0}, {}};
    for (int first = 0; first < count; first += Ahead) {
      Part parts[Ahead];
      f32 row_max = whole.stats.row_max;
      TP_UNROLL
      for (int i = 0; i < Ahead; ++i) {
        parts[i] = read(lesser(first + i, count - 1));
        row_max = maximum(row_max, parts[i].stats.row_max);
      }
      Part next{{row_max, 0}, {}};
      next.add(whole);
      TP_UNROLL
      for (int i = 0; i < Ahead; ++i)
        if (first + i < count) next.add(parts[i]);
      whole = next;
    }
    return whole;
  }

  TP_DEVICE Vector<f32, Width> times(f32 factor) const {
    Vector<f32, Width> scaled;
    TP_UNROLL
    for (int j = 0; j < Width; ++j) scaled[j] = sums[j] * factor;
    return scaled;
  }

  // To the outputs, once it covers all the keys.
  TP_DEVICE void finish(const auto& result, int column) const {
    write_run(result.out() + column, times(stats.factor()));
    if (column == 0) result.write_lse(stats.log2_sum());
  }

 private:
  TP_DEVICE void add(const Part& other) {
    f32 weight = fast_exp2(other.stats.row_max - stats.row_max);
    stats.row_sum += weight * other.stats.row_sum;
    TP_UNROLL
    for (int j = 0; j < Width; ++j) sums[j] += weight * other.sums[j];
  }
};

// visit(row, column) for this thread's share of the runs of four results in a tile's rows.
template <class Traits, int Columns>
TP_DEVICE void each_quad(const auto& a, const AttentionTile<Traits>& tile, auto visit) {
  u32 rows = tile.rows(a);
  for (u32 run = thread_id(); run < rows * (Columns / 4); run += Traits::threads)
    visit(run / (Columns / 4), run % (Columns / 4) * 4);
}

// Where a block's joined results go: to the outputs, or under a split to the workspace.
template <class Traits> struct BlockSink {
  TP_DEVICE explicit BlockSink(char*) {}

  TP_DEVICE void put(const auto& a, const AttentionTile<Traits>& tile, auto part_at) const {
    each_quad<Traits, Traits::v_dim>(a, tile, [&](int row, int column) {
      Part<4> part = part_at(row, column);
      auto result = result_of(a, tile, tile.row(a, row));
      if constexpr (Traits::merged) {
        write_run(result.partial_sums(tile.part) + column, part.times(1));
        if (column == 0) result.stats(tile.part) = part.stats;
      } else {
        part.finish(result, column);
      }
    });
  }
};

// For waves that hold the same rows, each over its own keys.
template <class Traits, class Sums>
TP_DEVICE void join_waves(const auto& a, const AttentionTile<Traits>& tile, const Sums& sums, const auto& softmax,
                          char* shared, const auto& sink) {
  using Rows = LaneRows<Sums>;
  SharedTile<f32, Traits::warps * Traits::block_m, Traits::v_dim> all{shared};
  auto normalisers = reinterpret_cast<RowStats*>(shared + all.BYTES);
  int first_row = thread_id() / Sums::Atom::LANES * Traits::block_m;
  TP_UNROLL
  for (int r = 0; r < Rows::COUNT; ++r) {
    RowStats stats = softmax.finish(r);
    int row = Rows::row(sums, r);
    if (!tile.row(a, row).exists) continue;
    Rows::runs(sums, r, 1, [&](int column, const auto& run) { all.write(first_row + row, column, run); });
    if (Rows::origin(sums) == 0) normalisers[first_row + row] = stats;
  }
  barrier();
  sink.put(a, tile, [&](int row, int column) {
    return Part<4>::join<Traits::warps>(Traits::warps, [&](int wave) {
      int at = wave * Traits::block_m + row;
      return Part<4>::of(normalisers[at], all.template read<4>(at, column));
    });
  });
}

// The second kernel of a split. A thread takes merge_columns columns of one row.
template <class Traits, class Arguments> TP_DEVICE void attention_merge(const Arguments& a, char*) {
  constexpr int WIDTH = Traits::merge_columns, PER_ROW = Traits::v_dim / WIDTH;
  u32 index = block_id() * Traits::merge_threads + thread_id(), row = index / PER_ROW, column = index % PER_ROW * WIDTH;
  int token = row / u32(a.heads), batch = token / u32(a.tokens);
  AttentionResult<Traits, Arguments> result{a, batch, int(token - batch * a.tokens), int(row - token * a.heads)};
  grid_dependency_wait();
  if (row >= a.rows) return;
  if constexpr (Traits::varlen) {
    auto starts = static_cast<const i32*>(a.q_starts);
    if (result.token < starts[0] || result.token >= starts[a.batch]) return;
  }
  auto read = [&](int part) {
    return Part<WIDTH>::of(result.stats(part),
                           *reinterpret_cast<const Vector<f32, WIDTH>*>(result.partial_sums(part) + column));
  };
  Part<WIDTH>::template join<16>(a.split_k, read).finish(result, column);
}

}  // namespace tile
