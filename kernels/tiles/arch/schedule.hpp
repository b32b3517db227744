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

// Has the value worked out here and by itself. The compiler would otherwise move it to its use, or pack two fp32
// operations into one that cannot run beside a matrix instruction.
template <class T> TP_DEVICE T pinned(T x) {
#ifdef __AMDGCN__
  asm volatile("" : "+v"(x));
#endif
  return x;
}

}  // namespace tile
