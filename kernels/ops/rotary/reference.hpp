// The reference for the rotary position embedding.
#pragma once
#include "tiles/reference.hpp"

namespace tile {

template <class Traits> TP_DEVICE void rotary_reference(const auto& g, char*) {
  using T = typename Traits::T;
  i64 index = i64(block_id()) * Traits::threads + thread_id(), d = index % g.head_dim, line = index / g.head_dim;
  i64 token = line % g.tokens, head = line / g.tokens % g.heads, batch = line / g.tokens / g.heads,
      half = g.head_dim / 2;
  if (batch >= g.batch) return;
  auto x = static_cast<const T*>(g.x) + batch * g.x_batch_stride + head * g.x_head_stride + token * g.x_token_stride;
  i64 angle = (batch * g.own_tables * g.tokens + token) * g.head_dim + d;
  f64 partner = d < half ? -to_double(x[d + half]) : to_double(x[d - half]);
  f64 value = to_double(x[d]) * to_double(static_cast<const T*>(g.cos)[angle]) +
              partner * to_double(static_cast<const T*>(g.sin)[angle]);
  // Both products are exact in fp32, so the sum and the output are the only roundings.
  f64 error = 0x1p-23 * exact::abs(value);
  static_cast<Expected*>(g.out_expected)[index] = {f32(value),
                                                   f32(error + rounding_error<T>(exact::abs(value) + error))};
}

}  // namespace tile
