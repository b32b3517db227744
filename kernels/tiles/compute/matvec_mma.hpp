// A strip of `fragments` times one vector, on NVIDIA's tensor cores; see matvec.hpp.
//
// A step is eight instructions of 16 along K. The vector's j-th 16 stand in column j of the right operand, and the
// other columns are zero. So each lane ends up with the sums over 32 of K, and applies one scale and zero point to
// them.
#pragma once
#include "arch/ptx.hpp"
#include "arch/widen_nvidia.hpp"
#include "compute/matvec.hpp"

namespace tile {

template <class Format, class X, int Rows, int Team> struct MmaStrip {
  enum { STEP = 128, SHARERS = 4, ROW_RUN = 16, TILES = Rows / 16, OWN = 2 * TILES };
  static constexpr bool INTEGERS = same<typename Format::Stored, u4>;
  static_assert(Team == 32);

  struct Weights {
    Chunk<u32> chunks[TILES][2];
    GroupFactors<Format> factors[OWN];
  };
  using Values = Vector<u32, 2>;

  static TP_DEVICE u32 row(u32 lane, int i) { return lane / 4 + i * 8; }

  static TP_DEVICE Weights fetch_weights(const WeightMatrix<Format>& matrix, auto row_at, u32 k, u32 lane) {
    Weights weights;
    TP_UNROLL
    for (int i = 0; i < OWN; ++i) {
      u32 first = row_at(i / 2 * 16), along = k + i % 2 * 64;
      weights.chunks[i / 2][i % 2] = stream_chunk(fragment_tile(matrix, first, along) + lane * 4, along < matrix.depth);
      weights.factors[i] = matrix.factors(first + row(lane, i % 2), lesser(k + lane % 4 * 32, matrix.depth - 1));
    }
    return weights;
  }

  static TP_DEVICE Values fetch_values(const X* vector, u32 k, u32 depth, u32 lane) {
    k += lane / 4 * 16 + lane % 4 * 2;
    return {load_words_or_zeros<X, 1>(vector + k, k < depth)[0],
            load_words_or_zeros<X, 1>(vector + k + 8, k < depth)[0]};
  }

  static TP_DEVICE void multiply(f32* sums, const Weights& weights, const Values& values, f32 gain) {
    f32 dots[TILES][4] = {}, totals[4] = {};
    TP_UNROLL
    for (int word = 0; word < 8; ++word) {
      bool own = thread_id() % 32 / 4 == word;
      TP_UNROLL
      for (int tile = 0; tile < TILES; ++tile)
        mma<X>(dots[tile], widened(weights.chunks[tile][word / 4][word % 4]), own ? values[0] : 0, own ? values[1] : 0);
    }
    // Integers still have biased_pair's bias, which comes off with the zero point, times the vector's own sum.
    constexpr u32 ONES = same<X, bf16> ? 0x3f803f80 : 0x3c003c00, BIAS = same<X, bf16> ? 128 : 1024;
    if constexpr (INTEGERS) mma<X>(totals, Vector<u32, 4>{ONES, ONES, ONES, ONES}, values[0], values[1]);
    TP_UNROLL
    for (int i = 0; i < OWN; ++i) {
      f32 dot = dots[i / 2][i % 2 * 2] + dots[i / 2][i % 2 * 2 + 1];
      if constexpr (INTEGERS) dot -= f32(BIAS + weights.factors[i].zero()) * (totals[0] + totals[1]);
      sums[i] += dot * (weights.factors[i].scale() * gain);
    }
  }

 private:
  static TP_DEVICE Vector<u32, 4> widened(u32 word) {
    Vector<u32, 4> pairs;
    TP_UNROLL
    for (int i = 0; i < 4; ++i) {
      if constexpr (INTEGERS) pairs[i] = biased_pair<X>(word >> 4 * i);
      else pairs[i] = fp4_pair(word, i);
    }
    return pairs;
  }
};

}  // namespace tile
