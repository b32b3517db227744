// Depthwise convolution, which has no sum over channels for a matrix core to do. A thread takes a vector of
// channels along a strip of pixels. If the filter's side is compiled in, neighbouring windows share their loads.
#pragma once
#include "ops/conv/geometry.hpp"
#include "epilogues/partials.hpp"

namespace tile {

template <class Traits, class Arguments>
concept DepthwiseInputs = GeometryInputs<Traits, Arguments> && requires(Arguments g) {
  typename Traits::T;
  typename Traits::C;
  typename Traits::Fused;
  Traits::block_m, Traits::block_n, Traits::threads;  // a block's pixels, channels and threads
  Traits::strip, Traits::vector;                      // a thread's pixels and channels
  Traits::filter, Traits::stride;                     // of the square filter that it is compiled for, or 0 for any
  Traits::runs;                                       // filter rows that a thread loads together
  Traits::reduce_elements;                            // that a block of backward-weight's second kernel sums
  g.c, g.taps;
  g.slabs, g.by_slabs;                                     // blocks along the channels
  g.strips, g.row_strips, g.by_row_strips, g.part_strips;  // in all, in a row of pixels, and of one block
  // Backward-weight also has the workspace, the parts of the pixels, and bands, by_bands of the taps.
};

template <class Traits, class Arguments> struct Depthwise {
  static_assert(DepthwiseInputs<Traits, Arguments>);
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

  // visit(first pixel, its place in its row, its corner) for a lane's strips. A part is a run of rows, so the rows
  // that one round shares with the next are still in the cache.
  TP_DEVICE void each_strip(u32 part, u32 lane, auto visit) const {
    u32 end = lesser<u32>((part + 1) * u32(g.part_strips), g.strips);
    TP_NO_UNROLL
    for (u32 index = part * u32(g.part_strips) + lane; index < end; index += LANES) {
      u32 row = index, along = Divisor(g.row_strips, g.by_row_strips).take(row) * STRIP;
      u32 pixel = row * window.axes[0].pixels.value + along, image = pixel;
      visit(pixel, along, window.corner(image));
    }
  }

  // Kept in whole words until it is used, so that no load has to wait for the one before.
  using Packed = choose<WIDTH == 1, u16, Vector<u32, (WIDTH + 1) / 2>>;
  static TP_DEVICE Packed load(const T* from, bool exists) {
    Packed packed{};
    if (exists) packed = *reinterpret_cast<const Packed*>(from);
    return packed;
  }
  static TP_DEVICE Values unpack(const Packed& packed) {
    Values values;
    TP_UNROLL
    for (int i = 0; i < WIDTH; ++i) values[i] = to_float(bit_cast<Vector<T, WIDTH>>(packed)[i]);
    return values;
  }

  // meet(pixel of the strip, run, tap of the run, source values) for Runs runs of RUN adjacent taps.
  template <int Runs> TP_DEVICE void slide(const Point<DIMS>& corner, u32 first_run, u32 channel, auto meet) const {
    constexpr int STEP = RUN > 1 ? Traits::stride : 1, SPAN = (STRIP - 1) * STEP + RUN;
    int gap = RUN > 1 ? 1 : window.axes[0].stride;
    const T* source = static_cast<const T*>(DATA ? g.y : g.x) + first_channel + channel;
    Packed loaded[Runs][SPAN];
    TP_UNROLL
    for (int run = 0; run < Runs; ++run) {
      Point<DIMS> at = reach(first_run + run);
      TP_UNROLL
      for (int i = 0; i < SPAN; ++i, at.at[0] += gap, at.index += gap)
        loaded[run][i] = load(source + u64(corner.index + at.index) * u32(g.c), window.inside(corner, at));
    }
    TP_UNROLL
    for (int run = 0; run < Runs; ++run) {
      TP_UNROLL
      for (int i = 0; i < SPAN; ++i) {
        Values values = unpack(loaded[run][i]);
        TP_UNROLL
        for (int tap = 0; tap < RUN; ++tap)
          if (i >= tap && (i - tap) % STEP == 0 && (i - tap) / STEP < STRIP) meet((i - tap) / STEP, run, tap, values);
      }
    }
  }

  // How far a tap lies from the first, which a compiled filter knows without dividing.
  TP_DEVICE Point<DIMS> reach(u32 run) const {
    if constexpr (RUN == 1) return window.reach(run);
    else return {{0, int(run)}, run * window.axes[0].size};
  }
};

template <int N> TP_DEVICE void add_products(Vector<f32, N>& sums, const Vector<f32, N>& a, const Vector<f32, N>& b) {
  TP_UNROLL
  for (int i = 0; i < N; ++i) sums[i] += a[i] * b[i];
}

// Forward and backward-data.
template <class Traits, class Arguments> TP_DEVICE void depthwise(const Arguments& g, char* shared) {
  using Block = Depthwise<Traits, Arguments>;
  using T = typename Block::T;
  using Values = typename Block::Values;
  constexpr int RUN = Block::RUN, SLAB = Block::SLAB, STRIP = Block::STRIP;
  Block block = Block::of_block(g);
  const auto& window = block.window;
  u32 taps = RUN > 1 ? RUN * RUN : window.taps();
  grid_dependency_wait();
  launch_dependents();

  // Memory has each channel's taps together; here each tap has its channels together.
  f32* filter = reinterpret_cast<f32*>(shared);
  for (u32 index = thread_id(); index < taps * SLAB; index += Traits::threads) {
    u32 channel = lesser<u32>(block.first_channel + index % SLAB, g.c - 1);
    filter[index] = to_float(static_cast<const T*>(g.w)[channel * g.taps + window.in_filter(index / SLAB)]);
  }
  barrier();

  block.each_item([&](u32 lane, u32 channel) {
    block.each_strip(block.rest, lane, [&](u32 first_pixel, u32 along, const auto& corner) {
      Values sums[STRIP] = {};
      TP_NO_UNROLL
      for (u32 first = 0; first < taps / RUN; first += Traits::runs) {
        auto weights = reinterpret_cast<const Values*>(filter + first * RUN * SLAB + channel);
        block.template slide<Traits::runs>(
            corner, first, channel, [&](int pixel, int run, int tap, const Values& values) {
              add_products(sums[pixel], values, weights[(run * RUN + tap) * Block::VECTORS]);
            });
      }

      const Axis& across = window.axes[0];
      int first = Block::DATA ? window.in_output(first_pixel) : first_pixel;
      if (first < 0) return;
      StridedRows rows{first * g.c, across.out_stride * g.c, STRIP};
      Output<Traits, Arguments> output{g,   static_cast<T*>(Block::DATA ? g.x : g.y), rows, block.first_channel, g.c,
                                       true};
      auto exists = [&](int pixel) {
        return across.first_out + (along + pixel) * across.out_stride < u32(across.out_size);
      };
      // A write would hold back the next pixel's operand loads.
      Vector<T, Block::WIDTH> results[STRIP];
      TP_UNROLL
      for (int pixel = 0; pixel < STRIP; ++pixel)
        results[pixel] = output.finish(exists(pixel) ? pixel : 0, channel, sums[pixel], sums[pixel]);
      TP_UNROLL
      for (int pixel = 0; pixel < STRIP; ++pixel)
        if (exists(pixel)) output.write(pixel, channel, results[pixel]);
    });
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
  grid_dependency_wait();
  launch_dependents();

  block.each_item([&](u32 lane, u32 channel) {
    Values sums[RUNS][RUN] = {};
    block.each_strip(part, lane, [&](u32 first_pixel, u32 along, const auto& corner) {
      int count = block.window.axes[0].pixels.value - along;
      auto y = static_cast<const typename Block::T*>(g.y) + u64(first_pixel) * u32(g.c) + block.first_channel + channel;
      Values gradients[Block::STRIP];
      TP_UNROLL
      for (int pixel = 0; pixel < Block::STRIP; ++pixel)
        gradients[pixel] = Block::unpack(Block::load(y + pixel * u32(g.c), pixel < count));
      block.template slide<RUNS>(corner, first_run, channel, [&](int pixel, int run, int tap, const Values& values) {
        if (pixel == 0 || pixel < count) add_products(sums[run][tap], values, gradients[pixel]);
      });
    });
    TP_UNROLL
    for (int tap = 0; tap < RUNS * RUN; ++tap)
      *reinterpret_cast<Values*>(totals + lane * RESULTS + tap * SLAB + channel) = sums[tap / RUN][tap % RUN];
  });
  barrier();

  for (u32 index = thread_id(); index < RESULTS; index += Traits::threads) {
    u32 channel = block.first_channel + index % SLAB;
    if (channel >= u32(g.c)) continue;
    f32 sum = 0;
    TP_UNROLL_BY(8)
    for (int lane = 0; lane < Block::LANES; ++lane) sum += totals[lane * RESULTS + index];
    static_cast<f32*>(g.workspace)[(part * g.taps + first_run * RUN + index / SLAB) * g.c + channel] = sum;
  }
}

// Sums the parts in a fixed order. Filters are small and parts are many, so several threads share each element.
template <class Traits, class Arguments> TP_DEVICE void depthwise_weight_reduce(const Arguments& g, char* shared) {
  constexpr u32 ELEMENTS = Traits::reduce_elements, SHARES = greater<u32>(Traits::threads / ELEMENTS, 1);
  f32* shares = reinterpret_cast<f32*>(shared);
  i64 first = i64(block_id()) * ELEMENTS, elements = g.taps * g.c;
  grid_dependency_wait();
  for (u32 item = thread_id(); item < ELEMENTS * SHARES; item += Traits::threads) {
    auto parts = static_cast<const f32*>(g.workspace) + lesser(first + item % ELEMENTS, elements - 1);
    auto read = [&](u32 part) { return Vector<f32, 1>{parts[part * elements]}; };
    shares[item] = sum_parts<16, SHARES>(item / ELEMENTS, u32(g.parts), read)[0];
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
