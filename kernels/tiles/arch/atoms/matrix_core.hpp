// AMD matrix cores. A lane reads 16 bytes of K at a time, and feeds them to as many instructions as that takes:
// a sum does not care in which order K comes, so long as both operands agree.
// A and B trade places in the instruction, which gives each lane one row of the result, in runs of four columns.
#pragma once
#include "arch/atoms/amd_instructions.hpp"
#include "arch/atoms/atom.hpp"
#include "memory/transpose.hpp"

namespace tile {

// Which row of its tile a lane reads from A and from B, how many lanes share out a row's K, and where results lie.
template <int Side> struct LaneMap {
#if defined(__GFX9__)
  static constexpr int LANES = 64, SHARERS = LANES / Side;
  // LDS serves lanes 0-3 together with lanes 20-23. At side 32 this gives them eight adjacent rows, as at side 16.
  static TP_DEVICE constexpr int line_a(int lane) { return lane % Side ^ (Side == 32 ? (lane & 4) * 4 : 0); }
  static TP_DEVICE constexpr int line_b(int lane) { return line_a(lane); }
  static TP_DEVICE constexpr int column(int lane, int i) { return line_b((i / 4 * SHARERS + lane / Side) * 4) + i % 4; }
#elif defined(__GFX11__)
  // Both halves of the wave hold all of K, and take turns at the results; B's rows are dealt out to undo that.
  static constexpr int LANES = 32, SHARERS = 1;
  static TP_DEVICE constexpr int line_a(int lane) { return lane % 16; }
  static TP_DEVICE constexpr int line_b(int lane) { return (lane & 8) + lane % 2 * 4 + lane % 8 / 2; }
  static TP_DEVICE constexpr int column(int lane, int i) { return i / 4 * 8 + lane / 16 * 4 + i % 4; }
#else
  static constexpr int LANES = 32, SHARERS = 2;
  static TP_DEVICE constexpr int line_a(int lane) { return lane % 16; }
  static TP_DEVICE constexpr int line_b(int lane) { return lane % 16; }
  static TP_DEVICE constexpr int column(int lane, int i) { return lane / 16 * 8 + i; }
#endif
  static TP_DEVICE constexpr int row(int lane, int) { return line_a(lane); }
};

template <class T, int Side> struct MatrixCore : SynchronousAtom, LaneMap<Side> {
  using Map = LaneMap<Side>;
  using Operand = typename Instruction<T, Side>::Operand;
  static constexpr int WIDTH = 16 / sizeof(T);
  static constexpr int READS = (sizeof(Operand) + 15) / 16, ISSUES = 16 * READS / sizeof(Operand);
  static constexpr int M = Side, N = Side, K = READS * Map::SHARERS * WIDTH, VALUES = M * N / Map::LANES, RUN = 4;
  using Value = accumulator_of<T>;
  using Accumulator = Native<Value, VALUES>;
  struct Fragment {
    Operand parts[ISSUES];
  };

  // Where element `i` of a lane's fragment lies along K.
  static TP_DEVICE constexpr int depth(int lane, int i) {
    return (i / WIDTH * Map::SHARERS + lane / Side % Map::SHARERS) * WIDTH + i % WIDTH;
  }

  template <class Tile> static TP_DEVICE Fragment load_a(const Tile& tile, int first, int k, int lane) {
    return load(tile, first + Map::line_a(lane), k, lane);
  }
  template <class Tile> static TP_DEVICE Fragment load_b(const Tile& tile, int first, int k, int lane) {
    return load(tile, first + Map::line_b(lane), k, lane);
  }

  static TP_DEVICE void multiply(Accumulator& c, const Fragment& a, const Fragment& b) {
    TP_UNROLL
    for (int i = 0; i < ISSUES; ++i) multiply_part(c, a, b, i);
  }
  // One of its ISSUES instructions.
  static TP_DEVICE void multiply_part(Accumulator& c, const Fragment& a, const Fragment& b, int i) {
    c = Instruction<T, Side>::issue(b.parts[i], a.parts[i], c);
  }

 private:
  template <class Tile> static TP_DEVICE Fragment load(const Tile& tile, int line, int k, int lane) {
    Vector<Native<u32, 4>, READS> reads;
    TP_UNROLL
    for (int i = 0; i < READS; ++i) {
      int from = k + depth(lane, i * WIDTH);
      if constexpr (Tile::K_MAJOR && requires { tile.base; })
        reads[i] = *reinterpret_cast<const Native<u32, 4>*>(tile.at(line, from));
      else reads[i] = bit_cast<Native<u32, 4>>(tile.template read<WIDTH>(line, from));
    }
    return bit_cast<Fragment>(reads);
  }
};

// With no transposing read from LDS, operands that run along M or N are turned on their way in.
// A view opts out by declaring AS_STORED.
template <class T, int Side, class View, int Rows, int Depth>
  requires(!View::K_MAJOR && !requires { View::AS_STORED; })
struct TileFor<MatrixCore<T, Side>, View, Rows, Depth> {
  using type = TransposedTile<T, Rows, Depth>;
};

}  // namespace tile
