// One tile of attention: which queries and keys it has, and what becomes of their scores.
// Its rows are `pack` query heads that share their keys, token after token, so even one token fills several rows.
#pragma once
#include "arch/fetch.hpp"
#include "arch/tanh.hpp"
#include "ops/attention/mask.hpp"
#include "schedulers/order.hpp"

namespace tile {

template <class Traits, class Arguments>
concept TileInputs = MaskInputs<Traits, Arguments> && requires(Arguments g) {
  typename Traits::Q;  // as they are stored
  typename Traits::KV;
  typename Traits::Out;
  Traits::head_dim, Traits::v_dim;
  Traits::head_tile, Traits::v_tile;  // those, padded with zeros to what a kernel multiplies
  Traits::block_m, Traits::block_k;   // a tile's rows, and the keys of a step
  Traits::stages, Traits::warps, Traits::lanes, Traits::shared_bytes;
  Traits::helper_threads;  // in a block of the small kernels that run before or after the main one
  g.batch, g.seq_q, g.seq_kv, g.heads;
  g.group, g.by_group;  // query heads that share a head of K and V. Each by_ argument is a reciprocal, for `divide`
  g.tokens;             // along Q's token axis
  g.before, g.after;    // keys that a query sees on each side of its own position
  g.log2_scale;         // the softmax's scale, or the cap, for exponentials in base 2
  g.pack, g.pack_reciprocal, g.packs, g.by_packs;        // heads in a tile, 2^16 over that, and tiles across the heads
  g.tile_tokens, g.query_tiles;                          // tokens in a tile, and tiles along a sequence
  g.key_alignment;                                       // a tile's first key is a multiple of this
  requires !Traits::varlen || requires { g.q_starts; };  // and kv_starts, unless the keys are cached
  requires !Traits::cached || requires { g.kv_lengths; };
  requires !Traits::paged || requires { g.page_table, g.table_ld, g.page_size, g.by_page; };
  requires !Traits::capped || requires { g.tanh_scale; };  // the softmax's scale over the cap
  requires !Traits::alibi || requires { g.slopes; };
  // 8-bit operands have a scale for each KV head, or one for all if scale_head is 0.
  requires sizeof(typename Traits::Q) > 1 || requires { g.q_scale; };
  requires sizeof(typename Traits::KV) > 1 || requires { g.k_scale, g.v_scale, g.scale_head; };
};

constexpr f32 LN_2 = 0.693147181f, LOG2_E = 1.44269504f;

// Where a sequence lies: a row of a dense batch, or a stretch of the only row of a packed one.
struct Sequence {
  int batch, start, length;

