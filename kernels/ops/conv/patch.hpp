// The forward pass of a stem. Its pixels are too narrow to load as chunks, and each is seen by many windows, so a
// block gathers a patch of the image once and multiplies straight from it, by a filter that it keeps throughout.
#pragma once
#include "ops/conv/operands.hpp"
#include "epilogues/store.hpp"
#include "pipelines/contraction_traits.hpp"

namespace tile {

template <class Traits, class Arguments>
concept PatchInputs = ContractionTraits<Traits> && requires(Arguments g) {
  Traits::filter, Traits::stride;  // the filter's height, and the stride down the image
  Traits::used, Traits::run;       // elements of a filter row, and what they are padded to
  Traits::threads, Traits::shared_bytes;
  g.x, g.w, g.y, g.k, g.size_h, g.pad_h, g.out_h, g.out_w;
  g.line_length, g.filter_row, g.step_w, g.pad_w;  // along a line of x, in elements
  g.tiles, g.tiles_h, g.by_tiles_h, g.tiles_w, g.by_tiles_w, g.workers;
};

// A tile's rows are output pixels, 8 across and Rows / 8 down. For each line of x under them and each of the 8 it
// holds the Run elements that one filter row meets. K runs through those and on into the next line, so the windows
// of output rows overlap in place, Stride lines apart.
template <class T, int Rows, int Filter, int Stride, int Run> struct PatchTile {
  using Element = T;
  static constexpr int ACROSS = 8, DOWN = Rows / ACROSS, LINES = (DOWN - 1) * Stride + Filter, DEPTH = Filter * Run;
  static constexpr int CHUNK_STEP = ACROSS * 16, DOWN_STEP = Stride * Run / 8 * CHUNK_STEP,
                       BYTES = LINES * Run / 8 * CHUNK_STEP;
  static constexpr bool K_MAJOR = true;

  char* base;

  // A k beyond DEPTH reaches the lines below the first window.
  TP_DEVICE T* at(u32 row, u32 k) const {
    return reinterpret_cast<T*>(base + row / ACROSS * DOWN_STEP + k / 8 * CHUNK_STEP + row % ACROSS * 16) + k % 8;
  }
};

struct PatchRows {
  u32 first, width, pitch;
  int across, down;  // how many of each the output has

  TP_DEVICE int pixel(u32 row) const { return int(row % 8) < across ? first + row / 8 * width + row % 8 : -1; }
  TP_DEVICE bool has(u32 row) const { return int(row / 8) < down; }
  TP_DEVICE i64 offset(int row) const { return u64(u32(greater(pixel(row), 0))) * pitch; }
};

// Fills Count runs of a tile. find(index) gives a run's place, its source, and which of its elements exist.
template <class Traits, int Count, class Tile> TP_DEVICE void gather_runs(const Tile& tile, auto find) {
  constexpr int ROUNDS = ceil_div<int>(Count, Traits::threads), BATCH = lesser(ROUNDS, Traits::used > 16 ? 3 : 5);
  TP_NO_UNROLL
  for (u32 first = thread_id(); first < Count; first += BATCH * Traits::threads) {
    // One register an element: pairing them up as they come would make each load wait for the one before.
    u32 loaded[BATCH][Traits::run] = {};
    TP_UNROLL
    for (int round = 0; round < BATCH; ++round) {
      u32 index = first + round * Traits::threads;
      auto run = find(index);
      int begin = lesser(run.begin, Traits::used), end = index < Count ? greater(run.end, 0) : 0;
      u32 exists = ((1u << end) - 1) >> begin << begin;
      TP_UNROLL
      for (int i = 0; i < Traits::used; ++i)
        if (exists >> i & 1) loaded[round][i] = run.source[i].bits;
    }
    TP_UNROLL
    for (int round = 0; round < BATCH; ++round) {
      u32 index = first + round * Traits::threads;
      if (index >= Count) continue;
      auto run = find(index);
      TP_UNROLL
      for (int k = 0; k < Traits::run; k += 8) {
        Vector<u32, 4> chunk;
        TP_UNROLL
        for (int i = 0; i < 4; ++i) chunk[i] = loaded[round][k + 2 * i] | loaded[round][k + 2 * i + 1] << 16;
        *reinterpret_cast<Vector<u32, 4>*>(tile.at(run.row, run.k + k)) = chunk;
      }
    }
  }
}

// The grid is (workers, tiles of columns).
template <class Traits, class Arguments> TP_DEVICE void conv_patch(const Arguments& g, char* shared) {
  static_assert(PatchInputs<Traits, Arguments>);
  using T = typename Traits::T;
  using Atom = typename Traits::Atom;
  using Patch = PatchTile<T, Traits::block_m, Traits::filter, Traits::stride, Traits::run>;
  using Filter = SharedTile<T, Traits::block_n, Patch::DEPTH>;
  using Sums = Product<Atom, Traits::block_m, Traits::block_n, Traits::threads / Atom::LANES, 1>;
  static_assert(Filter::BYTES + greater(Patch::BYTES, Sums::SLAB_ROWS * Traits::block_n * 4) <= Traits::shared_bytes);
  struct Run {
    u32 row, k;
    const T* source;
    int begin, end;
  };

  Filter filter{shared};
  Patch patch{shared + Filter::BYTES};
  int column = block_id(1) * Traits::block_n, length = g.filter_row, line_length = g.line_length;
  grid_dependency_wait();
  gather_runs<Traits, Traits::block_n * Traits::filter>(filter, [&](u32 index) {
    u32 row = index / Traits::filter;
    const T* source = static_cast<const T*>(g.w) + (i64(column) * Traits::filter + index) * length;
    return Run{row, index % Traits::filter * Traits::run, source, 0, column + row < g.k ? length : 0};
  });

  TP_NO_UNROLL
  for (u32 tile = block_id(); tile < u32(g.tiles); tile += u32(g.workers)) {
    u32 image = tile;
    int left = Divisor(g.tiles_w, g.by_tiles_w).take(image) * Patch::ACROSS,
        top = Divisor(g.tiles_h, g.by_tiles_h).take(image) * Patch::DOWN;
    gather_runs<Traits, Patch::LINES * Patch::ACROSS>(patch, [&](u32 index) {
      u32 line = index / Patch::ACROSS, across = index % Patch::ACROSS;
      int h = top * Traits::stride - int(g.pad_h) + int(line),
          start = (left + int(across)) * int(g.step_w) - int(g.pad_w);
      const T* source = static_cast<const T*>(g.x) + i64(int(image * u32(g.size_h)) + h) * line_length + start;
      return Run{across, line * Traits::run, source, greater(-start, 0),
                 u32(h) < u32(g.size_h) ? lesser(length, line_length - start) : 0};
    });
    Atom::publish();
    barrier();
    Sums product;
    product.multiply(patch, filter);
    barrier();

    PatchRows rows{u32((image * g.out_h + top) * g.out_w + left), u32(g.out_w), u32(g.k), int(g.out_w) - left,
                   int(g.out_h) - top};
    GappedOutput<Traits, Arguments, PatchRows> output{{g, static_cast<T*>(g.y), rows, column, g.k, g.k % 8 == 0}};
    store_product<f32>(product, product.acc, output, patch.base);
    barrier();
  }
}

}  // namespace tile
