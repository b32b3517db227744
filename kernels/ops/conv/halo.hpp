// Backward-weight on Hopper for a filter of width 3, where fetching each tap's pixels anew would be bound by L2.
// Rows of y are lengthened with two pixels of zeros. The three taps of a filter row then read one run of x, each a
// pixel further on, so a stage holds that run once.
#pragma once
#include "ops/conv/hopper.hpp"

namespace tile {

// Columns are the taps by 64 channels.
template <class T, int Depth> struct HaloTile {
  static constexpr int TAPS = 3, CHANNELS = 64, LINE_BYTES = CHANNELS * sizeof(T);
  static constexpr int BYTES = (Depth + 8) * LINE_BYTES, LOADED_BYTES = (Depth + TAPS - 1) * LINE_BYTES;
  char* base;
};

// The swizzle depends on the address alone, so panels may overlap a line apart.
template <class T, int Depth> TP_DEVICE Descriptor<false> make_descriptor(const HaloTile<T, Depth>& halo, int, int k) {
  using Panel = SharedTile<T, HaloTile<T, Depth>::CHANNELS, Depth, false>;
  return {make_descriptor(Panel{halo.base}, 0, k).bits - (u64((Panel::BYTES - Panel::LINE_BYTES) / 16) << 16)};
}

template <class Traits>
  requires(Traits::halo)
struct TmaStage<Traits> {
  using A = SharedTile<typename Traits::T, Traits::block_m, Traits::block_k, false>;
  using B = HaloTile<typename Traits::T, Traits::block_k>;
  static constexpr int BYTES = A::BYTES + B::BYTES;

  A a;
  B b;
  TP_DEVICE TmaStage(char* shared, u32 index) : a{shared + index * BYTES}, b{shared + index * BYTES + A::BYTES} {}
  TP_DEVICE A left() const { return a; }
  TP_DEVICE B right() const { return b; }
};

// In the filter, the other channels lie between one tap's columns and the next's.
template <class Traits, class Arguments> struct HaloOutput : Output<Traits, Arguments> {
  using Base = Output<Traits, Arguments>;
  static constexpr u32 CHANNELS = TmaStage<Traits>::B::CHANNELS;

  TP_DEVICE int spread(int column) const {
    return column + u32(column) / CHANNELS * (u32(this->arguments.c) - CHANNELS);
  }
  TP_DEVICE auto finish(int row, int column, const auto& sums, const auto& partners) const {
    return Base::finish(row, spread(column), sums, partners);
  }
  TP_DEVICE void write(int row, int column, const auto& finished, bool wanted = true) const {
    Base::write(row, spread(column), finished, wanted);
  }
};

// The window's taps are the filter's rows.
template <class Traits, class Arguments> struct HaloConvTile : TmaConvTile<Traits, Arguments> {
  using Base = TmaConvTile<Traits, Arguments>;
  using Base::g, Base::group, Base::row, Base::column, Base::window, Base::DIMS;
  using Halo = typename TmaStage<Traits>::B;

  TP_DEVICE u32 skipped_bytes() const { return Halo::BYTES - Halo::LOADED_BYTES; }

  TP_DEVICE void load(const auto& a, const Halo& b, int k, Mbarrier full) const {
    u32 tap = column / Halo::TAPS, channel = this->padded().take(tap), image = this->first_pixel(k);
    this->load_pixels(b.base, image, tap, channel, full);
    int at[DIMS];
    TP_UNROLL
    for (int axis = 0; axis < DIMS; ++axis) at[axis] = window.axes[axis].pixels.take(image);
    TP_UNROLL
    for (int first = 0; first < Traits::block_m; first += 64)
      load_window<DIMS>(a.at(first, 0), g.matrix_map, full, group * u32(g.k) + row + first, at, image, {});
  }

  // One result over this worker's pixels, without the zeros that lengthen the rows; see compute/recompute.hpp.
  TP_DEVICE f32 recompute(int tile_row, int tile_column, Slice slice) const {
    using T = typename Traits::T;
    if (row + tile_row >= g.k) return 0;
    u32 tap = column / Halo::TAPS, channel = this->padded().take(tap) + tile_column % Halo::CHANNELS;
    Point<DIMS> reach = window.reach(tap);
    reach.at[0] += tile_column / Halo::CHANNELS;
    reach.index += tile_column / Halo::CHANNELS;
    const T* x = static_cast<const T*>(g.x) + group * g.c + channel;
    const T* y = static_cast<const T*>(g.y) + group * g.k + row + tile_row;
    u32 width = window.axes[0].pixels.value - (Halo::TAPS - 1);
    f32 sum = 0;
    TP_NO_UNROLL
    for (u32 k = 0; k < slice.count * Traits::block_k && sum == sum; ++k) {
      u32 pixel = this->first_pixel(k - k % Traits::block_k) + k % Traits::block_k;
      u32 line = pixel, along = window.axes[0].pixels.take(line), image = pixel;
      Point<DIMS> corner = window.corner(image);
      if (pixel < g.pixels && along < width && window.inside(corner, reach))
        sum += to_float(x[u64(corner.index + reach.index) * g.x_pitch]) *
               to_float(y[u64(line * width + along) * g.y_pitch]);
    }
    return sum;
  }

  TP_DEVICE HaloOutput<Traits, Arguments> output() const {
    u32 tap = column / Halo::TAPS, channel = this->padded().take(tap);
    i64 pitch = Halo::TAPS * g.w_pitch;
    StridedRows rows{(group * g.k + row) * pitch + tap * Halo::TAPS * g.c + channel, pitch, clamp_count(g.k - row)};
    return {{g, static_cast<typename Traits::T*>(g.w), rows, 0, Traits::block_n, true}};
  }
};

template <class Traits, class Arguments> struct HaloPlan : ConvPlan<Traits, Arguments> {
  TP_DEVICE HaloConvTile<Traits, Arguments> work(u32 index) const { return {ConvPlan<Traits, Arguments>::work(index)}; }
};

template <class Traits, class Arguments> TP_DEVICE void conv_halo(const Arguments& arguments, char* shared) {
  hopper_mainloop<Traits>(HaloPlan<Traits, Arguments>{{arguments}}, arguments, shared);
}

template <class Traits, class Arguments> TP_DEVICE void conv_halo_reduce(const Arguments& arguments, char* shared) {
  reduce_interleaved<Traits>(HaloPlan<Traits, Arguments>{{arguments}}, arguments, shared);
}

}  // namespace tile
