// For AMD loops whose instructions are placed one by one, so that their order does not depend on the compiler's
// version.
#pragma once
#include "core.hpp"

namespace tile {

template <int N> struct Constant {
  static constexpr int value = N;
  TP_DEVICE constexpr operator int() const { return N; }
};

template <class, int... I> struct Indices {
  template <int First> static TP_DEVICE void each(auto visit) { (visit(Constant<First + I>{}), ...); }
};

// visit(Constant<i>) for i in [First, End).
template <int First, int End> TP_DEVICE void each_constant(auto visit) {
  __make_integer_seq<Indices, int, greater(End - First, 0)>::template each<First>(visit);
}

// Deals Count jobs evenly over the turns [Begin, End), and calls job(Constant<i>) for those of Turn.
template <int Turn, int Begin, int End, int Count> TP_DEVICE void spread(auto job) {
  if constexpr (Begin <= Turn && Turn < End)
    each_constant<ceil_div((Turn - Begin) * Count, End - Begin), ceil_div((Turn - Begin + 1) * Count, End - Begin)>(
        job);
}

// As `pinned`, for a value that the whole wave shares, which stays in a scalar register.
TP_DEVICE int pinned_scalar(int x) {
#ifdef __AMDGCN__
  asm("" : "+s"(x));
#endif
  return x;
}

}  // namespace tile
