// Epilogues: what happens to a sum on its way to the output. epilogue.py writes one functor a stage.
#pragma once
#include "core.hpp"

namespace tile {

enum class Operand { none, scalar, column, matrix, gate };

constexpr f32 LOG2_E = 1.44269504f;

TP_DEVICE f32 sigmoid(f32 x) { return fast_reciprocal(1 + fast_exp2(-LOG2_E * x)); }
TP_DEVICE f32 silu(f32 x) { return x * sigmoid(x); }
TP_DEVICE f32 gelu_tanh(f32 x) { return x * sigmoid(x * (1.59576912f + 0.0713548163f * x * x)); }

// x times the normal distribution function. The polynomial is a minimax fit to the logarithm of that function's tail,
// and the result is within 1e-7.
TP_DEVICE f32 gelu(f32 x) {
  f32 a = clamped_size(x, 6);
  f32 high = 0.00803192798f + a * (-0.000755213783f + a * 3.15676079e-05f);
  f32 tail = fast_exp2(-0.999996066f + a * (-1.15117717f + a * (-0.458837479f + a * (-0.0533309244f + a * high))));
  return (x < 0 ? 0 : x) - a * tail;
}

// Where W adjacent results go: their offset in the output, and their first column.
struct Position {
  i64 offset, column;
  i64 gate_distance;  // from a column to its partner, before a gated stage
  i64 group = 0;      // which row of the column operands, where each group has its own
};

// With the values of the one matrix operand, which have been brought nearer.
struct StagedPosition : Position {
  const void* staged;
};

template <class... List> struct Stages {
  static constexpr bool GATED = false;
  template <class C, class X> static TP_DEVICE void apply(const auto&, const Position&, X&, X&) {}
  static TP_DEVICE void operands(const auto&, auto) {}
};

template <class First, class... Rest> struct Stages<First, Rest...> {
  static constexpr bool GATED = First::operand == Operand::gate || Stages<Rest...>::GATED;

  // C is the type of the operands. Stages before a gate apply to `partner` too.
  template <class C, class T, int W>
  static TP_DEVICE void apply(const auto& arguments, const auto& at, Vector<T, W>& x, Vector<T, W>& partner) {
    if constexpr (First::operand == Operand::gate) {
      TP_UNROLL for (int i = 0; i < W; ++i) x[i] = First::apply(x[i], partner[i]);
    } else {
      i64 column = at.column + at.group * at.gate_distance * (GATED ? 2 : 1);
      first<C>(arguments, at, column, x);
      if constexpr (GATED) first<C>(arguments, at, column + at.gate_distance, partner);
    }
    Stages<Rest...>::template apply<C>(arguments, at, x, partner);
  }

  // visit(kind, address) for each operand in memory.
  static TP_DEVICE void operands(const auto& arguments, auto visit) {
    if constexpr (First::operand != Operand::none && First::operand != Operand::gate) visit(First::operand, First::address(arguments));
    Stages<Rest...>::operands(arguments, visit);
  }

 private:
  template <class C, class T, int W> static TP_DEVICE void first(const auto& arguments, const auto& at, i64 column, Vector<T, W>& x) {
    if constexpr (First::operand == Operand::column || First::operand == Operand::matrix) {
      const C* operand = static_cast<const C*>(First::address(arguments));
      if constexpr (First::operand == Operand::column) operand += column;
      else if constexpr (requires { at.staged; }) operand = static_cast<const C*>(at.staged);
      else operand += at.offset;
      auto y = *reinterpret_cast<const Vector<C, W>*>(operand);
      TP_UNROLL for (int i = 0; i < W; ++i) x[i] = First::apply(x[i], T(to_float(y[i])));
    } else {
      T y = 0;
      if constexpr (First::operand == Operand::scalar) y = *static_cast<const f32*>(First::address(arguments));
      TP_UNROLL for (int i = 0; i < W; ++i) x[i] = First::apply(x[i], y);
    }
  }
};

enum class Scaling { none, tensor, row, block128 };

// The dequantisation factors of one operand. Those by block apply in the K loop, the others to the finished sum.
template <Scaling Mode, int BlockRows> struct Scales {
  static constexpr bool BY_BLOCK = Mode == Scaling::block128, WHOLE = Mode == Scaling::tensor || Mode == Scaling::row;
  const f32* values;
  i64 rows, blocks;

  TP_DEVICE Scales(const void* all, i64 batch, i64 rows, i64 depth) : rows(rows), blocks(ceil_div<i64>(depth, 128)) {
    i64 each = BY_BLOCK ? ceil_div<i64>(rows, BlockRows) * blocks : Mode == Scaling::row ? rows : 0;
    values = static_cast<const f32*>(all) + batch * each;
  }
  TP_DEVICE const f32* address(i64 row) const { return values + (Mode == Scaling::row ? row : 0); }
  TP_DEVICE f32 whole(i64 row) const { return WHOLE ? *address(row) : 1; }
  // Rows past the end belong to no result, so any factor will do.
  TP_DEVICE f32 block(i64 row, i64 k) const {
    return BY_BLOCK ? values[u64(lesser(row, rows - 1)) / BlockRows * blocks + u64(k) / 128] : 1;
  }
};

struct Unscaled {
  static constexpr bool BY_BLOCK = false;
  TP_DEVICE f32 whole(int, i64) const { return 1; }
};

// The rows of a tile of a row-major output.
struct StridedRows {
  i64 origin, ld;
  int count;
  TP_DEVICE bool has(int row) const { return row < count; }
  TP_DEVICE i64 offset(int row) const { return origin + row * ld; }
};

// One tile of the output, with all that is fused into it. Rows maps a tile's row to memory; those that it
// has come first.
// Factors has whole(row of the tile, column), and block(row of the tile, column, k) if BY_BLOCK.
template <class Traits, class Arguments, class Rows = StridedRows, class Factors = Unscaled> struct Output {
  using C = typename Traits::C;
  using Fused = typename Traits::Fused;
  static constexpr bool GATED = Fused::GATED, BY_BLOCK = Factors::BY_BLOCK;

  const Arguments& arguments;
  C* values;
  Rows rows;
  i64 first_column, end_column;
  bool aligned;  // all rows and operands, and both columns, are multiples of 16 bytes
  Factors factors = {};
  u32 group = 0;

  TP_DEVICE bool has(int row, int column) const { return rows.has(row) && first_column + column < end_column; }

  // W adjacent sums, at a place that the output has.
  template <int W, class Value>
  TP_DEVICE Vector<C, W> finish(int row, int column, const Vector<Value, W>& sums, const Vector<Value, W>& partners, auto... staged) const {
    if constexpr (same<C, i32>) {
      return sums;
    } else {
      i64 at = first_column + column;
      Vector<f32, W> x, partner;
      TP_UNROLL for (int i = 0; i < W; ++i) {
        x[i] = f32(sums[i]) * factors.whole(row, at + i);
        if constexpr (GATED) partner[i] = f32(partners[i]) * factors.whole(row, at + i + end_column);
      }
      Position position{rows.offset(row) + at, at, end_column, group};
      if constexpr (sizeof...(staged) > 0) Fused::template apply<C>(arguments, StagedPosition{position, staged...}, x, partner);
      else Fused::template apply<C>(arguments, position, x, partner);
      return narrow<C>(x);
    }
  }

  template <int W> TP_DEVICE void write(int row, int column, const Vector<C, W>& finished, bool wanted = true) const {
    store_if(values + rows.offset(row) + first_column + column, finished, wanted);
  }

  template <class Sums> TP_DEVICE void store(int row, int column, const Sums& sums, const Sums& partners) const {
    write(row, column, finish(row, column, sums, partners));
  }

  // The block factor of a column of the product, whose right half is the partners under a gate.
  template <int Columns> TP_DEVICE f32 block_factor(int row, int column, i64 k) const {
    if (GATED && column >= Columns / 2) return factors.block(row, first_column + column - Columns / 2 + end_column, k);
    return factors.block(row, first_column + column, k);
  }
};

}  // namespace tile
