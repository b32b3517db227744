// The scales of quantised operands.
#pragma once
#include "core.hpp"

namespace tile {

enum class Scaling { none, tensor, row, block128 };

// The dequantisation factors of one operand. Those by block apply in the K loop, the others to the finished sum.
template <Scaling Mode, int BlockRows> struct Scales {
  static constexpr bool BY_BLOCK = Mode == Scaling::block128, WHOLE = Mode == Scaling::tensor || Mode == Scaling::row;
  const f32* values;
  i64 rows, blocks;

  TP_DEVICE Scales(const void* all, i64 batch, i64 rows, i64 depth) : rows(rows), blocks(ceil_div<i64>(depth, 128)) {
    i64 each = BY_BLOCK ? ceil_div<i64>(rows, BlockRows) * blocks : Mode == Scaling::row ? rows : 0;
    values = static_cast<const f32*>(all) + batch * each;
  }
  TP_DEVICE const f32* address(i64 row) const { return values + (Mode == Scaling::row ? row : 0); }
  TP_DEVICE f32 whole(i64 row) const { return WHOLE ? *address(row) : 1; }
  TP_DEVICE const f32* block_address(u64 row, u64 block) const { return values + (row / BlockRows * blocks + block); }
  // Rows past the end belong to no result, so any factor will do.
  TP_DEVICE f32 block(i64 row, i64 k) const {
    return BY_BLOCK ? *block_address(lesser(row, rows - 1), u64(k) / 128) : 1;
  }
};

// The factors of A's blocks as [blocks, rows], so that those of one step along K are adjacent.
template <Scaling Mode> struct TransposedScales : Scales<Mode, 1> {
  using Scales<Mode, 1>::Scales;
  TP_DEVICE const f32* block_address(u64 row, u64 block) const { return this->values + (block * this->rows + row); }
  TP_DEVICE f32 block(i64 row, i64 k) const { return *block_address(lesser(row, this->rows - 1), u64(k) / 128); }
};

struct Unscaled {
  static constexpr bool BY_BLOCK = false;
  TP_DEVICE f32 whole(int, i64) const { return 1; }
};

}  // namespace tile
