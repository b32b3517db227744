// Tile loads by AMD's buffer instructions, one chunk a call, from aligned views.
// What a block reads of a view whose rows run along K must lie within 2 GiB of its origin. Of any other, one step must.
#pragma once
#include "arch/buffer.hpp"
#include "arch/schedule.hpp"
#include "memory/strips.hpp"

namespace tile {

// Threads fill the tile in the order of its bytes, as loads into LDS must. So the swizzle goes into what they read.
template <class View, class Tile, int Threads> struct BufferLoader {
  using T = typename View::Element;
  static constexpr int PANEL_BYTES = 128, PER_LINE = PANEL_BYTES / 16, PASS_LINES = Threads / PER_LINE;
  static constexpr int COUNT = Tile::BYTES / 16 / Threads;
  static constexpr bool PAIRED = requires(View view) { view.second; };
  static constexpr int SPREAD = InStripOrder<View> ? STRIP_ROWS : 1;  // bytes of memory for each along K
  static_assert(View::K_MAJOR == Tile::K_MAJOR && View::ALIGNED && Tile::LINE_BYTES % PANEL_BYTES == 0);
  static_assert(PASS_LINES % 16 == 0);  // so that every pass has the same swizzle
  static_assert(Tile::DEPTH * sizeof(T) == 128 && COUNT * Threads * 16 == Tile::BYTES && (!PAIRED || COUNT % 2 == 0));

  const View& view;
  u32 thread, along, offsets[COUNT];
  u32 common, missing, bytes;  // of the step
  Words staged[COUNT];

  TP_DEVICE BufferLoader(const View& view) : view(view), thread(thread_id()) {
    u32 line = thread / PER_LINE, element = thread % PER_LINE * 16 / sizeof(T);
    if constexpr (InStripOrder<Tile>) line = Tile::row_of(thread), along = Tile::k_of(thread) * sizeof(T);
    else along = (View::K_MAJOR ? Tile::offset(line, element) : Tile::offset(element, line)) % PANEL_BYTES;
    TP_UNROLL
    for (int i = 0; i < COUNT; ++i) {
      // The lines of the tile's panels are counted through.
      u32 nth = line + i * PASS_LINES, panel = i * PASS_LINES / Tile::DEPTH;
      Span<T> row = view.row(View::K_MAJOR ? nth : (panel * PANEL_BYTES + along) / sizeof(T));
      u32 depth = View::K_MAJOR ? along * SPREAD : nth % Tile::DEPTH * u32(view.ld * sizeof(T));
      offsets[i] = row.count > 0 ? u32(row.address - origin(i)) * u32(sizeof(T)) + depth : Buffer::NOWHERE;
    }
  }

  // Moves to the step that is `at` bytes along K. What lies at or past `end` reads as zeros.
  TP_DEVICE void seek(u32 at, u32 end) {
    common = at * SPREAD;
    // Where lines run across K, the buffer ends with the last one.
    if constexpr (View::K_MAJOR) missing = at + along < end ? 0 : Buffer::NOWHERE;
    else bytes = lesser(pinned_scalar(greater<int>(end - at, 0)), 128) * u32(view.ld);
  }

  TP_DEVICE void fetch(int i) {
    if constexpr (View::K_MAJOR) staged[i] = Buffer{origin(i)}.load<Words>(offsets[i] | missing, common);
    else staged[i] = lines(i).template load<Words>(offsets[i], 0);
  }
  TP_DEVICE void store(int i, char* tile) const { reinterpret_cast<Words*>(tile)[i * Threads + thread] = staged[i]; }

  u32 first_of_wave = uniform(thread / 64 * 64);
  TP_DEVICE void copy(int i, char* tile) const {
    char* to = tile + (i * Threads + first_of_wave) * 16;
    if constexpr (View::K_MAJOR) Buffer{origin(i)}.load_into_shared(to, offsets[i] | missing, common);
    else lines(i).load_into_shared(to, offsets[i], 0);
  }

 private:
  TP_DEVICE const T* origin(int i) const {
    if constexpr (PAIRED) return i < COUNT / 2 ? view.origin : view.second.origin;
    else return view.origin;
  }
  TP_DEVICE Buffer lines(int i) const {
    return {reinterpret_cast<const char*>(origin(i)) + u64(common) * u32(view.ld), bytes};
  }
};

}  // namespace tile
