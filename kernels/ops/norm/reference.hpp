// The reference for the norm. A thread takes a row.
// A right kernel may round to 16 bits where separate operators would: the sum, the normalised value and the result.
#pragma once
#include "tiles/reference.hpp"

namespace tile {

// The mean and the factor that normalise the elements input(column).
template <class Traits> struct RowMoments {
  f64 mean = 0, factor = 1, typical = 0;

  TP_DEVICE RowMoments(const auto& g, auto input) {
    if (!Traits::normalises) return;
    f64 squares = 0;
    for (i64 column = 0; Traits::centres && column < g.columns; ++column) mean += input(column);
    mean /= g.columns;
    for (i64 column = 0; column < g.columns; ++column) squares += (input(column) - mean) * (input(column) - mean);
    factor = 1 / exact::sqrt(squares / g.columns + g.eps);
    typical = exact::sqrt(squares / g.columns + mean * mean);
  }
  TP_DEVICE f64 normalise(f64 x) const { return (x - mean) * factor; }
};

template <class Traits> TP_DEVICE void norm_reference(const auto& g, char*) {
  using T = typename Traits::T;
  i64 row = i64(block_id()) * Traits::threads + thread_id();
  if (row >= g.rows) return;
  auto sum = [&](i64 column) {
    f64 x = element_at<T>(g.x, row * g.ldx + column);
    if constexpr (Traits::adds) x += element_at<T>(g.residual, row * g.columns + column);
    return x;
  };
  auto rounded_sum = [&](i64 column) { return to_double(from_float<T>(f32(sum(column)))); };
  RowMoments<Traits> moments(g, sum), rounded_moments(g, rounded_sum);
  f64 fp32_error = 0x1p-19 + 0x1p-24 * exact::sqrt(g.columns);
  Peak peak;

  for (i64 column = 0; column < g.columns; ++column) {
    i64 at = row * g.columns + column;
    f64 total = sum(column), value = moments.normalise(total);
    f64 error = exact::abs(rounded_moments.normalise(rounded_sum(column)) - value) + fp32_error * exact::abs(value);
    if constexpr (Traits::adds)
      static_cast<Expected*>(g.residual_expected)[at] = {
          f32(total), f32(rounding_error<T>(exact::abs(total)) + 0x1p-22 * exact::abs(total))};
    if constexpr (Traits::centres) error += fp32_error * moments.typical * moments.factor;
    auto round = [&] { error += rounding_error<T>(exact::abs(value) + error); };
    if constexpr (Traits::normalises) round();
    if constexpr (Traits::weighted) {
      f64 weight = element_at<T>(g.weight, column) + Traits::plus_one;
      value *= weight;
      error *= exact::abs(weight);
      round();
    }
    if constexpr (Traits::biased) {
      value += element_at<T>(g.bias, column);
      round();
    }
    static_cast<Expected*>(g.y_expected)[at] = {f32(value), f32(error)};

    if constexpr (Traits::by_row || Traits::by_block) {
      peak.add(value, error);
      if (column + 1 == g.columns || (Traits::by_block && column % 128 == 127)) {
        i64 place = row;
        if constexpr (Traits::by_block) place = row * g.scale_row_stride + column / 128 * g.scale_block_stride;
        static_cast<Expected*>(g.y_scale_expected)[place] = peak.scale<typename Traits::Out>();
        peak = {};
      }
    }
  }
}

}  // namespace tile
