// One tile of an output: where its rows lie, and what happens to a sum on its way there.
#pragma once
#include "epilogues/scales.hpp"
#include "epilogues/stages.hpp"

namespace tile {

// How a tile keeps its kernel's arguments: by reference, unless they are a copy that was adjusted for that tile.
template <class Arguments> using Held = choose<requires { typename Arguments::Original; }, Arguments, const Arguments&>;

// The rows of a tile of a row-major output.
struct StridedRows {
  i64 origin, ld;
  int count;
  TP_DEVICE bool has(int row) const { return row < count; }
  TP_DEVICE i64 offset(int row) const { return origin + row * ld; }
};

// One tile of the output, with all that is fused into it. Rows maps a tile's row to memory; those that it
// has come first.
// Factors has whole(row of the tile, column), and block(row of the tile, column, k) if BY_BLOCK.
template <class Traits, class Arguments, class Rows = StridedRows, class Factors = Unscaled> struct Output {
  using C = typename Traits::C;
  using Fused = typename Traits::Fused;
  static constexpr bool GATED = Fused::GATED, BY_BLOCK = Factors::BY_BLOCK;

  Held<Arguments> arguments;
  C* values;
  Rows rows;
  i64 first_column, end_column;
  bool aligned;  // all rows and operands, and both columns, are multiples of 16 bytes
  Factors factors = {};
  u32 group = 0;

  TP_DEVICE bool has(int row, int column) const { return rows.has(row) && first_column + column < end_column; }

  // W adjacent sums, at a place that the output has.
  template <int W, class Value>
  TP_DEVICE Vector<C, W> finish(int row, int column, const Vector<Value, W>& sums, const Vector<Value, W>& partners,
                                auto... staged) const {
    if constexpr (same<C, i32>) {
      return sums;
    } else {
      i64 at = first_column + column;
      Vector<f32, W> x, partner;
      TP_UNROLL
      for (int i = 0; i < W; ++i) {
        x[i] = f32(sums[i]) * factors.whole(row, at + i);
        if constexpr (GATED) partner[i] = f32(partners[i]) * factors.whole(row, at + i + end_column);
      }
      Position position{rows.offset(row) + at, at, end_column, group};
      if constexpr (requires { arguments.gate_distance; }) position.gate_distance = arguments.gate_distance;
      if constexpr (sizeof...(staged) > 0)
        Fused::template apply<C>(arguments, StagedPosition{position, staged...}, x, partner);
      else Fused::template apply<C>(arguments, position, x, partner);
      return narrow<C>(x);
    }
  }

  template <int W> TP_DEVICE void write(int row, int column, const Vector<C, W>& finished, bool wanted = true) const {
    store_if(values + rows.offset(row) + first_column + column, finished, wanted);
  }

  template <class Sums> TP_DEVICE void store(int row, int column, const Sums& sums, const Sums& partners) const {
    write(row, column, finish(row, column, sums, partners));
  }

  // Where a column of the tile lies in the whole product. Under a gate, the tile's right half is the partners.
  template <int Columns> TP_DEVICE i64 product_column(int column) const {
    return first_column + column + (GATED && column >= Columns / 2 ? end_column - Columns / 2 : 0);
  }

  template <int Columns> TP_DEVICE f32 block_factor(int row, int column, i64 k) const {
    return factors.block(row, product_column<Columns>(column), k);
  }
};

}  // namespace tile
