// The online softmax: weights for one tile of scores at a time, in base 2.
#pragma once
#include "arch/wave.hpp"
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
  // A row's peak follows its largest score only once that is this many powers of two above it, so that rescaling is
  // rare.
  static constexpr f32 SLACK = 8;
  // A fused multiply-add subtracts the rounded product of the peak from the unrounded one of a score. Past this the
  // difference could take a weight out of range, so the row uses the scale's leading bit, whose products are exact.
  // That narrows the gaps between scores, but those that count are then as small as the scores' own rounding errors.
  static constexpr f32 HUGE = 0x1p24f;
  // Finite, so that a row whose scores are all masked never subtracts infinity from infinity.
  static constexpr f32 LOWEST = -1e38f;

  f32 scale;
  f32 peak[COUNT], row_sum[COUNT];  // the sums are of this lane's columns
  f32 correction[COUNT];            // what the last `update` did to the earlier weights

  // `scale` is positive.
  TP_DEVICE explicit Softmax(f32 scale) : scale(scale) {
    TP_UNROLL
    for (int r = 0; r < COUNT; ++r) {
      peak[r] = LOWEST * fast_reciprocal(maximum(scale, 1));
      row_sum[r] = 0;
    }
  }

  TP_DEVICE f32 rise(int r, f32 highest) const { return (highest - peak[r]) * scale; }
  TP_DEVICE bool outgrown(int r, f32 highest) const { return rise(r, highest) > SLACK; }

  // Takes note of a row's largest new score.
  TP_DEVICE void follow(int r, f32 highest) {
    f32 by = rise(r, highest);
    peak[r] = by > SLACK ? highest : peak[r];
    correction[r] = fast_exp2(by > SLACK ? -by : 0);
  }

  TP_DEVICE f32 leading_bit() const { return bit_cast<f32>(bit_cast<u32>(scale) & 0x7f800000); }

  // A weight is exp2(score * factor - offset).
  struct Exponent {
    f32 factor, offset;
  };
  TP_DEVICE Exponent exponent(int r, f32 leading_bit) const {
    f32 row_max = peak[r] * scale, factor = row_max < HUGE && row_max > -HUGE ? scale : leading_bit;
    return {factor, peak[r] * factor};
  }

  // Turns scores into weights. Lanes compare their maxima only in the rare step where one passes its peak.
  TP_DEVICE void update(Scores& scores) {
    auto larger = [](f32 a, f32 b) { return maximum(a, b); };
    f32 leading = leading_bit();
    f32 own[COUNT];
    bool rises = false;
    TP_UNROLL
    for (int r = 0; r < COUNT; ++r) {
      own[r] = Rows::fold(scores, r, larger);
      rises |= outgrown(r, own[r]);
      correction[r] = 1;
    }
    if (any_lane_may(rises)) {
      TP_UNROLL
      for (int r = 0; r < COUNT; ++r) follow(r, Rows::share(own[r], larger));
    }
    TP_UNROLL
    for (int r = 0; r < COUNT; ++r) {
      Exponent by = exponent(r, leading);
      Rows::map(scores, r, [&](f32 score, int) { return fast_exp2(score * by.factor - by.offset); });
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
    // The maximum keeps the compiler from fusing the product, unrounded, into a later subtraction.
    return {maximum(peak[r] * scale, 2 * LOWEST), Rows::share(row_sum[r], [](f32 a, f32 b) { return a + b; })};
  }
};

}  // namespace tile
