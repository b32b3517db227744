// Normalises and rotates Q and K, and writes K and V into a paged cache. A row is one head of a token: those of Q, then
// those of K, then those of V.
#pragma once
#include "schedulers/rows.hpp"

namespace tile {

template <class Traits, class Arguments>
concept KvWriteInputs = requires(Arguments g) {
  typename Traits::Stored;  // in the cache
  Traits::sharers;          // threads that share a row
  Traits::plus_one;         // the norm scales by 1 + weight
  Traits::pairs;            // neighbours turn together, and not the two halves
  g.q, g.k, g.v, g.q_token, g.k_token, g.v_token, g.out;
  g.rows, g.heads, g.key_heads, g.by_token_rows, g.head_dim;
  g.slots;  // of each token in the cache, or negative to leave it out
  g.k_cache, g.v_cache, g.page_size, g.cache_page, g.cache_token, g.cache_head;
  g.turned;  // the first elements of a head
  requires !Traits::rotates || requires { g.positions, g.cos_sin; };
  requires !Traits::normalises || requires { g.q_weight, g.k_weight, g.eps; };
  requires sizeof(typename Traits::Stored) > 1 || requires { g.k_scale, g.v_scale; };
};

template <class Traits, class Arguments> TP_DEVICE void kv_write(const Arguments& g, char* shared) {
  static_assert(KvWriteInputs<Traits, Arguments>);
  using T = typename Traits::T;
  using Stored = typename Traits::Stored;
  constexpr int WIDTH = Traits::width;
  BlockRow<Traits, Traits::sharers> row(g.head_dim, shared);
  // Rows past the last repeat it, since a whole wave takes part in the reduction.
  u32 index = lesser<i64>(row.index, g.rows - 1), token = divide(index, g.by_token_rows);
  int head = index - token * u32(g.heads + 2 * g.key_heads);
  bool is_q = head < g.heads, is_v = head >= g.heads + g.key_heads;
  head -= is_q ? 0 : is_v ? g.heads + g.key_heads : g.heads;
  const T* x = static_cast<const T*>(is_q ? g.q : is_v ? g.v : g.k);
  x += token * (is_q ? g.q_token : is_v ? g.v_token : g.k_token) + head * g.head_dim;
  i64 slot = static_cast<const i64*>(g.slots)[token];
  const T* cos = nullptr;
  if constexpr (Traits::rotates)
    cos = static_cast<const T*>(g.cos_sin) + static_cast<const i64*>(g.positions)[token] * g.turned;

  f32 factor = 1;
  if constexpr (Traits::normalises) {
    f32 squares = 0;
    row.sweep([&](auto share) {
      if (share.first < g.head_dim) squares += reduce(Sum{}, map([](f32 x) { return x * x; }, load(x, share)));
    });
    factor = fast_exp2(-0.5f * fast_log2(row.reduce(Sum{}, squares) / f32(g.head_dim) + f32(g.eps)));
  }
  auto normalised = [&](i64 column) {
    Share<WIDTH> share{column};
    auto values = map([](f32 x) { return x; }, load(x, share));
    if constexpr (Traits::normalises) {
      auto weights = load(static_cast<const T*>(is_q ? g.q_weight : g.k_weight), share);
      if (!is_v) values = map([&](f32 x, f32 w) { return x * factor * (w + Traits::plus_one); }, values, weights);
    }
    return values;
  };
  auto turned = [&](i64 column) {
    auto own = normalised(column);
    i64 half = g.turned / 2;
    if (!Traits::rotates || is_v || column >= g.turned) return own;
    if constexpr (Traits::pairs) {
      Share<WIDTH / 2> angles{column / 2};
      auto cosines = load(cos, angles), sines = load(cos + half, angles);
      TP_UNROLL
      for (int i = 0; i < WIDTH / 2; ++i) {
        f32 c = to_float(cosines.runs[0][i]), s = to_float(sines.runs[0][i]);
        f32 even = own.runs[0][2 * i], odd = own.runs[0][2 * i + 1];
        own.runs[0][2 * i] = even * c - odd * s;
        own.runs[0][2 * i + 1] = odd * c + even * s;
      }
      return own;
    } else {
      bool low = column < half;
      Share<WIDTH> angles{low ? column : column - half};
      auto turn = [&](f32 x, f32 partner, f32 c, f32 s) { return x * c + (low ? -partner : partner) * s; };
      return map(turn, own, normalised(low ? column + half : column - half), load(cos, angles),
                 load(cos + half, angles));
    }
  };

  if (row.index >= g.rows || (!is_q && slot < 0)) return;
  i64 page = u64(slot) / u32(g.page_size);
  Stored* cached = static_cast<Stored*>(is_v ? g.v_cache : g.k_cache);
  cached += is_q ? 0 : page * g.cache_page + (slot - page * g.page_size) * g.cache_token + head * g.cache_head;
  f32 shrink = 1;
  if constexpr (sizeof(Stored) == 1) shrink = 1 / *static_cast<const f32*>(is_v ? g.v_scale : g.k_scale);
  row.sweep([&](auto share) {
    if (share.first >= g.head_dim) return;
    auto values = turned(share.first);
    if (is_q) store(static_cast<T*>(g.out) + (token * g.heads + head) * g.head_dim, share, convert<T>(values));
    else store(cached, share, convert<Stored>(map([&](f32 x) { return x * shrink; }, values)));
  });
}

}  // namespace tile
