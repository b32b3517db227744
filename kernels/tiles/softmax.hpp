// The online softmax: weights for one tile of scores at a time, in base 2.
#pragma once
#include "rows.hpp"

namespace tile {

TP_DEVICE f32 minus_infinity() { return bit_cast<f32>(0xff800000u); }

// One instruction, where `greater` takes two.
TP_DEVICE f32 maximum(f32 a, f32 b) {
#ifdef __clang__
  return __builtin_fmaxf(a, b);
#else
  return fmaxf(a, b);
#endif
}

// A row's weights are exp2(scale * score - peak), and sum to `total`. A row with no weights has a total of zero.
struct Normaliser {
  f32 peak, total;

  TP_DEVICE f32 factor() const { return total == 0 ? 0 : fast_reciprocal(total); }
  TP_DEVICE f32 log2_sum() const { return peak + fast_log2(total); }
};

template <class Scores> struct Softmax {
  using Rows = LaneRows<Scores>;
  static constexpr int COUNT = Rows::COUNT;
  // The peak follows the largest score only once that is this many powers of two above it, so that rescaling is rare.
  static constexpr f32 SLACK = 8;
  // Finite, so that a row whose scores are all masked never subtracts infinity from infinity.
  static constexpr f32 LOWEST = -3e38f;

  f32 peak[COUNT], total[COUNT];  // totals are of this lane's columns
  f32 decay[COUNT];               // what the last `absorb` did to the earlier weights

  TP_DEVICE Softmax() {
    TP_UNROLL for (int r = 0; r < COUNT; ++r) peak[r] = LOWEST, total[r] = 0;
  }

  // Turns scores into weights. `scale` is positive.
  TP_DEVICE void absorb(Scores& scores, f32 scale) {
    auto larger = [](f32 a, f32 b) { return maximum(a, b); };
    TP_UNROLL for (int r = 0; r < COUNT; ++r) {
      f32 highest = scale * Rows::share(Rows::fold(scores, r, larger), larger);
      f32 next = highest > peak[r] + SLACK ? highest : peak[r];
      decay[r] = fast_exp2(peak[r] - next), peak[r] = next;
    }
    TP_UNROLL for (int r = 0; r < COUNT; ++r) {
      Rows::map(scores, r, [&](f32 score, int) { return fast_exp2(score * scale - peak[r]); });
      total[r] = total[r] * decay[r] + Rows::fold(scores, r, [](f32 a, f32 b) { return a + b; });
    }
  }

  TP_DEVICE bool decayed() const {
    bool any = false;
    TP_UNROLL for (int r = 0; r < COUNT; ++r) any |= decay[r] != 1;
    return any;
  }

  // Brings sums over the earlier weights to the present peaks.
  template <class Sums> TP_DEVICE void rescale(Sums& sums) const {
    TP_UNROLL for (int r = 0; r < COUNT; ++r) LaneRows<Sums>::map(sums, r, [&](f32 sum, int) { return sum * decay[r]; });
  }

  TP_DEVICE Normaliser finish(int r) const { return {peak[r], Rows::share(total[r], [](f32 a, f32 b) { return a + b; })}; }
};

}  // namespace tile
