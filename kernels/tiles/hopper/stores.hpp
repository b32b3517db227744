// Three ways from wgmma's registers to the output. `store` is called by all threads that share the product.
#pragma once
#include "atoms/wgmma.hpp"
#include "hopper/tma.hpp"
#include "store.hpp"

namespace tile {

// The sums of 8-column block `block` in a thread's upper (half 0) or lower (half 1) row.
template <class Product> TP_DEVICE auto pair_of(const Product& product, int down, int block, int half) {
  constexpr int PER_ATOM = Product::Atom::N / 8;
  const auto& sums = product.sums[down][block / PER_ATOM];
  int i = block % PER_ATOM * 4 + half * 2;
  return Vector<typename Product::Value, 2>{sums[i], sums[i + 1]};
}

// Brings what the epilogue will read into L2 during the multiplies, since nothing hides its latency later.
template <class Traits, u32 Threads, class Output> TP_DEVICE void prefetch_operands(const Output& output) {
  using C = typename Output::C;
  constexpr u32 LINE = 128 / sizeof(C), LINES = ceil_div<u32>(Traits::block_n / (Output::GATED ? 2 : 1), LINE);
  u32 thread = thread_id() % Threads;
  Output::Fused::operands(output.arguments, [&](Operand kind, const void* operand) {
    for (u32 index = thread; index < (kind == Operand::matrix ? Traits::block_m : 1) * LINES; index += Threads) {
      int row = index / LINES, column = index % LINES * LINE;
      if (!output.has(row, column)) continue;
      i64 at = kind == Operand::scalar ? 0 : output.first_column + column + (kind == Operand::matrix ? output.rows.offset(row) : 0);
      asm volatile("prefetch.global.L2 [%0];" :: "l"(static_cast<const C*>(operand) + at));
    }
  });
}

// For a block with one tile: all sums go to the spent pipeline's memory. From there they are stored in whole rows,
// also if the operands were swapped, and summed across the cluster if it shared out K.
template <class Traits> struct BlockStore {
  char* shared;
  TP_DEVICE explicit BlockStore(char* shared) : shared(shared) {}

  template <class Product> TP_DEVICE void store(const Product& product, const auto& work) const {
    using Value = typename Product::Value;
    using Tile = SharedTile<Value, Traits::block_m, Traits::block_n>;
    constexpr int PARTS = Traits::split_k, THREADS = Product::THREADS;
    static_assert(Tile::BYTES <= Traits::barriers_offset);
    auto output = work.output();

    named_barrier(1, THREADS);
    TP_UNROLL for (int down = 0; down < Product::DOWN; ++down)
      TP_UNROLL for (int half = 0; half < 2; ++half) {
        int row = product.row(down, 2 * half);
        if (row >= (Traits::swap ? Traits::block_n : Traits::block_m)) continue;
        TP_UNROLL for (int block = 0; block < Product::COLUMNS / 8; ++block) {
          auto pair = pair_of(product, down, block, half);
          int column = block * 8 + product.column(0, 0);
          if constexpr (Traits::swap) *Tile{shared}.at(column, row) = pair[0], *Tile{shared}.at(column + 1, row) = pair[1];
          else Tile{shared}.write(row, column, pair);
        }
      }
    if constexpr (PARTS > 1) cluster_arrive<true>(), cluster_wait();
    else named_barrier(1, THREADS);

    // The cluster's blocks take turns by warp, so that all have work even when few rows exist.
    u32 thread = (thread_id() / 32 * PARTS + block_id() % PARTS) * 32 + thread_id() % 32;
    store_rows<Traits::block_n, Traits::block_m, THREADS * PARTS>(output, 0, thread, [&]<int W>(int row, int column) {
      auto total = Tile{PARTS > 1 ? in_block(shared, 0) : shared}.template read<W>(row, column);
      TP_UNROLL for (int part = 1; part < PARTS; ++part) {
        auto sums = Tile{in_block(shared, part)}.template read<W>(row, column);
        TP_UNROLL for (int i = 0; i < W; ++i) total[i] += sums[i];
      }
      return total;
    });
  }
  TP_DEVICE void drain() const {}
};

// Each warp regroups its own rows, a few columns at a time. This serves any output, however aligned or scattered.
template <class Traits> struct WarpStore {
  char* buffer;
  TP_DEVICE explicit WarpStore(char* shared) : buffer(shared + Traits::buffers_offset + thread_id() / 32 * Traits::buffer_bytes) {}

  template <class Product> TP_DEVICE void store(const Product& product, const auto& work) const {
    auto output = work.output();
    constexpr int HALVES = decltype(output)::GATED ? 2 : 1, WIDTH = Product::COLUMNS / HALVES, STRIP = Traits::strip;
    SharedTile<typename Product::Value, 16, STRIP * HALVES> tile{buffer};
    static_assert(tile.BYTES <= Traits::buffer_bytes);
    u32 lane = thread_id() % 32;
    i64 first_column = output.first_column;
    TP_UNROLL for (int down = 0; down < Product::DOWN; ++down)
      TP_UNROLL for (int column = 0; column < WIDTH; column += STRIP) {
        __syncwarp();
        TP_UNROLL for (int at = 0; at < STRIP * HALVES; at += 8)
          TP_UNROLL for (int half = 0; half < 2; ++half)
            tile.write(lane / 4 + half * 8, at + lane % 4 * 2,
                       pair_of(product, down, (column + at % STRIP + at / STRIP * WIDTH) / 8, half));
        __syncwarp();
        int first = product.row(down, 0) / 16 * 16;
        output.first_column = first_column + column;
        store_rows<STRIP * HALVES, 16, 32>(output, first, lane,
                                           [&]<int W>(int row, int at) { return tile.template read<W>(row - first, at); });
      }
  }
  TP_DEVICE void drain() const {}
};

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

