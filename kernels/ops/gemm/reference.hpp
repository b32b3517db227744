// The reference for GEMM.
#pragma once
#include "tiles/reference.hpp"

namespace tile {

template <class Traits> TP_DEVICE void gemm_reference(const auto& g, char*) {
  using A = typename Traits::A;
  using B = typename Traits::B;
  constexpr bool GATED = Traits::Fused::GATED;
  i64 columns = GATED ? g.n / 2 : g.n;
  i64 patch = i64(block_id()) * Traits::threads + thread_id(), batch = patch / g.patches;
  if (batch >= g.batch) return;

  // A joined GEMM has the second half of a gate in a weight of its own, with its own bias.
  pointer second_half = nullptr;
  i64 gate_distance = columns;
  if constexpr (GATED && requires { g.b2; }) second_half = g.b2;
  if constexpr (GATED && requires { g.bias2; })
    gate_distance = i64(u64(g.bias2) - u64(g.bias)) / i64(sizeof(typename Traits::C));

  // Along K, a GPU loads RUN elements at once where it can: its lanes read different rows, so each load is costly.
  auto element = [&]<int RUN, bool K_MAJOR, class Format>(const QuantisedMatrices<Format>& matrices, i64 start, i64 ld,
                                                          i64 row, i64 k) {
    using T = typename Format::T;
    f64 stored;
    if constexpr (K_MAJOR && RUN > 1 && bits_of<T> >= 8 && !Format::packed) {
      using Word = choose<sizeof(T) == 1, u32, u64>;
      using Words = Vector<Word, RUN * sizeof(T) / sizeof(Word)>;
      auto words =
          reinterpret_cast<const Words*>(static_cast<const T*>(matrices.values) + start + row * ld)[u64(k) / RUN];
      stored = to_double(bit_cast<Vector<T, RUN>>(words)[u64(k) % RUN]);
    } else {
      stored = matrices.stored(start, ld, K_MAJOR ? row : k, K_MAJOR ? k : row);
    }
    return matrices.dequantised(stored, batch, row, k);
  };
  auto a = [&]<int RUN>(i64 row, i64 k) {
    return element.template operator()<RUN, Traits::a_k_major>(A::matrices(g, g.m, g.k), batch * g.stride_a, g.lda, row,
                                                               k);
  };
  auto b = [&]<int RUN>(i64 column, i64 k) {
    auto matrices = B::matrices(g, g.n, g.k);
    if (second_half && column >= columns) {
      matrices.values = second_half;
      column -= columns;
    }
    return element.template operator()<RUN, Traits::b_k_major>(matrices, batch * g.stride_b, g.ldb, column, k);
  };

  bool is_exact = *static_cast<const i32*>(g.exact);
  f64 error = is_exact ? 0 : product_error<A, B>(g.k);

  auto finish = [&](i64 row, i64 column, f64 sum, f64 partner) {
    Position at{batch * g.stride_c + row * g.ldc + column, column, gate_distance};
    // A sum of integers is exact until it becomes an f32.
    constexpr bool INTEGERS = is_integer<typename A::T> && is_integer<typename B::T>;
    f64 conversion = INTEGERS ? rounding_error<f32>(greater(exact::abs(sum), exact::abs(partner))) : 0;
    static_cast<Expected*>(g.c_expected)[(batch * g.m + row) * columns + column] =
        expect<typename Traits::Fused, typename Traits::C>(g, at, sum, error + conversion, partner);
  };
  auto sum_up = [&]<class Sum, int RUN>() {
    reference_patch<GATED, Sum, RUN>(
        patch % g.patches, g.m, columns, g.k, [&](i64 row, i64 k) { return a.template operator()<RUN>(row, k); },
        [&](i64 column, i64 k) { return b.template operator()<RUN>(column, k); }, finish);
  };
  bool in_runs = Traits::threads > 1 && (g.k | g.lda | g.ldb | g.stride_a | g.stride_b) % 4 == 0 &&
                 (u64(g.a) | u64(g.b) | u64(second_half)) % 16 == 0;
  if (!in_runs) sum_up.template operator()<f64, 1>();
  else if (is_exact) sum_up.template operator()<f32, 4>();
  else sum_up.template operator()<f64, 4>();
}

// A thread takes a block of a quantised C.
template <class Traits> TP_DEVICE void gemm_scales_reference(const auto& g, char*) {
  i64 item = i64(block_id()) * Traits::threads + thread_id();
  if (item >= g.m * g.blocks) return;
  Peak peak;
  for (int i = 0; i < 128; ++i) {
    auto [value, error] = static_cast<const Expected*>(g.c_expected)[item * 128 + i];
    peak.add(value, error);
  }
  i64 place = g.transposed ? item % g.blocks * g.m + item / g.blocks : item;
  static_cast<Expected*>(g.scale_c_expected)[place] = peak.scale<typename Traits::Quantised>();
}

}  // namespace tile
