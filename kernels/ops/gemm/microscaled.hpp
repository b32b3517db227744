// GEMM of two MXFP4 operands, on matrix cores that apply the scales themselves.
#pragma once
#include "memory/microscaled.hpp"
#include "ops/gemm/tiled.hpp"

namespace tile {

// The main loop counts along K in bytes.
template <class Traits> struct InBytes : Traits {
  static constexpr int block_k = Traits::block_k / 2;
};

template <class Traits, class Tile> struct MicroscaledGemmTile : Tile {
  using Tile::g, Tile::batch, Tile::row, Tile::column, Tile::columns;

  TP_DEVICE i64 depth() const { return g.k / 2; }

  TP_DEVICE auto a() const {
    using View = StridedView<fp4, true, true>;
    View rows(matrix(g.a, g.stride_a), g.lda / 2, row, g.m, depth());
    return MicroscaledView<View>{rows, scales(g.scale_a, batch * g.m + row), 0, 0};
  }

  TP_DEVICE auto b() const {
    constexpr int HALF = Traits::block_n / 2;
    auto from = [&](i64 start) {
      return ViewOfB<Traits>(matrix(g.b, g.stride_b), g.ldb / 2, start + column, start + columns(), depth());
    };
    using Paired = PairedView<ViewOfB<Traits>, HALF>;
    const u8* first = scales(g.scale_b, batch * g.n + column);
    if constexpr (!Tile::GATED) return MicroscaledView<ViewOfB<Traits>>{from(0), first, 0, 0};
    else return MicroscaledView<Paired>{Paired(from(0), from(columns())), first, HALF, u32(columns() - HALF)};
  }

 private:
  TP_DEVICE const fp4* matrix(const void* all, i64 stride) const {
    return static_cast<const fp4*>(all) + batch * (stride / 2);
  }
  TP_DEVICE const u8* scales(const void* all, i64 first_row) const {
    return static_cast<const u8*>(all) + first_row * (g.k / 32);
  }
};

template <class Traits> TP_DEVICE void gemm_microscaled(const auto& arguments, char* shared) {
  auto tile = this_gemm_tile<Traits>(arguments);
  contract<InBytes<Traits>>(MicroscaledGemmTile<Traits, decltype(tile)>{tile}, arguments, shared);
}

template <class Traits> TP_DEVICE void gemm_microscaled_reduce(const auto& arguments, char* shared) {
  gemm_reduce<Traits>(arguments, shared);
}

}  // namespace tile
