// Two ways to deal the rows of a matrix out to threads, as shares for register tiles. families/rowwise.py launches
// them.
#pragma once
#include "compute/register_tile.hpp"
#include "schedulers/order.hpp"

namespace tile {

// What families/rowwise.py gives every kernel.
template <class Traits>
concept RowwiseTraits = requires {
  typename Traits::T;                             // the operands' type
  Traits::warps, Traits::lanes, Traits::threads;  // of a block, and the lanes of a wave
  Traits::width;                                  // adjacent elements that a thread takes at once
};

template <class Traits, class Arguments>
concept ElementwiseInputs = RowwiseTraits<Traits> && requires(Arguments g) {
  Traits::block_items;  // runs that a block takes
  g.items;              // runs in all rows
  g.runs, g.by_runs;    // runs in one row, and its reciprocal
};

// For work in which no element depends on another: visit(row, share) for each run that is this thread's.
// Neighbouring threads take neighbouring runs, across the ends of the rows.
template <class Traits, class Arguments>
  requires ElementwiseInputs<Traits, Arguments>
TP_DEVICE void each_run(const Arguments& g, auto visit) {
  u32 end = lesser<u32>((block_id() + 1) * Traits::block_items, g.items);
  for (u32 item = block_id() * Traits::block_items + thread_id(); item < end; item += Traits::threads) {
    u32 row = divide(item, g.by_runs);
    visit(row, Share<Traits::width>{(item - row * u32(g.runs)) * Traits::width});
  }
}

// For work that reduces along the rows: a block takes one row.
template <RowwiseTraits Traits> struct BlockRow {
  i64 index, columns;
  f32* totals;  // one a wave

  TP_DEVICE BlockRow(i64 columns, char* shared)
      : index(block_id()), columns(columns), totals(reinterpret_cast<f32*>(shared)) {}

  // This row of a matrix whose rows are `ld` elements apart.
  template <class T> TP_DEVICE T* of(pointer matrix, i64 ld) const { return static_cast<T*>(matrix) + index * ld; }

  // visit(share) for this thread's shares of the row, of Runs runs each.
  template <int Runs = 1> TP_DEVICE void sweep(auto visit) const {
    constexpr int STEP = Traits::threads * Traits::width;
    for (i64 first = thread_id() * Traits::width; first < columns; first += Runs * STEP)
      visit(Share<Traits::width, Runs>{first, STEP, columns});
  }

  // Combines one value from each thread, in a fixed order. All threads must call it, and all get the answer.
  TP_DEVICE f32 reduce(auto combine, f32 value) const {
    TP_UNROLL
    for (int mask = 1; mask < Traits::lanes; mask *= 2) value = combine(value, shuffle_xor(value, mask));
    if constexpr (Traits::warps > 1) {
      if (thread_id() % Traits::lanes == 0) totals[thread_id() / Traits::lanes] = value;
      barrier();
      value = totals[0];
      TP_UNROLL
      for (int wave = 1; wave < Traits::warps; ++wave) value = combine(value, totals[wave]);
      barrier();  // so that the next reduction may write
    }
    return value;
  }
};

}  // namespace tile
