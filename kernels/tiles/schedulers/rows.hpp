// Two ways to deal the rows of a matrix out to threads, as shares for register tiles. families/rowwise.py launches
// them.
#pragma once
#include "arch/wave.hpp"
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

// For work that reduces along the rows: a block takes one row. Or it takes several short ones, each with Sharers lanes
// of a wave.
template <RowwiseTraits Traits, int Sharers = Traits::threads> struct BlockRow {
  static_assert(Sharers == Traits::threads || Traits::lanes % Sharers == 0);
  i64 index, columns;
  char* shared;

  TP_DEVICE BlockRow(i64 columns, char* shared)
      : index(i64(block_id()) * (Traits::threads / Sharers) + (Sharers < Traits::threads ? thread_id() / Sharers : 0)),
        columns(columns),
        shared(shared) {}

  // This row of a matrix whose rows are `ld` elements apart.
  template <class T> TP_DEVICE T* of(pointer matrix, i64 ld) const { return static_cast<T*>(matrix) + index * ld; }

  // This thread's share of the Runs * Sharers runs from column `first` on.
  template <int Runs> TP_DEVICE Share<Traits::width, Runs> share(i64 first = 0) const {
    return {first + thread_id() % Sharers * Traits::width, Sharers * Traits::width, columns};
  }

  // visit(share) for this thread's shares of the row. All threads make as many calls.
  template <int Runs = 1> TP_DEVICE void sweep(auto visit) const {
    for (i64 first = 0; first < columns; first += Runs * Sharers * Traits::width) visit(share<Runs>(first));
  }

  // Combines a value of one or two words from each thread, in a fixed order. All must call it, and all get the answer.
  // `neutral` changes no value that it is combined with.
  template <class Value> TP_DEVICE Value reduce(auto combine, Value value, Value neutral = {}) const {
    value = wave_reduce<lesser<int>(Sharers, Traits::lanes)>(value, combine);
    if constexpr (Sharers > Traits::lanes) {
      constexpr int SPAN = Traits::warps > 16 ? 32 : Traits::warps > 8 ? 16 : Traits::warps > 4 ? 8 : 1;
      static_assert(sizeof(Value) <= 8);
      Value* totals = reinterpret_cast<Value*>(shared);
      if (thread_id() % Traits::lanes == 0) totals[thread_id() / Traits::lanes] = value;
      barrier();
      if constexpr (SPAN == 1) {
        value = totals[0];
        TP_UNROLL
        for (int wave = 1; wave < Traits::warps; ++wave) value = combine(value, totals[wave]);
      } else {
        value = thread_id() % SPAN < Traits::warps ? totals[thread_id() % SPAN] : neutral;
      }
      barrier();  // so that the next reduction may write
      value = wave_reduce<SPAN>(value, combine);
    }
    return value;
  }
};

}  // namespace tile