  static TP_DEVICE Sequence packed(const void* starts, int index) {
    const i32* start = static_cast<const i32*>(starts) + index;
    return {0, start[0], start[1] - start[0]};
  }
};

// A schedule makes one by calling `of_sequence`, `place`, `find_keys` and perhaps `keep_steps`.
template <class Traits> struct AttentionTile {
  static constexpr bool SCALED = sizeof(typename Traits::KV) == 1;

  Sequence queries, keys;
  int head, kv_head, token;  // of the first row
  int first_key, end_key, steps;
  int part, parts;              // of the keys, if they are split
  int first_slot, second_slot;  // of the parts' results in the workspace. Later parts follow the second
  f32 qk_scale, v_scale;
  Stretch common;  // the keys that a mask tensor lets all rows see

  static TP_DEVICE AttentionTile of_sequence(const auto& a, int sequence) {
    AttentionTile tile{{sequence, 0, int(a.seq_q)}, {sequence, 0, int(a.seq_kv)}};
    if constexpr (Traits::varlen) tile.queries = Sequence::packed(a.q_starts, sequence);
    if constexpr (Traits::cached) tile.keys.length = static_cast<const i32*>(a.kv_lengths)[sequence];
    else if constexpr (Traits::varlen) tile.keys = Sequence::packed(a.kv_starts, sequence);
    tile.keys.length = lesser<int>(tile.keys.length, a.seq_kv);
    return tile;
  }

  TP_DEVICE void place(const auto& a, int pack, int query_tile) {
    head = pack * int(a.pack);
    kv_head = divide(head, a.by_group);
    token = query_tile * int(a.tile_tokens);
    if constexpr (SCALED) {
      auto scale = [&](const void* scales) { return static_cast<const f32*>(scales)[kv_head * int(a.scale_head)]; };
      qk_scale = scale(a.k_scale);
      v_scale = scale(a.v_scale);
      if constexpr (sizeof(typename Traits::Q) == 1) qk_scale *= scale(a.q_scale);
    }
  }

  // Those that `tokens` tokens see, from the tile's first on. With a mask tensor, a whole wave must call this.
  TP_DEVICE void find_keys(const auto& a, int tokens) {
    int first = first_visible(a, token), end = end_visible(a, lesser(token + tokens, queries.length) - 1);
    if constexpr (Traits::masked) {
      Stretch any = survey_mask(a);
      first = greater(first, any.first);
      end = lesser(end, any.end);
    }
    end_key = greater(end, 0);
    first_key = first < end ? first & -int(a.key_alignment) : end_key;
    steps = ceil_div<u32>(end_key - first_key, Traits::block_k);
  }

  TP_DEVICE void keep_steps(int from, int to) {
    steps = to - from;
    first_key += from * Traits::block_k;
    end_key = lesser(first_key + steps * Traits::block_k, end_key);
  }

  // The grid is sized for the longest sequence.
  TP_DEVICE bool exists() const { return token < queries.length; }
  TP_DEVICE bool is_split() const { return Traits::merged && (!Traits::balanced || parts > 1); }
  TP_DEVICE int slot(int part) const { return part == 0 ? first_slot : second_slot + part - 1; }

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

  // What the softmax multiplies a score by, once `adjust` is done with it.
  TP_DEVICE f32 log2_scale(const auto& a) const {
    return f32(a.log2_scale) * (SCALED && !Traits::capped ? qk_scale : 1);
  }

  // The keys that all rows see, which need no mask.
  struct Unmasked {
    int first, end;
  };
  TP_DEVICE Unmasked unmasked(const auto& a) const {
    Unmasked clear{first_visible(a, token + int(a.tile_tokens) - 1), lesser(end_visible(a, token), end_key)};
    if constexpr (Traits::masked) return {greater(clear.first, common.first), lesser(clear.end, common.end)};
    else return clear;
  }

  // Caps, biases and masks the products of a step that starts at `key`.
  template <class Scores> TP_DEVICE void adjust(const auto& a, Scores& scores, int key, Unmasked clear) const {
    using Rows = LaneRows<Scores>;
    // change(row) gives what to do with each of that row's scores.
    auto each_row = [&](auto change) {
      TP_UNROLL
      for (int r = 0; r < Rows::COUNT; ++r) Rows::map(scores, r, change(Rows::row(scores, r)));
    };
    int origin = key + Rows::origin(scores);
    if constexpr (Traits::capped) {
      f32 scale = f32(a.tanh_scale) * (SCALED ? qk_scale : 1);
      each_row([&](int) { return [=](f32 score, int) { return fast_tanh(score * scale); }; });
    }
    if constexpr (Traits::alibi) {
      each_row([&](int index) {
        f32 slope = static_cast<const f32*>(a.slopes)[row(a, index).head] * per_bias(a);
        f32 ahead = origin - position(token + tokens_above(a, index));
        return [=](f32 score, int column) { return score - slope * maximum(ahead + column, -(ahead + column)); };
      });
    }
    if constexpr (Traits::masked) {
      if (common.irregular) each_row([&](int index) { return mask_elements(a, index, origin); });
    }
    if (key < clear.first) {
      each_row([&](int index) {
        int edge = first_visible(a, token + tokens_above(a, index));
        if constexpr (Traits::masked) edge = greater(edge, stretch(a, index).first);
        return [edge = edge - origin](f32 score, int column) { return column < edge ? minus_infinity() : score; };
      });
    }
    if (key + Traits::block_k > clear.end) {
      each_row([&](int index) {
        int edge = lesser(end_visible(a, token + tokens_above(a, index)), end_key);
        if constexpr (Traits::masked) edge = lesser(edge, stretch(a, index).end);
        return [edge = edge - origin](f32 score, int column) { return column >= edge ? minus_infinity() : score; };
      });
    }
  }

 private:
  // Biases are added before the scale is applied, which spares every other score a multiplication.
  TP_DEVICE f32 per_bias(const auto& a) const { return LOG2_E * fast_reciprocal(log2_scale(a)); }

  // Rows past the last repeat it.
  TP_DEVICE i64 mask_row(const auto& a, int index) const {
    Row own = row(a, lesser(index, rows(a) - 1));
    return queries.batch * a.mask_batch + own.head * a.mask_head + own.token * a.mask_token;
  }
  TP_DEVICE const Stretch& stretch(const auto& a, int index) const {
    return static_cast<const Stretch*>(a.stretches)[mask_row(a, index)];
  }

  // Sets `common`, and returns the keys that any row sees.
  TP_DEVICE Stretch survey_mask(const auto& a) {
    Stretch any = Stretch::nothing(), reversed{0x7fffffff, 0};
    for (int index = thread_id() % Traits::lanes; index < rows(a); index += Traits::lanes) {
      Stretch own = stretch(a, index);
      any = Stretch::hull(any, own);
      reversed = Stretch::hull(reversed, {own.end, own.first});
    }
    auto hull = [](Stretch x, Stretch y) { return Stretch::hull(x, y); };
    any = wave_reduce<Traits::lanes>(any, hull);
    reversed = wave_reduce<Traits::lanes>(reversed, hull);
    common = {reversed.end, reversed.first, any.irregular};
    return any;
  }

  TP_DEVICE auto mask_elements(const auto& a, int index, int origin) const {
    auto elements = static_cast<const typename Traits::Mask*>(a.mask) + mask_row(a, index) * a.mask_ld + origin;
    // The floor keeps a finite bias finite, as it is in PyTorch, through both scalings.
    f32 factor = per_bias(a), floor = -1e37f * lesser(factor, 1.f);
    return [=, columns = end_key - origin](f32 score, int column) {
      f32 element = to_float(column < columns ? elements[column] : typename Traits::Mask{});
      if constexpr (!Traits::additive) return element == 0 ? minus_infinity() : score;
      else return score + (element * factor < floor && element != minus_infinity() ? floor : element * factor);
    };
  }
};

}  // namespace tile
