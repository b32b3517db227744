// The reference for writing a KV cache. A thread takes a head.
// A right kernel may round to 16 bits wherever separate operators would.
#pragma once
#include "tiles/reference.hpp"

namespace tile {

template <class Traits> TP_DEVICE void kv_write_reference(const auto& g, char*) {
  using T = typename Traits::T;
  i64 row = i64(block_id()) * Traits::threads + thread_id();
  if (row >= g.rows) return;
  i64 token = row / (g.heads + 2 * g.key_heads), place = row % (g.heads + 2 * g.key_heads);
  bool is_q = place < g.heads, is_v = place >= g.heads + g.key_heads;
  i64 head = is_q ? place : (place - g.heads) % g.key_heads, slot = static_cast<const i64*>(g.slots)[token];
  if (!is_q && slot < 0) return;
  auto input = [&](i64 column) {
    i64 start = token * (is_q ? g.q_token : is_v ? g.v_token : g.k_token) + head * g.head_dim;
    return element_at<T>(is_q ? g.q : is_v ? g.v : g.k, start + column);
  };
  f64 squares = 0;
  for (i64 column = 0; column < g.head_dim; ++column) squares += input(column) * input(column);

  struct Bounded {
    f64 value, error;

    TP_DEVICE Bounded rounded() const { return {value, error + rounding_error<T>(exact::abs(value) + error)}; }
    TP_DEVICE Bounded times(f64 x) const { return Bounded{value * x, error * exact::abs(x)}.rounded(); }
  };
  auto normalised = [&](i64 column) {
    Bounded x{input(column), 0};
    if constexpr (Traits::normalises) {
      x.error = 0x1p-18 * exact::abs(x.value);
      f64 weight = element_at<T>(is_q ? g.q_weight : g.k_weight, column) + Traits::plus_one;
      x = x.times(1 / exact::sqrt(squares / g.head_dim + g.eps)).times(weight);
    }
    return x;
  };

  auto expected = static_cast<Expected*>(is_q ? g.out_expected : is_v ? g.v_cache_expected : g.k_cache_expected);
  expected += (is_q ? token * g.heads + head : slot * g.key_heads + head) * g.head_dim;
  for (i64 column = 0; column < g.head_dim; ++column) {
    Bounded x = is_v ? Bounded{input(column), 0} : normalised(column);
    if constexpr (Traits::rotates) {
      if (!is_v && column < g.turned) {
        i64 half = g.turned / 2, angle = Traits::pairs ? column / 2 : column % half;
        i64 partner = Traits::pairs ? column ^ 1 : (column + half) % g.turned;
        i64 at = static_cast<const i64*>(g.positions)[token] * g.turned + angle;
        Bounded straight = x.times(element_at<T>(g.cos_sin, at));
        Bounded across = normalised(partner).times(element_at<T>(g.cos_sin, at + half) * (partner > column ? -1 : 1));
        x = Bounded{straight.value + across.value, straight.error + across.error}.rounded();
      }
    }
    expected[column] = {f32(x.value), f32(x.error)};
  }
}

}  // namespace tile
