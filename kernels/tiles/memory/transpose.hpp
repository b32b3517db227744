// Loads that turn a tile in registers: from a view that runs along M or N to a shared tile that runs along K.
#pragma once
#include "memory/load.hpp"

namespace tile {

// Neighbouring threads write rows that lie a whole chunk apart, which the plain swizzle would put in one bank.
template <class T, int Rows, int Depth> struct TransposedTile {
  using Plain = SharedTile<T, Rows, Depth>;
  using Element = T;
  static constexpr int ROWS = Rows, DEPTH = Depth, BYTES = Plain::BYTES;
  static constexpr bool K_MAJOR = true;

  char* base;

  TP_DEVICE T* at(int row, int k) const {
    // Whole periods stay outside the XOR, where they become an instruction's offset and take no register.
    constexpr u32 PERIOD = sizeof(T) == 1 ? 64 : 32;
    u32 within = u32(row) % PERIOD, group = within / (PERIOD / 4);
    return reinterpret_cast<T*>(base + u32(row) / PERIOD * PERIOD * Plain::PANEL_BYTES +
                                (Plain::offset(within, k) ^ group * 32));
  }
};

// A thread takes patches of one chunk of rows by GROUP steps of K.
template <class View, class T, int Rows, int Depth, int Threads>
struct TileLoader<View, TransposedTile<T, Rows, Depth>, Threads> {
  using Tile = TransposedTile<T, Rows, Depth>;
  static constexpr int WIDTH = 16 / sizeof(T), ALONG = Rows / WIDTH, EACH = (ALONG * Depth + Threads - 1) / Threads;
  // At least a word a write, and at most 8 bytes of an 8-bit type, whose chunks are 16 rows.
  static constexpr int GROUP = greater<int>(4 / sizeof(T), lesser(EACH & -EACH, lesser(WIDTH, 8)));
  static constexpr int PATCHES = ALONG * Depth / GROUP, COUNT = (PATCHES + Threads - 1) / Threads;
  static constexpr int READS = COUNT * GROUP, WRITES = COUNT * WIDTH;
  // Four neighbours read 64 adjacent bytes of global memory; the next go along K until they have written 32 bytes.
  static constexpr int QUAD = lesser(4, ALONG & -ALONG), NEAR = lesser<int>(32 / sizeof(T), Depth) / GROUP;

  const View& view;
  u32 thread;
  decltype(view.row(0)) rows[COUNT];
  decltype(fetched_from<View>()) fetched[COUNT][GROUP];

  TP_DEVICE TileLoader(const View& view, int thread = thread_id()) : view(view), thread(thread) {
    TP_UNROLL
    for (int i = 0; i < COUNT; ++i) rows[i] = view.row(row(i));
  }

  TP_DEVICE u32 patch(int i) const { return thread + i * Threads; }
  TP_DEVICE int row(int i) const {
    return (patch(i) / (QUAD * NEAR) % (ALONG / QUAD) * QUAD + patch(i) % QUAD) * WIDTH;
  }
  TP_DEVICE int k(int i) const { return (patch(i) / (ALONG * NEAR) * NEAR + patch(i) / QUAD % NEAR) * GROUP; }
  TP_DEVICE bool has(int i) const { return (i + 1) * Threads <= PATCHES || patch(i) < PATCHES; }

  TP_DEVICE void fetch(i64 k0, bool wanted = true) {
    if constexpr (requires { view.advance(k0); }) view.advance(k0);
    TP_UNROLL
    for (int i = 0; i < COUNT; ++i) {
      TP_UNROLL
      for (int j = 0; j < GROUP; ++j)
        fetched[i][j].fetch(only_if(wanted && has(i), view.locate(rows[i], view.step(k0 + k(i) + j))));
    }
  }

  TP_DEVICE void store(const Tile& tile) const {
    constexpr int PER_WORD = 4 / sizeof(T), WORDS = GROUP / PER_WORD;
    TP_UNROLL
    for (int i = 0; i < COUNT; ++i) {
      if (!has(i)) continue;
      TP_UNROLL
      for (int word = 0; word < 4; ++word) {
        Vector<u32, WORDS> lines[PER_WORD];
        TP_UNROLL
        for (int square = 0; square < WORDS; ++square) {
          Vector<u32, PER_WORD> words;
          TP_UNROLL
          for (int j = 0; j < PER_WORD; ++j) words[j] = words_of(fetched[i][square * PER_WORD + j])[word];
          words = transposed(words);
          TP_UNROLL
          for (int j = 0; j < PER_WORD; ++j) lines[j][square] = words[j];
        }
        TP_UNROLL
        for (int j = 0; j < PER_WORD; ++j)
          *reinterpret_cast<Vector<u32, WORDS>*>(tile.at(row(i) + word * PER_WORD + j, k(i))) = lines[j];
      }
    }
  }

 private:
  static TP_DEVICE decltype(auto) words_of(const auto& chunk) {
    if constexpr (requires { chunk.words; }) return (chunk.words);
    else return bit_cast<Vector<u32, 4>>(chunk.value());
  }

  // The transpose of N words of N elements each.
  template <int N> static TP_DEVICE Vector<u32, N> transposed(const Vector<u32, N>& w) {
    if constexpr (N == 1) {
      return w;
    } else if constexpr (N == 2) {
      return {pick_bytes(w[0], w[1], 0x05040100), pick_bytes(w[0], w[1], 0x07060302)};
    } else {
      auto low = transposed<2>({pick_bytes(w[0], w[1], 0x05010400), pick_bytes(w[2], w[3], 0x05010400)});
      auto high = transposed<2>({pick_bytes(w[0], w[1], 0x07030602), pick_bytes(w[2], w[3], 0x07030602)});
      return {low[0], low[1], high[0], high[1]};
    }
  }
};

}  // namespace tile
