// Split-K: unfinished sums in the workspace, and the second kernel's reduction of them.
#pragma once
#include "epilogues/store.hpp"

namespace tile {

// The sum of read(part) for every Step-th part from `first` on. They add up in order, so the result is repeatable.
// Depth reads are in flight together.
template <int Depth, int Step = 1, class Index> TP_DEVICE auto sum_parts(Index first, Index parts, auto read) {
  using Sums = decltype(read(first));
  constexpr int W = sizeof(Sums) / sizeof(Sums{}[0]);
  Sums total{};
  TP_NO_UNROLL
  for (; first < parts; first += Depth * Step) {
    Sums batch[Depth] = {};
    TP_UNROLL
    for (int j = 0; j < Depth; ++j)
      if (first + j * Step < parts) batch[j] = read(first + j * Step);
    TP_UNROLL
    for (int i = 0; i < Depth * W; ++i) total[i % W] += batch[i / W][i % W];
  }
  return total;
}

// The workspace of a split contraction: for each tile and each part of K, a dense tile of unfinished sums.
template <class Value, int Rows, int Columns, class Final> struct Partials {
  using C = Value;
  static constexpr bool GATED = false, aligned = true;

  const Final& final;
  Value* values;

  TP_DEVICE Partials(const Final& final, void* workspace, u64 slot)
      : final(final), values(static_cast<Value*>(workspace) + slot * (Rows * Columns)) {}

  TP_DEVICE bool has(int row, int column) const {
    return final.has(row, Final::GATED ? column % (Columns / 2) : column);
  }

  template <class Sums> TP_DEVICE Sums finish(int, int, const Sums& sums, const Sums&) const { return sums; }
  template <int W> TP_DEVICE void write(int row, int column, const Vector<Value, W>& sums, bool wanted = true) const {
    store_if(values + i64(row) * Columns + column, sums, wanted);
  }

  // Finishes this block's Share rows from `parts` adjacent slots.
  template <int Share, int Threads, int Depth> TP_DEVICE void reduce(int parts) const {
    static_assert(Rows % Share == 0);
    store_rows<Columns, Share, Threads>(final, block_id(1) * Share, thread_id(), [&]<int W>(int row, int column) {
      return sum_parts<Depth>(0, parts, [&](int part) {
        return *reinterpret_cast<const Vector<Value, W>*>(values + (part * Rows + row) * Columns + column);
      });
    });
  }
};

}  // namespace tile
