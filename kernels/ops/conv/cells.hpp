// Backward-data into a few channels, which alone would fill a few columns of a tile. x is cut into cells of several
// strides a side. All pixels of a cell see one window of y, so with a filter for each they are the channels of a
// forward convolution.
#pragma once
#include "epilogues/output.hpp"
#include "ops/conv/padded_filter.hpp"

namespace tile {

template <class Arguments>
concept CellArguments = requires(Arguments g) {
  g.channels, g.by_channels;          // of x
  g.side_w, g.by_side_w, g.x_size_w;  // the pixels of a cell and of x along the width; likewise _h and _d
  // conv_cell_filter also has the given filter w, its copy filter, and that copy's elements, taps and k. For each axis
  // it has the convolution's sizes, the taps of a cell's window in window_w, and its first in lowest_w.
};

// A column is a channel of one pixel of a cell.
template <int Dims> struct Cell {
  Divisor channels, sides[Dims];
  u32 sizes[Dims];  // of x

  TP_DEVICE explicit Cell(const CellArguments auto& g) : channels(g.channels, g.by_channels) {
    sides[0] = {g.side_w, g.by_side_w};
    sides[1] = {g.side_h, g.by_side_h};
    sizes[0] = g.x_size_w;
    sizes[1] = g.x_size_h;
    if constexpr (Dims == 3) {
      sides[2] = {g.side_d, g.by_side_d};
      sizes[2] = g.x_size_d;
    }
  }
};

// A tile whose rows are cells. Each of its elements is an output of its own.
template <class Traits, class Arguments> struct CellOutput : Output<Traits, Arguments> {
  using Element = Output<Traits, Arguments>;
  static constexpr int DIMS = Traits::dims;

  Window<DIMS> window;
  u32 first_row;

  // Without rows where the cell overhangs x.
  TP_DEVICE Element element(int row, int column) const {
    Cell<DIMS> cell(this->arguments);
    u32 image = first_row + row, within = this->first_column + column, channel = cell.channels.take(within), pixel = 0,
        scale = 1;
    bool inside = true;
    TP_UNROLL
    for (int a = 0; a < DIMS; ++a) {
      u32 at = window.axes[a].pixels.take(image) * cell.sides[a].value + cell.sides[a].take(within);
      inside &= at < cell.sizes[a];
      pixel += at * scale;
      scale *= cell.sizes[a];
    }
    StridedRows rows{i64(u64(inside ? pixel + image * scale : 0) * cell.channels.value), 0, inside};
    return {this->arguments, this->values, rows, channel, cell.channels.value, false};
  }

  template <int W> TP_DEVICE auto finish(int row, int column, const Vector<f32, W>& sums, const Vector<f32, W>&) const {
    Vector<typename Traits::C, W> finished;
    TP_UNROLL
    for (int i = 0; i < W; ++i) {
      Vector<f32, 1> sum{sums[i]};
      finished[i] = element(row, column + i).finish(0, 0, sum, sum)[0];
    }
    return finished;
  }

  template <class C, int W>
  TP_DEVICE void write(int row, int column, const Vector<C, W>& finished, bool wanted = true) const {
    TP_UNROLL
    for (int i = 0; i < W; ++i) {
      Element output = element(row, column + i);
      output.write(0, 0, Vector<C, 1>{finished[i]}, wanted && output.rows.has(0));
    }
  }
};

// Writes the forward convolution's filter [column][tap of the window][k], with zeros where a pixel has no such tap.
template <class Traits> TP_DEVICE void conv_cell_filter(const auto& g, char*) {
  constexpr int DIMS = Traits::dims;
  struct Reach {
    i64 window, lowest, filter, stride, pad, dilation;
  } reaches[DIMS];
#define TP_REACH(a) Reach{g.window_##a, g.lowest_##a, g.filter_##a, g.stride_##a, g.pad_##a, g.dilation_##a}
  reaches[0] = TP_REACH(w);
  reaches[1] = TP_REACH(h);
  if constexpr (DIMS == 3) reaches[2] = TP_REACH(d);
#undef TP_REACH
  Cell<DIMS> cell(g);
  pad_filter<Traits>(g, [&](u32 index) -> i64 {
    u32 k = index % u32(g.k), place = index / u32(g.k) % u32(g.taps), within = index / u32(g.k) / u32(g.taps);
    u32 channel = cell.channels.take(within), tap = 0, taps = 1;
    bool exists = true;
    TP_UNROLL
    for (int a = 0; a < DIMS; ++a) {
      const Reach& reach = reaches[a];
      int distance = int(cell.sides[a].take(within) + reach.pad) -
                     int(reach.lowest + place % u32(reach.window)) * int(reach.stride);
      u32 along = u32(distance) / u32(reach.dilation);
      exists &= distance >= 0 && along * u32(reach.dilation) == u32(distance) && along < u32(reach.filter);
      tap += along * taps;
      taps *= u32(reach.filter);
      place /= u32(reach.window);
    }
    return exists ? (i64(k) * taps + tap) * cell.channels.value + channel : -1;
  });
}

}  // namespace tile
