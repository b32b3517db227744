// One tile of a convolution as an implicit GEMM. With c and k counted within a group:
//   forward           y[pixel, k] = window(x)[pixel, tap c] w[k, tap c]
//   backward-data     x[pixel, c] = window(y)[pixel, tap k] w[c, tap k], for each phase of the stride
//   backward-weight   w[k, tap c] = y[k, pixel] window(x)[tap c, pixel]
#pragma once
#include "ops/conv/operands.hpp"
#include "ops/conv/padded_filter.hpp"

namespace tile {

template <class Traits, class Arguments>
concept ConvInputs = GeometryInputs<Traits, Arguments> && requires(Arguments g) {
  g.c, g.k;                         // of a group
  g.x_pitch, g.w_pitch, g.y_pitch;  // elements from one pixel, or one filter, to the next
  g.padded, g.by_padded;            // a tap's channels, padded so that no chunk spans two taps
  g.tiles, g.tiles_m, g.by_tiles_m, g.tiles_n, g.by_tiles_n;
  Traits::stem;  // which pre-pass has run, with lined, cells and merged where they are set
  Traits::repack_threads, Traits::repack_chunks;  // of a pre-pass's block
};

template <class Traits, class Arguments> struct CellOutput;

template <class Traits, class Arguments> struct ConvTile {
  static_assert(ConvInputs<Traits, Arguments>);
  using T = typename Traits::T;
  static constexpr int DIMS = Traits::dims;
  static constexpr bool FORWARD = Direction(Traits::direction) == Direction::forward;
  static constexpr bool DATA = Direction(Traits::direction) == Direction::backward_data;
  static constexpr bool WEIGHT = !FORWARD && !DATA;

  const Arguments& g;
  u32 group, row, column;
  Window<DIMS> window;

  // Columns go fastest, then phases, so that the blocks that run together read the same pixels.
  static TP_DEVICE ConvTile at(const Arguments& g, u32 index) {
    u32 across = Divisor(g.tiles_n, g.by_tiles_n).take(index), phase = 0;
    if constexpr (DATA) {
      // Phases differ in depth. Rotating them keeps a persistent block from always getting the same one.
      Divisor phases(g.phases, g.by_phases);
      u32 turn = phases.take(index) + index + index / 32;
      phase = phases.take(turn);
    }
    u32 down = Divisor(g.tiles_m, g.by_tiles_m).take(index);
    return {g, index, down * Traits::block_m, across * Traits::block_n, Window<DIMS>(g, DATA, phase)};
  }

  TP_DEVICE Divisor padded() const { return {g.padded, g.by_padded}; }
  TP_DEVICE u32 channels() const { return DATA ? g.k : g.c; }
  TP_DEVICE i64 depth() const { return WEIGHT ? u32(g.pixels) : window.taps() * u32(g.padded); }

  TP_DEVICE auto windows() const {
    const T* source = static_cast<const T*>(DATA ? g.y : g.x) + group * channels();
    return WindowView<T, DIMS, !WEIGHT, Traits::aligned>{
        window, source, u32(DATA ? g.y_pitch : g.x_pitch), u32(g.pixels), channels(), padded(), WEIGHT ? column : row};
  }

  TP_DEVICE auto a() const {
    if constexpr (WEIGHT) {
      return StridedView<T, false, Traits::aligned>(static_cast<const T*>(g.y) + group * g.k, g.y_pitch, row, g.k,
                                                    g.pixels);
    } else {
      return windows();
    }
  }

  TP_DEVICE auto b() const {
    if constexpr (WEIGHT) {
      return windows();
    } else {
      const T* filter = static_cast<const T*>(g.w) + group * g.k * g.w_pitch;
      return FilterView<T, DIMS, FORWARD, Traits::aligned>{
          {filter, g.w_pitch, column, FORWARD ? g.k : g.c, channels()}, window, padded(), u32(g.c)};
    }
  }

  // One result, term by term, without the zeros that were added to the filter; see compute/recompute.hpp.
  TP_DEVICE f32 recompute(int tile_row, int tile_column, Slice slice) const
    requires(!WEIGHT && (requires { Traits::cells; } || requires { Traits::merged; }))
  {
    auto pixels = a();
    auto filter = b();
    f32 sum = 0;
    TP_NO_UNROLL
    for (u32 k = slice.first * Traits::block_k; k < (slice.first + slice.count) * Traits::block_k && sum == sum; ++k) {
      Span<T> x = pixels.locate(pixels.row(tile_row), pixels.step(k));
      Span<T> w = filter.locate(filter.row(tile_column), filter.step(k));
      if (x.count > 0 && w.count > 0 && !is_added_zero(*w.address)) sum += to_float(*x.address) * to_float(*w.address);
    }
    return sum;
  }

  TP_DEVICE auto output() const {
    if constexpr (requires { Traits::cells; }) {
      StridedRows rows{0, 0, clamp_count(g.pixels - row)};
      return CellOutput<Traits, Arguments>{{g, static_cast<T*>(g.y), rows, column, g.k, false}, window, row};
    } else if constexpr (FORWARD) {
      StridedRows rows{row * g.y_pitch, g.y_pitch, clamp_count(g.pixels - row)};
      return Output<Traits, Arguments>{g,           static_cast<T*>(g.y), rows, group * g.k + column, (group + 1) * g.k,
                                       g.k % 8 == 0};
    } else if constexpr (DATA) {
      PhaseRows<DIMS> rows{window, row, u32(g.x_pitch), clamp_count(g.pixels - row), g.phases == 1};
      return GappedOutput<Traits, Arguments, PhaseRows<DIMS>>{
          {g, static_cast<T*>(g.x), rows, group * g.c + column, (group + 1) * g.c, g.c % 8 == 0}};
    } else {
      // Channels are padded to whole tiles or not at all, so a tile's columns are adjacent in the output.
      u32 tap = column, channel = padded().take(tap);
      StridedRows rows{(group * g.k + row) * g.w_pitch, g.w_pitch, clamp_count(g.k - row)};
      return Output<Traits, Arguments>{
          g,           static_cast<T*>(g.w), rows, tap * g.c + channel, g.padded == g.c ? g.w_pitch : (tap + 1) * g.c,
          g.c % 8 == 0};
    }
  }
};

}  // namespace tile
