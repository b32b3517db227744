// The reference for grouped GEMM.
#pragma once
#include "tiles/reference.hpp"

namespace tile {

// Threads take patches as if each group began a new one, and then those of the rows that belong to no group.
template <class Traits> TP_DEVICE void grouped_gemm_reference(const auto& g, char*) {
  using T = typename Traits::T;
  constexpr bool GATED = Traits::Fused::GATED;
  i64 columns = GATED ? g.n / 2 : g.n, across = ceil_div<i64>(columns, REFERENCE_SIDE);
  i64 patch = i64(block_id()) * Traits::threads + thread_id(), group = 0, first = 0, end;
  for (;; first = end, ++group) {
    end = group < g.groups ? static_cast<const i32*>(g.offsets)[group] : g.m;
    i64 patches = ceil_div<i64>(end - first, REFERENCE_SIDE) * across;
    if (patch < patches) break;
    if (group == g.groups) return;
    patch -= patches;
  }

  auto a = [&](i64 row, i64 k) { return to_double(static_cast<const T*>(g.a)[(first + row) * g.k + k]); };
  auto b = [&](i64 column, i64 k) {
    return to_double(
        static_cast<const T*>(g.b)[group * g.n * g.k + (Traits::b_k_major ? column * g.k + k : k * g.n + column)]);
  };
  bool unused = group == g.groups;
  f64 error = *static_cast<const i32*>(g.exact) ? 0 : summation_error<T>(g.k);
  reference_patch<GATED>(patch, end - first, columns, unused ? 0 : g.k, a, b,
                         [&](i64 row, i64 column, f64 sum, f64 partner) {
                           Position at{(first + row) * columns + column, column, columns, group};
                           static_cast<Expected*>(g.c_expected)[at.offset] =
                               unused ? Expected{0, -1} : expect<typename Traits::Fused, T>(g, at, sum, error, partner);
                         });
}

}  // namespace tile