  template <class Product> TP_DEVICE void store(const Product& product, const auto& work) {
    auto output = work.output();
    constexpr bool GATED = decltype(output)::GATED;
    constexpr int WIDTH = Product::COLUMNS / (GATED ? 2 : 1), BLOCKS = Traits::strip / 8;
    if (!output.has(0, 0)) return;
    u32 lane = thread_id() % 32;
    int last_pair = clamp_count(output.end_column - output.first_column) - 2;
    TP_UNROLL for (int down = 0; down < Product::DOWN; ++down)
      TP_UNROLL for (int column = 0; column < WIDTH; column += Traits::strip) {
        // TMA drops what is out of range, so such places just repeat the edge: no branch parts the operands' loads.
        Vector<C, 2> pairs[BLOCKS][2];
        TP_UNROLL for (int block = 0; block < BLOCKS; ++block)
          TP_UNROLL for (int half = 0; half < 2; ++half) {
            int at = column + block * 8;
            pairs[block][half] = output.finish(
                lesser(product.row(down, 2 * half), output.rows.count - 1), lesser(at + product.column(0, 0), last_pair),
                pair_of(product, down, at / 8, half), pair_of(product, down, (GATED ? at + WIDTH : at) / 8, half));
          }

        Strip strip{buffers + turn * Strip::BYTES};
        turn = turn + 1 == BUFFERS ? 0 : turn + 1;
        await_stores<BUFFERS - 1>();
        __syncwarp();
        TP_UNROLL for (int block = 0; block < BLOCKS; block += 2) {
          if constexpr (sizeof(C) == 2) {
            store_matrices(strip.at(lane % 16, (block + lane / 16) * 8), bit_cast<u32>(pairs[block][0]), bit_cast<u32>(pairs[block][1]),
                           bit_cast<u32>(pairs[block + 1][0]), bit_cast<u32>(pairs[block + 1][1]));
          } else {
            TP_UNROLL for (int i = 0; i < 4; ++i)
              strip.write(lane / 4 + i % 2 * 8, (block + i / 2) * 8 + lane % 4 * 2, pairs[block + i / 2][i % 2]);
          }
        }
        fence_async_proxy();
        __syncwarp();
        if (elect_one()) work.store_box(strip.base, product.first_row + down * Product::SLAB_ROWS + warp % 4 * 16, column);
      }
  }
  TP_DEVICE void drain() const { await_stores<0>(); }
};

// Unfinished sums, straight from the registers: four lanes fill a sector.
template <class Product> TP_DEVICE void store_partials(const Product& product, const auto& partials) {
  TP_UNROLL for (int down = 0; down < Product::DOWN; ++down)
    TP_UNROLL for (int half = 0; half < 2; ++half) {
      int row = product.row(down, 2 * half);
      if (!partials.has(row, 0)) continue;
      TP_UNROLL for (int block = 0; block < Product::COLUMNS / 8; ++block) {
        auto pair = pair_of(product, down, block, half);
        partials.store(row, block * 8 + product.column(0, 0), pair, pair);
      }
    }
}

}  // namespace tile
