// The operands of one tile of a GEMM.
#pragma once
#include "epilogues/output.hpp"
#include "memory/strips.hpp"
#include "ops/gemm/joined.hpp"

namespace tile {

template <class Traits, class Arguments>
concept GemmInputs = requires(Arguments g) {
  Traits::a_k_major, Traits::b_k_major;  // whether the operands' lines run along K
  Traits::scale_a, Traits::scale_b;      // values of Scaling. `scale_a_transposed` is there only if set
  g.a, g.b, g.c, g.m, g.n, g.k;
  g.lda, g.ldb, g.ldc, g.stride_a, g.stride_b, g.stride_c;  // between lines and between batches, in elements
  g.tiles_m, g.tiles_n;
  g.align;  // bytes that the pointers are multiples of
  requires Traits::scale_a == 0 || requires { g.scale_a; };
  requires Traits::scale_b == 0 || requires { g.scale_b; };
};

template <class Traits> struct GemmFactors {
  using OfA = choose<requires { Traits::scale_a_transposed; }, TransposedScales<Scaling(Traits::scale_a)>,
                     Scales<Scaling(Traits::scale_a), 1>>;
  using OfB = Scales<Scaling(Traits::scale_b), 128>;
  static constexpr bool BY_BLOCK = OfA::BY_BLOCK || OfB::BY_BLOCK;
  OfA a;
  OfB b;
  i64 first_row;

  TP_DEVICE GemmFactors(const auto& g, i64 batch, i64 first_row)
      : a(nullptr, 0, 0, 0), b(nullptr, 0, 0, 0), first_row(first_row) {
    if constexpr (Traits::scale_a != 0) a = OfA(g.scale_a, batch, g.m, g.k);
    if constexpr (Traits::scale_b != 0) b = OfB(g.scale_b, batch, g.n, g.k);
  }
  TP_DEVICE f32 whole(int row, i64 column) const { return a.whole(first_row + row) * b.whole(column); }
  TP_DEVICE f32 block(int row, i64 column, i64 k) const { return a.block(first_row + row, k) * b.block(column, k); }
};

template <class Traits, class Arguments> struct GemmTile {
  static_assert(GemmInputs<Traits, Arguments>);
  using T = typename Traits::T;
  static constexpr bool GATED = Traits::Fused::GATED;

  Held<Arguments> g;
  i64 batch, row, column;

  TP_DEVICE i64 depth() const { return g.k; }
  TP_DEVICE i64 columns() const { return GATED ? g.n / 2 : g.n; }

  TP_DEVICE auto a() const {
    return StridedView<T, Traits::a_k_major, Traits::aligned>(static_cast<const T*>(g.a) + batch * g.stride_a, g.lda,
                                                              row, g.m, g.k);
  }

  TP_DEVICE auto b() const {
    using View = ViewOfB<Traits>;
    const T* matrix = static_cast<const T*>(g.b) + batch * g.stride_b;
    View first(matrix, g.ldb, column, columns(), g.k);
    using Paired = PairedView<View, Traits::block_n / 2>;
    if constexpr (!GATED) return first;
    else if constexpr (Joined<Arguments>)
      return Paired(first, View(static_cast<const T*>(g.b2), g.ldb, column, columns(), g.k));
    else return Paired(first, View(matrix, g.ldb, columns() + column, g.n, g.k));
  }

  TP_DEVICE auto output() const {
    using C = typename Traits::C;
    bool aligned = ((g.ldc | g.stride_c | columns()) * sizeof(C) | g.align) % 16 == 0;
    StridedRows rows{batch * g.stride_c + row * g.ldc, g.ldc, clamp_count(g.m - row)};
    return Output<Traits, Arguments, StridedRows, GemmFactors<Traits>>{
        g, static_cast<C*>(g.c), rows, column, columns(), aligned, GemmFactors<Traits>(g, batch, row)};
  }
};

// The tile that is `down` tiles along M and `across` along N.
template <class Traits, class Arguments>
TP_DEVICE auto gemm_tile_at(const Arguments& g, u32 batch, u32 down, u32 across) {
  constexpr int WIDTH = Traits::Fused::GATED ? Traits::block_n / 2 : Traits::block_n;
  const auto& own = arguments_at<Traits>(g, across);
  return GemmTile<Traits, TileArguments<Arguments>>{own, batch, i64(down) * Traits::block_m, i64(across) * WIDTH};
}

}  // namespace tile
