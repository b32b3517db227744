// NVIDIA tensor cores from sm80 on: mma.sync, fed by ldmatrix. One atom is two 16x8 instructions side by side.
#pragma once
#include "arch/atoms/atom.hpp"
#include "arch/ptx.hpp"

namespace tile {

// Results lie alike for mma.sync and wgmma: a warp holds 16 rows, in blocks of 8 columns.
struct TensorCoreLayout {
  static constexpr int RUN = 2;
  static TP_DEVICE constexpr int row(int lane, int i) { return lane / 32 * 16 + lane % 32 / 4 + i / 2 % 2 * 8; }
  static TP_DEVICE constexpr int column(int lane, int i) { return i / 4 * 8 + lane % 4 * 2 + i % 2; }
};

template <class T> struct MmaSync : SynchronousAtom, TensorCoreLayout {
  static constexpr int M = 16, N = 16, K = 32 / sizeof(T), LANES = 32, VALUES = 8;
  using Value = accumulator_of<T>;
  using Accumulator = Vector<Value, VALUES>;
  // Four blocks of 8 rows by 16 bytes: first down the rows, then along K.
  using Fragment = Vector<u32, 4>;

  template <class Tile> static TP_DEVICE Fragment load_a(const Tile& tile, int first, int k, int lane) {
    if constexpr (Tile::K_MAJOR) {
      return load_matrices<false>(tile.at(first + lane % 16, k + lane / 16 * (K / 2)));
    } else if constexpr (sizeof(T) == 2) {
      return load_matrices<true>(tile.at(first + (lane & 8), k + lane % 8 + lane / 16 * 8));
    } else {
      constexpr int PER_WORD = 4 / sizeof(T);
      Fragment fragment;
      TP_UNROLL
      for (int i = 0; i < 4; ++i) {
        fragment[i] = bit_cast<u32>(
            tile.template read<PER_WORD>(first + i % 2 * 8 + lane / 4, k + i / 2 * (K / 2) + lane % 4 * PER_WORD));
      }
      return fragment;
    }
  }
  template <class Tile> static TP_DEVICE Fragment load_b(const Tile& tile, int first, int k, int lane) {
    return load_a(tile, first, k, lane);
  }

  static TP_DEVICE void multiply(Accumulator& c, const Fragment& a, const Fragment& b) {
    if constexpr (same<T, f32>) {
      // Three tf32 products keep fp32's precision. They are summed apart, since tensor cores truncate as they add.
      Split x(a), y(b);
      Accumulator sum{};
      issue(sum, x.low, y.high);
      issue(sum, x.high, y.low);
      issue(sum, x.whole, y.whole);
      TP_UNROLL
      for (int i = 0; i < VALUES; ++i) c[i] += sum[i];
    } else {
      issue(c, a, b);
    }
  }

 private:
  static TP_DEVICE void issue(Accumulator& c, const Fragment& a, const Fragment& b) {
    mma<T>(&c[0], a, b[0], b[2]);
    mma<T>(&c[4], a, b[1], b[3]);
  }

  // x = high + low. An infinity takes part in `whole` alone, or it would meet a zero and give NaN.
  struct Split {
    Fragment whole, high, low;
    TP_DEVICE Split(const Fragment& words) {
      TP_UNROLL
      for (int i = 0; i < 4; ++i) {
        bool tame = (words[i] & 0x7fffffff) < 0x7f7ff000;
        high[i] = tame ? (words[i] + 0x1000) & 0xffffe000 : 0;
        low[i] = tame ? bit_cast<u32>(bit_cast<f32>(words[i]) - bit_cast<f32>(high[i])) : 0;
        whole[i] = tame ? high[i] : words[i];
      }
    }
  };
};

// The atom over twice the depth, for tiles that give whole chunks of 16 bytes and have no ldmatrix. A lane's chunk is
// not the K that the instruction expects there, but it is the same K on both sides, and a sum's order is free.
template <class Narrow> struct ByChunks : Narrow {
  static constexpr int K = 2 * Narrow::K;
  struct Fragment {
    Vector<u32, 4> upper, lower;
  };

  template <class Tile> static TP_DEVICE Fragment load_a(const Tile& tile, int first, int k, int lane) {
    auto chunk = [&](int row) {
      return bit_cast<Vector<u32, 4>>(tile.template read<K / 4>(row, k + lane % 4 * (K / 4)));
    };
    return {chunk(first + lane / 4), chunk(first + lane / 4 + 8)};
  }
  template <class Tile> static TP_DEVICE Fragment load_b(const Tile& tile, int first, int k, int lane) {
    return load_a(tile, first, k, lane);
  }

  static TP_DEVICE void multiply(typename Narrow::Accumulator& c, const Fragment& a, const Fragment& b) {
    TP_UNROLL
    for (int i = 0; i < 4; i += 2) {
      Narrow::multiply(c, {a.upper[i], a.lower[i], a.upper[i + 1], a.lower[i + 1]},
                       {b.upper[i], b.lower[i], b.upper[i + 1], b.lower[i + 1]});
    }
  }
};

}  // namespace tile
