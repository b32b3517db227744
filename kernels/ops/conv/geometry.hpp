// The geometry of a convolution: a grid of pixels, each of which sees a source tensor through a window of taps.
// The source is x, or y for backward-data. families/conv_geometry.py gives the arguments.
#pragma once
#include "schedulers/order.hpp"

namespace tile {

enum class Direction { forward, backward_data, backward_weight };

template <class Traits, class Arguments>
concept GeometryInputs = requires(Arguments g) {
  Traits::direction, Traits::dims;
  g.x, g.w, g.y;
  g.pixels;               // of the grid, over all images
  g.phases, g.by_phases;  // of backward-data's strides. Each by_ argument is a reciprocal, for `divide`
  // The rest are of the width. The height's end in _h, and the depth's in _d.
  g.size_w, g.out_w, g.filter_w, g.stride_w, g.pad_w, g.dilation_w;
  g.pixels_w, g.by_pixels_w;                 // of the grid
  g.taps_w, g.by_taps_w, g.by_fewer_taps_w;  // the most that a pixel has, and one fewer
};

struct Divisor {
  u32 value;
  u64 reciprocal;

  Divisor() = default;
  TP_DEVICE Divisor(i64 value, i64 reciprocal) : value(value), reciprocal(reciprocal) {}

  // Returns the remainder, and leaves the quotient in n.
  TP_DEVICE u32 take(u32& n) const {
    u32 whole = n;
    n = divide(n, reciprocal);
    return whole - n * value;
  }
};

// One spatial axis. Pixel p and tap t meet the source at origin + p * stride + t * tap_step.
struct Axis {
  Divisor pixels, taps;
  int size, origin, stride, tap_step;
  int filter, first_tap = 0, tap_stride = 1;    // where the taps lie in the filter
  int out_size, first_out = 0, out_stride = 1;  // where the pixels lie in the output
};

// The axis that the arguments describe, from x to y.
struct AxisArguments {
  i64 size, out, filter, stride, pad, dilation, pixels, by_pixels, taps, by_taps, by_fewer_taps;

  TP_DEVICE Axis forward() const {
    return {{pixels, by_pixels}, {taps, by_taps}, int(size), int(-pad), int(stride),
            int(dilation),       int(filter),     0,         1,         int(out)};
  }

  // From y to the pixels of x that leave `phase` when divided by the stride. Only some taps reach those, perhaps
  // none, and they do so as a convolution with no stride and a flipped filter. That spares multiplying by zeros.
  TP_DEVICE Axis backward(u32& phases) const {
    int step = stride, gap = dilation, last = filter - 1;
    Axis axis{{pixels, by_pixels},
              {taps, by_taps},
              int(out),
              int(pad) - last * gap,
              1,
              gap,
              int(filter),
              last,
              -1,
              int(size),
              0,
              step};
    // Dividing by a variable takes as long as a small tile's multiplies, so the usual case has constants.
    if (step == 2 && gap == 1) narrow(axis, phases, 2, 1);
    else if (step > 1) narrow(axis, phases, step, gap);
    return axis;
  }

  // Keeps the taps of one phase.
  TP_DEVICE void narrow(Axis& axis, u32& phases, int step, int gap) const {
    axis.first_out = phases % step;
    phases /= step;
    int period = 1;
    while (period * gap % step != 0) ++period;
    while (axis.first_tap >= 0 && (axis.first_out + int(pad) - axis.first_tap * gap) % step != 0) --axis.first_tap;
    if (axis.first_tap < 0) axis.taps.value = 0;
    else if (axis.first_tap < (int(taps) - 1) * period) axis.taps = {taps - 1, by_fewer_taps};
    axis.origin = (axis.first_out + int(pad) - axis.first_tap * gap) / step;
    axis.tap_stride = -period;
    axis.tap_step = period * gap / step;
  }
};

// A place in the source, or a distance between two. It may lie in the padding, so `index` wraps around.
template <int Dims> struct Point {
  int at[Dims];  // width first
  u32 index;     // in pixels from the start of the source
};

// A coordinate that no tap brings inside the source.
constexpr int NOWHERE = -(1 << 30);

template <int Dims> struct Window {
  Axis axes[Dims];  // width first

  TP_DEVICE Window(const auto& g, bool backward, u32 phase) {
#define TP_AXIS(a)                                                                                               \
  AxisArguments {                                                                                                \
    g.size_##a, g.out_##a, g.filter_##a, g.stride_##a, g.pad_##a, g.dilation_##a, g.pixels_##a, g.by_pixels_##a, \
        g.taps_##a, g.by_taps_##a, g.by_fewer_taps_##a                                                           \
  }
    auto make = [&](const AxisArguments& axis) { return backward ? axis.backward(phase) : axis.forward(); };
    axes[0] = make(TP_AXIS(w));
    axes[1] = make(TP_AXIS(h));
    if constexpr (Dims == 3) axes[2] = make(TP_AXIS(d));
#undef TP_AXIS
  }

  TP_DEVICE u32 taps() const {
    u32 count = 1;
    TP_UNROLL
    for (int a = 0; a < Dims; ++a) count *= axes[a].taps.value;
    return count;
  }

  // Where a pixel's first tap lies. Leaves the image's number in `pixel`.
  TP_DEVICE Point<Dims> corner(u32& pixel) const {
    Point<Dims> point;
    TP_UNROLL
    for (int a = 0; a < Dims; ++a) point.at[a] = axes[a].origin + int(axes[a].pixels.take(pixel)) * axes[a].stride;
    return indexed(point, pixel);
  }

  // How far a tap lies from the first.
  TP_DEVICE Point<Dims> reach(u32 tap) const {
    Point<Dims> point;
    TP_UNROLL
    for (int a = 0; a < Dims; ++a) point.at[a] = (a + 1 < Dims ? axes[a].taps.take(tap) : tap) * axes[a].tap_step;
    return indexed(point, 0);
  }

  TP_DEVICE bool inside(const Point<Dims>& corner, const Point<Dims>& reach) const {
    bool all = true;
    TP_UNROLL
    for (int a = 0; a < Dims; ++a) all &= u32(corner.at[a] + reach.at[a]) < u32(axes[a].size);
    return all;
  }

  // A tap's number among all of the filter's.
  TP_DEVICE u32 in_filter(u32 tap) const {
    u32 index = 0, scale = 1;
    TP_UNROLL
    for (int a = 0; a < Dims; ++a) {
      index += (axes[a].first_tap + (a + 1 < Dims ? axes[a].taps.take(tap) : tap) * axes[a].tap_stride) * scale;
      scale *= axes[a].filter;
    }
    return index;
  }

  // A pixel's number among all of the output's, or -1 where a phase's grid overhangs it.
  TP_DEVICE int in_output(u32 pixel) const {
    u32 index = 0, scale = 1;
    bool inside = true;
    TP_UNROLL
    for (int a = 0; a < Dims; ++a) {
      u32 at = axes[a].first_out + axes[a].pixels.take(pixel) * axes[a].out_stride;
      inside &= at < u32(axes[a].out_size);
      index += at * scale;
      scale *= axes[a].out_size;
    }
    return inside ? int(index + pixel * scale) : -1;
  }

 private:
  TP_DEVICE Point<Dims> indexed(Point<Dims> point, u32 image) const {
    point.index = image;
    TP_UNROLL
    for (int a = Dims - 1; a >= 0; --a) point.index = point.index * axes[a].size + point.at[a];
    return point;
  }
};

}  // namespace tile
