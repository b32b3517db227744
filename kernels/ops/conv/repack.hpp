// For stems, whose pixels are too narrow to load. Once the padding at both ends of each row is stored, the taps
// of a filter row are one run of memory, which the contraction treats as the channels of a single tap.
#pragma once
#include "ops/conv/geometry.hpp"

namespace tile {

template <class Arguments>
concept RepackArguments = requires(Arguments g) {
  g.w_from, g.w_from_length, g.w_from_pixels, g.w_from_channels;  // the source, and the size of its rows
  g.w_to, g.w_elements, g.w_length, g.by_w_length, g.w_channels, g.by_w_channels;  // the destination, likewise
  g.w_shift;  // pixels of padding at the start of a row
  // conv_pack has the same again with x_ for w_, and gives its first x_blocks blocks to those.
};

// Copies rows of pixels to rows of another length and channel count, with zeros where there is no source.
template <class T> struct Repack {
  static constexpr int WIDTH = 8;

  const void* from;
  void* to;
  i64 elements;  // of the destination
  Divisor length, channels;
  i64 from_length, from_pixels, from_channels, shift;

  TP_DEVICE void chunk(u32 index) const {
    if (index >= ceil_div<u32>(elements, WIDTH)) return;
    u32 row = index * WIDTH, along = length.take(row), pixel = along, channel = channels.take(pixel);
    int count = lesser<u32>(WIDTH, u32(elements) - index * WIDTH);
    Vector<T, WIDTH> values{};
    if ((u32(from_channels) | channels.value | length.value) % WIDTH == 0) {
      u32 source = pixel - u32(shift);
      auto chunks = static_cast<const Vector<T, WIDTH>*>(from);
      if (source < u32(from_pixels) && channel < u32(from_channels))
        values = chunks[(row * u32(from_length) + source * u32(from_channels) + channel) / WIDTH];
      static_cast<Vector<T, WIDTH>*>(to)[index] = values;
      return;
    }
    TP_UNROLL
    for (int i = 0; i < WIDTH; ++i) {
      u32 source = pixel - u32(shift);
      bool exists = i < count && source < u32(from_pixels) && channel < u32(from_channels);
      values[i] =
          exists ? static_cast<const T*>(from)[row * u32(from_length) + source * u32(from_channels) + channel] : T{};
      if (++channel == channels.value) {
        channel = 0;
        ++pixel;
      }
      if (++along == length.value) {
        along = channel = pixel = 0;
        ++row;
      }
    }
    if (count == WIDTH) {
      static_cast<Vector<T, WIDTH>*>(to)[index] = values;
    } else {
      TP_UNROLL
      for (int i = 0; i < WIDTH; ++i)
        if (i < count) static_cast<T*>(to)[index * WIDTH + i] = values[i];
    }
  }
};

#define TP_REPACK(a)                                                                                                \
  Repack<typename Traits::T> {                                                                                      \
    g.a##_from, g.a##_to, g.a##_elements, {g.a##_length, g.by_##a##_length}, {g.a##_channels, g.by_##a##_channels}, \
        g.a##_from_length, g.a##_from_pixels, g.a##_from_channels, g.a##_shift                                      \
  }

template <class Traits> TP_DEVICE void repack_block(const auto& repack, u32 block) {
  for (u32 i = thread_id(); i < Traits::repack_chunks; i += Traits::repack_threads)
    repack.chunk(block * Traits::repack_chunks + i);
}

template <class Traits> TP_DEVICE void conv_pack(const RepackArguments auto& g, char*) {
  grid_dependency_wait();
  launch_dependents();
  if (block_id() < g.x_blocks) repack_block<Traits>(TP_REPACK(x), block_id());
  else repack_block<Traits>(TP_REPACK(w), block_id() - g.x_blocks);
}

template <class Traits> TP_DEVICE void conv_unpack(const RepackArguments auto& g, char*) {
  grid_dependency_wait();
  repack_block<Traits>(TP_REPACK(w), block_id());
}

#undef TP_REPACK

}  // namespace tile
