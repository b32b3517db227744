// Element-wise stages, and their composition into an epilogue. kernels/epilogue.py writes one functor a stage.
#pragma once
#include "core.hpp"

namespace tile {

enum class Operand { none, scalar, column, matrix, gate, fp32_column };

constexpr f32 LOG2_E = 1.44269504f;

TP_DEVICE f32 sigmoid(f32 x) { return fast_reciprocal(1 + fast_exp2(-LOG2_E * x)); }
TP_DEVICE f32 silu(f32 x) { return x * sigmoid(x); }
TP_DEVICE f32 gelu_tanh(f32 x) { return x * sigmoid(x * (1.59576912f + 0.0713548163f * x * x)); }

// gpt-oss's gate. A NaN stays one.
TP_DEVICE f32 swiglu_clamped(f32 gate, f32 up) {
  gate = lesser(7.f, gate);
  return gate * sigmoid(1.702f * gate) * (greater(-7.f, lesser(7.f, up)) + 1);
}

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
      TP_UNROLL
      for (int i = 0; i < W; ++i) x[i] = First::apply(x[i], partner[i]);
    } else {
      i64 column = at.column + at.group * at.gate_distance * (GATED ? 2 : 1);
      first<C>(arguments, at, column, x);
      if constexpr (GATED) first<C>(arguments, at, column + at.gate_distance, partner);
    }
    Stages<Rest...>::template apply<C>(arguments, at, x, partner);
  }

  // visit(kind, address) for each operand of the output's type, and each scalar.
  static TP_DEVICE void operands(const auto& arguments, auto visit) {
    if constexpr (First::operand != Operand::none && First::operand != Operand::gate &&
                  First::operand != Operand::fp32_column)
      visit(First::operand, First::address(arguments));
    Stages<Rest...>::operands(arguments, visit);
  }

 private:
  template <class C, class T, int W>
  static TP_DEVICE void first(const auto& arguments, const auto& at, i64 column, Vector<T, W>& x) {
    if constexpr (First::operand == Operand::column || First::operand == Operand::matrix) {
      const C* operand = static_cast<const C*>(First::address(arguments));
      if constexpr (First::operand == Operand::column) operand += column;
      else if constexpr (requires { at.staged; }) operand = static_cast<const C*>(at.staged);
      else operand += at.offset;
      auto y = *reinterpret_cast<const Vector<C, W>*>(operand);
      TP_UNROLL
      for (int i = 0; i < W; ++i) x[i] = First::apply(x[i], T(to_float(y[i])));
    } else if constexpr (First::operand == Operand::fp32_column) {
      auto y = *reinterpret_cast<const Vector<f32, W>*>(static_cast<const f32*>(First::address(arguments)) + column);
      TP_UNROLL
      for (int i = 0; i < W; ++i) x[i] = First::apply(x[i], T(y[i]));
    } else {
      T y = 0;
      if constexpr (First::operand == Operand::scalar) y = *static_cast<const f32*>(First::address(arguments));
      TP_UNROLL
      for (int i = 0; i < W; ++i) x[i] = First::apply(x[i], y);
    }
  }
};

}  // namespace tile
