// MXFP4 operands for the phased pipeline on gfx950. An element of these views and tiles is a byte of two values, and
// each chunk of 16 has a scale. A step's scales go into shared memory with it: loaded by the lanes that need them,
// they would take more loads than the values do.
#pragma once
#include "memory/buffer_load.hpp"

namespace tile {

// The depth is a multiple of 64 bytes, so that a row's scales are whole words.
template <class View> struct MicroscaledView : View {
  const u8* scales;  // from those of the first row
  u32 half, gap;     // from row `half` on, rows lie `gap` further down the matrix

  TP_DEVICE u32 scale_offset(u32 row) const { return (row + (row < half ? 0 : gap)) * u32(this->depth / 16); }
};

template <class ValueTile> struct MicroscaledTile {
  using Values = ValueTile;
  static constexpr bool K_MAJOR = true;
  // Every thread of a block loads a word of scales, so that all waves count their loads alike.
  static constexpr int LINE_BYTES = Values::LINE_BYTES, ROW_SCALES = LINE_BYTES / 16, SCALE_BYTES = 2048;
  static constexpr int BYTES = Values::BYTES + SCALE_BYTES;

  char* base;
  char* scales = base + Values::BYTES;

  TP_DEVICE u32 scale(int row, int block) const { return u8(scales[row * ROW_SCALES + block]); }
  TP_DEVICE MicroscaledTile from_row(int row) const { return {base + row * LINE_BYTES, scales + row * ROW_SCALES}; }
};

template <class Atom, class View, int Rows, int Depth> struct TileFor<Atom, MicroscaledView<View>, Rows, Depth> {
  using type = MicroscaledTile<typename TileFor<Atom, View, Rows, Depth>::type>;
};

// Only straight into shared memory. The scales are the last of its COUNT loads.
template <class View, class Tile, int Threads> struct BufferLoader<MicroscaledView<View>, Tile, Threads> {
  using Values = BufferLoader<View, typename Tile::Values, Threads>;
  static constexpr int PER_ROW = Tile::ROW_SCALES / 4, ROWS = Tile::Values::ROWS;
  static constexpr int SCALE_LOADS = ceil_div(ROWS * PER_ROW, Threads), COUNT = Values::COUNT + SCALE_LOADS;
  static_assert(SCALE_LOADS * Threads * 4 <= Tile::SCALE_BYTES);

  Values values;
  Buffer scales;
  u32 word, offsets[SCALE_LOADS];
  u32 common, missing;  // of the step

  TP_DEVICE BufferLoader(const MicroscaledView<View>& view)
      : values(view), scales{view.scales}, word(values.thread % PER_ROW) {
    TP_UNROLL
    for (int i = 0; i < SCALE_LOADS; ++i) {
      u32 row = (values.thread + i * Threads) / PER_ROW;
      offsets[i] = row < ROWS && view.row(row).count > 0 ? view.scale_offset(row) + 4 * word : Buffer::NOWHERE;
    }
  }

  TP_DEVICE void seek(u32 at, u32 end) {
    values.seek(at, end);
    common = at / 16, missing = at + 64 * word < end ? 0 : Buffer::NOWHERE;
  }

  TP_DEVICE void copy(int i, char* tile) const {
    if (i < Values::COUNT) return values.copy(i, tile);
    i -= Values::COUNT;
    char* to = Tile{tile}.scales + (i * Threads + values.first_of_wave) * 4;
    scales.load_into_shared<4>(to, offsets[i] | missing, common);
  }
};

}  // namespace tile
