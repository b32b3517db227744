// The Hopper store for large swapped tiles, in which a thread's results run down the output's columns. The warpgroups
// that share the tile turn it in shared memory, Traits::strip rows of the output at a time, and then store whole rows.
#pragma once
#include "epilogues/warp_store.hpp"
#include "arch/barriers.hpp"

namespace tile {

template <class Traits> struct TransposedStore {
  // Four spare words a row put the two rows that neighbouring lanes write in different banks.
  static constexpr int ROWS = Traits::strip, PITCH = Traits::block_n + 4;
  u32 team;
  f32* buffer;

  TP_DEVICE explicit TransposedStore(char* shared)
      : team(Traits::pingpong ? uniform(thread_id() / 128) : 0),
        buffer(reinterpret_cast<f32*>(shared + Traits::buffers_offset) + team * ROWS * PITCH) {}

  template <class Product> TP_DEVICE void store(const Product& product, const auto& work) const {
    auto output = work.output();
    each_strip(product, output, [&](int first, auto read) {
      store_rows<Traits::block_n, ROWS, Product::THREADS, 2>(output, first, thread_id() % Product::THREADS, read);
    });
  }
  TP_DEVICE void drain() const {}

  // finish(first row, read) for each strip that the output has, where read<W>(row, column) gives W adjacent sums.
  template <class Product> TP_DEVICE void each_strip(const Product& product, const auto& output, auto finish) const {
    static_assert(Traits::swap && Product::ROWS == Traits::block_n && Traits::block_m % ROWS == 0);
    f32* own = buffer + product.column(0, 0) * PITCH + product.row(0, 0);
    TP_UNROLL
    for (int first = 0; first < Traits::block_m; first += ROWS) {
      if (!output.has(first, 0)) return;
      named_barrier(4 + team, Product::THREADS);
      TP_UNROLL
      for (int down = 0; down < Product::DOWN; ++down) {
        TP_UNROLL
        for (int i = 0; i < ROWS / 2; ++i)
          own[(i / 4 * 8 + i % 2) * PITCH + down * Product::SLAB_ROWS + i / 2 % 2 * 8] =
              pair_of(product, down, first / 8 + i / 4, i / 2 % 2)[i % 2];
      }
      named_barrier(4 + team, Product::THREADS);
      finish(first, [&]<int W>(int row, int column) {
        return *reinterpret_cast<const Vector<f32, W>*>(buffer + (row - first) * PITCH + column);
      });
    }
  }
};

}  // namespace tile
