// The online softmax: weights for one tile of scores at a time, in base 2.
#pragma once
#include "compute/rows.hpp"

namespace tile {

TP_DEVICE f32 minus_infinity() { return bit_cast<f32>(0xff800000u); }

// A row's weights are exp2(scale * score - row_max), and sum to `row_sum`. A row with no weights has a row_sum of zero.
struct RowStats {
  f32 row_max, row_sum;

  TP_DEVICE f32 factor() const { return row_sum == 0 ? 0 : fast_reciprocal(row_sum); }
  TP_DEVICE f32 log2_sum() const { return row_max + fast_log2(row_sum); }
};

template <class Scores> struct Softmax {
  using Rows = LaneRows<Scores>;
  static constexpr int COUNT = Rows::COUNT;
  // The row_max follows the largest score only once that is this many powers of two above it, so that rescaling is
  // rare.
  static constexpr f32 SLACK = 8;
  // Finite, so that a row whose scores are all masked never subtracts infinity from infinity.
  static constexpr f32 LOWEST = -3e38f;

  f32 row_max[COUNT], row_sum[COUNT];  // totals are of this lane's columns
  f32 correction[COUNT];               // what the last `update` did to the earlier weights

  TP_DEVICE Softmax() {
    TP_UNROLL
    for (int r = 0; r < COUNT; ++r) {
      row_max[r] = LOWEST;
      row_sum[r] = 0;
    }
  }

  // Turns scores into weights. `scale` is positive.
  TP_DEVICE void update(Scores& scores, f32 scale) {
    auto larger = [](f32 a, f32 b) { return maximum(a, b); };
    TP_UNROLL
    for (int r = 0; r < COUNT; ++r) {
      f32 highest = scale * Rows::share(Rows::fold(scores, r, larger), larger);
      f32 next = highest > row_max[r] + SLACK ? highest : row_max[r];
      correction[r] = fast_exp2(row_max[r] - next);
      row_max[r] = next;
    }
    TP_UNROLL
    for (int r = 0; r < COUNT; ++r) {
      Rows::map(scores, r, [&](f32 score, int) { return fast_exp2(score * scale - row_max[r]); });
      row_sum[r] = row_sum[r] * correction[r] + Rows::fold(scores, r, [](f32 a, f32 b) { return a + b; });
    }
  }

  TP_DEVICE bool needs_rescale() const {
    bool any = false;
    TP_UNROLL
    for (int r = 0; r < COUNT; ++r) any |= correction[r] != 1;
    return any;
  }

  // Brings sums over the earlier weights to the present maxima.
  template <class Sums> TP_DEVICE void rescale(Sums& sums) const {
    TP_UNROLL
    for (int r = 0; r < COUNT; ++r) LaneRows<Sums>::map(sums, r, [&](f32 sum, int) { return sum * correction[r]; });
  }

  TP_DEVICE RowStats finish(int r) const {
    return {row_max[r], Rows::share(row_sum[r], [](f32 a, f32 b) { return a + b; })};
  }
};

}  // namespace tile
