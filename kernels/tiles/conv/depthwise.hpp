// Depthwise convolution, which has no sum over channels for a matrix core to do. A thread takes a vector of
// channels along a strip of pixels. If the filter's side is compiled in, neighbouring windows share their loads.
#pragma once
#include "conv/window.hpp"
#include "epilogue.hpp"

namespace tile {

template <class Traits, class Arguments> struct Depthwise {
  using T = typename Traits::T;
  static constexpr int DIMS = Traits::dims, WIDTH = Traits::vector, STRIP = Traits::strip, SLAB = Traits::block_n;
  static constexpr int RUN = greater(Traits::filter, 1), VECTORS = SLAB / WIDTH, LANES = Traits::block_m / STRIP;
  static constexpr bool DATA = Direction(Traits::direction) == Direction::backward_data;
  using Values = Vector<f32, WIDTH>;

  const Arguments& g;
  Window<DIMS> window;
  u32 first_channel, rest;  // what the block's number holds besides its channels and phase

  static TP_DEVICE Depthwise of_block(const Arguments& g) {
    u32 index = block_id(), slab = Divisor(g.slabs, g.by_slabs).take(index);
    u32 phase = DATA ? Divisor(g.phases, g.by_phases).take(index) : 0;
    return {g, Window<DIMS>(g, DATA, phase), slab * SLAB, index};
  }

  // visit(lane, channel within the slab) for this thread's share of the block.
  TP_DEVICE void each_item(auto visit) const {
    for (u32 item = thread_id(); item < LANES * VECTORS; item += Traits::threads)
      if (first_channel + item % VECTORS * WIDTH < u32(g.c)) visit(item / VECTORS, item % VECTORS * WIDTH);
  }

  struct Strip {
    u32 pixel, along;  // its first pixel, in the grid and in its row
  };
  TP_DEVICE Strip strip(u32 index) const {
    u32 along = Divisor(g.row_strips, g.by_row_strips).take(index) * STRIP;
    return {index * window.axes[0].pixels.value + along, along};
  }

  static TP_DEVICE Values load(const T* from, bool exists) {
    Vector<u16, WIDTH> bits{};
    if (exists) bits = *reinterpret_cast<const Vector<u16, WIDTH>*>(from);
    Values values;
    TP_UNROLL for (int i = 0; i < WIDTH; ++i) values[i] = to_float(T{bits[i]});
    return values;
  }

  // meet(pixel of the strip, tap of the run, source values) for RUN adjacent taps that start at `reach`.
  TP_DEVICE void slide(Point<DIMS> corner, const Point<DIMS>& reach, u32 channel, auto meet) const {
    constexpr int STEP = RUN > 1 ? Traits::stride : 1;
    int gap = RUN > 1 ? 1 : window.axes[0].stride;
    const T* source = static_cast<const T*>(DATA ? g.y : g.x) + first_channel + channel;
    TP_UNROLL for (int i = 0; i < (STRIP - 1) * STEP + RUN; ++i, corner.at[0] += gap, corner.index += gap) {
      Values values = load(source + u64(corner.index + reach.index) * u32(g.c), window.inside(corner, reach));
      TP_UNROLL for (int tap = 0; tap < RUN; ++tap)
        if (i >= tap && (i - tap) % STEP == 0 && (i - tap) / STEP < STRIP) meet((i - tap) / STEP, tap, values);
    }
  }

  // How far a tap lies from the first, which a compiled filter knows without dividing.
  TP_DEVICE Point<DIMS> reach(u32 run) const {
    if constexpr (RUN == 1) return window.reach(run);
    else return {{0, int(run)}, run * window.axes[0].size};
  }
};

template <int N> TP_DEVICE void add_products(Vector<f32, N>& sums, const Vector<f32, N>& a, const Vector<f32, N>& b) {
  TP_UNROLL for (int i = 0; i < N; ++i) sums[i] += a[i] * b[i];
}

// Forward and backward-data.
template <class Traits, class Arguments> TP_DEVICE void depthwise(const Arguments& g, char* shared) {
  using Block = Depthwise<Traits, Arguments>;
  using T = typename Block::T;
  using Values = typename Block::Values;
  constexpr int RUN = Block::RUN, SLAB = Block::SLAB;
  Block block = Block::of_block(g);
  const auto& window = block.window;
  u32 taps = RUN > 1 ? RUN * RUN : window.taps();
  await_previous_kernel();
  admit_next_kernel();

  // Memory has each channel's taps together; here each tap has its channels together.
  f32* filter = reinterpret_cast<f32*>(shared);
  for (u32 index = thread_id(); index < taps * SLAB; index += Traits::threads) {
    u32 channel = lesser<u32>(block.first_channel + index % SLAB, g.c - 1);
    filter[index] = to_float(static_cast<const T*>(g.w)[channel * g.taps + window.in_filter(index / SLAB)]);
  }
  barrier();

  block.each_item([&](u32 lane, u32 channel) {
    u32 index = block.rest * Block::LANES + lane;
    if (index >= u32(g.strips)) return;
    auto strip = block.strip(index);
    u32 image = strip.pixel;
    auto corner = window.corner(image);
    Values sums[Block::STRIP] = {};
    _Pragma("unroll 3") for (u32 run = 0; run < taps / RUN; ++run) {
      Values weights[RUN];
      TP_UNROLL for (int tap = 0; tap < RUN; ++tap) weights[tap] = *reinterpret_cast<const Values*>(filter + (run * RUN + tap) * SLAB + channel);
      block.slide(corner, block.reach(run), channel, [&](int pixel, int tap, const Values& values) { add_products(sums[pixel], values, weights[tap]); });
    }

    const Axis& across = window.axes[0];
    int first = Block::DATA ? window.in_output(strip.pixel) : strip.pixel;
    if (first < 0) return;
    StridedRows rows{first * g.c, across.out_stride * g.c, Block::STRIP};
    Output<Traits, Arguments> output{g, static_cast<T*>(Block::DATA ? g.x : g.y), rows, block.first_channel, g.c, true};
    TP_UNROLL for (int pixel = 0; pixel < Block::STRIP; ++pixel)
      if (across.first_out + (strip.along + pixel) * across.out_stride < u32(across.out_size)) output.store(pixel, channel, sums[pixel], sums[pixel]);
  });
}

// Backward-weight. A block sums some taps over one of `parts` shares of the pixels, into workspace[part][tap][c].
template <class Traits, class Arguments> TP_DEVICE void depthwise_weight(const Arguments& g, char* shared) {
  using Block = Depthwise<Traits, Arguments>;
  using Values = typename Block::Values;
  constexpr int RUN = Block::RUN, RUNS = Traits::runs, SLAB = Block::SLAB, RESULTS = RUNS * RUN * SLAB;
  Block block = Block::of_block(g);
  u32 part = block.rest, first_run = Divisor(g.bands, g.by_bands).take(part) * RUNS;
  f32* totals = reinterpret_cast<f32*>(shared);
  await_previous_kernel();
  admit_next_kernel();

  block.each_item([&](u32 lane, u32 channel) {
    Values sums[RUNS][RUN] = {};
    for (u32 index = part * Block::LANES + lane; index < u32(g.strips); index += u32(g.parts) * Block::LANES) {
      auto strip = block.strip(index);
      u32 image = strip.pixel, width = block.window.axes[0].pixels.value;
      auto corner = block.window.corner(image);
      auto y = static_cast<const typename Block::T*>(g.y) + u64(strip.pixel) * u32(g.c) + block.first_channel + channel;
      Values gradients[Block::STRIP];
      TP_UNROLL for (int pixel = 0; pixel < Block::STRIP; ++pixel) gradients[pixel] = Block::load(y + pixel * g.c, strip.along + pixel < width);
      TP_UNROLL for (int run = 0; run < RUNS; ++run)
        block.slide(corner, block.reach(first_run + run), channel, [&](int pixel, int tap, const Values& values) {
          if (strip.along + pixel < width) add_products(sums[run][tap], values, gradients[pixel]);
        });
    }
    TP_UNROLL for (int tap = 0; tap < RUNS * RUN; ++tap)
      *reinterpret_cast<Values*>(totals + lane * RESULTS + tap * SLAB + channel) = sums[tap / RUN][tap % RUN];
  });
  barrier();

  for (u32 index = thread_id(); index < RESULTS; index += Traits::threads) {
    u32 channel = block.first_channel + index % SLAB;
    if (channel >= u32(g.c)) continue;
    f32 sum = 0;
    _Pragma("unroll 8") for (int lane = 0; lane < Block::LANES; ++lane) sum += totals[lane * RESULTS + index];
    static_cast<f32*>(g.workspace)[(part * g.taps + first_run * RUN + index / SLAB) * g.c + channel] = sum;
  }
}

// Sums the parts in a fixed order. Filters are small and parts are many, so several threads share each element.
template <class Traits, class Arguments> TP_DEVICE void depthwise_weight_reduce(const Arguments& g, char* shared) {
  constexpr u32 ELEMENTS = Traits::reduce_elements, SHARES = greater<u32>(Traits::threads / ELEMENTS, 1);
  f32* shares = reinterpret_cast<f32*>(shared);
  i64 first = i64(block_id()) * ELEMENTS, elements = g.taps * g.c;
  await_previous_kernel();
  for (u32 item = thread_id(); item < ELEMENTS * SHARES; item += Traits::threads) {
    auto parts = static_cast<const f32*>(g.workspace) + lesser(first + item % ELEMENTS, elements - 1);
    f32 sum = 0;
    _Pragma("unroll 8") for (u32 part = item / ELEMENTS; part < u32(g.parts); part += SHARES) sum += parts[part * elements];
    shares[item] = sum;
  }
  barrier();
  for (u32 item = thread_id(); item < ELEMENTS && first + item < elements; item += Traits::threads) {
    Vector<f32, 1> sum{};
    for (u32 share = 0; share < SHARES; ++share) sum[0] += shares[share * ELEMENTS + item];
    Output<Traits, Arguments> output{g, static_cast<typename Traits::T*>(g.w), {0, g.taps, int(g.c)}, 0, g.taps, false};
    output.store(u32(first + item) % u32(g.c), u32(first + item) / u32(g.c), sum, sum);
  }
}

}  // namespace tile
