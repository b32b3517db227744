// Tile stores: from a product's registers to an output, regrouped through shared memory so that they coalesce.
#pragma once
#include "compute/product.hpp"
#include "epilogues/output.hpp"

namespace tile {

// A place inside a tile.
struct Spot {
  int row, column;
};

// Finishes Count runs and only then writes them, since a write would hold back the next one's operand loads.
// A run that the output lacks is computed at `spare` instead and dropped, which needs no branch.
template <int Count, class Output>
TP_DEVICE void store_batch(const Output& output, Spot spare, auto locate, auto finish) {
  decltype(finish(0, spare)) values[Count];
  TP_UNROLL
  for (int i = 0; i < Count; ++i) {
    Spot spot = locate(i);
    bool wanted = output.has(spot.row, spot.column);
    if (Count > 1 || wanted)
      values[i] = finish(i, Spot{wanted ? spot.row : spare.row, wanted ? spot.column : spare.column});
  }
  TP_UNROLL
  for (int i = 0; i < Count; ++i) {
    Spot spot = locate(i);
    bool wanted = output.has(spot.row, spot.column);
    if (Count > 1 || wanted) output.write(spot.row, spot.column, values[i], wanted);
  }
}

// Stores Rows rows, from `first`, of a tile that is Columns wide. read.operator()<W>(row, column) gives W adjacent
// sums.
template <int Columns, u32 Rows, u32 Threads, int Batch = 1, class Output>
TP_DEVICE void store_rows(const Output& output, int first, u32 thread, auto read) {
  constexpr u32 WIDTH = Output::GATED ? Columns / 2 : Columns;
  if (!output.has(first, 0)) return;
  auto sweep = [&]<int W>() {
    constexpr u32 PER_ROW = WIDTH / W, COUNT = Rows * PER_ROW, BATCH = COUNT % (Batch * Threads) == 0 ? Batch : 1;
    for (u32 start = 0; start < COUNT; start += BATCH * Threads) {
      if (COUNT % Threads != 0 && start + thread >= COUNT) break;
      auto locate = [&](int i) {
        // Where the two parts cannot carry into each other, the thread's is hoisted out of the loop.
        u32 base = start + i * Threads;
        if (Threads % PER_ROW == 0 || PER_ROW % Threads == 0)
          return Spot{int(first + base / PER_ROW + thread / PER_ROW), int((base % PER_ROW + thread % PER_ROW) * W)};
        return Spot{int(first + (base + thread) / PER_ROW), int((base + thread) % PER_ROW * W)};
      };
      store_batch<BATCH>(output, {first, 0}, locate, [&](int, Spot at) {
        auto sums = read.template operator()<W>(at.row, at.column), partners = sums;
        if constexpr (Output::GATED) partners = read.template operator()<W>(at.row, at.column + WIDTH);
        return output.finish(at.row, at.column, sums, partners);
      });
    }
  };
  constexpr int WIDE = lesser<int>(16 / sizeof(typename Output::C), WIDTH & -WIDTH);
  if (output.aligned) sweep.template operator()<WIDE>();
  else sweep.template operator()<1>();
}

// Writes one slab of `sums`, which are the product's or its Totals', to a shared tile whose first row is `origin`.
template <class Product, class Tile>
TP_DEVICE void write_slab(const Product& product, const auto& sums, int down, const Tile& tile, int origin) {
  constexpr int RUN = Product::Atom::RUN;
  TP_UNROLL
  for (int across = 0; across < Product::ACROSS; ++across) {
    TP_UNROLL
    for (int i = 0; i < Product::Atom::VALUES; i += RUN) {
      Vector<typename Tile::Element, RUN> run;
      TP_UNROLL
      for (int j = 0; j < RUN; ++j) run[j] = sums[down][across][i + j];
      tile.write(product.row(down, i) - origin, product.column(across, i), run);
    }
  }
}

// One slab at a time, so that little shared memory is needed.
template <class Value, class Product, class Output>
TP_DEVICE void store_product(const Product& product, const auto& sums, const Output& output, char* shared) {
  constexpr int ROWS = Product::SLAB_ROWS;
  SharedTile<Value, ROWS, Product::COLUMNS> slab{shared};
  TP_UNROLL
  for (int down = 0; down < Product::DOWN; ++down) {
    if (down > 0) barrier();
    write_slab(product, sums, down, slab, down * ROWS);
    barrier();
    store_rows<Product::COLUMNS, ROWS, Product::THREADS>(
        output, down * ROWS, thread_id(),
        [&]<int W>(int row, int column) { return slab.template read<W>(row - down * ROWS, column); });
  }
}

}  // namespace tile
