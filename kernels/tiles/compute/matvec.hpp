// A strip of a weight matrix times one vector, straight from global memory.
//
// A team of up to 32 lanes takes STEP of K at a time. A kind of strip declares:
//   STEP, OWN, SHARERS   each lane holds OWN sums, and SHARERS adjacent lanes hold parts of the same ones
//   row(lane, i)         which of the strip's rows sum i is
//   Weights, Values      a lane's share of one step, and fetch_weights and fetch_values, which only start loads
//   multiply(sums, weights, values, gain)
// `row_at(r)` gives the matrix's row for the strip's, and keeps each aligned run of ROW_RUN rows together.
#pragma once
#include "arch/fetch.hpp"
#include "arch/wave.hpp"
#include "memory/weights.hpp"

namespace tile {

template <class T, int N> TP_DEVICE Vector<u32, N> load_words_or_zeros(const T* address, bool wanted) {
  return wanted ? *reinterpret_cast<const Vector<u32, N>*>(address) : Vector<u32, N>{};
}

TP_DEVICE Chunk<u32> stream_chunk(const u32* address, bool wanted) {
  return fetch_chunk<true>(Span<u32>{address, wanted});
}

// Plain weights. Eight lanes read a cache line of a row.
template <class Format, class X, int Rows, int Team> struct PlainStrip {
  enum { LENGTH = 4 * Format::PER_WORD, SHARERS = lesser(Team, 8), STEP = SHARERS * LENGTH };
  enum { ROW_RUN = Team / SHARERS, OWN = Rows / ROW_RUN };

  struct Weights {
    Chunk<u32> chunks[OWN];
    GroupFactors<Format> factors[OWN];
  };
  using Values = Vector<u32, LENGTH / 2>;

  static TP_DEVICE u32 row(u32 lane, int i) { return lane / SHARERS + i * ROW_RUN; }

  static TP_DEVICE Weights fetch_weights(const WeightMatrix<Format>& matrix, auto row_at, u32 k, u32 lane) {
    k += lane % SHARERS * LENGTH;
    Weights weights;
    TP_UNROLL
    for (int i = 0; i < OWN; ++i) {
      u32 at = row_at(i * ROW_RUN) + lane / SHARERS;
      weights.chunks[i] = stream_chunk(
          matrix.words + u64(at) * (matrix.depth / Format::PER_WORD) + k / Format::PER_WORD, k < matrix.depth);
      weights.factors[i] = matrix.factors(at, lesser(k, matrix.depth - 1));
    }
    return weights;
  }

  static TP_DEVICE Values fetch_values(const X* vector, u32 k, u32 depth, u32 lane) {
    k += lane % SHARERS * LENGTH;
    return load_words_or_zeros<X, LENGTH / 2>(vector + k, k < depth);
  }

  static TP_DEVICE void multiply(f32* sums, const Weights& weights, const Values& values, f32 gain) {
    auto x = bit_cast<Vector<X, LENGTH>>(values);
    f32 dots[OWN] = {}, total = 0;
    TP_UNROLL
    for (int word = 0; word < 4; ++word) {
      f32 wide[Format::PER_WORD];
      TP_UNROLL
      for (int j = 0; j < Format::PER_WORD; ++j) total += wide[j] = to_float(x[word * Format::PER_WORD + j]);
      TP_UNROLL
      for (int i = 0; i < OWN; ++i) {
        auto stored = unpack<typename Format::Stored>(weights.chunks[i][word]);
        TP_UNROLL
        for (int j = 0; j < Format::PER_WORD; ++j) dots[i] += stored[j] * wide[j];
      }
    }
    TP_UNROLL
    for (int i = 0; i < OWN; ++i) {
      if constexpr (same<typename Format::Stored, u4>) dots[i] -= weights.factors[i].zero() * total;
      sums[i] += dots[i] * (weights.factors[i].scale() * gain);
    }
  }
};

// Where a tile of `fragments` starts; see FRAGMENTS in scalings.py.
template <class Format> TP_DEVICE const u32* fragment_tile(const WeightMatrix<Format>& matrix, u32 row, u32 k) {
  return matrix.words + u64(row) * (matrix.depth / 8) + k * 2;
}

// `fragments` without NVIDIA's tensor cores. Piece p of a tile has 16 weights of each of the rows p / 4 and p / 4 + 8.
template <class Format, class X, int Rows, int Team> struct FragmentStrip {
  enum { STEP = 64, SHARERS = lesser(Team, 4), ROW_RUN = 16, PIECES = 32 / Team, TILES = Rows / 16 };
  enum { PER_EIGHT = 8 * SHARERS / Team, OWN = Rows / 8 * PER_EIGHT };  // a lane's sums among each eight rows

  struct Weights {
    Chunk<u32> chunks[TILES][PIECES];
    GroupFactors<Format> factors[OWN][2];
  };
  using Values = Vector<u32, 32 / SHARERS>;

  static TP_DEVICE u32 row(u32 lane, int i) { return lane / 4 + i % PER_EIGHT + i / PER_EIGHT * 8; }

  static TP_DEVICE Weights fetch_weights(const WeightMatrix<Format>& matrix, auto row_at, u32 k, u32 lane) {
    Weights weights;
    TP_UNROLL
    for (int at = 0; at < TILES * PIECES; ++at) {
      const u32* tile = fragment_tile(matrix, row_at(at / PIECES * 16), k);
      weights.chunks[at / PIECES][at % PIECES] = stream_chunk(tile + (lane + at % PIECES) * 4, k < matrix.depth);
    }
    TP_UNROLL
    for (int at = 0; at < 2 * OWN; ++at) {
      u32 in_matrix = row_at(row(0, at / 2) / 16 * 16) + row(lane, at / 2) % 16;
      weights.factors[at / 2][at % 2] = matrix.factors(in_matrix, lesser(k + at % 2 * 32, matrix.depth - 1));
    }
    return weights;
  }

  static TP_DEVICE Values fetch_values(const X* vector, u32 k, u32 depth, u32 lane) {
    Values values;
    TP_UNROLL
    for (int pair = 0; pair < 32 / SHARERS; ++pair)
      values[pair] = load_words_or_zeros<X, 1>(vector + k + (pair * SHARERS + lane % SHARERS) * 2, k < depth)[0];
    return values;
  }

  static TP_DEVICE void multiply(f32* sums, const Weights& weights, const Values& values, f32 gain) {
    TP_UNROLL
    for (int at = 0; at < TILES * PIECES * 4; ++at) {
      int tile = at / 4 / PIECES, piece = at / 4 % PIECES, word = at % 4;
      auto stored = unpack<typename Format::Stored>(weights.chunks[tile][piece][word]);
      // Nibbles `pair` and `pair + 4` are neighbours along K.
      TP_UNROLL
      for (int pair = 0; pair < 4; ++pair) {
        int i = (tile * 2 + pair % 2) * PER_EIGHT + piece / 4;
        auto x = bit_cast<Vector<X, 2>>(values[(word * 2 + pair / 2) * (4 / SHARERS) + piece % 4]);
        auto factors = weights.factors[i][word / 2];
        f32 zero = factors.zero(),
            dot = (stored[pair] - zero) * to_float(x[0]) + (stored[pair + 4] - zero) * to_float(x[1]);
        sums[i] += dot * (factors.scale() * gain);
      }
    }
  }
};

// One step of a strip's product. A `k` past the matrix's depth adds nothing.
template <class Format, class X> struct StripStep {
  WeightMatrix<Format> matrix;
  const X* vector;
  u32 k;
  f32 gain;
};

// The block's teams take the steps in turn, each with Depth in flight, and leave their sums in `totals` [teams, Rows].
// `step_at(index)` gives a StripStep, even past `steps`. No vector is read before `await_vectors()` has returned.
template <class Strip, int Rows, int Teams, int Team, int Depth>
TP_DEVICE void multiply_strip(u32 steps, auto step_at, auto row_at, auto await_vectors, f32* totals) {
  u32 lane = thread_id() % Team, team = thread_id() / Team;
  f32 sums[Strip::OWN] = {};
  TP_NO_UNROLL
  for (u32 first = team; first < steps; first += Teams * Depth) {
    typename Strip::Weights weights[Depth];
    typename Strip::Values values[Depth];
    TP_UNROLL
    for (int i = 0; i < Depth; ++i) {
      auto step = step_at(first + i * Teams);
      weights[i] = Strip::fetch_weights(step.matrix, row_at, step.k, lane);
    }
    await_vectors();
    TP_UNROLL
    for (int i = 0; i < Depth; ++i) {
      auto step = step_at(first + i * Teams);
      values[i] = Strip::fetch_values(step.vector, step.k, step.matrix.depth, lane);
    }
    TP_UNROLL
    for (int i = 0; i < Depth; ++i)
      if (first + i * Teams < steps) Strip::multiply(sums, weights[i], values[i], step_at(first + i * Teams).gain);
  }
  TP_UNROLL
  for (int i = 0; i < Strip::OWN; ++i) {
    f32 sum = wave_sum<Strip::SHARERS>(sums[i]);
    if (lane % Strip::SHARERS == 0) totals[team * Rows + Strip::row(lane, i)] = sum;
  }
}

}  // namespace tile
