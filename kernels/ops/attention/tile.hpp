// One tile of attention: which queries and keys it has, their mask, and where its results go.
// Its rows are `pack` query heads that share their keys, token after token, so even one token fills several rows.
#pragma once
#include "arch/fetch.hpp"
#include "compute/softmax.hpp"
#include "schedulers/order.hpp"

namespace tile {

template <class Traits, class Arguments>
concept AttentionInputs = OrderArguments<Arguments> && requires(Arguments g) {
  typename Traits::T;
  Traits::head_dim, Traits::v_dim;
  Traits::block_m, Traits::block_k;  // a tile's rows, and the keys of a step
  Traits::stages, Traits::warps, Traits::shared_bytes;
  Traits::cluster;                               // blocks of a split that join inside a cluster
  Traits::merge_threads, Traits::merge_columns;  // of the second kernel's block, and of one of its threads
  g.batch, g.seq_q, g.seq_kv, g.heads;
  g.group, g.by_group;  // query heads that share a head of K and V. Each by_ argument is a reciprocal, for `divide`
  g.tokens, g.rows;     // along Q's token axis, and the rows of the whole output
  g.before, g.after;    // keys that a query sees on each side of its own position
  g.log2_scale;         // the softmax's scale, for exponentials in base 2
  g.out, g.out_batch, g.out_token, g.out_head;  // with its strides
  g.pack, g.pack_reciprocal, g.by_packs;        // heads in a tile, 2^16 over that, and tiles across the heads
  g.tile_tokens, g.query_tiles;                 // tokens in a tile, and tiles along a sequence
  g.zigzag;                                     // every other band of heads runs backwards
  g.key_alignment;                              // a tile's first key is a multiple of this
  g.split_k, g.by_parts;
  requires !Traits::merged || requires { g.partial_sums, g.normalisers; };  // a second kernel joins the split
  requires !Traits::varlen || requires { g.q_starts; };                     // and kv_starts, unless the keys are cached
  requires !Traits::cached || requires { g.kv_lengths; };
  requires !Traits::paged || requires { g.page_table, g.pages, g.page_size, g.by_page; };
  requires !Traits::lse || requires { g.lse; };
};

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
  // With `zigzag` every other band runs backwards, so that neighbouring tiles always have much the same length.
  static TP_DEVICE AttentionTile find(const auto& a, u32 index) {
    AttentionTile tile;
    Place place = fast_grouped_order(index / Traits::cluster, a);
    bool backwards = divide(place.down, a.by_height) & a.zigzag;
    u32 rest = divide(place.down, a.by_packs);
    int sequence = Traits::merged ? divide(rest, a.by_parts) : rest;
    tile.part = Traits::merged ? rest - sequence * u32(a.split_k) : index % Traits::cluster;
    tile.head = place.down * u32(a.pack) - rest * u32(a.heads);
    tile.kv_head = divide(tile.head, a.by_group);

    // Otherwise the first keys would wait for the length and then for the table, both from memory.
    if constexpr (Traits::paged && platform() == Platform::cuda) {
      if (u32 page = thread_id() % 128 * 32; page < u32(a.pages))
        prefetch_line(static_cast<const i32*>(a.page_table) + sequence * a.pages + page);
    }
    tile.queries = {sequence, 0, int(a.seq_q)};
    tile.keys = {sequence, 0, int(a.seq_kv)};
    if constexpr (Traits::varlen) tile.queries = Sequence::packed(a.q_starts, sequence);
    if constexpr (Traits::cached) tile.keys.length = static_cast<const i32*>(a.kv_lengths)[sequence];
    else if constexpr (Traits::varlen) tile.keys = Sequence::packed(a.kv_starts, sequence);
    tile.keys.length = lesser<int>(tile.keys.length, a.seq_kv);
    tile.token = (backwards ? place.across : u32(a.query_tiles) - 1 - place.across) * u32(a.tile_tokens);

    int last_token = lesser<int>(tile.token + a.tile_tokens, tile.queries.length) - 1;
    int first = tile.first_visible(a, tile.token) & -int(a.key_alignment), end = tile.end_visible(a, last_token);
    u32 all = ceil_div<u32>(greater(end - first, 0), Traits::block_k), skipped = 0;
    tile.steps = all;
    if constexpr (Traits::merged || Traits::cluster > 1) {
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
  TP_DEVICE int end_visible(const auto& a, int query) const {
    return lesser(position(query) + int(a.after) + 1, keys.length);
  }

  // row / pack, exactly, for the few hundred rows of a tile.
  static TP_DEVICE int tokens_above(const auto& a, int row) { return row * u32(a.pack_reciprocal) >> 16; }

  TP_DEVICE int rows(const auto& a) const { return lesser<int>(a.tile_tokens, queries.length - token) * int(a.pack); }

  struct Row {
    int token, head;  // the token counts from the start of the tensor's row
    bool exists;
  };
  TP_DEVICE Row row(const auto& a, int index) const {
    int above = tokens_above(a, index);
    return {queries.start + token + above, head + index - above * int(a.pack), index < rows(a)};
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
      TP_UNROLL
      for (int r = 0; r < Rows::COUNT; ++r) {
        int edge = edge_of(token + tokens_above(a, Rows::row(scores, r))) - key - Rows::origin(scores);
        Rows::map(scores, r, [&](f32 score, int column) { return hidden(column, edge) ? minus_infinity() : score; });
      }
    };
    if (key < clear.first)
      hide([&](int query) { return first_visible(a, query); }, [](int column, int edge) { return column < edge; });
    if (key + Traits::block_k > clear.end) {
      hide([&](int query) { return lesser(end_visible(a, query), end_key); },
           [](int column, int edge) { return column >= edge; });
    }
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
  TP_DEVICE RowStats& stats(int part) const { return static_cast<RowStats*>(a.normalisers)[slot(part)]; }
};

template <class Traits, class Arguments>
TP_DEVICE AttentionResult<Traits, Arguments> result_of(const Arguments& a, const AttentionTile<Traits>& tile,
                                                       const auto& row) {
  return {a, tile.queries.batch, row.token, row.head};
}

template <class T, int N> TP_DEVICE void write_run(T* address, const Vector<f32, N>& run) {
  *reinterpret_cast<Vector<T, N>*>(address) = narrow<T>(run);
}

// Straight from the registers. The parts of a split stay unnormalised.
template <class Traits, class Sums>
TP_DEVICE void store_attention(const auto& a, const AttentionTile<Traits>& tile, const Sums& sums,
                               const auto& softmax) {
  using Rows = LaneRows<Sums>;
  TP_UNROLL
  for (int r = 0; r < Rows::COUNT; ++r) {
    RowStats stats = softmax.finish(r);
    auto row = tile.row(a, Rows::row(sums, r));
    if (!row.exists) continue;
    auto result = result_of(a, tile, row);
    if constexpr (Traits::merged) {
      f32* line = result.partial_sums(tile.part);
      Rows::runs(sums, r, 1, [&](int column, const auto& run) { write_run(line + column, run); });
      if (Rows::origin(sums) == 0) result.stats(tile.part) = stats;
    } else {
      auto* line = result.out();
      Rows::runs(sums, r, stats.factor(), [&](int column, const auto& run) { write_run(line + column, run); });
      if (Rows::origin(sums) == 0) result.write_lse(stats.log2_sum());
    }
  }
}

}  // namespace tile
