// The host's multiply-add atom: a BLAS micro-kernel whose results fill the SIMD registers.
#pragma once
#include "arch/atoms/atom.hpp"

namespace tile {

template <class T, int Rows, int Columns, int Depth> struct Simd : SynchronousAtom {
  static constexpr int M = Rows, N = Columns, K = Depth, LANES = 1, VALUES = M * N, RUN = 4;
  using Value = accumulator_of<T>;
  using Accumulator = Vector<Value, VALUES>;
  typedef Value Line __attribute__((vector_size(N * sizeof(Value)), aligned(4)));

  struct A {
    Value at[M][K];
  };
  struct B {
    alignas(64) Value at[K][N];
  };

  static TP_DEVICE constexpr int row(int, int i) { return i / N; }
  static TP_DEVICE constexpr int column(int, int i) { return i % N; }

  template <class Tile> static TP_DEVICE A load_a(const Tile& tile, int first, int k0, int) {
    A a;
    TP_NO_UNROLL
    for (int m = 0; m < M; ++m)
      for (int k = 0; k < K; ++k) a.at[m][k] = widen(*tile.at(first + m, k0 + k));
    return a;
  }
  template <class Tile> static TP_DEVICE B load_b(const Tile& tile, int first, int k0, int) {
    B b;
    TP_NO_UNROLL
    for (int k = 0; k < K; ++k)
      for (int n = 0; n < N; ++n) b.at[k][n] = widen(*tile.at(first + n, k0 + k));
    return b;
  }

  static TP_DEVICE void multiply(Accumulator& c, const A& a, const B& b) {
    Line sums[M];
    TP_COPY_BYTES(sums, &c, sizeof(c));
    TP_NO_UNROLL
    for (int k = 0; k < K; ++k) {
      Line line;
      TP_COPY_BYTES(&line, b.at[k], sizeof(line));
      TP_UNROLL_BY(M)
      for (int m = 0; m < M; ++m) sums[m] += a.at[m][k] * line;
    }
    TP_COPY_BYTES(&c, sums, sizeof(c));
  }
};

}  // namespace tile
