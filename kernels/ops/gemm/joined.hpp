// A joined GEMM multiplies one A by two or three weights, each where it lies. The tiles along N go through the weights
// in turn, and a tile sees its own as a plain GEMM. Under a gate the two weights are the halves of every tile instead.
#pragma once
#include "core.hpp"

namespace tile {

template <class Arguments>
concept Joined = requires(Arguments g) {
  g.b2;  // the second weight, and b3 the third. With a bias they have bias2 and bias3
  // Except under a gate: their outputs c2, c3; their columns n2, n3; and first_tile2, first_tile3 along N
};

// The arguments with b, c, bias, n and ldc set to those of one weight.
template <class Arguments> struct OneWeight : Arguments {
  using Original = Arguments;
  const Arguments* original;  // which keeps the tensor maps, since TMA cannot read a copy of one
  int index = 0;
  i64 gate_distance = 0;  // from the gate's bias to the other, in elements
};

// The arguments for the tile at `across` along N, which then counts from the first tile of its own weight.
template <class Traits, class Arguments> TP_DEVICE decltype(auto) arguments_at(const Arguments& g, u32& across) {
  if constexpr (!Joined<Arguments>) {
    return g;
  } else {
    using C = typename Traits::C;
    OneWeight<Arguments> one{g, &g};
    if constexpr (Traits::Fused::GATED) {
      if constexpr (requires { g.bias; }) one.gate_distance = static_cast<C*>(g.bias2) - static_cast<C*>(g.bias);
    } else {
      u32 first_tile = 0;
      auto take = [&](int index, u32 first, pointer b, pointer c, i64 n) {
        if (across < first) return false;
        first_tile = first;
        one.index = index;
        one.b = b;
        one.c = c;
        one.n = one.ldc = n;
        return true;
      };
      if (take(1, g.first_tile2, g.b2, g.c2, g.n2)) {
        if constexpr (requires { g.bias2; }) one.bias = g.bias2;
      }
      if constexpr (requires { g.b3; }) {
        if (take(2, g.first_tile3, g.b3, g.c3, g.n3)) {
          if constexpr (requires { g.bias3; }) one.bias = g.bias3;
        }
      }
      across -= first_tile;
    }
    return one;
  }
}

template <class Arguments> using TileArguments = choose<Joined<Arguments>, OneWeight<Arguments>, Arguments>;

}  // namespace tile
