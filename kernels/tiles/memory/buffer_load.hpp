// Tile loads by AMD's buffer instructions, one chunk a call, from aligned views whose rows run along K.
// The rows of a tile must lie within 2 GiB of the view's origin.
#pragma once
#include "arch/buffer.hpp"
#include "memory/strips.hpp"

namespace tile {

// Threads fill the tile in the order of its bytes, as loads into LDS must. So the swizzle goes into what they read.
template <class View, class Tile, int Threads> struct BufferLoader {
  using T = typename View::Element;
  static constexpr int PER_LINE = Tile::LINE_BYTES / 16, PASS_ROWS = Threads / PER_LINE, COUNT = Tile::ROWS / PASS_ROWS;
  static constexpr bool PAIRED = requires(View view) { view.second; };
  static constexpr int SPREAD = InStripOrder<View> ? STRIP_ROWS : 1;  // bytes of memory for each along K
  static_assert(View::K_MAJOR && View::ALIGNED && Tile::LINE_BYTES <= 128 && PASS_ROWS % greater(SPREAD, 8) == 0);
  static_assert(COUNT * PASS_ROWS == Tile::ROWS && (!PAIRED || COUNT % 2 == 0));

  const View& view;
  u32 thread, along, offsets[COUNT];
  Words staged[COUNT];

  TP_DEVICE BufferLoader(const View& view) : view(view), thread(thread_id()) {
    u32 first = thread / PER_LINE;
    if constexpr (InStripOrder<Tile>) first = Tile::row_of(thread), along = Tile::k_of(thread) * sizeof(T);
    else along = Tile::offset(first, thread % PER_LINE * 16 / sizeof(T)) % Tile::LINE_BYTES;
    TP_UNROLL
    for (int i = 0; i < COUNT; ++i) {
      Span<T> row = view.row(first + i * PASS_ROWS);
      offsets[i] = row.count > 0 ? u32(row.address - origin(i)) * u32(sizeof(T)) + along * SPREAD : Buffer::NOWHERE;
    }
  }

  // One step's place along K, in bytes. What lies at or past `end` reads as zeros.
  struct Step {
    u32 common, missing;
  };
  TP_DEVICE Step step(u32 at, u32 end) const { return {at * SPREAD, at + along < end ? 0 : Buffer::NOWHERE}; }

  TP_DEVICE void fetch(int i, Step step) {
    staged[i] = Buffer{origin(i)}.load<Words>(offsets[i] | step.missing, step.common);
  }
  TP_DEVICE void store(int i, char* tile) const { reinterpret_cast<Words*>(tile)[i * Threads + thread] = staged[i]; }

  u32 first_of_wave = uniform(thread / 64 * 64);
  TP_DEVICE void copy(int i, Step step, char* tile) const {
    char* to = tile + (i * Threads + first_of_wave) * 16;
    Buffer{origin(i)}.load_into_shared(to, offsets[i] | step.missing, step.common);
  }

 private:
  TP_DEVICE const T* origin(int i) const {
    if constexpr (PAIRED) return i < COUNT / 2 ? view.origin : view.second.origin;
    else return view.origin;
  }
};

}  // namespace tile
