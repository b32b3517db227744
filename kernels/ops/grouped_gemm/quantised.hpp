// A tile of a grouped GEMM whose operands may have scales. Those of 8-bit products apply to the sums, and those of
// weights that are narrower than A as they are loaded.
#pragma once
#include "memory/dequantise.hpp"
#include "ops/grouped_gemm/tile.hpp"

namespace tile {

template <class Traits>
concept DequantisesWeights = requires { typename Traits::Weights; };

template <class Traits, class Arguments>
concept QuantisedGroupedInputs = requires(Arguments g) {
  Traits::scale_a, Traits::scale_b;  // values of Scaling, for the sums
  requires Traits::scale_a == 0 || requires { g.scale_a; };
  requires Traits::scale_b == 0 || requires { g.scale_b; };
};

// A's scales go by its rows over all groups. Each B has its own.
template <class Traits> struct GroupedFactors {
  using OfA = Scales<Scaling(Traits::scale_a), 1>;
  using OfB = Scales<Scaling(Traits::scale_b), 128>;
  static constexpr bool BY_BLOCK = OfA::BY_BLOCK || OfB::BY_BLOCK;
  OfA a{nullptr, 0, 0, 0};
  OfB b{nullptr, 0, 0, 0};
  i64 first_row;

  TP_DEVICE GroupedFactors(const auto& g, u32 group, i64 first_row) : first_row(first_row) {
    if constexpr (Traits::scale_a != 0) a = OfA(g.scale_a, 0, g.m, g.k);
    if constexpr (Traits::scale_b != 0) b = OfB(g.scale_b, group, g.n, g.k);
    if constexpr (Scaling(Traits::scale_b) == Scaling::tensor) b.values += group;
  }
  TP_DEVICE f32 whole(int row, i64 column) const { return a.whole(first_row + row) * b.whole(column); }
  TP_DEVICE f32 block(int row, i64 column, i64 k) const { return a.block(first_row + row, k) * b.block(column, k); }
};

template <class Traits, class Arguments> struct QuantisedGroupedTile : GroupedTile<Traits, Arguments> {
  static_assert(QuantisedGroupedInputs<Traits, Arguments>);
  using Base = GroupedTile<Traits, Arguments>;
  using Base::g, Base::group, Base::row, Base::column, Base::columns;

  TP_DEVICE auto b() const {
    if constexpr (DequantisesWeights<Traits>) {
      WeightMatrix<typename Traits::Weights> matrix(g, group.index, group.index * g.n * g.k, g.n, g.k);
      return dequantised_tile<Traits>(matrix, g.k, column, columns());
    } else {
      return Base::b();
    }
  }

  TP_DEVICE auto output() const {
    StridedRows rows{row * columns(), columns(), clamp_count(i64(group.end) - row)};
    GroupedFactors<Traits> factors(g, group.index, row);
    return Output<Traits, Arguments, StridedRows, GroupedFactors<Traits>>{
        g, static_cast<typename Traits::C*>(g.c), rows, column, columns(), columns() % 8 == 0, factors, group.index};
  }
};

// Plain operands need no more than a GroupedTile.
template <class Traits, class Arguments>
using AnyGroupedTile = choose<Traits::scale_a != 0 || DequantisesWeights<Traits>,
                              QuantisedGroupedTile<Traits, Arguments>, GroupedTile<Traits, Arguments>>;

}  // namespace tile
