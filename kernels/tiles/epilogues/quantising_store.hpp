// The Hopper store of 8-bit results with a scale for each row's 128 columns, which are all that a tile has.
#pragma once
#include "compute/quantise.hpp"
#include "epilogues/warp_store.hpp"

namespace tile {

template <class Traits, class Arguments>
concept QuantisingInputs = requires(Arguments g) {
  typename Traits::Quantised;  // what the output really holds; the epilogue rounds to Traits::C first
  g.scales, g.scale_row_stride, g.scale_block_stride;
};

// Four lanes hold a row. A warp regroups its 16 in shared memory, so that it stores whole cache lines.
template <class Traits> struct QuantisingStore {
  using Q = typename Traits::Quantised;
  SharedTile<Q, 16, 128> strip;
  TP_DEVICE explicit QuantisingStore(char* shared)
      : strip{shared + Traits::buffers_offset + thread_id() / 32 * Traits::buffer_bytes} {}

  template <class Product> TP_DEVICE void store(const Product& product, const auto& work) const {
    auto output = work.output();
    const auto& g = output.arguments;
    static_assert(QuantisingInputs<Traits, decltype(g)> && Product::DOWN == 1);
    if (!output.has(0, 0)) return;
    u32 lane = thread_id() % 32;
    __syncwarp();
    TP_UNROLL
    for (int half = 0; half < 2; ++half) {
      RegisterTile<typename Traits::C, 2, 16> results;
      TP_UNROLL
      for (int run = 0; run < 16; ++run) results.runs[run] = finish_pair(product, output, 0, run * 8, half);
      f32 scale;
      auto rounded = quantise_group<Q, 4>(results, scale);
      TP_UNROLL
      for (int run = 0; run < 16; ++run) strip.write(lane / 4 + half * 8, run * 8 + lane % 4 * 2, rounded.runs[run]);
      int row = product.row(0, 2 * half);
      i64 place = (work.row + row) * g.scale_row_stride + output.first_column / 128 * g.scale_block_stride;
      if (lane % 4 == 0 && output.has(row, 0)) static_cast<f32*>(g.scales)[place] = scale;
    }
    __syncwarp();
    TP_UNROLL
    for (int first = 0; first < 16; first += 4) {
      int line = first + lane / 8, row = product.row(0, 0) / 16 * 16 + line, column = lane % 8 * 16;
      Q* to = reinterpret_cast<Q*>(output.values) + output.rows.offset(row) + output.first_column + column;
      store_if(to, strip.template read<16>(line, column), output.has(row, 0));
    }
  }
  TP_DEVICE void drain() const {}
};

}  // namespace tile
