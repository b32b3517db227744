// The reference for GEMM.
#pragma once
#include "tiles/reference.hpp"

namespace tile {

// Indexed afresh from the documented shapes, rather than through the kernels' Scales.
template <int Mode, int BlockRows>
TP_DEVICE f64 reference_scale(const void* all, i64 batch, i64 row, i64 rows, i64 k, i64 depth) {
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

  // Along K, a GPU loads RUN elements at once where it can: its lanes read different rows, so each load is costly.
  auto element = [&]<int RUN, bool K_MAJOR>(const void* matrix, i64 start, i64 ld, i64 row, i64 k) {
    const T* at = static_cast<const T*>(matrix) + start;
    if constexpr (K_MAJOR && RUN > 1) {
      using Word = choose<sizeof(T) == 1, u32, u64>;
      auto words = reinterpret_cast<const Vector<Word, RUN * sizeof(T) / sizeof(Word)>*>(at + row * ld)[u64(k) / RUN];
      return to_double(bit_cast<Vector<T, RUN>>(words)[u64(k) % RUN]);
    } else {
      return to_double(at[K_MAJOR ? row * ld + k : k * ld + row]);
    }
  };
  auto a = [&]<int RUN>(i64 row, i64 k) {
    f64 value = element.template operator()<RUN, Traits::a_k_major>(g.a, batch * g.stride_a, g.lda, row, k);
    if constexpr (Traits::scale_a != 0)
      value *= reference_scale<Traits::scale_a, 1>(g.scale_a, batch, row, g.m, k, g.k);
    return value;
  };
  auto b = [&]<int RUN>(i64 column, i64 k) {
    f64 value = element.template operator()<RUN, Traits::b_k_major>(g.b, batch * g.stride_b, g.ldb, column, k);
    if constexpr (Traits::scale_b != 0)
      value *= reference_scale<Traits::scale_b, 128>(g.scale_b, batch, column, g.n, k, g.k);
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
  auto sum_up = [&]<class Sum, int RUN>() {
    reference_patch<GATED, Sum, RUN>(
        patch % g.patches, g.m, columns, g.k, [&](i64 row, i64 k) { return a.template operator()<RUN>(row, k); },
        [&](i64 column, i64 k) { return b.template operator()<RUN>(column, k); }, finish);
  };
  bool in_runs = Traits::threads > 1 && (g.k | g.lda | g.ldb | g.stride_a | g.stride_b) % 4 == 0 &&
                 (u64(g.a) | u64(g.b)) % 16 == 0;
  if (!in_runs) sum_up.template operator()<f64, 1>();
  else if (is_exact) sum_up.template operator()<f32, 4>();
  else sum_up.template operator()<f64, 4>();
}

}  // namespace tile
