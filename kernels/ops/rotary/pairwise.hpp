// The rotary position embedding.
#pragma once
#include "schedulers/order.hpp"

namespace tile {

// Items follow the output's order in memory.
template <class Traits> TP_DEVICE void rotary(const auto& g, char*) {
  using T = typename Traits::T;
  constexpr int WIDTH = Traits::width;
  using Run = Vector<T, WIDTH>;
  u32 end = lesser<u32>((block_id() + 1) * Traits::block_items, g.items);
  for (u32 item = block_id() * Traits::block_items + thread_id(); item < end; item += Traits::threads) {
    u32 line = divide(item, g.by_runs), row = divide(line, g.by_inner), outer = divide(row, g.by_middle);
    u32 along = (item - line * u32(g.runs)) * WIDTH, inner = line - row * u32(g.inner),
        middle = row - outer * u32(g.middle);
    i64 in_x = outer * g.x_outer + middle * g.x_middle + inner * g.x_inner + along;
    i64 in_tables = outer * g.table_outer + middle * g.table_middle + inner * g.table_inner + along;

    Run x[2], cos[2], sin[2];
    TP_UNROLL
    for (int half = 0; half < 2; ++half) {
      auto load = [&](const void* tensor, i64 at) {
        return *reinterpret_cast<const Run*>(static_cast<const T*>(tensor) + at + half * g.half);
      };
      x[half] = load(g.x, in_x);
      cos[half] = load(g.cos, in_tables);
      sin[half] = load(g.sin, in_tables);
    }
    TP_UNROLL
    for (int half = 0; half < 2; ++half) {
      Vector<f32, WIDTH> turned;
      TP_UNROLL
      for (int i = 0; i < WIDTH; ++i) {
        turned[i] = to_float(x[half][i]) * to_float(cos[half][i]) +
                    (half ? 1 : -1) * to_float(x[1 - half][i]) * to_float(sin[half][i]);
      }
      *reinterpret_cast<Run*>(static_cast<T*>(g.out) + (2 * i64(line) + half) * g.half + along) = narrow<T>(turned);
    }
  }
}

}  // namespace tile
