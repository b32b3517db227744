// Brings 16-bit rows into the form in which a product reads them: as fp8, with a scale for each 128 columns; or copied
// to other rows; or both.
#pragma once
#include "compute/quantise.hpp"
#include "schedulers/order.hpp"

namespace tile {

template <class Arguments>
concept ToFp8 = requires(Arguments g) { g.scales, g.scale_row_stride, g.scale_block_stride; };
template <class Arguments>
concept ToOtherRows = requires(Arguments g) { g.places, g.copies; };  // i32 [rows, copies], or -1 for none

// families/quantise_rows.py gives these.
template <class Traits, class Arguments>
concept QuantiseInputs = requires(Arguments g) {
  typename Traits::X;
  typename Traits::Quantised;
  Traits::lanes, Traits::row_threads, Traits::row_blocks;  // of a block, and the pieces of 128 columns that it takes
  g.source, g.values, g.rows, g.columns;
  g.blocks, g.by_blocks;  // pieces in a row, and its reciprocal
};

template <class Traits, class Arguments> TP_DEVICE void quantise_rows(const Arguments& g, char*) {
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
      if constexpr (ToOtherRows<Arguments>) {
        TP_UNROLL_BY(4)
        for (u32 slot = 0; slot < u32(g.copies); ++slot)
          if (i32 to = static_cast<const i32*>(g.places)[row * u32(g.copies) + slot]; to >= 0) write(to);
      } else {
        write(row);
      }
    };
    if constexpr (ToFp8<Arguments>) {
      f32 scale;
      auto rounded = quantise_group<Q, SHARERS>(x, scale);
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

// The same with `places`. An entry has one struct of arguments.
template <class Traits> TP_DEVICE void scatter_rows(const auto& g, char* shared) { quantise_rows<Traits>(g, shared); }

}  // namespace tile
