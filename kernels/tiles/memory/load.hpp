// Tile loads: from a view to a shared tile, in 16-byte chunks.
#pragma once
#include "memory/shared.hpp"
#include "memory/views.hpp"

namespace tile {

// The shared tile in which an atom wants a view's elements.
template <class Atom, class View, int Rows, int Depth> struct TileFor {
  using type = SharedTile<typename View::Element, Rows, Depth, View::K_MAJOR>;
};

// A view or a tile of strips.hpp.
template <class T>
concept InStripOrder = requires { requires bool(T::STRIPS); };

// How a view's chunks are fetched. One whose memory holds another type than its Element says so.
template <class View> TP_DEVICE auto fetched_from() {
  if constexpr (requires { typename View::Fetched; }) return typename View::Fetched();
  else return Fetched<typename View::Element, View::ALIGNED>();
}

// One thread's share of the chunks of a tile. Neighbouring threads take neighbouring chunks.
template <class View, class Tile, int Threads> struct TileLoader {
  using T = typename View::Element;
  static constexpr int WIDTH = 16 / sizeof(T), PER_LINE = Tile::LINE_BYTES / 16, CHUNKS = Tile::BYTES / 16;
  static constexpr int COUNT = (CHUNKS + Threads - 1) / Threads, READS = COUNT, WRITES = COUNT;
  static_assert(View::K_MAJOR == Tile::K_MAJOR);

  const View& view;
  u32 thread;
  decltype(view.row(0)) rows[COUNT];
  decltype(fetched_from<View>()) fetched[COUNT];

  TP_DEVICE TileLoader(const View& view, int thread = thread_id()) : view(view), thread(thread) {
    TP_UNROLL
    for (int i = 0; i < COUNT; ++i) rows[i] = view.row(row(i));
  }

  // Spelled so that the compiler sees which of the two stays the same for all of a thread's chunks.
  static constexpr bool EVEN = Threads % PER_LINE == 0;
  TP_DEVICE int line(int i) const {
    return EVEN ? thread / PER_LINE + i * (Threads / PER_LINE) : (thread + i * Threads) / PER_LINE;
  }
  TP_DEVICE int along(int i) const { return (EVEN ? thread : thread + i * Threads) % PER_LINE * WIDTH; }
  TP_DEVICE int row(int i) const {
    if constexpr (InStripOrder<Tile>) return Tile::row_of(thread + i * Threads);
    else return Tile::K_MAJOR ? line(i) : along(i);
  }
  TP_DEVICE int k(int i) const {
    if constexpr (InStripOrder<Tile>) return Tile::k_of(thread + i * Threads);
    else return Tile::K_MAJOR ? along(i) : line(i);
  }
  TP_DEVICE bool has(int i) const { return (i + 1) * Threads <= CHUNKS || thread + i * Threads < CHUNKS; }
  TP_DEVICE auto locate(int i, i64 k0) const { return view.locate(rows[i], view.step(k0 + k(i))); }

  TP_DEVICE void fetch(i64 k0, bool wanted = true) {
    if constexpr (requires { view.advance(k0); }) view.advance(k0);
    TP_UNROLL
    for (int i = 0; i < COUNT; ++i)
      if (has(i)) fetched[i].fetch(only_if(wanted, locate(i, k0)));
  }
  TP_DEVICE void store(const Tile& tile) const {
    TP_UNROLL
    for (int i = 0; i < COUNT; ++i)
      if (has(i)) tile.write(row(i), k(i), fetched[i].value());
  }
};

// A whole tile at once, keeping nothing between calls.
template <int Threads, class View, class Tile> TP_DEVICE void load_tile(const View& view, const Tile& tile, i64 k0) {
  using T = typename View::Element;
  constexpr u32 PER_LINE = Tile::LINE_BYTES / 16;
  for (u32 chunk = thread_id(); chunk < Tile::BYTES / 16; chunk += Threads) {
    int line = chunk / PER_LINE, along = chunk % PER_LINE * (16 / sizeof(T));
    int row = Tile::K_MAJOR ? line : along, k = Tile::K_MAJOR ? along : line;
    decltype(fetched_from<View>()) fetched;
    fetched.fetch(view.locate(view.row(row), view.step(k0 + k)));
    tile.write(row, k, fetched.value());
  }
}

}  // namespace tile
