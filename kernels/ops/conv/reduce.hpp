// The second kernel of backward-weight. A filter is a few tiles, each summed over many blocks, so adding up the parts
// is bound by latency, and several threads share each element. The order is fixed, so the result is repeatable.
#pragma once
#include "epilogues/partials.hpp"

namespace tile {

// Finishes Traits::reduce_rows rows, the block_id(1)-th such, of a tile from `parts` adjacent slots.
template <class Traits, u32 Threads> TP_DEVICE void reduce_many(const auto& partials, u32 parts, char* shared) {
  using Chunk = Vector<f32, 4>;
  constexpr u32 ROWS = Traits::reduce_rows, COLUMNS = Traits::block_n, CHUNKS = ROWS * COLUMNS / 4,
                SHARES = greater(Threads / CHUNKS, 1u);
  constexpr u32 SLOT = Traits::block_m * COLUMNS / 4, DEPTH = 8;
  u32 first = block_id(1) * ROWS;
  if (!partials.has(first, 0)) return;
  for (u32 item = thread_id(); item < CHUNKS * SHARES; item += Threads) {
    auto chunks = reinterpret_cast<const Chunk*>(partials.values + first * COLUMNS) + item % CHUNKS;
    reinterpret_cast<Chunk*>(shared)[item] =
        sum_parts<DEPTH, SHARES>(item / CHUNKS, parts, [&](u32 part) { return chunks[part * SLOT]; });
  }
  barrier();
  store_rows<COLUMNS, ROWS, Threads>(partials.final, first, thread_id(), [&]<int W>(int row, int column) {
    Vector<f32, W> total{};
    TP_UNROLL
    for (u32 share = 0; share < SHARES; ++share) {
      auto sums =
          *reinterpret_cast<const Vector<f32, W>*>(shared + 4 * ((share * ROWS + row - first) * COLUMNS + column));
      TP_UNROLL
      for (int i = 0; i < W; ++i) total[i] += sums[i];
    }
    return total;
  });
}

}  // namespace tile
