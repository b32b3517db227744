// Loads of quantised weights, which become 16-bit floats on their way from registers to a shared tile.
// They suit any pipeline that passes through registers.
#pragma once
#include "memory/strips.hpp"
#include "memory/weights.hpp"

namespace tile {

// Rows [first, end) of weights, plain or in strips, whose lines are whole, aligned chunks of 16 bytes.
// Past its edges it repeats the last row or piece, which needs no branch: those rows' results are never stored, and
// past the end of K the other operand is zero.
template <class T, class WeightFormat> struct DequantisedView {
  using Element = T;
  using Format = WeightFormat;
  static constexpr bool K_MAJOR = true, ALIGNED = true;
  static_assert(sizeof(T) == 2 && !Format::FRAGMENTS);

  WeightMatrix<Format> matrix;
  i64 ld;
  u32 first, end;

  struct Row {
    const u32* words;
    u32 index;
  };
  TP_DEVICE Row row(int r) const {
    u32 index = lesser(first + r, end - 1);
    if constexpr (Format::STRIPS) return {matrix.words + strip_row_offset(index, u64(ld) / Format::PER_WORD, 4), index};
    else return {matrix.words + index * (u64(ld) / Format::PER_WORD), index};
  }
  // Where a row's nth word lies, from its first.
  static TP_DEVICE u32 word(u32 n) { return Format::STRIPS ? n / 4 * (4 * STRIP_ROWS) + n % 4 : n; }
};

template <class View>
concept Dequantising = requires { typename View::Format; };

// Length adjacent weights, which share a scale. `fetch` only starts loads; `store` waits for them.
template <class View, int Length> struct WeightPiece {
  using Format = typename View::Format;
  using Words = Vector<u32, Length / Format::PER_WORD>;
  Words words;
  GroupFactors<Format> factors;

  TP_DEVICE void fetch(const View& view, const typename View::Row& row, u32 k) {
    k = lesser(k, view.matrix.depth - Length);
    words = *reinterpret_cast<const Words*>(row.words + View::word(k / Format::PER_WORD));
    factors = view.matrix.factors(row.index, k);
  }

  template <class Tile> TP_DEVICE void store(const Tile& tile, int row, int k) const {
    f32 scale = factors.scale(), offset = -scale * factors.zero();
    TP_UNROLL
    for (int chunk = 0; chunk < Length; chunk += 8) {
      Vector<f32, 8> values;
      TP_UNROLL
      for (int at = 0; at < 8; at += Format::PER_WORD) {
        auto stored = unpack<typename Format::Stored>(words[(chunk + at) / Format::PER_WORD]);
        TP_UNROLL
        for (int i = 0; i < Format::PER_WORD; ++i)
          values[at + i] = same<typename Format::Stored, u4> ? stored[i] * scale + offset : stored[i] * scale;
      }
      tile.write(row, k + chunk, narrow<typename View::Element>(values));
    }
  }
};

// As long as leaves every thread a piece, between one chunk of the tile and one of the weights.
template <class View, class Tile, int Threads> TP_DEVICE constexpr int piece_length() {
  int length = lesser<int>(4 * View::Format::PER_WORD, Tile::DEPTH);
  while (length > 8 && Tile::ROWS * Tile::DEPTH % (length * Threads)) length /= 2;
  return length;
}

template <Dequantising View, class Tile, int Threads> struct TileLoader<View, Tile, Threads> {
  static constexpr int LENGTH = piece_length<View, Tile, Threads>(), PER_ROW = Tile::DEPTH / LENGTH;
  static constexpr int PIECES = Tile::ROWS * PER_ROW, COUNT = ceil_div(PIECES, Threads);
  static constexpr int READS = COUNT * (2 + View::Format::ZERO_POINTS), WRITES = COUNT * LENGTH / 8;
  static_assert(Threads % PER_ROW == 0);

  const View& view;
  u32 thread;
  typename View::Row rows[COUNT];
  WeightPiece<View, LENGTH> pieces[COUNT];

  TP_DEVICE TileLoader(const View& view, int thread = thread_id()) : view(view), thread(thread) {
    TP_UNROLL
    for (int i = 0; i < COUNT; ++i) rows[i] = view.row(row(i));
  }

  TP_DEVICE int row(int i) const { return thread / PER_ROW + i * (Threads / PER_ROW); }
  TP_DEVICE int k() const { return thread % PER_ROW * LENGTH; }

  TP_DEVICE void fetch(i64 k0, bool = true) {
    TP_UNROLL
    for (int i = 0; i < COUNT; ++i) pieces[i].fetch(view, rows[i], u32(k0) + k());
  }
  TP_DEVICE void store(const Tile& tile) const {
    TP_UNROLL
    for (int i = 0; i < COUNT; ++i)
      if ((i + 1) * Threads <= PIECES || row(i) < Tile::ROWS) pieces[i].store(tile, row(i), k());
  }
};

template <int Threads, Dequantising View, class Tile>
TP_DEVICE void load_tile(const View& view, const Tile& tile, i64 k0) {
  constexpr u32 LENGTH = piece_length<View, Tile, Threads>(), PER_ROW = Tile::DEPTH / LENGTH;
  for (u32 at = thread_id(); at < Tile::ROWS * PER_ROW; at += Threads) {
    WeightPiece<View, LENGTH> piece;
    piece.fetch(view, view.row(at / PER_ROW), u32(k0) + at % PER_ROW * LENGTH);
    piece.store(tile, at / PER_ROW, at % PER_ROW * LENGTH);
  }
}

// The view of a tile's B, from `column` on. Under a gate, the partners of the `columns` results follow those.
template <class Traits>
TP_DEVICE auto dequantised_tile(const WeightMatrix<typename Traits::Weights>& matrix, i64 ld, u32 column, u32 columns) {
  using View = DequantisedView<typename Traits::T, typename Traits::Weights>;
  View first{matrix, ld, column, columns};
  if constexpr (!Traits::Fused::GATED) return first;
  else return PairedView<View, Traits::block_n / 2>(first, View{matrix, ld, columns + column, 2 * columns});
}

}  // namespace tile
