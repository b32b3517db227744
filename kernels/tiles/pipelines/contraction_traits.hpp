// What every main loop of a matrix product is compiled with. Contraction, in families/tiled.py, gives these.
#pragma once
#include "core.hpp"

namespace tile {

template <class Traits>
concept ContractionTraits = requires {
  typename Traits::T;      // of A and B
  typename Traits::C;      // of the output
  typename Traits::Atom;   // one wave's multiply; see arch/atoms/atom.hpp
  typename Traits::Fused;  // the epilogue's stages. An argument of each stage's name points to its operand
  Traits::block_m, Traits::block_n, Traits::block_k;  // the tile, and the depth of one step along K
  Traits::stages;                                     // steps held in shared memory
  Traits::warps;                                      // waves that multiply
  Traits::reduce_depth;                               // parts of a split that the second kernel has in flight
};

}  // namespace tile
