// Brings 16-bit rows into the form in which a product reads them: as fp8, with a scale for each 128 columns; or in the
// order of the sort; or both.
#pragma once
#include "arch/wave.hpp"
#include "compute/register_tile.hpp"
#include "schedulers/order.hpp"

namespace tile {

template <class Arguments>
concept ToFp8 = requires(Arguments g) { g.scales, g.scale_row_stride, g.scale_block_stride; };
template <class Arguments>
concept ToSortedRows = requires(Arguments g) { g.pair_rows, g.top_k; };

// shared_steps.py gives these.
template <class Traits, class Arguments>
concept QuantiseInputs = requires(Arguments g) {
  typename Traits::X;
  typename Traits::Quantised;                              // the weights' fp8
  Traits::lanes, Traits::row_threads, Traits::row_blocks;  // of a block, and the pieces of 128 columns that it takes
  g.source, g.values, g.rows, g.columns;
  g.blocks, g.by_blocks;  // pieces in a row, and its reciprocal
};

template <class Traits, class Arguments> TP_DEVICE void moe_quantise(const Arguments& g, char*) {
  static_assert(QuantiseInputs<Traits, Arguments>);
  using X = typename Traits::X;
  using Q = typename Traits::Quantised;
  constexpr int SHARERS = lesser<int>(Traits::lanes, 8), RUNS = 16 / SHARERS;
  grid_dependency_wait();
  launch_dependents();

  for (u32 at = thread_id() / SHARERS; at < Traits::row_blocks; at += Traits::row_threads / SHARERS) {
    u32 item = block_id() * Traits::row_blocks + at, row = divide(item, g.by_blocks),
        block = item - row * u32(g.blocks);
    bool exists = row < u32(g.rows);
    Share<8, RUNS> share{block * 128 + thread_id() % SHARERS * 8, SHARERS * 8, exists ? g.columns : 0};
    auto x = load(static_cast<const X*>(g.source) + row * g.columns, share);

    auto each_destination = [&](auto write) {
      if (!exists) return;
      if constexpr (ToSortedRows<Arguments>) {
        TP_UNROLL_BY(4)
        for (u32 slot = 0; slot < u32(g.top_k); ++slot)
          if (i32 to = static_cast<const i32*>(g.pair_rows)[row * u32(g.top_k) + slot]; to >= 0) write(to);
      } else {
        write(row);
      }
    };
    if constexpr (ToFp8<Arguments>) {
      f32 largest = reduce(Max{}, map([](f32 value) { return maximum(value, -value); }, x));
      // The floor keeps the reciprocal of a block of zeros finite.
      f32 scale = maximum(wave_reduce<SHARERS>(largest, Max{}), 0x1p-100f) * (1 / largest_of<Q>());
      f32 inverse = fast_reciprocal(scale);
      auto rounded = convert<Q>(map([&](f32 value) { return value * inverse; }, x));
      each_destination([&](i64 to) {
        store(static_cast<Q*>(g.values) + to * g.columns, share, rounded);
        if (thread_id() % SHARERS == 0)
          static_cast<f32*>(g.scales)[to * g.scale_row_stride + block * g.scale_block_stride] = scale;
      });
    } else {
      each_destination([&](i64 to) { store(static_cast<X*>(g.values) + to * g.columns, share, x); });
    }
  }
}

// The same with `pair_rows`. An entry has one struct of arguments.
template <class Traits> TP_DEVICE void moe_gather(const auto& g, char* shared) { moe_quantise<Traits>(g, shared); }

}  // namespace tile
