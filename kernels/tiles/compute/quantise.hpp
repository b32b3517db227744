// Quantising register tiles to 8 bits.
#pragma once
#include "arch/wave.hpp"
#include "compute/register_tile.hpp"

namespace tile {

TP_DEVICE f32 size_of(f32 x) { return maximum(x, -x); }

// The scale under which values up to `largest` fill Q's range. The floor keeps the reciprocal finite for a group of
// zeros, and lets NaN through.
template <class Q> TP_DEVICE f32 scale_for(f32 largest) { return greater(0x1p-100f, largest) * (1 / largest_of<Q>()); }

template <class Q, class T, int Width, int Runs>
TP_DEVICE RegisterTile<Q, Width, Runs> quantise(const RegisterTile<T, Width, Runs>& tile, f32 scale) {
  f32 inverse = fast_reciprocal(scale);
  return convert<Q>(map([&](f32 x) { return x * inverse; }, tile));
}

// Where Sharers neighbouring lanes hold a group between them. Gives its values, and sets its scale.
template <class Q, int Sharers, class T, int Width, int Runs>
TP_DEVICE RegisterTile<Q, Width, Runs> quantise_group(const RegisterTile<T, Width, Runs>& tile, f32& scale) {
  scale = scale_for<Q>(wave_reduce<Sharers>(reduce(Max{}, map([](f32 x) { return size_of(x); }, tile)), Max{}));
  return quantise<Q>(tile, scale);
}

}  // namespace tile
