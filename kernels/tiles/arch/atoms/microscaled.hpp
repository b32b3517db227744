// gfx950's matrix instruction on MXFP4, for the tiles of memory/microscaled.hpp. A lane's 16 bytes of either operand
// are one block of 32 values, and it gives that block's scale too.
#pragma once
#include "arch/atoms/matrix_core.hpp"
#include "memory/microscaled.hpp"

namespace tile {

template <> struct Instruction<fp4, 16> {
  using Operand = Native<i32, 4>;

  template <class Sums> static TP_DEVICE Sums issue(Operand a, u32 scale_a, Operand b, u32 scale_b, Sums c) {
    constexpr int E2M1 = 4;
    auto padded = [](Operand x) { return Native<i32, 8>{x[0], x[1], x[2], x[3]}; };
    return __builtin_amdgcn_mfma_scale_f32_16x16x128_f8f6f4(padded(a), padded(b), c, E2M1, E2M1, 0, scale_a, 0,
                                                            scale_b);
  }
};

struct MicroscaledCore : MatrixCore<fp4, 16> {
  struct Fragment {
    Operand values;
    u32 scale;
  };

  template <class Tile> static TP_DEVICE Fragment load_a(const Tile& tile, int first, int k, int lane) {
    return {MatrixCore::load_a(typename Tile::Values{tile.base}, first, k, lane).parts[0],
            tile.scale(first + line_a(lane), k / WIDTH + lane / 16)};
  }
  static TP_DEVICE Fragment load_b(const auto& tile, int first, int k, int lane) {
    return load_a(tile, first, k, lane);
  }

  static TP_DEVICE void multiply_part(Accumulator& c, const Fragment& a, const Fragment& b, int) {
    c = Instruction<fp4, 16>::issue(b.values, b.scale, a.values, a.scale, c);
  }
};

}  // namespace tile
