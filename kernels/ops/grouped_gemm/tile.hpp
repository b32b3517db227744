// One tile of a grouped GEMM, and the rows of its group, which only the device knows.
#pragma once
#include "epilogues/output.hpp"
#include "memory/strips.hpp"
#include "schedulers/order.hpp"

namespace tile {

template <class Traits, class Arguments>
concept GroupedGemmInputs = requires(Arguments g) {
  Traits::b_k_major;  // whether each B is stored [N, K]
  g.a, g.b, g.c, g.m, g.n, g.k, g.groups;
  g.offsets;  // where each group's rows end
  g.tiles_n;
};

struct Group {
  u32 index, first, end;

  // Offsets are clamped, so that wrong ones cannot lead outside the tensors.
  static TP_DEVICE u32 end_of(const auto& g, u32 index) {
    return lesser<int>(greater(static_cast<const i32*>(g.offsets)[index], 0), g.m);
  }
  static TP_DEVICE u32 first_of(const auto& g, u32 index) { return index == 0 ? 0 : end_of(g, index - 1); }

  TP_DEVICE Group next(const auto& g) const { return {index + 1, end, end_of(g, index + 1)}; }
  TP_DEVICE u32 tiles(u32 rows) const { return end > first ? ceil_div(end - first, rows) : 0; }
};

template <class Traits, class Arguments> struct GroupedTile {
  static_assert(GroupedGemmInputs<Traits, Arguments>);
  using T = typename Traits::T;
  static constexpr bool GATED = Traits::Fused::GATED;

  const Arguments& g;
  Group group;
  u32 row, column;

  static TP_DEVICE GroupedTile at(const Arguments& g, const Group& group, u32 down, u32 across) {
    return {g, group, group.first + down * Traits::block_m, across * (GATED ? Traits::block_n / 2 : Traits::block_n)};
  }

  TP_DEVICE i64 depth() const { return g.k; }
  TP_DEVICE i64 columns() const { return GATED ? g.n / 2 : g.n; }

  TP_DEVICE auto a() const {
    return StridedView<T, true, Traits::aligned>(static_cast<const T*>(g.a), g.k, row, group.end, g.k);
  }

  TP_DEVICE auto b() const {
    using View = ViewOfB<Traits>;
    const T* matrix = static_cast<const T*>(g.b) + group.index * g.n * g.k;
    i64 ld = Traits::b_k_major ? g.k : g.n;
    View first(matrix, ld, column, columns(), g.k);
    if constexpr (GATED)
      return PairedView<View, Traits::block_n / 2>(first, View(matrix, ld, columns() + column, g.n, g.k));
    else return first;
  }

  TP_DEVICE auto output() const {
    StridedRows rows{row * columns(), columns(), clamp_count(i64(group.end) - row)};
    return Output<Traits, Arguments>{g,         static_cast<T*>(g.c), rows, column,
                                     columns(), columns() % 8 == 0,   {},   group.index};
  }
};

}  // namespace tile
