// Joins results that each cover some of the keys: of a block's waves, and of the blocks of a split.
// Parts always come in the same order, which makes the result repeatable.
#pragma once
#include "ops/attention/results.hpp"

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

  // Finite, so that two empty parts can be joined.
  static TP_DEVICE Part empty() { return {{-3e38f, 0}, {}}; }

  // Of read(0) to read(count - 1). Ahead reads are in flight together.
  template <int Ahead> static TP_DEVICE Part join(int count, auto read) {
    Part whole = empty();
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

  // With the part of the lane whose number differs by `mask`.
  TP_DEVICE Part join_lane(int mask) const {
    Part other{{shuffle_xor(stats.row_max, mask), shuffle_xor(stats.row_sum, mask)}};
    TP_UNROLL
    for (int j = 0; j < Width; ++j) other.sums[j] = shuffle_xor(sums[j], mask);
    return join<2>(2, [&](int which) { return which ? other : *this; });
  }

  TP_DEVICE Vector<f32, Width> times(f32 factor) const {
    Vector<f32, Width> scaled;
    TP_UNROLL
    for (int j = 0; j < Width; ++j) scaled[j] = sums[j] * factor;
    return scaled;
  }

  // To the outputs, once it covers all the keys.
  TP_DEVICE void finish(const auto& result, int column) const {
    write_run(result.out() + column, times(result.finish(stats, column == 0)));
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
  for (u32 run = thread_id(); run < rows * (Columns / 4); run += Traits::warps * Traits::lanes)
    visit(run / (Columns / 4), run % (Columns / 4) * 4);
}

// Where a block's joined results go: to the outputs, or under a split to the workspace.
template <class Traits> struct BlockSink {
  TP_DEVICE explicit BlockSink(char*) {}

  TP_DEVICE void put(const auto& a, const AttentionTile<Traits>& tile, auto part_at) const {
    each_quad<Traits, Traits::v_dim>(a, tile, [&](int row, int column) {
      Part<4> part = part_at(row, column);
      auto result = result_of(a, tile, row);
      if (!tile.is_split()) return part.finish(result, column);
      if constexpr (Traits::merged) {
        write_run(result.partial_sums(tile.part) + column, part.times(1));
        if (column == 0) result.stats(tile.part) = part.stats;
      }
    });
  }
};

// For waves that hold the same rows, each over its own keys. `meet` is a barrier among them.
template <class Traits, class Sums>
TP_DEVICE void join_waves(const auto& a, const AttentionTile<Traits>& tile, const Sums& sums, const auto& softmax,
                          char* shared, const auto& sink, auto meet) {
  using Rows = LaneRows<Sums>;
  SharedTile<f32, Traits::warps * Traits::block_m, Sums::COLUMNS> all{shared};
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
  meet();
  sink.put(a, tile, [&](int row, int column) {
    return Part<4>::join<Traits::warps>(Traits::warps, [&](int wave) {
      int at = wave * Traits::block_m + row;
      return Part<4>::of(normalisers[at], all.template read<4>(at, column));
    });
  });
}

// A block's share of a tile's results, joined over all its parts. A thread has Ahead runs of Width sums in flight.
template <class Traits, u32 Width, u32 Ahead>
TP_DEVICE void merge_runs(const auto& a, const AttentionTile<Traits>& tile, u32 block) {
  constexpr u32 LANES = Traits::lanes, PER_ROW = Traits::v_dim / Width;
  // With many parts, several lanes of a wave share a run of results.
  u32 ways = 1, runs_a_wave = LANES;
  while (Width == 4 && ways * Ahead < tile.parts && runs_a_wave > 2) ways *= 2, runs_a_wave /= 2;
  u32 lane = thread_id() % LANES, way = lane / runs_a_wave, own_parts = (tile.parts - way + ways - 1) / ways;
  u32 runs = tile.rows(a) * PER_ROW, blocks = tile.parts * u32(a.merge_blocks);
  u32 wave = thread_id() / LANES * blocks + tile.part * u32(a.merge_blocks) + block;
  for (u32 first = wave * runs_a_wave; first < runs; first += Traits::helper_threads / LANES * blocks * runs_a_wave) {
    u32 run = first + lane % runs_a_wave, kept = lesser(run, runs - 1), column = kept % PER_ROW * Width;
    auto result = result_of(a, tile, kept / PER_ROW);
    auto whole = Part<Width>::template join<Ahead>(own_parts, [&](int index) {
      int part = index * ways + way;
      auto sums = reinterpret_cast<const Vector<f32, Width>*>(result.partial_sums(part) + column);
      return Part<Width>::of(result.stats(part), *sums);
    });
    for (u32 mask = runs_a_wave; mask < LANES; mask *= 2) whole = whole.join_lane(mask);
    if (way == 0 && run < runs) whole.finish(result, column);
  }
}

// The second kernel of a split. Each part of a tile has a few blocks here, so every block has as much to read, however
// finely its tile was split.
template <class Traits, class Arguments> TP_DEVICE void attention_merge(const Arguments& a, char*) {
  u32 slot = block_id() / u32(a.merge_blocks), block = block_id() - slot * u32(a.merge_blocks);
  AttentionTile<Traits> tile = Traits::Schedule::await_slot(a, slot);
  if (!tile.exists()) return;
  if constexpr (Traits::v_dim % 16 == 0 && Traits::lanes > 1) {
    if (tile.parts <= 2) return merge_runs<Traits, 16, 2>(a, tile, block);
    if (tile.parts <= 4) return merge_runs<Traits, 8, 4>(a, tile, block);
  }
  merge_runs<Traits, 4, 8>(a, tile, block);
}

}  // namespace tile
