// The rotary position embedding. Its rows are the heads of all tokens, in the output's order, and half a head wide.
#pragma once
#include "schedulers/rows.hpp"

namespace tile {

// The output's three outer axes are called outer, middle and inner, in their order in memory.
template <class Arguments>
concept RotaryArguments = requires(Arguments g) {
  g.x, g.cos, g.sin, g.out;
  g.half;                                                           // of a head
  g.outer, g.middle, g.inner, g.by_outer, g.by_middle, g.by_inner;  // their sizes, with reciprocals
  g.x_outer, g.x_middle, g.x_inner;                                 // the strides of x along them
  g.table_outer, g.table_middle, g.table_inner;                     // and those of cos and sin
};

template <class Traits> TP_DEVICE void rotary(const RotaryArguments auto& g, char*) {
  using T = typename Traits::T;
  each_run<Traits>(g, [&](u32 row, auto share) {
    u32 rest = divide(row, g.by_inner), outer = divide(rest, g.by_middle);
    u32 inner = row - rest * u32(g.inner), middle = rest - outer * u32(g.middle);
    i64 in_tables = outer * g.table_outer + middle * g.table_middle + inner * g.table_inner;
    const T* x = static_cast<const T*>(g.x) + (outer * g.x_outer + middle * g.x_middle + inner * g.x_inner);
    const T* cos = static_cast<const T*>(g.cos) + in_tables;
    const T* sin = static_cast<const T*>(g.sin) + in_tables;
    T* out = static_cast<T*>(g.out) + 2 * i64(row) * g.half;

    auto low = load(x, share), high = load(x + g.half, share);
    auto first = map([](f32 x, f32 y, f32 cos, f32 sin) { return x * cos - y * sin; }, low, high, load(cos, share),
                     load(sin, share));
    auto second = map([](f32 x, f32 y, f32 cos, f32 sin) { return y * cos + x * sin; }, low, high,
                      load(cos + g.half, share), load(sin + g.half, share));
    store(out, share, convert<T>(first));
    store(out + g.half, share, convert<T>(second));
  });
}

}  // namespace tile
