// Two more ways from wgmma's registers to the output, for pixels that TMA's boxes suit badly. Both need an aligned
// output. The epilogue runs in registers, and each warp regroups 16 whole rows at a time.
#pragma once
#include "ops/conv/operands.hpp"
#include "epilogues/warp_store.hpp"
#include "arch/tma.hpp"

namespace tile {

// Finishes a warp's rows of slab `down`. place(row, column) says where 8 results go in shared memory.
template <class Product> TP_DEVICE void stage_rows(const Product& product, int down, const auto& output, auto place) {
  int lane = thread_id() % 32;
  TP_UNROLL
  for (int column = 0; column < Product::COLUMNS; column += 16) {
    u32 words[4];
    TP_UNROLL
    for (int i = 0; i < 4; ++i) words[i] = bit_cast<u32>(finish_pair(product, output, down, column + i / 2 * 8, i % 2));
    store_matrices(place(lane % 16, column + lane / 16 * 8), words[0], words[1], words[2], words[3]);
  }
}

template <class Traits> TP_DEVICE char* warp_buffer(char* shared) {
  return shared + Traits::buffers_offset + uniform(thread_id() / 32) * Traits::buffer_bytes;
}

// For an output no wider than the tile, whose rows are then one run of memory. They are laid out as they will lie,
// and leave as a single copy.
template <class Traits> struct RowStore {
  using C = typename Traits::C;
  static constexpr u32 SLAB_BYTES = 16 * Traits::block_n * sizeof(C),
                       BUFFERS = (Traits::buffer_bytes - 128) / SLAB_BYTES;
  char* buffers;
  u32 turn = 0;
  TP_DEVICE explicit RowStore(char* shared) : buffers(warp_buffer<Traits>(shared)) {}

  template <class Product> TP_DEVICE void store(const Product& product, const auto& work) {
    auto output = work.output();
    int width = output.end_column;
    TP_UNROLL
    for (int down = 0; down < Product::DOWN; ++down) {
      int first = uniform(product.row(down, 0) / 16 * 16), rows = lesser(output.rows.count - first, 16);
      if (rows <= 0) return;
      C *slab = reinterpret_cast<C*>(buffers + turn * SLAB_BYTES),
        *spare = reinterpret_cast<C*>(buffers + BUFFERS * SLAB_BYTES);
      turn = turn + 1 == BUFFERS ? 0 : turn + 1;
      await_stores<BUFFERS - 1>();
      __syncwarp();
      stage_rows(product, down, output, [&](int row, int column) {
        return column < width ? slab + row * width + column : spare + row % 8 * 8;
      });
      fence_async_proxy();
      __syncwarp();
      if (elect_one()) store_bytes(output.values + output.rows.offset(first), slab, rows * width * sizeof(C));
    }
  }
  TP_DEVICE void drain() const { await_stores<0>(); }
};

// For backward-data with a stride, whose rows are scattered. A lane finds one row's pixel, and tells the others.
template <class Traits> struct ScatterStore {
  using C = typename Traits::C;
  static constexpr int CHUNKS = Traits::block_n / 8;
  SharedTile<C, 16, Traits::block_n> slab;
  TP_DEVICE explicit ScatterStore(char* shared) : slab{warp_buffer<Traits>(shared)} {}

  template <class Product> TP_DEVICE void store(const Product& product, const auto& work) const {
    auto output = work.output();
    int lane = thread_id() % 32;
    TP_UNROLL
    for (int down = 0; down < Product::DOWN; ++down) {
      int first = product.row(down, 0) / 16 * 16, own = first + lane % 16;
      if (!output.has(first, 0)) return;
      int own_pixel = output.rows.has(own) ? output.rows.pixel(own) : -1;
      __syncwarp();
      stage_rows(product, down, output, [&](int row, int column) { return slab.at(row, column); });
      __syncwarp();
      TP_UNROLL
      for (int index = 0; index < 16 * CHUNKS; index += 32) {
        int row = (index + lane) / CHUNKS, column = (index + lane) % CHUNKS * 8,
            pixel = __shfl_sync(~0u, own_pixel, row);
        C* to = output.values + u64(u32(pixel)) * output.rows.pitch + output.first_column + column;
        store_if(to, slab.template read<8>(row, column), pixel >= 0 && output.has(0, column));
      }
    }
  }
  TP_DEVICE void drain() const {}
};

}  // namespace tile
