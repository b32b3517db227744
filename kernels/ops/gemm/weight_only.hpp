// GEMM of 16-bit activations and plain 4-bit weights, on any target.
#pragma once
#include "memory/dequantise.hpp"
#include "ops/gemm/tiled.hpp"

namespace tile {

template <class Traits>
concept WeightOnlyTraits = requires {
  typename Traits::Weights;  // B's WeightFormat
};

template <WeightOnlyTraits Traits, class Tile> struct WeightOnlyTile : Tile {
  using Tile::g, Tile::batch;

  TP_DEVICE auto b() const {
    WeightMatrix<typename Traits::Weights> matrix(g, batch, batch * g.stride_b, g.n, g.k);
    return dequantised_tile<Traits>(matrix, g.ldb, this->column, this->columns());
  }
};

template <class Traits> TP_DEVICE void gemm_weight_only(const auto& arguments, char* shared) {
  auto tile = this_gemm_tile<Traits>(arguments);
  grid_dependency_wait();
  contract<Traits>(WeightOnlyTile<Traits, decltype(tile)>{tile}, arguments, shared);
}

template <class Traits> TP_DEVICE void gemm_weight_only_reduce(const auto& arguments, char* shared) {
  gemm_reduce<Traits>(arguments, shared);
}

}  // namespace tile
