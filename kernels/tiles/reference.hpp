// References: double-precision results and their tolerances. They share no view, atom or pipeline with the kernels.
//
// For each tensor X that is written, a reference writes X_expected: one Expected an element, dense. It reads the flag
// `exact`. If that is set, inputs are small integers and scales are powers of two, so sums have no error. If not, float
// inputs are uniform in [-1, 1], integers and 4-bit types take any value of a byte or nibble, and scales are in
// [0.5, 1.5], or are e8m0's 0.5, 1 and 2.
//
// Of a quantised result a reference gives the value before quantising, and the error up to there. The verifier adds
// saturation and rounding, under the scale that the kernel wrote.
#pragma once
#include "epilogues/output.hpp"

namespace tile {

// A negative tolerance means that the element must stay untouched.
struct Expected {
  f32 value, tolerance;
};

// Whether the inputs hold a few infinities. Kernels are not held to the results that those change. So where a right
// kernel may multiply an input by zero, as with padding or a mask, a reference has to do so too when this is set.
TP_DEVICE bool has_infinities(const auto& arguments) { return static_cast<const i32*>(arguments.exact)[4]; }

// From series, since no maths library is linked.
namespace exact {

TP_DEVICE f64 abs(f64 x) { return x < 0 ? -x : x; }

TP_DEVICE f64 sqrt(f64 x) {
  if (x <= 0) return 0;
  f64 root = bit_cast<f64>((bit_cast<u64>(x) >> 1) + (1023ull << 51));
  for (int i = 0; i < 5; ++i) root = (root + x / root) / 2;
  return root;
}

TP_DEVICE f64 exp(f64 x) {
  if (!(x >= -700)) return x == x ? 0 : x;
  x = lesser(x, 700.0);
  constexpr f64 LN2 = 0.6931471805599453;
  i64 power = i64(x / LN2);
  f64 rest = x - power * LN2, sum = 1;
  TP_UNROLL
  for (int i = 16; i > 0; --i) sum = 1 + sum * rest * (1.0 / i);
  return sum * bit_cast<f64>(u64(power + 1023) << 52);
}

// The normal distribution function.
TP_DEVICE f64 phi(f64 x) {
  if (abs(x) > 7) return x > 0;
  f64 term = x, sum = x;
  for (int i = 3; abs(term) > 1e-15 * abs(sum); i += 2) sum += term *= x * x / i;
  return 0.5 + sum * exp(-x * x / 2) * 0.3989422804014327;
}

TP_DEVICE f64 silu(f64 x) { return x / (1 + exp(-x)); }
TP_DEVICE f64 gelu(f64 x) { return x * phi(x); }
TP_DEVICE f64 gelu_tanh(f64 x) { return x / (1 + exp(-2 * 0.7978845608028654 * (x + 0.044715 * x * x * x))); }
TP_DEVICE f64 swiglu_clamped(f64 gate, f64 up) {
  return silu(1.702 * lesser(7.0, gate)) / 1.702 * (greater(-7.0, lesser(7.0, up)) + 1);
}

}  // namespace exact

template <class T> TP_DEVICE f64 to_double(T x) { return to_float(x); }

template <class T> constexpr int bits_of = same<T, i4> || same<T, u4> || same<T, fp4> ? 4 : 8 * sizeof(T);
template <class T> constexpr bool is_integer = same<T, i8> || same<T, u8> || same<T, i4> || same<T, u4>;

// Element `index` of an array of any type, 4-bit ones too.
template <class T> TP_DEVICE f64 element_at(const void* values, i64 index) {
  if constexpr (bits_of<T> == 4) return to_double(T{u8(static_cast<const u8*>(values)[index >> 1] >> (index & 1) * 4)});
  else return to_double(static_cast<const T*>(values)[index]);
}

// Batches of `rows` x `depth` elements, in a Format that `format_source` in families/reference.py describes.
// Scales are indexed afresh from their documented shapes, and not as the kernels do it.
template <class Format> struct QuantisedMatrices {
  const void *values, *scales, *zeros;
  i64 rows, depth;

  // As it is in memory. `start` is its matrix's first element, and lines are `ld` apart.
  TP_DEVICE f64 stored(i64 start, i64 ld, i64 line, i64 along) const {
    return element_at<typename Format::T>(values, start + Format::offset(line, along, ld));
  }

  TP_DEVICE f64 dequantised(f64 stored, i64 batch, i64 row, i64 k) const {
    f64 value = stored - Format::zero_point;
    if constexpr (Format::scaled) {
      i64 at = 0;
      if constexpr (Format::group_batches) at = batch / Format::group_batches;
      auto within = [&](i64 group, i64 size, i64 index) {
        if (group) at = at * ceil_div(size, group) + index / group;
      };
      if constexpr (!Format::scales_transposed) within(Format::group_rows, rows, row);
      within(Format::group_depth, depth, k);
      if constexpr (Format::scales_transposed) within(Format::group_rows, rows, row);
      if constexpr (Format::has_zeros) value -= element_at<typename Format::Zero>(zeros, at);
      value *= element_at<typename Format::Scale>(scales, at);
    }
    return value;
  }
};

// The most that rounding to T moves a value: half the spacing of T's numbers there. For 8-bit results, see above.
template <class T> TP_DEVICE f64 rounding_error(f64 value) {
  f64 binade = bit_cast<f64>(bit_cast<u64>(value) & 0x7ffull << 52);
  if constexpr (same<T, bf16>) return binade * 0x1p-8;
  else if constexpr (same<T, f16>) return greater(binade * 0x1p-11, 0x1p-25);
  else return binade * 0x1p-24;
}

// A bound on the error of summing `depth` products of random T in fp32, in any order.
template <class T> TP_DEVICE f64 summation_error(i64 depth) {
  f64 root = exact::sqrt(depth), rounding = 0x1p-21 * depth;
  if constexpr (same<T, i8>) {
    return 0;
  } else if constexpr (same<T, f32>) {
    return rounding;
  }
  // Matrix cores truncate, so their errors add up rather than cancel.
  else if constexpr (sizeof(T) == 2) {
    return rounding + 0x1p-26 * depth * root;
  }
  // They keep only about 14 bits inside a run of fp8 products.
  else {
    return rounding + 0x1p-26 * depth * root + 0x1p-8 * root;
  }
}

// A bound on the error of summing `depth` products of random operands in two Formats.
template <class A, class B> TP_DEVICE f64 product_error(i64 depth) {
  using TA = typename A::T;
  using TB = typename B::T;
  constexpr bool INTEGERS = is_integer<TA> && is_integer<TB>, SCALED = A::scaled || B::scaled;
  // Operands of two types meet in the wider, and two narrow ones as fp8 do.
  using Wider = choose<(bits_of<TA> >= bits_of<TB>), TA, TB>;
  using Narrower = choose<(bits_of<TA> >= bits_of<TB>), B, A>;
  f64 error = INTEGERS ? 0 : summation_error<choose<(bits_of<Wider> > 8), Wider, fp8>>(depth);
  if constexpr (SCALED) error += summation_error<f32>(depth);
  // Narrow weights may be dequantised to the activations' 16 bits. Those roundings have random signs.
  if constexpr (bits_of<Wider> == 16 && bits_of<typename Narrower::T> < 16 && Narrower::scaled)
    error += rounding_error<Wider>(1) * exact::sqrt(depth);
  return error * A::largest * B::largest * (SCALED ? A::largest_scale * B::largest_scale : 1);
}

// What a sum that is known to within `error` may become under the epilogue, as a C. `partner` is for gated ones.
template <class Fused, class C>
TP_DEVICE Expected expect(const auto& arguments, const Position& at, f64 sum, f64 error, f64 partner = 0) {
  auto fused = [&](f64 x, f64 y) {
    Vector<f64, 1> left{x}, right{y};
    Fused::template apply<C>(arguments, at, left, right);
    return left[0];
  };
  f64 value = fused(sum, partner), spread = 0;
  // The epilogue runs in fp32, with fast exponentials: as if its input had a few more units of error.
  f64 slack = same<Fused, Stages<>> ? 0 : 0x1p-20;
  f64 dx = error + slack * (exact::abs(sum) + 1), dy = error + slack * (exact::abs(partner) + 1);
  TP_NO_UNROLL
  for (int corner = 0; corner < (Fused::GATED ? 4 : 2); ++corner) {
    spread = greater(
        spread, exact::abs(fused(corner & 1 ? sum + dx : sum - dx, corner & 2 ? partner + dy : partner - dy) - value));
  }
  spread += slack * (exact::abs(value) + exact::abs(sum) * (Fused::GATED ? exact::abs(partner) + 1 : 1) / 4);
  f64 top = exact::abs(value) + spread;
  if (same<C, f16> && top >= 65520) {
    // Past fp16's range the result is infinite; at its edge either answer is right.
    constexpr u32 INFINITE = 0x7f800000;
    if (exact::abs(value) - spread < 65520) return {f32(value), bit_cast<f32>(INFINITE)};
    return {bit_cast<f32>(value < 0 ? INFINITE | 1u << 31 : INFINITE), 0};
  }
  // The last term pays for storing the value itself as an f32.
  return {f32(value), f32(spread + rounding_error<C>(top) + exact::abs(value - f32(value)))};
}

// Each thread of a reference sums REFERENCE_SIDE squared results, which reuses each load that often.
constexpr int REFERENCE_SIDE = 8;

// Sums a(row, k) b(column, k) over k in [0, depth) for rows x columns results, and calls finish(row, column, sum)
// on those of patch number `patch`. There are ceil(rows / 8) ceil(columns / 8) patches.
// Under a gate `columns` is the output's, and finish also gets the sum at column + columns.
// Exact inputs sum exactly in an f32 too, which is much faster. With a Run, which must divide the depth, that many
// adjacent k are unrolled, so that a and b can share one load among them.
template <bool Gated = false, class Sum = f64, int Run = 1>
TP_DEVICE void reference_patch(i64 patch, i64 rows, i64 columns, i64 depth, auto a, auto b, auto finish) {
  constexpr int SIDE = REFERENCE_SIDE;
  // Neighbours go down a band of four patches, so that a wave's loads touch 12 cache lines in place of 33.
  i64 band = 4 * ceil_div<i64>(columns, SIDE), top = patch / band * 4;
  i64 height = greater<i64>(lesser<i64>(ceil_div<i64>(rows, SIDE) - top, 4), 1);
  i64 row = (top + patch % band % height) * SIDE, column = patch % band / height * SIDE;
  f64 kept[Gated ? 2 : 1][SIDE][SIDE];
  TP_NO_UNROLL
  for (int half = 0; half < (Gated ? 2 : 1); ++half) {
    Sum sums[SIDE][SIDE] = {};
    for (i64 run = 0; run < depth / Run; ++run) {
      TP_UNROLL
      for (int step = 0; step < Run; ++step) {
        i64 k = run * Run | step;
        Sum right[SIDE];
        TP_UNROLL
        for (int j = 0; j < SIDE; ++j) right[j] = b(lesser(column + j, columns - 1) + half * columns, k);
        TP_UNROLL
        for (int i = 0; i < SIDE; ++i) {
          Sum left = a(lesser(row + i, rows - 1), k);
          TP_UNROLL
          for (int j = 0; j < SIDE; ++j) sums[i][j] += left * right[j];
        }
      }
    }
    TP_UNROLL
    for (int i = 0; i < SIDE * SIDE; ++i) kept[half][i / SIDE][i % SIDE] = sums[i / SIDE][i % SIDE];
  }
  TP_NO_UNROLL
  for (int at = 0; at < SIDE * SIDE; ++at) {
    int i = at / SIDE, j = at % SIDE;
    if (row + i < rows && column + j < columns) finish(row + i, column + j, kept[0][i][j], kept[Gated][i][j]);
  }
}

// The bounds of the largest size among values that share a scale. A kernel needs some floor for a group of zeros,
// and vLLM's is 2^-9.
struct Peak {
  f64 least = 0, most = 0x1p-9;

  TP_DEVICE void add(f64 value, f64 error) {
    least = greater(least, exact::abs(value) - error);
    most = value == value && most == most ? greater(most, exact::abs(value) + error) : value + most;
  }
  template <class Q> TP_DEVICE Expected scale() const {
    f64 range = largest_of<Q>(), middle = (least + most) / 2;
    return {f32(middle / range), f32((most - middle + 0x1p-20 * middle) / range)};
  }
};

}  // namespace tile
