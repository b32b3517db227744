// The Hopper store for large tiles, which overlaps the next tile's multiplies.
#pragma once
#include "arch/tma.hpp"
#include "epilogues/warp_store.hpp"

namespace tile {

// The epilogue runs in registers, and TMA stores each warp's strips while the warp goes on. Needs an aligned output
// with StridedRows, and work.store_box(strip, row, column).
template <class Traits> struct AsyncStore {
  using C = typename Traits::C;
  using Strip = SharedTile<C, 16, Traits::strip>;
  static constexpr u32 BUFFERS = Traits::buffer_bytes / Strip::BYTES;
  u32 warp, turn = 0;
  char* buffers;
  TP_DEVICE explicit AsyncStore(char* shared)
      : warp(uniform(thread_id() / 32)), buffers(shared + Traits::buffers_offset + warp * Traits::buffer_bytes) {}

  // Before the multiplies: with a buffer for every strip, a matrix operand can wait in the places of its results.
  template <class Product> TP_DEVICE void stage_operand(const Product& product, const auto& output) const {
    constexpr u32 WIDTH = Product::COLUMNS / (Traits::Fused::GATED ? 2 : 1), CHUNK = 16 / sizeof(C),
                  PER_ROW = Traits::strip / CHUNK;
    static_assert(BUFFERS * Traits::strip == Product::DOWN * WIDTH);
    await_stores<0>();
    __syncwarp();
    Traits::Fused::operands(output.arguments, [&](Operand kind, const void* operand) {
      if (kind != Operand::matrix) return;
      TP_UNROLL
      for (u32 first = 0; first < BUFFERS * 16 * PER_ROW; first += 32) {
        u32 strip = first / (16 * PER_ROW), line = (first + thread_id() % 32) / PER_ROW % 16,
            along = thread_id() % PER_ROW * CHUNK;
        int row = first_row(product, strip * Traits::strip / WIDTH) + line,
            column = strip * Traits::strip % WIDTH + along;
        const C* from = static_cast<const C*>(operand) + output.rows.offset(row) + output.first_column + column;
        copy_async(Strip{buffers + strip * Strip::BYTES}.at(line, along), from, output.has(row, column));
      }
    });
    commit_copies();
  }

  template <class Product> TP_DEVICE void store(const Product& product, const auto& work) {
    if constexpr (Traits::staged) {
      await_copies<0>();
      __syncwarp();
    }
    auto output = work.output();
    constexpr bool GATED = decltype(output)::GATED;
    constexpr int WIDTH = Product::COLUMNS / (GATED ? 2 : 1), BLOCKS = Traits::strip / 8;
    if (!output.has(0, 0)) return;
    u32 lane = thread_id() % 32;
    TP_UNROLL
    for (int down = 0; down < Product::DOWN; ++down) {
      TP_UNROLL
      for (int column = 0; column < WIDTH; column += Traits::strip) {
        Strip strip{buffers + (Traits::staged ? (down * WIDTH + column) / Traits::strip : turn) * Strip::BYTES};
        turn = turn + 1 == BUFFERS ? 0 : turn + 1;
        Vector<C, 2> pairs[BLOCKS][2];
        TP_UNROLL
        for (int block = 0; block < BLOCKS; ++block) {
          TP_UNROLL
          for (int half = 0; half < 2; ++half) {
            int at = column + block * 8;
            const C* staged = strip.at(lane / 4 + half * 8, block * 8 + lane % 4 * 2);
            if constexpr (Traits::staged) pairs[block][half] = finish_pair(product, output, down, at, half, staged);
            else pairs[block][half] = finish_pair(product, output, down, at, half);
          }
        }

        await_stores<BUFFERS - 1>();
        __syncwarp();
        TP_UNROLL
        for (int block = 0; block < BLOCKS; block += 2) {
          if constexpr (sizeof(C) == 2) {
            store_matrices(strip.at(lane % 16, (block + lane / 16) * 8), bit_cast<u32>(pairs[block][0]),
                           bit_cast<u32>(pairs[block][1]), bit_cast<u32>(pairs[block + 1][0]),
                           bit_cast<u32>(pairs[block + 1][1]));
          } else {
            TP_UNROLL
            for (int i = 0; i < 4; ++i)
              strip.write(lane / 4 + i % 2 * 8, (block + i / 2) * 8 + lane % 4 * 2, pairs[block + i / 2][i % 2]);
          }
        }
        fence_async_proxy();
        __syncwarp();
        if (elect_one()) work.store_box(strip.base, first_row(product, down), column);
      }
    }
  }
  TP_DEVICE void drain() const { await_stores<0>(); }

 private:
  template <class Product> TP_DEVICE int first_row(const Product& product, int down) const {
    return product.first_row + down * Product::SLAB_ROWS + warp % 4 * 16;
  }
};

}  // namespace tile
