// Split-K: unfinished sums in the workspace, and the second kernel's reduction of them.
#pragma once
#include "epilogues/store.hpp"

namespace tile {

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

  // Finishes this block's Share rows from `parts` adjacent slots. They add up in order, so the result is repeatable.
  // Depth of them are in flight at once.
  template <int Share, int Threads, int Depth> TP_DEVICE void reduce(int parts) const {
    static_assert(Rows % Share == 0);
    store_rows<Columns, Share, Threads>(final, block_id(1) * Share, thread_id(), [&]<int W>(int row, int column) {
      Vector<Value, W> total{};
      TP_NO_UNROLL
      for (int first = 0; first < parts; first += Depth) {
        Vector<Value, W> sums[Depth] = {};
        TP_UNROLL
        for (int j = 0; j < Depth; ++j) {
          if (first + j < parts) {
            sums[j] =
                *reinterpret_cast<const Vector<Value, W>*>(values + ((first + j) * Rows + row) * Columns + column);
          }
        }
        TP_UNROLL
        for (int i = 0; i < Depth * W; ++i) total[i % W] += sums[i / W][i % W];
      }
      return total;
    });
  }
};

}  // namespace tile
