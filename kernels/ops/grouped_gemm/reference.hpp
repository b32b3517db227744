// The reference for grouped GEMM.
#pragma once
#include "tiles/reference.hpp"

namespace tile {

// Threads take patches as if each group began a new one, and then those of the rows that belong to no group.
template <class Traits> TP_DEVICE void grouped_gemm_reference(const auto& g, char*) {
  using A = typename Traits::A;
  using B = typename Traits::B;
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

  auto a = [&](i64 row, i64 k) {
    auto matrix = A::matrices(g, g.m, g.k);
    return matrix.dequantised(matrix.stored(0, g.k, first + row, k), 0, first + row, k);
  };
  auto b = [&](i64 column, i64 k) {
    auto matrices = B::matrices(g, g.n, g.k);
    i64 start = group * g.n * g.k;
    f64 stored = Traits::b_k_major ? matrices.stored(start, g.k, column, k) : matrices.stored(start, g.n, k, column);
    return matrices.dequantised(stored, group, column, k);
  };
  bool unused = group == g.groups;
  f64 error = *static_cast<const i32*>(g.exact) ? 0 : product_error<A, B>(g.k);
  reference_patch<GATED>(
      patch, end - first, columns, unused ? 0 : g.k, a, b, [&](i64 row, i64 column, f64 sum, f64 partner) {
        Position at{(first + row) * columns + column, column, columns, group};
        // A sum of integers is exact until it becomes an f32.
        f64 conversion =
            is_integer<typename A::T> ? rounding_error<f32>(greater(exact::abs(sum), exact::abs(partner))) : 0;
        static_cast<Expected*>(g.c_expected)[at.offset] =
            unused ? Expected{0, -1}
                   : expect<typename Traits::Fused, typename Traits::C>(g, at, sum, error + conversion, partner);
      });
}

}  // namespace tile
