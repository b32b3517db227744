// A convolution's operands as matrices. One side of each is the taps by the channels, with each tap's channels
// padded so that no chunk or box spans two taps.
#pragma once
#include "ops/conv/geometry.hpp"
#include "epilogues/output.hpp"
#include "memory/views.hpp"

namespace tile {

// The im2col matrix, which is never stored: pixels by taps and channels if KMajor, else its transpose.
template <class T, int Dims, bool KMajor, bool Aligned> struct WindowView {
  using Element = T;
  static constexpr bool K_MAJOR = KMajor, ALIGNED = Aligned;

  Window<Dims> window;
  const T* source;
  u32 pitch, pixels, channels;
  Divisor padded;
  u32 first;  // the tile's first row

  struct Tap {
    Point<Dims> reach;
    u32 channel;
    int count;
  };

  TP_DEVICE Point<Dims> pixel(u32 index) const {
    bool exists = index < pixels;
    Point<Dims> corner = window.corner(index);
    if (!exists) corner.at[0] = NOWHERE;
    return corner;
  }
  TP_DEVICE Tap tap(u32 index) const {
    u32 channel = padded.take(index);
    return {window.reach(index), channel, index < window.taps() ? int(channels - channel) : 0};
  }
  TP_DEVICE Span<T> meet(const Point<Dims>& corner, const Tap& tap) const {
    return {source + tap.channel + u64(corner.index + tap.reach.index) * pitch,
            window.inside(corner, tap.reach) ? tap.count : 0};
  }

  TP_DEVICE auto row(int r) const {
    if constexpr (KMajor) return pixel(first + r);
    else return tap(first + r);
  }
  TP_DEVICE auto step(i64 k) const {
    if constexpr (KMajor) return tap(k);
    else return pixel(k);
  }
  TP_DEVICE Span<T> locate(const auto& row, const auto& step) const {
    if constexpr (KMajor) return meet(row, step);
    else return meet(step, row);
  }
};

// One group's filter [k][tap][c], whose rows are k if KMajor (forward), else c (backward-data).
template <class T, int Dims, bool KMajor, bool Aligned> struct FilterView : StridedView<T, KMajor, Aligned> {
  using Matrix = StridedView<T, KMajor, Aligned>;
  Window<Dims> window;
  Divisor padded;
  u32 tap_pitch;

  TP_DEVICE typename Matrix::Step step(i64 k) const {
    u32 tap = k, channel = padded.take(tap);
    auto within = Matrix::step(channel);
    return {within.offset + window.in_filter(tap) * tap_pitch, tap < window.taps() ? within.count : 0};
  }
};

// The rows of a tile of backward-data's output, which are every stride-th pixel. All phases have one grid, which
// overhangs x where the stride does not divide its size.
template <int Dims> struct PhaseRows {
  Window<Dims> window;
  u32 first, pitch;
  int count;
  bool dense;

  TP_DEVICE int pixel(int row) const { return dense ? first + row : window.in_output(first + row); }
  TP_DEVICE bool has(int row) const { return row < count; }
  TP_DEVICE i64 offset(int row) const { return u64(u32(greater(pixel(row), 0))) * pitch; }
};

// For a tile with rows among its others that the output lacks, whose `pixel` is negative.
template <class Traits, class Arguments, class Rows> struct GappedOutput : Output<Traits, Arguments, Rows> {
  TP_DEVICE void write(int row, int column, const auto& values, bool wanted = true) const {
    GappedOutput::Output::write(row, column, values, wanted && this->rows.pixel(row) >= 0);
  }
};

}  // namespace tile
