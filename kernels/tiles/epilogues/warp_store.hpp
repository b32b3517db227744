// The simplest way from wgmma's registers to an output, and what all Hopper stores share.
// A store's `store(product, work)` is called by all threads that share the product, and `drain()` before they exit.
#pragma once
#include "arch/atoms/wgmma.hpp"
#include "arch/fetch.hpp"
#include "epilogues/store.hpp"

namespace tile {

// The sums of 8-column block `block` in a thread's upper (half 0) or lower (half 1) row.
template <class Product> TP_DEVICE auto pair_of(const Product& product, int down, int block, int half) {
  constexpr int PER_ATOM = Product::Atom::N / 8;
  const auto& sums = product.acc[down][block / PER_ATOM];
  int i = block % PER_ATOM * 4 + half * 2;
  return Vector<typename Product::Value, 2>{sums[i], sums[i + 1]};
}

// That pair, at `column` of the tile, after the epilogue. A place that the output lacks repeats the output's edge, so
// that no branch comes between the loads of the epilogue's operands.
template <class Product, class Output>
TP_DEVICE auto finish_pair(const Product& product, const Output& output, int down, int column, int half,
                           auto... staged) {
  int last_pair = clamp_count(output.end_column - output.first_column) - 2;
  int partner = Output::GATED ? column + Product::COLUMNS / 2 : column;
  return output.finish(lesser(product.row(down, 2 * half), output.rows.count - 1),
                       lesser(column + product.column(0, 0), last_pair), pair_of(product, down, column / 8, half),
                       pair_of(product, down, partner / 8, half), staged...);
}

// Brings what the epilogue will read into L2 during the multiplies, since nothing hides its latency later.
template <class Traits, u32 Threads, class Output> TP_DEVICE void prefetch_operands(const Output& output) {
  using C = typename Output::C;
  constexpr u32 LINE = 128 / sizeof(C), LINES = ceil_div<u32>(Traits::block_n / (Output::GATED ? 2 : 1), LINE);
  u32 thread = thread_id() % Threads;
  Output::Fused::operands(output.arguments, [&](Operand kind, const void* operand) {
    if (Traits::staged && kind == Operand::matrix) return;
    for (u32 index = thread; index < (kind == Operand::matrix ? Traits::block_m : 1) * LINES; index += Threads) {
      int row = index / LINES, column = index % LINES * LINE;
      if (!output.has(row, column)) continue;
      i64 at = kind == Operand::scalar
                   ? 0
                   : output.first_column + column + (kind == Operand::matrix ? output.rows.offset(row) : 0);
      prefetch_line(static_cast<const C*>(operand) + at);
    }
  });
  if (thread == 0 && output.has(0, 0)) {
    // This has the output's arguments and its page's translation ready too.
    prefetch_line(output.values + output.rows.offset(0) + output.first_column);
  }
  if constexpr (requires { output.factors.a; }) {
    // Eight scales fill a sector.
    if (output.factors.a.WHOLE && thread * 8 < Traits::block_m && output.has(thread * 8, 0))
      prefetch_line(output.factors.a.address(output.factors.first_row + thread * 8));
    if (output.factors.b.WHOLE && thread * 8 < Traits::block_n && output.has(0, thread * 8))
      prefetch_line(output.factors.b.address(output.first_column + thread * 8));
  }
}

// Each warp regroups its own rows, a few columns at a time. This serves any output, however aligned or scattered.
template <class Traits> struct WarpStore {
  char* buffer;
  TP_DEVICE explicit WarpStore(char* shared)
      : buffer(shared + Traits::buffers_offset + thread_id() / 32 * Traits::buffer_bytes) {}

  template <class Product> TP_DEVICE void store(const Product& product, const auto& work) const {
    auto output = work.output();
    constexpr int HALVES = decltype(output)::GATED ? 2 : 1, WIDTH = Product::COLUMNS / HALVES, STRIP = Traits::strip;
    SharedTile<typename Product::Value, 16, STRIP * HALVES> tile{buffer};
    static_assert(tile.BYTES <= Traits::buffer_bytes);
    u32 lane = thread_id() % 32;
    i64 first_column = output.first_column;
    TP_UNROLL
    for (int down = 0; down < Product::DOWN; ++down) {
      TP_UNROLL
      for (int column = 0; column < WIDTH; column += STRIP) {
        __syncwarp();
        TP_UNROLL
        for (int at = 0; at < STRIP * HALVES; at += 8) {
          TP_UNROLL
          for (int half = 0; half < 2; ++half) {
            tile.write(lane / 4 + half * 8, at + lane % 4 * 2,
                       pair_of(product, down, (column + at % STRIP + at / STRIP * WIDTH) / 8, half));
          }
        }
        __syncwarp();
        int first = product.row(down, 0) / 16 * 16;
        output.first_column = first_column + column;
        store_rows<STRIP * HALVES, 16, 32, 4>(
            output, first, lane, [&]<int W>(int row, int at) { return tile.template read<W>(row - first, at); });
      }
    }
  }
  TP_DEVICE void drain() const {}
};

// Unfinished sums, straight from the registers: four lanes fill a sector.
template <class Product> TP_DEVICE void store_partials(const Product& product, const auto& partials) {
  TP_UNROLL
  for (int down = 0; down < Product::DOWN; ++down) {
    TP_UNROLL
    for (int half = 0; half < 2; ++half) {
      int row = product.row(down, 2 * half);
      if (!partials.has(row, 0)) continue;
      TP_UNROLL
      for (int block = 0; block < Product::COLUMNS / 8; ++block)
        partials.write(row, block * 8 + product.column(0, 0), pair_of(product, down, block, half));
    }
  }
}

}  // namespace tile
