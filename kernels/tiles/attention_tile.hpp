// One tile of attention: which queries and keys it has, their mask, and where its results go.
// Its rows are `pack` query heads that share their keys, token after token, so even one token fills several rows.
#pragma once
#include "schedulers.hpp"
#include "softmax.hpp"

namespace tile {

constexpr f32 LN_2 = 0.693147181f;

// Where a sequence lies: a row of a dense batch, or a stretch of the only row of a packed one.
struct Sequence {
  int batch, start, length;

  static TP_DEVICE Sequence packed(const void* starts, int index) {
    const i32* start = static_cast<const i32*>(starts) + index;
    return {0, start[0], start[1] - start[0]};
  }
};

template <class Traits> struct AttentionTile {
  Sequence queries, keys;
  int head, kv_head, token;  // of the first row
  int part;                  // of the keys, if they are split
  int first_key, end_key, steps;

  // Under a causal mask the last queries have the most keys, so they go first. A band of heads shares the cache.
  static TP_DEVICE AttentionTile find(const auto& a, u32 index) {
    AttentionTile tile;
    Place place = planned_order(index, a);
    u32 rest = divide(place.down, a.by_packs);
    int sequence = Traits::split ? divide(rest, a.by_parts) : rest;
    tile.part = Traits::split ? rest - sequence * u32(a.split_k) : 0;
    tile.head = place.down * u32(a.pack) - rest * u32(a.heads);
    tile.kv_head = divide(tile.head, a.by_group);

    tile.queries = {sequence, 0, int(a.seq_q)}, tile.keys = {sequence, 0, int(a.seq_kv)};
    if constexpr (Traits::varlen) tile.queries = Sequence::packed(a.q_starts, sequence);
    if constexpr (Traits::cached) tile.keys.length = static_cast<const i32*>(a.kv_lengths)[sequence];
    else if constexpr (Traits::varlen) tile.keys = Sequence::packed(a.kv_starts, sequence);
    tile.keys.length = lesser<int>(tile.keys.length, a.seq_kv);
    tile.token = (a.query_tiles - 1 - place.across) * a.tile_tokens;

    int last_token = lesser<int>(tile.token + a.tile_tokens, tile.queries.length) - 1;
    int first = tile.first_visible(a, tile.token) & -int(a.key_alignment), end = tile.end_visible(a, last_token);
    u32 all = ceil_div<u32>(greater(end - first, 0), Traits::block_k), skipped = 0;
    tile.steps = all;
    if constexpr (Traits::split) {
      skipped = divide(all * tile.part, a.by_parts);
      tile.steps = divide(all * (tile.part + 1), a.by_parts) - skipped;
    }
    tile.first_key = tile.steps ? first + skipped * Traits::block_k : 0;
    tile.end_key = lesser<int>(tile.first_key + tile.steps * Traits::block_k, greater(end, 0));
    return tile;
  }

  // The grid is sized for the longest sequence.
  TP_DEVICE bool exists() const { return token < queries.length; }

  TP_DEVICE int position(int query) const { return query + keys.length - queries.length; }
  TP_DEVICE int first_visible(const auto& a, int query) const { return greater(position(query) - int(a.before), 0); }
  TP_DEVICE int end_visible(const auto& a, int query) const { return lesser(position(query) + int(a.after) + 1, keys.length); }

  // row / pack, exactly, for the few hundred rows of a tile.
  static TP_DEVICE int tokens_above(const auto& a, int row) { return row * u32(a.pack_reciprocal) >> 16; }

  struct Row {
    int token, head;  // the token counts from the start of the tensor's row
    bool exists;
  };
  TP_DEVICE Row row(const auto& a, int index) const {
    int above = tokens_above(a, index);
    return {queries.start + token + above, head + index - above * int(a.pack),
            above < int(a.tile_tokens) && token + above < queries.length};
  }

  // The keys that all rows see, which need no mask.
  struct Unmasked {
    int first, end;
  };
  TP_DEVICE Unmasked unmasked(const auto& a) const {
    return {first_visible(a, token + int(a.tile_tokens) - 1), lesser(end_visible(a, token), end_key)};
  }

  template <class Scores> TP_DEVICE void mask(const auto& a, Scores& scores, int key, Unmasked clear) const {
    using Rows = LaneRows<Scores>;
    auto hide = [&](auto edge_of, auto hidden) {
      TP_UNROLL for (int r = 0; r < Rows::COUNT; ++r) {
        int edge = edge_of(token + tokens_above(a, Rows::row(scores, r))) - key - Rows::origin(scores);
        Rows::map(scores, r, [&](f32 score, int column) { return hidden(column, edge) ? minus_infinity() : score; });
      }
    };
    if (key < clear.first)
      hide([&](int query) { return first_visible(a, query); }, [](int column, int edge) { return column < edge; });
    if (key + Traits::block_k > clear.end)
      hide([&](int query) { return lesser(end_visible(a, query), end_key); }, [](int column, int edge) { return column >= edge; });
  }
};

// One query head of one token, in the outputs and in the workspace of a split.
template <class Traits, class Arguments> struct AttentionResult {
  const Arguments& a;
  int batch, token, head;

  TP_DEVICE typename Traits::T* out() const {
    return static_cast<typename Traits::T*>(a.out) + batch * a.out_batch + token * a.out_token + head * a.out_head;
  }
  TP_DEVICE void write_lse(f32 log2_sum) const {
    if constexpr (Traits::lse) static_cast<f32*>(a.lse)[(batch * a.heads + head) * a.tokens + token] = log2_sum * LN_2;
  }

  TP_DEVICE i64 slot(int part) const { return ((batch * a.tokens + token) * a.heads + head) * a.split_k + part; }
  TP_DEVICE f32* partial_sums(int part) const { return static_cast<f32*>(a.partial_sums) + slot(part) * Traits::v_dim; }
  TP_DEVICE Normaliser& normaliser(int part) const { return static_cast<Normaliser*>(a.normalisers)[slot(part)]; }
};

template <class Traits, class Arguments>
TP_DEVICE AttentionResult<Traits, Arguments> result_of(const Arguments& a, const AttentionTile<Traits>& tile, const auto& row) {
  return {a, tile.queries.batch, row.token, row.head};
}

template <class T, int N> TP_DEVICE void write_run(T* address, const Vector<f32, N>& run) {
  *reinterpret_cast<Vector<T, N>*>(address) = narrow<T>(run);
}

// Straight from the registers. The parts of a split stay unnormalised.
template <class Traits, class Sums>
TP_DEVICE void store_attention(const auto& a, const AttentionTile<Traits>& tile, const Sums& sums, const auto& softmax) {
  using Rows = LaneRows<Sums>;
  TP_UNROLL for (int r = 0; r < Rows::COUNT; ++r) {
    Normaliser normaliser = softmax.finish(r);
    auto row = tile.row(a, Rows::row(sums, r));
    if (!row.exists) continue;
    auto result = result_of(a, tile, row);
    if constexpr (Traits::split) {
      f32* line = result.partial_sums(tile.part);
      Rows::runs(sums, r, 1, [&](int column, const auto& run) { write_run(line + column, run); });
      if (Rows::origin(sums) == 0) result.normaliser(tile.part) = normaliser;
    } else {
      auto* line = result.out();
      Rows::runs(sums, r, normaliser.factor(), [&](int column, const auto& run) { write_run(line + column, run); });
      if (Rows::origin(sums) == 0) result.write_lse(normaliser.log2_sum());
    }
  }
}

// Joins the parts of a split, always in the same order. A thread takes merge_columns columns of one row.
template <class Traits, class Arguments> TP_DEVICE void attention_merge(const Arguments& a, char*) {
  constexpr int WIDTH = Traits::merge_columns, PER_ROW = Traits::v_dim / WIDTH;
  constexpr int AHEAD = 16;  // parts whose loads are in flight together
  u32 index = block_id() * Traits::merge_threads + thread_id(), row = index / PER_ROW, column = index % PER_ROW * WIDTH;
  int token = row / u32(a.heads), batch = token / u32(a.tokens);
  AttentionResult<Traits, Arguments> result{a, batch, int(token - batch * a.tokens), int(row - token * a.heads)};
  admit_next_kernel();
  await_previous_kernel();
  if (row >= a.rows) return;
  if constexpr (Traits::varlen) {
    auto starts = static_cast<const i32*>(a.q_starts);
    if (result.token < starts[0] || result.token >= starts[a.batch]) return;
  }

  Normaliser whole{minus_infinity(), 0};
  Vector<f32, WIDTH> sums{};
  for (int first = 0; first < a.split_k; first += AHEAD) {
    Normaliser parts[AHEAD];
    Vector<f32, WIDTH> partial[AHEAD];
    f32 peak = whole.peak;
    TP_UNROLL for (int i = 0; i < AHEAD; ++i) {
      int part = lesser<int>(first + i, a.split_k - 1);
      parts[i] = result.normaliser(part);
      partial[i] = *reinterpret_cast<const Vector<f32, WIDTH>*>(result.partial_sums(part) + column);
      peak = maximum(peak, parts[i].peak);
    }
    f32 decay = fast_exp2(whole.peak - peak);
    whole = {peak, whole.total * decay};
    TP_UNROLL for (int j = 0; j < WIDTH; ++j) sums[j] *= decay;
    TP_UNROLL for (int i = 0; i < AHEAD; ++i) {
      f32 weight = first + i < a.split_k ? fast_exp2(parts[i].peak - peak) : 0;
      whole.total += weight * parts[i].total;
      TP_UNROLL for (int j = 0; j < WIDTH; ++j) sums[j] += weight * partial[i][j];
    }
  }
  TP_UNROLL for (int j = 0; j < WIDTH; ++j) sums[j] *= whole.factor();
  write_run(result.out() + column, sums);
  if (column == 0) result.write_lse(whole.log2_sum());
}

}  // namespace tile
