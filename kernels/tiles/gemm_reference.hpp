// The reference for GEMM.
#pragma once
#include "reference.hpp"

namespace tile {

// Indexed afresh from the documented shapes, rather than through the kernels' Scales.
template <int Mode, int BlockRows> TP_DEVICE f64 reference_scale(const void* all, i64 batch, i64 row, i64 rows, i64 k, i64 depth) {
  auto values = static_cast<const f32*>(all);
  i64 down = (rows + BlockRows - 1) / BlockRows, along = (depth + 127) / 128;
  switch (Scaling(Mode)) {
    case Scaling::tensor: return values[0];
    case Scaling::row: return values[batch * rows + row];
    case Scaling::block128: return values[(batch * down + row / BlockRows) * along + k / 128];
    default: return 1;
  }
}

template <class Traits> TP_DEVICE void gemm_reference(const auto& g, char*) {
  using T = typename Traits::T;
  constexpr bool GATED = Traits::Fused::GATED, SCALED = Traits::scale_a || Traits::scale_b;
  i64 columns = GATED ? g.n / 2 : g.n;
  i64 patch = i64(block_id()) * Traits::threads + thread_id(), batch = patch / g.patches;
  if (batch >= g.batch) return;

  auto a = [&](i64 row, i64 k) {
    f64 value = to_double(static_cast<const T*>(g.a)[batch * g.stride_a + (Traits::a_k_major ? row * g.lda + k : k * g.lda + row)]);
    if constexpr (Traits::scale_a != 0) value *= reference_scale<Traits::scale_a, 1>(g.scale_a, batch, row, g.m, k, g.k);
    return value;
  };
  auto b = [&](i64 column, i64 k) {
    f64 value = to_double(static_cast<const T*>(g.b)[batch * g.stride_b + (Traits::b_k_major ? column * g.ldb + k : k * g.ldb + column)]);
    if constexpr (Traits::scale_b != 0) value *= reference_scale<Traits::scale_b, 128>(g.scale_b, batch, column, g.n, k, g.k);
    return value;
  };

  f64 error = summation_error<T>(g.k);
  // Scales are at most 1.5 each, and applying them rounds in fp32. int8 values reach 128.
  if (SCALED) error = 2.25 * (error + summation_error<f32>(g.k) * (same<T, i8> ? 128 * 128 : 1));
  bool is_exact = *static_cast<const i32*>(g.exact);
  if (is_exact) error = 0;

  auto finish = [&](i64 row, i64 column, f64 sum, f64 partner) {
    Position at{batch * g.stride_c + row * g.ldc + column, column, columns};
    // An int8 sum is exact until it becomes an f32.
    f64 conversion = same<T, i8> ? rounding_error<f32>(greater(exact::abs(sum), exact::abs(partner))) : 0;
    static_cast<Expected*>(g.c_expected)[(batch * g.m + row) * columns + column] =
        expect<typename Traits::Fused, typename Traits::C>(g, at, sum, error + conversion, partner);
  };
  if (is_exact) reference_patch<GATED, f32>(patch % g.patches, g.m, columns, g.k, a, b, finish);
  else reference_patch<GATED>(patch % g.patches, g.m, columns, g.k, a, b, finish);
}

}  // namespace tile
