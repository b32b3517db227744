// The online softmax for CDNA's atoms, in which a lane's results lie in one row. A row's peak seldom moves, and only
// then do the lanes that share the row confer.
#pragma once
#include "arch/softmax_steps.hpp"
#include "compute/softmax.hpp"

namespace tile {

template <class Scores> struct LazySoftmax : Softmax<Scores> {
  using Base = Softmax<Scores>;
  static constexpr int VALUES = Scores::Atom::VALUES, SCORES = Scores::ACROSS * VALUES;
  static_assert(Base::COUNT == 1);

  typename Base::Exponent by;

  TP_DEVICE explicit LazySoftmax(f32 scale) : Base(scale), by(Base::exponent(0, Base::leading_bit())) {}

  static TP_DEVICE f32 score(const Scores& scores, int i) { return scores.acc[0][i / VALUES][i % VALUES]; }
  // The largest of a lane's scores up to pair i, given that of the earlier ones.
  static TP_DEVICE f32 highest(const Scores& scores, int i, f32 earlier) {
    return largest_of_three(i ? earlier : score(scores, 0), score(scores, 2 * i), score(scores, 2 * i + 1));
  }
  TP_DEVICE f32 power(const Scores& scores, int i) const {
    return __builtin_fmaf(score(scores, i), by.factor, -by.offset);
  }

  // Call it with the largest of a lane's new scores, before they are weighed.
  TP_DEVICE void keep_up(f32 highest, auto& sums) {
    if (__builtin_expect(!any_lane(Base::outgrown(0, highest)), 1)) return;
    if constexpr (Scores::Atom::M == 16) highest = larger_of_lanes<16>(highest);
    Base::follow(0, larger_of_lanes<32>(highest));
    by = Base::exponent(0, Base::leading_bit());
    this->row_sum[0] *= this->correction[0];
    Base::rescale(sums);
  }
  TP_DEVICE void keep_up(const Scores& scores, auto& sums) {
    f32 largest = 0;
    TP_UNROLL
    for (int i = 0; i < SCORES / 2; ++i) largest = highest(scores, i, largest);
    keep_up(largest, sums);
  }
};

}  // namespace tile
