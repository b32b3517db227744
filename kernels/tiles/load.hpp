// Tile loads: from a view to a shared tile, in 16-byte chunks.
#pragma once
#include "shared.hpp"
#include "views.hpp"

namespace tile {

template <class T> using Chunk = Vector<T, 16 / sizeof(T)>;

template <class T> TP_DEVICE Chunk<T> gather(const Span<T>& span) {
  Chunk<T> chunk;
  TP_UNROLL for (int i = 0; i < 16 / sizeof(T); ++i) chunk[i] = i < span.count ? span.address[i] : T{};
  return chunk;
}

template <class T> TP_DEVICE Span<T> only_if(bool wanted, const Span<T>& span) { return {span.address, wanted ? span.count : 0}; }

// A chunk on its way from global memory. `fetch` only starts loads; `value` waits for them.
template <class T, bool Aligned> struct Fetched {
  Vector<u32, 4> words;

  TP_DEVICE void fetch(const Span<T>& span) {
    if constexpr (Aligned) {
#ifdef TP_HIP
      words = bit_cast<Vector<u32, 4>>(load_or_zeros(span.address, span.count > 0));
#else
      words = {};
      if (span.count > 0) words = *reinterpret_cast<const Vector<u32, 4>*>(span.address);
#endif
    } else if (span.count >= int(16 / sizeof(T))) {
      // One wide load where the hardware allows it unaligned, as AMD GPUs and hosts do.
      struct Loose { T at[16 / sizeof(T)]; };
      words = bit_cast<Vector<u32, 4>>(*reinterpret_cast<const Loose*>(span.address));
    } else {
      words = bit_cast<Vector<u32, 4>>(gather(span));
    }
  }
  TP_DEVICE Chunk<T> value() const { return bit_cast<Chunk<T>>(words); }
};

#ifdef TP_CUDA
// NVIDIA loads must be aligned. Any eight 16-bit elements are three whole words and two halves, none outside the chunk.
template <class T> requires(sizeof(T) == 2) struct Fetched<T, false> {
  u32 middle[3];
  u16 first, spare;
  bool odd;

  TP_DEVICE void fetch(const Span<T>& span) {
    if (span.count >= 8) {
      auto halves = reinterpret_cast<const u16*>(span.address);
      odd = reinterpret_cast<u64>(halves) & 2;
      first = halves[0], spare = halves[odd ? 7 : 1];
      TP_UNROLL for (int i = 0; i < 3; ++i) middle[i] = reinterpret_cast<const u32*>(halves + (odd ? 1 : 2))[i];
    } else {
      auto words = bit_cast<Vector<u32, 4>>(gather(span));
      odd = false, first = words[0], spare = words[0] >> 16;
      TP_UNROLL for (int i = 0; i < 3; ++i) middle[i] = words[i + 1];
    }
  }
  TP_DEVICE Chunk<T> value() const {
    u32 pick = odd ? 0x5432 : 0x3210;
    return bit_cast<Chunk<T>>(Vector<u32, 4>{
        __byte_perm(first, odd ? middle[0] : spare, 0x5410), __byte_perm(middle[0], middle[1], pick),
        __byte_perm(middle[1], middle[2], pick), __byte_perm(middle[2], spare, pick)});
  }
};
#endif

// The shared tile in which an atom wants a view's elements.
template <class Atom, class View, int Rows, int Depth> struct TileFor {
  using type = SharedTile<typename View::Element, Rows, Depth, View::K_MAJOR>;
};

// One thread's share of the chunks of a tile. Neighbouring threads take neighbouring chunks.
template <class View, class Tile, int Threads> struct TileLoader {
  using T = typename View::Element;
  static constexpr int WIDTH = 16 / sizeof(T), PER_LINE = Tile::LINE_BYTES / 16, CHUNKS = Tile::BYTES / 16;
  static constexpr int COUNT = (CHUNKS + Threads - 1) / Threads, READS = COUNT, WRITES = COUNT;
  static_assert(View::K_MAJOR == Tile::K_MAJOR);

  const View& view;
  u32 thread;
  decltype(view.row(0)) rows[COUNT];
  Fetched<T, View::ALIGNED> fetched[COUNT];

  TP_DEVICE TileLoader(const View& view, int thread = thread_id()) : view(view), thread(thread) {
    TP_UNROLL for (int i = 0; i < COUNT; ++i) rows[i] = view.row(row(i));
  }

  // Spelled so that the compiler sees which of the two stays the same for all of a thread's chunks.
  static constexpr bool EVEN = Threads % PER_LINE == 0;
  TP_DEVICE int line(int i) const { return EVEN ? thread / PER_LINE + i * (Threads / PER_LINE) : (thread + i * Threads) / PER_LINE; }
  TP_DEVICE int along(int i) const { return (EVEN ? thread : thread + i * Threads) % PER_LINE * WIDTH; }
  TP_DEVICE int row(int i) const { return Tile::K_MAJOR ? line(i) : along(i); }
  TP_DEVICE int k(int i) const { return Tile::K_MAJOR ? along(i) : line(i); }
  TP_DEVICE bool has(int i) const { return (i + 1) * Threads <= CHUNKS || thread + i * Threads < CHUNKS; }
  TP_DEVICE Span<T> locate(int i, i64 k0) const { return view.locate(rows[i], view.step(k0 + k(i))); }

  TP_DEVICE void fetch(i64 k0, bool wanted = true) {
    TP_UNROLL for (int i = 0; i < COUNT; ++i) if (has(i)) fetched[i].fetch(only_if(wanted, locate(i, k0)));
  }
  TP_DEVICE void store(const Tile& tile) const {
    TP_UNROLL for (int i = 0; i < COUNT; ++i) if (has(i)) tile.write(row(i), k(i), fetched[i].value());
  }
};

// A whole tile at once, keeping nothing between calls.
template <int Threads, class View, class Tile> TP_DEVICE void load_tile(const View& view, const Tile& tile, i64 k0) {
  using T = typename View::Element;
  constexpr u32 PER_LINE = Tile::LINE_BYTES / 16;
  for (u32 chunk = thread_id(); chunk < Tile::BYTES / 16; chunk += Threads) {
    int line = chunk / PER_LINE, along = chunk % PER_LINE * (16 / sizeof(T));
    int row = Tile::K_MAJOR ? line : along, k = Tile::K_MAJOR ? along : line;
    Fetched<T, View::ALIGNED> fetched;
    fetched.fetch(view.locate(view.row(row), view.step(k0 + k)));
    tile.write(row, k, fetched.value());
  }
}

}  // namespace tile
